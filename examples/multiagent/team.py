"""What the scripts for any team task share: their options, the task, and its groups of agents."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness import Options, Run, Trial, UsageError, episode_return, launch, option, parts  # isort: skip

import games
import torch
from harness.options import check_fits
from harness.stored import RANK, RANKS
from harness.trial import named_returns
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.data import Composite, ReplayBuffer
from torchrl.envs import EnvBase, RewardSum, StepCounter, TransformedEnv

import rlcore
from rlcore.objectives import LossModule

__all__ = ["RANKS", "Options", "Run", "Trial", "UsageError", "episode_return", "launch", "option", "parts"]

# These give the options' types and ranges. Their defaults are in the YAML file beside each script.


@dataclass
class Env:
    """``scenario_name`` is one of VMAS's, or the import path of your own or of a PettingZoo parallel environment."""

    scenario_name: str = option()
    scenario: dict[str, Any] = field(default_factory=dict)  # Its own arguments.
    continuous_actions: bool | None = None  # By default what the algorithm needs, or else the task's own kind.
    max_steps: int = option(low=1)
    build_seconds: float = option(10.0, 1, 10**6)


@dataclass
class Model:
    shared_parameters: bool = option()
    width: int = option(low=1)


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
class Eval:
    evaluation_interval: int = option(low=0)
    evaluation_episodes: int = option(low=1)
    render: bool = option()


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


class Group:
    """Agents with the same spaces: their sizes and keys, and the heads that turn a network into their policy."""

    def __init__(self, env: EnvBase, name: str) -> None:
        self.name, self.observation, self.action = name, (name, "observation"), (name, "action")
        self.spec = env.full_action_spec_unbatched[self.action]
        self.is_continuous = self.spec.dtype.is_floating_point
        self.agents, self.observations = env.observation_spec[self.observation].shape[-2:]
        self.actions = self.spec.shape[-1] if self.is_continuous else self.spec.space.n
        self.legal = (name, "action_mask") if "action_mask" in env.observation_spec[name].keys() else None

    def module(self, network: nn.Module, writes: str, reads: tuple[str, ...] = ("observation",)) -> TensorDictModule:
        return TensorDictModule(network, [(self.name, key) for key in reads], [(self.name, writes)])

    def gaussian_policy(self, network: nn.Module) -> rl.ProbabilisticActor:
        """The network gives a mean and a deviation for each action, whose samples are squashed into the bounds."""
        moments = [(self.name, "loc"), (self.name, "scale")]
        return rl.ProbabilisticActor(
            TensorDictModule(nn.Sequential(network, NormalParamExtractor()), [self.observation], moments),
            in_keys=moments,
            out_keys=[self.action],
            distribution_class=rl.TanhNormal,
            distribution_kwargs={"low": self.spec.space.low, "high": self.spec.space.high},
            return_log_prob=True,
        )

    def deterministic_policy(self, network: nn.Module) -> TensorDictSequential:
        """The network's output is squashed into the action's bounds."""
        squash = rl.TanhModule([self.action], low=self.spec.space.low, high=self.spec.space.high)
        return TensorDictSequential(self.module(network, "action"), squash)

    def categorical_policy(self, network: nn.Module) -> rl.ProbabilisticActor:
        """The network gives a logit for each action, and a legal one is sampled."""
        return parts.categorical_actor(self.module(network, "logits"), group=(self.name,), legal=self.legal)

    def greedy_policy(self, *trunk: TensorDictModule) -> TensorDictSequential:
        """The trunk writes the group's "action_value", and the best legal action is taken."""
        keys = [self.action, (self.name, "action_value"), (self.name, "chosen_action_value")]
        return TensorDictSequential(*trunk, rl.QValueModule("categorical", keys[1], self.legal, out_keys=keys))

    def epsilon_greedy(self) -> rl.EGreedyModule:
        spec = Composite({self.action: self.spec.clone()})
        return rl.EGreedyModule(spec, action_key=self.action, action_mask_key=self.legal, device=self.spec.device)

    def gaussian_noise(self) -> rl.AdditiveGaussianModule:
        spec = Composite({self.action: self.spec})
        noise = rl.AdditiveGaussianModule(spec, action_key=self.action, device=self.spec.device)
        noise.std = ((self.spec.space.high - self.spec.space.low) / 2).nan_to_num(posinf=1.0)
        return noise


def together(losses: Mapping[str, LossModule]) -> LossModule:
    """Return the groups' losses as one."""
    return rlcore.CombinedLoss(losses) if len(losses) > 1 else next(iter(losses.values()))


