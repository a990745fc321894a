"""REINFORCE with a learnt baseline (Williams, 1992)."""

from __future__ import annotations

from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.members import actor_and_critic
from rlcore.core.coefficients import OptionalCoefficient
from rlcore.core.network_set import Trainers
from rlcore.core.terms import Outputs, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    pair,
)
from rlcore.functional.value import Distance
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.advantages import AdvantageKeys, with_advantage
from rlcore.objectives.on_policy.critic_fit import after_actor, as_column, fit_critic, reduce_column
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["ReinforceLoss"]


class ReinforceLoss(LossModule):
    """REINFORCE with a learnt baseline (Williams, 1992). The paper's return is the TD1 estimator's::

        loss_actor = -log pi(a | s) A
        loss_value = d(V(s), value_target)

    Reads the networks' inputs, ``action``, and ``advantage`` with ``value_target``; without an advantage it
    estimates both from reward and flags.

    >>> from rlcore import toy
    >>> loss = ReinforceLoss(toy.gaussian_actor(), toy.state_critic()).make_value_estimator("td1")
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        delay_value: bootstrap from a target of the value network.
        loss_critic_type: the distance between value and target: "l1", "l2" or "smooth_l1".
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
    actor_network: TensorDictModuleBase
    critic_network: TensorDictModuleBase
    clip_value: OptionalCoefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        delay_value: bool = False,
        loss_critic_type: Distance = "smooth_l1",
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: TensorDictModuleBase | None = None,
        critic: TensorDictModuleBase | None = None,
        reduction: Reduction | None = None,
        clip_value: float | None = None,
    ) -> None:
        actor, critic = actor_and_critic(self, actor_network, actor, critic_network, critic)
        if critic is None:
            raise TypeError("ReinforceLoss: there is no baseline. Pass critic_network.")
        super().__init__(reduction=reduction)
        self.actor = self.add_network("actor_network", actor, "action")
        self.critic = self.add_network("critic_network", critic, "value", target=delay_value)
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.adopt_keys(**policy_keys(actor, "sample_log_prob"))
        self.loss_critic_type = checked_distance("loss_critic_type", loss_critic_type)
        self.advantage_norm: nn.Module | None = None
        self.delay_actor = False
        self.delay_value = delay_value
        self.refuse_changes("delay_actor", "delay_value")
        self.add_coefficients(clip_value=clip_value or None)

    def compute(self, step: Transitions) -> Outputs:
        step = with_advantage(self, step, self.critic, self.advantage_norm)
        advantage = step.keep(step.scalar("advantage")).detach()
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, advantage = pair(policy.log_prob(), advantage, "the advantage")
        error, clipped = self.loss_critic(after_actor(self, step, policy.frame))
        out = {"loss_actor": step.reduce(log_prob * -advantage), "loss_value": reduce_column(step, error)}
        return out if clipped is None else {**out, "value_clip_fraction": clipped}

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None]:
        """Return the critic's loss for each step, and the share of clipped values."""
        fit = fit_critic(self, step, self.critic, self.loss_critic_type, self.clip_value)
        return as_column(step, fit.error), fit.clip_fraction

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_value"]
