"""Soft actor-critic for discrete actions (Christodoulou, 2019)."""

from __future__ import annotations

import math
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
from rlcore.core.terms import Outputs, Term, term
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import (
    InputError,
)
from rlcore.functional.value import Distance
from rlcore.networks.network import Network
from rlcore.networks.policies.actions import ActionSpace, SpaceChoice
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, or_expected
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["DiscreteSACLoss"]


class DiscreteSACLoss(LossModule):
    """``SACLoss`` with exact expectations over a categorical policy (Christodoulou, 2019)::

        V(s)        = sum_a pi(a | s) (min_i Q_i(s, a) - alpha log pi(a | s))
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma V'(s'))
        loss_actor  = -V(s)

    The critic writes ``action_value``, one for each action. Keys, outputs and options are ``SACLoss``'s. The
    automatic target entropy is ``target_entropy_weight * log(num_actions)``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DiscreteSACLoss(toy.categorical_actor(), toy.q_network(), action_space="categorical", num_actions=4)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch(discrete=True))).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: a value for each action: one module, which leads its twins, or a list of them all.
        action_space: "categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network's.
        num_actions: how many actions there are, for the automatic target entropy.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        fixed_alpha: do not learn ``alpha``.
        target_entropy_weight: that target's share of the highest entropy.
        target_entropy: the entropy that ``alpha`` steers to, or "auto".
        delay_qvalue: bootstrap from targets of the critics.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        skip_done_states: never show the networks a terminal state. A time limit still bootstraps.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        action_value: Key = "action_value"
        log_prob: Key = "log_prob"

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
        action_space: SpaceChoice = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: Distance = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: TargetEntropy = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: Prioritized = "auto",
        scalar_output_mode: ScalarOutputMode | None = None,
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        automatic = None if num_actions is None else target_entropy_weight * math.log(num_actions)
        if target_entropy == "auto" and automatic is None:
            raise InputError("target_entropy is 'auto' and num_actions is None. Pass either as a number.")
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "action_value", copies=num_qvalue_nets, target=delay_qvalue
        )
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.entropy_temperature = Temperature(
            self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, automatic
        )
        self.adopt_keys(**policy_keys(actor_network, None))
        self._space = ActionSpace(action_space, self.qvalue_network)
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.skip_done_states = skip_done_states
        self.action_space = self._space.name
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_actor = False
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("action_space", "num_qvalue_nets", "delay_actor", "delay_qvalue")
        self.warn_of_assigning("target_entropy_weight", advice="Assign to target_entropy.")

    def compute(self, step: Transitions) -> Outputs:
        self.entropy_temperature.keep_within_bounds()
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_actor, policy = self.actor_loss(step)
        self.write_priority(step, errors["td_error"])
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            "loss_alpha": step.reduce(self.alpha_loss(policy["log_prob"])),
            "alpha": self.alpha,
            "entropy": step.mean(policy["log_prob"].detach()).neg(),
        }

    def _expected_value(self, frame: Frame, critic: Network) -> tuple[Tensor, Tensor]:
        """Return V(s) and the policy's entropy."""
        policy = self.actor.policy(frame)
        # A critic that reads the actor's logits gets new ones for the next state, as in TorchRL.
        head, values = policy.discrete, critic(policy.frame if frame.is_next else frame)
        entropy, values = head.entropy(1), frame.step.finite(values.min(0).values, frame.is_next)
        frame.step.layout.observe(values)
        return torch.addcmul(head.expectation(values), entropy, self.alpha), entropy

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and its mean ``log_prob``."""
        value, entropy = self._expected_value(step.now, self.critic.frozen)
        return step.reduce(-value), {"log_prob": -entropy.detach()}

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and ``td_error``."""

        def taken(critic: Network, steps: Reducer) -> Tensor:
            values = critic(step.now)
            chosen = self._space.chosen(values, step, steps, members=True)
            return or_expected(step, chosen, values, self.actor) if steps is step else chosen

        with torch.no_grad():
            ahead = step.next_or_now(each_agent=False) if self.skip_done_states else step.next
            next_value, _ = self._expected_value(ahead, self.critic.target)
        lowest = torch.no_grad()(lambda: taken(self.critic.target, step.acted).amin(0))
        target = self.value_estimator.target(step, next_value, lowest)
        loss, errors = bellman_loss(step, taken(self.critic, step), target, self.loss_function)
        return loss, {"td_error": errors.abs().amax(0)}

    @overridable
    def alpha_loss(self, log_prob: Tensor) -> Tensor:
        """Return the temperature's loss for each step."""
        return (log_prob.detach() + self.target_entropy).neg() * self.log_alpha

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
