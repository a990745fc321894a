"""Dreamer: a world model, and an actor and a critic trained in its imagination (Hafner et al., 2019)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType
from torch import Tensor
from torchrl.envs import step_mdp

from rlcore.batch.entries import Declarations, Entries
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.errors import check_choice
from rlcore.batch.keys import BatchKeys, Key, join
from rlcore.batch.transitions import Transitions
from rlcore.functional.policy import normal_kl
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import any_to, as_flag, expand, per_step, sum_to, widen
from rlcore.functional.value import DISTANCES, distance_loss
from rlcore.networks.call import frozen, interaction
from rlcore.networks.members import UnlistedModules
from rlcore.objectives.common import LossModule, Outputs
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["DreamerActorLoss", "DreamerModelLoss", "DreamerValueLoss"]


class _DreamerLoss(LossModule):
    """Returns its outputs together with the data that the next of the three losses starts from."""

    def forward(self, tensordict: Any = None, *args: Tensor, **tensors: Tensor) -> Any:
        """Return the outputs, and the detached data that was computed on the way."""
        if tensordict is None or isinstance(tensordict, Tensor):
            return super().forward(tensordict, *args, **tensors)
        outputs, data = self._evaluate(lambda: self._compute(self._read(tensordict)))
        return self._pack(self._select(outputs), tensordict), data

    def compute(self, step: Transitions) -> Outputs:
        return self._compute(step)[0]

    def _compute(self, step: Transitions) -> tuple[Outputs, TensorDictBase]:
        raise NotImplementedError

    def _input_keys(self) -> list[Key]:
        return list(self._modules_in_use()[0].in_keys)


def _over_horizon(step: Transitions, steps: Reducer, x: Tensor, gamma: Tensor | None) -> Tensor:
    """Sum over imagined time, the last batch dimension, with weights ``gamma^t``; then average the starts."""
    if gamma is not None:
        time = torch.arange(step.batch_size[-1], device=x.device)
        x = x * (gamma**time).to(x.dtype).view(-1, *[1] * (x.ndim - step.ndim))
    starts = None if steps.mask is None else any_to(steps.mask, step.ndim - 1)
    total = Reducer(starts, distributed=steps.distributed).mean(sum_to(steps.reduce(x, "none"), step.ndim - 1))
    if steps.loss_weights is None:
        return total
    return total / steps.mean(steps.reduce(torch.ones_like(x), "none")).clamp_min(torch.finfo(x.dtype).tiny)


class DreamerModelLoss(_DreamerLoss):
    """Dreamer's world model (Hafner et al., 2019)::

        loss_model_kl     = lambda_kl max(KL(posterior || prior), free_nats)
        loss_model_reco   = lambda_reco d(observation, its reconstruction)
        loss_model_reward = lambda_reward d(reward, its prediction)

    Reads the model's inputs, and ``pixels`` and ``reward`` under "next". ``pixels`` may be any observation, a
    vector too. Returns the three losses, and the batch with all that the model wrote; see ``docs/losses.md``.

    >>> from rlcore import toy
    >>> loss = DreamerModelLoss(toy.dreamer().world_model)
    >>> loss.set_keys(pixels="observation", reco_pixels="reco_observation")
    >>> out, posterior = loss(toy.dreamer_batch())

    Args:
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

    def __init__(
        self,
        world_model: Any,
        *,
        lambda_kl: float = 1.0,
        lambda_reco: float = 1.0,
        lambda_reward: float = 1.0,
        reco_loss: str | None = None,
        reward_loss: str | None = None,
        free_nats: float = 3,
        delayed_clamp: bool = False,
        global_average: bool = False,
    ) -> None:
        super().__init__()
        self.reco_loss, self.reward_loss = reco_loss or "l2", reward_loss or "l2"
        check_choice("reco_loss", self.reco_loss, DISTANCES)
        check_choice("reward_loss", self.reward_loss, DISTANCES)
        self.model = self.add_network("world_model", world_model)
        self.add_coefficients(
            lambda_kl=lambda_kl, lambda_reco=lambda_reco, lambda_reward=lambda_reward, free_nats=free_nats
        )
        self.delayed_clamp, self.global_average = delayed_clamp, global_average

    def _compute(self, step: Transitions) -> tuple[Outputs, TensorDictBase]:
        keys, steps = self.tensor_keys, step.states
        reward = step.reward
        observation = steps.keep(step.finite(widen(step.find("pixels", ahead=True)[1]), ahead=True))
        data = step.blanked()
        data.rename_key_(join("next", step.find("reward", ahead=True)[0]), join("next", keys.true_reward))
        data = self.world_model(data)  # It unrolls its own recurrence.
        modelled = Transitions(data, self._keys, self._keys)

        def predicted(role: str) -> Tensor:
            return widen(modelled.find(role, ahead=True)[1])

        def features(x: Tensor) -> Tensor:
            return x if self.global_average else sum_to(x, max(step.ndim, reward.ndim))

        kl = features(
            normal_kl(*[predicted(role) for role in ("posterior_mean", "posterior_std", "prior_mean", "prior_std")])
        )
        free = self.free_nats.to(kl.dtype)
        kl = (
            steps.reduce(kl).clamp_min(free) * (steps.count(kl) > 0)
            if self.delayed_clamp
            else steps.reduce(kl.clamp_min(free))
        )
        reconstruction = steps.reduce(features(distance_loss(predicted("reco_pixels"), observation, self.reco_loss)))
        reward_error = steps.reduce(
            distance_loss(step.layout.numbers(keys.reward, predicted("reward")), reward, self.reward_loss)
        )
        outputs = {
            "loss_model_kl": kl[None] * self.lambda_kl,
            "loss_model_reco": reconstruction[None] * self.lambda_reco,
            "loss_model_reward": reward_error[None] * self.lambda_reward,
        }
        return outputs, data.data

    def _input_keys(self) -> list[Key]:
        return super()._input_keys() + self._next_keys("pixels", "reward")

    def _output_keys(self) -> list[Key]:
        return ["loss_model_kl", "loss_model_reco", "loss_model_reward"]


