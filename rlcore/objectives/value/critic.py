"""Evaluates a critic on a batch's current and next states, with as few rows as give the same numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.entries import tensors_of
from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.host import is_traced
from rlcore.functional.shapes import any_to, resolve_dim
from rlcore.internals import Dropout
from rlcore.networks.calling import reads
from rlcore.networks.network import Network

Evaluate = Callable[[Frame], Tensor]
Params: TypeAlias = TensorDictBase | None  # tensors that stand in for a critic's own


def same_tensors(first: Params, second: Params) -> bool:
    """Say whether two sets of stand-ins are known to be one."""
    if first is second:
        return True
    if first is None or second is None or torch.compiler.is_compiling():
        return False
    return all(tensor.is_set_to(second.get(key)) for key, tensor in tensors_of(first).items())


def _part(frame: Frame, take: Callable[[Any], Any], size: torch.Size) -> Frame:
    def source(key: Key) -> Any:
        value = frame.get(key)
        return None if value is None else take(value)

    return Frame(frame.step, frame.is_next, source=source, batch_size=size)


def in_chunks(network: Network, size: int | None, count: int | None, dim: int) -> Evaluate:
    """Return a call of the network that bounds memory by splitting one batch dimension."""
    if size is None and count is None:
        return network

    def evaluate(frame: Frame) -> Tensor:
        if network.behaviour(frame).mixes_steps or network.facts.suppliers:  # Splitting would change its numbers.
            return network(frame)
        axis = resolve_dim(dim, len(frame.batch_size), "value_chunk_dim")
        length, outputs = frame.batch_size[axis], []
        stride = size or -(-length // (count or 1))
        for start in range(0, length, stride):
            span = (slice(None),) * axis + (slice(start, start + stride),)
            shape = [*frame.batch_size[:axis], min(stride, length - start), *frame.batch_size[axis + 1 :]]
            outputs.append(network(_part(frame, lambda x, span=span: x[span], torch.Size(shape))))  # type: ignore[misc]
        return torch.cat(outputs, axis)

    return evaluate


def next_values(network: Network, evaluate: Evaluate, step: Transitions, value: Tensor) -> Tensor:
    """Return V(next), copied from the following step's ``value`` wherever their inputs are equal."""
    fresh = _differs_from_following(network, step)
    if fresh is None:
        return evaluate(step.next)
    rows = fresh.flatten().nonzero().squeeze(1)
    if 2 * len(rows) >= fresh.numel():
        return evaluate(step.next)
    size = torch.Size([1] * (step.ndim - 1) + [len(rows)])
    places = torch.unravel_index(rows, step.batch_size)
    computed = evaluate(_part(step.next, lambda x: x[places].unflatten(0, size), size)).flatten(0, step.ndim - 1)
    result = value.detach().roll(-1, step.time_dim).flatten(0, step.ndim - 1)
    return result.index_copy(0, rows, computed).view(value.shape)


def _differs_from_following(network: Network, step: Transitions) -> Tensor | None:
    """Flag the steps whose next inputs are not the following step's inputs; ``None`` if none can be reused."""
    module = network.module
    noisy = any(isinstance(layer, Dropout) and layer.training for layer in module.modules())
    if is_traced() or noisy or network.facts.suppliers or not network.behaviour(step.now).is_pointwise:
        return None
    dim, fresh = step.time_dim, None
    steps = step.batch_size[dim] - 1
    for key in reads(module):
        now, ahead = step.input(key), step.input(key, True)
        if not isinstance(now, Tensor) or not isinstance(ahead, Tensor) or now.shape != ahead.shape:
            return None
        differs = any_to(ahead.narrow(dim, 0, steps) != now.narrow(dim, 1, steps), step.ndim)
        fresh = differs if fresh is None else fresh | differs
    if fresh is None or not steps:
        return None
    return torch.cat([fresh, torch.ones_like(fresh.narrow(dim, 0, 1))], dim)
