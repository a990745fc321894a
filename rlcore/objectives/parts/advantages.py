"""What the policy-gradient losses share: the advantage, the critic's loss and the entropy bonus."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batch.errors import MissingEntryError, check_choice, show
from rlcore.batch.keys import BatchKeys, Key, join, normalise, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Trainers
from rlcore.core.reader import default_log_prob_key
from rlcore.functional.shapes import expand
from rlcore.functional.value import DISTANCES, clipped_value_loss, distance_loss
from rlcore.networks.network import Network
from rlcore.networks.normalizers import in_columns, update_normalizer
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.common import LossModule, Outputs
from rlcore.objectives.value.critic import next_values
from rlcore.objectives.value.registry import ValueEstimators


class OnPolicyLoss(LossModule):
    """An actor, and a critic of V(s) that gives it advantages."""

    @dataclass
    class _AcceptedKeys(BatchKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        action: Key = "action"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"

    default_value_estimator = ValueEstimators.GAE
    _learns = "state"
    clip_value: Tensor | None
    entropy_coeff: Tensor

    def __init__(
        self,
        actor: Any,
        critic: Any,
        *,
        loss_critic_type: str,
        separate_losses: bool,
        encoder_trained_by: Trainers | None,
        reduction: str | None,
        clip_value: float | Tensor | None,
        advantage_norm: Any = None,
        delay_actor: bool = False,
        delay_value: bool = False,
    ) -> None:
        super().__init__(reduction=reduction)
        check_choice("loss_critic_type", loss_critic_type, DISTANCES)
        self.loss_critic_type = loss_critic_type
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.actor = self.add_network("actor_network", actor, "action", target=delay_actor)
        self.critic: Network | None = None
        if critic is None:
            self.critic_network = None
            self._add_views("critic_network")
        else:
            self.critic = self.add_network("critic_network", critic, "value", target=delay_value)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self.advantage_norm = advantage_norm
        self.add_coefficients(clip_value=clip_value or None)
        self._adopt_keys(**policy_keys(actor, "sample_log_prob"))

    def _add_entropy_bonus(self, wanted: bool, samples: int, coefficient: Any) -> None:
        self.entropy_bonus, self.samples_mc_entropy = wanted, samples
        by_head = coefficient if isinstance(coefficient, Mapping) else {}
        self._head_coefficients = {normalise(key, "a head"): float(value) for key, value in by_head.items()}
        self.add_coefficients(entropy_coeff=0.0 if by_head else 0.01 if coefficient is None else coefficient)

    def _advantage(self, step: Transitions) -> Tensor:
        """Return the batch's advantage, or estimate it, and the critic's target with it."""
        stored = step.lookup(self.tensor_keys.advantage)
        if stored is not None:
            step.layout.check_advantage(self.tensor_keys.advantage, stored)
        advantage = step.keep(self._estimate(step) if stored is None else step.scalar("advantage"))
        if self.advantage_norm is None:
            return advantage
        if stored is None and self._adapts():
            update_normalizer(self.advantage_norm, step.cache["value_target"], step.states)
        return in_columns(lambda x: x / self.advantage_norm.scale(), advantage, self.advantage_norm)

    def _adapts(self) -> bool:
        """Say whether adaptive state may move: only in training mode, with gradients on."""
        return self.training and torch.is_grad_enabled()

    def _estimate(self, step: Transitions) -> Tensor:
        estimator = self.value_estimator
        critic = estimator._networks.get("value_network")
        if critic is None:
            raise step.missing(self.tensor_keys.advantage, "advantage", "Estimate it first, or give the loss a critic.")
        if self.critic is not None and critic.module is self.critic.module:
            critic = self.critic
        with torch.set_grad_enabled(estimator._records()):
            value = critic.frozen(step.now)
        with torch.no_grad():
            reuse = estimator.shifted and not critic.targets
            ahead = next_values(critic, critic.target, step, value) if reuse else critic.target(step.next)
        step.layout.check_advantage(self.tensor_keys.value, value)
        value, ahead = (step.layout.numbers(self.tensor_keys.value, x) for x in (value, ahead))
        advantage, target = estimator.advantage(step, value, ahead)
        step.cache.update(value=value.detach(), value_target=target)
        return advantage

    def _estimated(self, step: Transitions, role: str) -> Tensor:
        known: Tensor | None = step.cache.get(role)
        return step.states.keep(step.scalar(role) if known is None else known)

    def _critic_error(self, step: Transitions, frame: Frame) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Return the critic's loss for each step, its value, its target, and the share of clipped values."""
        if self.critic is None:
            raise TypeError(f"{type(self).__name__} has no critic. Pass critic_network.")
        if self.separate_losses:
            frame = frame.with_entries({key: x.detach() for key, x in frame.written.items() if isinstance(x, Tensor)})
        value = self.critic.value(frame)
        target = expand(self._estimated(step, "value_target"), value.shape, show(self.tensor_keys.value_target))
        old = None if self.clip_value is None else expand(self._estimated(step, "value"), value.shape, "the old value")
        value, target, old = self._critic_scale(step, value, target, old)
        if old is None or self.clip_value is None:
            return distance_loss(value, target, self.loss_critic_type), value, target, None
        error, clipped = clipped_value_loss(value, old, target, self.clip_value, self.loss_critic_type)
        return error, value, target, step.states.mean(clipped.to(value.dtype))

    def _critic_scale(
        self, step: Transitions, value: Tensor, target: Tensor, old: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return value, target and old value on the scale on which they are compared."""
        return value, target, old

    def _entropy_terms(self, step: Transitions, policy: Policy, by_head: bool) -> Outputs:
        if not self.entropy_bonus:
            return {}
        if not (policy.composite and by_head) and not self._head_coefficients:
            entropy = policy.entropy(self.samples_mc_entropy)
            reduced = step.reduce(entropy)
            mean = (
                reduced.detach()
                if step.reduction == "mean" and step.loss_weights is None
                else step.mean(entropy.detach())
            )
            return {"entropy": mean, "loss_entropy": reduced * -self.entropy_coeff.to(reduced.dtype)}
        heads = policy.entropies(self.samples_mc_entropy)
        bonus = torch.stack([entropy * self._head_coefficient(key) for key, entropy in heads.items()]).sum(0)
        detached = torch.stack(list(heads.values())).detach()
        columns = {key: step.keep(entropy).unsqueeze(-1) for key, entropy in zip(heads, detached, strict=True)}
        return {
            "composite_entropy": TensorDict(columns, batch_size=[*bonus.shape, 1]),
            "entropy": step.mean(detached.sum(0)),
            "loss_entropy": step.reduce(-bonus),
        }

    def _head_coefficient(self, key: Key) -> Tensor | float:
        if not self._head_coefficients:
            return self.entropy_coeff
        for name in (key, join(parts(key)[:-1], parts(key)[-1].removesuffix("_entropy"))):
            if name in self._head_coefficients:
                return self._head_coefficients[name]
        raise MissingEntryError(
            f"entropy_coeff has no entry for the head {show(key)}. It has "
            f"{show(list(self._head_coefficients))}: add one."
        )
