"""PQN (Gallici et al., 2024): Q-learning on many copies of a task, with no replay buffer and no target network.

python examples/pqn.py [env=Acrobot-v1 ...]

LayerNorm and Q(lambda) returns keep it stable in their place.
"""

from dataclasses import dataclass, field
from typing import Any

from harness import Options, Run, UsageError, episode_return, launch, option, parts
from harness.gym_tasks import Copies, GymTrial
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.modules import EGreedyModule, QValueActor

import rlcore
from rlcore.objectives import DQNLoss


@dataclass
class Config(Options):
    env: str = "CartPole-v1"
    env_arguments: dict[str, Any] = field(default_factory=dict)
    envs: int = option(40, 1, 1024)
    steps: int = option(50, 1, 10_000)  # of each environment in an iteration
    iterations: int = option(250, 1, 10**7)
    width: int = option(64, 1, 4096)
    epochs: int = option(4, 1, 1000)
    minibatch_envs: int = option(5, 1, 1024)
    lr: float = option(1e-3, 0)
    gamma: float = option(0.99, 0, 1)
    lmbda: float = option(0.65, 0, 1)
    final_epsilon: float = option(0.05, 0, 1)  # It falls from 1 in the first half of the run.
    eval_interval: int = option(50, 0)
    eval_episodes: int = option(10, 1, 1024)
    eval_steps: int | None = option(None, 1, 10**6)  # By default the task's time limit, or else 1,000.


def train(config: Config) -> None:
    env = Copies(config.env, config.envs, config.seed, config.env_arguments)
    test_env = Copies(config.env, config.eval_episodes, config.seed + 1000, config.env_arguments)
    if env.action_spec.dtype.is_floating_point:
        raise UsageError(f"env is {config.env}, whose actions are continuous. This example needs discrete ones.")

    inputs, width = env.observation_spec["observation"].shape[-1], config.width
    network = nn.Sequential(
        *(nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU()),
        *(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()),
        nn.Linear(width, env.action_spec.n),
    )
    policy, exploration = QValueActor(network, spec=env.action_spec_unbatched), EGreedyModule(env.action_spec)

    loss = DQNLoss(policy, delay_value=False)
    loss.make_value_estimator("tdlambda", gamma=config.gamma, lmbda=config.lmbda)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=10.0, compile=config.compile)
    run = Run(config, learner, config.iterations, GymTrial(test_env, policy, config.eval_steps))

    batches = env.collect(TensorDictSequential(policy, exploration), config.steps)
    for iteration in run:
        exploration.eps.fill_(parts.annealed(1.0, config.final_epsilon, 2 * iteration, config.iterations))
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(config.lr, 0.0, iteration, config.iterations)
        batch = next(batches)
        run.check(batch)
        # A minibatch has whole rows, along which the loss computes its returns.
        metrics = learner.fit(batch, epochs=config.epochs, minibatch_size=config.minibatch_envs)
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(config.eval_interval))


if __name__ == "__main__":
    launch(Config, train)
