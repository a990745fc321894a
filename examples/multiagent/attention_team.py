"""MAPPO with attention, for a team whose members join and leave during an episode.

python examples/multiagent/attention_team.py [read_mask=false ...]

The right post for a member depends on who else is present, and only ("agents", "mask") says so. The networks read it
to attend to those present, and the loss reads it to ignore the actions of the absent.
"""

from dataclasses import dataclass

import torch
from shifts import MEMBERS, Shifts, by_rank
from team import Options, Run, Trial, episode_return, launch, option, parts
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.envs import RewardSum, StepCounter, TransformedEnv

import rlcore
from rlcore.objectives import MAPPOLoss

WIDTH, HEADS, EPISODE = 32, 2, 20
OBSERVATION, PRESENT, ACTION = ("agents", "observation"), ("agents", "mask"), ("agents", "action")


@dataclass
class Config(Options):
    read_mask: bool = True
    iterations: int = option(80, 1)
    episodes_per_batch: int = option(128, 1, 100_000)
    lr: float = option(3e-3, 0)


class TeamAttention(nn.Module):
    """Gives each member an output from its own observation and those of the members present, however many they are."""

    def __init__(self, observations: int, outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(observations, WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.head = parts.mlp(2 * WIDTH, outputs, 64)

    def forward(self, observation: Tensor, present: Tensor | None = None) -> Tensor:
        own = self.embed(observation)
        teams = own.flatten(0, -3)  # Attention takes one batch dimension.
        absent = None if present is None else ~present.flatten(0, -2)
        others, _ = self.attention(teams, teams, teams, key_padding_mask=absent, need_weights=False)
        return self.head(torch.cat([own, others.reshape(own.shape)], -1))


def make_env(count: int) -> TransformedEnv:
    return TransformedEnv(Shifts(count), StepCounter(EPISODE)).append_transform(RewardSum())


def train(config: Config) -> None:
    env, test_env = make_env(config.episodes_per_batch), make_env(1000)
    inputs = [OBSERVATION, PRESENT] if config.read_mask else [OBSERVATION]
    logits = TensorDictModule(TeamAttention(MEMBERS, MEMBERS), inputs, [("agents", "logits")])
    actor = parts.categorical_actor(logits, group=("agents",))
    critic = TensorDictModule(TeamAttention(MEMBERS, 1), inputs, [("agents", "state_value")])

    loss = MAPPOLoss(actor, critic, entropy_coeff=0.05)
    loss.set_group("agents")
    # A choice of post earns at once, so a long horizon would only add noise.
    loss.make_value_estimator(gamma=0.5, lmbda=0.5)
    learner = rlcore.Learner(loss, lr=config.lr, max_grad_norm=1.0, compile=config.compile)

    run = Run(config, learner, config.iterations, Trial(test_env, actor, EPISODE))
    ranked = TensorDictModule(by_rank, [OBSERVATION, PRESENT], [ACTION])
    at_random, best = (Trial(test_env, policy, EPISODE).evaluate() for policy in (None, ranked))
    run.say(f"A random policy earns {at_random:.2f}, and the best {best:.2f}.")
    for batch in run.batches(parts.collect(env, actor, config.episodes_per_batch * EPISODE)):
        run.check(batch)
        loss.value_estimator(batch)
        steps = batch.reshape(-1)
        metrics = learner.fit(steps, epochs=4, minibatch_size=512)
        run.log(batch.numel(), metrics, episode_return(batch), **run.evaluate(every=10))


if __name__ == "__main__":
    launch(Config, train)
