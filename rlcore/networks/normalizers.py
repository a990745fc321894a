"""Feeds running value normalisers with the steps that count."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor, nn

from rlcore.batch.keys import Key, parts
from rlcore.functional.host import is_recorded, outside_the_graph
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError
from rlcore.internals import buffers_of, parameters_of, unobserved
from rlcore.modules import NormalizedValueHead
from rlcore.networks import stock
from rlcore.versions import NORMALIZER_SCALE

_MACHINERY = frozenset(vars(nn.Module()))
_PLAIN = (Tensor, int, float, str, tuple, torch.device, torch.dtype, type(None))


class _ValueNorm(Protocol):
    def normalize(self, x: Tensor, /) -> Tensor: ...

    def scale(self) -> Tensor: ...

    def update(self, rows: Tensor, /) -> None: ...


def value_heads(module: nn.Module) -> dict[Key, tuple[list[nn.Module], list[Key]]]:
    """For each entry that a network writes, return the normalising heads of that stage, and all its outputs."""
    found: dict[Key, tuple[list[nn.Module], list[Key]]] = {}
    for stage, _ in stock.stages(module, None, opens_declared=True):
        heads: list[nn.Module] = [layer for layer in stage.modules() if isinstance(layer, NormalizedValueHead)]
        outputs = [key for key in getattr(stage, "out_keys", ()) if parts(key)[0] != "next"]
        found.update(dict.fromkeys(outputs if heads else (), (heads, outputs)))
    return found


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
    rows = values.detach().reshape(-1, *shape)
    if steps.mask is None and not steps.distributed:
        cast(_ValueNorm, normalizer).update(rows)
        return
    live = steps.live(values).reshape(rows.shape)
    if steps.distributed:
        rows, flags = steps.gather(torch.stack([rows, live.to(rows.dtype)], -1)).unbind(-1)
        live = flags > 0
    if isinstance(normalizer, NormalizedValueHead):
        normalizer.update(rows, live)
    elif not (is_recorded() and _update_outside_the_graph(normalizer, rows, live)):
        _update_from_live(normalizer, rows, live)


def _update_from_live(normalizer: nn.Module, rows: Tensor, live: Tensor) -> None:
    update, used = cast(_ValueNorm, normalizer).update, live.flatten(1).any(1)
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


def _contents(normalizer: nn.Module) -> dict[tuple[int, str], object]:
    """Return the parameters, buffers and attributes of all its parts, by the part's number and their name."""
    return {
        (number, name): value
        for number, part in enumerate(normalizer.modules())
        for name, value in {**vars(part), **parameters_of(part), **buffers_of(part)}.items()
        if name not in _MACHINERY
    }


def _update_outside_the_graph(normalizer: nn.Module, rows: Tensor, live: Tensor) -> bool:
    """Have a graph call ``update`` on a copy, since the number of rows varies. That needs all state in tensors."""
    with unobserved():
        twin = copy.deepcopy(normalizer)
        before = _contents(twin)
        if not (live.any() and all(isinstance(value, _PLAIN) for value in before.values())):
            return False
        _update_from_live(twin, rows, live)
        after, names = _contents(twin), [name for name, value in before.items() if isinstance(value, Tensor)]
        if _described(after) != _described(before):
            return False

    def updated(given: Sequence[Tensor]) -> list[Tensor]:
        for x, values in zip(_tensors(twin), given[2:], strict=True):
            x.copy_(values)
        _update_from_live(twin, given[0], given[1])
        return [x.clone() for x in _tensors(twin)]

    own, parts = _tensors(normalizer), list(normalizer.modules())
    for (number, name), x, new in zip(names, own, outside_the_graph(updated, rows, live, *own), strict=True):
        x.copy_(new) if after[number, name] is before[number, name] else setattr(parts[number], name, new)
    return True


def _tensors(normalizer: nn.Module) -> list[Tensor]:
    return [value for value in _contents(normalizer).values() if isinstance(value, Tensor)]


def _described(contents: dict[tuple[int, str], object]) -> list[object]:
    return [(name, (type(x), x.shape, x.dtype) if isinstance(x, Tensor) else x) for name, x in contents.items()]
