"""Cuts a batch into runs of consecutive steps, which is what a recurrent network may remember across."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.timeline import Timeline


@dataclass
class Segments:
    """Runs of similar length, padded to ``[runs, longest]`` by repeating each one's last step.

    Attributes:
        index: each position's place in the flattened batch.
        valid: false on the padding.
        fresh: whether each run begins an episode, and so starts from a zero state.
        warm: how many leading steps are burn-in.
    """

    index: Tensor
    valid: Tensor
    fresh: Tensor
    warm: int


def split(timeline: Timeline, inputs: Sequence[Key], burn_in: int, singly: bool) -> Iterator[Segments]:
    """Yield the batch's runs, grouped by length so that padding at most doubles the memory."""
    start, fresh = timeline.runs(inputs)
    live = torch.ones_like(start) if timeline.real is None else timeline.real
    warming = timeline.burn_in(burn_in) & live if burn_in else torch.zeros_like(live)
    place = torch.arange(live.numel(), device=live.device).view(live.shape)
    place, live, start, fresh, warming = (
        x.movedim(timeline.dim, -1).flatten() for x in (place, live, start, fresh, warming)
    )
    first = start.nonzero().squeeze(1)
    run = start.cumsum(0) - 1
    lengths, warm = (torch.bincount(run[flag], minlength=len(first)) for flag in (live, warming))
    counted = lengths > warm
    if not counted.any():  # Nothing counts, but the outputs' shapes are still needed.
        yield Segments(place[:1, None], torch.ones_like(live[:1, None]), fresh[:1], 0)
        return
    first, lengths, warm = first[counted], lengths[counted], warm[counted]
    kind = first if singly else lengths.clamp_min(8).log2().ceil().long() + 64 * warm
    for one in kind.unique():
        chosen = kind == one
        length = lengths[chosen, None]
        offset = torch.arange(int(length.max()), device=live.device)
        index = place[first[chosen, None] + torch.minimum(offset, length - 1)]
        yield Segments(index, offset < length, fresh[first[chosen]], int(warm[chosen][0]))
