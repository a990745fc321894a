"""QMIX or VDN on VMAS.

python examples/multiagent/qmix_vdn.py [loss.mixer_type=qmix|vdn ...]
"""

from dataclasses import dataclass, field

import team
from team import Team, launch, option
from tensordict.nn import TensorDictSequential

from rlcore.objectives import QMixerLoss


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
    task.train_from_replay(loss, policy, TensorDictSequential(policy, explorer), noise=explorer.eps)


if __name__ == "__main__":
    launch(Config, train)
