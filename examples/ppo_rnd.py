"""PPO with random network distillation (Burda et al., 2018): a bonus for new states, where rewards are rare.

python examples/ppo_rnd.py [bonus_coeff=0 env=MountainCar-v0 ...]

A predictor learns to copy a fixed random network on the states that the policy visits. Its error is the bonus.
"""

from dataclasses import dataclass, field
from typing import Any

import gymnasium
import torch
from harness import Options, Run, episode_return, launch, option, parts
from harness.gym_tasks import Copies, GymTrial
from ppo import mlp, networks
from torch import nn

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import ClipPPOLoss, CombinedLoss, RNDLoss

# FrozenLake with a long way from S round the holes, which end the episode. The only reward is 1, at G.
LAKE = [
    "SFFFFFFF",
    "FFFFFFFF",
    "HHHHHHFF",
    "FFFFFFFF",
    "FFFFFFFF",
    "FFHHHHHH",
    "FFFFFFFF",
    "FFFFFFFG",
]
gymnasium.register(
    "WindingLake-v0",
    "gymnasium.envs.toy_text:FrozenLakeEnv",
    max_episode_steps=100,
    kwargs={"desc": LAKE, "is_slippery": False},
)


@dataclass
class Config(Options):
    env: str = "WindingLake-v0"
    env_arguments: dict[str, Any] = field(default_factory=dict)
    bonus_coeff: float = option(0.1, 0)  # With 0 this is plain PPO.
    envs: int = option(32, 1, 1024)
    steps: int = option(100, 1, 10_000)  # of each environment in an iteration
    iterations: int = option(120, 1, 10**7)
    width: int = option(64, 1, 4096)
    epochs: int = option(4, 1, 1000)
    minibatch_size: int = option(256, 1, 10**6)
    lr: float = option(2e-3, 0)
    gamma: float = option(0.99, 0, 1)
    entropy_coeff: float = option(0.01, 0)
    eval_interval: int = option(10, 0)
    eval_episodes: int = option(10, 1, 1024)
    eval_steps: int | None = option(None, 1, 10**6)  # By default the task's time limit, or else 1,000.


def train(config: Config) -> None:
    env = Copies(config.env, config.envs, config.seed, config.env_arguments)
    test_env = Copies(config.env, config.eval_episodes, config.seed + 1000, config.env_arguments)
    inputs = env.observation_spec["observation"].shape[-1]

    observations, errors = Standardizer(inputs), Standardizer(1)
    actor, policy, critic = networks(env, observations, config.width)
    predictor, target = (nn.Sequential(observations, mlp(inputs, 16, config.width, 1.0)) for _ in range(2))

    ppo = ClipPPOLoss(actor, critic, entropy_coeff=config.entropy_coeff, critic_coeff=0.25, normalize_advantage=True)
    ppo.make_value_estimator(gamma=config.gamma, lmbda=0.95)
    loss = CombinedLoss({"ppo": ppo, "rnd": RNDLoss(predictor, target)})
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=0.5, compile=config.compile)
    run = Run(config, learner, config.iterations, GymTrial(test_env, policy, config.eval_steps), state=errors)

    for batch in run.batches(env.collect(actor, config.steps)):
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(config.lr, 0.0, run.iteration, config.iterations)
        with torch.no_grad():
            reached = batch["next", "observation"]
            error = (predictor(reached) - target(reached)).square().mean(-1, keepdim=True)
            errors.update(error)
            batch["next", "reward"] = batch["next", "reward"] + config.bonus_coeff * error / errors.scale
            run.check(batch)
            ppo.value_estimator(batch)
        metrics = learner.fit(batch.reshape(-1), epochs=config.epochs, minibatch_size=config.minibatch_size)
        # Only now, because the policy that learns from a batch must start as the one that collected it.
        observations.update(batch["observation"])
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
