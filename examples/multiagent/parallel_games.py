"""Copies of a PettingZoo parallel environment as one batch.

torchrl's own wrapper holds one copy, and needs every agent from the first step on.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
import torch
from gymnasium import Space, spaces
from harness.options import UsageError
from pettingzoo import ParallelEnv
from tensordict import TensorDict, TensorDictBase
from torch.utils._pytree import tree_leaves
from torchrl.data import Binary, Bounded, Categorical, Composite, TensorSpec, Unbounded
from torchrl.envs import EnvBase

FLAGS = ("done", "terminated", "truncated")


def _action_spec(space: Space, team: tuple[int, int]) -> TensorSpec:
    if isinstance(space, spaces.Box) and space.is_bounded() and space.dtype.kind == "f":
        low, high = (torch.tensor(x.ravel()).float().expand(*team, -1) for x in (space.low, space.high))
        return Bounded(low, high, low.shape)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):  # Each combination is one action.
        return Categorical(int(np.prod(getattr(space, "nvec", None) if space.shape else space.n)), team)
    raise UsageError(f"The action space is {space}. Valid: Discrete, MultiDiscrete, or a Box of bounded floats.")


def _action(space: Space, chosen: np.ndarray) -> object:
    if isinstance(space, spaces.Box):
        return chosen.astype(space.dtype).reshape(space.shape).clip(space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return int(space.start + chosen)
    return space.start + np.reshape(np.unravel_index(chosen, space.nvec.ravel()), space.shape)


def _flat(space: Space, seen: object) -> np.ndarray:
    """Return an observation as a vector, with indices one-hot and pictures from 0 to 1."""
    if isinstance(space, spaces.Dict):
        return np.concatenate([_flat(part, seen[key]) for key, part in space.items() if key != "action_mask"])
    if isinstance(seen, Mapping):  # As in PettingZoo's tutorial, the space may leave out the action mask.
        seen = seen["observation"]
    is_picture = isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.flat[0] == 255
    return spaces.flatten(space, seen) / (255 if is_picture else 1)


def _legal(space: Space, mask: object) -> np.ndarray:
    """Return which of the actions, or of a MultiDiscrete's combinations, a game's mask allows."""
    sizes = np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else space.n)
    flat = np.concatenate([np.ravel(x) for x in tree_leaves(mask)]).astype(bool)  # The parts may be joined or apart.
    if len(flat) != sizes.sum():
        raise UsageError(f"An action_mask has {len(flat)} entries. Valid for {space}: {sizes.sum()}.")
    return reduce(np.logical_and.outer, np.split(flat, sizes.cumsum()[:-1])).ravel()


class ParallelGames(EnvBase):
    """Each group has an observation, a reward and flags for each agent, the ``mask`` of those that are present and,
    with discrete actions, an ``action_mask``. An episode ends when nobody goes on.
    """

    def __init__(self, games: Sequence[ParallelEnv], groups: Mapping[str, list[str]], seed: int, device: str) -> None:
        super().__init__(batch_size=[len(games)], device=device)
        self.games, self.group_map = games, groups
        self.first_actions = {}
        self._set_seed(seed)
        specs = seen, chosen, earned, ended = [Composite(shape=self.batch_size) for _ in range(4)]
        ended.update({name: Binary(shape=(len(games), 1), dtype=torch.bool) for name in FLAGS})
        for group, agents in groups.items():
            team, space = (len(games), len(agents)), games[0].observation_space(agents[0])
            for spec in specs:
                spec[group] = Composite(shape=team)
            seen[group, "observation"] = Unbounded((*team, len(_flat(space, space.sample()))))
            seen[group, "mask"] = Binary(shape=team, dtype=torch.bool)
            chosen[group, "action"] = action = _action_spec(games[0].action_space(agents[0]), team)
            if isinstance(action, Categorical):
                seen[group, "action_mask"] = Binary(shape=(*team, action.n), dtype=torch.bool)
            own = [games[0].action_space(agent) for agent in agents]
            if all(isinstance(one, spaces.Discrete) for one in own) and any(one.start for one in own):
                self.first_actions[group, "action"] = torch.tensor([one.start for one in own])
            earned[group, "reward"] = Unbounded((*team, 1))
            ended[group].update({name: Binary(shape=(*team, 1), dtype=torch.bool) for name in FLAGS})
        self.observation_spec, self.action_spec, self.reward_spec, self.done_spec = (x.to(device) for x in specs)
        self._places = {agent: (group, index) for group, agents in groups.items() for index, agent in enumerate(agents)}
        self._now = {key: x.cpu().numpy() for spec in (seen, earned, ended) for key, x in spec.zero().items(True, True)}

    def _set_seed(self, seed: int | None) -> None:
        self._seeds = np.random.default_rng(seed)

    def _see(self, row: int, observations: Mapping[str, object], infos: Mapping[str, Mapping[str, object]]) -> None:
        game, now = self.games[row], self._now
        for agent, (group, index) in self._places.items():
            seen = observations.get(agent)
            now[group, "observation"][row, index] = 0 if seen is None else _flat(game.observation_space(agent), seen)
            # Those whom the time limit stopped would have acted, and so belong to the bootstrap.
            stopped = not game.agents and now[group, "truncated"][row, index, 0] and seen is not None
            now[group, "mask"][row, index] = agent in game.agents or stopped
            if (group, "action_mask") in now:
                holder = seen if isinstance(seen, dict) and "action_mask" in seen else infos.get(agent, {})
                mask = holder.get("action_mask")
                legal = True if mask is None else _legal(game.action_space(agent), mask)
                now[group, "action_mask"][row, index] = legal if np.any(legal) else True

    def _state(self, spec: Composite) -> TensorDict:
        state = self.observation_spec.zero()
        keys = [*state.keys(True, True), *self.done_keys, *spec.keys(True, True)]
        return state.update({key: torch.tensor(self._now[key], device=self.device) for key in keys})

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        for row in range(len(self.games)) if chosen is None else chosen.nonzero()[:, 0].tolist():
            for values in self._now.values():
                values[row] = 0
            self._see(row, *self.games[row].reset(seed=int(self._seeds.integers(2**31))))
        return self._state(Composite())

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        now, chosen = self._now, {group: tensordict[group, "action"].numpy(force=True) for group in self.group_map}
        for row, game in enumerate(self.games):
            places = {agent: self._places[agent] for agent in game.agents}
            actions = {one: _action(game.action_space(one), chosen[g][row, i]) for one, (g, i) in places.items()}
            observations, rewards, terminations, truncations, infos = game.step(actions)
            for agent, (group, index) in self._places.items():
                now[group, "reward"][row, index] = rewards.get(agent, 0)
                if agent in terminations:  # Otherwise it has not joined, or keeps the flags with which it left.
                    died, cut = terminations[agent], truncations[agent] and not terminations[agent]
                    for name, flag in zip(FLAGS, (died or cut, died, cut), strict=True):
                        now[group, name][row, index] = flag
            # Some games leave those who have finished in their list of agents.
            over = all(terminations.get(one) or truncations.get(one) for one in game.agents)
            cut = any(x and not terminations[one] for one, x in truncations.items())
            for name, flag in zip(FLAGS, (over, over and not cut, over and cut), strict=True):
                now[name][row] = flag
            self._see(row, observations, infos)
        return self._state(self.full_reward_spec)

    def render(self, mode: str) -> np.ndarray:
        return self.games[0].render()
