"""Independent Q-learning on VMAS: DQN for each agent. (Implicit Q-learning, also called IQL, is in offline.py.)

python examples/multiagent/iql.py [model.shared_parameters=false ...]
"""

import team
from team import Team, launch
from tensordict.nn import TensorDictSequential

from rlcore.objectives import DQNLoss


def train(config: team.ExploringConfig) -> None:
    task = Team(config, continuous=False)
    policy, explorer = task.greedy(), task.epsilon_greedy()

    loss = DQNLoss(policy)
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma)
    task.train_from_replay(loss, policy, TensorDictSequential(policy, explorer), noise=explorer.eps)


if __name__ == "__main__":
    launch(team.ExploringConfig, train)
