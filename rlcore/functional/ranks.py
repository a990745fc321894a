"""The collectives behind statistics that span several processes."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor


def total(partial: Tensor) -> Tensor:
    """Return the sum over all ranks."""
    summed = partial.detach().clone()
    dist.all_reduce(summed)
    if not partial.requires_grad:
        return summed
    # The value is global. The gradient is this rank's share, scaled because DDP averages the ranks.
    return summed + (partial - partial.detach()) * dist.get_world_size()


def largest(own: Tensor) -> Tensor:
    """Return the maximum over all ranks, in place."""
    dist.all_reduce(own, dist.ReduceOp.MAX)
    return own


def first(own: Tensor) -> Tensor:
    """Return what the first rank has."""
    own = own.contiguous()
    dist.broadcast(own, 0)
    return own


def _spread(own: Tensor) -> Tensor:
    """Return every rank's one number, in the ranks' order."""
    numbers = own.new_zeros(dist.get_world_size())
    numbers[dist.get_rank()] = own
    dist.all_reduce(numbers)
    return numbers


def before_and_in_all(count: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sum of a count over the ranks before this one, and over all."""
    counts = _spread(count)
    return counts[: dist.get_rank()].sum(), counts.sum()


def joined(rows: Tensor) -> Tensor:
    """Return the rows of every rank, joined along the first dimension."""
    before, count = before_and_in_all(rows.new_full((), len(rows), dtype=torch.long))
    every = rows.new_zeros(int(count), *rows.shape[1:])
    every.narrow(0, int(before), len(rows)).copy_(rows)
    dist.all_reduce(every)
    return every