class Task:
    """The environments for training and for evaluation. Under torchrun each rank has its share of the former.

    ``continuous`` is the kind of action that the algorithm needs, or None if it takes both.

    Attributes:
        frames: the steps that this rank collects in each iteration.
        minibatch: this rank's share of a minibatch.
        updates: the number of minibatches in each iteration.
    """

    def __init__(self, config: Config, continuous: bool | None = None, runs_on_ranks: bool = False) -> None:
        self.config, env, device = config, config.env, config.train.device
        self._refuse_mistakes(continuous, runs_on_ranks)
        self.frames = config.collector.frames_per_batch // RANKS
        self.minibatch = max(config.train.minibatch_size // RANKS, 1)
        self.updates = config.train.num_epochs * -(-self.frames // self.minibatch)
        wanted = env.continuous_actions if continuous is None else continuous
        renders = config.command == "render" or (config.command == "train" and config.eval.render)
        self._make = games.find(
            env.scenario_name,
            env.scenario,
            device=device,
            continuous=wanted,
            renders=renders,
            seconds=env.build_seconds,
        )
        one = self.make_env(1, config.seed)
        self.groups = [Group(one, name) for name in one.group_map]
        if wanted is not None and any(group.is_continuous != wanted for group in self.groups):
            raise UsageError(
                f"{env.scenario_name} gives no {'continuous' if wanted else 'discrete'} actions. Ask for them with its "
                "own env.scenario.<argument>, or run mappo_ippo.py or sac.py without env.continuous_actions."
            )
        self._refuse_absurd_sizes(one.fake_tensordict())
        self.test_env = self.make_env(config.eval.evaluation_episodes, config.seed + 1)
        self.env = self.make_env(self.frames // env.max_steps, config.seed + 1000 * RANK)

    def _refuse_mistakes(self, continuous: bool | None, runs_on_ranks: bool) -> None:
        config, device = self.config, self.config.train.device
        if RANKS > 1 and not runs_on_ranks:
            raise UsageError("This example runs in one process. Valid under torchrun: mappo_ippo.py.")
        if continuous is not None and config.env.continuous_actions not in (None, continuous):
            raise UsageError(f"env.continuous_actions must be {str(continuous).lower()} for this algorithm.")
        if config.collector.frames_per_batch % (config.env.max_steps * RANKS):
            raise UsageError(
                f"collector.frames_per_batch is {config.collector.frames_per_batch}. Valid: a multiple of "
                f"env.max_steps times the processes, {config.env.max_steps * RANKS}."
            )
        try:
            torch.zeros(1, device=device)
        except (RuntimeError, AssertionError, ImportError):
            raise UsageError(f"train.device is {device}. Valid: cpu{', cuda' * torch.cuda.is_available()}.") from None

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
            "eval.evaluation_episodes": config.eval.evaluation_episodes * config.env.max_steps * rollout,
            "model.width": 20 * weights,
            "train.minibatch_size": minibatch * (stored + 32 * agents * width),
            "buffer.memory_size": config.buffer.memory_size * stored if isinstance(config, ReplayConfig) else 0,
        }
        for name, size in sizes.items():
            check_fits(name, f"{attrgetter(name)(config)} for {agents} agents" if size else 0, size)

    def make_env(self, count: int, seed: int) -> TransformedEnv:
        env = TransformedEnv(self._make(count, seed), StepCounter(self.config.env.max_steps))
        for group in env.group_map:
            env.append_transform(RewardSum([(group, "reward")], [(group, "episode_reward")], reset_keys=["_reset"]))
        return env

    def collect(self, *modules: TensorDictModuleBase) -> Iterator[TensorDictBase]:
        """Yield batches of shape ``[environments, steps]``, in which these modules act."""
        return iter(parts.collect(self.env, TensorDictSequential(*modules), self.frames))

    def transitions(self, batch: TensorDictBase) -> TensorDictBase:
        """Return what a replay buffer must keep of a batch."""
        names = ("observation", "mask", "action_mask", "memory", "action", "reward", "done", "terminated")
        keys = [(group.name, name) for group in self.groups for name in names]
        ahead = [("next", key) for key in (*keys, "done", "terminated") if key[-1] != "memory"]
        return batch.select(*keys, *ahead, strict=False)

    def share_rewards(self, batch: TensorDictBase) -> None:
        """Give each agent its group's mean reward."""
        for key in [("next", group.name, "reward") for group in self.groups]:
            batch[key] = batch[key].mean(-2, keepdim=True).expand_as(batch[key]).contiguous()

    def replay(self, steps: int = 1) -> ReplayBuffer:
        """Return a buffer whose rows have this many steps."""
        rows = (max(size // steps, 1) for size in (self.config.buffer.memory_size, self.minibatch))
        return parts.replay(*rows, self.config.train.device)

    def trial(self, *policies: TensorDictModuleBase) -> Trial:
        policy, steps = TensorDictSequential(*policies), self.config.env.max_steps
        return Trial(self.test_env, policy, steps, film="team.gif", films_at_end=self.config.eval.render)

    def returns(self, batch: TensorDictBase) -> dict[str, float]:
        """Return the mean returns of the episodes that ended in the batch."""
        ended = batch["next", "done"].squeeze(-1)
        totals = {group.name: batch["next", group.name, "episode_reward"][ended].squeeze(-1) for group in self.groups}
        return named_returns("train_return", totals)
