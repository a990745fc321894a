"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Unpack

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.members import actor_and_critic
from rlcore.compat.overrides import private_advice
from rlcore.core.coefficients import Coefficient, OptionalCoefficient
from rlcore.core.network_set import Trainers
from rlcore.core.terms import Outputs, term
from rlcore.functional.policy import clipped_surrogate, ratio_of
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    InputError,
    expand,
    pair,
)
from rlcore.functional.value import Distance
from rlcore.networks.calling import find_sampler, reads
from rlcore.networks.policy import Policy, policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.advantages import AdvantageKeys, standardized_advantage, with_advantage
from rlcore.objectives.on_policy.critic_fit import after_actor, as_column, explained_variance, fit_critic, reduce_column
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.parts.entropy_bonus import add_entropy_coeff, entropy_terms, entropy_terms_by_head
from rlcore.objectives.parts.options import PPOOptions
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["ClipPPOLoss", "KLPENPPOLoss", "PPOLoss"]


def _effective_share(moments: Tensor) -> Tensor:
    mean, power = moments
    share: Tensor = mean * mean / power.clamp_min(torch.finfo(power.dtype).tiny)
    return share


class PPOLoss(LossModule):
    """The unclipped surrogate of proximal policy optimisation (Schulman et al., 2017)::

        loss_objective = -r A,    r = pi(a | s) / pi_old(a | s)
        loss_entropy   = -entropy_coeff H(pi(s))
        loss_critic    = critic_coeff d(V(s), value_target)

    Reads the networks' inputs, ``action``, ``sample_log_prob``, and ``advantage`` with ``value_target``; without
    an advantage it estimates both from reward and flags. Also returns ``entropy``, ``kl_approx`` and
    ``explained_variance``. A subclass changes ``A`` in ``advantage_of``, and ``r`` in ``log_ratio_of``.

    >>> from rlcore import toy
    >>> loss = PPOLoss(toy.gaussian_actor(), toy.state_critic())
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        normalize_advantage: standardise the advantage in each batch.
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        clip_value: keep the value this close to the stored one, which the batch then needs.
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
    """

    @dataclass
    class _AcceptedKeys(AdvantageKeys):
        pass

    default_value_estimator = ValueEstimators.GAE
    learns = "state"
    actor_terms = ("loss_objective", "loss_entropy")
    actor_network: TensorDictModuleBase
    critic_network: TensorDictModuleBase | None
    entropy_coeff: Coefficient
    critic_coeff: OptionalCoefficient
    clip_value: OptionalCoefficient
    max_importance_ratio: OptionalCoefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | Mapping[Key, float] | None = None,
        log_explained_variance: bool = True,
        critic_coeff: float | None = None,
        loss_critic_type: Distance = "smooth_l1",
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        advantage_norm: nn.Module | None = None,
        value_norm: nn.Module | None = None,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: TensorDictModuleBase | None = None,
        critic: TensorDictModuleBase | None = None,
        reduction: Reduction | None = None,
        clip_value: float | None = None,
        delay_actor: bool = False,
        delay_value: bool = False,
        max_importance_ratio: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        actor, critic = actor_and_critic(self, actor_network, actor, critic_network, critic)
        if critic is None and critic_coeff:
            raise TypeError(f"{type(self).__name__}: critic_coeff is {critic_coeff}. Pass a critic_network too.")
        if critic is None and delay_value:
            raise TypeError(f"{type(self).__name__}: delay_value keeps a target of the critic. Pass a critic_network.")
        if normalize_advantage and advantage_norm is not None:
            raise InputError("normalize_advantage and advantage_norm both scale the advantage. Choose one.")
        if max_importance_ratio is not None and max_importance_ratio <= 0:
            raise InputError(f"max_importance_ratio is {max_importance_ratio}. Pass a positive number.")
        super().__init__(reduction=reduction)
        self.actor = self.add_network("actor_network", actor, "action", target=delay_actor)
        self.critic = self.add_optional_network("critic_network", critic, "value", target=delay_value)
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.adopt_keys(**policy_keys(actor, "sample_log_prob"))
        self.advantage_norm = advantage_norm
        self.value_norm = value_norm
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self.loss_critic_type = checked_distance("loss_critic_type", loss_critic_type)
        self.entropy_bonus = entropy_bonus
        self.samples_mc_entropy = samples_mc_entropy
        self.log_explained_variance = log_explained_variance
        self.delay_actor = delay_actor
        self.delay_value = delay_value
        self.refuse_changes("delay_value", *([] if delay_actor else ["delay_actor"]))
        self.entropy_coeff_by_head = add_entropy_coeff(self, entropy_coeff)
        weight = None if critic is None or critic_coeff == 0 else 1.0 if critic_coeff is None else critic_coeff
        self.add_coefficients(
            critic_coeff=weight, clip_value=clip_value or None, max_importance_ratio=max_importance_ratio
        )
        if device is not None:
            self.tensor_placement.move_to(torch.device(device), torch.float32)

    def compute(self, step: Transitions) -> Outputs:
        step = with_advantage(self, step, self.critic, self.advantage_norm)
        advantage = step.keep(self.advantage_of(step))
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, log_behaviour = policy.log_prob(), policy.behaviour_log_prob()
        if self.normalize_advantage:
            advantage = standardized_advantage(step, advantage, log_prob, self.normalize_advantage_exclude_dims)
        proximal = self.actor.target.policy(step.now, like=advantage) if self.delay_actor else None
        log_proximal = log_behaviour if proximal is None else proximal.log_prob()
        log_ratio = self.log_ratio_of(step, log_prob, log_proximal)

        # The ratio to the behaviour policy, which is log_ratio itself unless an option parts them.
        log_weight = fixed = log_ratio.detach()
        if proximal is not None or self.max_importance_ratio is not None:
            log_weight = self.log_ratio_of(step, log_prob, log_behaviour).detach()
            if self.max_importance_ratio is not None:
                log_weight = log_weight.clamp_max(self.max_importance_ratio.log())
            advantage, correction = pair(advantage, ratio_of(log_weight - fixed), "the advantage")
            advantage = advantage * correction

        out = self.surrogate_terms(step, *pair(log_ratio, advantage, "the advantage"), policy, proximal)
        out["kl_approx"] = step.mean(fixed).neg()
        samples, by_head = self.samples_mc_entropy, self.entropy_coeff_by_head
        if self.entropy_bonus and (policy.composite or by_head):
            out.update(entropy_terms_by_head(policy, samples, self.entropy_coeff, by_head))
        elif self.entropy_bonus:
            out.update(entropy_terms(step, policy.entropy(samples), self.entropy_coeff))
        out.update(self.critic_terms(step, policy))
        out.update(self.ratio_statistics(step, log_weight))
        return out

    def critic_terms(self, step: Transitions, policy: Policy) -> Outputs:
        """Return ``loss_critic`` and its statistics."""
        if self.critic_coeff is None:
            return {}
        error, clipped, explained = self.loss_critic(after_actor(self, step, policy.frame))
        optional = {"value_clip_fraction": clipped, "explained_variance": explained}
        given = {name: value for name, value in optional.items() if value is not None}
        return {"loss_critic": reduce_column(step, error), **given}

    def _log_weight(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"{type(self).__name__}: _log_weight is private to TorchRL. {private_advice('_log_weight')}")

    def advantage_of(self, step: Transitions) -> Tensor:
        """Return ``A`` for each step and agent, before ``normalize_advantage``."""
        return step.scalar("advantage")

    def log_ratio_of(self, step: Transitions, log_prob: Tensor, old_log_prob: Tensor) -> Tensor:
        """Return ``log r`` for each step and agent."""
        return log_prob - old_log_prob

    def surrogate_terms(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        """Return ``loss_objective`` and its statistics. ``proximal`` is the target actor's policy, if there is one."""
        return {"loss_objective": step.reduce(ratio_of(log_ratio) * -advantage)}

    def ratio_statistics(self, step: Transitions, log_weight: Tensor) -> Outputs:
        """Return further outputs about the ratio of the policy to the behaviour policy."""
        return {}

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return the critic's loss for each step, the share of clipped values, and the explained variance."""
        fit = fit_critic(self, step, self.critic, self.loss_critic_type, self.clip_value, self.value_norm)
        error = fit.error if self.critic_coeff is None else fit.error * self.critic_coeff
        explained = explained_variance(step, fit) if self.log_explained_variance else None
        return as_column(step, error), fit.clip_fraction, explained

    def list_inputs(self) -> list[Key]:
        return super().list_inputs() + self.batch_reader.named("sample_log_prob")

    def list_outputs(self) -> list[Key]:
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
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        clip_epsilon: ``eps``: one number, or a pair that becomes ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: keep the value this close to the stored one; ``True`` means ``clip_epsilon``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        normalize_advantage: standardise the advantage in each batch.
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
    """

    clip_epsilon: Coefficient
    clip_epsilon_low: Coefficient
    clip_epsilon_high: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        clip_epsilon: float | tuple[float, float] = 0.2,
        clip_value: bool | float | None = None,
        **options: Unpack[PPOOptions],
    ) -> None:
        if not isinstance(clip_epsilon, tuple | list):
            bounds = {"clip_epsilon": clip_epsilon}
        elif len(clip_epsilon) == 2 and clip_value is not True:
            bounds = {"clip_epsilon_low": clip_epsilon[0], "clip_epsilon_high": clip_epsilon[1]}
        else:
            raise InputError(f"clip_epsilon is {clip_epsilon}. Pass (low, high), and a number as clip_value.")
        if any(bound < 0 for bound in bounds.values()):
            raise InputError(f"clip_epsilon is {clip_epsilon}. It cannot be negative.")
        value_clip = bounds["clip_epsilon"] if clip_value is True else clip_value
        super().__init__(actor_network, critic_network, clip_value=value_clip, **options)
        self.add_coefficients(**bounds)
        self._bounds = list(bounds)
        unused = {"clip_epsilon", "clip_epsilon_low", "clip_epsilon_high"} - bounds.keys()
        self.refuse_changes(*unused, advice=f"Assign to {' and '.join(bounds)}.")

    def surrogate_terms(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        low, high = getattr(self, self._bounds[0]), getattr(self, self._bounds[-1])
        surrogate, clipped = clipped_surrogate(log_ratio, advantage, low, high)
        return {"loss_objective": step.reduce(surrogate), "clip_fraction": step.mean(clipped.to(surrogate.dtype))}

    def ratio_statistics(self, step: Transitions, log_weight: Tensor) -> Outputs:
        weight = ratio_of(log_weight)
        moments = step.column_means(torch.stack([weight, weight * weight]))
        mean = step.mean(weight) if weight.ndim > 1 else moments[0]
        return {"ESS": _effective_share(moments), "max_ratio": step.max(weight), "mean_ratio": mean}

    def list_outputs(self) -> list[Key]:
        objective, *rest = super().list_outputs()
        return [objective, "clip_fraction", *rest, "ESS", "kl_approx", "max_ratio", "mean_ratio"]


class KLPENPPOLoss(PPOLoss):
    """PPO's adaptive penalty ``-r A + beta KL(pi_old || pi)`` (Schulman et al., 2017).

    Has ``PPOLoss``'s keys and options. Also reads the old policy's parameters, such as "loc" and "scale", and
    returns ``kl``. After a training call, ``beta`` is multiplied by ``increment`` if the KL was above
    ``1.5 dtarg``, and by ``decrement`` if it was below ``dtarg / 1.5``. ``Learner.fit`` does that once, after
    its last epoch, as the paper does.

    >>> from rlcore import toy
    >>> actor = toy.gaussian_actor()
    >>> loss = KLPENPPOLoss(actor, toy.state_critic())
    >>> _ = loss(actor(toy.batch()).detach())
    >>> float(loss.beta)
    0.5

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        dtarg: the KL divergence to aim at.
        beta: the penalty's first weight.
        increment: the factor by which ``beta`` rises, 1 or more.
        decrement: the factor by which it falls, at most 1.
        samples_mc_kl: how many draws estimate a KL divergence that has no closed form.
        clip_value: keep the value this close to the stored one, which the batch then needs.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        normalize_advantage: standardise the advantage in each batch.
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
    """

    beta: Coefficient
    dtarg: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        clip_value: float | None = None,
        **options: Unpack[PPOOptions],
    ) -> None:
        if increment < 1 or decrement > 1:
            raise InputError(
                f"increment is {increment} and decrement is {decrement}. Keep decrement <= 1 <= increment."
            )
        super().__init__(actor_network, critic_network, clip_value=clip_value, **options)
        self.add_coefficients(beta=beta, dtarg=dtarg)
        self.coefficient_set.copied.append("beta")
        self.increment = increment
        self.decrement = decrement
        self.samples_mc_kl = samples_mc_kl
        self._initial_beta = float(beta)
        self._holds_beta = False

    def surrogate_terms(
        self, step: Transitions, log_ratio: Tensor, advantage: Tensor, policy: Policy, proximal: Policy | None
    ) -> Outputs:
        kl, beta = self._divergence(step, advantage, policy, proximal), self.coefficient_set.copy_of("beta")
        surrogate = ratio_of(log_ratio) * -advantage + beta * expand(kl, advantage.shape, "the KL")
        kl = step.keep(kl.detach())
        if not self._holds_beta:
            self._adapt_beta(step, kl)
        return {"loss_objective": step.reduce(surrogate), "kl": kl.unsqueeze(-1)}

    def _divergence(self, step: Transitions, like: Tensor | None, policy: Policy, proximal: Policy | None) -> Tensor:
        return (proximal or self.actor.stored_policy(step.now, like=like)).kl(policy, self.samples_mc_kl)

    def _adapt_beta(self, step: Transitions, kl: Tensor) -> None:
        if self.is_adapting():
            mean, beta = step.mean(kl), self.coefficient_set.copy_of("beta")
            lowered = torch.where((mean < self.dtarg / 1.5) & (step.count(kl) > 0), beta * self.decrement, beta)
            self.adapt(beta=torch.where(mean > self.dtarg * 1.5, beta * self.increment, lowered))

    @contextlib.contextmanager
    def adapting_once(self, batch: TensorDictBase) -> Iterator[None]:
        """Hold ``beta`` within the block, and then adapt it to the KL on the whole batch. ``Learner.fit`` does that."""

        def adapt() -> None:
            with torch.no_grad():
                step = with_advantage(self, self.read_batch(batch), self.critic)
                like = step.scalar("advantage")
                proximal = self.actor.target.policy(step.now, like=like) if self.delay_actor else None
                kl = step.keep(self._divergence(step, like, self.actor.policy(step.now, like=like), proximal))
            self._adapt_beta(step, kl)

        self._holds_beta = True
        try:
            yield
        finally:
            self._holds_beta = False
        self.run_in_loss_modes(adapt)

    def reset(self) -> None:
        """Return ``beta`` to its initial value."""
        self.beta = self._initial_beta

    def list_inputs(self) -> list[Key]:
        return super().list_inputs() + reads(find_sampler(self.actor_network))

    def list_outputs(self) -> list[Key]:
        objective, *rest = super().list_outputs()
        return [objective, "kl", *rest]
