"""The network of each agent of a team, with weights that they share or with their own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from rlcore.modules.layers import Device, check_shape, mlp, numbers_of


class _AgentNetwork(nn.Module):
    """Knows what an agent reads: its observation, then its last action, then its number."""

    def __init__(self, features: int, outputs: int, n_agents: int, agent_id: bool, last_action: bool) -> None:
        super().__init__()
        self.observation_shape = (n_agents, features)
        self.action_shape = (n_agents, outputs) if last_action else None
        self.agent_id = agent_id
        self.input_size = features + outputs * last_action + n_agents * agent_id

    def joined(self, observation: Tensor, last_action: Tensor | None) -> Tensor:
        check_shape(self, "the observation", observation, self.observation_shape)
        if (last_action is None) != (self.action_shape is None):
            fix = "Add its key to in_keys" if last_action is None else "Pass last_action=True, or leave its key out"
            raise ValueError(
                f"{type(self).__name__}: it got {'no' if last_action is None else 'a'} last action. {fix}."
            )
        inputs = [observation]
        if last_action is not None and self.action_shape is not None:
            check_shape(self, "the last action, which is one-hot,", last_action, self.action_shape)
            inputs.append(last_action.to(observation.dtype))
        return torch.cat([*inputs, numbers_of(observation)] if self.agent_id else inputs, -1)


class AgentMLP(_AgentNetwork):
    """An MLP for each agent, as in EPyMARL (Papoudakis et al., 2021)::

        y_i = MLP([observation_i, last_action_i, one_hot(i)])

    It serves as a Q-network, an actor or a critic. MAPPO's critic is one with ``centralized=True``.

    >>> AgentMLP(5, outputs=4, n_agents=3)(torch.zeros(7, 3, 5)).shape
    torch.Size([7, 3, 4])
    >>> AgentMLP(20, outputs=1, n_agents=3, centralized=True)(torch.zeros(7, 20)).shape
    torch.Size([7, 3, 1])

    Args:
        features: the size of an agent's observation, or with ``centralized`` of the state.
        outputs: how many numbers each agent gives, such as one for each action.
        n_agents: how many agents there are.
        num_cells: the widths of the hidden layers.
        agent_id: each agent also reads its number, one-hot.
        last_action: each agent also reads its last action: one-hot, and zeros at an episode's start.
        share_params: all agents have one set of weights.
        centralized: the input is one state, ``[..., features]``, which every agent reads.
        device: where the weights start.
    """

    def __init__(
        self,
        features: int,
        outputs: int,
        n_agents: int,
        *,
        num_cells: Sequence[int] = (64, 64),
        agent_id: bool = True,
        last_action: bool = False,
        share_params: bool = True,
        centralized: bool = False,
        device: Device = None,
    ) -> None:
        super().__init__(features, outputs, n_agents, agent_id, last_action)
        self.centralized = centralized
        count = 1 if share_params else n_agents
        self.agents = nn.ModuleList(mlp(self.input_size, outputs, num_cells, device) for _ in range(count))

    def forward(self, observation: Tensor, last_action: Tensor | None = None) -> Tensor:
        """Return ``[..., n_agents, outputs]`` from ``[..., n_agents, features]``."""
        if self.centralized:
            observation = observation.unsqueeze(-2).expand(*observation.shape[:-1], self.observation_shape[0], -1)
        x = self.joined(observation, last_action)
        if len(self.agents) == 1:
            shared: Tensor = self.agents[0](x)
            return shared
        return torch.stack([agent(own) for agent, own in zip(self.agents, x.unbind(-2), strict=True)], -2)


class _GRUAgent(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, device: Device) -> None:
        super().__init__()
        self.encode = nn.Linear(inputs, width, device=device)
        self.gru = nn.GRU(width, width, device=device)
        self.head = nn.Linear(width, outputs, device=device)

    def forward(self, steps: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take ``[time, ..., inputs]`` and the memory before it, ``[..., width]``."""
        x = self.encode(steps).relu()
        start = None if first is None else first.reshape(1, -1, x.shape[-1]).contiguous()
        memories = self.gru(x.flatten(1, -2), start)[0].view(x.shape)
        return self.head(memories), memories


class RecurrentAgent(_AgentNetwork):
    """A GRU for each agent, as in QMIX (Rashid et al., 2018) and EPyMARL::

        h_i = GRU(relu(W [observation_i, last_action_i, one_hot(i)] + b), h_i of the step before)
        y_i = V h_i + c

    A call is one step. In torchrl's recurrent mode, which a loss turns on, the dimension before the agents' is time,
    and the steps are one episode's. Write the new memory under "next", as here:

    >>> from tensordict import TensorDict
    >>> from tensordict.nn import TensorDictModule
    >>> agent = TensorDictModule(
    ...     RecurrentAgent(5, outputs=4, n_agents=3),
    ...     [("agents", "observation"), ("agents", "memory")],
    ...     [("agents", "action_value"), ("next", "agents", "memory")],
    ... )
    >>> step = agent(TensorDict({("agents", "observation"): torch.zeros(7, 3, 5)}, [7]))
    >>> step["agents", "action_value"].shape, step["next", "agents", "memory"].shape
    (torch.Size([7, 3, 4]), torch.Size([7, 3, 64]))

    Args:
        features: the size of an agent's observation.
        outputs: how many numbers each agent gives, such as one for each action.
        n_agents: how many agents there are.
        width: the size of an agent's memory.
        agent_id: each agent also reads its number, one-hot.
        last_action: each agent also reads its last action, the third input: one-hot, and zeros at an episode's start.
        share_params: all agents have one set of weights, the GRU's included.
        device: where the weights start.
    """

    def __init__(
        self,
        features: int,
        outputs: int,
        n_agents: int,
        *,
        width: int = 64,
        agent_id: bool = True,
        last_action: bool = False,
        share_params: bool = True,
        device: Device = None,
    ) -> None:
        super().__init__(features, outputs, n_agents, agent_id, last_action)
        self.memory_shape = (n_agents, width)
        count = 1 if share_params else n_agents
        self.agents = nn.ModuleList(_GRUAgent(self.input_size, width, outputs, device) for _ in range(count))

    def forward(
        self, observation: Tensor, memory: Tensor | None = None, last_action: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return ``[..., n_agents, outputs]`` and the new memory, ``[..., n_agents, width]``. ``None`` is zeros."""
        x = self.joined(observation, last_action)
        if memory is not None:
            check_shape(self, "the memory", memory, self.memory_shape)
        if not recurrent_mode():
            outputs, memories = self._through(x[None], memory)
            return outputs[0], memories[0]
        outputs, memories = self._through(x.movedim(-3, 0), None if memory is None else memory.select(-3, 0))
        return outputs.movedim(0, -3), memories.movedim(0, -3)

    def _through(self, steps: Tensor, first: Tensor | None) -> tuple[Tensor, Tensor]:
        if len(self.agents) == 1:
            shared: tuple[Tensor, Tensor] = self.agents[0](steps, first)
            return shared
        firsts = [None] * len(self.agents) if first is None else first.split(1, -2)
        each = [agent(*own) for agent, *own in zip(self.agents, steps.split(1, -2), firsts, strict=True)]
        return torch.cat([outputs for outputs, _ in each], -2), torch.cat([memories for _, memories in each], -2)
