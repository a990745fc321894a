"""Finds out whether a module's result on concatenated inputs is its results on the parts, concatenated.

Neither classes nor sizes can tell: a batch norm may be written by hand, and an RNN may have as many layers as rows.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from rlcore.networks.direct.known import has_batch_norm, works_step_by_step
from rlcore.networks.direct.settings import Settings
from rlcore.networks.direct.slots import standing_in

_ROWS = 3


def _awake(weight: Tensor) -> Tensor:
    """Replace zeros, which hide a path now and will not after training."""
    return weight.masked_fill(weight == 0, 0.1) if weight.is_floating_point() else weight


def _trial(
    module: nn.Module, store: nn.Module | None, run: Callable[[Sequence[Any]], Any], inputs: Sequence[Tensor]
) -> tuple[list[Any], bool]:
    """Return the outputs of a call that leaves no trace, and whether it would have left none anyway."""
    device = inputs[0].device
    draws = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] * draws, device_type=device.type if draws else "cpu"))
        stack.enter_context(torch.no_grad())
        # The store's tensors are in the module already if the user's own code calls it, and else are yet to be put in.
        for holder in (module,) if store is None else (module, store):
            stack.enter_context(standing_in(holder, None, _awake, torch.clone))
        watched = Settings(module, None), Settings(module, store)
        stack.callback(watched[0].restore)
        outputs = pytree.tree_leaves(run([x.clone() for x in inputs]))
        return outputs, all(settings.are_current() for settings in watched)


def _has_rows(outputs: Sequence[Any], count: int) -> bool:
    return all(x is None or (isinstance(x, Tensor) and x.shape[:1] == (count,)) for x in outputs)


def works_in_parts(
    module: nn.Module,
    store: nn.Module | None,
    run: Callable[[Sequence[Any]], Any],
    inputs: Sequence[Tensor],
    repeats: bool,
) -> bool:
    """Say whether ``run`` gives a row of outputs for each row of inputs, whatever the others are.

    If the parts are ``repeats`` of one, its statistics are those of the whole, so only the shapes matter.
    """
    places = [(len(inputs[0]) - 1) * i // (_ROWS - 1) for i in range(_ROWS)]
    sample = [torch.stack([x[i] for i in places]).detach() for x in inputs]
    try:
        (outputs, is_still), (fewer, _) = (_trial(module, store, run, [x[:n] for x in sample]) for n in (_ROWS, 2))
        if not (_has_rows(outputs, _ROWS) and _has_rows(fewer, 2)):
            return False
        if any(x is not None and x.shape[1:] != y.shape[1:] for x, y in zip(outputs, fewer, strict=True)):
            return False
        if repeats or (works_step_by_step(module) and not has_batch_norm(module)):
            return True
        if not is_still or any(bool((x == x[0]).all()) for x in sample):  # Rows that are alike would show nothing.
            return False
        for i in range(_ROWS):
            alone, _ = _trial(module, store, run, [x[i].expand_as(x).contiguous() for x in sample])
            if not all(x is None or torch.equal(x[i], y[i]) for x, y in zip(outputs, alone, strict=True)):
                return False
    except Exception:  # The ordinary call of the whole reports what is wrong with a module that never runs.
        return False
    return True
