"""TorchRL's classes and functions by name, for pickles: ``patch_torchrl`` puts rlcore's where pickle would look.

Pickles that were written under the patch name this module, so it must keep its name.
"""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

import torchrl.objectives

_PACKAGE: str = torchrl.objectives.__name__


def is_peer_module(name: object) -> bool:
    """Say whether this is the name of ``torchrl.objectives`` or of a module below it."""
    return f"{name}.".startswith(f"{_PACKAGE}.")


def peer_modules() -> list[ModuleType]:
    """Return those modules, as far as they are imported."""
    return [module for name, module in sys.modules.copy().items() if is_peer_module(name)]


def original(name: str) -> Any:
    """Return TorchRL's class or function of this name, patched or not; or ``None``."""
    return next((vars(module)[name] for module in peer_modules() if callable(vars(module).get(name))), None)


def restore_original(unpickled: object, state: dict[str, Any]) -> None:
    """Make an object TorchRL's again, if a pickle of TorchRL's class has found rlcore's under that name."""
    kind = type(unpickled)
    theirs = original(kind.__name__) if kind.__module__.startswith("rlcore.") else None
    if theirs is None:
        raise TypeError(f"{kind.__name__} was pickled with TorchRL's base class. Load it without patch_torchrl().")
    object.__setattr__(unpickled, "__class__", theirs)
    getattr(unpickled, "__setstate__", vars(unpickled).update)(state)


def __getattr__(name: str) -> object:
    found = None if name.startswith("_") else original(name)
    if found is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return found
