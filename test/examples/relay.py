"""A PettingZoo parallel game with everything that mpe2's lack, and rewards that are easy to check by hand."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """runner_0 dies at step 2, runner_1 joins after step 1, and the time is up at ``length``.

    A runner earns 1 for naming its cue, and an illegal action is an error. The coach earns 1 for the action (1, 0).
    """

    metadata = {"name": "relay"}
    possible_agents = ["runner_0", "runner_1", "coach"]

    def __init__(self, length=4):
        self.length = length

    def observation_space(self, agent):
        if agent == "coach":
            return Box(0, 255, (2, 2), np.uint8)
        return Dict({"observation": Discrete(3), "action_mask": MultiBinary(3)})

    def action_space(self, agent):
        return MultiDiscrete([2, 3]) if agent == "coach" else Discrete(3, start=1)

    def seen(self, agents):
        self.cue = int(self.random.integers(3))
        runner = {"observation": self.cue, "action_mask": (np.arange(3) != (self.cue + 1) % 3).astype(np.int8)}
        return {one: np.full((2, 2), 51 * min(self.time, 5), np.uint8) if one == "coach" else runner for one in agents}

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.random = 0, ["runner_0", "coach"], np.random.default_rng(seed)
        return self.seen(self.agents), {one: {"note": "text"} for one in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(one == "coach" or x - 1 != (self.cue + 1) % 3 for one, x in actions.items())
        rewards = {one: float(list(x) == [1, 0] if one == "coach" else x - 1 == self.cue) for one, x in actions.items()}
        self.time += 1
        told = self.agents + ["runner_1"] * (self.time == 1)
        died = {one: one == "runner_0" and self.time == 2 for one in told}
        cut = dict.fromkeys(told, self.time == self.length)
        self.agents = [one for one in told if not (died[one] or cut[one])]
        return self.seen(told), {one: rewards.get(one, 0.0) for one in told}, died, cut, {one: {} for one in told}


parallel_env = Relay
