"""One copy of a PettingZoo or Gymnasium task, which writes what it shows into a row of arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from numbers import Real

import gymnasium
import numpy as np
from gymnasium import spaces
from harness.gym_tasks import picture_of
from harness.options import UsageError
from pettingzoo import ParallelEnv
from roster import FLAGS, Arrays, Moves, Roster, flat

Numbers = dict[str, float]


def _numbers(info: Mapping[str, object]) -> Numbers:
    return {str(name): float(x) for name, x in info.items() if isinstance(x, Real | np.bool_)}


def _mask_in(seen: object, info: object) -> object:
    holder = seen if isinstance(seen, Mapping) and "action_mask" in seen else info
    return holder.get("action_mask") if isinstance(holder, Mapping) else None


def _size(space: gymnasium.Space) -> int:
    if not space.is_np_flattenable:
        raise UsageError(f"An agent observes {space}. Valid: spaces of a fixed size.")
    return len(flat(space, space.sample()))


def _state_size(task: object) -> int:
    """Return the size of a global state that is a vector. SMAC's is get_state(), and PettingZoo's state()."""
    with contextlib.suppress(NotImplementedError):
        state = _state(task)
        return len(state) if np.ndim(state) == 1 else 0
    return 0


def _state(task: object) -> np.ndarray | None:
    method = getattr(task, "get_state", None) or getattr(task, "state", None)
    return method() if callable(method) else None


class ZooGame:
    """A PettingZoo parallel environment, whose agents may join and leave. An episode ends when nobody goes on."""

    def __init__(self, env: ParallelEnv, roster: Roster, now: Arrays) -> None:
        self.env, self.roster, self.now = env, roster, now
        self.places = {agent: place for place, agent in enumerate(env.possible_agents)}
        self.infos: Mapping[str, Mapping[str, object]] = {}

    @staticmethod
    def describe(env: ParallelEnv, groups: Mapping[str, Sequence[str]], separate: bool) -> Roster:
        agents = list(env.possible_agents)
        env.reset(seed=0)
        return Roster(
            {name: [agents.index(one) for one in members] for name, members in groups.items()},
            [_size(env.observation_space(one)) for one in agents],
            [Moves(env.action_space(one), separate) for one in agents],
            _state_size(env),
            has_masks=True,
            come_and_go=True,
        )

    def _see(self, observations: Mapping[str, object], infos: Mapping[str, Mapping[str, object]]) -> None:
        env, now, self.infos = self.env, self.now, infos
        for agent, place in self.places.items():
            seen, moves = observations.get(agent), self.roster.moves[place]
            vector = 0 if seen is None else flat(env.observation_space(agent), seen)
            now["observation"][place, : self.roster.features[place]] = vector
            # Those whom the time limit stopped would have acted, and so belong to the bootstrap.
            stopped = not env.agents and now["own_truncated"][place] and seen is not None
            now["mask"][place] = agent in env.agents or stopped
            now["action_mask"][place, : moves.choices] = moves.legal(_mask_in(seen, infos.get(agent)))
        if self.roster.state:
            now["state"][:] = _state(env)

    def reset(self, seed: int) -> None:
        self._see(*self.env.reset(seed=seed))

    def step(self, actions: list[list[float]]) -> None:
        env, now = self.env, self.now
        chosen = {one: self.roster.moves[self.places[one]].action(actions[self.places[one]]) for one in env.agents}
        observations, rewards, terminations, truncations, infos = env.step(chosen)
        for agent, place in self.places.items():
            now["reward"][place] = rewards.get(agent, 0)
            if agent in terminations:  # Otherwise it has not joined, or keeps the flags with which it left.
                died, cut = terminations[agent], truncations[agent] and not terminations[agent]
                for name, flag in zip(FLAGS, (died or cut, died, cut), strict=True):
                    now[f"own_{name}"][place] = flag
        # Some games leave those who have finished in their list of agents.
        over = all(terminations.get(one) or truncations.get(one) for one in env.agents)
        cut = any(x and not terminations[one] for one, x in truncations.items())
        now["terminated"][0], now["truncated"][0] = over and not cut, over and cut
        self._see(observations, infos)

    def numbers(self) -> Numbers:
        """Return the numbers in the latest infos, each as a mean over the agents that have it."""
        each = [_numbers(info) for info in self.infos.values() if isinstance(info, Mapping)]
        return {name: float(np.mean([one[name] for one in each if name in one])) for own in each for name in own}

    def render(self) -> np.ndarray:
        return self.env.render()


class TupleGame:
    """A Gymnasium task whose spaces are tuples with an entry for each agent, as in EPyMARL. All are one team."""

    def __init__(self, env: gymnasium.Env, roster: Roster, now: Arrays) -> None:
        self.env, self.task, self.roster, self.now = env, env.unwrapped, roster, now
        self.spaces = list(env.observation_space)
        self.info: Mapping[str, object] = {}

    @staticmethod
    def describe(env: gymnasium.Env, separate: bool) -> Roster:
        seen, chosen = env.observation_space, env.action_space
        if not (isinstance(seen, Sequence) and isinstance(chosen, Sequence) and len(seen) == len(chosen)):
            raise UsageError(
                f"The task observes {seen} and takes {chosen}. Valid: two Tuples with a space for each agent. "
                "For one agent, run ppo.py."
            )
        masks = _masks_of(env.unwrapped, *env.reset(seed=0))
        # In SMAClite a healer's space is too small. Its mask says which actions there are.
        chosen = [
            spaces.Discrete(max(space.n, len(mask)), start=space.start)
            if isinstance(space, spaces.Discrete) and mask is not None
            else space
            for space, mask in zip(chosen, masks, strict=True)
        ]
        roster = Roster(
            {"agents": list(range(len(seen)))},
            [_size(space) for space in seen],
            [Moves(space, separate) for space in chosen],
            _state_size(env.unwrapped),
            has_masks=any(mask is not None for mask in masks),
        )
        first = [moves.action(_first_legal(moves, mask)) for moves, mask in zip(roster.moves, masks, strict=True)]
        roster.has_one_reward = np.ndim(env.step(tuple(first))[1]) == 0
        return roster

    def _see(self, observations: Sequence[object], info: Mapping[str, object]) -> None:
        now, roster, self.info = self.now, self.roster, info
        for row, size, space, seen in zip(now["observation"], roster.features, self.spaces, observations, strict=True):
            row[:size] = flat(space, seen)
        if roster.has_masks:
            masks = _masks_of(self.task, observations, info)
            for row, moves, mask in zip(now["action_mask"], roster.moves, masks, strict=True):
                row[: moves.choices] = moves.legal(mask)
        if roster.state:
            now["state"][:] = _state(self.task)

    def reset(self, seed: int) -> None:
        self._see(*self.env.reset(seed=seed))

    def step(self, actions: list[list[float]]) -> None:
        chosen = tuple([moves.action(own) for moves, own in zip(self.roster.moves, actions, strict=True)])
        observations, reward, terminated, truncated, info = self.env.step(chosen)
        self.now["reward"][:] = reward
        if type(terminated) is not bool or type(truncated) is not bool:  # Some tasks have flags for each agent.
            terminated, truncated = np.all(terminated), np.all(np.logical_or(terminated, truncated))
        self.now["terminated"][0], self.now["truncated"][0] = terminated, truncated and not terminated
        self._see(observations, info)

    def numbers(self) -> Numbers:
        """Return the numbers in the latest info."""
        return _numbers(self.info)

    def render(self) -> np.ndarray:
        return picture_of(self.env)


def _masks_of(task: object, observations: Sequence[object], info: Mapping[str, object]) -> Sequence[object]:
    """Return each agent's action mask or None: from SMAC's method, from the info, or from its observation."""
    if hasattr(task, "get_avail_actions"):
        return task.get_avail_actions()
    return info["action_mask"] if "action_mask" in info else [_mask_in(seen, None) for seen in observations]


def _first_legal(moves: Moves, mask: object) -> list[float]:
    legal = moves.legal(mask)
    if moves.kind == "index":
        return [legal.argmax()]
    choices = iter(np.split(legal, np.cumsum(moves.sizes)))
    each = [
        [0] * head.low.size if isinstance(head, spaces.Box) else [next(choices).argmax()]
        for head in moves.heads.values()
    ]
    return [number for numbers in each for number in numbers]
