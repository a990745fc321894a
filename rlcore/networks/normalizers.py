"""Feeds torchrl's running value normalisers with the steps that count."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError
from rlcore.versions import NORMALIZER_SCALE


class _ValueNorm(Protocol):
    def normalize(self, x: Tensor, /) -> Tensor: ...

    def scale(self) -> Tensor: ...

    def update(self, rows: Tensor, /) -> None: ...


def _in_columns(function: Callable[[Tensor], Tensor], x: Tensor, normalizer: nn.Module) -> Tensor:
    """Apply one of the normaliser's functions to numbers that have lost their last dimension of size 1."""
    if tuple(getattr(normalizer, "shape", (1,)))[-1] != 1:
        return function(x)
    return function(x.unsqueeze(-1)).squeeze(-1)


def normalized(x: Tensor, normalizer: nn.Module) -> Tensor:
    """Return ``x`` less the running mean, over the running scale."""
    return _in_columns(cast(_ValueNorm, normalizer).normalize, x, normalizer)


def scaled(x: Tensor, normalizer: nn.Module) -> Tensor:
    """Return ``x`` over the running scale."""
    if not hasattr(normalizer, "scale"):
        advice = "Pass a ValueNorm" if NORMALIZER_SCALE.is_present else f"Install {NORMALIZER_SCALE.needs} or later"
        raise InputError(f"advantage_norm is a {type(normalizer).__name__}, which has no scale(). {advice}.")
    return _in_columns(lambda column: column / cast(_ValueNorm, normalizer).scale(), x, normalizer)


@torch.no_grad()
def update_normalizer(normalizer: nn.Module, values: Tensor, steps: Reducer) -> None:
    """Update the running statistics from the live elements of ``values``, on every rank."""
    shape = tuple(getattr(normalizer, "shape", (1,)))
    update = cast(_ValueNorm, normalizer).update
    rows = values.detach().reshape(-1, *shape)
    if steps.mask is None and not steps.distributed:
        update(rows)
        return
    live = steps.live(values).reshape(rows.shape)
    if steps.distributed:
        rows, flags = steps.gather(torch.stack([rows, live.to(rows.dtype)], -1)).unbind(-1)
        live = flags > 0
    used = live.flatten(1).any(1)
    rows, live = rows[used], live[used]
    if rows.shape[1:].numel() > 1:
        # Each agent has its own statistics. A dead one's places are filled so that its mean and spread stay.
        count = live.sum(0).clamp_min(1)
        mean = rows.masked_fill(~live, 0).sum(0) / count
        rows = mean + (rows - mean).masked_fill(~live, 0) * (len(rows) / count).sqrt()
    if not torch.compiler.is_compiling():
        if len(rows):
            update(rows)
        return
    # Compiled code cannot branch on the count, so an update from no rows is undone instead.
    before = [buffer.clone() for buffer in normalizer.buffers()]
    update(rows)
    for buffer, old in zip(normalizer.buffers(), before, strict=True):
        buffer.copy_(torch.where(used.any(), buffer, old))
