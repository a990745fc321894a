"""Implicit Q-learning (Kostrikov et al., 2021). Independent Q-learning, also called IQL, is ``DQNLoss``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import expand, pair
from rlcore.functional.value import expectile_loss
from rlcore.networks.actions import ActionSpace
from rlcore.networks.network import Network
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.summaries import SummarisingLoss

__all__ = ["DiscreteIQLLoss", "IQLLoss"]

_MAX_WEIGHT = 100.0


class IQLLoss(SummarisingLoss):
    """Implicit Q-learning, which never values an action outside the data (Kostrikov et al., 2021)::

        u           = min_i Q'_i(s, a) - V(s)
        loss_value  = |expectile - 1(u < 0)| u^2
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma V(s'))
        loss_actor  = -min(exp(temperature u), 100) log pi(a | s)

    Reads the networks' inputs, ``action``, reward and flags. Writes ``td_error``. Also returns ``entropy``, the
    mean of ``-log pi`` on the data. For locomotion the paper has ``expectile=0.7``, ``temperature=3`` and "l2".

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = IQLLoss(toy.gaussian_actor(), toy.action_critic(), toy.state_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        value: Key = "state_value"
        action: Key = "action"
        log_prob: Key = "_log_prob"
        state_action_value: Key = "state_action_value"

    temperature: Tensor
    expectile: Tensor
    loss_value_diff = staticmethod(expectile_loss)

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        value_network: Any,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.state_critic = self.add_network("value_network", value_network, "value")
        self._add_critics(qvalue_network, num_qvalue_nets, "state_action_value", target=True)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self.add_coefficients(temperature=temperature, expectile=expectile)
        self._adopt_keys(**policy_keys(actor_network, None))

    def compute(self, step: Transitions) -> Outputs:
        loss_actor, _ = self.actor_loss(step)
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_value, _ = self.value_loss(step)
        self.write_priority(step, errors["td_error"].amax(0))
        out = {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_value": loss_value}
        return {**out, "entropy": -step.mean(step.cache["log_prob"])} if "log_prob" in step.cache else out

    def _taken(self, step: Transitions, critic: Network, steps: Reducer) -> Tensor:
        """Return each critic's Q(s, a) of the stored action, which is needed on ``steps``."""
        return critic.value(step.now)

    def _advantage(self, step: Transitions) -> Tensor:
        """Return ``u``, with a gradient for V only."""

        def compute() -> Tensor:
            with torch.no_grad():
                lowest = self._taken(step, self.critic.target, step).amin(0)
            return lowest - expand(self.state_critic.value(step.now), lowest.shape, "the state value")

        return step.once("advantage", compute)

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss."""
        weight = (self._advantage(step).detach() * self.temperature).exp().clamp_max(_MAX_WEIGHT)
        log_prob, weight = pair(self.actor.policy(step.now, like=weight).log_prob(), weight, "the advantage")
        step.cache["log_prob"] = log_prob.detach()
        return step.reduce(log_prob * -weight), {}

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the value network's loss."""
        return step.reduce(expectile_loss(self._advantage(step), self.expectile)), {}

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss; ``td_error`` has a row for each critic."""
        with torch.no_grad():
            next_value = self.state_critic.value(step.next)
        target = self._target(step, next_value, lambda: self._taken(step, self.critic.target, step.acted).amin(0))
        loss, errors = self._fit(step, self._taken(step, self.critic, step), target)
        return loss, {"td_error": step.keep_each(errors.square())}

    def _output_keys(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_value", "entropy"]


class DiscreteIQLLoss(IQLLoss):
    """``IQLLoss`` for a critic whose ``state_action_value`` has an entry for each action.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> networks = toy.categorical_actor(), toy.q_network(), toy.state_critic()
    >>> loss = DiscreteIQLLoss(*networks, action_space="categorical")
    >>> loss.set_keys(state_action_value="action_value")
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch(discrete=True))).backward()
    """

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        value_network: Any,
        *,
        action_space: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(actor_network, qvalue_network, value_network, **kwargs)
        self._space = ActionSpace(action_space, self.qvalue_network)
        self.action_space = self._space.name

    def _taken(self, step: Transitions, critic: Network, steps: Reducer) -> Tensor:
        return self._space.chosen(critic(step.now), step, steps, members=True)
