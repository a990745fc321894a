"""Central critics of a team."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from rlcore.modules.layers import Device, check_shape, flattened, mlp, numbers_of


class JointCritic(nn.Module):
    """An unrestricted value of the team: ``Q(s, a_1, ..., a_n)``, or without actions ``V(s)``.

    By default it is an MLP of the state and all actions. With ``reads``, it has the shape of PyMARL's critic for QTRAN
    (Son et al., 2019), or of that for weighted QMIX (Rashid et al., 2020)::

        "actions":   Q = MLP(s, a_1, ..., a_n)
        "features":  Q = MLP(s, sum_i encode(h_i, a_i)),      h_i: the third input, such as the agent's memory
        "values":    Q = MLP(s, u_1(a_1), ..., u_n(a_n)) + V(s),    u_i: the third input, a value for each action

    An agent whose action is all zeros adds nothing. QTRAN's authors take "features" with the default ``num_cells``.
    Weighted QMIX's take "values" of a second network of agents, with ``num_cells=(256, 256, 256)``.
    What computes the third input goes before the critic in one sequence. For QTRAN that is the agents' own module::

        critic = TensorDictModule(joint, ["state", ("agents", "action"), ("next", "agents", "memory")], ["joint_value"])
        QTRANLoss(policy, TensorDictSequential(agents, critic), state_value)

    >>> JointCritic((3, 5), n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 4)).shape
    torch.Size([7, 1])

    Args:
        state_shape: the shape of one state, such as ``(agents, features)`` for all agents' observations.
        n_agents: how many agents' actions it reads.
        num_actions: the size of an agent's action, which is one-hot if it is discrete.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
        reads: "actions", "features" or "values".
        agent_features: the size of ``h_i``.
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        n_agents: int = 0,
        num_actions: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
        *,
        reads: Literal["actions", "features", "values"] = "actions",
        agent_features: int = 0,
    ) -> None:
        super().__init__()
        encoded, state = agent_features + num_actions, math.prod(state_shape)
        of_agents = {"actions": n_agents * num_actions, "features": encoded, "values": n_agents}
        if reads not in of_agents or (reads == "features") != (agent_features > 0):
            raise ValueError(
                f"JointCritic: reads is {reads!r} and agent_features is {agent_features}. Pass 'actions' or 'values' "
                "alone, or 'features' with their size."
            )
        self.state_shape = tuple(state_shape)
        self.action_shape = (n_agents, num_actions)
        self.layers = mlp(state + of_agents[reads], 1, num_cells, device)
        self.encode = mlp(encoded, encoded, [encoded], device) if reads == "features" else None
        self.state_value = mlp(state, 1, num_cells[:1], device) if reads == "values" else None

    def forward(self, state: Tensor, action: Tensor | None = None, of_agents: Tensor | None = None) -> Tensor:
        """Return ``[..., 1]`` from ``[..., *state_shape]``, ``[..., n_agents, num_actions]`` and ``h`` or ``u``."""
        state = flattened(self, "the state", state, self.state_shape)
        if (of_agents is None) != (self.encode is None and self.state_value is None):
            raise ValueError("JointCritic: give it a third input just when reads is 'features' or 'values'.")
        value: Tensor = self.layers(state if action is None else torch.cat([state, self._team(action, of_agents)], -1))
        return value if self.state_value is None else value + self.state_value(state)

    def _team(self, action: Tensor, of_agents: Tensor | None) -> Tensor:
        check_shape(self, "the action", action, self.action_shape)
        if of_agents is None:
            return action.flatten(-2)
        if self.encode is None:  # An illegal action's -inf is not read.
            return (of_agents.masked_fill(action == 0, 0) * action).sum(-1)
        encoded: Tensor = self.encode(torch.cat([of_agents, action], -1))
        return (encoded * action.any(-1, keepdim=True)).sum(-2)


class COMACritic(nn.Module):
    """Each agent's value of each of its actions, given its teammates' (Foerster et al., 2018).

    One MLP serves all agents. It reads everyone's observations, a state, the agent's own observation, its number,
    ``other_actions``, and everyone's last actions. The options leave some out. PyMARL's critic has ``state_features``,
    ``num_cells=(128, 128)``, ``all_observations=False`` and ``last_actions=True``. EPyMARL's has no last actions, and
    ``own_observation=False``.

    >>> COMACritic(5, n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 12)).shape
    torch.Size([7, 3, 4])

    Args:
        features: the size of an agent's observation.
        n_agents: how many agents there are.
        num_actions: how many actions each has.
        state_features: the size of a global state that it also reads.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
        all_observations: read everyone's observations.
        own_observation: read the agent's own.
        last_actions: read everyone's last actions: one-hot, and zeros at an episode's start.
    """

    def __init__(
        self,
        features: int,
        n_agents: int,
        num_actions: int,
        state_features: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
        *,
        all_observations: bool = True,
        own_observation: bool = True,
        last_actions: bool = False,
    ) -> None:
        super().__init__()
        self.observation_shape = (n_agents, features)
        self.action_shape = (n_agents, num_actions)
        self.all_observations = all_observations
        self.own_observation = own_observation
        observed = (n_agents * all_observations + own_observation) * features + state_features
        self.layers = mlp(observed + n_agents * (1 + num_actions * (1 + last_actions)), num_actions, num_cells, device)

    def forward(
        self,
        observation: Tensor,
        other_actions: Tensor,
        state: Tensor | None = None,
        last_actions: Tensor | None = None,
    ) -> Tensor:
        """Return ``[..., n_agents, num_actions]``. ``COMALoss`` makes ``other_actions``."""
        everyone = flattened(self, "the observation", observation, self.observation_shape)

        def for_each(x: Tensor) -> Tensor:
            return x.unsqueeze(-2).expand(*observation.shape[:-1], -1)

        inputs = [for_each(everyone)] if self.all_observations else []
        inputs += [] if state is None else [for_each(state)]
        inputs += [observation] if self.own_observation else []
        inputs += [numbers_of(observation), other_actions]
        if last_actions is not None:
            inputs.append(for_each(flattened(self, "the last actions", last_actions, self.action_shape)))
        values: Tensor = self.layers(torch.cat(inputs, -1))
        return values
