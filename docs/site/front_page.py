"""Makes the README the site's front page, and its table of pages the site's menu."""

import re
from pathlib import Path

from sphinx.application import Sphinx


def front_page(readme: str) -> str:
    """Return the README as seen from ``docs/``, with a menu in the order of its last table."""
    pages = re.findall(r"^\| \[(.+?)\]\(docs/(\w+)\.md\)", readme.rpartition("\n\n")[2], re.MULTILINE)
    manual = "\n".join(f"{title} <{name}>" for title, name in pages)
    menus = {"Manual": manual, "API": "reference/index"}
    trees = [f"```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n" for caption, entries in menus.items()]
    last = "The [reference](reference/index.rst) has every public class and function.\n"
    return "\n".join([readme.replace("](docs/", "]("), last, *trees])


def _replace(app: Sphinx, name: str, source: list[str]) -> None:
    if name == app.config.root_doc:
        source[0] = front_page((Path(app.srcdir).parent / "README.md").read_text(encoding="utf-8"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", _replace)
