"""Writes the API reference into ``docs/reference``, from the public modules' ``__all__``.

Each loss gets a page, and so does each module for the rest of its names.
"""

import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import shutil
import sys
from pathlib import Path
from typing import Any

from docstrings import to_rst
from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.application import Sphinx
from sphinx.config import Config
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.inspect import stringify_signature

from rlcore import LossModule


@dataclasses.dataclass
class Entry:
    """A public object, under the name and the module where it is documented."""

    module: str
    name: str
    value: Any

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}"

    @property
    def is_loss(self) -> bool:
        return inspect.isclass(self.value) and issubclass(self.value, LossModule) and self.value is not LossModule


def exported(modules: list[str]) -> dict[str, Entry]:
    """Return the entry for each name in the modules' ``__all__``."""
    entries: dict[str, Entry] = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            entry = entries.setdefault(name, Entry(module.__name__, name, getattr(module, name)))
            if entry.value is not getattr(module, name):
                raise ValueError(f"{entry.path} and {module.__name__}.{name} are different objects with one name.")
    return entries


def _is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "rlcore"


def described_members(cls: type, documented: set[type]) -> list[str]:
    """Return the public members that rlcore describes, but for those of a parent in ``documented``."""
    elsewhere = {base for parent in cls.__mro__[1:] if parent in documented for base in parent.__mro__}
    names = []
    for base in [base for base in cls.__mro__ if _is_ours(base) and base not in elsewhere]:
        comments = ModuleAnalyzer.for_module(base.__module__).find_attr_docs()
        names += [name for owner, name in comments if owner == base.__qualname__]
        for name, member in vars(base).items():
            is_code = hasattr(type(member), "__get__")
            if is_code and member.__doc__ and member.__doc__ != type(member).__doc__:
                names.append(name)
    return [name for name in dict.fromkeys(names) if not name.startswith("_") or name in ("__call__", "__getitem__")]


def _comment_above(name: str) -> list[str]:
    """Return the comment on the assignment that defines a constant or a type alias."""
    for module in [module for path, module in sorted(sys.modules.items()) if path.startswith("rlcore.")]:
        found = re.search(rf"^((?:#.*\n)+){name}\b.* = ", inspect.getsource(module), re.MULTILINE)
        if found:
            return [line.lstrip("#:").removeprefix(" ") for line in found[1].splitlines()]
    return []


def _title(text: str, rule: str = "=") -> list[str]:
    return [text, rule * len(text), ""]


def _indented(lines: list[str]) -> list[str]:
    return [f"   {line}".rstrip() for line in lines]


def _table(heads: tuple[str, str], rows: list[tuple[str, str]]) -> list[str]:
    cells = [line for left, right in [heads, *rows] for line in (f"* - {left}", f"  - {right}")]
    return [".. list-table::", *_indented([":header-rows: 1", "", *cells]), ""]


def _members(entry: Entry, names: list[str]) -> list[str]:
    lines = []
    for name in names:
        member = inspect.getattr_static(entry.value, name, None)
        is_method = inspect.isfunction(member) or isinstance(member, staticmethod | classmethod)
        kind = "method" if is_method else "property" if isinstance(member, property) else "attribute"
        lines += [f".. auto{kind}:: {entry.module}::{entry.name}.{name}", ""]
    return lines


def _keys_table(cls: type) -> list[str]:
    defaults = cls.default_keys()
    rows = [
        (f"``{f.name}``", f"``{getattr(defaults, f.name)!r}``".replace("'", '"')) for f in dataclasses.fields(defaults)
    ]
    intro = "``set_keys`` and ``set_group`` move these, as :doc:`/keys` describes."
    return [*_title("Accepted keys", "-"), intro, "", *_table(("Key", "Default"), rows)] if rows else []


