"""Minari datasets for the examples that learn from them: a local one, or Pendulum under a scripted controller."""

import dataclasses
import os
import warnings

import gymnasium
import minari
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from harness import UsageError
from harness.gym_tasks import Copies
from harness.run import run_folder
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDict
from torchrl.envs import DoubleToFloat, GymWrapper, TransformedEnv


def swing_up(observation: np.ndarray) -> float:
    """Pump energy until the pendulum is near the top, then balance it."""
    cos, sin, speed = observation
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    return speed * (15 - 0.5 * speed**2 - 15 * cos)


def record(count: int, seed: int, expert: bool) -> str:
    """Record into the run folder. Unless the controller is the ``expert``, 10% to 100% of an episode is random."""
    os.environ["MINARI_DATASETS_PATH"] = str(run_folder() / "datasets")
    name = "pendulum/expert-v0" if expert else "pendulum/mixed-v0"
    env, random, episodes = gymnasium.make("Pendulum-v1"), np.random.default_rng(seed), []
    for index in range(count):
        observations, steps = [env.reset(seed=seed + index)[0]], []
        noise = 0.0 if expert else random.uniform(0.1, 1.0)
        while not steps or not steps[-1][-1]:
            torque = (
                random.uniform(-2, 2) if random.random() < noise else swing_up(observations[-1]) + random.normal(0, 0.3)
            )
            action = np.clip([torque], -1.95, 1.95).astype(np.float32)
            observation, *outcome, _ = env.step(action)
            observations.append(observation)
            steps.append((action, *outcome))
        columns = dict(
            zip(
                ("actions", "rewards", "terminations", "truncations"),
                map(np.array, zip(*steps, strict=True)),
                strict=True,
            )
        )
        episodes.append(EpisodeBuffer(id=index, observations=np.array(observations), **columns))
    if name in minari.list_local_datasets():
        minari.delete_dataset(name)
    with warnings.catch_warnings(action="ignore"):  # They ask for an author's name and address.
        minari.create_dataset_from_buffers(name, episodes, env=env, algorithm_name="scripted with noise")
    return name


def load(
    name: str | None, count: int, seed: int, expert: bool = False
) -> tuple[minari.MinariDataset, list[TensorDict]]:
    """Return the local dataset of this name, or else a new one of ``count`` episodes, and each episode's steps."""
    if name is not None and name not in minari.list_local_datasets():
        valid = ", ".join(minari.list_local_datasets()) or "none yet; fetch one with `minari download`"
        raise UsageError(f"dataset is {name}, which is not among the local ones: {valid}.")
    dataset = minari.load_dataset(name or record(count, seed, expert))
    episodes = [transitions(episode, dataset.observation_space) for episode in dataset.iterate_episodes()]
    mean = np.mean([float(episode["next", "reward"].sum()) for episode in episodes])
    print(f"{sum(map(len, episodes))} steps; the data's mean return is {mean:.0f}")
    return dataset, episodes


def transitions(episode: minari.EpisodeData, space: gymnasium.Space) -> TensorDict:
    steps = iterate(batch_space(space, len(episode) + 1), episode.observations)
    observations = torch.as_tensor(np.stack([gymnasium.spaces.flatten(space, x) for x in steps]), dtype=torch.float32)
    outcome = {
        "reward": episode.rewards.astype(np.float32),
        "terminated": episode.terminations,
        "truncated": episode.truncations,
    }
    ahead = {
        "observation": observations[1:],
        **{name: torch.as_tensor(x)[:, None] for name, x in outcome.items()},
    }
    action = torch.as_tensor(episode.actions, dtype=torch.float32)
    return TensorDict(observation=observations[:-1], action=action, next=ahead, batch_size=[len(action)])


def recover(dataset: minari.MinariDataset) -> gymnasium.Env:
    """Return the task that the dataset names for evaluation, with its arguments, wrappers and time limit."""
    try:
        return dataset.recover_environment(eval_env=True)
    except (ValueError, ImportError, gymnasium.error.Error) as error:
        raise UsageError(f"The environment of {dataset.id} cannot be built, to evaluate in: {error}") from None


def environment(dataset: minari.MinariDataset, seed: int) -> TransformedEnv:
    flat = gymnasium.wrappers.FlattenObservation(recover(dataset))
    env = TransformedEnv(GymWrapper(flat, categorical_action_encoding=True), DoubleToFloat())
    env.set_seed(seed)
    return env


def copies(dataset: minari.MinariDataset, count: int, seed: int) -> Copies:
    """Return ``count`` copies of the dataset's task."""
    task, name = recover(dataset), "Recorded-v0"
    space = task.action_space
    if not (isinstance(space, gymnasium.spaces.Box) and space.is_bounded() and len(space.shape) == 1):
        raise UsageError(f"dataset is {dataset.id}, whose actions are {space}. Valid: a vector with bounds.")
    gymnasium.registry[name] = dataclasses.replace(task.spec, id=name)
    return Copies(name, count, seed)
