"""Games of one step, in which two agents get the same payoff. Each is a PettingZoo parallel environment."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

Observations = dict[str, np.ndarray]


class MatrixGame(ParallelEnv):
    metadata = {"name": "matrix_game"}

    def __init__(self, payoff: Sequence[Sequence[float]]) -> None:
        self.payoff, self.possible_agents = payoff, ["agent_0", "agent_1"]
        self.observation_spaces = dict.fromkeys(self.possible_agents, Box(0, 1, (2,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, Discrete(len(payoff)))
        self._own_numbers = dict(zip(self.possible_agents, np.eye(2, dtype=np.float32), strict=True))

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Discrete:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: object = None) -> tuple[Observations, dict[str, dict]]:
        self.agents = list(self.possible_agents)
        return self._own_numbers, {agent: {} for agent in self.agents}

    def step(self, actions: Mapping[str, int]) -> tuple[Mapping[str, object], ...]:
        self.agents, payoff = [], self.payoff[actions["agent_0"]][actions["agent_1"]]
        return self._own_numbers, *[dict.fromkeys(self.possible_agents, one) for one in (payoff, True, False, {})]


# From Son et al., 2019: the best joint action lies among penalties.
penalties = partial(MatrixGame, [[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])
# From Kuba et al., 2022: exactly one agent should change its action.
clash = partial(MatrixGame, [[0, 2], [2, -1]])
