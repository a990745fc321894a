"""A network with a value for each action, whose policy takes the best."""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import QValueActor, QValueModule

from rlcore.batch.transitions import Transitions
from rlcore.functional.shapes import InputError
from rlcore.networks.calling import writes
from rlcore.networks.policies.actions import ActionSpace, SpaceChoice
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import or_idle


class GreedyQ:
    """Adds a Q-network to a loss under ``name``, and gives the values that Q-learning needs.

    Args:
        greedy_role: the accepted key under which the network may write a state's value itself.

    Attributes:
        network: the Q-network.
        space: its actions.
        double_dqn: whether the trained network picks the next action.
    """

    def __init__(
        self,
        loss: LossModule,
        name: str,
        module: nn.Module,
        action_space: SpaceChoice,
        delay: bool,
        double_dqn: bool = False,
        greedy_role: str = "value",
    ) -> None:
        self.space = ActionSpace(action_space, module if isinstance(module, nn.Module) else nn.Identity())
        if isinstance(module, nn.Module) and not hasattr(module, "in_keys"):
            module = QValueActor(module, action_space=self.space.name)
        self.network = loss.add_network(name, cast(TensorDictModuleBase, module), "action_value", target=delay)
        self.double_dqn = double_dqn
        self._ranking = f"next values of {name}"
        self._greedy_role = greedy_role
        self._has_q_head = any(type(layer) is QValueModule for layer in module.modules())

    @property
    def double_dqn(self) -> bool:
        return self._double_dqn

    @double_dqn.setter
    def double_dqn(self, double: bool) -> None:
        if double and not self.network.targets:
            raise InputError(
                "double_dqn ranks actions with one network and values them with its target. Pass delay_value=True."
            )
        self._double_dqn = double

    def now(self, step: Transitions) -> Tensor:
        """Return each action's value. With ``double_dqn`` the same pass may give ``ranking``."""
        if not self._double_dqn:
            return self.network(step.now)
        values, step.cache[self._ranking] = self.network.now_and_next(step)
        return values

    def ranking(self, step: Transitions) -> Tensor:
        """Return the trained network's next values, with no gradient."""
        with torch.no_grad():
            return step.once(self._ranking, lambda: self.network(step.next))

    def taken(self, step: Transitions, worth: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return Q(s, a) of the stored action. Where none was taken, return ``worth``: by default the best value."""
        values = self.now(step)
        return or_idle(step, self.space.chosen(values, step, step), lambda: (worth or self.space.best)(values))

    def taken_by_target(self, step: Transitions) -> Tensor:
        """Return Q'(s, a), wherever an action was taken."""
        with torch.no_grad():
            return self.space.chosen(self.network.target(step.now), step, step.acted)

    def best_next(self, step: Transitions) -> Tensor:
        """Return ``max_b Q'(s', b)``; with ``double_dqn``, Q' of the action that Q prefers."""
        network, role = self.network, self._greedy_role
        with torch.no_grad():
            if not (self._double_dqn or self._has_q_head) and step.key(role) in writes(network.module):
                # The network has a rule of its own for what a state is worth.
                return step.layout.numbers(step.key(role), network.written(network.target.run(step.next), role))
            values = network.target(step.next)
            step.layout.observe(values)
            return self.space.best(values, self.ranking(step) if self._double_dqn else None)
