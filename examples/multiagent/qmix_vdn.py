"""QMIX or VDN: each group's action values are mixed into one, which is fitted to the group's mean reward.

python examples/multiagent/qmix_vdn.py [loss.mixer_type=qmix|vdn env.scenario_name=balance ...]
"""

from dataclasses import dataclass, field

import team
from team import Group, Run, Task, launch, option
from tensordict.nn import TensorDictModule
from torchrl.modules import MultiAgentMLP, QMixer, VDNMixer

import rlcore
from rlcore.objectives import QMixerLoss, SoftUpdate


@dataclass
class Loss(team.Bootstrapping):
    mixer_type: str = option(choices=("qmix", "vdn"))
    double_dqn: bool = option()


@dataclass
class Config(team.ExploringConfig):
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, group: Group) -> QMixerLoss:
    values = MultiAgentMLP(
        group.observations,
        group.actions,
        group.agents,
        centralized=False,
        share_params=config.model.shared_parameters,
        num_cells=[config.model.width] * 2,
        device=config.train.device,
    )
    utilities = (group.name, "chosen_action_value")
    if config.loss.mixer_type == "vdn":
        mixer, inputs = VDNMixer(group.agents, config.train.device), [utilities]
    else:
        mixer = QMixer(group.state_shape, 32, group.agents, config.train.device)
        inputs = [utilities, group.state]

    loss = QMixerLoss(
        group.greedy_policy(group.module(values, "action_value")),
        TensorDictModule(mixer, inputs, ["chosen_action_value"]),
        double_dqn=config.loss.double_dqn,
        reward_aggregation="mean",
    )
    loss.set_group(group.name)
    return loss.make_value_estimator(gamma=config.loss.gamma)


def train(config: Config) -> None:
    task = Task(config, continuous=False)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.local_value_network for one in losses.values()], team.together(losses)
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
