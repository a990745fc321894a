"""Subclasses that are written as for TorchRL: their methods get TensorDicts, distributions and the loss's modes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar, cast

import torch
from tensordict import TensorDictBase

from rlcore.batch.entries import replace_entry
from rlcore.batch.transitions import Transitions
from rlcore.compat.types import private_methods_of_twin
from rlcore.networks.policy import Policy

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])
# An override's name and the arguments that it has no place for. Its call of the parent gets them back.
_WITHHELD = contextvars.ContextVar[tuple[str, int, tuple[object, ...]]]("rlcore_withheld", default=("", 0, ()))


class _Loss(Protocol):
    def read_batch(self, batch: TensorDictBase, /) -> Transitions: ...

    def run_in_loss_modes(self, work: Callable[[], T], /) -> T: ...


def overridable(method: Method, takes_step: bool = False) -> Method:
    """Mark a method that rlcore calls with its own objects, and that a subclass may replace in TorchRL's style."""

    @functools.wraps(method)
    def with_all_arguments(self: object, *args: object, **kwargs: object) -> object:
        name, shown, withheld = ("", 0, ()) if torch.compiler.is_compiling() else _WITHHELD.get()
        is_resumed = name == method.__name__ and len(args) == shown and not kwargs
        return method(self, *args, *(withheld if is_resumed else ()), **kwargs)

    marked = method if takes_step else cast(Method, with_all_arguments)
    vars(marked)["takes_step"] = takes_step
    return marked


def _as_in_torchrl(argument: object) -> object:
    if isinstance(argument, Transitions):
        return argument.as_tensordict()
    return argument.distribution if isinstance(argument, Policy) else argument


@contextlib.contextmanager
def _priority_copied_back(step: object, shown: object) -> Iterator[None]:
    """Give the batch the priority that an override writes into a copy of it."""
    if not (isinstance(step, Transitions) and isinstance(shown, TensorDictBase) and "priority" in step.keys):
        yield
        return
    before = shown.get(step.key("priority"), None)
    yield
    written = shown.get(step.key("priority"), None)
    if written is not before and shown is not step.batch:
        replace_entry(step.batch, step.key("priority"), written)


def _adapted(method: Callable[..., T], takes_step: bool) -> Callable[..., T]:
    kinds = [parameter.kind for parameter in inspect.signature(method).parameters.values()]
    positional = [kind for kind in kinds if kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
    places = None if inspect.Parameter.VAR_POSITIONAL in kinds else len(positional) - 1

    def call(self: _Loss, args: tuple[object, ...], kwargs: dict[str, object]) -> T:
        shown = [_as_in_torchrl(arg) for arg in args[:places]]
        try:
            with _priority_copied_back(args[0], shown[0]) if takes_step and shown else contextlib.nullcontext():
                return method(self, *shown, **kwargs)
        except AttributeError as error:
            if not (takes_step and shown and error.obj is shown[0] and isinstance(shown[0], TensorDictBase)):
                raise
            step = args[0] if isinstance(args[0], Transitions) else self.read_batch(shown[0])
            if not hasattr(step, error.name or ""):
                raise
        # It asked for what only a step has, so it is written as rlcore's own terms are and only lacks @term.
        return method(self, step, *args[1:places], **kwargs)

    @functools.wraps(method)
    def override(self: _Loss, *args: object, **kwargs: object) -> T:
        if places is None or len(args) <= places:
            return self.run_in_loss_modes(lambda: call(self, args, kwargs))
        token = _WITHHELD.set((method.__name__, places, args[places:]))
        try:
            return self.run_in_loss_modes(lambda: call(self, args, kwargs))
        finally:
            _WITHHELD.reset(token)

    vars(override)["takes_step"] = takes_step
    return override


def _in_loss_modes(method: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(method)
    def in_modes(self: _Loss, *args: object, **kwargs: object) -> T:
        return self.run_in_loss_modes(lambda: method(self, *args, **kwargs))

    return in_modes


def adapt_overrides(cls: type) -> None:
    """Wrap the methods with which a new class replaces marked ones, its ``forward``, and its own ``*_loss``."""
    marks = {
        name: member.takes_step
        for base in reversed(cls.__mro__[1:])
        for name, member in vars(base).items()
        if inspect.isfunction(member) and hasattr(member, "takes_step")
    }
    for name in {*marks, *vars(cls)}:
        method = inspect.getattr_static(cls, name)  # It may come from a mixin.
        if not inspect.isfunction(method) or hasattr(method, "takes_step"):
            continue
        if name in marks:
            setattr(cls, name, _adapted(method, marks[name]))
        elif name == "forward" or (name.endswith("_loss") and not name.startswith("_")):
            setattr(cls, name, _in_loss_modes(method))


def warn_of_private_overrides(cls: type, inherited: type) -> None:
    """Name the private methods of TorchRL's that a new class replaces, since rlcore never calls them.

    ``inherited`` is the rlcore class that it extends; plain mixins before that count as its own.
    """
    private = private_methods_of_twin(cls)
    own = [
        base for base in cls.__mro__ if base is cls or not (issubclass(base, inherited) or base in inherited.__mro__)
    ]
    names = sorted({name for base in own for name in vars(base) if name in private})
    if names:
        warnings.warn(
            f"{cls.__name__} overrides {', '.join(names)}, which is private to TorchRL and which rlcore never calls. "
            "Move that code into a public method: see 'Writing a loss' in the manual.",
            stacklevel=3,
        )
