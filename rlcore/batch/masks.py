"""Which steps count, and how to keep the others' contents away from the networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.errors import show
from rlcore.batch.keys import Key, is_under, parts
from rlcore.functional.shapes import InputError, align, all_to, as_flag, per_step


def combine(masks: Sequence[tuple[Key, Tensor]], batch_ndim: int) -> tuple[Tensor | None, tuple[str, ...]]:
    """Return the steps that every mask keeps, and the group that holds the per-agent mask, if any."""
    combined: Tensor | None = None
    group: tuple[str, ...] = ()
    for key, raw in masks:
        mask = per_step(as_flag(raw), batch_ndim)
        if mask.ndim > batch_ndim:
            group = parts(key)[:-1] if parts(key)[0] != "collector" else ()
        combined = mask if combined is None else both(combined, mask, f"the mask {show(key)}")
    return combined, group


def both(first: Tensor, second: Tensor, name: str) -> Tensor:
    """Return the logical and of two flags, of which one may be the team's."""
    if first.ndim < second.ndim:
        first, second = second, first
    return first & align(second, first.shape, name)


def either(first: Tensor, second: Tensor, name: str) -> Tensor:
    """Return the logical or of two flags, of which one may be the team's."""
    if first.ndim < second.ndim:
        first, second = second, first
    return first | align(second, first.shape, name)


def spread(flag: Tensor, key: Key, entry: Tensor, group: Key, batch_ndim: int) -> Tensor:
    """Line a flag up with an entry. An entry that is not per agent is flagged where all agents are."""
    if flag.ndim > batch_ndim:
        in_group = is_under(key, group) if group else entry.ndim > flag.ndim or not entry.is_floating_point()
        if in_group and entry.shape[: flag.ndim] != flag.shape and entry.ndim > flag.ndim and group:
            raise InputError(
                f"{show(key)} has shape {list(entry.shape)}, and its group's flags have shape {list(flag.shape)}. "
                "Give the group one mask and one set of flags for each agent."
            )
        if not in_group or entry.shape[: flag.ndim] != flag.shape:
            flag = all_to(flag, batch_ndim)
    extra = entry.ndim - flag.ndim
    return flag.unsqueeze(-1) if extra == 1 else flag[(..., *[None] * extra)] if extra else flag


def blank(entry: Tensor, dropped: Tensor) -> Tensor:
    """Zero the dropped steps. A bool entry may be an action mask, so there it allows everything."""
    return entry | dropped if entry.dtype is torch.bool else entry.masked_fill(dropped, 0)


def defuse(entry: Tensor, terminal: Tensor) -> Tensor:
    """Make a terminal state safe to evaluate: finite, and with some legal action. Clean data is unchanged."""
    if entry.is_floating_point():
        return torch.where(terminal, entry.nan_to_num(0.0, 0.0, 0.0), entry)
    if entry.dtype is torch.bool and entry.ndim and terminal.shape[-1:] != entry.shape[-1:]:
        return entry | (terminal & ~entry.any(-1, keepdim=True))
    return entry


def leaves(key: Key, value: Any) -> list[tuple[tuple[str, ...], Any]]:
    """Return the tensors of a nested entry, with their full keys."""
    return [(parts(key) + parts(name), leaf) for name, leaf in value.items(True, True)]
