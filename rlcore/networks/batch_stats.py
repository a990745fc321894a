"""Networks whose output for one step depends on the other steps in the batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchrl.modules import BatchRenorm1d

from rlcore.batch.frame import Frame
from rlcore.batch.keys import Key
from rlcore.networks.calling import Scope


def has_batch_stats(module: nn.Module) -> bool:
    """Say whether the module has a layer like BatchNorm."""
    return any(isinstance(layer, _BatchNorm | BatchRenorm1d) for layer in module.modules())


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode, and afterwards give each layer back the mode that it had."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


def on_live_rows(module: nn.Module, scope: Scope, run: Callable[[Scope], None], frame: Frame) -> dict[Key, Any]:
    """Run a network that takes statistics over its batch, such as BatchNorm, on real steps only."""
    step = frame.step
    assert step.masks.real is not None
    live = step.masks.real.flatten()
    live = live.repeat(scope.batch_size.numel() // len(live))
    rows = live.nonzero().squeeze(1)
    if len(rows) < 2:  # No statistic can be taken of these, so the stored ones serve and stay as they are.
        with evaluating([module]):
            run(scope)
        return scope.written
    size = torch.Size([1] * (step.ndim - 1) + [len(rows)])
    values = {key: value.flatten(0, step.ndim - 1)[rows].unflatten(0, size) for key, value in scope.values.items()}
    compact = Scope(values, size, step.batch)
    run(compact)
    source = (live.cumsum(0) - 1).clamp_min(0)
    return {
        key: value.flatten(0, step.ndim - 1)[source].unflatten(0, scope.batch_size)
        for key, value in compact.written.items()
    }
