"""Independent Q-learning, which is DQN for each agent. (Implicit Q-learning, also called IQL, is in offline.py.)

python examples/multiagent/iql.py [model.shared_parameters=false env.scenario_name=simple_tag ...]
"""

import team
from team import ExploringConfig as Config
from team import Group, Run, Task, launch
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore.objectives import DQNLoss, SoftUpdate


def make_loss(config: Config, group: Group) -> DQNLoss:
    values = MultiAgentMLP(
        group.observations,
        group.actions,
        group.agents,
        centralized=False,
        share_params=config.model.shared_parameters,
        num_cells=[config.model.width] * 2,
        device=config.train.device,
    )
    loss = DQNLoss(group.greedy_policy(group.module(values, "action_value")))
    loss.set_group(group.name)
    return loss.make_value_estimator(gamma=config.loss.gamma)


def train(config: Config) -> None:
    task = Task(config, continuous=False)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.value_network for one in losses.values()], team.together(losses)
    explorers = [group.epsilon_greedy() for group in task.groups]
    learner = rlcore.Learner(
        loss,
        lr=config.train.lr,
        max_grad_norm=config.train.max_grad_norm,
        target_updater=SoftUpdate(loss, tau=config.loss.tau),
        compile=config.compile,
    )

    buffer, batches = task.replay(), task.collect(*policies, *explorers)
    run = Run(config, learner, task.goal, task.trial(*policies), buffer)
    for _ in run:
        for explorer in explorers:
            explorer.eps.fill_(config.exploration.after(run.frames))
        batch = next(batches)
        run.check(batch)
        buffer.extend(task.transitions(batch).reshape(-1))
        metrics = learner.replay(buffer, task.updates)
        run.log(batch.numel(), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
