"""Central critics of a team."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlcore.modules.layers import Device, flattened, mlp


class JointCritic(nn.Module):
    """An unrestricted value of the team: ``Q(s, a_1, ..., a_n)``, or without actions ``V(s)``.

    It is an MLP of the state and all actions, as QTRAN (Son et al., 2019) and weighted QMIX (Rashid et al., 2020) need.

    >>> JointCritic((3, 5), n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 4)).shape
    torch.Size([7, 1])

    Args:
        state_shape: the shape of one state, such as ``(agents, features)`` for all agents' observations.
        n_agents: how many agents' actions it reads.
        num_actions: the size of an agent's action, which is one-hot if it is discrete.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        n_agents: int = 0,
        num_actions: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.state_shape = tuple(state_shape)
        self.action_shape = (n_agents, num_actions)
        self.layers = mlp(math.prod(state_shape) + n_agents * num_actions, 1, num_cells, device)

    def forward(self, state: Tensor, action: Tensor | None = None) -> Tensor:
        """Return ``[..., 1]`` from ``[..., *state_shape]`` and ``[..., n_agents, num_actions]``."""
        inputs = [flattened(self, "the state", state, self.state_shape)]
        inputs += [] if action is None else [flattened(self, "the action", action, self.action_shape)]
        value: Tensor = self.layers(torch.cat(inputs, -1))
        return value


class COMACritic(nn.Module):
    """Each agent's value of each of its actions, given its teammates' (Foerster et al., 2018).

    One MLP serves all agents. It reads everyone's observations, the agent's own, its number, and ``other_actions``.

    >>> COMACritic(5, n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 12)).shape
    torch.Size([7, 3, 4])

    Args:
        features: the size of an agent's observation.
        n_agents: how many agents there are.
        num_actions: how many actions each has.
        state_features: the size of a global state that it also reads.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
    """

    def __init__(
        self,
        features: int,
        n_agents: int,
        num_actions: int,
        state_features: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.observation_shape = (n_agents, features)
        inputs = (n_agents + 1) * features + n_agents * (1 + num_actions) + state_features
        self.layers = mlp(inputs, num_actions, num_cells, device)

    def forward(self, observation: Tensor, other_actions: Tensor, state: Tensor | None = None) -> Tensor:
        """Return ``[..., n_agents, num_actions]``. ``COMALoss`` makes ``other_actions``."""
        team = observation.shape[:-1]
        common = [
            flattened(self, "the observation", observation, self.observation_shape),
            *([] if state is None else [state]),
        ]
        number = torch.eye(team[-1], dtype=observation.dtype, device=observation.device).expand(*team, -1)
        for_each = [x.unsqueeze(-2).expand(*team, -1) for x in common]
        values: Tensor = self.layers(torch.cat([*for_each, observation, number, other_actions], -1))
        return values
