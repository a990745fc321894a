"""Random network distillation (Burda et al., 2018)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from rlcore.batch.keys import BatchKeys, Key, join, parts
from rlcore.batch.masks import meet
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import InputError, widen
from rlcore.functional.value import distance_loss
from rlcore.networks.sequences.batch_stats import output_of
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.predictions import with_known_next

__all__ = ["RNDLoss"]


class Normalizer(Protocol):
    def normalize(self, x: Tensor, /) -> Tensor: ...


class RNDLoss(LossModule):
    """Fits a predictor to a fixed random network, so that its error shows how new a state is (Burda et al., 2018)::

        loss_predictor = mean over features of (predictor(x) - target(x))^2,    x = clip(normalised s', obs_clip)

    Reads ``observation``, which is ``("next", "observation")``. Returns ``loss_predictor``. For the reward, give the
    same two networks to torchrl's ``RNDTransform``, or compute their difference on each new batch.

    >>> from rlcore import toy
    >>> loss = RNDLoss(torch.nn.Linear(3, 8), torch.nn.Linear(3, 8))
    >>> loss(toy.batch())["loss_predictor"].backward()

    Args:
        predictor_network: a plain module of the observation, which learns.
        target_network: another, whose parameters are frozen here.
        obs_rms: running statistics with a ``normalize`` method, such as the transform's ``obs_rms``. The loss never
            updates them. Without them observations are neither normalised nor clipped.
        obs_clip: the largest size of a normalised number.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        update_fraction: the chance of each step to count in a call.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        observation: Key = ("next", "observation")

    obs_clip: Coefficient

    def __init__(
        self,
        predictor_network: nn.Module,
        target_network: nn.Module,
        *,
        obs_rms: Normalizer | None = None,
        obs_clip: float = 5.0,
        reduction: Reduction = "mean",
        update_fraction: float = 0.25,
    ) -> None:
        super().__init__(reduction=reduction)
        if set(map(id, predictor_network.parameters())) & set(map(id, target_network.parameters())):
            raise InputError("predictor_network shares parameters with target_network, which is frozen. Build two.")
        self.predictor_network = predictor_network
        self.target_network = target_network
        for parameter in target_network.parameters():
            parameter.requires_grad = False
        self.obs_rms = obs_rms
        self.update_fraction = _checked(update_fraction)
        self.add_coefficients(obs_clip=obs_clip)

    def compute(self, step: Transitions) -> Outputs:
        observation, steps = self._observation(step)
        if self.obs_rms is not None:
            observation = self.obs_rms.normalize(observation).clamp(-self.obs_clip, self.obs_clip)
        like = next(self.predictor_network.parameters(), widen(observation))
        observation = observation.to(like.dtype)
        with torch.no_grad():
            target = widen(output_of(self.target_network, observation, step))
        predicted = widen(output_of(self.predictor_network, observation, step))
        if predicted.ndim <= step.ndim:
            raise InputError(f"predictor_network gives the shape {list(predicted.shape)}. Give each step a vector.")
        errors = distance_loss(steps.keep(predicted), steps.keep(target), "l2").mean(-1)
        if _checked(self.update_fraction) < 1:
            drawn = torch.rand_like(errors) < self.update_fraction
            steps = self.batch_reader.steps(meet(steps.live(errors), drawn), steps.loss_weights)
        return {"loss_predictor": steps.reduce(errors)}

    def _observation(self, step: Transitions) -> tuple[Tensor, Reducer]:
        """Return the observation, and the steps that truly have it."""
        first, *rest = parts(self.tensor_keys.observation)
        if first != "next" or not rest:
            return step.now[step.find("observation")[0]], step.states
        return step.next[join(*rest)], with_known_next(step, step.states, [join(*rest)])

    def list_inputs(self) -> list[Key]:
        return self.batch_reader.named("observation")

    def list_outputs(self) -> list[Key]:
        return ["loss_predictor"]


def _checked(fraction: float) -> float:
    if not 0 <= fraction <= 1:
        raise InputError(f"update_fraction is {fraction}. Pass a number in [0, 1].")
    return fraction
