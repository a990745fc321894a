"""QMIX or VDN on VMAS.

python examples/multiagent/qmix_vdn.py [loss.mixer_type=qmix|vdn ...]
"""

from dataclasses import dataclass, field

import team
from team import Run, Team, launch, option, parts
from tensordict.nn import TensorDictSequential

import rlcore
from rlcore.objectives import QMixerLoss, SoftUpdate


@dataclass
class Loss(team.Bootstrapping):
    mixer_type: str = option("qmix", choices=("qmix", "vdn"))
    double_dqn: bool = True


@dataclass
class Config(team.ExploringConfig):
    loss: Loss = field(default_factory=Loss)


def train(config: Config) -> None:
    task = Team(config, continuous=False)
    policy, explorer = task.greedy(), task.epsilon_greedy()

    loss = QMixerLoss(
        policy,
        task.mixer(config.loss.mixer_type),
        double_dqn=config.loss.double_dqn,
        reward_aggregation="mean",
    )
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma)
    updater = SoftUpdate(loss, tau=config.loss.tau)
    learner = rlcore.Learner(loss, lr=config.train.lr, max_grad_norm=config.train.max_grad_norm, target_updater=updater)
    buffer = parts.replay(config.buffer.memory_size, task.minibatch, task.device)

    run = Run(config, learner, config.collector.n_iters)
    explorer.eps.fill_(task.exploration(run))
    for batch in run.batches(parts.collect(task.env, TensorDictSequential(policy, explorer), task.frames)):
        run.check(batch)
        buffer.extend(batch.select(*team.TRANSITION).reshape(-1))
        for _ in range(task.updates):
            metrics = learner.step(buffer.sample())
        task.finish_iteration(run, policy, batch, metrics)
        explorer.eps.fill_(task.exploration(run))


if __name__ == "__main__":
    launch(Config, train)
