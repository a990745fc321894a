"""What the scripts for any team task share: their options, and the task."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness import Options, Run, Trial, UsageError, episode_return, launch, option, parts  # isort: skip

import evaluation
import games
import torch
from groups import Group
from harness.options import check_device, check_fits
from harness.stored import RANK, RANKS
from harness.trial import Outcomes, means, named_numbers, named_returns
from parallel_games import ParallelGames
from tensordict import TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
)
from torch import nn
from torchrl.data import ReplayBuffer
from torchrl.envs import EnvBase, ExplorationType, RewardSum, StepCounter, TransformedEnv, set_exploration_type

import rlcore
from rlcore.modules import Standardizer
from rlcore.objectives import LossModule

__all__ = [
    "RANKS",
    "Options",
    "Run",
    "Trial",
    "UsageError",
    "check_fits",
    "episode_return",
    "launch",
    "option",
    "parts",
]

# These give the options' types and ranges. Their defaults are in the YAML file beside each script.


@dataclass
class Env(games.Options):
    continuous_actions: bool | None = None  # By default what the algorithm needs, or else the task's own kind.
    one_team: bool = False  # Unlike agents are padded into one group. In a Gymnasium task they always are.
    action_heads: bool = option(True, earlier=False)  # In the PPO scripts, each part of an action has a head.


@dataclass
class Model:
    shared_parameters: bool = option()
    width: int = option(low=1)
    standardize_observations: bool = False


@dataclass
class ActorCriticModel(Model):
    centralised_critic: bool = option()


@dataclass
class Collection:
    frames_per_batch: int = option(low=1)
    n_iters: int = option(low=1)


@dataclass
class Train:
    num_epochs: int = option(low=1, high=10**5)  # An epoch is as many minibatches as make up one collected batch.
    minibatch_size: int = option(low=1)
    lr: float = option(low=0)
    max_grad_norm: float = option(low=1e-9)
    device: str = option()


@dataclass
class Eval(evaluation.Options):
    evaluation_interval: int = option(low=0)


@dataclass
class Bootstrapping:
    gamma: float = option(low=0, high=1)
    tau: float = option(low=0, high=1)


@dataclass
class PolicyGradient:
    gamma: float = option(low=0, high=1)
    lmbda: float = option(low=0, high=1)
    entropy_eps: float = option(low=0)


@dataclass
class Exploration:
    """Epsilon, or the noise as a share of half the action's range, falls from ``start`` to ``end`` over ``frames``."""

    start: float = option(low=0, high=1)
    end: float = option(low=0, high=1)
    frames: int = option(low=1)

    def after(self, frames: int) -> float:
        return parts.annealed(self.start, self.end, frames, self.frames)


@dataclass
class Buffer:
    memory_size: int = option(low=1)


@dataclass
class Config(Options):
    env: Env = field(default_factory=Env)
    model: Model = field(default_factory=Model)
    collector: Collection = field(default_factory=Collection)
    train: Train = field(default_factory=Train)
    eval: Eval = field(default_factory=Eval)


@dataclass
class ReplayConfig(Config):
    loss: Bootstrapping = field(default_factory=Bootstrapping)
    buffer: Buffer = field(default_factory=Buffer)


@dataclass
class ExploringConfig(ReplayConfig):
    exploration: Exploration = field(default_factory=Exploration)


def together(losses: Mapping[str, LossModule]) -> LossModule:
    """Return the groups' losses as one."""
    return rlcore.CombinedLoss(losses) if len(losses) > 1 else next(iter(losses.values()))


@dataclass
class TeamTrial(Trial):
    """A trial that also reports the numbers in the task's info. ``acting`` plays in the place of the policy."""

    acting: TensorDictModuleBase | None = None
    samples: bool = False

    @torch.no_grad()
    def play(self, callback: Callable[[EnvBase, TensorDictBase], None] | None = None) -> TensorDictBase:
        with set_exploration_type(ExplorationType.RANDOM if self.samples else ExplorationType.DETERMINISTIC):
            return self.env.rollout(self.steps, self.acting, callback, break_when_any_done=False)

    def outcomes(self) -> Outcomes:
        return super().outcomes() | named_numbers("eval_", [own[0] for own in _take_endings(self.env)])


