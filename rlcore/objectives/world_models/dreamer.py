"""Dreamer: a world model, and an actor and a critic trained in its imagination (Hafner et al., 2019)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, step_mdp

from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.overrides import overridable
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Batch, HandedOn, step_of
from rlcore.functional.policy import normal_kl, normal_log_prob
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import any_to, expand, per_step, sum_to, widen
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import reads
from rlcore.networks.weights.members import UnlistedModules
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.parts.predictions import with_finite_end
from rlcore.objectives.value.registry import ValueEstimators
from rlcore.objectives.world_models.imagination import (
    check_one_value,
    discounts,
    imagine,
    imagined_returns,
    prediction,
    run_world_model,
)

__all__ = ["DreamerActorLoss", "DreamerModelLoss", "DreamerValueLoss"]


def _over_horizon(step: Transitions, steps: Reducer, x: Tensor, gamma: Tensor | None) -> Tensor:
    """Sum over imagined time, the last batch dimension, with weights ``gamma^t``; then average the starts."""
    if gamma is not None:
        x = x * discounts(step, gamma, x)
    starts = None if steps.mask is None else any_to(steps.mask, step.ndim - 1)
    total = steps.over(starts, weighted=False).reduce(sum_to(steps.reduce(x, "none"), step.ndim - 1), "mean")
    if steps.loss_weights is None:
        return total
    return total / steps.mean(steps.reduce(torch.ones_like(x), "none")).clamp_min(torch.finfo(x.dtype).tiny)


class DreamerModelLoss(LossModule):
    """Dreamer's world model (Hafner et al., 2019)::

        loss_model_kl     = lambda_kl max(KL(posterior || prior), free_nats)
        loss_model_reco   = lambda_reco d(observation, its reconstruction)
        loss_model_reward = lambda_reward d(reward, its prediction)

    Reads the model's inputs, and ``pixels`` and ``reward`` under "next". ``pixels`` may be any observation, a
    vector too. Returns the three losses, and the batch with all that the model wrote; see ``docs/world_models.md``.

    >>> from rlcore import toy
    >>> loss = DreamerModelLoss(toy.dreamer().world_model)
    >>> loss.set_keys(pixels="observation", reco_pixels="reco_observation")
    >>> out, posterior = loss(toy.dreamer_batch())

    Args:
        world_model: a TensorDict module that writes prior, posterior, reconstruction and reward under "next".
        lambda_kl: the weight of the KL divergence.
        lambda_reco: the weight of the reconstruction.
        lambda_reward: the weight of the reward's prediction.
        reco_loss: the reconstruction's distance: "l1", "l2" (the default) or "smooth_l1".
        reward_loss: the reward's distance, one of the same.
        free_nats: the divergence below which there is no gradient.
        delayed_clamp: apply ``free_nats`` to the mean KL, not to each step's.
        global_average: average over features instead of summing.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        reward: Key = "reward"
        true_reward: Key = "true_reward"
        prior_mean: Key = "prior_mean"
        prior_std: Key = "prior_std"
        posterior_mean: Key = "posterior_mean"
        posterior_std: Key = "posterior_std"
        pixels: Key = "pixels"
        reco_pixels: Key = "reco_pixels"

    world_model: TensorDictModuleBase
    lambda_kl: Coefficient
    lambda_reco: Coefficient
    lambda_reward: Coefficient
    free_nats: Coefficient

    def __init__(
        self,
        world_model: TensorDictModuleBase,
        *,
        lambda_kl: float = 1.0,
        lambda_reco: float = 1.0,
        lambda_reward: float = 1.0,
        reco_loss: Distance | None = None,
        reward_loss: Distance | None = None,
        free_nats: float = 3,
        delayed_clamp: bool = False,
        global_average: bool = False,
    ) -> None:
        super().__init__()
        self.reco_loss = checked_distance("reco_loss", reco_loss or "l2")
        self.reward_loss = checked_distance("reward_loss", reward_loss or "l2")
        self.model = self.add_network("world_model", world_model, role="model")
        self.add_coefficients(
            lambda_kl=lambda_kl, lambda_reco=lambda_reco, lambda_reward=lambda_reward, free_nats=free_nats
        )
        self.delayed_clamp = delayed_clamp
        self.global_average = global_average

    def compute(self, step: Transitions) -> HandedOn:
        keys, steps = self.tensor_keys, step.states
        reward = step.reward
        key, stored = step.find("pixels", ahead=True)
        observation = steps.keep(step.inputs.cleaned(key, widen(stored), True))
        modelled = run_world_model(self.world_model, step)

        def predicted(role: str) -> Tensor:
            return widen(modelled.find(role, ahead=True)[1])

        prior, posterior = ((predicted(f"{side}_mean"), predicted(f"{side}_std")) for side in ("prior", "posterior"))
        kl = self.kl_loss(*prior, *posterior, step)
        errors = distance_loss(predicted("reco_pixels"), observation, self.reco_loss)
        errors = errors if self.global_average else sum_to(errors, max(step.ndim, reward.ndim))
        reconstruction = with_finite_end(step, steps, key).reduce(errors)
        reward_error = steps.reduce(
            distance_loss(step.layout.numbers(keys.reward, predicted("reward")), reward, self.reward_loss)
        )
        outputs = {
            "loss_model_kl": kl[None] * self.lambda_kl,
            "loss_model_reco": reconstruction[None] * self.lambda_reco,
            "loss_model_reward": reward_error[None] * self.lambda_reward,
        }
        return outputs, modelled.batch.data

    @overridable
    def kl_loss(
        self,
        prior_mean: Tensor,
        prior_std: Tensor,
        posterior_mean: Tensor,
        posterior_std: Tensor,
        tensordict: Batch | None = None,
    ) -> Tensor:
        """Return the mean of ``max(KL(posterior || prior), free_nats)``, over the steps of a batch if it is given."""
        kl = normal_kl(posterior_mean, posterior_std, prior_mean, prior_std)
        step = None if tensordict is None else step_of(self, tensordict)
        if not self.global_average:
            kl = sum_to(kl, kl.ndim - 1 if step is None else max(step.ndim, step.reward.ndim))
        steps, free = Reducer() if step is None else step.states, self.free_nats.to(kl.dtype)
        if self.delayed_clamp:
            return steps.reduce(kl).clamp_min(free) * (steps.count(kl) > 0)
        return steps.reduce(kl.clamp_min(free))

    @staticmethod
    def normal_log_probability(x: Tensor, mean: Tensor, std: Tensor) -> Tensor:
        """Return the log-density of a normal distribution without its constant. No term uses it."""
        return normal_log_prob(x.to(mean.dtype), mean, std) + 0.5 * math.log(2 * math.pi)

    def list_inputs(self) -> list[Key]:
        return reads(self.world_model) + self.batch_reader.named_ahead("pixels", "reward")

    def list_outputs(self) -> list[Key]:
        return ["loss_model_kl", "loss_model_reco", "loss_model_reward"]


