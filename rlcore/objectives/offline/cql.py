"""Conservative Q-learning (Kumar et al., 2020)."""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import cast

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.compat.overrides import overridable
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Batch, Outputs, Term, steps_of, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    sum_to,
)
from rlcore.functional.value import Distance
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policies.distributions import Gaussian
from rlcore.networks.policies.specs import action_bounds, fit_bound
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.offline.discrete_cql import DiscreteCQLLoss
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, filled_in, or_idle, stored_q
from rlcore.objectives.parts.draws import draw, drawing, lowest_of, per_value, value_of_draw
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["CQLLoss", "DiscreteCQLLoss"]

_MAX_ALPHA_PRIME = 1e6


class CQLLoss(LossModule):
    """SAC with two critics that are pushed down outside the data (Kumar et al., 2020)::

        gap_i    = min_q_weight (T logsumexp_b ((Q_i(s, b) - log q(b)) / T) - Q_i(s, a)),    T = temperature
        loss_cql = gap_1 + gap_2

    The actions ``b`` are ``num_random`` each from the action spec, from ``pi(s)`` and from ``pi(s')``. Keys are
    ``SACLoss``'s. Also returns ``loss_actor_bc``, an alternative to ``loss_actor`` for the first updates, which
    ``total`` leaves out.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = CQLLoss(toy.gaussian_actor(), toy.action_critic(), with_lagrange=True, lagrange_thresh=5.0)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads a twin, or a list of two.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        action_spec: the range of random actions; by default the actor's spec, else its distribution's, else [-1, 1].
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
        delay_actor: keep a target of the actor. As in TorchRL, no term reads it.
        delay_qvalue: bootstrap from targets of the critics.
        temperature: ``T``.
        min_q_weight: the weight of the penalty.
        max_q_backup: bootstrap from the best of ``num_random`` next actions.
        deterministic_backup: leave the entropy out of the target.
        num_random: how many actions come from each of the three sources.
        with_lagrange: learn a weight ``alpha'`` that holds the gap at ``lagrange_thresh``; adds ``loss_alpha_prime``.
        lagrange_thresh: that gap, which becomes the attribute ``target_action_gap``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
        encoder_trained_by: whose losses train a shared encoder: "actor" (as in TorchRL), "critics" or "both". With
            "actor", the critics train the part of it that the actor detaches.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"
        pred_q1: Key = "pred_q1"
        pred_q2: Key = "pred_q2"
        cql_q1_loss: Key = "cql_q1_loss"
        cql_q2_loss: Key = "cql_q2_loss"

    default_value_estimator = ValueEstimators.TD0
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    log_alpha: Tensor
    alpha, target_entropy = alpha_attribute(), target_entropy_attribute()
    excluded_terms = ("loss_actor_bc",)
    temperature: Coefficient
    min_q_weight: Coefficient
    target_action_gap: Coefficient
    min_action: Tensor | None
    max_action: Tensor | None

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        loss_function: Distance = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: TargetEntropy = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: ScalarOutputMode | None = None,
        use_prioritized_weights: Prioritized = "auto",
        encoder_trained_by: Trainers = "actor",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        if delay_actor:
            warnings.warn("CQLLoss: no term reads the target of delay_actor.", stacklevel=3)
        self.actor = self.add_network("actor_network", actor_network, "action", target=delay_actor)
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "state_action_value", copies=2, target=delay_qvalue
        )
        self.encoder_trained_by = encoder_trained_by
        self.entropy_temperature = Temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.adopt_keys(**policy_keys(actor_network, None))
        self.add_coefficients(temperature=temperature, min_q_weight=min_q_weight, target_action_gap=lagrange_thresh)
        self.max_q_backup = max_q_backup
        self.deterministic_backup = deterministic_backup
        self.num_random = num_random
        self.with_lagrange = with_lagrange
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros_like(self.log_alpha))
        self.action_spec = action_spec
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.num_qvalue_nets = 2
        self.delay_actor = delay_actor
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("num_qvalue_nets", "delay_actor", "delay_qvalue")
        self.warn_of_assigning("lagrange_thresh", advice="Assign to target_action_gap.")
        self.warn_of_assigning("alpha_prime", advice="Assign its logarithm to log_alpha_prime.")
        self.warn_of_assigning("action_spec", advice="Assign to min_action and max_action.")
        bounds = action_bounds(self.entropy_temperature.action_spec(), self.list_actions()) or (None, None)
        for name, bound in zip(("min_action", "max_action"), bounds, strict=True):
            self.register_buffer(name, None if bound is None else bound.to(self.log_alpha.device), persistent=False)

    def compute(self, step: Transitions) -> Outputs:
        self.entropy_temperature.keep_within_bounds()
        loss_qvalue, errors = self.q_loss(step)
        loss_cql, _ = self.cql_loss(step)
        lagrange = {"loss_alpha_prime": self.alpha_prime_loss(step)[0]} if self.with_lagrange else {}
        loss_actor_bc, _ = self.actor_bc_loss(step)
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"].amax(0).sqrt())
        return {
            "loss_actor": loss_actor,
            "loss_actor_bc": loss_actor_bc,
            "loss_qvalue": loss_qvalue,
            "loss_cql": loss_cql,
            "loss_alpha": self.alpha_loss(drawn, step)[0],
            "alpha": self.alpha,
            "entropy": step.mean(drawn[self.tensor_keys.log_prob].detach()).neg(),
            **lagrange,
        }

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return SAC's actor loss, and the log-probability of the actions that it drew."""
        value, log_prob = value_of_draw(self.actor, self.critic, step.now, lowest_of(self.critic.frozen), self.alpha)
        return step.reduce(self.alpha * log_prob - value), {self.tensor_keys.log_prob: log_prob.detach()}

    @term
    def actor_bc_loss(self, step: Transitions) -> Term:
        """Return behaviour cloning with an entropy bonus."""
        policy = self.actor.exploring_policy(step.now)
        cloned = policy.log_prob()
        drawn = sum_to(policy.rsample()[1], cloned.ndim)
        return step.reduce(self.alpha * drawn - cloned), {"bc_log_prob": step.mean(cloned.detach())}

    def _values(self, step: Transitions) -> Tensor:
        self.network_set.release_what_the_actor_detaches(step.now)
        return step.once("values", lambda: self.critic.value(step.now))

    @term
    def q_loss(self, step: Transitions) -> Term:
        """Return the critics' Bellman loss; ``td_error`` has a row for each critic."""
        with torch.no_grad():
            if self.max_q_backup:
                policy = self.actor.exploring_policy(step.next)
                actions, _ = policy.rsample(self.num_random)
                next_value = self.critic.target.values_of(policy.frame, actions).amax(0).amin(0)
            else:
                acted, log_prob = draw(self.actor, step.next)
                next_value = self.critic.target.value(acted).amin(0)
                if not self.deterministic_backup:
                    next_value = next_value - self.alpha * per_value(step.next, log_prob, next_value)
        values = or_idle(
            step, self._values(step), lambda: self.critic.value(filled_in(step.now, drawing(self.actor))), members=True
        )
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        loss, errors = bellman_loss(step, values, target, self.loss_function)
        return loss, {"td_error": step.states.keep_each(errors.square())}

    def _uniform(self, step: Transitions, policy: Policy, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return uniform actions, and the log-density of each of their dimensions."""
        head = policy.head.closed_form()
        own = head.bounds if isinstance(head, Gaussian) and head.bounds is not None else (-1.0, 1.0)
        bounds = own if self.min_action is None else (self.min_action, self.max_action)
        low, high = (
            fit_bound(torch.as_tensor(x, dtype=like.dtype, device=like.device), like[0], step.ndim) for x in bounds
        )
        return low + (high - low) * torch.rand_like(like), -(high - low).log().expand_as(like)

    def _gaps(self, step: Transitions) -> Tensor:
        values = self._values(step)
        with torch.no_grad():
            policy = self.actor.exploring_policy(step.now)
            current = policy.rsample(self.num_random)
            ahead = self.actor.exploring_policy(step.next_or_now()).rsample(self.num_random)
            proposals = (self._uniform(step, policy, current[0]), ahead, current)
            log_q = torch.cat([sum_to(step.acted.keep_each(log_prob), values.ndim) for _, log_prob in proposals])
        sampled = self.critic.values_of(policy.frame, torch.cat([actions for actions, _ in proposals]))
        soft = ((sampled - log_q.unsqueeze(1)) / self.temperature).logsumexp(0) * self.temperature
        return (soft - values) * self.min_q_weight

    @term
    def cql_loss(self, step: Transitions) -> Term:
        """Return the conservative penalty."""
        gaps = step.once("gaps", lambda: self._gaps(step))
        if self.with_lagrange:
            gaps = (gaps - self.target_action_gap) * self.log_alpha_prime.detach().exp().clamp_max(_MAX_ALPHA_PRIME)
        return step.reduce(gaps.sum(0)), {}

    @term
    def alpha_prime_loss(self, step: Transitions) -> Term:
        """Return the loss of the penalty's weight. It is a mean also where the others are sums."""
        slack = self.target_action_gap - step.once("gaps", lambda: self._gaps(step)).detach().mean(0)
        loss = slack * self.log_alpha_prime.exp().clamp_max(_MAX_ALPHA_PRIME)
        return step.reduce(loss, "mean" if self.reduction == "sum" else None), {}

    @overridable
    def alpha_loss(
        self,
        tensordict: Outputs | TensorDictBase,
        mask_tensordict: Batch | None = None,
        *,
        mask_td: Batch | None = None,
    ) -> Term:
        """Return the temperature's loss, from what ``actor_loss`` returned and a batch's masks under either name."""
        batch = mask_td if mask_tensordict is None else mask_tensordict
        shortfall = self.entropy_temperature.shortfall(cast(Tensor, tensordict[self.tensor_keys.log_prob]), batch)
        return steps_of(self, batch).reduce(shortfall.neg() * self.log_alpha), {}

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_outputs(self) -> list[Key]:
        keys: list[Key] = ["loss_actor", "loss_actor_bc", "loss_qvalue", "loss_cql", "loss_alpha", "alpha", "entropy"]
        return [*keys, "loss_alpha_prime"] if self.with_lagrange else keys
