"""Soft actor-critic, for continuous and for discrete actions."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.compat.overrides import overridable
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized, default_log_prob_key
from rlcore.core.terms import Batch, Outputs, Term, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    align,
    any_to,
)
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import reads, writes
from rlcore.networks.network import Network
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policy import policy_keys
from rlcore.objectives.actor_critic.discrete_sac import DiscreteSACLoss
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, stored_q, trained_q
from rlcore.objectives.parts.draws import drawing, lowest_of, own_lowest_of, value_of_draw
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["DiscreteSACLoss", "SACLoss"]


class SACLoss(LossModule):
    """Soft actor-critic (Haarnoja et al., 2018b)::

        loss_qvalue = sum_i d(Q_i(s, a), r + gamma (min_j Q'_j(s', a') - alpha log pi(a' | s')))
        loss_actor  = alpha log pi(a~ | s) - min_i Q_i(s, a~)
        loss_alpha  = -log alpha (log pi(a~ | s) + target entropy)

    With a ``value_network`` it is the first version (Haarnoja et al., 2018a): Q bootstraps from V's target, and
    ``loss_value`` fits V to the soft value. Reads the networks' inputs, ``action``, reward and flags. Writes
    ``td_error``. Also returns ``alpha`` and ``entropy``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = SACLoss(toy.gaussian_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        value_network: V(s), for the first version.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        action_spec: the spec of the action; by default the actor's.
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
        delay_actor: in the first version, V learns the soft value of a target of the actor.
        delay_qvalue: bootstrap from targets of the critics.
        delay_value: bootstrap from a target of the value network.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        skip_done_states: never show the networks a terminal state. A time limit still bootstraps.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
        climb_own_value: in a team, each agent's action gets the gradient of its own Q only, even with the team's
            reward. Agents with rewards of their own do so in any case.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = field(default_factory=default_log_prob_key)

    default_value_estimator = ValueEstimators.TD0
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    log_alpha: Tensor
    alpha, target_entropy = alpha_attribute(), target_entropy_attribute()
    value_network: TensorDictModuleBase | None

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        value_network: TensorDictModuleBase | None = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: Distance = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: TargetEntropy = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: Prioritized = "auto",
        scalar_output_mode: ScalarOutputMode | None = None,
        climb_own_value: bool = False,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        if delay_actor and value_network is None:
            warnings.warn("SACLoss: without a value_network, no term reads the target of delay_actor.", stacklevel=3)
        self.actor = self.add_network("actor_network", actor_network, "action", target=delay_actor)
        self.state_critic = self.add_optional_network("value_network", value_network, "value", target=delay_value)
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "state_action_value", copies=num_qvalue_nets, target=delay_qvalue
        )
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.entropy_temperature = Temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.adopt_keys(**policy_keys(actor_network, "log_prob"))
        self.action_spec = action_spec
        self.skip_done_states = skip_done_states
        self.climb_own_value = climb_own_value
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_actor = delay_actor
        self.delay_qvalue = delay_qvalue
        self.delay_value = delay_value
        self.refuse_changes("num_qvalue_nets", "delay_actor", "delay_qvalue", "delay_value")

    def compute(self, step: Transitions) -> Outputs:
        self.entropy_temperature.keep_within_bounds()
        loss_qvalue, errors = (self.qvalue_v2_loss if self.state_critic is None else self.qvalue_v1_loss)(step)
        value_terms = {} if self.state_critic is None else {"loss_value": self.value_loss(step)[0]}
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"] if self.state_critic is None else errors["td_error"].sqrt())
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": step.reduce(self.alpha_loss(drawn["log_prob"], step)),
            "alpha": self.alpha,
            "entropy": step.mean(drawn["log_prob"].detach()).neg(),
            **value_terms,
        }

    def soft_value(self, frame: Frame, actor: Network, critic: Network) -> tuple[Tensor, Tensor]:
        """Return ``min_i Q_i(s, a~) - alpha log pi(a~ | s)`` of a drawn action, and its log-probability."""
        alpha, is_climbed = self.alpha, self.climb_own_value and torch.is_grad_enabled()
        value, log_prob = value_of_draw(
            actor, self.critic, frame, (own_lowest_of if is_climbed else lowest_of)(critic), alpha
        )
        return torch.addcmul(value, log_prob, alpha, value=-1), log_prob

    def next_states(self, step: Transitions) -> Frame:
        """Return the frame to bootstrap from."""
        return step.next_or_now(each_agent=False) if self.skip_done_states else step.next

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and the ``log_prob`` of the actions that it drew."""
        value, log_prob = self.soft_value(step.now, self.actor, self.critic.frozen)
        return step.reduce(value).neg(), {"log_prob": log_prob.detach()}

    @term
    def qvalue_v2_loss(self, step: Transitions) -> Term:
        """Return the critics' loss without a value network, and ``td_error``."""
        with torch.no_grad():
            next_value, _ = self.soft_value(self.next_states(step), self.actor, self.critic.target)
        values = trained_q(self.critic, step.now, drawing(self.actor))
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        loss, errors = bellman_loss(step, values, target, self.loss_function)
        return loss, {"td_error": errors.abs().amax(0)}

    @overridable
    def alpha_loss(self, log_prob: Tensor, tensordict: Batch | None = None) -> Tensor:
        """Return the temperature's loss for each step. A batch tells the action's size, for an "auto" target."""
        return self.entropy_temperature.shortfall(log_prob, tensordict).neg() * self.log_alpha

    @term
    def qvalue_v1_loss(self, step: Transitions) -> Term:
        """Return the critics' loss with a value network, and ``td_error``. Each critic learns from its own share."""
        with torch.no_grad():
            state_critic, ahead = self._state_critic(), self.next_states(step)
            if set(reads(state_critic.module)) & set(writes(self.actor_network)):
                ahead = self.actor.target.run(ahead)
            next_value = state_critic.target.value(ahead)
        values = trained_q(self.critic, step.now, drawing(self.actor))
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        share = step.shares(any_to(step.states.live(target), step.ndim), len(values))
        value = values.gather(0, align(share, target.shape, "the mask").expand_as(target)[None])[0]
        loss = step.states.reduce(distance_loss(value, target, self.loss_function))
        return loss, {"td_error": (value - target).detach().square()}

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the value network's loss."""
        with torch.no_grad():
            target, _ = self.soft_value(step.now, self.actor.target, self.critic.target)
        return step.states.reduce(distance_loss(self._state_critic().value(step.now), target, self.loss_function)), {}

    def _state_critic(self) -> Network:
        if self.state_critic is None:
            raise TypeError("SACLoss has no value network. Pass value_network, or call qvalue_v2_loss.")
        return self.state_critic

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_outputs(self) -> list[Key]:
        keys: list[Key] = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        return keys if self.state_critic is None else [*keys, "loss_value"]
