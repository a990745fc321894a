"""MADDPG or independent DDPG on VMAS.

python examples/multiagent/maddpg_iddpg.py [model.centralised_critic=false ...]
"""

from dataclasses import dataclass, field

import team
from team import Team, launch
from tensordict.nn import TensorDictSequential
from torchrl.modules import AdditiveGaussianModule, TanhModule

from rlcore.objectives import DDPGLoss


@dataclass
class Config(team.ExploringConfig):
    model: team.ActorCriticModel = field(default_factory=team.ActorCriticModel)


def train(config: Config) -> None:
    task = Team(config, continuous=True)
    bounds = task.action_spec.space
    policy = TensorDictSequential(
        task.module(task.actions, "action"), TanhModule([team.ACTION], low=bounds.low, high=bounds.high)
    )
    explorer = AdditiveGaussianModule(task.env.full_action_spec_unbatched, action_key=team.ACTION, device=task.device)
    critic = task.module(1, "state_action_value", centralised=config.model.centralised_critic, with_action=True)

    loss = DDPGLoss(policy, critic, delay_actor=True)
    loss.set_group("agents")
    loss.make_value_estimator(gamma=config.loss.gamma)
    task.train_from_replay(loss, policy, TensorDictSequential(policy, explorer), noise=explorer.sigma)


if __name__ == "__main__":
    launch(Config, train)
