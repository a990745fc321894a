"""A small batched task for a team whose members come and go."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.nn.functional import one_hot
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

MEMBERS, TURNOVER = 6, 0.15


class Shifts(EnvBase):
    """With n members present, posts 0 to n - 1 are open. Each picks a post, and the team earns the share staffed.

    A member observes its own seniority, which is drawn for each episode and still shows while it is away. At each step
    each member joins or leaves with probability ``TURNOVER``, unless nobody would be left. The task never ends.
    """

    def __init__(self, count: int) -> None:
        super().__init__(batch_size=[count])
        team = (count, MEMBERS)
        seen = Composite(observation=Unbounded((*team, MEMBERS)), mask=Binary(shape=team, dtype=torch.bool), shape=team)
        self.observation_spec = Composite(agents=seen, shape=[count])
        self.action_spec = Composite(agents=Composite(action=Categorical(MEMBERS, team), shape=team), shape=[count])
        self.reward_spec = Unbounded((count, 1))

    def _state(self, seniority: Tensor, present: Tensor) -> TensorDict:
        agents = TensorDict(observation=seniority, mask=present, batch_size=present.shape)
        return TensorDict(agents=agents, batch_size=self.batch_size)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        seniority = one_hot(torch.rand(*self.batch_size, MEMBERS).argsort(-1)).float()
        team = torch.randint(1, 2**MEMBERS, (*self.batch_size, 1))  # The bits of any team but the empty one.
        return self._state(seniority, (team >> torch.arange(MEMBERS) & 1).bool())

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        agents = tensordict["agents"]
        present, size = agents["mask"], agents["mask"].sum(-1, keepdim=True)
        staffed = (one_hot(agents["action"], MEMBERS).bool() & present.unsqueeze(-1)).any(-2)
        reward = (staffed & (torch.arange(MEMBERS) < size)).sum(-1, keepdim=True) / size
        changed = present ^ (torch.rand(present.shape) < TURNOVER)
        state = self._state(agents["observation"].clone(), changed.where(changed.any(-1, keepdim=True), present))
        never = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        return state.update({"reward": reward, "done": never, "terminated": never.clone()})

    def _set_seed(self, seed: int | None) -> None:
        torch.manual_seed(seed or 0)


def by_rank(observation: Tensor, present: Tensor) -> Tensor:
    """A best policy, which earns 1 at every step: each member's post is the number of its juniors who are present."""
    seniority = observation.argmax(-1)
    return ((seniority.unsqueeze(-2) < seniority.unsqueeze(-1)) & present.unsqueeze(-2)).sum(-1)
