"""Advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.distributions import Distribution

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.members import actor_and_critic
from rlcore.compat.overrides import overridable
from rlcore.core.coefficients import Coefficient, OptionalCoefficient
from rlcore.core.network_set import Trainers
from rlcore.core.terms import Outputs, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    pair,
    sum_to,
)
from rlcore.functional.value import Distance
from rlcore.networks.policies.heads import heads_of
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.advantages import AdvantageKeys, with_advantage
from rlcore.objectives.on_policy.critic_fit import after_actor, as_column, fit_critic, reduce_column
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.parts.entropy_bonus import add_entropy_coeff, entropy_terms, entropy_terms_by_head
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["A2CLoss"]


class A2CLoss(LossModule):
    """Advantage actor-critic (Mnih et al., 2016)::

        loss_objective = -log pi(a | s) A
        loss_entropy   = -entropy_coeff H(pi(s))
        loss_critic    = critic_coeff d(V(s), value_target)

    Reads the networks' inputs, ``action``, and ``advantage`` with ``value_target``; without an advantage it
    estimates both from reward and flags. Also returns ``entropy``.

    >>> from rlcore import toy
    >>> loss = A2CLoss(toy.gaussian_actor(), toy.state_critic())
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        entropy_coeff: the weight of the entropy, 0.01 by default.
        critic_coeff: the weight of the critic's loss; ``None`` leaves it out.
        loss_critic_type: the distance between value and target: "l1", "l2" or "smooth_l1".
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        clip_value: keep the value this close to the stored one, which the batch then needs.
    """

    @dataclass
    class _AcceptedKeys(AdvantageKeys):
        pass

    default_value_estimator = ValueEstimators.GAE
    learns = "state"
    actor_terms = ("loss_objective", "loss_entropy")
    actor_network: TensorDictModuleBase
    critic_network: TensorDictModuleBase | None
    entropy_coeff: Coefficient
    critic_coeff: OptionalCoefficient
    clip_value: OptionalCoefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | None = None,
        critic_coeff: float | None = 1.0,
        loss_critic_type: Distance = "smooth_l1",
        advantage_norm: nn.Module | None = None,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: TensorDictModuleBase | None = None,
        critic: TensorDictModuleBase | None = None,
        reduction: Reduction | None = None,
        clip_value: float | None = None,
    ) -> None:
        actor, critic = actor_and_critic(self, actor_network, actor, critic_network, critic)
        super().__init__(reduction=reduction)
        self.actor = self.add_network("actor_network", actor, "action")
        self.critic = self.add_optional_network("critic_network", critic, "value")
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.adopt_keys(**policy_keys(actor, "sample_log_prob"))
        self.advantage_norm = advantage_norm
        self.delay_actor = False
        self.delay_value = False
        self.refuse_changes("delay_actor", "delay_value", advice="A2C has no targets.")
        self.loss_critic_type = checked_distance("loss_critic_type", loss_critic_type)
        self.entropy_bonus = entropy_bonus and entropy_coeff != 0
        self.samples_mc_entropy = samples_mc_entropy
        self.entropy_coeff_by_head = add_entropy_coeff(self, entropy_coeff)
        if entropy_bonus and entropy_coeff == 0:  # As in TorchRL, 0 leaves the entropy out.
            self.coefficient_set.switches["entropy_coeff"] = "entropy_bonus"
        self.add_coefficients(critic_coeff=None if critic is None else critic_coeff, clip_value=clip_value or None)

    def compute(self, step: Transitions) -> Outputs:
        step = with_advantage(self, step, self.critic, self.advantage_norm)
        advantage = step.keep(step.scalar("advantage"))
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, advantage = pair(policy.log_prob(), advantage, "the advantage")
        out = {"loss_objective": step.reduce(log_prob * -advantage)}
        if self.entropy_bonus and self.entropy_coeff_by_head:
            out.update(
                entropy_terms_by_head(policy, self.samples_mc_entropy, self.entropy_coeff, self.entropy_coeff_by_head)
            )
        elif self.entropy_bonus:
            entropy = sum_to(self.get_entropy_bonus(policy), policy.ndim)
            out.update(entropy_terms(step, entropy, self.entropy_coeff))
        if self.critic_coeff is not None:
            # As in TorchRL, the critic does not train the actor through features that the batch stores.
            written = policy.frame.written.items()
            stored = {key: x.detach() for key, x in written if isinstance(x, Tensor) and step.entries.has(key)}
            error, clipped = self.loss_critic(after_actor(self, step, policy.frame.with_entries(stored)))
            out["loss_critic"] = reduce_column(step, error)
            out.update({} if clipped is None else {"value_clip_fraction": clipped})
        return out

    @overridable
    def get_entropy_bonus(self, dist: Distribution | Policy) -> Tensor:
        """Return a distribution's entropy, with a last dimension of size 1."""
        if isinstance(dist, Policy):
            return dist.entropy(self.samples_mc_entropy).unsqueeze(-1)
        heads = heads_of(dist)
        each_head = [
            head.entropy(self.samples_mc_entropy) for head in (heads.values() if isinstance(heads, dict) else [heads])
        ]
        return torch.stack([sum_to(x, min(one.ndim for one in each_head)) for x in each_head]).sum(0).unsqueeze(-1)

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None]:
        """Return the critic's loss for each step, and the share of clipped values."""
        fit = fit_critic(self, step, self.critic, self.loss_critic_type, self.clip_value)
        error = fit.error if self.critic_coeff is None else fit.error * self.critic_coeff
        return as_column(step, error), fit.clip_fraction

    def list_outputs(self) -> list[Key]:
        critic = [] if self.critic_coeff is None else ["loss_critic"]
        return ["loss_objective", *critic, *(["entropy", "loss_entropy"] if self.entropy_bonus else [])]
