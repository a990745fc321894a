"""What the VMAS examples share: their options, the environment, per-agent networks, and evaluation."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from tensordict import TensorDictBase
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl import modules as rl
from torchrl.envs import Compose, EnvBase, MarlGroupMapType, RewardSum, StepCounter, TransformedEnv, VmasEnv

import rlcore
from rlcore.objectives import LossModule, SoftUpdate

sys.path.append(str(Path(__file__).resolve().parents[1]))

from harness import Options, Run, UsageError, episode_return, evaluate, launch, option, parts
from harness.options import choose_from

with contextlib.redirect_stderr(io.StringIO()):  # VMAS imports the retired Gym, which prints a notice.
    import vmas

__all__ = ["Options", "Run", "UsageError", "launch", "option", "parts"]

OBSERVATION, ACTION = ("agents", "observation"), ("agents", "action")
# What a replay buffer keeps: the agents have a reward each, and the flags are the team's.
TRANSITION = (
    OBSERVATION,
    ACTION,
    ("next", *OBSERVATION),
    ("next", "agents", "reward"),
    ("next", "done"),
    ("next", "terminated"),
)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class Scenario:
    n_agents: int = option(3, 1)


@dataclass
class Env:
    scenario_name: str = "navigation"
    max_steps: int = option(100, 1)
    scenario: Scenario = field(default_factory=Scenario)


@dataclass
class Model:
    shared_parameters: bool = True
    width: int = option(64, 1)


@dataclass
class ActorCriticModel(Model):
    centralised_critic: bool = True


@dataclass
class Collection:
    frames_per_batch: int = option(3000, 1)
    n_iters: int = option(20, 1)


@dataclass
class Train:
    """An epoch is as many minibatches as make up one collected batch."""

    num_epochs: int = option(8, 1)
    minibatch_size: int = option(256, 1)
    lr: float = option(1e-3, 0)
    max_grad_norm: float = option(10.0, 1e-9)
    device: str = "cpu"


@dataclass
class Eval:
    evaluation_interval: int = option(5, 0)
    evaluation_episodes: int = option(100, 1)
    render: bool = False


@dataclass
class Bootstrapping:
    gamma: float = option(0.9, 0, 1)
    tau: float = option(0.01, 0, 1)


@dataclass
class Exploration:
    """Epsilon, or the deviation of the noise, falls from ``start`` to ``end`` over ``frames``."""

    start: float = option(0.8, 0, 1)
    end: float = option(0.05, 0, 1)
    frames: int = option(30_000, 1)


@dataclass
class Buffer:
    memory_size: int = option(100_000, 1)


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


class Team:
    """A VMAS task. Under torchrun each rank has its share of the environments.

    Attributes:
        frames: the steps that this rank collects in each iteration.
        minibatch: this rank's share of a minibatch.
        updates: the number of minibatches in each iteration.
    """

    def __init__(self, config: Config, continuous: bool, launcher_ok: bool = False) -> None:
        self.config, self.continuous, self.device = config, continuous, config.train.device
        self._refuse_mistakes(launcher_ok)
        self.frames, self.minibatch = (
            config.collector.frames_per_batch // RANKS,
            max(config.train.minibatch_size // RANKS, 1),
        )
        self.updates = config.train.num_epochs * -(-self.frames // self.minibatch)
        self.test_env = self.make_env(config.eval.evaluation_episodes, config.seed + 1)
        self.env = self.make_env(self.frames // config.env.max_steps, config.seed + 1000 * RANK)
        spec = self.action_spec = self.env.full_action_spec_unbatched[ACTION]
        self.agents, self.observations = self.env.observation_spec[OBSERVATION].shape[-2:]
        self.actions = spec.shape[-1] if continuous else spec.space.n

    def _refuse_mistakes(self, launcher_ok: bool) -> None:
        config = self.config
        if config.env.scenario_name not in vmas.scenarios + vmas.mpe_scenarios + vmas.debug_scenarios:
            raise UsageError(
                f"env.scenario_name is {config.env.scenario_name}. "
                f"{choose_from(config.env.scenario_name, vmas.scenarios + vmas.mpe_scenarios)}"
            )
        if RANKS > 1 and not launcher_ok:
            raise UsageError("This example runs in one process. Valid under torchrun: mappo_ippo.py.")
        if config.collector.frames_per_batch % (config.env.max_steps * RANKS):
            raise UsageError(
                f"collector.frames_per_batch is {config.collector.frames_per_batch}. Valid: a multiple of "
                f"env.max_steps times the processes, {config.env.max_steps * RANKS}."
            )
        try:
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError):
            raise UsageError(
                f"train.device is {self.device}. Valid here: cpu{', cuda' * torch.cuda.is_available()}."
            ) from None
        if config.eval.render and sys.platform == "linux" and not os.environ.get("DISPLAY"):
            raise UsageError(
                "eval.render=true needs a display. Without one, install Xvfb (on Debian: apt-get install xvfb xauth "
                f"libglu1-mesa libgl1-mesa-dri) and run: xvfb-run -a python {sys.argv[0]} eval.render=true"
            )

    def make_env(self, count: int, seed: int) -> EnvBase:
        settings = self.config.env
        try:
            base = VmasEnv(
                settings.scenario_name,
                num_envs=count,
                continuous_actions=self.continuous,
                device=self.device,
                seed=seed,
                group_map=MarlGroupMapType.ALL_IN_ONE_GROUP,
                n_agents=settings.scenario.n_agents,
            )
        except (AssertionError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"VMAS cannot build {settings.scenario_name} with {settings.scenario.n_agents} alike "
                f"agents ({error}). Valid: navigation, balance, and others."
            ) from None
        if base.het_specs:
            raise UsageError(
                f"The agents of {settings.scenario_name} have different spaces. Valid: navigation, "
                "balance, and others; or see mixed_teams.py."
            )
        # VmasEnv(max_steps=...) would report the time limit as a termination. StepCounter truncates.
        return TransformedEnv(
            base,
            Compose(StepCounter(settings.max_steps), RewardSum([base.reward_key], [("agents", "episode_reward")])),
        )

    def network(self, inputs: int, outputs: int, centralised: bool = False, activation: type = nn.Tanh) -> nn.Module:
        model = self.config.model
        # With shared weights, a central critic would give all agents one value, although their rewards differ.
        shared = model.shared_parameters and not centralised
        return rl.MultiAgentMLP(
            inputs,
            outputs,
            self.agents,
            centralized=centralised,
            share_params=shared,
            num_cells=[model.width] * 2,
            activation_class=activation,
            device=self.device,
        )

    def module(self, outputs: int, name: str, centralised: bool = False, with_action: bool = False) -> TensorDictModule:
        """Return a network from each agent's observation, and perhaps its action, to ``("agents", name)``."""
        activation = nn.ReLU if with_action else nn.Tanh
        network = self.network(self.observations + self.actions * with_action, outputs, centralised, activation)
        return TensorDictModule(network, [OBSERVATION, ACTION][: 1 + with_action], [("agents", name)])

    def gaussian_actor(self) -> rl.ProbabilisticActor:
        moments = [("agents", "loc"), ("agents", "scale")]
        trunk = nn.Sequential(self.network(self.observations, 2 * self.actions), NormalParamExtractor())
        return rl.ProbabilisticActor(
            TensorDictModule(trunk, [OBSERVATION], moments),
            in_keys=moments,
            out_keys=[ACTION],
            distribution_class=rl.TanhNormal,
            distribution_kwargs={"low": self.action_spec.space.low, "high": self.action_spec.space.high},
            return_log_prob=True,
        )

    def greedy(self, *trunk: Any) -> TensorDictSequential:
        """Return the policy that takes each agent's best action. The trunk writes ``("agents", "action_value")``."""
        keys = [ACTION, ("agents", "action_value"), ("agents", "chosen_action_value")]
        trunk = trunk or (self.module(self.actions, "action_value"),)
        return TensorDictSequential(*trunk, rl.QValueModule("categorical", keys[1], out_keys=keys))

    def epsilon_greedy(self) -> rl.EGreedyModule:
        return rl.EGreedyModule(self.env.full_action_spec_unbatched, action_key=ACTION, device=self.device)

    def mixer(self, kind: str) -> TensorDictModule:
        utilities = ("agents", "chosen_action_value")
        if kind == "vdn":
            return TensorDictModule(rl.VDNMixer(self.agents, self.device), [utilities], ["chosen_action_value"])
        mixer = rl.QMixer((self.agents, self.observations), 32, self.agents, self.device)
        return TensorDictModule(mixer, [utilities, OBSERVATION], ["chosen_action_value"])

    def exploration(self, run: Run) -> float:
        schedule = self.config.exploration
        return parts.annealed(schedule.start, schedule.end, run.frames, schedule.frames)

    def learner_with_targets(self, loss: LossModule) -> rlcore.Learner:
        train, updater = self.config.train, SoftUpdate(loss, tau=self.config.loss.tau)
        return rlcore.Learner(
            loss, lr=train.lr, max_grad_norm=train.max_grad_norm, target_updater=updater, compile=self.config.compile
        )

    def train_from_replay(self, loss: LossModule, policy: Any, behaviour: Any, noise: Tensor | None = None) -> None:
        """Collect with ``behaviour``, learn from replayed steps, and evaluate ``policy``. ``noise`` is annealed."""
        learner = self.learner_with_targets(loss)
        buffer = parts.replay(self.config.buffer.memory_size, self.minibatch, self.device)
        run = Run(self.config, learner, self.config.collector.n_iters)

        def anneal() -> None:
            if noise is not None:
                noise.fill_(self.exploration(run))

        anneal()
        for batch in run.batches(parts.collect(self.env, behaviour, self.frames)):
            run.check(batch)
            buffer.extend(batch.select(*TRANSITION).reshape(-1))
            for _ in range(self.updates):
                metrics = learner.step(buffer.sample())
            self.finish_iteration(run, policy, batch, metrics)
            anneal()

    def finish_iteration(self, run: Run, policy: Any, batch: TensorDictBase, metrics: TensorDictBase) -> None:
        """Evaluate if that is due, log, and save; after the last iteration, render if that was asked for."""
        steps, settings = self.config.env.max_steps, self.config.eval
        score = evaluate(self.test_env, policy, steps) if run.is_due(settings.evaluation_interval) else None
        run.log(batch.numel(), metrics, episode_return(batch, ("agents", "episode_reward")), eval_return=score)
        if settings.render and run.is_main and run.iteration == run.iterations:
            pictures: list[Image.Image] = []

            def snap(env: EnvBase, _: TensorDictBase) -> None:
                pictures.append(Image.fromarray(env.render(mode="rgb_array")).resize((280, 280), Image.LANCZOS))

            evaluate(self.test_env, policy, steps, callback=snap)
            pictures[0].save(
                run.folder / "team.gif",
                save_all=True,
                append_images=pictures[1:],
                duration=50,
                loop=0,
                optimize=True,
            )
            run.say(f"Saved {run.folder / 'team.gif'}")
