"""Switches a library that imports ``torchrl.objectives`` to rlcore, without editing it."""

from __future__ import annotations

import contextlib
import importlib
import sys
import warnings
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Self

from rlcore import objectives
from rlcore.compat import originals
from rlcore.objectives import functional as loss_functions
from rlcore.objectives import utils, value
from rlcore.objectives.value import functional

__all__ = ["patch_torchrl"]

# TorchRL's versions of these serve the losses of both libraries, and rlcore's would not.
_KEPT = ("LossModule", "ValueEstimators", "add_random_module")
_REPLACEMENTS: dict[int, object] = {}  # by the id of TorchRL's class or function


class _PatchedModule(ModuleType):
    """Shows rlcore's names to the outside. Its globals stay, so the losses that rlcore lacks run TorchRL's code."""

    def __getattribute__(self, name: str) -> object:
        found = super().__getattribute__(name)
        if id(found) not in _REPLACEMENTS or originals.is_peer_module(sys._getframe(1).f_globals.get("__name__")):
            return found
        return _REPLACEMENTS[id(found)]


def _pairs() -> list[tuple[Any, object]]:
    """Return each of TorchRL's classes and functions that is switched, with rlcore's."""
    importlib.import_module("torchrl.objectives.functional")  # TorchRL itself never imports it.
    modules = (objectives, utils, loss_functions, value, functional)
    ours = {name: getattr(module, name) for module in modules for name in module.__all__}
    pairs = [(originals.original(name), one) for name, one in ours.items() if name not in _KEPT]
    # What TorchRL defines elsewhere, such as `symlog`, also serves its networks.
    return [(theirs, one) for theirs, one in pairs if originals.is_peer_module(getattr(theirs, "__module__", None))]


def _with_nested(definition: Any) -> Iterator[Any]:
    yield definition
    for member in vars(definition).values():
        if isinstance(member, type) and member.__qualname__.startswith(f"{definition.__qualname__}."):
            yield member


def _early_importers(replaced: list[Any]) -> list[str]:
    """Return the packages that already hold one of these, or have extended one."""
    ids = set(map(id, replaced))
    classes: list[type[object]] = [one for one in replaced if isinstance(one, type)]
    names = {child.__module__ for one in classes for child in one.__subclasses__()}
    for name, module in sys.modules.copy().items():
        # Past the module's own lookup, which would load a lazy one.
        held = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if not ids.isdisjoint(map(id, held.copy().values())):
            names.add(name)
    outside = [name.split(".") for name in names if not originals.is_peer_module(name)]
    return sorted({".".join(path[: 2 if path[0] == "torchrl" else 1]) for path in outside} - {"rlcore"})


class patch_torchrl:
    """Make later imports from ``torchrl.objectives`` and its submodules give rlcore's classes and functions.

    Call it before importing the library that is to switch, such as BenchMARL. A module that has already imported one
    of these names keeps TorchRL's, and a warning names it. What rlcore lacks stays TorchRL's, and so does what serves
    both libraries, such as ``LossModule`` and ``ValueEstimators``.

    It holds in this process until ``undo`` or the end of a ``with`` block. A second call changes nothing, and nor does
    undoing that one.

    >>> import rlcore, torchrl.objectives
    >>> with patch_torchrl():
    ...     from torchrl.objectives import SACLoss
    >>> SACLoss is rlcore.objectives.SACLoss
    True
    >>> torchrl.objectives.SACLoss is SACLoss
    False
    """

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()
        if _REPLACEMENTS:
            return
        pairs = _pairs()
        replaced = [theirs for theirs, _ in pairs]
        if early := _early_importers(replaced):
            warnings.warn(
                f"patch_torchrl: {', '.join(early)} imported from torchrl.objectives before this call, and those names "
                "stay TorchRL's. To switch them, call it first.",
                stacklevel=2,
            )
        # Pickle stores a class by its module and name, and refuses one that it does not find there.
        for definition in [one for theirs in replaced for one in _with_nested(theirs)]:
            self._set(definition, "__module__", originals.__name__)
        # TorchRL's losses check an estimator's type, and should admit the ones that an import now gives.
        either = (originals.original("ValueEstimatorBase"), value.ValueEstimatorBase)
        for module in originals.peer_modules():
            if {"LossModule", "ValueEstimatorBase"} <= vars(module).keys():
                self._set(module, "ValueEstimatorBase", either)
            self._set(module, "__class__", _PatchedModule)
        _REPLACEMENTS.update({id(theirs): ours for theirs, ours in [*pairs, (either, value.ValueEstimatorBase)]})
        self._undo.callback(_REPLACEMENTS.clear)

    def _set(self, owner: object, name: str, new: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, new)

    def undo(self) -> None:
        """Make later imports give TorchRL's again. A module that has imported rlcore's keeps them."""
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()
