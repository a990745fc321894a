"""MAPPO or IPPO on whole episodes, with EPyMARL's networks and settings (Papoudakis et al., 2021).

python examples/multiagent/episodic_ppo.py [env.scenario_name=rware-tiny-2ag-v2 model.recurrent=false ...]
python examples/multiagent/episodic_ppo.py --config-name epymarl_ippo
"""

from dataclasses import dataclass, field

import episodes
from episodes import Team
from team import launch, option, parts
from tensordict.nn import TensorDictModule
from torch import nn

import rlcore
from rlcore.modules import AgentMLP, NormalizedValueHead
from rlcore.objectives import MAPPOLoss


@dataclass
class Model(episodes.Model):
    centralised_critic: bool = option()


@dataclass
class Loss(episodes.Loss):
    n_steps: int = option(low=1)
    clip_epsilon: float = option(low=0, high=1)
    entropy_eps: float = option(low=0)
    standardize_returns: bool = option()


@dataclass
class Train(episodes.Train):
    num_epochs: int = option(low=1, high=1000)
    actor_lr: float | None = option(low=0)  # By default it is lr.


@dataclass
class Config(episodes.Config):
    model: Model = field(default_factory=Model)
    loss: Loss = field(default_factory=Loss)
    train: Train = field(default_factory=Train)


def make_critic(config: Config, team: Team) -> TensorDictModule:
    model, layers = config.model, [config.model.width] * 2
    inputs, key = (team.state, "state") if model.centralised_critic else (team.features, ("agents", "observation"))
    options = {"centralized": model.centralised_critic, "share_params": model.shared_parameters}
    if config.loss.standardize_returns:
        trunk = AgentMLP(inputs, model.width, team.agents, num_cells=layers[1:], **options)
        values = nn.Sequential(trunk, nn.ReLU(), NormalizedValueHead(model.width))
    else:
        values = AgentMLP(inputs, 1, team.agents, num_cells=layers, **options)
    return TensorDictModule(values.to(team.device), [key], [("agents", "state_value")])


def train(config: Config) -> None:
    team, lr, epochs = Team(config), config.train.lr, config.train.num_epochs
    actor = parts.categorical_actor(team.module("logits"), group=("agents",), legal=team.legal)
    critic = make_critic(config, team)
    loss = MAPPOLoss(
        actor,
        critic,
        clip_epsilon=config.loss.clip_epsilon,
        entropy_coeff=config.loss.entropy_eps,
        loss_critic_type="l2",
        normalize_advantage=False,
        advantage_norm=critic.module[-1] if config.loss.standardize_returns else None,
        delay_value=True,
    )
    loss.set_group("agents")
    loss.make_value_estimator("nstep", gamma=config.loss.gamma, n=config.loss.n_steps)
    learner = rlcore.Learner(
        loss,
        lr={"actor": lr if config.train.actor_lr is None else config.train.actor_lr, "critic": lr},
        max_grad_norm=dict.fromkeys(("actor", "critic"), config.train.max_grad_norm),
        target_updater=episodes.target_updater(loss, config.loss.target_update, epochs),
        compile=config.compile,
    )

    run, metrics = team.run(learner, actor), {}
    for played in team.collect(run, episodes.sampled, metrics):
        batch = team.batch(played)
        run.check(batch)
        for _ in range(epochs):  # The batch has no advantage, so each epoch's comes from the critic as it is by then.
            metrics.update(learner.step(batch))


if __name__ == "__main__":
    launch(Config, train)
