"""Munchausen reinforcement learning (Vieillard et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.policies.actions import SpaceChoice
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance
from rlcore.objectives.parts.greedy import GreedyQ
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["MunchausenDQNLoss"]


class MunchausenDQNLoss(LossModule):
    """Soft Q-learning whose reward includes the log-probability of the action taken (Vieillard et al., 2020)::

        V'(s) = temperature log sum_b exp(Q'(s, b) / temperature)
        loss  = d(Q(s, a), r + alpha max(Q'(s, a) - V'(s), log_policy_min) + gamma V'(s'))

    ``Q'(s, a) - V'(s)`` is ``temperature log pi(a | s)`` of the target's softmax policy. An n-step transition gets it
    for its first step only. Reads the network's inputs, ``action``, reward and flags. Writes ``td_error``. Returns
    ``loss``. The defaults are the paper's.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = MunchausenDQNLoss(toy.q_network())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch(discrete=True))["loss"].backward()

    Args:
        value_network: writes ``action_value``; a plain module is wrapped in a ``QValueActor``.
        alpha: the weight of the log-probability, in [0, 1]. With 0 it is soft DQN.
        temperature: the softmax's, which is the paper's tau.
        log_policy_min: the paper's ``l_0``, at most 0.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_value: bootstrap from a target of the value network.
        action_space: "categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network's.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action_value: Key = "action_value"
        action: Key = "action"

    default_value_estimator = ValueEstimators.TD0
    value_role = "action_value"
    value_network: TensorDictModuleBase
    alpha: Coefficient
    temperature: Coefficient
    log_policy_min: Coefficient

    def __init__(
        self,
        value_network: nn.Module,
        *,
        alpha: float = 0.9,
        temperature: float = 0.03,
        log_policy_min: float = -1.0,
        loss_function: Distance = "smooth_l1",
        delay_value: bool = True,
        action_space: SpaceChoice = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        if not (0 <= alpha <= 1 and temperature > 0 and log_policy_min <= 0):
            raise InputError(
                f"alpha is {alpha}, temperature is {temperature} and log_policy_min is {log_policy_min}. Pass one in "
                "[0, 1], one above 0 and one of at most 0."
            )
        self.loss_function = checked_distance("loss_function", loss_function)
        self.greedy_q = GreedyQ(self, "value_network", value_network, action_space, delay_value)
        self.critic = self.greedy_q.network
        self.action_space = self.greedy_q.space.name
        self.delay_value = delay_value
        self.add_coefficients(alpha=alpha, temperature=temperature, log_policy_min=log_policy_min)
        self.refuse_changes("action_space", "delay_value")

    def compute(self, step: Transitions) -> Outputs:
        space = self.greedy_q.space
        value = self.greedy_q.taken(step, lambda values: self.temperature * space.soft_best(values / self.temperature))
        with torch.no_grad():
            now, ahead = self.critic.target(step.now), self.critic.target(step.next)
            step.layout.observe(ahead)
            soft, next_soft = (self.temperature * space.soft_best(x / self.temperature) for x in (now, ahead))
            log_pi = step.acted.keep(step.finite(space.chosen(now, step, step.acted) - soft))
            bonus = self.alpha * log_pi.clamp_min(self.log_policy_min) - log_pi
        # A return of several steps stands in for V' = Q' - log_pi, so it is estimated as that and then shifted back.
        target = self.value_estimator.target(step, next_soft, lambda: soft, bonus=bonus) + log_pi
        self.write_priority(step, (value - target).abs().unsqueeze(-1))
        return {"loss": step.states.reduce(distance_loss(value, target, self.loss_function))}

    def critic_for_estimator(self) -> None:
        return None

    def list_outputs(self) -> list[Key]:
        return ["loss"]
