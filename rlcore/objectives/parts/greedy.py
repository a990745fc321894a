"""What the losses of greedy Q-networks share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import QValueActor, QValueModule

from rlcore.batch.transitions import Transitions
from rlcore.functional.shapes import InputError
from rlcore.networks.actions import ActionSpace
from rlcore.objectives.parts.bellman import OffPolicyLoss


class GreedyLoss(OffPolicyLoss):
    """A loss whose network gives a value for each action, and whose policy takes the best."""

    _greedy_role = "value"

    def _add_q_network(self, name: str, module: Any, action_space: Any, delay: bool, double: bool = False) -> None:
        if double and not delay:
            raise InputError(
                "double_dqn ranks actions with one network and values them with its target. Pass delay_value=True."
            )
        self._space = ActionSpace(action_space, module if isinstance(module, nn.Module) else nn.Identity())
        if isinstance(module, nn.Module) and not hasattr(module, "in_keys"):
            module = QValueActor(module, action_space=self._space.name)
        self.critic = self.add_network(name, module, "action_value", target=delay)
        self.action_space, self.delay_value, self.double_dqn = self._space.name, delay, double
        self._has_q_head = any(type(layer) is QValueModule for layer in module.modules())

    def _next_value(self, step: Transitions) -> Tensor:
        """Return the target network's value of the best next action."""
        if not (self.double_dqn or self._has_q_head) and step.key(self._greedy_role) in self.critic.module.out_keys:
            # The network has a rule of its own for what a state is worth.
            value = self.critic.written(self.critic.target.run(step.next), self._greedy_role)
            return step.layout.numbers(step.key(self._greedy_role), value)
        values = self.critic.target(step.next)
        step.layout.observe(values)
        return self._space.best(values, self.critic(step.next) if self.double_dqn else None)

    def _greedy_target(self, step: Transitions) -> Tensor:
        with torch.no_grad():
            next_value = self._next_value(step)
        return self._target(
            step, next_value, lambda: self._space.chosen(self.critic.target(step.now), step, step.acted)
        )
