"""Conservative Q-learning for discrete actions (Kumar et al., 2020)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.functional.value import distance_loss
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.greedy import GreedyLoss

__all__ = ["DiscreteCQLLoss"]


class DiscreteCQLLoss(GreedyLoss):
    """DQN whose values are pushed down outside the data (Kumar et al., 2020)::

        loss_qvalue = d(Q(s, a), r + gamma max_b Q'(s', b)) / 2
        loss_cql    = logsumexp_b Q(s, b) - Q(s, a)

    Keys and options are ``DQNLoss``'s. Also returns the means ``td_error``, ``pred_value`` and ``target_value``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DiscreteCQLLoss(toy.q_network())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch(discrete=True))).backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        value_target: Key = "value_target"
        value: Key = "chosen_action_value"
        action_value: Key = "action_value"
        action: Key = "action"
        pred_val: Key = "pred_val"

    def __init__(
        self,
        value_network: Any,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        action_space: Any = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self._add_q_network("value_network", value_network, action_space, delay_value)

    def compute(self, step: Transitions) -> Outputs:
        loss_qvalue, statistics = self.value_loss(step)
        return {"loss_qvalue": loss_qvalue, "loss_cql": self.cql_loss(step)[0], **statistics}

    def _values(self, step: Transitions) -> Tensor:
        return step.once("values", lambda: step.keep(self.critic(step.now)))

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the Bellman loss and its statistics, and write the priority."""
        values = self._values(step)
        value, target = self._space.chosen(values, step, step), self._greedy_target(step)
        error = (value - target).detach().square().unsqueeze(-1)
        self.write_priority(step, error)
        legal = values.detach() > torch.finfo(values.dtype).min / 2
        statistics = {
            "td_error": step.mean(error, [0])[0],
            "pred_value": step.sum(values.detach().where(legal, 0)) / step.sum(legal).clamp_min(1),
            "target_value": step.mean(target.detach()),
        }
        return step.reduce(0.5 * distance_loss(value, target, self.loss_function)), statistics

    @term
    def cql_loss(self, step: Transitions) -> Term:
        """Return the conservative penalty."""
        values = self._values(step)
        return step.reduce(self._space.soft_best(values) - self._space.chosen(values, step, step)), {}

    def _output_keys(self) -> list[Key]:
        return ["loss_qvalue", "loss_cql"]
