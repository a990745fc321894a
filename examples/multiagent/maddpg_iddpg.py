"""DDPG for teams, with central critics or independent ones.

python examples/multiagent/maddpg_iddpg.py [model.centralised_critic=false env.scenario_name=simple_tag ...]

Every actor climbs the mean of its group's values, as in TorchRL's script of this name. MADDPG is in maddpg_facmac.py.
"""

from dataclasses import dataclass, field
from functools import partial

import team
from team import Group, Run, Task, launch
from torch import nn
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore.objectives import DDPGLoss, SoftUpdate


@dataclass
class Config(team.ExploringConfig):
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)


def make_loss(config: Config, group: Group) -> DDPGLoss:
    central, shared, layers = config.model.centralised_critic, config.model.shared_parameters, [config.model.width] * 2
    mlp = partial(MultiAgentMLP, n_agents=group.agents, num_cells=layers, device=config.train.device)
    actor = group.deterministic_policy(mlp(group.observations, group.actions, centralized=False, share_params=shared))
    # With shared weights, a central critic would give all agents one value, although their rewards differ.
    inputs = group.observations + group.actions
    critic = mlp(inputs, 1, centralized=central, share_params=shared and not central, activation_class=nn.ReLU)

    loss = DDPGLoss(actor, group.module(critic, "state_action_value", ("observation", "action")), delay_actor=True)
    loss.set_group(group.name)
    return loss.make_value_estimator(gamma=config.loss.gamma)


def train(config: Config) -> None:
    task = Task(config, continuous=True)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.actor_network for one in losses.values()], team.together(losses)
    explorers = [group.gaussian_noise() for group in task.groups]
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
            explorer.sigma.fill_(config.exploration.after(run.frames))
        batch = next(batches)
        run.check(batch)
        buffer.extend(task.transitions(batch).reshape(-1))
        metrics = learner.replay(buffer, task.updates)
        run.log(batch.numel(), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
