"""Turns rlcore's docstrings into reStructuredText.

They are written to be read in a terminal: Google-style sections, code in single or double backticks, and
equations as indented blocks. Any other character means itself.
"""

import re
from collections.abc import Iterator, Mapping

from sphinx.application import Sphinx
from sphinx.ext.napoleon import Config, GoogleDocstring

_LISTS = ("Args", "Attributes", "Raises", "Returns", "Yields")
_SECTION = re.compile(rf"({'|'.join(_LISTS)}|Examples?|Notes?|Warnings?):")
_CODE = re.compile(r"(?::\w+:)?(``.+?``|`[^`]+`)", re.DOTALL)
_LEAD = re.compile(r"(?:^|(?<=\.)\s)(Reads|Writes|Returns|Also returns)\b")
_NAPOLEON = Config(napoleon_use_ivar=True, napoleon_use_rtype=False)


def _inline(text: str, links: Mapping[str, str]) -> str:
    """Mark up the code in a paragraph, link the names in ``links``, and escape the rest."""
    parts = _CODE.split(text)
    for index, part in enumerate(parts):
        if index % 2 == 0:
            parts[index] = re.sub(r"[\\*|`]|_(?!\w)", r"\\\g<0>", part)
            continue
        code = part.strip("`").strip()
        parts[index] = f":py:obj:`~{links[code]}`" if code in links else f"``{code}``"
        if re.search(r"[^\s(\[{\"'/:-]\Z", parts[index - 1]):
            parts[index] = "\\ " + parts[index]
        if re.match(r"[^\s)\]}\"'/:.,;!?-]", parts[index + 1]):
            parts[index] += "\\ "
    return "".join(parts)


def _blocks(lines: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Split a docstring into runs of lines, each of one kind: section, doctest, fence, indented, bullets or prose."""
    start = 0
    while start < len(lines):
        first, end = lines[start], start + 1
        if not first:
            start = end
            continue
        if _SECTION.fullmatch(first) or first.startswith(" "):
            kind, goes_on = "indented" if first.startswith(" ") else "section", r"$| "
        elif first.startswith(">>>"):
            kind, goes_on = "doctest", r"."
        elif first.startswith("```"):
            kind, goes_on = "fence", r"(?!```)"
        elif first.startswith("- "):
            kind, goes_on = "bullets", r"- | "
        else:
            kind, goes_on = "prose", rf"(?!>>>|```|- |{_SECTION.pattern}$)\S"
        while end < len(lines) and re.match(goes_on, lines[end]):
            end += 1
        yield kind, lines[start:end]
        start = end + (kind == "fence")


def _code_block(language: str, lines: list[str]) -> list[str]:
    return [f".. code-block:: {language}", "", *(f"    {line}".rstrip() for line in lines)]


def _prose(lines: list[str], links: Mapping[str, str]) -> list[str]:
    """Return a paragraph, or several where its sentences say what is read, written or returned."""
    text = re.sub(r"::$", ":", _inline("\n".join(lines), links))
    if re.search(r"(?:^|\.\s)(?:Reads|Writes)\b", text):  # Elsewhere "Returns" may be the noun.
        text = _LEAD.sub(r"\n\n**\1**", text).lstrip()
    return text.split("\n")


def _section(lines: list[str], links: Mapping[str, str]) -> list[str]:
    title, body = lines[0][:-1], lines[1:]
    if title in ("Returns", "Yields"):  # Napoleon would take what precedes a colon for a type.
        return [f":{title.lower()}: " + _inline(" ".join(" ".join(body).split()), links)]
    if title in _LISTS:
        entries = re.findall(r"^    (\S.*?):\s(.*(?:\n {5,}.*)*)", "\n".join(body), re.MULTILINE)
        said = [f"    {name}: {_inline(' '.join(text.split()), links)}" for name, text in entries]
        return GoogleDocstring([lines[0], *said], _NAPOLEON, what="function").lines()
    return [f".. rubric:: {title}", "", *to_rst([line[4:] for line in body], links)]


def to_rst(lines: list[str], links: Mapping[str, str]) -> list[str]:
    """Convert a dedented docstring. ``links`` has the full name of each object that it may refer to."""
    out: list[str] = []
    for kind, block in _blocks([line.rstrip() for line in lines]):
        if kind == "section":
            out += _section(block, links)
        elif kind == "doctest":
            out += _code_block("pycon", block)
        elif kind == "fence":
            out += _code_block(block[0].strip("`") or "text", block[1:])
        elif kind == "indented":
            out += _code_block("pycon" if block[0].lstrip().startswith(">>>") else "text", block)
        elif kind == "bullets":
            out += _inline("\n".join(block), links).split("\n")
        else:
            out += _prose(block, links)
        out.append("")
    return out


def _convert(app: Sphinx, what: str, name: str, thing: object, options: object, lines: list[str]) -> None:
    lines[:] = to_rst(lines, app.config.docstring_links)


def setup(app: Sphinx) -> None:
    app.add_config_value("docstring_links", {}, "env")
    app.connect("autodoc-process-docstring", _convert)