def _take_endings(env: TransformedEnv) -> list[list[dict[str, float]]]:
    return env.base_env.games.take_endings() if isinstance(env.base_env, ParallelGames) else []


class Task:
    """The environments for training and for evaluation. Under torchrun each rank has its share of the former.

    ``continuous`` is the kind of action that the algorithm needs, or None if it takes both. With ``takes_heads`` it
    also takes an action that has parts.

    Attributes:
        steps: the most that an episode has.
        frames: the steps that this rank collects in each iteration.
        minibatch: this rank's share of a minibatch.
        updates: the number of minibatches in each iteration.
    """

    def __init__(
        self, config: Config, continuous: bool | None = None, runs_on_ranks: bool = False, takes_heads: bool = False
    ) -> None:
        self.config, env, device = config, config.env, config.train.device
        self._refuse_mistakes(continuous, runs_on_ranks)
        self.frames = config.collector.frames_per_batch // RANKS
        self.minibatch = max(config.train.minibatch_size // RANKS, 1)
        self.updates = config.train.num_epochs * -(-self.frames // self.minibatch)
        self.goal = config.eval.goal(config.collector.n_iters)
        wanted = env.continuous_actions if continuous is None else continuous
        renders = config.command == "render" or (config.command == "train" and config.eval.render)
        wishes = games.Wishes(device, wanted, env.one_team, takes_heads and env.action_heads, renders)
        self._found = games.find(env, wishes)
        self.steps = self._found.max_steps
        if config.collector.frames_per_batch % (self.steps * RANKS):
            raise UsageError(
                f"collector.frames_per_batch is {config.collector.frames_per_batch}. Valid: a multiple of "
                f"env.max_steps times the processes, {self.steps * RANKS}."
            )
        one, standardizes = self.make_env(1, config.seed), config.model.standardize_observations
        self.groups = [Group(one, name, standardizes) for name in one.group_map]
        self.standardizers = nn.ModuleList(
            TensorDictModule(Standardizer(group.observations), [(group.name, "observation")], [group.observation])
            for group in self.groups
            if standardizes
        ).to(device)
        if wanted is not None and any(group.is_continuous != wanted for group in self.groups):
            raise UsageError(
                f"{env.scenario_name} gives no {'continuous' if wanted else 'discrete'} actions. Ask for them with its "
                "own env.scenario.<argument>, or run mappo_ippo.py or sac.py without env.continuous_actions."
            )
        self._refuse_absurd_sizes(one.fake_tensordict())
        self.test_env = self.make_env(config.eval.evaluation_episodes, config.seed + 1)
        self.env = self.make_env(self.frames // self.steps, config.seed + 1000 * RANK)

    def _refuse_mistakes(self, continuous: bool | None, runs_on_ranks: bool) -> None:
        config = self.config
        if RANKS > 1 and not runs_on_ranks:
            raise UsageError("This example runs in one process. Valid under torchrun: mappo_ippo.py.")
        if RANKS > 1 and config.model.standardize_observations:
            raise UsageError(
                "model.standardize_observations keeps one process's statistics. Valid under torchrun: false."
            )
        if continuous is not None and config.env.continuous_actions not in (None, continuous):
            raise UsageError(f"env.continuous_actions must be {str(continuous).lower()} for this algorithm.")
        check_device(config.train.device)

    def _refuse_absurd_sizes(self, step: TensorDictBase) -> None:
        config, agents, width = self.config, sum(group.agents for group in self.groups), self.config.model.width
        # Weights have a gradient, two moments and a target. A central critic has inputs for every pair of agents.
        is_shared = config.model.shared_parameters and not getattr(config.model, "centralised_critic", False)
        copies = 1 if is_shared else agents
        weights = sum(copies * width * (group.agents * group.observations + width) for group in self.groups)
        rollout, stored = 3 * step.bytes(), self.transitions(step).bytes()  # Its steps are listed, then stacked.
        minibatch = self.minibatch if isinstance(config, ReplayConfig) else min(self.minibatch, self.frames)
        sizes = {
            "collector.frames_per_batch": self.frames * rollout,
            "eval.evaluation_episodes": config.eval.evaluation_episodes * self.steps * rollout,
            "model.width": 20 * weights,
            "train.minibatch_size": minibatch * (stored + 32 * agents * width),
            "buffer.memory_size": config.buffer.memory_size * stored if isinstance(config, ReplayConfig) else 0,
        }
        for name, size in sizes.items():
            check_fits(name, f"{attrgetter(name)(config)} for {agents} agents" if size else 0, size)

    def make_env(self, count: int, seed: int) -> TransformedEnv:
        found, device = self._found, self.config.train.device
        copies = (
            found.on_device(count, seed) if found.on_device else ParallelGames(found.simulators(count, seed), device)
        )
        env = TransformedEnv(copies, StepCounter(self.steps))
        for group in env.group_map:
            env.append_transform(RewardSum([(group, "reward")], [(group, "episode_reward")], reset_keys=["_reset"]))
        return env

    def collect(self, *modules: TensorDictModuleBase) -> Iterator[TensorDictBase]:
        """Yield batches of shape ``[environments, steps]``, in which these modules act."""
        for batch in parts.collect(self.env, TensorDictSequential(*self.standardizers, *modules), self.frames):
            yield self.standardized(batch)
            self.observe(batch)  # Only now, because a policy that learns from a batch must start as the one that acted.

    def standardized(self, batch: TensorDictBase) -> TensorDictBase:
        for stage in self.standardizers:
            stage(batch)
            stage(batch["next"])
        return batch

    def observe(self, batch: TensorDictBase) -> None:
        """Add a batch to the statistics of the observations, if they are standardised."""
        for group, stage in zip(self.groups, self.standardizers, strict=False):
            stage.module.update(batch[group.name, "observation"], batch.get((group.name, "mask"), None))

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Return what a replay buffer must keep of a batch."""
        names = (
            "observation",
            "standardized",
            "mask",
            "action_mask",
            "memory",
            "action",
            "reward",
            "done",
            "terminated",
        )
        keys = ["state", *[(group.name, name) for group in self.groups for name in names]]
        ahead = [("next", key) for key in (*keys, "done", "terminated") if key[-1] != "memory"]
        return batch.select(*keys, *ahead, strict=False)

    def share_rewards(self, batch: TensorDictBase) -> None:
        """Give each agent its group's mean reward."""
        for key in [("next", group.name, "reward") for group in self.groups]:
            batch[key] = batch[key].mean(-2, keepdim=True).expand_as(batch[key]).contiguous()

    def replay(self, steps: int = 1) -> ReplayBuffer:
        """Return a buffer whose rows have this many steps."""
        rows = (max(size // steps, 1) for size in (self.config.buffer.memory_size, self.minibatch))
        buffer = parts.replay(*rows, self.config.train.device)
        if self.standardizers:  # A sample gets the statistics of now.
            buffer.append_transform(self.standardized)
        return buffer

    def trial(self, *policies: TensorDictModuleBase) -> Trial:
        how, policy = self.config.eval, TensorDictSequential(*self.standardizers, *policies)
        if how.policy == "sampled" and not any(isinstance(x, ProbabilisticTensorDictModule) for x in policy.modules()):
            raise UsageError("eval.policy is sampled, and this policy is no distribution. Valid: greedy.")
        mistakes = [self._mistakes(group) for group in self.groups] if how.policy == "epsilon_greedy" else []
        return TeamTrial(
            self.test_env,
            policy,
            self.steps,
            film="team.gif",
            films_at_end=how.render,
            statistics=self.standardizers or None,
            acting=TensorDictSequential(policy, *mistakes),
            samples=how.policy == "sampled",
        )

    def _mistakes(self, group: Group) -> TensorDictModule:
        if group.is_continuous or group.has_heads:
            raise UsageError("eval.policy is epsilon_greedy, which needs one choice for each agent. Valid: greedy.")
        replace = partial(evaluation.sometimes_random, choices=group.actions, epsilon=self.config.eval.epsilon)
        return TensorDictModule(replace, [group.action, *[group.legal] * bool(group.legal)], [group.action])

    def returns(self, batch: TensorDictBase) -> dict[str, float]:
        """Return the mean returns of the episodes that ended in the batch, and the means of their infos' numbers."""
        ended = batch["next", "done"].squeeze(-1)
        totals = {group.name: batch["next", group.name, "episode_reward"][ended].squeeze(-1) for group in self.groups}
        endings = [one for own in _take_endings(self.env) for one in own]
        return means(named_returns("train_return", totals) | named_numbers("train_", endings))
