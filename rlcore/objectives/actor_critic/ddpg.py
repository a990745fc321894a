"""Deep deterministic policy gradient (Lillicrap et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
from tensordict.nn import TensorDictModuleBase, TensorDictSequential
from torch import nn

from rlcore.batch.keys import Key, join
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs, Term, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import reads
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance, stored_q, trained_q
from rlcore.objectives.parts.own_climb import own_climb
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["DDPGLoss"]


class DDPGLoss(LossModule):
    """Deep deterministic policy gradient (Lillicrap et al., 2015)::

        loss_value = d(Q(s, a), r + gamma Q'(s', mu'(s')))
        loss_actor = -Q(s, mu(s))

    Reads the networks' inputs, reward and flags. Writes ``td_error``. Also returns ``pred_value``,
    ``target_value`` and their maxima. The paper has ``delay_actor=True``. Agents with rewards of their own each
    climb their own value.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DDPGLoss(toy.deterministic_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        value_network: Q(s, a): a TensorDict module that writes ``state_action_value``.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_actor: bootstrap with the action of a target of the actor.
        delay_value: bootstrap from a target of the value network.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        state_action_value: Key = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_role = "state_action_value"
    actor_network: TensorDictModuleBase
    value_network: TensorDictModuleBase

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        value_network: TensorDictModuleBase,
        *,
        loss_function: Distance = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, target=delay_actor)
        self.critic = self.add_network("value_network", value_network, "state_action_value", target=delay_value)
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.delay_actor = delay_actor
        self.delay_value = delay_value
        self.refuse_changes("delay_actor", "delay_value")

    def compute(self, step: Transitions) -> Outputs:
        loss_value, statistics = self.loss_value(step)
        return {"loss_actor": self.loss_actor(step)[0], "loss_value": loss_value, **statistics}

    @term
    def loss_actor(self, step: Transitions) -> Term:
        """Return the actor's loss."""
        return step.reduce(-own_climb(self.critic, self.critic.frozen.value, self.actor.run(step.now, acts=True))), {}

    @term
    def loss_value(self, step: Transitions) -> Term:
        """Return the critic's loss and its statistics, and write the priority."""
        with torch.no_grad():
            next_value = self.critic.target.value(self.actor.target.run(step.next, acts=True))
        value = trained_q(self.critic, step.now, partial(self.actor.target.run, acts=True))
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        loss = step.states.reduce(distance_loss(value, target, self.loss_function))
        value, target = value.detach(), target.detach()
        error = step.states.keep((value - target).square())
        self.write_priority(step, (value - target).abs())
        maxima = {"pred_value_max": step.max(value), "target_value_max": step.max(target)}
        return loss, {"td_error": error, "pred_value": value, "target_value": target, **maxima}

    def critic_for_estimator(self) -> nn.Module | None:
        modules = self.network_modules()[:2]
        return TensorDictSequential(*modules) if len(modules) == 2 else None

    def list_inputs(self) -> list[Key]:
        weights = self.batch_reader.named("priority_weight") if self.use_prioritized_weights else []
        return [*super().list_inputs(), *[join("next", key) for key in reads(self.value_network)], *weights]

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_value", "pred_value", "target_value", "pred_value_max", "target_value_max"]