class Reference:
    """The reference's pages, as reStructuredText."""

    def __init__(self, config: Config, manual: Path) -> None:
        self.modules = config.reference_modules
        self.groups = config.reference_groups
        self.entries = exported(self.modules)
        self.handed = []
        for path in config.reference_handed:
            module, _, name = path.rpartition(".")
            self.handed.append(self.entries.setdefault(name, Entry(module, name, pkgutil.resolve_name(path))))
        self.links = {name: entry.path for name, entry in self.entries.items() if entry.module != "rlcore.toy"}
        self.classes = {entry.value for entry in self.entries.values() if inspect.isclass(entry.value)}
        pages = [manual / name for name in config.reference_handed_pages]
        text = "".join(page.read_text(encoding="utf-8") for page in pages if page.exists())
        code = " ".join(re.findall(r"(?<!`)`[^`\n]+`", text) + re.findall(r"```python\n(.*?)```", text, re.DOTALL))
        self.named = set(re.findall(r"[.`](\w+)", code))

    def pages(self) -> dict[str, list[str]]:
        """Return the lines of each page, by its name."""
        losses = sorted((entry for entry in self.entries.values() if entry.is_loss), key=lambda e: e.name.lower())
        pages = {entry.name: self._loss_page(entry) for entry in losses}
        pages["losses"] = [*_title("Losses"), *self._summary(losses), *self._menu(list(pages))]
        pages["own_loss"] = self._handed_page()
        modules = sorted(self.modules)
        pages.update({name: self._module_page(name) for name in modules})
        rows = [
            (":doc:`losses`", "One page for each loss, with its equation, arguments and keys."),
            (":doc:`own_loss`", "What ``compute`` and ``add_network`` hand you."),
            *((f":doc:`{name}`", self._first_sentence(sys.modules[name])) for name in modules),
        ]
        pages["index"] = [
            *_title("Reference"),
            *_table(("Page", "Has"), rows),
            "The :ref:`index <genindex>` lists every name.",
            "",
            *self._menu(["losses", "own_loss", *(f"{name.removeprefix('rlcore.')} <{name}>" for name in modules)]),
        ]
        return pages

    def _own(self, module: str) -> list[Entry]:
        entries = [entry for entry in self.entries.values() if entry.module == module]
        return [entry for entry in entries if not entry.is_loss and not any(entry is one for one in self.handed)]

    @staticmethod
    def _menu(pages: list[str]) -> list[str]:
        return [".. toctree::", *_indented([":hidden:", "", *pages]), ""]

    def _first_sentence(self, thing: Any) -> str:
        paragraph = " ".join(inspect.cleandoc(thing.__doc__ or "").partition("\n\n")[0].split())
        sentence = re.split(r"(?<!\bal)\.\s(?=[A-Z`])", paragraph)[0].rstrip(":.")
        return "".join(to_rst([sentence + "."], self.links)) if sentence else ""

    def _summary(self, entries: list[Entry]) -> list[str]:
        return _table(("Name", "Is"), [(f":py:obj:`~{e.path}`", self._first_sentence(e.value)) for e in entries])

    def _loss_page(self, entry: Entry) -> list[str]:
        statement = [".. code-block:: python", "", f"   from {entry.module} import {entry.name}", ""]
        return [*_title(entry.name), *statement, *self._object(entry), *_keys_table(entry.value)]

    def _module_page(self, name: str) -> list[str]:
        module, own = sys.modules[name], self._own(name)
        lines = [*_title(name), f".. py:module:: {name}", "", *to_rst(inspect.getdoc(module).splitlines(), self.links)]
        others = [self.entries[one] for one in module.__all__ if not any(one == entry.name for entry in own)]
        if others:
            lines += [
                f"It {'also exports' if own else 'exports'} "
                + ", ".join(f":py:obj:`~{entry.path}`" for entry in others)
                + ".",
                "",
            ]
        for entry in sorted(
            own, key=lambda entry: (not inspect.isclass(entry.value), not inspect.isroutine(entry.value))
        ):
            lines += self._object(entry)
        return lines

    def _handed_page(self) -> list[str]:
        lines = [
            *_title("Inside your own loss"),
            "A loss's ``compute`` gets a ``Transitions``, and ``add_network`` returns a ``Network``. The other objects",
            "here come from those two. You build none of them yourself. :doc:`/extending` shows them at work.",
            "",
        ]
        for entry in self.handed:
            members = described_members(entry.value, self.classes)
            lines += self._unbuilt(entry, [name for name in members if name in self.named or name.startswith("_")])
        return lines

    def _unbuilt(self, entry: Entry, members: list[str]) -> list[str]:
        """Document a class without its constructor and its inner parts, which its own sections describe."""
        text = re.split(r"\n(?:Args|Attributes):\n", inspect.getdoc(entry.value) or "")[0]
        body = [*to_rst(text.splitlines(), self.links), *_members(entry, members)]
        return [f".. py:currentmodule:: {entry.module}", "", f".. py:class:: {entry.name}", "", *_indented(body)]

    def _result(self, function: Any) -> list[str]:
        """Document the class that a function returns, if it has no other place."""
        cls = inspect.unwrap(function).__globals__.get(function.__annotations__.get("return"))
        if not (inspect.isclass(cls) and _is_ours(cls)) or cls in self.classes:
            return []
        self.classes.add(cls)
        return self._unbuilt(Entry(cls.__module__, cls.__name__, cls), described_members(cls, self.classes))

    def _grouped(self, cls: type) -> list[tuple[str, list[str]]]:
        """Return a class's members under their headings. Only ``LossModule`` has enough of them for that."""
        if cls is LossModule:
            return [(title, names.split()) for title, names in self.groups.items()]
        return [("", described_members(cls, self.classes))]

    def _object(self, entry: Entry) -> list[str]:
        value, lines = entry.value, [f".. py:currentmodule:: {entry.module}", ""]
        if inspect.isclass(value):
            options = [":members:", ":undoc-members:"] if issubclass(value, enum.Enum) else []
            parent = next((self.links.get(b.__name__) for b in value.__mro__[1:] if b in self.classes), None)
            more = ["", f"It also has the members of :py:class:`~{parent}`."] if parent else []
            for title, names in self._grouped(value):
                more += ["", *([f".. rubric:: {title}", ""] if title else []), *_members(entry, names)]
            kind = "exception" if issubclass(value, Exception) else "class"
            return [*lines, f".. auto{kind}:: {entry.name}", *_indented([*options, *more]), ""]
        if inspect.isfunction(value) and value.__name__ != entry.name and value.__name__ in self.entries:
            alias = f"Another name of :py:func:`~{self.entries[value.__name__].path}`."
            return [*lines, f".. py:function:: {entry.name}(...)", *_indented(["", alias]), ""]
        if inspect.isfunction(value):
            return [*lines, f".. autofunction:: {entry.name}", "", *self._result(value)]
        shown = [f":value: {value!r}"] if isinstance(value, tuple | str | int | float) else []
        text = to_rst(_comment_above(entry.name), self.links)
        return [*lines, f".. py:data:: {entry.name}", *_indented([*shown, "", *text]), ""]