class DreamerActorLoss(_DreamerLoss):
    """Dreamer's actor: ``loss_actor = -sum_t gamma^t G_t`` of imagined lambda-returns (Hafner et al., 2019).

    Reads "state" and ``belief``, the starting points. Imagined ``done`` and ``terminated`` flags cut the returns, and
    the steps after one count in nothing. Returns ``loss_actor``, and the imagined steps with "lambda_target". Only
    the actor is among its parameters.

    By default lambda is 0, which gives TorchRL's numbers: its returns span one step, whatever its lambda. The
    paper's returns are ``make_value_estimator(lmbda=0.95)``.

    >>> from rlcore import toy
    >>> parts = toy.dreamer()
    >>> loss = DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=3)
    >>> out, imagined = loss(toy.dreamer_batch().reshape(-1))
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        belief: Key = "belief"
        reward: Key = "reward"
        value: Key = "state_value"
        done: Key = "done"
        terminated: Key = "terminated"

    default_value_estimator = ValueEstimators.TDLambda
    _learns = "state"
    _unused_by_torchrl = ("_value_estimator.lmbda",)

    def __init__(
        self,
        actor_model: Any,
        value_model: Any,
        model_based_env: Any,
        *,
        imagination_horizon: int = 15,
        discount_loss: bool = True,
    ) -> None:
        super().__init__()
        self.actor = self.add_network("actor_model", actor_model)
        self._others = UnlistedModules([value_model, model_based_env])
        self.imagination_horizon, self.discount_loss = imagination_horizon, discount_loss
        self.make_value_estimator()

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
        """Replace the estimator. With neither a type nor ``lmbda``, lambda stays 0."""
        defaults = {"lmbda": 0.0} if value_type is None else {}
        return super().make_value_estimator(value_type, **{**defaults, **hyperparams})

    @property
    def value_model(self) -> Any:
        """The critic, which this loss does not train."""
        return self._others[0]

    @property
    def model_based_env(self) -> Any:
        """The environment that the world model imagines."""
        return self._others[1]

    def _imagine(self, step: Transitions) -> TensorDictBase:
        env = self.model_based_env
        starts = {key: step.now[key].detach() for key in self._input_keys()}
        with frozen(env), interaction(InteractionType.RANDOM):
            first = env.reset(TensorDict(starts, batch_size=step.batch_size, device=step.batch.device).reshape(-1))
            steps = env.rollout(
                self.imagination_horizon,
                self.actor_model,
                auto_reset=False,
                tensordict=first,
                break_when_any_done=False,
            )
        return steps if step.ndim == 1 else steps.reshape(*step.batch_size, -1)

    def _compute(self, step: Transitions) -> tuple[Outputs, TensorDictBase]:
        imagined = self._imagine(step)
        with frozen(self.value_model), interaction(InteractionType.RANDOM):
            valued = self.value_model(step_mdp(imagined, keep_other=True))
        if step.loss_weights is not None:  # A start's weight goes to all that is imagined from it.
            weights = step.reduce(step.loss_weights.new_ones(step.batch_size), "none").unsqueeze(-1)
            imagined.set(self.tensor_keys.loss_weight, weights.expand(imagined.batch_size))
        flow = self.value_estimator._keys
        next_value = Entries(valued, self._keys, flow, Declarations(), None).find("value")[1]
        ended = any_to(Transitions(imagined, self._keys, flow).flags.flagged, imagined.ndim).long()
        live = ended.cumsum(-1) == ended
        if step.mask is not None:
            live = live & any_to(step.mask, step.ndim).unsqueeze(-1)
        imagined.set(PADDING_MASK, live)
        dream = Transitions(imagined, self._keys, flow, "auto", distributed=self._distributed, time_dim=-1)
        target = self.value_estimator.target(dream, per_step(widen(next_value), dream.ndim))
        imagined.set("lambda_target", target.reshape(next_value.shape))
        loss = -_over_horizon(dream, dream, target, self.value_estimator.gamma if self.discount_loss else None)
        return {"loss_actor": loss}, imagined.data

    def lambda_target(self, reward: Tensor, value: Tensor) -> Tensor:
        """Return the estimator's returns for rewards and next values of shape ``[..., steps, 1]``, with no ending."""
        keys = self.value_estimator.tensor_keys
        flags = {join("next", key): as_flag(torch.zeros_like(reward)) for key in (keys.done, keys.terminated) if key}
        batch = TensorDict({join("next", keys.reward): reward, **flags}, batch_size=reward.shape[:-1])
        return self.value_estimator.value_estimate(batch, next_value=value)

    def _homes(self) -> dict[str, list[str]]:
        return {"model_based_env": ["_others.1"]}

    def _input_keys(self) -> list[Key]:
        return ["state", self.tensor_keys.belief]

    def _output_keys(self) -> list[Key]:
        return ["loss_actor"]


