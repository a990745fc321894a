"""A GRU for a group of agents. torchrl's own recurrent modules have no dimension of agents."""

from __future__ import annotations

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


def add_memory(env: EnvBase, group: str, width: int) -> TensorDictModule:
    """Return a module that writes ``(group, "features")``, and make ``env`` zero its state at each reset."""
    *agents, inputs = env.observation_spec[group, "observation"].shape
    state = Composite(
        {group: Composite(memory=Unbounded((*agents, width)), shape=agents)},
        shape=env.batch_size,
        device=env.device,
    )
    env.append_transform(TensorDictPrimer(state, expand_specs=False, reset_key="_reset"))
    reads, writes = (
        [(group, "observation"), (group, "memory")],
        [(group, "features"), ("next", group, "memory")],
    )
    return TensorDictModule(AgentGRU(inputs, width).to(env.device), reads, writes)
