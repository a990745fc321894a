"""MPO on Pendulum, from short sequences with Retrace or from single transitions.

python examples/mpo.py [estimator=retrace|td0 ...]
"""

from dataclasses import dataclass

import torch
from harness import Options, Run, Trial, episode_return, launch, option, parts
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

import rlcore
from rlcore.objectives import HardUpdate, MPOLoss


@dataclass
class Shared(Options):
    env: str = "Pendulum-v1"
    estimator: str = option("retrace", choices=("retrace", "td0"))
    sequence_length: int = option(4, 1, 1000)
    batch_size: int = option(32, 1, 25_000)
    lr: float = option(1e-3, 0)


@dataclass
class Config(Shared):
    compile: bool = True  # The default run then ends sooner, also from an empty cache.
    iterations: int = option(75, 1)
    frames_per_batch: int = option(200, 1, 100_000)
    updates: int = option(200, 1)


def make_learner(config: Shared, env: EnvBase) -> rlcore.Learner:
    loss = MPOLoss(
        parts.squashed_gaussian_actor(env, 64),
        parts.action_critic(env, 64),
        num_samples=10,
        epsilon_mean=0.02,
        epsilon_std=5e-4,
    )
    loss.make_value_estimator(config.estimator, gamma=0.98)
    networks = [parameter for name, parameter in loss.named_parameters() if name != "raw_duals"]
    optimizer = torch.optim.Adam(
        [{"params": networks}, {"params": [loss.raw_duals], "lr": 0.02}], lr=config.lr, fused=True
    )
    return rlcore.Learner(
        loss, optimizer, target_updater=HardUpdate(loss, value_network_update_interval=50), compile=config.compile
    )


def sequences(batch: TensorDictBase, length: int) -> TensorDictBase:
    """Cut consecutive steps into rows. A row may span the end of an episode: the estimator sees the flags."""
    kept = batch.select(
        "observation",
        "action",
        "action_log_prob",
        *[("next", name) for name in ("observation", "reward", "done", "terminated")],
    )
    return kept[: len(kept) // length * length].reshape(-1, length)


def train(config: Config) -> None:
    env, test_env = parts.gym_env(config.env, config.seed), parts.gym_env(config.env, config.seed + 1)
    learner = make_learner(config, env)
    actor, buffer = learner.loss.actor_network, parts.replay(25_000, config.batch_size)

    run = Run(config, learner, config.iterations, Trial(test_env, actor, steps=1000, episodes=10), buffer)
    for batch in run.batches(parts.collect(env, actor, max(config.frames_per_batch, config.sequence_length))):
        run.check(batch)
        buffer.extend(sequences(batch, config.sequence_length))
        metrics = learner.replay(buffer, config.updates)
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(every=25))


if __name__ == "__main__":
    launch(Config, train)
