"""Implicit or conservative Q-learning from a Minari dataset.

python examples/offline.py [algorithm=iql|cql dataset=<id of a local Minari dataset> ...]

With no dataset it records one into the run folder: Pendulum, under a scripted controller that is often random.
"""

from dataclasses import dataclass

import recordings
import torch
from harness import Options, Run, Trial, launch, option, parts
from torchrl.modules import ValueOperator

import rlcore
from rlcore.objectives import CQLLoss, IQLLoss, SoftUpdate


@dataclass
class Config(Options):
    compile: bool = True  # The default run then ends sooner, also from an empty cache.
    algorithm: str = option("iql", choices=("iql", "cql"))
    dataset: str | None = None
    episodes: int = option(100, 1, 10_000)
    iterations: int = option(12, 1)
    updates: int = option(1000, 1)
    lr: float = option(1e-3, 0)


def train(config: Config) -> None:
    dataset, episodes = recordings.load(config.dataset, config.episodes, config.seed)
    env, data = recordings.environment(dataset, config.seed), torch.cat(episodes)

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
