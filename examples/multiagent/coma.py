"""COMA: each agent is credited with the difference that its own action makes to its group's mean reward.

python examples/multiagent/coma.py [env.scenario_name=balance ...]
"""

from dataclasses import dataclass, field

import team
from team import Group, Run, Task, launch, option
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore.modules import COMACritic
from rlcore.objectives import COMALoss, SoftUpdate


@dataclass
class Loss(team.PolicyGradient):
    tau: float = option(low=0, high=1)


@dataclass
class Config(team.Config):
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, group: Group) -> COMALoss:
    sizes = {"n_agents": group.agents, "num_cells": [config.model.width] * 2, "device": config.train.device}
    shared = config.model.shared_parameters
    logits = MultiAgentMLP(group.observations, group.actions, centralized=False, share_params=shared, **sizes)
    state, reads = (group.state_shape[0], ("state",)) if group.has_state else (0, ())
    critic = COMACritic(group.observations, num_actions=group.actions, state_features=state, **sizes)

    loss = COMALoss(
        group.categorical_policy(logits),
        group.module(critic, "action_value", reads=("observation", "other_actions", *reads)),
        entropy_coeff=config.loss.entropy_eps,
    )
    return loss.make_value_estimator(gamma=config.loss.gamma, lmbda=config.loss.lmbda)


def train(config: Config) -> None:
    task = Task(config, continuous=False)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    actors, loss = [one.actor_network for one in losses.values()], team.together(losses)
    learner = rlcore.Learner(
        loss,
        lr=config.train.lr,
        max_grad_norm=config.train.max_grad_norm,
        target_updater=SoftUpdate(loss, tau=config.loss.tau),
        compile=config.compile,
    )

    rows = max(task.minibatch // task.steps, 1)  # TD(lambda) needs each environment's steps together.
    run = Run(config, learner, task.goal, task.trial(*actors))
    for batch in run.batches(task.collect(*actors)):
        task.share_rewards(batch)
        run.check(batch)
        metrics = learner.fit(task.transitions(batch), epochs=config.train.num_epochs, minibatch_size=rows)
        run.log(batch.numel(), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
