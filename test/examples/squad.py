"""Gymnasium tasks for teams, with the ways of SMAClite and with actions that have parts."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


class Squad(gymnasium.Env):
    """Three unlike agents each see a cue, and the team earns 1 for each that names it. The end comes at step 2 or 3.

    The first agent's mask is longer than its action space. The battle is won if all are right at the last step.
    """

    action_space = Tuple([Discrete(2), Discrete(4), Discrete(2)])
    observation_space = Tuple([Discrete(3), Dict(cue=Discrete(3), far=Box(0, 1, (2,))), Box(0, 1, (1,))])

    def __init__(self, own_rewards=False):
        self.own_rewards = own_rewards

    def seen(self):
        self.cues = [int(self.np_random.integers(size)) for size in (3, 3, 2)]
        return self.cues[0], {"cue": self.cues[1], "far": np.ones(2, np.float32)}, np.float32([self.cues[2]])

    def get_state(self):
        return np.float32([self.time, self.length])

    def get_avail_actions(self):
        return [np.arange(3) != (self.cues[0] + 1) % 3, [1, 1, 1, 0], [1, 1]]

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.length = 0, self.np_random.integers(2, 4)
        return self.seen(), {}

    def step(self, actions):
        assert self.time < self.length and all(type(one) is int for one in actions)
        assert all(mask[one] for mask, one in zip(self.get_avail_actions(), actions, strict=True))
        right = [float(a == cue) for a, cue in zip(actions, self.cues, strict=True)]
        self.time += 1
        is_over = bool(self.time == self.length)
        info = {"battle_won": all(right), "map": "text"} if is_over else {}
        return self.seen(), right if self.own_rewards else sum(right), is_over, False, info


class Crane(gymnasium.Env):
    """One step, which earns up to 1 for each of the five parts of its action. With ``agents`` it is a team's task."""

    one = Dict(arm=MultiDiscrete([3, 2], start=[-1, 5]), grip=Tuple([MultiBinary(1), Box(0, 4, (1,))]), on=Discrete(2))

    def __init__(self, agents=0):
        self.agents, seen = agents, Dict(cue=Discrete(2), load=Box(0, 1, (1,)))
        self.action_space, self.observation_space = (Tuple([x] * agents) if agents else x for x in (self.one, seen))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"cue": int(self.np_random.integers(2)), "load": np.zeros(1, np.float32)}
        return (self.seen,) * self.agents or self.seen, {}

    def earns(self, action):
        assert self.one.contains(action)
        (switch,), (force,) = action["grip"]
        return (action["arm"] == [-1, 6]).sum() + switch + (action["on"] == self.seen["cue"]) + 1 - abs(force - 3) / 3

    def step(self, action):
        reward = [self.earns(one) for one in action] if self.agents else self.earns(action)
        return (self.seen,) * self.agents or self.seen, reward, True, False, {}


gymnasium.register("Squad-v0", Squad)
gymnasium.register("Crane-v0", Crane, disable_env_checker=True)
