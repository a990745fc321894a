"""MADDPG, in which each agent climbs its own central Q; or FACMAC, in which a group climbs one mixed Q together.

python examples/multiagent/maddpg_facmac.py [loss.algorithm=maddpg|facmac env.continuous_actions=false ...]
"""

from dataclasses import dataclass, field
from functools import partial

import team
from team import Group, Run, Task, launch, option
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MultiAgentMLP, QMixer

import rlcore
from rlcore.objectives import FACMACLoss, MADDPGLoss, SoftUpdate


@dataclass
class Loss(team.Bootstrapping):
    algorithm: str = option(choices=("maddpg", "facmac"))
    action_penalty: float | None = option(None, 0)  # The authors have 1e-3.


@dataclass
class Config(team.ExploringConfig):
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, group: Group) -> MADDPGLoss | FACMACLoss:
    shared, is_central = config.model.shared_parameters, config.loss.algorithm == "maddpg"
    mlp = partial(MultiAgentMLP, n_agents=group.agents, num_cells=[config.model.width] * 2, device=config.train.device)
    trunk = mlp(group.observations, group.actions, centralized=False, share_params=shared)
    actor = group.deterministic_policy(trunk) if group.is_continuous else group.categorical_policy(trunk)
    # With shared weights, a central critic would give all agents one value, although their rewards differ.
    inputs = group.observations + group.actions
    values = mlp(inputs, 1, centralized=is_central, share_params=shared and not is_central, activation_class=nn.ReLU)
    critic = group.module(values, "state_action_value", ("observation", "action"))

    penalty = config.loss.action_penalty
    if is_central:
        return MADDPGLoss(actor, critic, action_penalty=penalty).make_value_estimator(gamma=config.loss.gamma)
    mixing = QMixer(group.state_shape, 32, group.agents, config.train.device)
    mixer = TensorDictModule(mixing, [(group.name, "state_action_value"), group.state], ["state_action_value"])
    loss = FACMACLoss(actor, critic, mixer, reward_aggregation="mean", action_penalty=penalty)
    return loss.make_value_estimator(gamma=config.loss.gamma)


def train(config: Config) -> None:
    task = Task(config)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.actor_network for one in losses.values()], team.together(losses)
    explorers = [group.gaussian_noise() if group.is_continuous else group.epsilon_greedy() for group in task.groups]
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
        for group, explorer in zip(task.groups, explorers, strict=True):
            (explorer.sigma if group.is_continuous else explorer.eps).fill_(config.exploration.after(run.frames))
        batch = next(batches)
        run.check(batch)
        buffer.extend(task.transitions(batch).reshape(-1))
        metrics = learner.replay(buffer, task.updates)
        run.log(batch.numel(), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
