"""Tensors whose values other ranks still have to add to, so that many statistics can share one collective."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, ParamSpec, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import return_and_correct_aliasing

P = ParamSpec("P")
T = TypeVar("T")
# These always share their input's memory, and so get their values when it does.
_VIEWS = frozenset(
    [
        "alias",
        "detach",
        "expand",
        "permute",
        "select",
        "slice",
        "split",
        "squeeze",
        "t",
        "transpose",
        "unbind",
        "unsqueeze",
        "view",
    ]
)
_ARITHMETIC = frozenset(["_to_copy", "amax", "amin", "cat", "clone", "copy_", "max", "mean", "min", "stack", "sum"])


def eager(function: Callable[P, T]) -> Callable[P, T]:
    """Keep a function out of compiled code."""
    return cast("Callable[P, T]", torch.compiler.disable(function))


class Backlog:
    """The work that waits for the next collective.

    Args:
        fetch: makes that collective, and then calls ``run``.
    """

    def __init__(self, fetch: Callable[[], None]) -> None:
        self._fetch, self.is_done = fetch, False
        self._work: list[Callable[[], object]] = []

    def add(self, work: Callable[[], object]) -> None:
        """Do ``work`` after the collective."""
        self._work.append(work)

    def fill(self, place: Tensor, compute: Callable[[], Tensor | float]) -> Pending:
        """Return a tensor that will hold what ``compute`` gives after the collective."""
        self.add(lambda: place.copy_(compute()))  # type: ignore[arg-type]
        return Pending(place, self)

    def wait(self) -> None:
        """Make the collective, unless that is done."""
        if not self.is_done:
            self._fetch()
        if not self.is_done:
            raise RuntimeError("This statistic across ranks has no value, because computing it has failed before.")

    def run(self) -> None:
        """Do the work, in order."""
        with torch.inference_mode():  # The only mode that may write to tensors of every mode.
            for work in self._work:
                work()
        self.is_done, self._work = True, []


class Pending(Tensor):
    """A tensor that gets its value from the next collective.

    Arithmetic with its like and with single numbers waits too. Any other use makes the collective at once, so nothing
    ever sees the tensor unfilled. This happens below autograd, which therefore records the ordinary graph.
    """

    place: Tensor
    backlog: Backlog
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, place: Tensor, backlog: Backlog) -> Pending:
        self = Tensor._make_wrapper_subclass(
            cls, place.shape, place.stride(), place.storage_offset(), dtype=place.dtype, device=place.device
        )
        self.place, self.backlog = place, backlog
        return self

    def filled(self) -> Tensor:
        """Return the value, outside autograd. It makes the collective if that is still to come."""
        self.backlog.wait()
        return self.place

    @classmethod
    @eager
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: OpOverload[..., Any], types: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, kind = kwargs or {}, _kind_of(func)
        if kind == "view":
            first, views = args[0], func(args[0].place, *args[1:], **kwargs)
            if isinstance(views, Tensor):
                return Pending(views, first.backlog)
            return [Pending(view, first.backlog) for view in views]
        if kind in ("new", "in place"):
            later = _put_off(func, kind == "in place", args, kwargs)
            if later is not None:
                return later
        result = func(*_each(args, _filled), **dict(zip(kwargs, _each(list(kwargs.values()), _filled), strict=True)))
        return return_and_correct_aliasing(func, args, kwargs, result) if kind == "reshapes itself" else result

    # These read a tensor's memory without an operator.

    def tolist(self) -> Any:
        return self.filled().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return plain(self).numpy(force=force)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(plain(self), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.filled().__reduce_ex__(protocol)


@cache
def _kind_of(func: OpOverload[..., Any]) -> str:
    name = func.overloadpacket.__name__
    if name in _VIEWS and func != torch.ops.aten.view.dtype:
        return "view"
    if torch.Tag.inplace_view in func.tags:
        return "reshapes itself"
    is_arithmetic = name in _ARITHMETIC or torch.Tag.pointwise in func.tags
    schema = func._schema
    if not is_arithmetic or torch.Tag.nondeterministic_seeded in func.tags:
        return "other"
    if [str(one.type) for one in schema.returns] != ["Tensor"] or any(one.is_out for one in schema.arguments):
        return "other"
    return "in place" if schema.is_mutable else "new"


def _each(args: Sequence[Any], change: Callable[[Tensor], Tensor]) -> list[Any]:
    return [change(x) if isinstance(x, Tensor) else _each(x, change) if type(x) in (list, tuple) else x for x in args]


def _filled(x: Tensor) -> Tensor:
    return x.filled() if isinstance(x, Pending) else x


def is_waiting(x: object) -> bool:
    """Say whether reading ``x`` would make a collective."""
    return isinstance(x, Pending) and not x.backlog.is_done


def _put_off(
    func: OpOverload[..., Any], in_place: bool, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Tensor | None:
    """Add an operation to the backlog and return its result, or ``None`` if it is to be done now."""
    tensors = [x for arg in args for x in (arg if type(arg) in (list, tuple) else (arg,)) if isinstance(x, Tensor)]
    backlogs = {x.backlog for x in tensors if isinstance(x, Pending) and not x.backlog.is_done}
    if len(backlogs) != 1 or (in_place and not is_waiting(args[0])):
        return None
    if any(x.numel() > 1 and not is_waiting(x) for x in tensors) or any(isinstance(x, Tensor) for x in kwargs.values()):
        return None
    # A known operand is copied, since its owner may change it before the collective.
    operands = _each(args, lambda x: x.place if isinstance(x, Pending) and is_waiting(x) else _filled(x).clone())
    backlog, compute = backlogs.pop(), partial(func, *operands, **kwargs)
    if in_place:
        backlog.add(compute)
        changed: Tensor = args[0]
        return changed
    try:
        place = compute()  # Only its shape and dtype matter.
    except RuntimeError:  # An integer division by a number that is not yet there, for one.
        return None
    return backlog.fill(place, compute)


def derived(formula: Callable[[Tensor], Tensor], statistic: Tensor) -> Tensor:
    """Return ``formula(statistic)``, a new tensor. For a statistic that waits, it is cheaper as one piece of work.

    The formula must read nothing else that may change, and no value on the host.
    """
    return _derived(formula, statistic) if isinstance(statistic, Pending) else formula(statistic)


@eager
def _derived(formula: Callable[[Tensor], Tensor], statistic: Pending) -> Tensor:
    if statistic.requires_grad or statistic.backlog.is_done:
        return formula(statistic)
    return statistic.backlog.fill(formula(statistic.place), partial(formula, statistic.place))


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Pending) -> Tensor:
        return x.filled().clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def plain(x: Tensor) -> Tensor:
    """Return an ordinary tensor with the value and the graph of ``x``."""
    if not isinstance(x, Pending):
        return x
    value: Tensor = _Plain.apply(x) if x.requires_grad else x.filled()  # type: ignore[no-untyped-call]
    return value
