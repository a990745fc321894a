"""The site's extensions. ``make docs`` builds the site itself, and fails on any warning."""

import importlib
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from docutils import nodes
from docutils.core import publish_doctree

import rlcore.objectives

DOCS = Path(__file__).parents[1] / "docs"


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = SimpleNamespace(**runpy.run_path(str(DOCS / "site" / "conf.py")))
    docstrings, front_page, reference = map(importlib.import_module, ("docstrings", "front_page", "reference"))
    yield SimpleNamespace(
        parse=lambda text: publish_doctree(
            "\n".join(docstrings.to_rst(text.splitlines(), {})), settings_overrides={"halt_level": 2}
        ),
        groups=config.reference_groups,
        front_page=front_page.front_page,
        pages=lambda: {name: "\n".join(x) for name, x in reference.Reference(config, DOCS).pages().items()},
    )
    for module in (docstrings, front_page, reference):
        del sys.modules[module.__name__]


def texts(tree, kind):
    return [node.astext() for node in tree.findall(kind)]


def test_prose_means_itself(site):
    tree = site.parse("The |r| of loss_ and *args, in `a*b`s, V'`x` and ``c\nd``.")
    assert tree.astext() == "The |r| of loss_ and *args, in a*bs, V'x and c\nd."
    assert texts(tree, nodes.literal) == ["a*b", "x", "c\nd"]


@pytest.mark.parametrize("lead", [":\n\n", "::\n\n", ":\n"])
def test_an_indented_equation_is_kept_as_it_is(site, lead):
    tree = site.parse(f"The loss{lead}    a = |b| * `c`\n      + d_\n\nReads `x`. Writes `y`.")
    assert texts(tree, nodes.literal_block) == ["a = |b| * `c`\n  + d_"]
    assert texts(tree, nodes.paragraph) == ["The loss:", "Reads x.", "Writes y."]


def test_sections(site):
    tree = site.parse("One.\nArgs:\n    a: its `b`: c,\n        and d.\n\nExample:\n    >>> f(*x)\n    1")
    assert texts(tree, nodes.field_body) == ["its b: c, and d."]
    assert texts(tree, nodes.literal_block) == [">>> f(*x)\n1"]


def test_a_newly_exported_name_is_in_the_reference(site, monkeypatch):
    new = {"NewLoss": type("NewLoss", (rlcore.objectives.DQNLoss,), {}), "new_helper": lambda: 0, "NEW": list[int]}
    for name, value in new.items():
        monkeypatch.setattr(rlcore.objectives, name, value, raising=False)
    monkeypatch.setattr(rlcore.objectives, "__all__", [*rlcore.objectives.__all__, *new])
    pages = site.pages()
    assert "autoclass:: NewLoss" in pages["NewLoss"] and "NewLoss" in pages["losses"]
    assert "autofunction:: new_helper" in pages["rlcore.objectives"] and "data:: NEW" in pages["rlcore.objectives"]


def test_the_reference_has_our_members_and_not_torchs(site):
    text = "\n".join(site.pages().values()) + "\n"
    assert all(f"{name}\n" in text for name in ("LossModule.set_keys", "Transitions.now", "Policy.log_prob"))
    assert not any(f"{name}\n" in text for name in ("LossModule.to", "LossModule.parameters", "SACLoss.set_keys"))


def test_the_menu_has_every_page(site):
    front = site.front_page((DOCS.parent / "README.md").read_text())
    assert all(f"<{page.stem}>" in front for page in DOCS.glob("*.md") if page.stem != "index")


def test_each_public_member_of_the_base_class_is_in_one_group(site):
    own = {name for name in vars(rlcore.LossModule) if not name.startswith("_")} - {"register_buffer"}  # torch's
    assert sorted(" ".join(site.groups.values()).split()) == sorted(own)
