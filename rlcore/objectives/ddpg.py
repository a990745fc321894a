"""Deep deterministic policy gradient (Lillicrap et al., 2015)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from tensordict.nn import TensorDictSequential

from rlcore.batch.keys import Key, join
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.value import distance_loss
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.parts.bellman import OffPolicyLoss, TransitionKeys

__all__ = ["DDPGLoss"]


class DDPGLoss(OffPolicyLoss):
    """Deep deterministic policy gradient (Lillicrap et al., 2015)::

        loss_value = d(Q(s, a), r + gamma Q'(s', mu'(s')))
        loss_actor = -Q(s, mu(s))

    Reads the networks' inputs, reward and flags. Writes ``td_error``. Also returns ``pred_value``,
    ``target_value`` and their maxima. The paper has ``delay_actor=True``. With a critic that sees all agents it is
    MADDPG (Lowe et al., 2017).

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DDPGLoss(toy.deterministic_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        state_action_value: Key = "state_action_value"

    _value_role = "state_action_value"

    def __init__(
        self,
        actor_network: Any,
        value_network: Any,
        *,
        loss_function: str = "l2",
        delay_actor: bool = False,
        delay_value: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self.delay_actor, self.delay_value = delay_actor, delay_value
        self.actor = self.add_network("actor_network", actor_network, target=delay_actor)
        self.critic = self.add_network("value_network", value_network, "state_action_value", target=delay_value)
        self._choose_trainers(separate_losses, encoder_trained_by)

    def compute(self, step: Transitions) -> Outputs:
        loss_value, statistics = self.loss_value(step)
        return {"loss_actor": self.loss_actor(step)[0], "loss_value": loss_value, **statistics}

    @term
    def loss_actor(self, step: Transitions) -> Term:
        """Return the actor's loss."""
        return step.reduce(-self.critic.frozen.value(self.actor.run(step.now, acts=True))), {}

    @term
    def loss_value(self, step: Transitions) -> Term:
        """Return the critic's loss and its statistics, and write the priority."""
        with torch.no_grad():
            next_value = self.critic.target.value(self.actor.target.run(step.next, acts=True))
        value, target = self.critic.value(step.now), self._target(step, next_value)
        loss = step.reduce(distance_loss(value, target, self.loss_function))
        value, target = value.detach(), target.detach()
        error = step.keep((value - target).square())
        self.write_priority(step, error)
        maxima = {"pred_value_max": step.max(value), "target_value_max": step.max(target)}
        return loss, {"td_error": error, "pred_value": value, "target_value": target, **maxima}

    def _action_keys(self) -> list[Key]:
        observed = self.actor_network.in_keys
        return [key for key in self.actor_network.out_keys if key in self.value_network.in_keys and key not in observed]

    def _estimator_critic(self) -> Any:
        ready = "value_network" in self._modules
        return TensorDictSequential(self.actor_network, self.value_network) if ready else None

    def _input_keys(self) -> list[Key]:
        weights = [self.tensor_keys.priority_weight] if self.use_prioritized_weights else []
        return [*super()._input_keys(), *[join("next", key) for key in self.value_network.in_keys], *weights]

    def _output_keys(self) -> list[Key]:
        return [
            "loss_actor",
            "loss_value",
            "pred_value",
            "target_value",
            "pred_value_max",
            "target_value_max",
        ]