class DreamerActorLoss(LossModule):
    """Dreamer's actor: ``loss_actor = -sum_t gamma^t G_t`` of imagined lambda-returns (Hafner et al., 2019).

    Reads "state" and ``belief``, the starting points. Imagined ``done`` and ``terminated`` flags cut the returns, and
    the steps after one count in nothing. Returns ``loss_actor``, and the imagined steps with "lambda_target". Only
    the actor is among its parameters.

    Lambda is 0.95. ``make_value_estimator(lmbda=0.0)`` gives TorchRL's numbers, whose returns span one step.

    >>> from rlcore import toy
    >>> parts = toy.dreamer()
    >>> loss = DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=3)
    >>> out, imagined = loss(toy.dreamer_batch().reshape(-1))

    Args:
        actor_model: the policy, which reads the model's state.
        value_model: V(s) of the model's state.
        model_based_env: the environment that the world model imagines.
        imagination_horizon: how many steps are imagined.
        discount_loss: weigh step ``t`` by ``gamma^t``.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        belief: Key = "belief"
        reward: Key = "reward"
        value: Key = "state_value"
        done: Key = "done"
        terminated: Key = "terminated"

    default_value_estimator = ValueEstimators.TDLambda
    learns = "state"
    torchrl_homes: ClassVar[Mapping[str, Sequence[str]]] = {"model_based_env": ["_others.1"]}
    actor_model: TensorDictModuleBase

    def __init__(
        self,
        actor_model: TensorDictModuleBase,
        value_model: TensorDictModuleBase,
        model_based_env: EnvBase,
        *,
        imagination_horizon: int = 15,
        discount_loss: bool = True,
    ) -> None:
        super().__init__()
        self.actor = self.add_network("actor_model", actor_model, role="actor")
        self._others = UnlistedModules([value_model, model_based_env])
        self.imagination_horizon = imagination_horizon
        self.discount_loss = discount_loss
        self.refuse_changes("value_model", "model_based_env")

    @property
    def value_model(self) -> nn.Module:
        """The critic, which this loss does not train."""
        return self._others[0]

    @property
    def model_based_env(self) -> EnvBase:
        """The environment that the world model imagines."""
        return cast(EnvBase, self._others[1])

    def compute(self, step: Transitions) -> HandedOn:
        starts = {key: step.now[key] for key in self.list_inputs()}
        dream = imagine(self, step, starts, self.actor_model, self.model_based_env, self.imagination_horizon)
        imagined = dream.batch
        next_value = prediction(self.value_model, "value", step_mdp(imagined, keep_other=True), dream)
        returns = self.lambda_target(dream.find("reward", ahead=True)[1], next_value, dream)
        imagined.set("lambda_target", returns)
        target = per_step(returns, dream.ndim)
        loss = -_over_horizon(dream, dream, target, self.value_estimator.gamma if self.discount_loss else None)
        return {"loss_actor": loss}, imagined.data

    @overridable
    def lambda_target(self, reward: Tensor, value: Tensor, imagined: Batch | None = None) -> Tensor:
        """Return ``G`` for rewards and next values of shape ``[..., steps, 1]``. Only ``imagined`` has endings."""
        return imagined_returns(self, reward, value, imagined)

    def list_inputs(self) -> list[Key]:
        return ["state", self.tensor_keys.belief]

    def list_outputs(self) -> list[Key]:
        return ["loss_actor"]


class DreamerValueLoss(LossModule):
    """Dreamer's critic: ``loss_value = sum_t gamma^t d(V(s_t), G_t)`` on imagined steps (Hafner et al., 2019).

    Reads the critic's inputs and "lambda_target", as ``DreamerActorLoss`` returns them. Returns ``loss_value``, and
    the batch.

    >>> from rlcore import toy
    >>> parts = toy.dreamer()
    >>> _, imagined = DreamerActorLoss(parts.actor, parts.critic, parts.env)(toy.dreamer_batch().reshape(-1))
    >>> out, _ = DreamerValueLoss(parts.critic)(imagined)

    Args:
        value_model: V(s) of the model's state.
        value_loss: the distance ``d``: "l1", "l2" (the default) or "smooth_l1".
        discount_loss: weigh step ``t`` by ``gamma^t``.
        gamma: the discount of those weights.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        value: Key = "state_value"

    value_model: TensorDictModuleBase

    def __init__(
        self,
        value_model: TensorDictModuleBase,
        value_loss: Distance | None = None,
        discount_loss: bool = True,
        gamma: float = 0.99,
    ) -> None:
        super().__init__()
        self.value_loss = checked_distance("value_loss", value_loss or "l2")
        self.discount_loss = discount_loss
        self.critic = self.add_network("value_model", value_model, "value")
        self.add_coefficients(gamma=gamma)

    def compute(self, step: Transitions) -> HandedOn:
        value = self.critic.value(step.now)
        target = step.numbers("lambda_target", step.now["lambda_target"])
        check_one_value(step, value, target)
        error = distance_loss(value, expand(target, value.shape, '"lambda_target"'), self.value_loss)
        loss = _over_horizon(step, step.states, error, self.gamma if self.discount_loss else None)
        return {"loss_value": loss}, step.batch

    def list_inputs(self) -> list[Key]:
        return [*reads(self.value_model), "lambda_target"]

    def list_outputs(self) -> list[Key]:
        return ["loss_value"]
