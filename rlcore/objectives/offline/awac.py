"""Advantage-weighted actor-critic (Nair et al., 2020), and critic-regularised regression (Wang et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, get_args

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import Key, each, is_under, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized, default_log_prob_key
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reducer, Reduction
from rlcore.functional.shapes import InputError, pair
from rlcore.functional.value import Distance
from rlcore.networks.network import Network
from rlcore.networks.policies.actions import ActionSpace
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, bellman_loss, checked_distance, or_expected, trained_q
from rlcore.objectives.parts.draws import draw, drawing, per_value
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["AWACLoss"]

Weighting = Literal["exponential", "binary", "binary_max"]


def _checked(num_samples: int) -> int:
    if num_samples < 1:
        raise InputError(f"num_samples is {num_samples}. Pass 1 or more.")
    return num_samples


class AWACLoss(LossModule):
    """Imitates the stored actions, each as far as it beats the policy's own (Nair et al., 2020)::

        A           = Q(s, a) - mean_k Q(s, a_k),    a_k ~ pi(s),    Q = min_i Q_i
        loss_actor  = -min(exp(A / temperature), max_weight) log pi(a | s)
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma mean_k Q'(s', a'_k))

    ``weighting`` selects the other forms of critic-regularised regression (Wang et al., 2020). Reads the networks'
    inputs, ``action``, reward and flags. Writes ``td_error``. Also returns the mean ``weight``.

    The critic reads the action and writes ``state_action_value``. With a categorical policy it may instead write
    ``action_value``, one for each action.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = AWACLoss(toy.gaussian_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        weighting: "exponential"; "binary", which is 1 where ``A > 0`` and else 0; or "binary_max", which is that with
            the largest ``Q(s, a_k)`` in place of their mean.
        temperature: AWAC's lambda and CRR's beta, which divides the advantage.
        max_weight: the cap on an exponential weight. 20 is CRR's.
        num_samples: how many actions ``a_k`` are drawn in each state.
        num_qvalue_nets: how many critics there are.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_qvalue: bootstrap from targets of the critics.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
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
    temperature: Coefficient
    max_weight: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        weighting: Weighting = "exponential",
        temperature: float = 1.0,
        max_weight: float = 20.0,
        num_samples: int = 1,
        num_qvalue_nets: int = 2,
        loss_function: Distance = "l2",
        delay_qvalue: bool = True,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        check_choice("weighting", weighting, get_args(Weighting))
        if not (temperature > 0 and max_weight > 0):
            raise InputError(f"temperature is {temperature} and max_weight is {max_weight}. Pass positive numbers.")
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.adopt_keys(**policy_keys(actor_network, "sample_log_prob"))
        critics = qvalue_network if isinstance(qvalue_network, list | tuple | nn.ModuleList) else [qvalue_network]
        first = next(iter(critics), None)
        named = [parts(key)[-1] for key in getattr(first, "out_keys", ())]
        output = "state_action_value" if "state_action_value" in named or self._reads_action(first) else "action_value"
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, output, copies=num_qvalue_nets, target=delay_qvalue
        )
        self.network_set.choose_trainers(False, encoder_trained_by)
        self._space = ActionSpace("one_hot", actor_network) if output == "action_value" else None  # Or indices.
        self.add_coefficients(temperature=temperature, max_weight=max_weight)
        self.weighting = weighting
        self.num_samples = _checked(num_samples)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("num_qvalue_nets", "delay_qvalue")

    def compute(self, step: Transitions) -> Outputs:
        if self._space is None and not self._reads_action(self.qvalue_network):
            raise InputError(
                f"qvalue_network does not read {show(self.tensor_keys.action)}, so no action has an advantage. Add it "
                'to its in_keys, or write "action_value" with a value for each action.'
            )
        values = self.stored_values(self.critic, step, step)
        with torch.no_grad():
            own, ahead = self.drawn_values(self.critic, step.now), self.drawn_values(self.critic.target, step.next)
            weight = step.keep(self.weight_of(values.amin(0), own))
        policy = self.actor.policy(step.now, like=weight)
        stored = torch.no_grad()(lambda: self.stored_values(self.critic.target, step, step.acted).amin(0))
        target = self.value_estimator.target(
            step, ahead.mean(0), stored, lambda: policy.log_ratio(weight.ndim).detach()
        )
        loss_qvalue, errors = bellman_loss(step, values, target, self.loss_function)
        self.write_priority(step, errors.abs().amax(0))
        log_prob, scale = pair(policy.log_prob(), weight, "the advantage")
        return {"loss_actor": step.reduce(-scale * log_prob), "loss_qvalue": loss_qvalue, "weight": step.mean(weight)}

    def _reads_action(self, critic: object) -> bool:
        inputs, actions = getattr(critic, "in_keys", ()), each(self.tensor_keys.action)
        return any(is_under(key, action) or is_under(action, key) for key in inputs for action in actions)

    def stored_values(self, critic: Network, step: Transitions, steps: Reducer) -> Tensor:
        """Return each ``Q_i`` of the stored action, along a first dimension."""
        if self._space is None:
            return trained_q(critic, step.now, drawing(self.actor)) if steps is step else critic.value(step.now)
        values = critic(step.now)
        chosen = self._space.chosen(values, step, steps, members=True)
        return or_expected(step, chosen, values, self.actor) if steps is step else chosen

    def drawn_values(self, critic: Network, frame: Frame) -> Tensor:
        """Return ``min_i Q_i`` of each of the policy's draws, along a first dimension."""
        count = _checked(self.num_samples)
        if self._space is not None:
            policy = self.actor.policy(frame)
            head, of_all = policy.discrete, critic(policy.frame if frame.is_next else frame).amin(0)
            frame.step.layout.observe(of_all)
            head.expectation(of_all)  # It refuses values that are not one for each of the policy's actions.
            return torch.stack([head.pick(of_all, head.rsample()[0]) for _ in range(count)])
        values = []
        for _ in range(count):
            acted, log_prob = draw(self.actor, frame)
            values.append(critic.value(acted).amin(0))
            per_value(acted, log_prob, values[-1])  # It refuses values that are not one for each step or agent.
        return torch.stack(values)

    def weight_of(self, value: Tensor, drawn: Tensor) -> Tensor:
        """Return the weight of the stored action, from its value and those of the policy's draws."""
        check_choice("weighting", self.weighting, get_args(Weighting))
        advantage = value - (drawn.amax(0) if self.weighting == "binary_max" else drawn.mean(0))
        if self.weighting == "exponential":
            return (advantage / self.temperature).exp().clamp_max(self.max_weight)
        return advantage.clamp_min(0).ceil().clamp_max(1)  # Unlike a comparison, it lets a NaN show.

    def list_outputs(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "weight"]
