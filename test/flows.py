"""The policies of flow Q-learning: torchrl's, or where it is too old to have them, the least that stands in."""

import torch
from peers import has
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl import modules as rl

STEPS = 3  # Of Euler's method.


class StandIn(nn.Module):
    def __init__(self, low, high):
        super().__init__()
        self.action_dim = 2
        self.register_buffer("low", torch.as_tensor(low))
        self.register_buffer("high", torch.as_tensor(high))

    def start(self, observation, noise):
        return torch.randn_like(observation[..., :2]) if noise is None else noise

    def clipped(self, action):
        return action.clamp(self.low.to(action), self.high.to(action))


class Flow(StandIn):
    def __init__(self, network, low, high):
        super().__init__(low, high)
        self.velocity_network = network

    def velocity(self, observation, action, time):
        return self.velocity_network(torch.cat([observation, action, time], -1))

    def forward(self, observation, noise=None):
        action = self.start(observation, noise)
        for step in range(STEPS):
            action = action + self.velocity(observation, action, torch.full_like(action[..., :1], step / STEPS)) / STEPS
        return self.clipped(action)


class OneStep(StandIn):
    def __init__(self, network, low, high):
        super().__init__(low, high)
        self.network = network

    def forward(self, observation, noise=None, *, clamp=True):
        action = self.network(torch.cat([observation, self.start(observation, noise)], -1))
        return self.clipped(action) if clamp else action


def _keys(group, reads):
    *inputs, action = [name if group is None else (group, name) for name in (reads, "noise", "action")]
    return {"in_keys": inputs, "out_keys": [action]}


def flow_policy(group=None, low=-1.0, high=1.0, reads="observation", network=None):
    network = network or rl.MLP(6, 2, num_cells=[16])
    if has("torchrl 0.15"):
        return rl.FlowMatchingPolicy(network, 2, STEPS, low=low, high=high, **_keys(group, reads))
    return TensorDictModule(Flow(network, low, high), **_keys(group, reads))


def one_step_policy(group=None, low=-1.0, high=1.0, reads="observation", network=None):
    network = network or rl.MLP(5, 2, num_cells=[16])
    if has("torchrl 0.15"):
        return rl.OneStepPolicy(network, 2, low=low, high=high, **_keys(group, reads))
    return TensorDictModule(OneStep(network, low, high), **_keys(group, reads))
