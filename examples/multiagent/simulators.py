"""Copies of a team's task that step together, and show what happened as arrays."""

from __future__ import annotations

import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import gymnasium
import numpy as np
import torch
from players import Numbers, TupleGame, ZooGame
from roster import Arrays, Roster

if TYPE_CHECKING:
    from vmas.simulator.environment import Environment

MakeGame = Callable[[Roster, Arrays], ZooGame | TupleGame]


@dataclass
class Rules:
    """What the scripts lay over a task.

    Attributes:
        max_steps: where an episode is cut.
        team_reward: "own", or each agent gets its group's "sum" or "mean".
        bootstraps_at_limit: an end at ``max_steps`` is a time limit, also if the task calls it a termination.
    """

    max_steps: int
    team_reward: str
    bootstraps_at_limit: bool = False


class Simulators:
    """A copy whose episode has ended waits for its reset. A subclass writes ``start``, ``advance`` and ``render``.

    Attributes:
        now: what the copies show, as ``Roster.arrays`` lays it out. Each step writes over it.
        endings: for each copy, the numbers in the info with which its episodes ended.
    """

    def __init__(self, roster: Roster, rules: Rules, copies: int, seed: int) -> None:
        self.roster, self.rules, self.copies, self.now = roster, rules, copies, roster.arrays(copies)
        self.endings: list[list[Numbers]] = [[] for _ in range(copies)]
        self._seeds, self._steps = np.random.default_rng(seed), np.zeros((copies, 1), int)

    def start(self, rows: list[int], seeds: list[int]) -> None:
        """Begin an episode in these copies."""
        raise NotImplementedError

    def advance(self, rows: list[int], actions: np.ndarray) -> None:
        """Step these copies, and write their observations, rewards, ``terminated`` and ``truncated``."""
        raise NotImplementedError

    def numbers(self, row: int) -> Numbers:
        """Return the numbers in a copy's latest info."""
        return {}

    def render(self) -> np.ndarray:
        """Return a picture of the first copy."""
        raise NotImplementedError

    def reset(self, rows: list[int] | None = None) -> None:
        rows = list(range(self.copies)) if rows is None else rows
        for values in (*self.now.values(), self._steps):
            values[rows] = 0
        self.start(rows, self._seeds.integers(2**31, size=len(rows)).tolist())

    def step(self, actions: np.ndarray) -> None:
        """Take ``[copies, agents, roster.width]``."""
        now, is_running = self.now, ~self.now["done"]
        self.advance(np.flatnonzero(is_running).tolist(), actions)
        self._steps += is_running
        is_at_limit = self._steps >= self.rules.max_steps
        if self.rules.bootstraps_at_limit:
            now["terminated"] &= ~is_at_limit
        now["truncated"] |= is_at_limit & ~now["terminated"]
        now["done"] |= now["terminated"] | now["truncated"]
        now["reward"] *= is_running
        if self.rules.team_reward != "own" and not self.roster.has_one_reward:
            for places in self.roster.groups.values():
                total = now["reward"][:, places].sum(1, keepdims=True)
                now["reward"][:, places] = total / len(places) if self.rules.team_reward == "mean" else total
        for row in np.flatnonzero(now["done"] & is_running):
            self.endings[row].append(self.numbers(row))

    def take_endings(self) -> list[list[Numbers]]:
        endings, self.endings = self.endings, [[] for _ in range(self.copies)]
        return endings


class InTurn(Simulators):
    """Steps one game after the other, in this process."""

    def __init__(self, make: MakeGame, roster: Roster, rules: Rules, copies: int, seed: int) -> None:
        super().__init__(roster, rules, copies, seed)
        self._games = [make(roster, {name: x[row] for name, x in self.now.items()}) for row in range(copies)]

    def start(self, rows: list[int], seeds: list[int]) -> None:
        for row, seed in zip(rows, seeds, strict=True):
            self._games[row].reset(seed)

    def advance(self, rows: list[int], actions: np.ndarray) -> None:
        numbers = actions.tolist()
        for row in rows:
            self._games[row].step(numbers[row])

    def numbers(self, row: int) -> Numbers:
        return self._games[row].numbers()

    def render(self) -> np.ndarray:
        return self._games[0].render()


