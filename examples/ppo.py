"""PPO on any Gymnasium task, with discrete or continuous actions, or a head for each part of an action.

python examples/ppo.py [env=Acrobot-v1 ...]
python examples/ppo.py --config-name ppo_mujoco [env=Hopper-v5 ...]
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from harness import Options, Run, episode_return, heads, launch, option, parts
from harness.gym_tasks import Copies, GymTrial
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import Composite
from torchrl.modules import IndependentNormal, ProbabilisticActor

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import ClipPPOLoss


@dataclass
class Config(Options):
    env: str = "CartPole-v1"
    env_arguments: dict[str, Any] = field(default_factory=dict)
    envs: int = option(16, 1, 1024)
    steps: int = option(128, 1, 10_000)  # of each environment in an iteration
    iterations: int = option(50, 1, 10**7)
    width: int = option(64, 1, 4096)
    epochs: int = option(10, 1, 1000)
    minibatch_size: int = option(256, 1, 10**6)
    lr: float = option(1e-3, 0)
    final_lr: float = option(0.0, 0)
    gamma: float = option(0.99, 0, 1)
    lmbda: float = option(0.95, 0, 1)
    clip_epsilon: float = option(0.2, 0)
    entropy_coeff: float = option(0.0, 0)
    critic_coeff: float = option(0.25, 0)
    normalize_observations: bool = True
    normalize_returns: bool = True
    normalize_advantage: bool = True
    eval_interval: int = option(10, 0)
    eval_episodes: int = option(10, 1, 1024)
    eval_steps: int | None = option(None, 1, 10**6)  # By default the task's time limit, or else 1,000.
    eval_samples: bool = False  # Evaluate with sampled actions, not with the likeliest.


def mlp(inputs: int, outputs: int, width: int, last_gain: float) -> nn.Module:
    layers = [nn.Linear(inputs, width), nn.Linear(width, width), nn.Linear(width, outputs)]
    for layer, gain in zip(layers, (math.sqrt(2), math.sqrt(2), last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])


class Gaussian(nn.Module):
    """Gives means and deviations in the task's units, where -1 and 1 of its input stand for the bounds."""

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        is_bounded = (high - low).isfinite()
        self.middle = nn.Buffer(torch.where(is_bounded, (high + low) / 2, 0.0))
        self.radius = nn.Buffer(torch.where(is_bounded & (high > low), (high - low) / 2, 1.0))
        self.log_std = nn.Parameter(torch.full_like(low, -0.5))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.middle + self.radius * x, (self.radius * self.log_std.exp()).expand_as(x)


def networks(env: Copies, first: nn.Module, width: int) -> tuple[TensorDictModuleBase, ...]:
    """Return the actor, the policy to deploy and the critic, which all begin with the layer ``first``."""
    inputs, actions = env.observation_spec["observation"].shape[-1], env.full_action_spec_unbatched["action"]
    critic = TensorDictModule(nn.Sequential(first, mlp(inputs, 1, width, 1.0)), ["observation"], ["state_value"])
    if isinstance(actions, Composite):
        trunk = nn.Sequential(first, mlp(inputs, heads.outputs(actions), width, 0.01))
        policy = actor = heads.actor(trunk, actions, ["observation"])
    elif actions.dtype.is_floating_point:
        low, high = actions.space.low, actions.space.high
        trunk = nn.Sequential(first, mlp(inputs, len(low), width, 0.01), Gaussian(low, high))
        actor = ProbabilisticActor(
            TensorDictModule(trunk, ["observation"], ["loc", "scale"]),
            in_keys=["loc", "scale"],
            distribution_class=IndependentNormal,
            return_log_prob=True,
        )
        # The loss needs the action as it was drawn. Whoever deploys the policy needs it within its bounds.
        policy = TensorDictSequential(actor, TensorDictModule(lambda x: x.clamp(low, high), ["action"], ["action"]))
    else:
        trunk = nn.Sequential(first, mlp(inputs, actions.n, width, 0.01))
        policy = actor = parts.categorical_actor(TensorDictModule(trunk, ["observation"], ["logits"]))
    return actor, policy, critic


def train(config: Config) -> None:
    env = Copies(config.env, config.envs, config.seed, config.env_arguments, separate_heads=True)
    test_env = Copies(config.env, config.eval_episodes, config.seed + 1000, config.env_arguments, separate_heads=True)

    # The statistics are a layer of the networks, so checkpoints and exported policies have them.
    observations, returns = Standardizer(env.observation_spec["observation"].shape[-1]), Standardizer(1)
    first = observations if config.normalize_observations else nn.Identity()
    actor, policy, critic = networks(env, first, config.width)

    loss = ClipPPOLoss(
        actor,
        critic,
        clip_epsilon=config.clip_epsilon,
        entropy_coeff=config.entropy_coeff,
        critic_coeff=config.critic_coeff,
        loss_critic_type="l2",
        normalize_advantage=config.normalize_advantage,
    )
    loss.make_value_estimator(gamma=config.gamma, lmbda=config.lmbda)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=0.5, compile=config.compile)
    trial = GymTrial(test_env, policy, config.eval_steps, samples=config.eval_samples)
    run = Run(config, learner, config.iterations, trial, state=returns)

    for batch in run.batches(env.collect(actor, config.steps)):
        lr = parts.annealed(config.lr, config.final_lr, run.iteration, config.iterations)
        learner.optimizer.param_groups[0]["lr"] = lr
        if config.normalize_returns:
            batch["next", "reward"] = batch["next", "reward"] / returns.scale
        run.check(batch)
        for _ in range(config.epochs):
            with torch.no_grad():  # Each epoch's advantages come from the critic as it is by then.
                loss.value_estimator(batch)
            metrics = learner.fit(batch.exclude("next").reshape(-1), minibatch_size=config.minibatch_size)

        # Only now, because the policy that learns from a batch must start as the one that collected it.
        observations.update(batch["observation"])
        if config.normalize_returns:
            returns.update(batch["value_target"] * returns.scale)
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
