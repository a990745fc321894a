"""Keeps the ranks of a distributed loss on one way, so that their collectives pair up.

In each update all ranks are eager, or all record, or all run the graphs that they recorded together.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rlcore.distributed import collectives
from rlcore.distributed.wrapper import DistributedLoss
from rlcore.functional.host import CallOut
from rlcore.internals import unobserved
from rlcore.training.update import Update

MOST_VARIANTS = 3  # graphs for one kind of batch, which assume different values
Offer = tuple[int, bool]  # a graph's number, and whether it must be checked


class Alone:
    """One process, which has nobody to agree with.

    Attributes:
        obstacle: why no graph can stand for the update, if so.
    """

    are_several = False

    @property
    def obstacle(self) -> str | None:
        return None

    def agreed(self, offers: Iterable[Offer] | None) -> Iterable[Offer] | None:
        """Return the graphs that all ranks offer, in one order; ``None`` if any rank is eager."""
        return offers

    def any_of(self, *flags: bool) -> list[bool]:
        """Say of each flag whether it is set on any rank."""
        return [*flags]

    def are_alike(self, numbers: Sequence[int] | None) -> bool:
        """Say whether all ranks have the same numbers."""
        return True

    def average(self, is_broken: Tensor | None, is_bad: Tensor) -> tuple[Tensor | None, Tensor]:
        """After a pass that went past DDP, average buffers and gradients. Return the flags of any rank."""
        return is_broken, is_bad

    def answer(self, call_outs: Sequence[CallOut]) -> None:
        """Take part in the collectives that a failed graph has left, and tell the others that it is broken."""


class Ranks(Alone):
    """The processes of a loss from ``distribute``."""

    are_several = True

    def __init__(self, update: Update, wrapper: DistributedLoss) -> None:
        self._update = update
        self._wrapper = wrapper

    @property
    def obstacle(self) -> str | None:
        wrapper = self._wrapper
        is_plain = wrapper.has_usual_options and wrapper.require_backward_grad_sync and not wrapper._comm_hooks
        is_plain = is_plain and not any(p._post_accumulate_grad_hooks for p in self._update.trained.all)
        return None if is_plain else "DDP has an option or a hook that a graph would leave out"

    def _of_each(self, numbers: Sequence[int]) -> list[list[int]]:
        with unobserved():
            own = torch.zeros(dist.get_world_size(), len(numbers), dtype=torch.long)
            own[dist.get_rank()] = torch.tensor(numbers)
            dist.all_reduce(every := own.to(self._wrapper.device))
            found: list[list[int]] = every.tolist()
        return found

    def agreed(self, offers: Iterable[Offer] | None) -> Iterable[Offer] | None:
        coded = [2 * number + is_due for number, is_due in offers or ()]
        rows = self._of_each([offers is None, *coded, *[0] * (MOST_VARIANTS - len(coded))])
        if any(row[0] for row in rows):
            return None
        held = [{code // 2: bool(code % 2) for code in row[1:] if code} for row in rows]
        return [(number, any(one[number] for one in held)) for number in held[0] if all(number in one for one in held)]

    def any_of(self, *flags: bool) -> list[bool]:
        return [any(column) for column in zip(*self._of_each(flags), strict=True)]

    def are_alike(self, numbers: Sequence[int] | None) -> bool:
        first, *others = self._of_each([hash(tuple([-2] if numbers is None else numbers))])
        return all(one == first for one in others)

    def average(self, is_broken: Tensor | None, is_bad: Tensor) -> tuple[Tensor | None, Tensor]:
        self._wrapper.buffer_averaging()()
        learning = [p for p in self._update.trained.all if p.requires_grad]
        are_used = self.any_of(*[p.grad is not None for p in learning])
        used = [p for p, is_used in zip(learning, are_used, strict=True) if is_used]
        grads = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() / dist.get_world_size() for p in used]
        flags = torch.stack([torch.zeros_like(is_bad) if is_broken is None else is_broken.to(is_bad.device), is_bad])
        *means, flags = collectives.total(torch.cat([*grads, flags.float()])).split([*map(len, grads), 2])
        for parameter, mean in zip(used, means, strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(mean.view(parameter.shape))
        return flags[0] != 0, flags[1] != 0

    def answer(self, call_outs: Sequence[CallOut]) -> None:
        for call_out in call_outs:
            if isinstance(call_out, collectives.Summing):
                call_out.with_ones()


def ranks_of(update: Update) -> Alone:
    """Return the processes that do this update together."""
    return Ranks(update, update.call) if isinstance(update.call, DistributedLoss) else Alone()