class _Share(gymnasium.Env):
    """One process's copies. Gymnasium only carries the calls, so its spaces say nothing."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, make: Callable[[int], InTurn], places: list[int]) -> None:
        self._make, self._places = make, {row: own for own, row in enumerate(places)}

    def build(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # After Ctrl-C the run finishes its iteration.
        self._games = self._make(len(self._places))

    def play(self, rows: list[int], seeds: list[int] | None, actions: np.ndarray | None) -> tuple[object, ...]:
        """Reset or step those of the rows that are here, and return them, their arrays and their numbers."""
        games, here = self._games, [row for row in rows if row in self._places]
        own = [self._places[row] for row in here]
        if seeds is None:
            games.advance(own, actions[list(self._places)])
        else:
            for values in games.now.values():
                values[own] = 0
            games.start(own, [seeds[rows.index(row)] for row in here])
        return here, {name: x[own] for name, x in games.now.items()}, [games.numbers(row) for row in own]

    def picture(self) -> np.ndarray | None:
        return self._games.render() if 0 in self._places else None


class InProcesses(Simulators):
    """Shares the games out among processes. Their episodes are those of ``InTurn``."""

    def __init__(self, make: MakeGame, roster: Roster, rules: Rules, copies: int, seed: int, processes: int) -> None:
        super().__init__(roster, rules, copies, seed)
        share, processes = partial(InTurn, make, roster, rules, seed=seed), min(processes, copies)
        shares = [partial(_Share, share, list(range(first, copies, processes))) for first in range(processes)]
        start = "fork" if sys.platform == "linux" else None  # A process that starts afresh imports torch again.
        self._workers = gymnasium.vector.AsyncVectorEnv(shares, shared_memory=False, context=start)
        self._workers.call("build")
        self._numbers: dict[int, Numbers] = {}

    def _play(self, rows: list[int], seeds: list[int] | None, actions: np.ndarray | None) -> None:
        for here, arrays, numbers in self._workers.call("play", rows, seeds, actions):
            self._numbers.update(zip(here, numbers, strict=True))
            for name, values in arrays.items():
                self.now[name][here] = values

    def start(self, rows: list[int], seeds: list[int]) -> None:
        self._play(rows, seeds, None)

    def advance(self, rows: list[int], actions: np.ndarray) -> None:
        self._play(rows, None, actions)

    def numbers(self, row: int) -> Numbers:
        return self._numbers[row]

    def render(self) -> np.ndarray:
        return self._workers.call("picture")[0]


class InVmas(Simulators):
    """VMAS's own batch of copies, on the CPU."""

    def __init__(
        self, make: Callable[[int, int], Environment], roster: Roster, rules: Rules, copies: int, seed: int
    ) -> None:
        super().__init__(roster, rules, copies, seed)
        self._env = make(copies, seed)

    def _see(self, rows: list[int], observations: list[torch.Tensor]) -> None:
        for place, (seen, moves) in enumerate(zip(observations, self.roster.moves, strict=True)):
            self.now["observation"][rows, place, : seen.shape[1]] = seen.numpy()[rows]
            self.now["action_mask"][rows, place, : moves.choices] = True

    def start(self, rows: list[int], seeds: list[int]) -> None:
        latest = [self._env.reset()] if len(rows) == self.copies else [self._env.reset_at(row) for row in rows]
        self._see(rows, latest[-1])

    def advance(self, rows: list[int], actions: np.ndarray) -> None:
        chosen = []
        for numbers, moves in zip(actions.swapaxes(0, 1), self.roster.moves, strict=True):
            own = numbers[:, : moves.width]
            chosen.append(torch.tensor(own.clip(moves.space.low, moves.space.high) if moves.kind == "vector" else own))
        observations, rewards, ended, _ = self._env.step([x.float() for x in chosen])
        self.now["reward"][:] = torch.stack(rewards, 1).numpy()
        self.now["terminated"][rows, 0] = ended.numpy()[rows]
        self._see(rows, observations)

    def render(self) -> np.ndarray:
        return self._env.render(mode="rgb_array")
