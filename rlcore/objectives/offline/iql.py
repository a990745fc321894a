"""Implicit Q-learning (Kostrikov et al., 2021). Independent Q-learning, also called IQL, is ``DQNLoss``."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.core.coefficients import Coefficient, Number
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs, Term, term
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import (
    expand,
    pair,
)
from rlcore.functional.value import Distance, expectile_loss
from rlcore.networks.network import Network
from rlcore.networks.policies.actions import ActionSpace, SpaceChoice
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, or_idle
from rlcore.objectives.parts.options import IQLOptions
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["DiscreteIQLLoss", "IQLLoss"]

_MAX_WEIGHT = 100.0


class IQLLoss(LossModule):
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

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        value_network: V(s): a TensorDict module that writes the key ``value``.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        temperature: how sharply the actor prefers the better actions.
        expectile: the expectile of Q that V learns, in [0, 1]. Near 1 it is the best action's value.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        value: Key = "state_value"
        action: Key = "action"
        log_prob: Key = "_log_prob"
        state_action_value: Key = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    value_network: TensorDictModuleBase
    temperature: Coefficient
    expectile: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        value_network: TensorDictModuleBase,
        *,
        num_qvalue_nets: int = 2,
        loss_function: Distance = "smooth_l1",
        temperature: float = 1.0,
        expectile: float = 0.5,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: ScalarOutputMode | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.state_critic = self.add_network("value_network", value_network, "value")
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "state_action_value", copies=num_qvalue_nets, target=True
        )
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.adopt_keys(**policy_keys(actor_network, None))
        self.add_coefficients(temperature=temperature, expectile=expectile)
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_qvalue = True
        self.refuse_changes("num_qvalue_nets", "delay_qvalue")

    def compute(self, step: Transitions) -> Outputs:
        loss_actor, _ = self.actor_loss(step)
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_value, _ = self.value_loss(step)
        self.write_priority(step, errors["td_error"].amax(0).sqrt())
        entropy = -step.mean(self._log_prob(step).detach())
        return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, "loss_value": loss_value, "entropy": entropy}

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

    def _log_prob(self, step: Transitions) -> Tensor:
        return step.once("log_prob", lambda: self.actor.policy(step.now, like=self._advantage(step)).log_prob())

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss."""
        weight = (self._advantage(step).detach() * self.temperature).exp().clamp_max(_MAX_WEIGHT)
        log_prob, weight = pair(self._log_prob(step), weight, "the advantage")
        return step.reduce(log_prob * -weight), {}

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the value network's loss."""
        return step.states.reduce(self.loss_value_diff(self._advantage(step), self.expectile)), {}

    @staticmethod
    def loss_value_diff(diff: Tensor, expectile: Number = 0.8) -> Tensor:
        """Return the expectile loss of each difference."""
        return expectile_loss(diff, expectile)

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss; ``td_error`` has a row for each critic."""
        with torch.no_grad():
            next_value = self.state_critic.value(step.next)
        lowest = torch.no_grad()(lambda: self._taken(step, self.critic.target, step.acted).amin(0))
        target = self.value_estimator.target(step, next_value, lowest)
        loss, errors = bellman_loss(step, self._taken(step, self.critic, step), target, self.loss_function)
        return loss, {"td_error": step.states.keep_each(errors.square())}

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_outputs(self) -> list[Key]:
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

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        value_network: V(s): a TensorDict module that writes the key ``value``.
        action_space: "categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network's.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        temperature: how sharply the actor prefers the better actions.
        expectile: the expectile of Q that V learns, in [0, 1]. Near 1 it is the best action's value.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        value_network: TensorDictModuleBase,
        *,
        action_space: SpaceChoice = None,
        **options: Unpack[IQLOptions],
    ) -> None:
        super().__init__(actor_network, qvalue_network, value_network, **options)
        self._space = ActionSpace(action_space, self.qvalue_network)
        self.action_space = self._space.name
        self.refuse_changes("action_space")

    def _taken(self, step: Transitions, critic: Network, steps: Reducer) -> Tensor:
        values = critic(step.now)
        taken = self._space.chosen(values, step, steps, members=True)
        return or_idle(step, taken, lambda: self._space.best(values), members=True) if steps is step else taken