class DreamerValueLoss(_DreamerLoss):
    """Dreamer's critic: ``loss_value = sum_t gamma^t d(V(s_t), G_t)`` on imagined steps (Hafner et al., 2019).

    Reads the critic's inputs and "lambda_target", as ``DreamerActorLoss`` returns them. Returns ``loss_value``, and
    the batch.

    >>> from rlcore import toy
    >>> parts = toy.dreamer()
    >>> _, imagined = DreamerActorLoss(parts.actor, parts.critic, parts.env)(toy.dreamer_batch().reshape(-1))
    >>> out, _ = DreamerValueLoss(parts.critic)(imagined)
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        value: Key = "state_value"

    def __init__(
        self, value_model: Any, value_loss: str | None = None, discount_loss: bool = True, gamma: float = 0.99
    ) -> None:
        super().__init__()
        self.value_loss, self.discount_loss = value_loss or "l2", discount_loss
        check_choice("value_loss", self.value_loss, DISTANCES)
        self.critic = self.add_network("value_model", value_model, "value")
        self.add_coefficients(gamma=gamma)

    def _compute(self, step: Transitions) -> tuple[Outputs, TensorDictBase]:
        value = self.critic.value(step.now)
        target = expand(step.numbers("lambda_target", step.now["lambda_target"]), value.shape, '"lambda_target"')
        error = distance_loss(value, target, self.value_loss)
        return {
            "loss_value": _over_horizon(step, step.states, error, self.gamma if self.discount_loss else None)
        }, step.batch

    def _input_keys(self) -> list[Key]:
        return [*super()._input_keys(), "lambda_target"]

    def _output_keys(self) -> list[Key]:
        return ["loss_value"]
