"""Keeps padding out of a batch norm by a mask, so that a recorded graph's shapes do not depend on how much there is."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.batch.history import Entries
from rlcore.batch.inputs import over
from rlcore.functional.shapes import widen
from rlcore.internals import BatchNorm, unobserved
from rlcore.networks.call import Call
from rlcore.networks.sequences.trials import differs, redrawn
from rlcore.networks.side_effects import Traces, same_noise

OnRows = Callable[[Call, Tensor], Entries]  # runs the network on the batch's rows with these numbers


def _normalised(real: Tensor, layer: Any, x: Tensor) -> Tensor:
    """Do what a batch norm in training mode does, with the statistics of the ``real`` rows."""
    flag, wide = over(real[:, None].expand(-1, len(x) // len(real)).flatten(), x), widen(x)
    dims, count = [0, *range(2, x.ndim)], flag.sum().to(wide.dtype) * x.shape[2:].numel()
    mean = wide.where(flag, 0).sum(dims, True) / count
    squares = (wide - mean).where(flag, 0).square().sum(dims, True)
    if layer.track_running_stats:
        with torch.no_grad():
            calls = layer.num_batches_tracked.add_(1)
            share = 1 / calls.to(layer.running_mean.dtype) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.flatten().to(layer.running_mean), share)
            layer.running_var.lerp_((squares / (count - 1)).flatten().to(layer.running_var), share)
    y: Tensor = (wide - mean) * (squares / count + layer.eps).rsqrt()
    y = y if layer.weight is None else y * layer.weight.view(mean.shape)
    return (y if layer.bias is None else y + layer.bias.view(mean.shape)).to(x.dtype)


def _only_these_join_rows(norms: Sequence[nn.Module], call: Call, run: OnRows, rows: Tensor) -> bool:
    """Test exactly that these layers get the rows in order along dimension 0, and nothing else takes statistics."""
    assert call.network is not None
    seen: list[Tensor] = []

    def passed_on(_: nn.Module, x: Tensor) -> Tensor:
        seen.append(x.clone())
        return x

    terms = call.but(
        direct=False, is_apart=True, store=None, given=redrawn(call.network), forwards=dict.fromkeys(norms, passed_on)
    )

    def by_row(chosen: Tensor) -> list[Tensor]:
        seen.clear()
        outputs = run(terms, chosen)
        return [x.unflatten(0, (len(rows), -1)) for x in (*outputs.values(), *seen)]

    with same_noise([rows]), torch.no_grad(), contextlib.suppress(Exception):
        traces, every = Traces(list(terms.replicated().of(call.network).modules()), [rows]), by_row(rows)
        is_telling = all(differs(x[0], x[1], 0) for x in every[len(every) - len(seen) :])
        pairs = [
            (a[end], b[end]) for end in (0, -1) for a, b in zip(every, by_row(rows[end].expand_as(rows)), strict=True)
        ]
        pairs += zip(every, by_row(rows), strict=True)
        return is_telling and traces.are_unchanged() and not any(differs(a, b, 0) for a, b in pairs)
    return False


def with_masked_norms(call: Call, run: OnRows, real: Tensor) -> Entries | None:
    """Return the outputs on all rows, as if only the ``real`` ones were there; ``None`` if masks cannot give that."""
    assert call.network is not None
    layers = [one for one in call.network.modules() if one.training and id(one) not in call.evaluates]
    norms = [one for one in layers if type(one).forward is BatchNorm.forward and "forward" not in vars(one)]
    with unobserved():  # Its result holds for every batch.
        fits = _only_these_join_rows(norms, call, run, real.nonzero().squeeze(1))
    if not (fits and real.sum() > 1):
        return None
    rows = torch.where(real, torch.arange(len(real), device=real.device), real.byte().argmax())
    return run(call.but(forwards=dict.fromkeys(norms, partial(_normalised, real))), rows)
