"""PPO from images, with one CNN under the actor's and the critic's heads. It learns MinAtar's Breakout.

python examples/ppo_pixels.py [env=MinAtar/SpaceInvaders-v1 compile=true ...]

The loss sees that both networks hold the same encoder, and runs it once for each minibatch.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from harness import Options, Run, UsageError, episode_return, launch, option, parts
from harness.gym_tasks import Copies, GymTrial
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn

import rlcore
from rlcore.objectives import ClipPPOLoss


@dataclass
class Config(Options):
    env: str = "MinAtar/Breakout-v1"
    env_arguments: dict[str, Any] = field(default_factory=dict)
    envs: int = option(64, 1, 1024)
    steps: int = option(64, 1, 10_000)  # of each environment in an iteration
    iterations: int = option(150, 1, 10**7)
    width: int = option(128, 1, 4096)
    epochs: int = option(3, 1, 1000)
    minibatch_size: int = option(256, 1, 10**6)
    lr: float = option(2.5e-3, 0)
    gamma: float = option(0.99, 0, 1)
    lmbda: float = option(0.95, 0, 1)
    entropy_coeff: float = option(0.01, 0)
    eval_interval: int = option(50, 0)
    eval_episodes: int = option(32, 1, 1024)
    eval_steps: int | None = option(None, 1, 10**6)  # By default the task's time limit, or else 1,000.


class Encoder(nn.Module):
    """Turns images of shape ``[..., height, width, channels]`` into features."""

    def __init__(self, shape: torch.Size, features: int) -> None:
        super().__init__()
        *sides, channels = shape
        if min(sides) < 36:  # MinAtar's network (Young and Tian, 2019).
            layers = [nn.Conv2d(channels, 16, min(3, *sides)), nn.ReLU()]
        else:  # DQN's (Mnih et al., 2015).
            layers = [nn.Conv2d(channels, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
            layers += [nn.Conv2d(64, 64, 3), nn.ReLU()]
        self.convolutions = nn.Sequential(*layers)
        self.linear = nn.Linear(self.convolutions(torch.zeros(channels, *sides)).numel(), features)

    def forward(self, image: Tensor) -> Tensor:
        x = image / 255 if image.dtype == torch.uint8 else image.float()
        # The channels stay last in memory, so neither permutation copies.
        x = self.convolutions(x.reshape(-1, *x.shape[-3:]).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.linear(x.reshape(*image.shape[:-3], -1)).relu()


def train(config: Config) -> None:
    env = Copies(config.env, config.envs, config.seed, config.env_arguments, pixels=True)
    test_env = Copies(config.env, config.eval_episodes, config.seed + 1000, config.env_arguments, pixels=True)
    if env.action_spec.dtype.is_floating_point:
        raise UsageError(f"env is {config.env}, whose actions are continuous. This example needs discrete ones.")

    shape = env.observation_spec["observation"].shape[1:]
    encoder = TensorDictModule(Encoder(shape, config.width), ["observation"], ["features"])
    logits = TensorDictModule(nn.Linear(config.width, env.action_spec.n), ["features"], ["logits"])
    value = TensorDictModule(nn.Linear(config.width, 1), ["features"], ["state_value"])
    actor, critic = parts.categorical_actor(encoder, logits), TensorDictSequential(encoder, value)

    loss = ClipPPOLoss(actor, critic, entropy_coeff=config.entropy_coeff, critic_coeff=0.5, normalize_advantage=True)
    loss.make_value_estimator(gamma=config.gamma, lmbda=config.lmbda)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=0.5, compile=config.compile)
    run = Run(config, learner, config.iterations, GymTrial(test_env, actor, config.eval_steps))

    for batch in run.batches(env.collect(actor, config.steps)):
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(config.lr, 0.0, run.iteration, config.iterations)
        run.check(batch)
        with torch.no_grad():
            loss.value_estimator(batch)
        steps = batch.exclude("next").reshape(-1)
        metrics = learner.fit(steps, epochs=config.epochs, minibatch_size=config.minibatch_size)
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
