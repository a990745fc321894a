"""A GRU for a group of agents. torchrl's own recurrent modules have no dimension of agents."""

from __future__ import annotations

import torch
from tensordict import NestedKey
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.data import Composite, Unbounded
from torchrl.envs import EnvBase, TensorDictPrimer
from torchrl.modules import recurrent_mode


class AgentGRU(nn.Module):
    """Runs one step for the collector, and ``[batch, time, agents, features]`` from the first state for a loss."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.embed, self.gru = nn.Sequential(nn.Linear(inputs, width), nn.Tanh()), nn.GRU(width, width)

    def forward(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        x = self.embed(observation)
        steps, first = (x.transpose(0, 1), state[:, 0]) if recurrent_mode() else (x[None], state)
        states = self.gru(steps.flatten(1, -2), first.reshape(1, -1, first.shape[-1]))[0].view(steps.shape)
        states = states.transpose(0, 1) if recurrent_mode() else states[0]
        return x + states, states


class OwnGRUs(nn.ModuleList):
    """An ``AgentGRU`` for each agent."""

    def forward(self, observation: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        each = [gru(*own) for gru, *own in zip(self, observation.split(1, -2), state.split(1, -2), strict=True)]
        return torch.cat([features for features, _ in each], -2), torch.cat([states for _, states in each], -2)


def add_memory(
    env: EnvBase, group: str, width: int, is_shared: bool = True, reads: NestedKey | None = None
) -> TensorDictModule:
    """Return a module that writes ``(group, "features")``, and make ``env`` zero its state at each reset."""
    *agents, inputs = env.observation_spec[group, "observation"].shape
    state = Composite(
        {group: Composite(memory=Unbounded((*agents, width)), shape=agents)},
        shape=env.batch_size,
        device=env.device,
    )
    env.append_transform(TensorDictPrimer(state, expand_specs=False, reset_key="_reset"))
    gru = AgentGRU(inputs, width) if is_shared else OwnGRUs(AgentGRU(inputs, width) for _ in range(agents[-1]))
    writes = [(group, "features"), ("next", group, "memory")]
    return TensorDictModule(gru.to(env.device), [reads or (group, "observation"), (group, "memory")], writes)
