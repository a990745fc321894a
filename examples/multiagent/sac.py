"""SAC for teams, with continuous or discrete actions, and central or independent critics.

python examples/multiagent/sac.py [env.continuous_actions=false model.centralised_critic=false ...]
"""

from dataclasses import dataclass, field
from functools import partial

import team
from team import Group, Run, Task, launch, option
from torch import nn
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore.objectives import DiscreteSACLoss, SACLoss, SoftUpdate


@dataclass
class Loss(team.Bootstrapping):
    alpha_init: float = option(low=1e-9)
    target_entropy_weight: float = option(low=0, high=1)
    climb_own_value: bool = option()


@dataclass
class Config(team.ReplayConfig):
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)
    loss: Loss = field(default_factory=Loss)


def make_loss(config: Config, group: Group) -> SACLoss | DiscreteSACLoss:
    central, shared, layers = config.model.centralised_critic, config.model.shared_parameters, [config.model.width] * 2
    mlp = partial(MultiAgentMLP, n_agents=group.agents, num_cells=layers, device=config.train.device)
    actor_mlp = partial(mlp, centralized=False, share_params=shared)
    # With shared weights, a central critic would give all agents one value, although their rewards differ.
    critic_mlp = partial(mlp, centralized=central, share_params=shared and not central)

    settings = {"alpha_init": config.loss.alpha_init, "loss_function": "l2"}
    if group.is_continuous:
        actor = group.gaussian_policy(actor_mlp(group.observations, 2 * group.actions))
        critic = critic_mlp(group.observations + group.actions, 1, activation_class=nn.ReLU)
        values = group.module(critic, "state_action_value", ("observation", "action"))
        loss = SACLoss(actor, values, climb_own_value=config.loss.climb_own_value, **settings)
    else:
        loss = DiscreteSACLoss(
            group.categorical_policy(actor_mlp(group.observations, group.actions)),
            group.module(critic_mlp(group.observations, group.actions), "action_value"),
            action_space="categorical",
            num_actions=group.actions,
            target_entropy_weight=config.loss.target_entropy_weight,
            **settings,
        )
    loss.set_group(group.name)
    return loss.make_value_estimator(gamma=config.loss.gamma)


def train(config: Config) -> None:
    task = Task(config)
    losses = {group.name: make_loss(config, group) for group in task.groups}
    policies, loss = [one.actor_network for one in losses.values()], team.together(losses)
    learner = rlcore.Learner(
        loss,
        lr=config.train.lr,
        max_grad_norm=config.train.max_grad_norm,
        target_updater=SoftUpdate(loss, tau=config.loss.tau),
        compile=config.compile,
    )

    buffer = task.replay()
    run = Run(config, learner, task.goal, task.trial(*policies), buffer)
    for batch in run.batches(task.collect(*policies)):
        run.check(batch)
        buffer.extend(task.transitions(batch).reshape(-1))
        metrics = learner.replay(buffer, task.updates)
        run.log(batch.numel(), metrics, **task.returns(batch), **run.evaluate(config.eval.evaluation_interval))


if __name__ == "__main__":
    launch(Config, train)
