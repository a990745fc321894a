"""What the scripts that learn from whole episodes share: their options, the agents' network, and playing.

All agents are one team with discrete actions, as in EPyMARL. The network acts on plain tensors, and each step goes
into arrays that were made beforehand, since a TensorDict for each step would take longer than a light simulator does.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import team  # isort: skip

import evaluation
import games
import numpy as np
import torch
from harness import Options, Run, Trial, UsageError, option
from harness.options import check_device, check_fits
from harness.trial import Outcomes, means, named_numbers
from parallel_games import ParallelGames
from simulators import Simulators
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import Tensor, nn
from torchrl.data import ReplayBuffer

import rlcore
from rlcore.modules import AgentMLP, RecurrentAgent, Standardizer
from rlcore.objectives import HardUpdate, LossModule, SoftUpdate, TargetNetUpdater

Choose = Callable[[Tensor, Tensor | None], Tensor]  # From the network's outputs, and the legal actions.
LOG_FRAMES, LOG_SECONDS = 10_000, 60  # The most between two rows of the log.
MOST_TEST_COPIES = 50


@dataclass
class Model:
    recurrent: bool = option()
    width: int = option(low=1, high=8192)
    shared_parameters: bool = option()
    agent_id: bool = option()
    last_action: bool = option()
    standardize_observations: bool = option()


@dataclass
class Collection:
    frames: int = option(low=1)
    episodes: int = option(low=1, high=4096)  # They are played side by side, between updates.


@dataclass
class Loss:
    gamma: float = option(low=0, high=1)
    standardize_rewards: bool = option()
    target_update: float = option(low=0)  # Up to 1 it is tau. Above, it is the batches between two copies.


@dataclass
class Train:
    lr: float = option(low=0)
    max_grad_norm: float = option(low=1e-9)
    device: str = option()


@dataclass
class Eval(evaluation.Options):
    frames: int = option(low=0)  # between two evaluations; 0 for none


@dataclass
class Config(Options):
    env: games.Options = field(default_factory=games.Options)
    model: Model = field(default_factory=Model)
    collector: Collection = field(default_factory=Collection)
    eval: Eval = field(default_factory=Eval)


def greedy(outputs: Tensor, legal: Tensor | None, epsilon: float = 0.0) -> Tensor:
    best = outputs.argmax(-1)
    return evaluation.sometimes_random(best, legal, choices=outputs.shape[-1], epsilon=epsilon) if epsilon else best


def sampled(logits: Tensor, legal: Tensor | None) -> Tensor:
    return (logits.softmax(-1) / torch.empty_like(logits).exponential_().clamp_min(1e-20)).argmax(-1)


def target_updater(loss: LossModule, pace: float, updates_per_batch: int = 1) -> TargetNetUpdater:
    """Return what moves the targets at this ``loss.target_update``, if it is stepped several times for each batch."""
    if pace > 1:
        return HardUpdate(loss, value_network_update_interval=round(pace * updates_per_batch))
    return SoftUpdate(loss, tau=1 - (1 - pace) ** (1 / updates_per_batch))


class Team:
    """A task and its agents' network, which gives a number for each action.

    Played episodes are rows of ``max_steps + 1`` steps, with no "next". ``batch`` makes a loss's batch of them.

    Attributes:
        state: the size of the batch's "state": the task's own, or all observations joined.
        legal: the key of the action masks, if there are any.
        frames: the steps that ``collect`` has played, those before a resume included.
    """

    def __init__(self, config: Config) -> None:
        self.config, self.device, model = config, config.train.device, config.model
        check_device(self.device)
        if team.RANKS > 1:
            raise UsageError("This example runs in one process. For more simulators, set env.processes.")
        renders = config.command == "render" or (config.command == "train" and config.eval.render)
        wishes = games.Wishes(self.device, continuous=False, one_team=True, separate_heads=False, renders=renders)
        self._found = games.find(config.env, wishes)
        self.games = self._found.simulators(config.collector.episodes, 2 * config.seed)
        roster, self.steps = self.games.roster, self._found.max_steps
        if roster.moves[0].kind != "index":
            raise UsageError(f"{config.env.scenario_name} gives no discrete actions. Run mappo_ippo.py or sac.py.")
        self.agents, self.features, self.actions = len(roster.moves), max(roster.features), roster.choices
        self.state = roster.state or self.agents * self.features
        self.legal = ("agents", "action_mask") if roster.has_masks else None
        self.has_team_reward = self.games.rules.team_reward != "own" or roster.has_one_reward
        optional = {"state": roster.state, "action_mask": roster.has_masks, "mask": roster.come_and_go}
        self._seen = ["observation", *[name for name, is_there in optional.items() if is_there]]
        self.episode_bytes = (self.steps + 1) * sum(x[0].nbytes for x in self.games.now.values())
        check_fits(
            "env.max_steps", self.steps, 4 * max(config.collector.episodes, MOST_TEST_COPIES) * self.episode_bytes
        )

        sizes = (self.features, self.actions, self.agents)
        reads = {"agent_id": model.agent_id, "last_action": model.last_action, "share_params": model.shared_parameters}
        if model.recurrent:
            self.network = RecurrentAgent(*sizes, width=model.width, device=self.device, **reads)
        else:
            self.network = AgentMLP(*sizes, num_cells=[model.width] * 2, device=self.device, **reads)
        self.observations = Standardizer(self.features)
        # Unless it is updated, it changes no reward.
        self.rewards = Standardizer(1 if self.has_team_reward else self.agents, clip=None)
        self.statistics = nn.ModuleDict({"observations": self.observations, "rewards": self.rewards}).to(self.device)

    def module(self, writes: str) -> TensorDictModule:
        """Return the network as a loss takes it."""
        model = self.config.model
        reads = ["observation", *["memory"] * model.recurrent, *["last_action"] * model.last_action]
        outputs = [("agents", writes), *[("next", "agents", "memory")] * model.recurrent]
        return TensorDictModule(self.network, [("agents", name) for name in reads], outputs)

    def play(self, games: Simulators, choose: Choose, watch: Callable[[], object] = lambda: None) -> TensorDict:
        """Return one episode of each copy. "real" is false on the padding after its end."""
        size, names = (games.copies, self.steps + 1), [*self._seen, "reward", "done", "terminated"]
        rows = {name: np.zeros((*size, *games.now[name].shape[1:]), games.now[name].dtype) for name in names}
        rows |= {"action": np.zeros((*size, self.agents), np.int64), "real": np.zeros(size, bool)}
        scores = np.zeros((*size, self.agents, self.actions), np.float32)
        games.reset()
        with torch.inference_mode():
            acting = self._acting(games, choose)
            for t in range(self.steps + 1):
                watch()
                for name in names:  # The reward and the flags are those of the step before.
                    rows[name][:, t] = games.now[name]
                if games.now["done"].all():
                    break
                rows["real"][:, t] = ~games.now["done"][:, 0]
                scores[:, t], rows["action"][:, t] = next(acting)
                games.step(rows["action"][:, t, :, None])
        played = TensorDict(rows, size)
        played["log_prob"] = torch.from_numpy(scores).log_softmax(-1).gather(-1, played["action"][..., None])[..., 0]
        return played.to(self.device)

    def _acting(self, games: Simulators, choose: Choose) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the network's outputs and the actions for what the copies show now, from an episode's start on."""
        model, seen, masks = (
            self.config.model,
            *[torch.from_numpy(games.now[x]) for x in ("observation", "action_mask")],
        )
        memory, last_action = None, torch.zeros(masks.shape, device=self.device) if model.last_action else None
        while True:
            observation = self._standardized(seen.to(self.device))
            if model.recurrent:
                outputs, memory = self.network(observation, memory, last_action)
            else:
                outputs = self.network(observation, last_action)
            legal = masks.to(self.device) if self.legal else None
            outputs = outputs if legal is None else outputs.masked_fill(~legal, -torch.inf)
            action = choose(outputs, legal)
            last_action = self._one_hot(action) if model.last_action else None
            yield outputs.cpu().numpy(), action.cpu().numpy()

    def _standardized(self, observation: Tensor) -> Tensor:
        return self.observations(observation) if self.config.model.standardize_observations else observation

    def _one_hot(self, action: Tensor) -> Tensor:
        return nn.functional.one_hot(action, self.actions).float()

    def batch(self, rows: TensorDictBase) -> TensorDict:
        """Return played episodes as a batch ``[episodes, steps]``. A compiled update gets one length, the longest."""
        steps = self.steps if self.config.compile else int(rows["real"].sum(1).max())
        now, ahead = slice(steps), slice(1, steps + 1)
        observation = self._standardized(rows["observation"])
        seen = {("agents", name): rows[name] for name in self._seen if name != "state"}
        seen["agents", "observation"] = observation
        seen["state"] = rows["state"] if "state" in self._seen else observation.flatten(-2)
        if self.config.model.last_action:
            seen["agents", "last_action"] = nn.functional.pad(self._one_hot(rows["action"]), (0, 0, 0, 0, 1, 0))
        entries = {key: x[:, now] for key, x in seen.items()} | {("next", key): x[:, ahead] for key, x in seen.items()}
        reward = self.rewards(self._rewards_of(rows)[:, ahead])
        entries |= (
            {("next", "reward"): reward} if self.has_team_reward else {("next", "agents", "reward"): reward[..., None]}
        )
        entries |= {("next", name): rows[name][:, ahead] for name in ("done", "terminated")}
        entries["agents", "action"], entries["collector", "mask"] = rows["action"][:, now], rows["real"][:, now]
        if "log_prob" in rows.keys():
            entries["agents", "action_log_prob"] = rows["log_prob"][:, now]
        return TensorDict(entries, [len(rows), steps], device=self.device)

    def _rewards_of(self, rows: TensorDictBase) -> Tensor:
        return rows["reward"][..., :1] if self.has_team_reward else rows["reward"]

    def returns(self, rows: TensorDictBase) -> list[float]:
        """Return each episode's: the team's, or the mean of the agents' own."""
        return rows["reward"].sum(1).mean(-1).tolist()

    def run(self, learner: rlcore.Learner, policy: TensorDictModuleBase, buffer: ReplayBuffer | None = None) -> Run:
        config = self.config
        if config.model.standardize_observations:
            key = [("agents", "observation")]
            policy = TensorDictSequential(TensorDictModule(self.observations, key, key), policy)
        copies = min(config.eval.evaluation_episodes, MOST_TEST_COPIES)
        env = ParallelGames(self._found.simulators(copies, 2 * config.seed + 1), self.device)
        trial = _Trial(env, policy, self.steps, config.eval.evaluation_episodes, "team.gif", config.eval.render)
        trial.statistics, trial.team = self.statistics, self
        run = Run(config, learner, config.eval.goal(frames=config.collector.frames), trial, buffer)
        reward = "the team's reward" if self.has_team_reward else "a reward each"
        run.say(f"One team of {self.agents} agents with {reward}, in episodes of up to {self.steps} steps.")
        return run

    def collect(self, run: Run, choose: Choose, metrics: dict[str, object]) -> Iterator[TensorDict]:
        """Yield played episodes until the run is complete, and log what the loop's body has put into ``metrics``."""
        config, self.frames = self.config, run.frames
        for _ in run:
            returns, deadline = [], time.monotonic() + LOG_SECONDS
            marks = [(run.frames // every + 1) * every for every in (LOG_FRAMES, config.eval.frames) if every]
            while not returns or (
                self.frames < min(*marks, config.collector.frames)
                and time.monotonic() < deadline
                and not run.interrupted
            ):
                rows = self.play(self.games, choose)
                returns += self.returns(rows)
                self.frames += int(rows["real"].sum())
                if config.loss.standardize_rewards:
                    self.rewards.update(self._rewards_of(rows)[:, 1:], rows["real"][:, :-1])
                yield rows
                if config.model.standardize_observations:  # Only now: PPO must start as the policy that played.
                    is_seen = rows["real"][..., None] & rows["mask"] if "mask" in self._seen else rows["real"]
                    self.observations.update(rows["observation"], is_seen)
            frames = self.frames - run.frames
            numbers = named_numbers("train_", [one for own in self.games.take_endings() for one in own])
            values = means({"train_return": returns, **numbers}) | {"episode_length": frames / len(returns)}
            run.log(frames, metrics, **values, **run.evaluate(config.eval.frames, frames))


class _Trial(Trial):
    """Plays as the team does in training. ``policy`` is only exported."""

    team: Team

    def _choose(self) -> Choose:
        how = self.team.config.eval
        return sampled if how.policy == "sampled" else partial(greedy, epsilon=how.epsilon * (how.policy != "greedy"))

    def outcomes(self) -> Outcomes:
        games, returns, endings = self.env.games, [], []
        games.take_endings()
        with torch.random.fork_rng(devices=[]):
            while len(returns) < self.episodes:
                returns += self.team.returns(self.team.play(games, self._choose()))
                endings += [only for (only,) in games.take_endings()]
        return {"eval_return": returns[: self.episodes], **named_numbers("eval_", endings[: self.episodes])}

    def play(self, callback: Callable[[], None]) -> TensorDictBase:
        games = self.env.games
        return self.team.play(games, self._choose(), lambda: games.now["done"][0] or callback())

    def export(self, path: Path) -> None:
        example, team = self.env.reset(), self.team
        super().export(
            path, example.set(("agents", "last_action"), torch.zeros(len(example), team.agents, team.actions))
        )
