"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key, each
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.policy import clipped_surrogate, ratio_of
from rlcore.functional.shapes import InputError, expand, pair
from rlcore.networks.calling import find_sampler
from rlcore.networks.policy import Policy
from rlcore.objectives.common import Outputs, term
from rlcore.objectives.parts.advantages import OnPolicyLoss

__all__ = ["ClipPPOLoss", "KLPENPPOLoss", "PPOLoss"]


class PPOLoss(OnPolicyLoss):
    """The unclipped surrogate ``-r A``, with ``r = pi(a) / pi_old(a)`` (Schulman et al., 2017).

    Reads the networks' inputs, ``action``, ``sample_log_prob``, and ``advantage`` with ``value_target``; without
    an advantage it estimates both from reward and flags. Returns ``loss_objective``, ``loss_entropy``,
    ``loss_critic``, ``entropy``, ``kl_approx`` and ``explained_variance``.

    >>> from rlcore import toy
    >>> loss = PPOLoss(toy.gaussian_actor(), toy.state_critic())
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        critic_coeff: 1 by default; 0 leaves the critic's loss out.
        loss_critic_type: the paper uses "l2".
        normalize_advantage: standardise it in each batch, separately along ``normalize_advantage_exclude_dims``.
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        encoder_trained_by: whose losses train what actor and critics share: "actor", "critics" or "both" (the default).
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        clip_value: keep the value this close to the stored one.
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy
            (Hilton et al., 2021). ``max_importance_ratio`` caps the product of the two.
        actor, critic: older names of the networks.
        functional: accepted for TorchRL's sake.
    """

    critic_coeff: Tensor | None
    max_importance_ratio: Tensor | None

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[Key, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: float | None = None,
        loss_critic_type: str = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: tuple[int, ...] = (),
        advantage_norm: Any = None,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: Any = None,
        critic: Any = None,
        reduction: str | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        critic = critic_network if critic is None else critic
        if critic is None and critic_coeff:
            raise TypeError(f"{type(self).__name__}: critic_coeff is {critic_coeff}. Pass a critic_network too.")
        if normalize_advantage and advantage_norm is not None:
            raise InputError("normalize_advantage and advantage_norm both scale the advantage. Choose one.")
        if max_importance_ratio is not None and max_importance_ratio <= 0:
            raise InputError(f"max_importance_ratio is {max_importance_ratio}. Pass a positive number.")
        super().__init__(
            actor_network if actor is None else actor,
            critic,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            encoder_trained_by=encoder_trained_by,
            reduction=reduction,
            clip_value=clip_value,
            advantage_norm=advantage_norm,
            delay_actor=delay_actor,
        )
        self.log_explained_variance = log_explained_variance
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self._add_entropy_bonus(entropy_bonus, samples_mc_entropy, entropy_coeff)
        weight = None if critic is None or critic_coeff == 0 else 1.0 if critic_coeff is None else critic_coeff
        self.add_coefficients(critic_coeff=weight, max_importance_ratio=max_importance_ratio)
        if device is not None:
            self._follow(torch.device(device), torch.float32)

    def compute(self, step: Transitions) -> Outputs:
        advantage = self._advantage(step)
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, log_behaviour = policy.log_prob(), policy.behaviour_log_prob()
        if self.normalize_advantage:
            advantage = self._standardized(step, advantage, log_prob)
        proximal = self.actor.target.policy(step.now, like=advantage) if self.delay_actor else None
        log_proximal = log_behaviour if proximal is None else proximal.log_prob()
        log_ratio = log_prob - log_proximal

        # The ratio to the behaviour policy, which is log_ratio itself unless an option parts them.
        log_weight = fixed = log_ratio.detach()
        if proximal is not None or self.max_importance_ratio is not None:
            log_weight = log_prob.detach() - log_behaviour
            if self.max_importance_ratio is not None:
                log_weight = log_weight.clamp_max(self.max_importance_ratio.log())
            advantage, correction = pair(advantage, ratio_of(log_weight - fixed), "the advantage")
            advantage = advantage * correction

        out = self._objective(step, *pair(log_ratio, advantage, "the advantage"), policy, proximal)
        out["kl_approx"] = step.mean(fixed).neg()
        out.update(self._entropy_terms(step, policy, by_head=True))
        if self.critic_coeff is not None:
            error, clipped, explained = self._critic_terms(step, policy.frame)
            optional = {"value_clip_fraction": clipped, "explained_variance": explained}
            out["loss_critic"] = step.states.reduce(error)
            out.update({name: value for name, value in optional.items() if value is not None})
        out.update(self._ratio_statistics(step, log_weight))
        return out

    def _objective(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        return {"loss_objective": step.reduce(ratio_of(log_ratio) * -advantage)}

    def _ratio_statistics(self, step: Transitions, log_weight: Tensor) -> Outputs:
        return {}

    def _standardized(self, step: Transitions, advantage: Tensor, log_prob: Tensor) -> Tensor:
        excluded = self.normalize_advantage_exclude_dims
        has_streams = advantage.ndim > max(log_prob.ndim, step.ndim + step.layout.agent_dims)
        if has_streams and (-1 in excluded or advantage.ndim > step.ndim + 1):
            return step.standardize(advantage, 1e-6, excluded)
        if -2 in excluded and log_prob.ndim > advantage.ndim:
            advantage = expand(advantage, log_prob.shape, "the advantage")
        elif advantage.ndim == 1:
            excluded = ()  # There are no agents to keep apart.
        return step.standardize(advantage.unsqueeze(-1), 1e-6, excluded).squeeze(-1)

    def _critic_terms(self, step: Transitions, frame: Frame) -> tuple[Tensor, Tensor | None, Tensor | None]:
        error, value, target, clipped = self._critic_error(step, frame)
        explained = None
        if self.log_explained_variance:
            target = target.detach()
            both = torch.stack([target, target - value.detach()])
            centred = both - step.states.column_means(both).unsqueeze(1)
            total, residual = step.states.column_means(centred * centred)
            explained = (1 - residual / (total + torch.finfo(target.dtype).eps)).unsqueeze(-1)
        return error if self.critic_coeff is None else error * self.critic_coeff, clipped, explained

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the critic's loss for each step, the share of clipped values, and the explained variance."""
        error, clipped, explained = self._critic_terms(step, step.now)
        return step.states.reduce(error, "none").unsqueeze(-1), clipped, explained

    def _input_keys(self) -> list[Key]:
        return super()._input_keys() + each(self.tensor_keys.sample_log_prob)

    def _output_keys(self) -> list[Key]:
        keys: list[Key] = ["loss_objective", *(["entropy", "loss_entropy"] if self.entropy_bonus else [])]
        if self.critic_coeff is None:
            return keys
        return [*keys, "loss_critic", *([] if self.clip_value is None else ["value_clip_fraction"])]


class ClipPPOLoss(PPOLoss):
    """PPO's clipped surrogate ``-min(r A, clip(r, 1 - eps, 1 + eps) A)`` (Schulman et al., 2017).

    Has ``PPOLoss``'s keys and options. Also returns ``clip_fraction``, ``max_ratio``, ``mean_ratio`` and ``ESS``,
    the effective share of the batch.

    >>> from rlcore import toy
    >>> loss = ClipPPOLoss(toy.gaussian_actor(), toy.state_critic())
    >>> loss.clip_epsilon = 0.1
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        clip_epsilon: one number, or a pair that becomes ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: ``True`` clips the value by ``clip_epsilon``.
    """

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        clip_value: bool | float | None = None,
        **kwargs: Any,
    ) -> None:
        bounds: dict[str, Any] = {"clip_epsilon": clip_epsilon}
        if isinstance(clip_epsilon, tuple | list):
            if len(clip_epsilon) != 2 or clip_value is True:
                raise InputError(f"clip_epsilon is {clip_epsilon}. Pass (low, high), and a number as clip_value.")
            bounds = {"clip_epsilon_low": clip_epsilon[0], "clip_epsilon_high": clip_epsilon[1]}
        if any(bound < 0 for bound in bounds.values()):
            raise InputError(f"clip_epsilon is {clip_epsilon}. It cannot be negative.")
        value_clip = bounds["clip_epsilon"] if clip_value is True else clip_value
        super().__init__(actor_network, critic_network, clip_value=value_clip, **kwargs)
        self.add_coefficients(**bounds)
        self._bounds = list(bounds)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("clip_epsilon") and name not in self._coefficients:
            raise AttributeError(f"{type(self).__name__} has no {name}. Assign to {' and '.join(self._bounds)}.")
        super().__setattr__(name, value)

    def _objective(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        low, high = getattr(self, self._bounds[0]), getattr(self, self._bounds[-1])
        surrogate, clipped = clipped_surrogate(log_ratio, advantage, low, high)
        return {
            "loss_objective": step.reduce(surrogate),
            "clip_fraction": step.mean(clipped.to(surrogate.dtype)),
        }

    def _ratio_statistics(self, step: Transitions, log_weight: Tensor) -> Outputs:
        weight = ratio_of(log_weight)
        mean, power = step.column_means(torch.stack([weight, weight * weight]))
        ess = mean * mean / power.clamp_min(torch.finfo(weight.dtype).tiny)
        return {
            "ESS": ess,
            "max_ratio": step.max(weight),
            "mean_ratio": step.mean(weight) if mean.ndim else mean,
        }

    def _output_keys(self) -> list[Key]:
        objective, *rest = super()._output_keys()
        return [objective, "clip_fraction", *rest, "ESS", "kl_approx", "max_ratio", "mean_ratio"]


class KLPENPPOLoss(PPOLoss):
    """PPO's adaptive penalty ``-r A + beta KL(pi_old || pi)`` (Schulman et al., 2017).

    Has ``PPOLoss``'s keys and options. Also reads the old policy's parameters, such as "loc" and "scale", and
    returns ``kl``. After a training call, ``beta`` is multiplied by ``increment`` if the KL was above
    ``1.5 dtarg``, and by ``decrement`` if it was below ``dtarg / 1.5``.

    >>> from rlcore import toy
    >>> actor = toy.gaussian_actor()
    >>> loss = KLPENPPOLoss(actor, toy.state_critic())
    >>> _ = loss(actor(toy.batch()).detach())
    >>> float(loss.beta)
    0.5
    """

    beta: Tensor
    dtarg: Tensor

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        **kwargs: Any,
    ) -> None:
        if increment < 1 or decrement > 1:
            raise InputError(
                f"increment is {increment} and decrement is {decrement}. Keep decrement <= 1 <= increment."
            )
        super().__init__(actor_network, critic_network, **kwargs)
        self.add_coefficients(beta=beta, dtarg=dtarg)
        self.increment, self.decrement, self.samples_mc_kl = increment, decrement, samples_mc_kl
        self._initial_beta = float(beta)

    def _objective(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        old = proximal or self.actor.stored_policy(step.now, like=advantage)
        kl = old.kl(policy, self.samples_mc_kl)
        surrogate = ratio_of(log_ratio) * -advantage + self.beta * expand(kl, advantage.shape, "the KL")
        kl = step.keep(kl.detach())
        if self._adapts():
            mean, now = step.mean(kl), self.beta
            lowered = torch.where((mean < self.dtarg / 1.5) & (step.count(kl) > 0), now * self.decrement, now)
            # A new tensor, because the backward pass must see the value that was used.
            self._buffers["beta"] = torch.where(mean > self.dtarg * 1.5, now * self.increment, lowered).reshape(1)
        return {"loss_objective": step.reduce(surrogate), "kl": kl.unsqueeze(-1)}

    def reset(self) -> None:
        """Return ``beta`` to its initial value."""
        self.beta.fill_(self._initial_beta)

    def _input_keys(self) -> list[Key]:
        return super()._input_keys() + list(find_sampler(self.actor_network).in_keys)

    def _output_keys(self) -> list[Key]:
        objective, *rest = super()._output_keys()
        return [objective, "kl", *rest]
