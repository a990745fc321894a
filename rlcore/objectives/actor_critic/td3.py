"""Twin delayed DDPG, and its offline form with behaviour cloning."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Unpack

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient, Number
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs, Term, term
from rlcore.functional.policy import noise_like
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    InputError,
    widen,
)
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import writes
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policies.specs import Bound, action_bounds, as_bounds, fit_bound
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, stored_q, trained_q
from rlcore.objectives.parts.options import TD3Options
from rlcore.objectives.parts.own_climb import own_climb
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["TD3BCLoss", "TD3Loss"]


class _Share(float):
    """A default that is a share of half the action's range, as in the authors' code. Any other number is a distance."""


_POLICY_NOISE, _NOISE_CLIP = _Share(0.2), _Share(0.5)


def _in_action_units(noise: Number, low: Tensor, high: Tensor) -> Number:
    if not isinstance(noise, _Share):
        return noise
    scaled = noise * ((high.cpu().double() - low.cpu().double()) / 2).nan_to_num(1.0, 1.0)
    return scaled if len(scaled.unique()) > 1 else float(scaled.flatten()[0])


class TD3Loss(LossModule):
    """Twin delayed DDPG (Fujimoto et al., 2018)::

        a'          = clip(mu'(s') + clip(policy_noise * N(0, 1), -noise_clip, noise_clip), low, high)
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma min_j Q'_j(s', a'))
        loss_actor  = -Q_1(s, mu(s))

    Reads the networks' inputs, ``action``, reward and flags. Writes ``td_error``. Also returns ``pred_value``,
    ``state_action_value_actor``, ``next_state_value`` and ``target_value``. Pass ``action_spec`` or ``bounds``. The
    paper has ``loss_function="l2"``, and steps the actor every second update: ``Learner(actor_delay=2)``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = TD3Loss(toy.deterministic_actor(), toy.action_critic(), bounds=(-1, 1))
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        action_spec: a ``Bounded`` spec, which gives ``low`` and ``high``. Pass this or ``bounds``.
        bounds: ``(low, high)``.
        num_qvalue_nets: how many critics there are.
        policy_noise: the deviation of the noise on the next action, in the action's units: a number, or a tensor with
            one for each dimension. By default it is 0.2 of half of each dimension's range.
        noise_clip: the largest size of that noise. By default it is 0.5 of half the range.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_actor: bootstrap with the action of a target of the actor.
        delay_qvalue: bootstrap from targets of the critics.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    value_role = "state_action_value"
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    policy_noise: Coefficient
    noise_clip: Coefficient
    min_action: Tensor
    max_action: Tensor

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        action_spec: Spec | None = None,
        bounds: tuple[Bound, Bound] | None = None,
        num_qvalue_nets: int = 2,
        policy_noise: Number = _POLICY_NOISE,
        noise_clip: Number = _NOISE_CLIP,
        loss_function: Distance = "smooth_l1",
        delay_actor: bool = True,
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action", target=delay_actor)
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "state_action_value", copies=num_qvalue_nets, target=delay_qvalue
        )
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_actor = delay_actor
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("num_qvalue_nets", "delay_actor", "delay_qvalue")
        self.warn_of_assigning("bounds", "action_spec", advice="Assign to min_action and max_action.")
        limits = bounds if action_spec is None else action_bounds(action_spec, writes(actor_network))
        if limits is None or (bounds is not None and action_spec is not None):
            raise InputError("the action's range is needed once. Pass a Bounded action_spec, or bounds=(low, high).")
        for name, bound in zip(("min_action", "max_action"), as_bounds(*limits), strict=True):
            self.register_buffer(name, bound.to(self.tensor_placement.device))
        noises = {"policy_noise": policy_noise, "noise_clip": noise_clip}
        self.coefficient_set.shaped += noises
        self.add_coefficients(
            **{name: _in_action_units(x, self.min_action, self.max_action) for name, x in noises.items()}
        )

    def compute(self, step: Transitions) -> Outputs:
        loss_actor, actor_statistics = self.actor_loss(step)
        loss_qvalue, statistics = self._critics_term(step)
        self.write_priority(step, statistics.pop("td_error").amax(0).sqrt())
        return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **actor_statistics, **statistics}

    def _critics_term(self, step: Transitions) -> Term:
        return self.value_loss(step)

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and every critic's value of its actions."""
        acted = self.actor.run(step.now, acts=True)
        values = own_climb(self.critic, partial(self.critic.frozen.value, members=[0]), acted, lead=1)
        loss = step.reduce(values.squeeze(0)).neg()
        with torch.no_grad():
            others = [self.critic.value(acted, range(1, self.num_qvalue_nets))] if self.num_qvalue_nets > 1 else []
            return loss, {"state_action_value_actor": torch.cat([values, *others])}

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the critics' loss and their statistics; ``td_error`` has a row for each critic."""
        with torch.no_grad():
            ahead = self.actor.target.run(step.next, acts=True)
            action = self.actor.written(ahead, "action")
            deviation, limit = (
                fit_bound(x, action, step.ndim).to(action.dtype) if x.ndim else x
                for x in (self.policy_noise, self.noise_clip)
            )
            noise = (noise_like(action) * deviation).clamp(-limit, limit)
            low, high = (fit_bound(bound, action, step.ndim) for bound in (self.min_action, self.max_action))
            next_value = self.critic.target.value(ahead.with_action((action + noise).clamp(low, high))).amin(0)
        step.find("action")
        values = trained_q(self.critic, step.now, partial(self.actor.target.run, acts=True))
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        loss, errors = bellman_loss(step, values, target, self.loss_function)
        statistics = {"next_state_value": next_value, "pred_value": values.detach(), "target_value": target.detach()}
        return loss, {"td_error": step.states.keep_each(errors.square()), **statistics}

    def list_outputs(self) -> list[Key]:
        return [
            "loss_actor",
            "loss_qvalue",
            "pred_value",
            "state_action_value_actor",
            "next_state_value",
            "target_value",
        ]


