"""Independent Q-learning on VMAS: DQN for each agent. (Implicit Q-learning, also called IQL, is in offline.py.)

python examples/multiagent/iql.py [model.shared_parameters=false ...]
"""

import team
from team import Run, Team, launch, parts
from tensordict.nn import TensorDictSequential

import rlcore
from rlcore.objectives import DQNLoss, SoftUpdate


def train(config: team.ExploringConfig) -> None:
    task = Team(config, continuous=False)
    policy, explorer = task.greedy(), task.epsilon_greedy()

    loss = DQNLoss(policy)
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
    launch(team.ExploringConfig, train)
