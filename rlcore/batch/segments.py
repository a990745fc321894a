"""Cuts a batch into runs of consecutive steps, which is what a recurrent network may remember across."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.timeline import Timeline


@dataclass
class Segments:
    """Runs of similar length, padded to ``[runs, longest]``.

    Attributes:
        index: each position's place in the flattened batch.
        valid: false on the padding.
        fresh: whether each run's first position begins an episode, and so starts from a zero state.
        warm: how many leading steps are burn-in.
        whole: whether the runs are simply the rows of the batch.
        in_rows: whether they are its rows or slices in order, whatever its layout and its padding.
        starts: if there is one, a row holds several runs, and this flags their first positions. ``fresh`` is then
            about each position, and ``warming`` flags the burn-in.
        first_states, marks: what was laid out for one network, and serves the next.
    """

    index: Tensor
    valid: Tensor
    fresh: Tensor
    warm: int
    whole: bool = False
    in_rows: bool = False
    starts: Tensor | None = None
    warming: Tensor | None = None
    first_states: dict[Key, Tensor] = field(default_factory=dict)
    marks: dict[tuple[Key, int], Tensor] = field(default_factory=dict)


def split(
    timeline: Timeline, start: Tensor, fresh: Tensor, burn_in: int, padding: Literal["some", "none", "one run"]
) -> Iterator[Segments]:
    """Yield the runs that begin at ``start``, in groups.

    With "some" padding they are grouped by length so that it at most doubles the memory.
    """
    live = torch.ones_like(start) if timeline.real is None else timeline.real
    place = torch.arange(live.numel(), device=live.device).view(live.shape)
    steps = row_length(timeline, start) if padding == "some" or (padding == "none" and timeline.real is None) else None
    if steps is not None:
        index, valid, begins = (_rows(x, timeline, steps) for x in (place, live, fresh))
        if not burn_in or valid[:, burn_in:].any():
            yield Segments(index, valid, begins[:, :1], burn_in, live.ndim == 2 and timeline.dim == 1, in_rows=True)
            return
    warming = timeline.burn_in(burn_in) & live if burn_in else torch.zeros_like(live)
    place, live, start, fresh, warming = (
        x.movedim(timeline.dim, -1).flatten() for x in (place, live, start, fresh, warming)
    )
    first = start.nonzero().squeeze(1)
    run = start.cumsum(0) - 1
    lengths, warm = (torch.bincount(run[flag], minlength=len(first)) for flag in (live, warming))
    counted = lengths > warm
    if not counted.any():  # Nothing counts, but the outputs' shapes are still needed.
        yield Segments(place[:1, None], torch.ones_like(live[:1, None]), fresh[:1, None], 0)
        return
    first, lengths, warm = first[counted], lengths[counted], warm[counted]
    kind = first if padding == "one run" else lengths * (int(warm.max()) + 1) + warm
    if padding == "some":
        is_even = len(lengths) * lengths.max() <= 2 * len(live)
        kind = 64 * warm + (0 if is_even else lengths.clamp_min(8).log2().ceil().long())
    for one in kind.unique():
        chosen = kind == one
        length = lengths[chosen, None]
        offset = torch.arange(int(length.max()), device=live.device)
        index = place[first[chosen, None] + torch.minimum(offset, length - 1)]
        yield Segments(index, offset < length, fresh[first[chosen], None], int(warm[chosen][0]))


def _rows(x: Tensor, timeline: Timeline, length: int) -> Tensor:
    return x.movedim(timeline.dim, -1).reshape(-1, length)


def row_length(timeline: Timeline, start: Tensor) -> int | None:
    """Return the steps in a row, if runs start only where rows do. A flat batch's rows are its equal slices."""
    steps = start.shape[timeline.dim]
    length = steps if start.ndim > 1 else steps // max(int(start.sum()), 1)
    return None if steps % length or _rows(start, timeline, length)[:, 1:].any() else length


def as_rows(timeline: Timeline, start: Tensor, fresh: Tensor, burn_in: int) -> Segments:
    """Return the batch's rows as they are, with flags for where the runs in them start."""
    rows = partial(_rows, timeline=timeline, length=start.shape[timeline.dim])
    live = torch.ones_like(start) if timeline.real is None else timeline.real
    place = torch.arange(live.numel(), device=live.device).view(live.shape)
    warming = rows(timeline.burn_in(burn_in)) if burn_in else None
    whole = live.ndim == 2 and timeline.dim == 1
    return Segments(rows(place), rows(live), rows(fresh & start), 0, whole, True, rows(start), warming)