def _constructor(app: Sphinx, what: str, name: str, thing: Any, *_: object) -> tuple[str, None] | None:
    """Show the arguments of ``__init__``. autodoc would show those of tensordict's ``__new__``, which takes any."""
    if what != "class" or not inspect.isfunction(thing.__init__) or issubclass(thing, enum.Enum):
        return None
    parameters = list(inspect.signature(thing.__init__).parameters.values())[1:]
    return stringify_signature(inspect.Signature(parameters), show_annotation=False), None


def _link_names(app: Sphinx, tree: nodes.document) -> None:
    """Link each public name in the manual's pages to its place in the reference."""
    if app.env.docname.startswith("reference/"):
        return
    for node in list(tree.findall(nodes.literal)):
        target = app.config.docstring_links.get(node.astext().removeprefix("rlcore."))
        if target and isinstance(node.parent, nodes.paragraph):
            node.replace_self(pending_xref("", node.deepcopy(), refdomain="py", reftype="obj", reftarget=target))


def _write(app: Sphinx, config: Config) -> None:
    reference, folder = Reference(config, Path(app.srcdir)), Path(app.srcdir) / "reference"
    config.docstring_links = reference.links
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, lines in reference.pages().items():
        (folder / f"{name}.rst").write_text("\n".join(lines), encoding="utf-8")


def setup(app: Sphinx) -> None:
    for name in ("reference_modules", "reference_handed", "reference_handed_pages"):
        app.add_config_value(name, [], "env")
    app.add_config_value("reference_groups", {}, "env")
    app.connect("autodoc-process-signature", _constructor)
    app.connect("doctree-read", _link_names)
    app.connect("config-inited", _write)
