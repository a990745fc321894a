"""Double DQN on CartPole, of each action's mean return or of its quantiles (QR-DQN).

python examples/dqn.py [algorithm=dqn|qr_dqn iterations=60 lr=1e-3 ...]
"""

from dataclasses import dataclass

from harness import Options, Run, Trial, UsageError, episode_return, launch, option, parts
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import EGreedyModule, QValueActor

import rlcore
from rlcore.modules import QuantileMean
from rlcore.objectives import DQNLoss, HardUpdate, QuantileDQNLoss


@dataclass
class Config(Options):
    compile: bool = True  # The default run then ends sooner, also from an empty cache.
    algorithm: str = option("dqn", choices=("dqn", "qr_dqn"))
    quantiles: int = option(10, 1, 1000)  # of each action, for qr_dqn
    env: str = "CartPole-v1"
    iterations: int = option(160, 1)
    frames_per_batch: int = option(250, 1, 100_000)
    updates: int = option(125, 1)
    lr: float = option(1e-3, 0)


def train(config: Config) -> None:
    env, test_env = parts.gym_env(config.env, config.seed), parts.gym_env(config.env, config.seed + 1)
    if env.action_spec.dtype.is_floating_point:
        raise UsageError("DQN needs discrete actions. Valid: CartPole-v1, for one.")
    inputs, actions = env.observation_spec["observation"].shape[-1], env.action_spec.space.n
    if config.algorithm == "dqn":
        policy = QValueActor(parts.mlp(inputs, actions, 128), spec=env.action_spec)
        loss = DQNLoss(policy, double_dqn=True, loss_function="smooth_l1")
    else:
        trunk = parts.mlp(inputs, config.quantiles * actions, 128)
        network = nn.Sequential(trunk, nn.Unflatten(-1, (config.quantiles, actions)), QuantileMean())
        values = TensorDictModule(network, ["observation"], ["quantiles", "action_value"])
        policy = QValueActor(values, spec=env.action_spec)
        loss = QuantileDQNLoss(policy, double_dqn=True)
    exploration = EGreedyModule(env.action_spec)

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
        metrics = learner.replay(buffer, config.updates)
        exploration.eps.fill_(parts.annealed(1.0, 0.04, run.frames, 8000))
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(every=20))


if __name__ == "__main__":
    launch(Config, train)
