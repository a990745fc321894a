"""Conservative Q-learning (Kumar et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.batch.keys import Key, each
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.shapes import sum_to
from rlcore.networks.distributions import Gaussian
from rlcore.networks.policy import Policy, policy_keys
from rlcore.networks.specs import action_bounds, fit_bound
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.discrete_cql import DiscreteCQLLoss
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.temperature import EntropyLoss

__all__ = ["CQLLoss", "DiscreteCQLLoss"]

_MAX_ALPHA_PRIME = 1e6


class CQLLoss(EntropyLoss):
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
        action_spec: by default the actor's spec, else its distribution's bounds, else [-1, 1].
        encoder_trained_by: as in ``SACLoss``, but by default "actor", as in TorchRL.
        max_q_backup: bootstrap from the best of ``num_random`` next actions.
        deterministic_backup: leave the entropy out of the target.
        with_lagrange: learn a weight ``alpha'`` that holds the gap at ``lagrange_thresh``; adds ``loss_alpha_prime``.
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

    _not_in_total = ("loss_actor_bc",)
    temperature: Tensor
    min_q_weight: Tensor
    target_action_gap: Tensor

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        temperature: float = 1.0,
        min_q_weight: float = 1.0,
        max_q_backup: bool = False,
        deterministic_backup: bool = True,
        num_random: int = 10,
        with_lagrange: bool = False,
        lagrange_thresh: float = 0.0,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
        encoder_trained_by: Trainers = "actor",
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        self.actor = self.add_network("actor_network", actor_network, "action", target=delay_actor)
        self._add_critics(qvalue_network, 2, "state_action_value", target=delay_qvalue)
        self.encoder_trained_by = encoder_trained_by
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.add_coefficients(temperature=temperature, min_q_weight=min_q_weight, target_action_gap=lagrange_thresh)
        self.max_q_backup, self.deterministic_backup = max_q_backup, deterministic_backup
        self.num_random, self.with_lagrange, self.delay_actor = num_random, with_lagrange, delay_actor
        if with_lagrange:
            self.log_alpha_prime = nn.Parameter(torch.zeros_like(self.log_alpha))
        self._adopt_keys(**policy_keys(actor_network, None))
        spec = getattr(actor_network, "spec", None) if action_spec is None else action_spec
        bounds = action_bounds(spec, each(self.tensor_keys.action)) or (None, None)
        for name, bound in zip(("_low", "_high"), bounds, strict=True):
            self.register_buffer(name, None if bound is None else bound.to(self.log_alpha.device), persistent=False)

    def compute(self, step: Transitions) -> Outputs:
        self._project_alpha()
        loss_qvalue, errors = self.q_loss(step)
        loss_cql, _ = self.cql_loss(step)
        lagrange = {"loss_alpha_prime": self.alpha_prime_loss(step)[0]} if self.with_lagrange else {}
        loss_actor_bc, _ = self.actor_bc_loss(step)
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"].amax(0))
        losses = {
            "loss_actor": loss_actor,
            "loss_actor_bc": loss_actor_bc,
            "loss_qvalue": loss_qvalue,
            "loss_cql": loss_cql,
        }
        return {**losses, **self._temperature_terms(step, drawn[self.tensor_keys.log_prob]), **lagrange}

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return SAC's actor loss, and the log-probability of the actions that it drew."""
        value, log_prob = self._soft_value(step.now, self.actor, self.critic.frozen)
        return step.reduce(-value), {self.tensor_keys.log_prob: log_prob.detach()}

    @term
    def actor_bc_loss(self, step: Transitions) -> Term:
        """Return behaviour cloning with an entropy bonus."""
        policy = self.actor.exploring_policy(step.now)
        cloned = policy.log_prob()
        drawn = sum_to(policy.rsample()[1], cloned.ndim)
        return step.reduce(self.alpha * drawn - cloned), {"bc_log_prob": step.mean(cloned.detach())}

    def _values(self, step: Transitions) -> Tensor:
        return step.once("values", lambda: self.critic.value(step.now))

    @term
    def q_loss(self, step: Transitions) -> Term:
        """Return the critics' Bellman loss; ``td_error`` has a row for each critic."""
        with torch.no_grad():
            policy = self.actor.exploring_policy(step.next)
            if self.max_q_backup:
                next_value = (
                    self.critic.target.values_of(policy.frame, policy.rsample(self.num_random)[0]).amax(0).amin(0)
                )
            else:
                acted, log_prob = self._act(policy)
                next_value = self.critic.target.value(acted).amin(0)
                if not self.deterministic_backup:
                    next_value = next_value - self.alpha * self._per_value(step.next, log_prob, next_value)
        loss, errors = self._fit(step, self._values(step), self._target(step, next_value))
        return loss, {"td_error": step.keep_each(errors.square())}

    def _uniform(self, step: Transitions, policy: Policy, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return uniform actions, and the log-density of each of their dimensions."""
        head = policy.head.closed_form()
        own = head.bounds if isinstance(head, Gaussian) and head.bounds is not None else (-1.0, 1.0)
        bounds = own if self._low is None else (self._low, self._high)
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

    def alpha_loss(self, tensordict: Any, mask_td: Any = None) -> Term:  # type: ignore[override]
        """Return the temperature's loss, from what ``actor_loss`` returned and the batch's masks."""
        return self._reducer(mask_td).reduce(super().alpha_loss(tensordict[self.tensor_keys.log_prob])), {}

    def _output_keys(self) -> list[Key]:
        keys: list[Key] = [
            "loss_actor",
            "loss_actor_bc",
            "loss_qvalue",
            "loss_cql",
            "loss_alpha",
            "alpha",
            "entropy",
        ]
        return [*keys, "loss_alpha_prime"] if self.with_lagrange else keys
