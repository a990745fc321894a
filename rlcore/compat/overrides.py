"""Subclasses that are written as for TorchRL: their methods get TensorDicts, distributions and the loss's modes."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar, cast

import torch
from tensordict import TensorDictBase

from rlcore.batch.entries import replace_entry
from rlcore.batch.transitions import Transitions
from rlcore.compat.own_code import is_named_in_code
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

    first = list(inspect.signature(method).parameters.values())[1:2]
    wants_step = takes_step and any(one.name == "step" or "Transitions" in str(one.annotation) for one in first)

    def call(self: _Loss, args: tuple[object, ...], kwargs: dict[str, object]) -> T:
        if wants_step and args:
            step = self.read_batch(args[0]) if isinstance(args[0], TensorDictBase) else args[0]
            return method(self, step, *args[1:places], **kwargs)
        shown = [_as_in_torchrl(arg) for arg in args[:places]]
        try:
            with _priority_copied_back(args[0], shown[0]) if takes_step and shown else contextlib.nullcontext():
                return method(self, *shown, **kwargs)
        except AttributeError as error:
            if takes_step and shown and error.obj is shown[0] and hasattr(Transitions, error.name or ""):
                raise TypeError(
                    f"{method.__qualname__} got a TensorDict, which has no {error.name}. Mark it with @rlcore.term."
                ) from error
            raise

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


def private_advice(name: str) -> str:
    """Return what to do about a private method of TorchRL's."""
    if name == "_log_weight":
        return "Use log_ratio_of(step, log_prob, old_log_prob), or surrogate_terms."
    return "Move that code into a public method: see 'Writing a loss' in the manual."


def refuse_private_overrides(cls: type, inherited: type) -> None:
    """Refuse a class that replaces private methods of TorchRL's, unless its own code calls them: rlcore never does.

    ``inherited`` is the rlcore class that it extends; plain mixins before that count as its own.
    """
    own = [base for base in cls.__mro__ if not base.__module__.startswith("rlcore.") and base not in inherited.__mro__]
    private = private_methods_of_twin(cls) if own else set()
    for name in sorted({name for base in own for name in vars(base) if name in private}):
        if not is_named_in_code(own, name):
            raise TypeError(
                f"{cls.__name__} overrides {name}, which is private to TorchRL and which rlcore never calls. "
                + private_advice(name)
            )
