"""Three ways past QMIX's monotonic mixer, each fitted to a group's mean reward.

python examples/multiagent/qplex_wqmix_qtran.py [loss.algorithm=qplex|ow_qmix|cw_qmix|qtran ...]

ow_qmix and cw_qmix are weighted QMIX with the optimistic and the central weighting.
"""

from dataclasses import dataclass, field

import team
from team import Group, Run, Task, launch, option
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MultiAgentMLP, QMixer

import rlcore
from rlcore.modules import JointCritic, QPLEXMixer
from rlcore.objectives import QPLEXLoss, QTRANLoss, SoftUpdate, WeightedQMixerLoss


@dataclass
class Loss(team.Bootstrapping):
    algorithm: str = option(choices=("qplex", "ow_qmix", "cw_qmix", "qtran"))
    alpha: float = option(low=1e-9, high=1)
    nopt_coeff: float = option(low=0)
    double_dqn: bool = True


@dataclass
class Config(team.ExploringConfig):
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, group: Group) -> QPLEXLoss | WeightedQMixerLoss | QTRANLoss:
    def for_the_team(network: nn.Module, writes: str, *reads: str) -> TensorDictModule:
        return TensorDictModule(network, [group.key(name) for name in reads], [writes])

    layers = {"num_cells": [config.model.width] * 2, "device": config.train.device}
    shared, algorithm, utility = config.model.shared_parameters, config.loss.algorithm, "chosen_action_value"
    values = MultiAgentMLP(
        group.observations, group.actions, group.agents, centralized=False, share_params=shared, **layers
    )
    policy = group.greedy_policy(group.module(values, "action_value"))
    state, options = group.state_shape, {"double_dqn": config.loss.double_dqn, "reward_aggregation": "mean"}

    if algorithm == "qplex":
        duelling = QPLEXMixer(state, group.agents, group.actions, **layers)
        mixer = for_the_team(duelling, utility, utility, "advantage", "action", "state")
        return QPLEXLoss(policy, mixer, **options)
    unrestricted = JointCritic(state, group.agents, group.actions, **layers)
    joint = for_the_team(unrestricted, "joint_value", "state", "action")
    if algorithm == "qtran":
        offset = for_the_team(JointCritic(state, **layers), "state_value", "state")
        return QTRANLoss(policy, joint, offset, nopt_coeff=config.loss.nopt_coeff, **options)
    mixer = for_the_team(QMixer(state, 32, group.agents, config.train.device), utility, utility, "state")
    weighting = "optimistic" if algorithm == "ow_qmix" else "central"
    return WeightedQMixerLoss(policy, mixer, joint, weighting=weighting, alpha=config.loss.alpha, **options)


def train(config: Config) -> None:
    task = Task(config, continuous=False)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.local_value_network for one in losses.values()], team.together(losses)
    loss.make_value_estimator(gamma=config.loss.gamma)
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
