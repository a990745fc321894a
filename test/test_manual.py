"""Runs the Python blocks of each page of the manual, in order, and checks its links."""

import re
from pathlib import Path

import pytest
from peers import require

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    if "auto_register_policy_transforms" in page.read_text():
        require("torchrl 0.13", "this page's collector")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), names)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        assert all((page.parent / target).exists() for target in re.findall(r"\]\(([^)#]+)", page.read_text()))
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:] if page.name != "index.md")


def test_the_manuals_new_loss_fits_in_30_lines():
    assert len(blocks(ROOT / "docs" / "extending.md")[0].splitlines()) <= 30
