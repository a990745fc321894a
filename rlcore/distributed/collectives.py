"""Statistics over all ranks. Each function is one collective, which every rank must call, unless it says otherwise.

A statistic has the global value. Its gradient on a rank is that rank's share times the number of ranks, because DDP
then takes the mean.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.functional.host import outside_the_graph

P = ParamSpec("P")
T = TypeVar("T")


def _uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    return cast("Callable[P, T]", torch.compiler.disable(function))


class Summing:
    """One ``all_reduce`` of a tensor like ``x``, as a recorded graph calls it."""

    def __init__(self, x: Tensor) -> None:
        self._shape = x.shape
        self._dtype = x.dtype
        self._device = x.device

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        total = given[0].clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return [total]

    def with_ones(self) -> None:
        """Take part with nothing to give."""
        self([torch.ones(self._shape, dtype=self._dtype, device=self._device)])


def _summed(x: Tensor) -> Tensor:
    return outside_the_graph(Summing(x), x.detach())[0]


class _Total(torch.autograd.Function):
    """The sum over all ranks.

    Where each rank uses it on its own steps, the ranks' gradients differ and are summed too. An output of the loss gets
    the same gradient on every rank, which spares that collective.
    """

    @staticmethod
    def forward(ctx: Any, own: Tensor, is_output: bool) -> Tensor:
        ctx.is_output = is_output
        ctx.set_materialize_grads(False)
        return _summed(own)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        return grad * dist.get_world_size() if ctx.is_output else _summed(grad), None


@_uncompiled
def note_use_on_steps(x: Tensor) -> None:
    """Find the sums that ``x``, which differs between the ranks, was computed from. They are no mere outputs."""
    nodes: list[Any] = [x.grad_fn]
    seen = {None}
    while nodes:
        node = nodes.pop()
        if hasattr(node, "is_output"):
            node.is_output = False
        elif node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]


@_uncompiled
def total(own: Tensor, is_output: bool = False) -> Tensor:
    """Return the sum over all ranks. Unless it ``is_output``, its gradient takes a collective too."""
    if not own.requires_grad:
        return _summed(own)
    note_use_on_steps(own)
    return cast(Tensor, _Total.apply(own, is_output))  # type: ignore[no-untyped-call]


def quotient(own: Tensor, count: Tensor | int, least: float = 1, is_output: bool = False) -> Tensor:
    """Return the sum over all ranks, divided by that of ``count``, or by ``least`` if that is more."""
    counts = count.to(own.dtype).expand_as(own) if isinstance(count, Tensor) else torch.full_like(own, count)
    above, below = total(torch.stack([own, counts]), is_output).unbind()
    return above / below.clamp_min(least)


@_uncompiled
def largest(own: Tensor) -> Tensor:
    """Return the maximum over all ranks, which is NaN if any rank's is."""
    return of_each_rank(own).amax(0)


@_uncompiled
def of_each_rank(own: Tensor) -> Tensor:
    """Stack a tensor that has one shape on all ranks. It has no gradient."""
    stack = own.new_zeros(dist.get_world_size(), *own.shape)
    stack[dist.get_rank()] = own.detach()
    return _summed(stack)


@_uncompiled
def joined(rows: Tensor) -> Tensor:
    """Return the rows of every rank. It takes two collectives."""
    lengths = of_each_rank(torch.tensor(len(rows), device=rows.device)).tolist()
    before, after = sum(lengths[: dist.get_rank()]), sum(lengths[dist.get_rank() + 1 :])
    blanks = [rows.new_zeros(length, *rows.shape[1:]) for length in (before, after)]
    placed = torch.cat([blanks[0], rows, blanks[1]])
    return total(placed.byte()).bool() if rows.dtype is torch.bool else total(placed)


def before_and_in_all(count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of a count over the ranks before this one, and over all."""
    counts = of_each_rank(count)
    return counts[: dist.get_rank()].sum(), counts.sum()


def pooled(moments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count, mean and sum of squared deviations of all ranks, from a stack of this rank's three.

    The formula is that of Chan et al. (1979).
    """
    count, centre, squares = of_each_rank(moments).unbind(1)
    in_all = count.sum(0)
    overall = (count * centre).sum(0) / in_all.clamp_min(1)
    return in_all, overall, squares.addcmul(count, (centre - overall).square()).sum(0)
