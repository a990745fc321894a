"""Implicit or conservative Q-learning from a Minari dataset.

python examples/offline.py [algorithm=iql|cql dataset=<id of a local Minari dataset> ...]

With no dataset it records one into the run folder: Pendulum, under a scripted controller that is often random.
"""

import os
import warnings
from dataclasses import dataclass

import gymnasium
import minari
import numpy as np
import torch
from gymnasium.vector.utils import batch_space, iterate
from harness import Options, Run, Trial, UsageError, launch, option, parts
from harness.run import run_folder
from minari.data_collector import EpisodeBuffer
from tensordict import TensorDict
from torchrl.envs import DoubleToFloat, GymWrapper, TransformedEnv
from torchrl.modules import ValueOperator

import rlcore
from rlcore.objectives import CQLLoss, IQLLoss, SoftUpdate


@dataclass
class Config(Options):
    algorithm: str = option("iql", choices=("iql", "cql"))
    dataset: str | None = None
    episodes: int = option(100, 1, 10_000)
    iterations: int = option(12, 1)
    updates: int = option(1000, 1)
    lr: float = option(1e-3, 0)


def swing_up(observation: np.ndarray) -> float:
    """Pump energy until the pendulum is near the top, then balance it."""
    cos, sin, speed = observation
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    return speed * (15 - 0.5 * speed**2 - 15 * cos)


def record(config: Config) -> str:
    os.environ["MINARI_DATASETS_PATH"] = str(run_folder() / "datasets")
    name, env, random = "pendulum/mixed-v0", gymnasium.make("Pendulum-v1"), np.random.default_rng(config.seed)
    episodes = []
    for index in range(config.episodes):
        observations, steps, noise = [env.reset(seed=config.seed + index)[0]], [], random.uniform(0.1, 1.0)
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


def environment(dataset: minari.MinariDataset, seed: int) -> TransformedEnv:
    """Return the one that the dataset names for evaluation, with its arguments, wrappers and time limit."""
    try:
        own = dataset.recover_environment(eval_env=True)
    except (ValueError, ImportError, gymnasium.error.Error) as error:
        raise UsageError(f"The environment of {dataset.id} cannot be built, to evaluate in: {error}") from None
    flat = gymnasium.wrappers.FlattenObservation(own)
    env = TransformedEnv(GymWrapper(flat, categorical_action_encoding=True), DoubleToFloat())
    env.set_seed(seed)
    return env


def train(config: Config) -> None:
    if config.dataset is not None and config.dataset not in minari.list_local_datasets():
        valid = ", ".join(minari.list_local_datasets()) or "none yet; fetch one with `minari download`"
        raise UsageError(f"dataset is {config.dataset}, which is not among the local ones: {valid}.")
    dataset = minari.load_dataset(config.dataset or record(config))
    env = environment(dataset, config.seed)
    data = torch.cat([transitions(episode, dataset.observation_space) for episode in dataset.iterate_episodes()])
    print(f"{len(data)} steps; the data's mean return is {data['next', 'reward'].sum() / len(dataset):.0f}")

    data["next", "reward"] /= float(data["next", "reward"].std()) or 1.0
    actor, critic = parts.squashed_gaussian_actor(env, 64), parts.action_critic(env, 64)
    if config.algorithm == "iql":
        value = ValueOperator(parts.mlp(data["observation"].shape[-1], 1, 64))
        loss = IQLLoss(actor, critic, value, expectile=0.7, temperature=10.0, loss_function="l2")
    else:
        loss = CQLLoss(actor, critic, num_random=4, min_q_weight=0.5, loss_function="l2")
    loss.make_value_estimator(gamma=0.95)
    learner = rlcore.Learner(loss, lr=config.lr, target_updater=SoftUpdate(loss, tau=0.02), compile=config.compile)

    trial = Trial(env, actor, steps=env.base_env.spec.max_episode_steps or 1000, episodes=10)
    run = Run(config, learner, config.iterations, trial)
    run.check(data[:1000])
    for _ in run:
        for _ in range(config.updates):
            metrics = learner.step(data[torch.randint(len(data), (128,))])
        run.log(0, metrics, **run.evaluate(every=1))


if __name__ == "__main__":
    launch(Config, train)
