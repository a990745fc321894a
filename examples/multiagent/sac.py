"""Multi-agent SAC on VMAS, with continuous or discrete actions, and central or independent critics.

python examples/multiagent/sac.py [env.continuous_actions=false model.centralised_critic=false ...]
"""

from dataclasses import dataclass, field

import team
from team import Team, launch, option, parts

from rlcore.objectives import DiscreteSACLoss, SACLoss


@dataclass
class Env(team.Env):
    continuous_actions: bool = True


@dataclass
class Loss(team.Bootstrapping):
    alpha_init: float = option(0.01, 1e-9)
    target_entropy_weight: float = option(0.4, 0, 1)  # For discrete actions: a share of the largest entropy.


@dataclass
class Config(team.ReplayConfig):
    env: Env = field(default_factory=Env)
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)
    loss: Loss = field(default_factory=Loss)


def train(config: Config) -> None:
    task, central = Team(config, config.env.continuous_actions), config.model.centralised_critic
    settings = {"alpha_init": config.loss.alpha_init, "loss_function": "l2"}
    if task.continuous:
        policy = task.gaussian_actor()
        loss = SACLoss(policy, task.module(1, "state_action_value", central, with_action=True), **settings)
    else:
        policy = parts.categorical_actor(task.module(task.actions, "logits"), group=("agents",))
        loss = DiscreteSACLoss(
            policy,
            task.module(task.actions, "action_value", central),
            action_space="categorical",
            num_actions=task.actions,
            target_entropy_weight=config.loss.target_entropy_weight,
            **settings,
        )
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma)
    task.train_from_replay(loss, policy, policy)


if __name__ == "__main__":
    launch(Config, train)