class TD3BCLoss(TD3Loss):
    """TD3 for offline data, with the actor held near the stored actions (Fujimoto and Gu, 2021)::

        loss_actor = -lmbd Q_1(s, mu(s)) + mean (mu(s) - a)^2,    lmbd = alpha / mean |Q_1|

    Has ``TD3Loss``'s keys and options. Also returns ``bc_loss`` and ``lmbd``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = TD3BCLoss(toy.deterministic_actor(), toy.action_critic(), bounds=(-1, 1))
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        alpha: the weight of the critic against the cloning.
        action_spec: a ``Bounded`` spec, which gives ``low`` and ``high``. Pass this or ``bounds``.
        bounds: ``(low, high)``.
        num_qvalue_nets: how many critics there are.
        policy_noise: the deviation of the noise on the next action, in the action's units: a number, or a tensor with
            one for each dimension. By default it is 0.2 of half of each dimension's range.
        noise_clip: the largest size of that noise. By default it is 0.5 of half the range.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_actor: bootstrap with the action of a target of the actor.
        delay_qvalue: bootstrap from targets of the critics.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    alpha: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        alpha: float = 2.5,
        **options: Unpack[TD3Options],
    ) -> None:
        super().__init__(actor_network, qvalue_network, **options)
        self.add_coefficients(alpha=alpha)

    def _critics_term(self, step: Transitions) -> Term:
        return self.qvalue_loss(step)

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss and its parts."""
        acted = self.actor.run(step.now, acts=True)
        value = own_climb(self.critic, partial(self.critic.frozen.value, members=[0]), acted, lead=1).squeeze(0)
        errors = distance_loss(widen(self.actor.written(acted, "action")), widen(step.action), "l2")
        cloning = step.reduce(errors, "mean", prioritised=False)
        lmbd = self.alpha.to(value.dtype) / step.mean(value.detach().abs()).clamp_min(1e-12)
        statistics = {"state_action_value_actor": value.detach(), "bc_loss": cloning.detach(), "lmbd": lmbd}
        return cloning * step.reduce(torch.ones_like(value)) - lmbd * step.reduce(value), statistics

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss and their statistics, as ``TD3Loss.value_loss`` does."""
        return self.value_loss(step)

    def list_outputs(self) -> list[Key]:
        keys = super().list_outputs()
        return [*keys[:2], "bc_loss", "lmbd", *keys[2:]]
