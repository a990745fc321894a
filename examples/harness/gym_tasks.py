"""Copies of any Gymnasium task as one batched environment, and running statistics for what they give."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type

from harness import heads
from harness.options import UsageError, check_fits
from harness.trial import Outcomes, Trial

Policy = Callable[[TensorDictBase], TensorDictBase]
STEPS = 1000


def make_task(name: str, arguments: Mapping[str, object], pixels: bool = False) -> gymnasium.Env:
    """Return a task whose observation is a vector or an image."""
    if ":" in name and os.getcwd() not in sys.path:  # In module:Name-v0, the module may lie in the current folder.
        sys.path.append(os.getcwd())
    try:
        if name.startswith("MinAtar/") and "MinAtar/Breakout-v1" not in gymnasium.registry:
            importlib.import_module("minatar.gym").register_envs()
        if "mujoco" in str(getattr(gymnasium.registry.get(name), "entry_point", "")):
            # MuJoCo would repeat a warning for each copy, and leave a log file in the working directory.
            importlib.import_module("mujoco").set_mju_user_warning(warnings.warn)
        env = gymnasium.make(name, **arguments)
    except Exception as error:  # Each task has errors of its own for a wrong argument.
        raise UsageError(f"env is {name}, which Gymnasium cannot make: {type(error).__name__}: {error}") from None
    seen = env.observation_space
    if pixels and not (isinstance(seen, spaces.Box) and len(seen.shape) == 3):
        raise UsageError(f"env is {name}, which observes {seen}. Valid: images, as height x width x channels.")
    if not seen.is_np_flattenable:
        raise UsageError(f"env is {name}, which observes {seen}. Valid: spaces of a fixed size.")
    is_ready = pixels or (isinstance(seen, spaces.Box) and len(seen.shape) == 1)
    return env if is_ready else gymnasium.wrappers.FlattenObservation(env)


def picture_of(env: gymnasium.Env) -> np.ndarray:
    task = env.unwrapped
    if "rgb_array" not in task.metadata.get("render_modes", ()):
        raise UsageError("This task cannot be drawn. Valid: evaluate, export.")
    task.render_mode = "rgb_array"
    try:
        picture = task.render()
    except Exception as error:  # Each task's graphics library has errors of its own.
        raise UsageError(f"The task was not drawn: {error}. With no display, try xvfb-run -a.") from None
    if picture.dtype != np.uint8:  # MinAtar's has colours from 0 to 1, and one pixel for each cell.
        picture = (255 * picture).astype(np.uint8).repeat(24, 0).repeat(24, 1)
    return picture


def _is_chosen(key: NestedKey) -> bool:
    return key == "action" or "log_prob" in key if isinstance(key, str) else key[0] == "action"


class Copies(EnvBase):
    """``count`` copies of a task, stepped in turn in this process.

    An observation is an image as the task gives it, with ``pixels``. Otherwise it is a float32 vector, as
    ``gymnasium.spaces.flatten`` makes it: a Discrete is one-hot, and the parts of a Dict or a Tuple are joined.
    An action is an index from 0, or a vector, which is clipped to the task's bounds. With ``separate_heads`` it may
    have parts, each of which is one of those.
    """

    def __init__(
        self,
        name: str,
        count: int,
        seed: int,
        arguments: Mapping[str, object] | None = None,
        pixels: bool = False,
        separate_heads: bool = False,
    ) -> None:
        super().__init__(batch_size=[count])
        self._envs = [make_task(name, arguments or {}, pixels) for _ in range(count)]
        seen, self._space = self._envs[0].observation_space, self._envs[0].action_space
        self.time_limit: int | None = getattr(self._envs[0].spec, "max_episode_steps", None)
        self._heads = heads.heads_of(self._space)
        if "" not in self._heads and not separate_heads:
            raise UsageError(f"env is {name}, whose actions are {self._space}. Valid: Discrete, or a Box. Run ppo.py.")
        self.first_actions = heads.first_actions(self._heads, ("action",))
        self._dtype = seen.dtype if pixels else np.float32
        self._now, self._returns = np.zeros((count, *seen.shape), self._dtype), np.zeros(count)
        observation = Unbounded(self._now.shape, dtype=torch.from_numpy(self._now).dtype)
        self.observation_spec = Composite(observation=observation, shape=[count])
        self.reward_spec = Unbounded((count, 1))
        self.full_done_spec = Composite(
            {flag: Categorical(2, (count, 1), dtype=torch.bool) for flag in ("done", "terminated", "truncated")},
            shape=[count],
        )
        self.full_action_spec = Composite(action=heads.spec_of(self._heads, [count]), shape=[count])
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        # Runs with neighbouring seeds share no episode.
        for env, own in zip(self._envs, np.random.SeedSequence(seed).generate_state(len(self._envs)), strict=True):
            env.reset(seed=int(own))

    def _restart(self, which: np.ndarray | None = None) -> None:
        for index in range(len(self._envs)) if which is None else np.flatnonzero(which):
            self._now[index], self._returns[index] = self._envs[index].reset()[0], 0.0

    def _observe(self) -> TensorDict:
        return TensorDict({"observation": torch.tensor(self._now)}, self.batch_size)

    def _advance(self, action: Tensor | TensorDictBase) -> dict[str, np.ndarray]:
        """Step each copy and reset none, so that an episode's last observation is its own."""
        numbers = heads.as_numbers(action, list(self._heads), self.batch_size)
        actions = [heads.assembled(self._space, iter(own)) for own in numbers.tolist()]
        results = [env.step(one) for env, one in zip(self._envs, actions, strict=True)]
        observation, reward, terminated, truncated, _ = zip(*results, strict=True)
        self._now = np.array(observation, self._dtype)
        ends = np.array([terminated, truncated], bool).reshape(2, -1, 1)
        return {
            "observation": self._now.copy(),
            "reward": np.array(reward, np.float32).reshape(-1, 1),
            "terminated": ends[0],
            "truncated": ends[1],
            "done": ends.any(0),
        }

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDict:
        which = None if tensordict is None else tensordict.get("_reset", None)
        self._restart(None if which is None else which.numpy())
        return self._observe()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        return TensorDict(self._advance(tensordict["action"]), self.batch_size)

    def collect(self, policy: Policy, steps: int) -> Iterator[TensorDictBase]:
        """Yield batches of shape ``[copies, steps]`` for ever, as torchrl's collector does with ``RewardSum``.

        That collector's own work on a step takes longer than a light task's, so this one stays in NumPy.
        """
        check_fits("the number of steps in a batch", len(self._envs) * steps, 4 * steps * self._now.nbytes)
        self._restart()
        while True:
            now, after = [], []
            with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
                for _ in range(steps):
                    acted = policy(self._observe())
                    chosen = {key: x.numpy() for key, x in acted.items(True, True) if _is_chosen(key)}
                    now.append({"observation": self._now, **chosen})
                    result = self._advance(acted["action"])
                    self._returns += result["reward"][:, 0]
                    after.append({**result, "episode_reward": self._returns[:, None].astype(np.float32)})
                    self._restart(result["done"])
            first, second = ({key: np.stack([one[key] for one in rows], 1) for key in rows[0]} for rows in (now, after))
            yield TensorDict({**first, "next": second}, [len(self._envs), steps], names=[None, "time"])

    def first_returns(self, policy: Policy, steps: int) -> np.ndarray:
        """Return what each copy earns in one new episode, or in its first ``steps`` steps."""
        self._restart()
        returns, is_running = np.zeros(len(self._envs)), np.ones(len(self._envs), bool)
        for _ in range(steps):
            result = self._advance(policy(self._observe())["action"])
            returns += result["reward"][:, 0] * is_running
            is_running &= ~result["done"][:, 0]
            if not is_running.any():
                break
            self._restart(result["done"])
        return returns

    def render(self, mode: str = "rgb_array") -> np.ndarray:
        """Return a picture of the first copy."""
        return picture_of(self._envs[0])


@dataclass
class GymTrial(Trial):
    """A trial that stops when each copy has ended an episode. With ``samples``, its scores are of sampled actions.

    Without ``steps``, an episode runs to the task's time limit, or for ``STEPS`` if it has none.
    """

    env: Copies
    steps: int | None
    samples: bool = False

    def __post_init__(self) -> None:
        self._scored_steps = self.steps or self.env.time_limit or STEPS
        self.steps = self.steps or min(self._scored_steps, STEPS)  # A film is held in the memory.

    @torch.no_grad()
    def outcomes(self) -> Outcomes:
        acting = ExplorationType.RANDOM if self.samples else ExplorationType.DETERMINISTIC
        with set_exploration_type(acting), torch.random.fork_rng(devices=[]):
            returns = [self.env.first_returns(self.policy, self._scored_steps) for _ in range(self.episodes)]
        return {"eval_return": np.concatenate(returns).tolist()}
