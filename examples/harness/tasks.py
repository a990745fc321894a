"""Two small batched environments that run in seconds."""

from __future__ import annotations

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class _Batched(EnvBase):
    def __init__(self, count: int, observations: int) -> None:
        super().__init__(batch_size=[count])
        self.observation_spec = Composite(observation=Unbounded((count, observations)), shape=[count])
        self.reward_spec = Unbounded((count, 1))

    def _restarting(self, tensordict: TensorDictBase | None) -> torch.Tensor:
        everyone = torch.ones(*self.batch_size, 1, dtype=torch.bool)
        return everyone if tensordict is None else tensordict.get("_reset", everyone)

    def _set_seed(self, seed: int | None) -> None:
        torch.manual_seed(seed or 0)


class Recall(_Batched):
    """A cue of -1 or 1 shows at the first step only. When asked, 3 to 8 steps later, the right answer earns 1.

    Without memory the best mean return is 0.5.
    """

    def __init__(self, count: int) -> None:
        super().__init__(count, observations=2)
        self.action_spec = Categorical(2, (count,))
        self.cue, self.wait = torch.zeros(2, count, 1, dtype=torch.long)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        restarting = self._restarting(tensordict)
        self.cue = torch.where(restarting, torch.randint_like(self.cue, 2), self.cue)
        self.wait = torch.where(restarting, torch.randint_like(self.wait, 3, 9), self.wait)
        return TensorDict(observation=torch.cat([2.0 * self.cue - 1, 0.0 * self.cue], -1), batch_size=self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        asked, self.wait = self.wait == 0, self.wait - 1
        reward = (asked & (tensordict["action"].unsqueeze(-1) == self.cue)).float()
        observation = torch.cat([0.0 * self.cue, (self.wait == 0).float()], -1)
        return TensorDict(
            observation=observation,
            reward=reward,
            done=asked,
            terminated=asked.clone(),
            batch_size=self.batch_size,
        )


class Reach(_Batched):
    """A point in the plane is pushed by the action, and earns 1 less its distance from the origin. It never ends."""

    def __init__(self, count: int) -> None:
        super().__init__(count, observations=2)
        self.action_spec = Bounded(-1.0, 1.0, (count, 2))

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        return TensorDict(observation=torch.rand(*self.batch_size, 2) * 2 - 1, batch_size=self.batch_size)

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        position = (tensordict["observation"] + 0.2 * tensordict["action"]).clamp(-1.5, 1.5)
        never = torch.zeros(*self.batch_size, 1, dtype=torch.bool)
        reward = 1 - position.norm(dim=-1, keepdim=True)
        return TensorDict(
            observation=position,
            reward=reward,
            done=never,
            terminated=never.clone(),
            batch_size=self.batch_size,
        )
