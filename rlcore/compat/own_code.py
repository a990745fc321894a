"""What the code of a loss's classes refers to."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable

from rlcore.networks.weights.slots import is_library


def _names_in(code: types.CodeType) -> set[object]:
    inner = [_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    return set(code.co_names).union([one for one in code.co_consts if isinstance(one, str)], *inner)


def own_classes(kind: type) -> list[type]:
    """Return the classes in a hierarchy that no library wrote."""
    return [one for one in kind.__mro__ if not is_library(one.__module__) and one is not object]


def is_named_in_code(classes: Iterable[type], name: str) -> bool:
    """Say whether a method of these classes, other than one of that name, mentions an attribute."""
    members = [one for base in classes for key, one in vars(base).items() if key != name]
    functions = [inspect.unwrap(getattr(one, "fget", None) or getattr(one, "__func__", one)) for one in members]
    return any(name in _names_in(one.__code__) for one in functions if inspect.isfunction(one))
