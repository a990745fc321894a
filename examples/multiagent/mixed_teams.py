"""Groups with different spaces, from PettingZoo's mpe2: one learns with memory while the other acts at random.

python examples/multiagent/mixed_teams.py [both_learn=true task=speaker_listener|tag ...]

In speaker_listener only the speaker sees the goal, and only the listener can move. tag has ten agents in two groups.
"""

from dataclasses import dataclass

from memory import add_memory
from mpe2 import simple_speaker_listener_v4, simple_tag_v4
from team import Options, Run, Trial, launch, option, parts
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import PettingZooWrapper, RewardSum, TransformedEnv
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore.objectives import IPPOLoss

WIDTH, EPISODE = 32, 25


@dataclass
class Config(Options):
    task: str = option("speaker_listener", choices=("speaker_listener", "tag"))
    both_learn: bool = False
    iterations: int = option(40, 1)
    episodes_per_batch: int = option(40, 1, 10_000)
    lr: float = option(3e-3, 0)


def make_env(config: Config) -> tuple[TransformedEnv, list[str]]:
    """Return the environment and its groups, the one that always learns first."""
    settings = {"max_cycles": EPISODE, "render_mode": "rgb_array" if config.command == "render" else None}
    if config.task == "tag":
        game, groups = (
            simple_tag_v4.parallel_env(num_good=4, num_adversaries=6, **settings),
            ["agent", "adversary"],
        )
    else:
        game, groups = simple_speaker_listener_v4.parallel_env(**settings), ["listener", "speaker"]
    base = PettingZooWrapper(game, categorical_actions=True, use_mask=True, done_on_any=False, seed=config.seed)
    totals = RewardSum([(groups[0], "reward")], [(groups[0], "episode_reward")], reset_keys=["_reset"])
    return TransformedEnv(base, totals), groups


def group_loss(env: TransformedEnv, group: str) -> IPPOLoss:
    """Every size comes from the environment's specs."""
    agents, observations = env.observation_spec[group, "observation"].shape
    head = TensorDictModule(
        nn.Linear(WIDTH, env.full_action_spec[group, "action"].space.n),
        [(group, "features")],
        [(group, "logits")],
    )
    actor = parts.categorical_actor(add_memory(env, group, WIDTH), head, group=(group,))
    value = MultiAgentMLP(observations, 1, agents, centralized=False, share_params=True, num_cells=[64, 64])
    loss = IPPOLoss(actor, TensorDictModule(value, [(group, "observation")], [(group, "state_value")]))
    loss.set_group(group)
    return loss.make_value_estimator(gamma=0.9, lmbda=0.9)


def train(config: Config) -> None:
    env, groups = make_env(config)
    losses = {group: group_loss(env, group) for group in groups[: 1 + config.both_learn]}
    actors = [loss.actor_network for loss in losses.values()]
    if not config.both_learn:
        spec = env.full_action_spec[groups[1], "action"]
        actors.append(TensorDictModule(lambda _: spec.rand(), [(groups[1], "observation")], [(groups[1], "action")]))
    learner = rlcore.Learner(rlcore.CombinedLoss(losses), lr=config.lr, max_grad_norm=5.0, compile=config.compile)

    trial = Trial(env, TensorDictSequential(*actors[: len(losses)]), EPISODE, episodes=20)
    if config.command != "export":  # A group that acts at random is no part of the policy.
        trial.policy = TensorDictSequential(*actors)
    run = Run(config, learner, config.iterations, trial)
    for batch in run.batches(parts.collect(env, trial.policy, config.episodes_per_batch * EPISODE)):
        run.check(batch)
        for loss in losses.values():
            loss.value_estimator(batch)
        episodes: TensorDictBase = batch.reshape(-1, EPISODE)
        metrics = learner.fit(episodes, epochs=8, minibatch_size=10)
        run.log(batch.numel(), metrics, float(episodes["next", groups[0], "episode_reward"][:, -1].mean()))


if __name__ == "__main__":
    launch(Config, train)
