"""Between the backward pass and the optimiser: accumulation, norms, refusal and clipping."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from rlcore.core.terms import Outputs
from rlcore.internals import base_of, multiply_all
from rlcore.training.selection import REST
from rlcore.training.trained import TrainedParameters

Limits: TypeAlias = float | Mapping[str, float | None] | None
CLIP_EPSILON = 1e-6
_SAFE_NORM = 255.0  # Below it no square overflows, not even in float16.


def limits_by_name(limits: Limits) -> dict[str, float]:
    """Return each group's largest norm, with "default" among them. ``None`` is no limit."""
    named: dict[str, float | None] = {REST: None, **limits} if isinstance(limits, Mapping) else {REST: limits}
    return {name: math.inf if limit is None else limit for name, limit in named.items()}


def clipping_groups(trained: TrainedParameters, limits: Limits) -> dict[str, tuple[list[Tensor], float]]:
    """Return the optimisers' parameters that have a gradient, in the groups that are clipped, each with its limit."""
    stepped = [p for p in trained.stepped() if p.grad is not None]
    if not stepped:
        raise ValueError("Learner: no parameter of the optimiser got a gradient. Build it from loss.parameters().")
    largest = limits_by_name(limits)
    if not isinstance(limits, Mapping):
        return {REST: (stepped, largest[REST])}
    names = {id(p): name for name, held in trained.divided(limits, "max_grad_norm").items() for p in held}
    groups = {name: [p for p in stepped if names.get(id(p), REST) == name] for name in dict.fromkeys((*limits, REST))}
    return {name: (held, largest[name]) for name, held in groups.items() if held}


def norm_metrics(norms: Mapping[str, Tensor]) -> Outputs:
    """Return the whole gradient's norm, and that of each named group."""
    whole = next(iter(norms.values())) if len(norms) == 1 else torch.linalg.vector_norm(torch.stack([*norms.values()]))
    return {"grad_norm": whole, **{f"grad_norm_{name}": norm for name, norm in norms.items() if name != REST}}


def _dense_gradients(trained: TrainedParameters, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the gradients; of a sparse one, its values."""
    found = []
    for parameter in parameters:
        grad = parameter.grad
        if grad is not None and grad.is_sparse:
            trained.refuse_sparse(parameter)
            parameter.grad = grad.coalesce()
            grad = parameter.grad.values()
        found += [] if grad is None else [grad]
    return found


def measure(trained: TrainedParameters, limits: Limits, clip: bool, rescue: bool) -> tuple[Outputs, bool]:
    """Return the gradient's norms and whether it can be used. If so, and with ``clip``, clip it.

    With ``rescue``, a finite gradient whose norm overflows is used where clipping brings it down.
    """
    groups = clipping_groups(trained, limits)
    grads = {name: _dense_gradients(trained, held) for name, (held, _) in groups.items()}
    norms = {name: get_total_norm(held) for name, held in grads.items()}
    sizes = [float(norms[REST])] if [*norms] == [REST] else torch.stack([*norms.values()]).tolist()
    scales = {}
    for (name, (_, limit)), size in zip(groups.items(), sizes, strict=True):
        if rescue and not math.isfinite(size):
            largest = torch.stack([grad.abs().max() for grad in grads[name]]).max()
            relative = get_total_norm([grad / largest for grad in grads[name]])
            norms[name], size = relative * largest, float(relative) * float(largest)
        scales[name] = limit / (size + CLIP_EPSILON) if size > limit else 1.0
        if not math.isfinite(size) or _squares_overflow(grads[name], size, scales[name]):
            return norm_metrics(norms), False
    for name in [name for name, scale in scales.items() if clip and scale != 1.0]:
        multiply_all(grads[name], scales[name])
    return norm_metrics(norms), True


def _squares_overflow(grads: Sequence[Tensor], size: float, scale: float) -> bool:
    """Say whether an optimiser that squares the clipped gradient would be left with an infinite state."""
    if size * scale < _SAFE_NORM:
        return False
    limits = [math.sqrt(torch.finfo(grad.dtype).max) for grad in grads]
    pairs = [(grad, limit) for grad, limit in zip(grads, limits, strict=True) if size * scale >= limit and grad.numel()]
    return any(float(grad.abs().max()) * scale >= limit for grad, limit in pairs)


class Accumulator:
    """The mean gradient of the batches since the last update.

    Attributes:
        count: how many batches those are.
    """

    def __init__(self) -> None:
        self.count = 0
        self._means: dict[Tensor, Tensor] = {}

    def blend_into(self, parameters: Sequence[Tensor]) -> None:
        """Replace one more batch's gradients by the mean with it. This object stays as it is."""
        share = 1 / (self.count + 1)
        for parameter in parameters:
            parts = [(parameter.grad, share), (self._means.get(parameter), 1 - share)]
            weighted = [grad.to(parameter) * weight for grad, weight in parts if grad is not None]
            parameter.grad = sum(weighted[1:], weighted[0]) if weighted else None

    def keep(self, parameters: Sequence[Tensor]) -> None:
        """Count that batch."""
        self.count += 1
        grads = {p: p.grad for p in parameters if p.grad is not None}
        # A view of one of DDP's buckets is overwritten by the next backward pass.
        self._means = {p: grad if base_of(grad) is None else grad.clone() for p, grad in grads.items()}
        for parameter in parameters:  # A user's zero_grad could otherwise reach them.
            parameter.grad = None

    def saved(self, parameters: Sequence[Tensor]) -> list[Tensor | None]:
        """Return the mean gradient of each parameter."""
        return [self._means.get(p) for p in parameters]

    def restore(self, parameters: Sequence[Tensor] = (), means: Sequence[Tensor | None] = (), count: int = 0) -> None:
        """Take what ``saved`` returned; by default, start anew."""
        self.count = count
        self._means = {p: mean for p, mean in zip(parameters, means, strict=True) if mean is not None}
