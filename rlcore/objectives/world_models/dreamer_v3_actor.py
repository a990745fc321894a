"""DreamerV3's actor, which learns in the world model's imagination (Hafner et al., 2023)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.envs import EnvBase, step_mdp

from rlcore.batch.keys import BatchKeys, Key, join
from rlcore.batch.transitions import Transitions
from rlcore.compat.overrides import overridable
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Batch, HandedOn
from rlcore.functional.host import refuse_if
from rlcore.functional.shapes import InputError, expand, per_step, widen
from rlcore.networks.policy import policy_keys
from rlcore.networks.weights.members import UnlistedModules
from rlcore.objectives.common import LossModule
from rlcore.objectives.value.registry import ValueEstimators
from rlcore.objectives.world_models.imagination import discounts, imagine, imagined_returns, prediction, read_dream
from rlcore.objectives.world_models.return_range import ReturnRange
from rlcore.objectives.world_models.rollouts import at_time

__all__ = ["DreamerV3ActorLoss"]


class DreamerV3ActorLoss(LossModule):
    """DreamerV3's actor (Hafner et al., 2023), on steps that it imagines from each state of the batch::

        G_t = r_t + gamma c_{t+1} ((1 - lambda) V(s_{t+1}) + lambda G_{t+1})
        w_t = sg(gamma^t c_0 ... c_t)
        S   = max(min_scale, the moving average of the span between two quantiles of G)
        loss_actor = -w_t (G_t / S + entropy_bonus H_t)                               # through the model, or
        loss_actor = -w_t (log pi(a_t | s_t) sg(G_t - V(s_t)) / S + entropy_bonus H_t)  # with use_reinforce

    Reads ``state`` and ``belief``. Imagined flags cut the returns, and the steps after one count in nothing. Returns
    ``loss_actor``, ``actor_entropy``, ``return_low``, ``return_high``, ``return_scale`` and ``continuation_mean``;
    and the imagined steps with "lambda_target", ``discount_weight`` and ``continuation``. Only the actor is among its
    parameters.

    The paper has a continuation model, ``use_reinforce=True`` and a gamma of 0.997. With no continuation model ``c``
    is 1. Lambda is 0.95; TorchRL's returns with no continuation model are those of ``lmbda=0.0``.

    >>> from rlcore import toy
    >>> parts = toy.dreamer_v3()
    >>> loss = DreamerV3ActorLoss(parts.actor, parts.critic, parts.env, continuation_model=parts.continuation)
    >>> out, imagined = loss(toy.dreamer_batch())
    >>> imagined["lambda_target"].shape
    torch.Size([2, 5, 15, 1])

    Args:
        actor_model: the policy, which reads the model's state.
        value_model: V(s) of the model's state, as one number.
        model_based_env: the environment that the world model imagines.
        continuation_model: writes as ``continuation`` the probability ``c`` that a state is not terminal.
        imagination_horizon: how many steps are imagined.
        discount_loss: if false, ``w`` is 1.
        entropy_bonus: the weight of the policy's entropy ``H``. With 0, ``actor_entropy`` is 0 too.
        use_reinforce: use the score function, which needs no gradient of the model and suits discrete actions.
        return_normalization: if false, ``S`` is 1.
        return_normalization_rate: the share of each batch in the moving average.
        return_normalization_quantiles: the lower and the upper quantile.
        return_normalization_min_scale: the least ``S``, so that small returns are not magnified.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        state: Key = "state"
        belief: Key = "belief"
        reward: Key = "reward"
        value: Key = "state_value"
        action: Key = "action"
        action_log_prob: Key = "action_log_prob"
        done: Key = "done"
        terminated: Key = "terminated"
        continuation: Key = "continuation"
        discount_weight: Key = "discount_weight"

    default_value_estimator = ValueEstimators.TDLambda
    learns = "state"
    torchrl_homes: ClassVar[Mapping[str, Sequence[str]]] = {"model_based_env": ["_others.1"]}
    actor_model: TensorDictModuleBase
    entropy_bonus: Coefficient

    def __init__(
        self,
        actor_model: TensorDictModuleBase,
        value_model: TensorDictModuleBase,
        model_based_env: EnvBase,
        *,
        continuation_model: TensorDictModuleBase | None = None,
        imagination_horizon: int = 15,
        discount_loss: bool = True,
        entropy_bonus: float = 3e-4,
        use_reinforce: bool = False,
        return_normalization: bool = True,
        return_normalization_rate: float = 0.01,
        return_normalization_quantiles: tuple[float, float] = (0.05, 0.95),
        return_normalization_min_scale: float = 1.0,
    ) -> None:
        super().__init__()
        if imagination_horizon < 1:
            raise InputError(f"imagination_horizon is {imagination_horizon}. Pass 1 or more.")
        self.actor = self.add_network("actor_model", actor_model, role="actor")
        judges = [value_model] if continuation_model is None else [value_model, continuation_model]
        self._others = UnlistedModules([nn.ModuleList(judges), model_based_env])
        self.retnorm = ReturnRange(
            return_normalization_quantiles, return_normalization_rate, return_normalization_min_scale
        ).to(next(actor_model.parameters(), torch.empty(0)).dtype)
        self.imagination_horizon = imagination_horizon
        self.discount_loss = discount_loss
        self.use_reinforce = use_reinforce
        self.return_normalization = return_normalization
        self.add_coefficients(entropy_bonus=entropy_bonus)
        self.adopt_keys(**policy_keys(actor_model, None))
        self.refuse_changes("value_model", "model_based_env", "continuation_model")
        self.refuse_changes("retnorm", advice="Pass the return_normalization arguments to the constructor.")

    @property
    def value_model(self) -> nn.Module:
        """The critic, which this loss does not train."""
        return cast(nn.ModuleList, self._others[0])[0]

    @property
    def continuation_model(self) -> nn.Module | None:
        """What predicts that an episode goes on, which this loss does not train."""
        judges = cast(nn.ModuleList, self._others[0])
        return judges[1] if len(judges) > 1 else None

    @property
    def model_based_env(self) -> EnvBase:
        """The environment that the world model imagines."""
        return cast(EnvBase, self._others[1])

    return_low = property(lambda self: self.retnorm.low[0], doc="The moving average of the lower quantile.")
    return_high = property(lambda self: self.retnorm.high[0], doc="The moving average of the upper quantile.")
    return_normalization_rate = property(lambda self: self.retnorm.rate, doc="The argument of this name.")
    return_normalization_quantiles = property(lambda self: self.retnorm.quantiles, doc="The argument of this name.")
    return_normalization_min_scale = property(lambda self: self.retnorm.min_scale, doc="The argument of this name.")

    def compute(self, step: Transitions) -> HandedOn:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.use_reinforce):
            dream, returns = self._imagine(step)
        imagined, keys = dream.batch, self.tensor_keys
        weight = torch.ones_like(returns)
        if self.discount_loss:
            reached = self._continuation(dream, returns, ahead=False).cumprod(dream.ndim - 1)
            weight = discounts(dream, self.value_estimator.gamma, returns).detach() * reached
        imagined.set(keys.discount_weight, weight.reshape(imagined["lambda_target"].shape))
        if self.return_normalization and self.is_adapting():
            self.retnorm.update(returns, dream)
        scale = self.retnorm.scale()[0].to(returns.dtype) if self.return_normalization else returns.new_ones(())

        objective, entropy, bonus = returns, torch.zeros_like(returns), self.entropy_bonus
        has_entropy = torch.compiler.is_compiling() or not bonus.is_cpu or bool(bonus.tolist())
        if not (self.use_reinforce or self.actor.facts.samplers or hasattr(self.actor_model, "get_dist")):
            refuse_if(bonus != 0, "actor_model has no distribution. Pass entropy_bonus=0.")
        elif has_entropy or self.use_reinforce:
            policy = self.actor.policy(read_dream(self, imagined.data).now, like=returns)
            entropy = expand(policy.entropy(), returns.shape, "the entropy") if has_entropy else entropy
        if self.use_reinforce:
            with torch.no_grad():
                baseline = per_step(widen(prediction(self.value_model, "value", imagined, dream)), dream.ndim)
            log_prob = policy.log_prob()
            imagined.set(keys.action_log_prob, log_prob)
            objective = expand(log_prob, returns.shape, "the log-probability") * (returns - baseline)
        outputs = {
            "loss_actor": -dream.reduce(weight * (objective / scale + bonus * entropy)),
            "actor_entropy": dream.mean(weight * entropy.detach() * (bonus != 0)),
            "return_low": self.return_low.to(returns.dtype, copy=True),
            "return_high": self.return_high.to(returns.dtype, copy=True),
            "return_scale": scale,
            "continuation_mean": dream.mean(self._continuation(dream, returns, ahead=True)),
        }
        return outputs, imagined.data

    def _imagine(self, step: Transitions) -> tuple[Transitions, Tensor]:
        """Return the imagined steps and their returns."""
        starts = {key: step.now[key] for key in self.list_inputs()}
        dream = imagine(self, step, starts, self.actor_model, self.model_based_env, self.imagination_horizon)
        imagined, key = dream.batch, self.tensor_keys.continuation
        after, goes_on = step_mdp(imagined, keep_other=True), None
        next_value = prediction(self.value_model, "value", after, dream)
        if self.continuation_model is not None:
            with torch.no_grad():
                first = prediction(self.continuation_model, "continuation", imagined[..., :1], dream)
            goes_on = prediction(self.continuation_model, "continuation", after, dream)
            imagined.set(key, torch.cat([first, at_time(goes_on.detach(), step.ndim, slice(-1))], step.ndim))
            imagined.set(join("next", key), goes_on)
        target = self.lambda_target(dream.find("reward", ahead=True)[1], next_value, goes_on, dream)
        imagined.set("lambda_target", target)
        return dream, per_step(target, dream.ndim)

    def _continuation(self, dream: Transitions, like: Tensor, ahead: bool) -> Tensor:
        if self.continuation_model is None:
            return torch.ones_like(like)
        return expand(dream.scalar("continuation", ahead).detach(), like.shape, "the continuation")

    @overridable
    def lambda_target(
        self, reward: Tensor, value: Tensor, continuation: Tensor | None = None, imagined: Batch | None = None
    ) -> Tensor:
        """Return ``G`` for rewards and the next states' ``V`` and ``c``, each of shape ``[..., steps, 1]``.

        Only ``imagined`` has endings.
        """
        return imagined_returns(self, reward, value, imagined, continuation)

    def list_inputs(self) -> list[Key]:
        return self.batch_reader.named("state", "belief")

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "actor_entropy", "return_low", "return_high", "return_scale", "continuation_mean"]
