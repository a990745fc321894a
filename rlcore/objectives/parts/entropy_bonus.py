"""The entropy bonus of a policy-gradient loss."""

from __future__ import annotations

from collections.abc import Mapping
from typing import cast

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batch.errors import MissingEntryError, show
from rlcore.batch.keys import Key, join, normalise, parts
from rlcore.batch.transitions import Transitions
from rlcore.core.terms import Outputs
from rlcore.networks.policy import Policy
from rlcore.objectives.common import LossModule


def add_entropy_coeff(loss: LossModule, given: float | Mapping[Key, float] | None) -> dict[Key, float]:
    """Register ``entropy_coeff``, and return the heads' own coefficients if those were given."""
    if not isinstance(given, Mapping):
        loss.add_coefficients(entropy_coeff=0.01 if given is None else given)
        return {}
    loss.add_coefficients(entropy_coeff=0.0)
    loss.refuse_changes("entropy_coeff", advice="Each head has its own: change them in entropy_coeff_by_head.")
    return {normalise(key, "a head"): float(value) for key, value in given.items()}


def entropy_terms(step: Transitions, entropy: Tensor, coefficient: Tensor) -> Outputs:
    """Return the mean ``entropy``, and ``loss_entropy = -coefficient entropy``."""
    reduced = step.reduce(entropy)
    is_mean = step.reduction == "mean" and step.loss_weights is None and step.weights is None
    mean = reduced.detach() if is_mean else step.mean(entropy.detach())
    return {"entropy": mean, "loss_entropy": reduced * -coefficient.to(reduced.dtype)}


def entropy_terms_by_head(policy: Policy, samples: int, coefficient: Tensor, by_head: Mapping[Key, float]) -> Outputs:
    """``entropy_terms`` for composite actions, with each head's entropy under ``composite_entropy``."""
    step, heads = policy.step, policy.entropies(samples)
    weighted = [entropy * (_coefficient_of(key, by_head) if by_head else coefficient) for key, entropy in heads.items()]
    bonus, detached = torch.stack(weighted).sum(0), torch.stack(list(heads.values())).detach()
    columns = {key: step.keep(entropy).unsqueeze(-1) for key, entropy in zip(heads, detached, strict=True)}
    return {
        "composite_entropy": cast(Tensor, TensorDict(columns, batch_size=[*bonus.shape, 1])),
        "entropy": step.mean(detached.sum(0)),
        "loss_entropy": step.reduce(-bonus),
    }


def _coefficient_of(key: Key, by_head: Mapping[Key, float]) -> float:
    for name in (key, join(parts(key)[:-1], parts(key)[-1].removesuffix("_entropy"))):
        if name in by_head:
            return by_head[name]
    raise MissingEntryError(
        f"entropy_coeff has no entry for the head {show(key)}. It has {show(list(by_head))}: add one."
    )
