"""IQL, VDN or QMIX on whole episodes, with EPyMARL's networks and settings (Papoudakis et al., 2021).

python examples/multiagent/episodic_q.py [env.scenario_name=Foraging-8x8-2p-2f-coop-v3 model.recurrent=true ...]
python examples/multiagent/episodic_q.py --config-name epymarl_iql|epymarl_vdn|epymarl_lbf
"""

from dataclasses import dataclass, field

import episodes
from episodes import Team
from team import Exploration, UsageError, check_fits, launch, option, parts
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor
from torchrl.modules import QValueModule, VDNMixer

import rlcore
from rlcore.modules import QMIXMixer
from rlcore.objectives import DQNLoss, QMixerLoss

UTILITY = ("agents", "chosen_action_value")


@dataclass
class Loss(episodes.Loss):
    algorithm: str = option(choices=("iql", "vdn", "qmix"))
    double_dqn: bool = option()
    mixer_width: int = option(low=1, high=4096)
    hypernet_width: int = option(low=0, high=4096)  # 0 leaves the hypernetworks' hidden layer out.


@dataclass
class Train(episodes.Train):
    batch_size: int = option(low=1, high=4096)  # in episodes, as the buffer is
    buffer_size: int = option(low=1)
    updates_per_episode: int = option(low=1, high=1000)


@dataclass
class Config(episodes.Config):
    loss: Loss = field(default_factory=Loss)
    train: Train = field(default_factory=Train)
    exploration: Exploration = field(default_factory=Exploration)


def make_loss(config: Loss, team: Team, policy: TensorDictSequential) -> DQNLoss | QMixerLoss:
    if config.algorithm == "iql":
        loss = DQNLoss(policy, double_dqn=config.double_dqn)
    elif not team.has_team_reward:
        raise UsageError(f"env.team_reward is own, and {config.algorithm} has one value. Valid: sum, mean.")
    elif config.algorithm == "vdn":
        loss = QMixerLoss(policy, VDNMixer(team.agents, team.device), double_dqn=config.double_dqn)
    else:
        hidden = [config.hypernet_width] if config.hypernet_width else []
        mixer = QMIXMixer([team.state], team.agents, config.mixer_width, hidden, team.device)
        mixing = TensorDictModule(mixer, [UTILITY, "state"], ["chosen_action_value"])
        loss = QMixerLoss(policy, mixing, double_dqn=config.double_dqn)
    loss.set_group("agents")
    return loss.make_value_estimator(gamma=config.gamma)


def train(config: Config) -> None:
    if config.eval.policy == "sampled":
        raise UsageError("eval.policy is sampled, and Q-values are no distribution. Valid: greedy, epsilon_greedy.")
    if config.train.buffer_size < max(config.train.batch_size, config.collector.episodes):
        raise UsageError("train.buffer_size is too small. Valid: train.batch_size and collector.episodes, or more.")
    team, keys = Team(config), [("agents", "action"), ("agents", "action_value"), UTILITY]
    check_fits("train.buffer_size", config.train.buffer_size, config.train.buffer_size * team.episode_bytes)
    policy = TensorDictSequential(team.module("action_value"), QValueModule("categorical", keys[1], team.legal, keys))
    loss = make_loss(config.loss, team, policy)
    learner = rlcore.Learner(
        loss,
        lr=config.train.lr,
        max_grad_norm=config.train.max_grad_norm,
        target_updater=episodes.target_updater(loss, config.loss.target_update),
        compile=config.compile,
    )

    def explore(values: Tensor, legal: Tensor | None) -> Tensor:
        return episodes.greedy(values, legal, config.exploration.after(team.frames))

    buffer, metrics = parts.replay(config.train.buffer_size, config.train.batch_size, team.device), {}
    run = team.run(learner, policy, buffer)
    for played in team.collect(run, explore, metrics):
        buffer.extend(played.exclude("log_prob"))
        if len(buffer) >= config.train.batch_size:
            for _ in range(len(played) * config.train.updates_per_episode):
                batch = team.batch(buffer.sample())
                run.check(batch)
                metrics.update(learner.step(batch))


if __name__ == "__main__":
    launch(Config, train)
