"""What the losses that learn Q(s, a) share: their keys, their critics and their Bellman error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.errors import check_choice
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.functional.value import DISTANCES, ensemble_distance
from rlcore.networks.network import Network
from rlcore.objectives.common import LossModule
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["TransitionKeys"]


@dataclass
class TransitionKeys(BatchKeys):
    """The accepted keys of a loss that learns from a replay buffer."""

    priority: Key = "td_error"
    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"
    priority_weight: Key = "priority_weight"


class OffPolicyLoss(LossModule):
    """A loss that fits Q(s, a) to an estimator's target, by default the one-step target."""

    default_value_estimator = ValueEstimators.TD0
    critic: Network

    def __init__(self, loss_function: str, reduction: str | None, use_prioritized_weights: str | bool) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        check_choice("loss_function", loss_function, DISTANCES)
        self.loss_function = loss_function

    def _add_critics(self, module: Any, count: int, output: str, *, target: bool) -> None:
        self.critic = self.add_network("qvalue_network", module, output, copies=count, target=target)
        self.num_qvalue_nets, self.delay_qvalue = count, target

    def _target(
        self,
        step: Transitions,
        next_value: Tensor,
        value: Callable[[], Tensor] | None = None,
        actor: Network | None = None,
        outcomes: bool = False,
    ) -> Tensor:
        """Return the Bellman target.

        For estimators that need them, ``value`` gives the target critic's Q(s, a), and ``actor`` is the policy
        that ``next_value`` is about, if that is not the trained one. ``outcomes`` is the estimator's.
        """

        def current() -> Tensor:
            with torch.no_grad():
                found = self.critic.target.value(step.now) if value is None else value()
            return found.amin(0) if value is None and self.critic.ensemble else found

        log_ratio = None if actor is None else lambda: actor.policy(step.now, next_value).log_ratio(next_value.ndim)
        return self.value_estimator.target(step, next_value, current, log_ratio, outcomes=outcomes)

    def _fit(self, step: Transitions, values: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ensemble's summed loss, and each member's detached error."""
        loss = step.reduce(ensemble_distance(values, target, self.loss_function).sum(0))
        return loss, values.detach() - target.detach()
