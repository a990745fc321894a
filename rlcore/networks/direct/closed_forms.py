"""The common distributions from their parameters, without building torch's objects."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributions as D
from torch import Tensor
from torchrl import modules as rl

from rlcore.batch.keys import parts
from rlcore.networks.known import SAMPLERS
from rlcore.networks.policies.distributions import CATEGORICAL, ONE_HOT, Discrete, Gaussian, Head
from rlcore.networks.scope import Scope


def head_of(sampler: Any, scope: Scope) -> Head | None:
    """Return the closed form of what a probabilistic module makes of the scope, or ``None`` if there is none."""
    if type(sampler) not in SAMPLERS or type(sampler.distribution_kwargs) is not dict or "get_dist" in sampler.__dict__:
        return None
    given = dict(sampler.distribution_kwargs)
    for name, key in zip(sampler.dist_keys, sampler.in_keys, strict=True):
        if parts(name)[-1] in ("low", "high"):  # Two such policies differ in their bounds, which the KL would miss.
            return None
        given[parts(name)[-1]] = scope.values.get(key)
    return _from_parameters(sampler.distribution_class, given)


def _from_parameters(kind: Any, given: dict[str, Any]) -> Head | None:
    if kind in CATEGORICAL + ONE_HOT:
        logits, legal = given.get("logits"), given.get("mask")
        masks = kind in (rl.MaskedCategorical, rl.MaskedOneHotCategorical)
        if masks and isinstance(probs := given.get("probs"), Tensor):  # torchrl's logarithm has a NaN slope at zero.
            logits = probs.masked_fill(probs == 0, 1).log().masked_fill(probs == 0, -torch.inf)
        if not isinstance(logits, Tensor) or len(given) != 1 + masks:
            return None
        if masks and not (isinstance(legal, Tensor) and legal.dtype is torch.bool and legal.shape == logits.shape):
            return None
        return Discrete(logits if legal is None else logits.masked_fill(~legal, -torch.inf), kind in ONE_HOT)
    loc, scale = given.get("loc"), given.get("scale")
    if not isinstance(loc, Tensor) or not isinstance(scale, Tensor) or not loc.ndim or given.get("tanh_loc"):
        return None
    options = [name for name in given if name not in ("loc", "scale", "tanh_loc", "upscale", "safe_tanh")]
    if kind is rl.TanhNormal and all(name in ("low", "high", "event_dims") for name in options):
        events, bounds = given.get("event_dims"), (given.get("low", -1), given.get("high", 1))
        if not all(isinstance(bound, Tensor | int | float) for bound in bounds):
            return None
        return Gaussian(loc, scale, 1 if events is None else events, bounds)
    if kind is rl.IndependentNormal and not options:
        return Gaussian(loc, scale, 1)
    return Gaussian(loc, scale, 0) if kind is D.Normal and len(given) == 2 else None
