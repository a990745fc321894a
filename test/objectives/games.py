"""Games of one step, and networks that are tables."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

OBSERVATION, ACTION = ("agents", "observation"), ("agents", "action")


class Table(nn.Module):
    """A row of parameters for each agent, whatever it observes."""

    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Parameter(torch.as_tensor(rows, dtype=torch.get_default_dtype()))

    def forward(self, observation):
        return self.rows.expand(*observation.shape[:-1], -1)


def writes(module, reads, name):
    return TensorDictModule(module, reads, [name])


def one_shot(actions, reward=None):
    """A batch of games that end after these joint actions."""
    size = actions.shape[:2]
    agents = TensorDict(observation=torch.eye(size[1]).expand(*size, -1), action=actions, batch_size=size)
    reward = torch.zeros(size[0]) if reward is None else reward
    ending = {"agents": agents.select("observation"), "reward": reward[:, None], "terminated": torch.ones(size[0], 1)}
    return TensorDict(agents=agents, next=ending, batch_size=size[:1])
