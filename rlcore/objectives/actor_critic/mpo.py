"""Maximum a posteriori policy optimisation (Abdolmaleki et al., 2018)."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Trainers
from rlcore.core.reader import Prioritized, default_log_prob_key
from rlcore.core.terms import Outputs
from rlcore.functional.policy import mpo_weights, noise_like, normal_kl, normal_log_prob
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import (
    InputError,
    sum_to,
)
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.network import Network
from rlcore.networks.policies.distributions import Discrete, Gaussian
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance, or_idle, trained_q
from rlcore.objectives.parts.draws import drawing
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["MPOLoss"]

_SMALLEST_DUAL = 1e-8
_LOWEST_RAW_DUAL = -18.0


class MPOLoss(LossModule):
    """MPO (Abdolmaleki et al., 2018), with the decoupled constraints of their follow-up, 2018b::

        q(a)             = pi'(a | s) exp(Q'(s, a) / eta) / Z
        loss_temperature = eta (epsilon + log E_pi' exp(Q'(s, a) / eta))
        loss_actor       = -E_q [log pi(a; mean, std') + log pi(a; mean', std)] + alpha_mean KL_mean + alpha_std KL_std
        loss_alpha       = alpha_mean (epsilon_mean - KL_mean) + alpha_std (epsilon_std - KL_std)
        loss_qvalue      = d(Q(s, a), r + gamma E_pi' Q'(s', a'))

    A prime marks a target network. ``KL_mean`` moves only the mean away from ``pi'``, and ``KL_std`` only the
    spread. A Gaussian policy, squashed or not, is sampled, and its critic writes ``state_action_value``. A
    categorical policy is summed over exactly, its critic writes ``action_value``, and its one KL is held to
    ``epsilon_mean``. On sequences, call ``make_value_estimator("retrace")``, which also reads ``sample_log_prob``.

    Reads the networks' inputs, ``action``, reward and flags. Writes ``td_error``. Also returns ``temperature``,
    ``kl_mean`` and ``kl_std``. The duals are the softplus of ``raw_duals``, and want a larger learning rate.

    >>> from rlcore import toy
    >>> from rlcore.objectives import HardUpdate
    >>> loss = MPOLoss(toy.gaussian_actor(), toy.action_critic()).make_value_estimator("retrace")
    >>> updater = HardUpdate(loss, value_network_update_interval=100)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module.
        num_samples: how many actions are drawn for each state, from a Gaussian policy.
        epsilon: the bound on ``KL(q || pi')``.
        epsilon_mean: the bound on ``KL_mean``.
        epsilon_std: the bound on ``KL_std``.
        temperature_init: the first ``eta``.
        alpha_mean_init: the first ``alpha_mean``.
        alpha_std_init: the first ``alpha_std``.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        state_action_value: Key = "state_action_value"
        action_value: Key = "action_value"

    default_value_estimator = ValueEstimators.TD0
    value_role = "state_action_value"
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    epsilon: Coefficient
    epsilon_mean: Coefficient
    epsilon_std: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase,
        *,
        num_samples: int = 20,
        epsilon: float = 0.1,
        epsilon_mean: float = 0.01,
        epsilon_std: float = 1e-4,
        temperature_init: float = 1.0,
        alpha_mean_init: float = 1.0,
        alpha_std_init: float = 10.0,
        loss_function: Distance = "l2",
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
        encoder_trained_by: Trainers = "both",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        duals = (temperature_init, alpha_mean_init, alpha_std_init)
        if min(duals) <= 0 or num_samples < 2:
            raise InputError(
                f"the duals start at {duals}, with {num_samples} sample(s). Pass positive duals, and 2 or more samples."
            )
        self.actor = self.add_network("actor_network", actor_network, "action", target=True)
        self.adopt_keys(**policy_keys(actor_network, "sample_log_prob"))
        self._reads_action = self.tensor_keys.action in getattr(qvalue_network, "in_keys", ())
        output = "state_action_value" if self._reads_action else "action_value"
        self.critic = self.add_network("qvalue_network", qvalue_network, output, target=True)
        self.num_samples = num_samples
        self.encoder_trained_by = encoder_trained_by
        self.add_coefficients(epsilon=epsilon, epsilon_mean=epsilon_mean, epsilon_std=epsilon_std)
        like = next(self.parameters())
        raw = [dual + math.log(-math.expm1(-dual)) for dual in duals]
        self.raw_duals = nn.Parameter(
            torch.tensor(raw, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)
        )

    def compute(self, step: Transitions) -> Outputs:
        if self.is_adapting():
            self.raw_duals.data.clamp_(min=_LOWEST_RAW_DUAL)  # Below it, softplus has no gradient to come back on.
        with torch.no_grad():
            old, points, values, log_prior = self._candidates(step.now)
            _, _, next_values, next_log_prior = self._candidates(step.next)
            next_value = (next_log_prior.exp() * next_values).sum(0)
        temperature = self._dual(0)
        weights, dual = mpo_weights(values, log_prior, temperature, self.epsilon)
        fit, kl_mean, kl_std = self._m_step(step, old, points, weights)
        alphas = self._dual(slice(1, None))
        penalty = alphas[0].detach() * kl_mean + alphas[1].detach() * kl_std
        slack = alphas[0] * (self.epsilon_mean - kl_mean.detach())
        if isinstance(old, Gaussian):
            slack = slack + alphas[1] * (self.epsilon_std - kl_std.detach())

        value = self._taken(step, self.critic, old, step)
        taken = torch.no_grad()(lambda: self._taken(step, self.critic.target, old, step.acted))
        target = self.value_estimator.target(
            step, next_value, taken, lambda: self.actor.target.policy(step.now, next_value).log_ratio(next_value.ndim)
        )
        self.write_priority(step, (value - target).abs())
        return {
            "loss_actor": step.reduce(penalty - fit),
            "loss_qvalue": step.states.reduce(distance_loss(value, target, self.loss_function)),
            "loss_temperature": step.reduce(dual),
            "loss_alpha": step.reduce(slack),
            "temperature": temperature.detach(),
            "kl_mean": step.mean(kl_mean.detach()),
            "kl_std": step.mean(kl_std.detach()),
        }

    def _dual(self, index: int | slice) -> Tensor:
        # The copy lets an optimiser step the duals between the backward passes of their two losses.
        return F.softplus(self.raw_duals[index].clone()) + _SMALLEST_DUAL

    def _candidates(self, frame: Frame) -> tuple[Gaussian | Discrete, Tensor | None, Tensor, Tensor]:
        """Return the target policy, and along a first dimension its samples, their Q and their log-weights."""
        old = self.actor.target.policy(frame).head.closed_form()
        if isinstance(old, Discrete) and not self._reads_action:
            values = frame.step.finite(self.critic.target(frame), frame.is_next)
            frame.step.layout.observe(values)
            values = values.masked_fill(old.log_probs.exp() == 0, 0)
            return old, None, values.movedim(-1, 0), old.log_probs.movedim(-1, 0)
        if not (isinstance(old, Gaussian) and self._reads_action):
            raise InputError(
                "use a Gaussian policy with a critic that reads the action, or a categorical one with a "
                "value for each action."
            )
        points = old.loc + old.scale * noise_like(old.loc, self.num_samples)
        values = self.critic.target.values_of(frame, old.squash(points))
        if frame.step.layout.lists_streams(values[0]):
            raise InputError(
                f"the critic's value has shape {list(values.shape[1:])}. Make it give one value for each step, "
                "[..., 1], or each step and agent, [..., agents, 1]."
            )
        return old, points, values, torch.full_like(values, -math.log(self.num_samples))

    def _m_step(
        self, step: Transitions, old: Gaussian | Discrete, points: Tensor | None, weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weighted log-likelihood and the two KLs. A squashing changes none of their gradients."""
        new = self.actor.policy(step.now).head.closed_form()
        if points is None:
            assert isinstance(new, Discrete)
            kl = old.kl(new, 1)
            return (weights * new.log_probs.movedim(-1, 0)).sum(0), kl, torch.zeros_like(kl)
        assert isinstance(old, Gaussian) and isinstance(new, Gaussian)
        ndim = weights.ndim - 1
        log_prob = normal_log_prob(points, new.loc, old.scale) + normal_log_prob(points, old.loc, new.scale)
        fit = (weights * sum_to(step.acted.keep_each(log_prob), ndim + 1)).sum(0)
        kl_mean, kl_std = (
            normal_kl(old.loc, old.scale, *moved) for moved in ((new.loc, old.scale), (old.loc, new.scale))
        )
        return fit, sum_to(step.acted.keep(kl_mean), ndim), sum_to(step.acted.keep(kl_std), ndim)

    def _taken(self, step: Transitions, critic: Network, old: Gaussian | Discrete, steps: Reducer) -> Tensor:
        if not isinstance(old, Discrete):
            return trained_q(critic, step.now, drawing(self.actor.target)) if steps is step else critic.value(step.now)
        action = step.action_at(self.tensor_keys.action, steps)
        values = critic(step.now)
        taken = steps.keep(old.pick(values, action, None if steps is step else step.mask))
        return or_idle(step, taken, lambda: old.expectation(values)) if steps is step else taken

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_temperature", "loss_alpha", "temperature", "kl_mean", "kl_std"]
