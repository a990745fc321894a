"""Real PettingZoo games through torchrl's wrapper and collector, against plain loops over each game's own log."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from peers import NextStateReconstructor, collector
from pettingzoo import ParallelEnv
from pettingzoo.classic import connect_four_v3, tictactoe_v3
from pettingzoo.utils import BaseWrapper
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import MarlGroupMapType, PettingZooWrapper
from torchrl.modules import MaskedCategorical, ProbabilisticActor, VDNMixer

import rlcore
from rlcore import objectives
from rlcore.objectives.value import GAE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
GAMMA = 0.9


def collect(env, policy, frames, **options):
    return next(iter(collector(env, policy, frames_per_batch=frames, total_frames=frames, **options)))


class Logged(BaseWrapper):
    """Writes down who moved, what each player got, and whether the game ended."""

    def __init__(self, game):
        super().__init__(game)
        self.log = []

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        self.log.append((mover, dict(self.rewards), all(self.terminations.values())))


def board_game(game, one_group, frames=150, **options):
    logged = Logged(game.env())
    groups = MarlGroupMapType.ALL_IN_ONE_GROUP if one_group else None
    env, actors = PettingZooWrapper(logged, use_mask=True, group_map=groups, seed=0), {}
    for group in env.group_map:
        board, moves = (
            env.observation_spec[group, "observation", "observation"],
            env.observation_spec[group, "action_mask"],
        )
        trunk = TensorDictSequential(
            TensorDictModule(
                lambda x: x.flatten(-3).float(), [(group, "observation", "observation")], [(group, "board")]
            ),
            TensorDictModule(
                nn.Linear(board.shape[1:].numel(), moves.shape[-1]), [(group, "board")], [(group, "logits")]
            ),
        )
        reads = {"logits": (group, "logits"), "mask": (group, "action_mask")}
        actors[group] = ProbabilisticActor(
            trunk, reads, [(group, "action")], distribution_class=MaskedCategorical, return_log_prob=True
        )
    batch = collect(env, TensorDictSequential(*actors.values()), frames, **options)
    return batch, logged.log[-frames:], env.group_map, actors


def pieces(group, outputs, name):
    """A value that a loop can repeat: a tenth of the number of pieces on the board."""
    return TensorDictModule(
        lambda x: (x.flatten(-3).sum(-1, True) / 10).expand(*x.shape[:-3], outputs),
        [(group, "observation", "observation")],
        [(group, name)],
    )


def pieces_after(log):
    counts = []
    for t in range(len(log)):
        counts.append(1 if t == 0 or log[t - 1][2] else counts[-1] + 1)
    return counts


boards = pytest.mark.parametrize("game", [tictactoe_v3, connect_four_v3], ids=["tictactoe", "connect four"])
grouping = pytest.mark.parametrize("one_group", [False, True])


@boards
@grouping
@pytest.mark.parametrize("compact", [False, True])
def test_returns_of_a_board_game(game, one_group, compact):
    batch, log, groups, actors = board_game(game, one_group, compact_obs=compact)
    for group, players in groups.items():
        loss = objectives.ClipPPOLoss(actors[group], pieces(group, 1, "state_value"), loss_critic_type="l2")
        loss.make_value_estimator(gamma=GAMMA, lmbda=1.0).set_group(group)
        targets, gains, errors = [], [], []
        for player in players:
            value, row = (pieces_after(log)[-1] - compact) / 10, []
            for (mover, rewards, over), count in zip(log[::-1], pieces_after(log)[::-1], strict=True):
                value = rewards[player] + (0 if over else GAMMA * value)
                row.insert(0, value), errors.append((value - (count - 1) / 10) ** 2)
                gains += [value - (count - 1) / 10] * (mover == player)
            targets.append(row)
        assert_close(loss.value_estimator(batch)[group, "value_target"][..., 0].T, torch.tensor(targets))
        out = loss(batch[torch.randperm(len(batch))])
        found = [float(out[name].detach()) for name in ("loss_objective", "loss_critic", "max_ratio")]
        assert found == pytest.approx([-np.mean(gains), np.mean(errors), 1], abs=1e-5)


@boards
@grouping
def test_joined_turns_of_a_board_game(game, one_group):
    batch, log, groups, _ = board_game(game, one_group)
    counts = pieces_after(log)
    for group, players in groups.items():
        expected = []
        for t in [t for t, (mover, _, _) in enumerate(log) if mover in players]:
            span = log[t : t + 1] if log[t][2] else log[t : t + 2]
            if span[-1][2] or len(span) == 2:
                earned = sum(rewards[log[t][0]] for _, rewards, _ in span)
                expected.append(earned + (0 if span[-1][2] else GAMMA * counts[t + 1] / 10) - (counts[t] - 1) / 10)
        network = pieces(group, batch[group, "action_mask"].shape[-1], "action_value")
        loss = objectives.DQNLoss(network, action_space="categorical", loss_function="l1", reduction="none")
        loss.make_value_estimator(gamma=GAMMA).set_group(group)
        assert_close(loss(rlcore.join_turns(batch, group))["loss"].sum(-1), torch.tensor(expected).abs())


class Skirmish(ParallelEnv):
    """Four agents, of whom two join late. Each may die, and the game has a time limit. Each sees one random number."""

    metadata = {"name": "skirmish"}
    possible_agents = [f"unit_{index}" for index in range(4)]

    def __init__(self, late):
        self.random, self.log, self.late = np.random.default_rng(0), [], late

    def observation_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agents):
        self.seen = {agent: self.random.normal(size=1).astype(np.float32) for agent in agents}
        return self.seen

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, self.possible_agents[: 2 if self.late else 4]
        return self.observe(self.possible_agents), {agent: {} for agent in self.possible_agents}

    def step(self, actions):
        self.time, acted, before = self.time + 1, list(self.agents), self.seen
        there = acted + [f"unit_{self.time}"] * (self.late and self.time in (2, 3))
        dies = {agent: agent in acted and agent != "unit_0" and bool(self.random.random() < 0.15) for agent in there}
        limit = {agent: self.time == 6 and not dies[agent] for agent in there}
        rewards = {agent: float(self.random.normal()) if agent in acted else 0.0 for agent in there}
        self.agents = [agent for agent in there if not dies[agent] and not limit[agent]]
        seen = self.observe(there)
        self.log.append(
            {"acted": acted, "before": before, "after": seen, "rewards": rewards, "dies": dies, "time": self.time}
        )
        return seen, rewards, dies, limit, {agent: {} for agent in there}


def skirmish(reset_on_any, frames=90, **options):
    game = Skirmish(late=not reset_on_any)
    env = PettingZooWrapper(game, use_mask=True, done_on_any=reset_on_any, seed=0)
    batch, log = collect(env, None, frames, **options), game.log[-frames:]
    for step, following in zip(log, [*log[1:], {"time": 1}], strict=True):
        step["last"] = following["time"] == 1
    assert sum(any(step["dies"].values()) for step in log) > 10
    return batch, log


def number(outputs, name):
    return TensorDictModule(lambda x: x.expand(*x.shape[:-1], outputs), [("unit", "observation")], [("unit", name)])


def looped_return(log, t, agent, steps):
    total = 0.0
    for k, step in enumerate(log[t : t + steps]):
        total += GAMMA**k * step["rewards"][agent]
        if step["dies"][agent]:
            return total
        if step["last"]:
            break
    return total + GAMMA ** (k + 1) * float(step["after"][agent][0])


def acting(log):
    return [(t, agent) for t, step in enumerate(log) for agent in sorted(step["acted"])]


resets = pytest.mark.parametrize("reset_on_any", [False, True])


@resets
@pytest.mark.parametrize("ids", [False, True])
def test_returns_with_deaths_and_late_joiners(reset_on_any, ids):
    batch, log = skirmish(reset_on_any)
    estimator = GAE(gamma=GAMMA, lmbda=1.0, value_network=number(1, "state_value"))
    estimator.set_group("unit")
    result = estimator(batch if ids else batch.exclude("collector"))["unit", "value_target"][batch["unit", "mask"]]
    assert_close(result.flatten(), torch.tensor([looped_return(log, t, agent, 99) for t, agent in acting(log)]))


@resets
def test_the_critic_learns_on_the_steps_of_an_agents_own_episode(reset_on_any):
    batch, log = skirmish(reset_on_any)
    actor = ProbabilisticActor(
        number(2, "logits"),
        [("unit", "logits")],
        [("unit", "action")],
        distribution_class=torch.distributions.Categorical,
    )
    loss = objectives.A2CLoss(actor, number(1, "state_value"), reduction="none", loss_critic_type="l1")
    loss.make_value_estimator(gamma=GAMMA, lmbda=1.0).set_group("unit")
    shuffled = loss.value_estimator(batch)[order := torch.randperm(len(batch))]
    errors = loss(shuffled)["loss_critic"][order.argsort()]
    first = torch.tensor([step["time"] == 1 for step in log])[:, None]  # The wrapper flags a late joiner after it.
    assert torch.equal(errors != 0, batch["unit", "mask"] | first)


@resets
@pytest.mark.parametrize("n", [1, 3])
def test_n_step_targets_with_deaths_and_late_joiners(reset_on_any, n):
    batch, log = skirmish(reset_on_any, postproc=partial(rlcore.n_step, n=n, gamma=GAMMA))
    loss = objectives.DQNLoss(
        number(2, "action_value"), action_space="categorical", loss_function="l1", reduction="none"
    )
    loss.make_value_estimator(gamma=GAMMA).set_group("unit")
    order = torch.randperm(len(batch))
    errors = loss(batch[order])["loss"][order.argsort()][batch["unit", "mask"]]
    expected = [looped_return(log, t, agent, n) - float(log[t]["before"][agent][0]) for t, agent in acting(log)]
    assert_close(errors, torch.tensor(expected).abs())


@pytest.mark.parametrize("n", [1, 3])
def test_vdn_with_deaths_and_late_joiners(n):
    batch, log = skirmish(False, postproc=partial(rlcore.n_step, n=n, gamma=GAMMA))
    mixer = TensorDictModule(VDNMixer(4, "cpu"), [("unit", "chosen_action_value")], ["chosen_action_value"])
    options = {"action_space": "categorical", "loss_function": "l1", "reduction": "none", "reward_aggregation": "sum"}
    loss = objectives.QMixerLoss(number(2, "action_value"), mixer, **options)
    loss.make_value_estimator(gamma=GAMMA).set_group("unit")
    expected = []
    for t, first in enumerate(log):
        target = 0.0
        for k, step in enumerate(log[t : t + n]):
            target += GAMMA**k * sum(step["rewards"].values())
            if step["last"]:
                break
        target += GAMMA ** (k + 1) * sum(float(x[0]) for agent, x in step["after"].items() if not step["dies"][agent])
        expected.append(target - sum(float(first["before"][agent][0]) for agent in first["acted"]))
    assert_close(loss(batch)["loss"], torch.tensor(expected).abs())


def test_the_collectors_new_id_after_each_death_cuts_nothing_and_a_shuffle_is_still_seen():
    batch, log = skirmish(False)
    assert len(batch["collector", "traj_ids"].unique()) > 4 * sum(step["last"] for step in log)
    assert len(rlcore.n_step(batch, 2, GAMMA)["collector", "traj_ids"].unique()) == sum(step["last"] for step in log)
    estimator = GAE(gamma=GAMMA, lmbda=1.0, value_network=number(1, "state_value"))
    estimator.set_group("unit")
    with pytest.raises(ValueError, match="shuffled"):
        estimator(batch[torch.randperm(len(batch))])


def test_a_reconstructed_batch_gives_the_returns_of_the_compact_one():
    env = PettingZooWrapper(Skirmish(False), use_mask=True, done_on_any=False, seed=0)
    batch = next(iter(collector(env, None, frames_per_batch=60, compact_obs=True)))
    estimator, acting = GAE(gamma=0.9, lmbda=1.0, value_network=number(1, "state_value")), batch["unit", "mask"]
    estimator.set_group("unit")
    reconstructed = NextStateReconstructor(keys=[("unit", "observation")])(batch.clone())
    assert_close(*[estimator(one)["unit", "value_target"][acting] for one in (reconstructed, batch)])
