"""Cuts a batch into runs of consecutive steps, which is what a recurrent network may remember across."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlcore.batch.episodes import TRAJECTORY_IDS, is_shuffled, trajectory_ends
from rlcore.batch.keys import Key, join, parts
from rlcore.functional.shapes import InputError, all_to, any_to, as_flag, per_step

if TYPE_CHECKING:
    from rlcore.batch.transitions import Transitions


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


def _after(flag: Tensor, dim: int, first: bool) -> Tensor:
    """Flag the steps that follow a flagged one."""
    return torch.cat([torch.full_like(flag.narrow(dim, 0, 1), first), flag.narrow(dim, 0, flag.shape[dim] - 1)], dim)


def _starts(step: Transitions, inputs: Sequence[Key]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the live steps, those that begin a run, and those that begin an episode."""
    dim, ndim = step.time_dim, step.ndim
    flags = [step.lookup(join("next", name)) for name in ("done", "terminated", "truncated")]
    if "done" in step.flow_keys:
        flags += [
            step.lookup(join("next", key)) for role in ("done", "terminated") for key in step.flow_keys.candidates(role)
        ]
    like = next(value for value in step.batch.values(True, True) if isinstance(value, Tensor))
    ended = torch.zeros(step.batch_size, dtype=torch.bool, device=like.device)
    live = ~ended if step.input_mask is None else any_to(step.input_mask, ndim)
    for flag in flags:
        if flag is not None:
            ended = ended | all_to(as_flag(flag), ndim)
    ended = ended & live
    markers = [step.lookup(key) for key in (*inputs, "is_init") if parts(key)[-1] == "is_init"]
    marked = [all_to(as_flag(marker), ndim) for marker in markers if marker is not None]
    fresh = marked[0] if marked else _after(ended, dim, False)
    start = fresh | _after(ended | ~live, dim, True)

    ids, stored_at = step.lookup(TRAJECTORY_IDS), step.lookup("index")
    doubtful = torch.zeros_like(ended)
    if ids is not None:
        ids = per_step(ids, ndim)
        start = start | _after(any_to(trajectory_ends(ids, dim), ndim), dim, True)
        doubtful = doubtful | is_shuffled(ids, ended, live, dim, ndim)
    if stored_at is not None:
        # A replay buffer made this batch. Its SliceSampler marks every slice as an episode's start, so the
        # stored state has the last word. That state is zero where an episode really starts.
        fresh = torch.zeros_like(fresh)
        if ndim == 1:
            doubtful = doubtful | _after(stored_at.reshape(len(ended), -1)[:, -1].diff(append=ended[:1]) != 1, 0, True)
    for key in inputs:  # Sampled transitions may be neighbours by chance: their observations decide.
        now, ahead = step.lookup(key), step.lookup(join("next", key))
        if isinstance(now, Tensor) and isinstance(ahead, Tensor) and now.shape == ahead.shape:
            start = start | (doubtful & any_to(now != ahead.roll(1, dim), ndim))
    return live, start & live, fresh


def burn_in_steps(step: Transitions) -> Tensor:
    """Flag the first ``burn_in`` steps of each slice: each row, or each run of a flat batch."""
    dim = step.time_dim
    if step.burn_in >= step.batch_size[dim]:
        raise InputError(
            f"burn_in is {step.burn_in} and the batch has {step.batch_size[dim]} steps, so none would count. "
            "Sample longer slices."
        )
    _, start, _ = _starts(step, ())
    time = torch.arange(start.shape[dim], device=start.device)
    if step.ndim == 1:
        return time - (time * start).cummax(0).values < step.burn_in
    return (time < step.burn_in).view([-1 if d == dim else 1 for d in range(step.ndim)]).expand(start.shape)


def split(step: Transitions, inputs: Sequence[Key], singly: bool) -> Iterator[Segments]:
    """Yield the batch's runs, grouped by length so that padding at most doubles the memory."""
    dim = step.time_dim
    live, start, fresh = _starts(step, inputs)
    warming = burn_in_steps(step) & live if step.burn_in else torch.zeros_like(live)
    place = torch.arange(live.numel(), device=live.device).view(live.shape)
    place, live, start, fresh, warming = (x.movedim(dim, -1).flatten() for x in (place, live, start, fresh, warming))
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
