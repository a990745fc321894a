"""CrossQ (Bhatt et al., 2024)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.compat.overrides import overridable
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Batch, Outputs, Term, steps_of, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.value import Distance
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policy import policy_keys
from rlcore.networks.sharing import sharing_of
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, filled_in
from rlcore.objectives.parts.draws import draw, drawing, lowest_of, per_value, value_of_draw
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["CrossQLoss"]


class CrossQLoss(LossModule):
    """SAC with no target network: one pass normalises current and next pairs together (Bhatt et al., 2024)::

        Q(s, a), Q(s', a') = critic([s; s'], [a; a'])
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma stop_gradient(min_j Q_j(s', a') - alpha log pi(a' | s')))

    The critic should have BatchNorm or ``BatchRenorm1d``. The actor's loss reads it in eval mode, but for the
    layers that the actor has too. Keys and options are ``SACLoss``'s. Also returns ``log_prob`` and ``td_error``.

    >>> from rlcore import toy
    >>> loss = CrossQLoss(toy.gaussian_actor(), toy.action_critic())
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        action_spec: the spec of the action; by default the actor's.
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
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
        action: Key = "action"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"

    default_value_estimator = ValueEstimators.TD0
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    log_alpha: Tensor
    alpha, target_entropy = alpha_attribute(), target_entropy_attribute()

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        num_qvalue_nets: int = 2,
        loss_function: Distance = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: TargetEntropy = "auto",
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
        self.critic = self.add_network("qvalue_network", qvalue_network, "state_action_value", copies=num_qvalue_nets)
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.entropy_temperature = Temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.adopt_keys(**policy_keys(actor_network, None))
        self.action_spec = action_spec
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_qvalue = False
        self.refuse_changes("num_qvalue_nets", "delay_qvalue")

    def compute(self, step: Transitions) -> Outputs:
        self.maybe_init_target_entropy()
        self.entropy_temperature.keep_within_bounds()
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"])
        losses = {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": self.alpha_loss(drawn["log_prob"], step),
        }
        return {
            **losses,
            "alpha": self.alpha,
            "entropy": step.mean(drawn["log_prob"].detach()).neg(),
            **drawn,
            **errors,
        }

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and the ``log_prob`` of the actions that it drew."""
        critics = self.critic.frozen.in_eval_mode(but=self.actor)  # The actor's layers are being trained.
        value, log_prob = value_of_draw(self.actor, self.critic, step.now, lowest_of(critics), self.alpha)
        return step.reduce(self.alpha * log_prob - value), {"log_prob": log_prob.detach()}

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and ``td_error``."""
        behaviour, shared = self.critic.behaviour(step.now), self.critic.facts.shared
        sharing = sharing_of(step, shared)
        if sharing is not None:  # The joint pass reuses what the actor made of next states.
            sharing.trains_on_next = True
        with torch.no_grad():  # A terminal state would reach the other steps through the batch statistics.
            ahead, log_prob = draw(self.actor, step.next_or_now() if behaviour.batch_statistics else step.next)
        now = filled_in(step.now, drawing(self.actor))
        if behaviour.time != "none":
            values, next_values = self.critic.value(now), self.critic.value(ahead)
        else:
            values, next_values = self.critic.value(Frame.concatenate([now, ahead])).chunk(2, 1)
        lowest = next_values.detach().amin(0)
        next_value = lowest - self.alpha * per_value(step.next, log_prob, lowest)
        target = self.value_estimator.target(step, next_value, lambda: values.detach().amin(0))
        loss, errors = bellman_loss(step, values, target, self.loss_function)
        return loss, {"td_error": step.states.keep(errors.abs().amax(0))}

    @overridable
    def alpha_loss(self, log_prob: Tensor, tensordict: Batch | None = None) -> Tensor:
        """Return the temperature's loss, reduced with the masks and weights of ``tensordict`` if it is given."""
        shortfall = self.entropy_temperature.shortfall(log_prob, tensordict)
        return steps_of(self, tensordict).reduce(shortfall.neg() * self.log_alpha)

    def get_action_spec(self) -> Spec | None:
        """Return the spec that an "auto" ``target_entropy`` is read from."""
        return getattr(self.actor_network, "spec", None) if self.action_spec is None else self.action_spec

    def maybe_init_target_entropy(self, fault_tolerant: bool = True) -> None:
        """Called before each update, for a subclass that assigns ``target_entropy`` late. "auto" needs no start."""

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
