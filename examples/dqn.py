"""Double DQN on CartPole.

python examples/dqn.py [iterations=60 lr=1e-3 ...]
"""

from dataclasses import dataclass

from harness import Options, Run, Trial, UsageError, episode_return, launch, option, parts
from tensordict.nn import TensorDictSequential
from torchrl.modules import EGreedyModule, QValueActor

import rlcore
from rlcore.objectives import DQNLoss, HardUpdate


@dataclass
class Config(Options):
    env: str = "CartPole-v1"
    iterations: int = option(160, 1)
    frames_per_batch: int = option(250, 1, 100_000)
    updates: int = option(125, 1)
    lr: float = option(1e-3, 0)


def train(config: Config) -> None:
    env, test_env = parts.gym_env(config.env, config.seed), parts.gym_env(config.env, config.seed + 1)
    if env.action_spec.dtype.is_floating_point:
        raise UsageError("DQN needs discrete actions. Valid: CartPole-v1, for one.")
    network = parts.mlp(env.observation_spec["observation"].shape[-1], env.action_spec.space.n, 128)
    policy, exploration = QValueActor(network, spec=env.action_spec), EGreedyModule(env.action_spec)

    loss = DQNLoss(policy, double_dqn=True, loss_function="smooth_l1")
    learner = rlcore.Learner(
        loss,
        lr=config.lr,
        max_grad_norm=10.0,
        target_updater=HardUpdate(loss, value_network_update_interval=125),
        compile=config.compile,
    )
    buffer = parts.replay(100_000, 128)

    run = Run(config, learner, config.iterations, Trial(test_env, policy, steps=500, episodes=3), buffer)
    exploration.eps.fill_(parts.annealed(1.0, 0.04, run.frames, 8000))
    for batch in run.batches(parts.collect(env, TensorDictSequential(policy, exploration), config.frames_per_batch)):
        run.check(batch)
        buffer.extend(batch.select(*loss.in_keys))
        learner.optimizer.param_groups[0]["lr"] = parts.annealed(
            config.lr, config.lr / 20, run.iteration, config.iterations
        )
        for _ in range(config.updates):
            metrics = learner.step(buffer.sample())
        exploration.eps.fill_(parts.annealed(1.0, 0.04, run.frames, 8000))
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(every=20))


if __name__ == "__main__":
    launch(Config, train)
