"""``n_step`` and ``join_turns``, against hand calculations and plain loops."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peers import collector
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.data import MultiStep
from torchrl.envs import GymEnv, StepCounter, TransformedEnv

import rlcore
from rlcore import objectives, toy


def constant_q(value, group=()):
    return TensorDictModule(
        lambda x: x[..., :1].expand(*x.shape[:-1], 4) * 0 + value, [(*group, "observation")], [(*group, "action_value")]
    )


def q_targets(batch, gamma, value=10.0):
    loss = objectives.DQNLoss(constant_q(value), action_space="categorical", delay_value=False, reduction="none")
    return (value - loss.make_value_estimator(gamma=gamma)(batch)["loss"].sqrt()).tolist()


def kinds(loss, batch):
    return [finding.kind for finding in loss.check(batch, verbose=False) if finding.kind != "no_gradient"]


def three_steps_then_the_end():
    batch = toy.batch(discrete=True, size=(3,)).set(("next", "reward"), torch.ones(3, 1))
    batch["next", "done"][2] = batch["next", "terminated"][2] = True
    return batch


def test_an_ending_inside_the_window_drops_the_bootstrap():
    batch = three_steps_then_the_end()
    before = batch.clone()
    assert q_targets(rlcore.n_step(batch, 3, 0.9), 0.9) == pytest.approx([2.71, 1.9, 1], abs=1e-5)
    assert_close(batch.to_dict(), before.to_dict())


def test_torchrls_multi_step_is_repaired_in_order_and_refused_when_sampled():
    loss = objectives.DQNLoss(toy.q_network(), delay_value=False)
    batch = torch.cat([three_steps_then_the_end(), toy.batch(discrete=True)])
    theirs, ours = MultiStep(0.9, 3)(batch.clone()), rlcore.n_step(batch, 3, 0.9)
    assert kinds(loss, theirs) == [] and kinds(loss, theirs[torch.randperm(11)]) == ["error"]
    assert kinds(loss, ours) == kinds(loss, ours[torch.randperm(11)]) == []


STEP = st.sampled_from(["on"] * 5 + ["terminated", "truncated", "new id", "padding"])


@given(st.lists(st.lists(STEP, min_size=7, max_size=7), min_size=1, max_size=3), st.integers(1, 9), st.booleans())
def test_n_step_equals_a_loop(rows, n, time_first):
    def flag(kind):
        return torch.tensor([[[step == kind] for step in row] for row in rows])

    batch = toy.batch(size=(len(rows), 7)).double()
    batch["next"].update({"terminated": flag("terminated"), "truncated": flag("truncated").float()})
    batch["collector"] = {"traj_ids": flag("new id")[..., 0].cumsum(1), "mask": ~flag("padding")[..., 0]}
    batch["next", "reward"][flag("padding")] = torch.nan
    batch["next", "note"] = torch.arange(batch.numel()).view(batch.shape)
    result = rlcore.n_step(batch, n, 0.5)
    if time_first:
        result = rlcore.n_step(batch.transpose(0, 1), n, 0.5, time_dim=0).transpose(0, 1)
    for b, row in enumerate(rows):
        for t in [t for t in range(7) if row[t] != "padding"]:
            last, total = t, float(batch["next", "reward"][b, t])
            while (
                last - t + 1 < n
                and last < 6
                and row[last] in ("on", "new id")
                and row[last + 1] not in ("new id", "padding")
            ):
                last += 1
                total += 0.5 ** (last - t) * float(batch["next", "reward"][b, last])
            assert result["steps_to_next_obs"][b, t] == last - t + 1
            assert_close(
                result["next"][b, t].to_dict(),
                {**batch["next"][b, last].to_dict(), "reward": torch.tensor([total], dtype=torch.float64)},
            )


def team(own, kind="terminated"):
    batch = toy.batch("agents", size=(4,)).set(("next", "agents", "reward"), torch.ones(4, 2, 1))
    flag = torch.tensor([[0, end] for end in own]).bool().unsqueeze(-1)
    batch["next", "agents"].update({"done": flag, "terminated": flag & (kind == "terminated")})
    return batch


def test_an_agent_that_dies_inside_the_window_stops_earning_and_its_teammate_goes_on():
    result = rlcore.n_step(team([0, 1, 0, 0]), 3, 0.5)[0]
    assert result["next", "agents", "reward"].flatten().tolist() == [1.75, 1.5]
    assert result["next", "agents", "terminated"].flatten().tolist() == [False, True]
    assert result["steps_to_next_obs"] == 3


def test_the_window_stops_where_an_agent_needs_its_own_next_state_or_shares_the_reward():
    limited = team([0, 1, 0, 0], "truncated")
    shared = team([0, 1, 0, 0]).exclude(("next", "agents", "reward")).set(("next", "reward"), torch.ones(4, 1))
    assert [rlcore.n_step(batch, 3, 0.5)["steps_to_next_obs"].tolist() for batch in (limited, shared)] == [
        [2, 1, 2, 1]
    ] * 2


def test_each_stream_and_each_named_reward_is_discounted():
    batch = toy.batch(size=(2,)).update({("next", "reward"): torch.ones(2, 2), ("next", "bonus"): torch.ones(2, 2)})
    result = rlcore.n_step(batch, 2, (0.5, 0.25), reward_keys=["reward", "bonus"])["next"][0]
    assert result["reward"].tolist() == result["bonus"].tolist() == [1.5, 1.25]


@pytest.mark.parametrize("compact", [False, True])
def test_as_a_collectors_postproc(compact):
    def collected(**options):
        env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), StepCounter(12))
        env.set_seed(0)
        policy = TensorDictModule(lambda x: (x[..., 0] > 1e9).long(), ["observation"], ["action"])
        options = {"frames_per_batch": 40, "total_frames": 40, **options}
        return next(iter(collector(env, policy, **options)))

    single = collected()
    result = collected(postproc=partial(rlcore.n_step, n=3, gamma=0.9), compact_obs=compact)
    last = torch.arange(40) + result["steps_to_next_obs"] - 1
    known = ~single["next", "done"][last, 0] & (last < 39) if compact else slice(None)
    assert result["steps_to_next_obs"].unique().tolist() == [1, 2, 3] and result["next", "terminated"].sum() >= 9
    assert_close(result["next", "observation"][known], single["next", "observation"][last][known])
    assert_close(result["next", "reward"][:, 0], (1 - 0.9 ** result["steps_to_next_obs"]) / 0.1)


@pytest.mark.parametrize(
    ("change", "n", "gamma", "message"),
    [
        (lambda batch: batch, 0, 0.9, "n is 0"),
        (lambda batch: batch, 2, 1.5, "gamma is 1.5"),
        (lambda batch: batch, 2, (0.5, 0.5), "2 values"),
        (lambda batch: batch.exclude(("next", "reward")), 2, 0.9, "reward_keys"),
        (lambda batch: batch.exclude(("next", "done"), ("next", "terminated")), 2, 0.9, "done"),
        (lambda batch: rlcore.n_step(batch, 2, 0.9), 2, 0.9, "already"),
        (lambda batch: batch.set(("collector", "traj_ids"), torch.randperm(30)), 2, 0.9, "shuffled"),
    ],
)
def test_n_step_refuses(change, n, gamma, message):
    with pytest.raises((KeyError, ValueError), match=f"n_step: .*{message}"):
        rlcore.n_step(change(toy.batch(size=(30,))), n, gamma)


def game(turns, rewards, ends):
    """Two players of one group. The observation is the step's number."""
    steps = len(rewards)
    mask = torch.nn.functional.one_hot(torch.tensor(turns), 2).bool()
    time = torch.arange(steps + 1.0)[:, None, None].expand(-1, 2, 3)
    now = TensorDict(observation=time[:-1], mask=mask[:-1], action=torch.zeros(steps, 2).long(), batch_size=[steps, 2])
    ahead = TensorDict(
        observation=time[1:], mask=mask[1:], reward=torch.tensor(rewards)[..., None], batch_size=[steps, 2]
    )
    return TensorDict({"players": now, "next": {"players": ahead, "terminated": torch.tensor(ends)}}, [steps])


@pytest.mark.parametrize("compact", [False, True])
def test_each_move_leads_to_the_same_players_next_and_an_unfinished_one_is_left_out(compact):
    rewards = [[1.0, 10], [2, 20], [3, 30], [4, 40], [5, 50], [6, 60], [7, 70], [8, 80]]
    batch = game([0, 1, 1, 0, 1, 0, 1, 0, 0], rewards, [0, 0, 0, 0, 1, 0, 0, 0])
    if compact:
        batch = batch.exclude(("next", "players", "observation"), ("next", "players", "mask"))
    moves = rlcore.join_turns(batch, "players")[:6]
    mover, ahead = moves["players", "mask"], moves["next", "players"]
    assert len(rlcore.join_turns(batch, "players")) == 7 - compact
    assert moves["players", "observation"][:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    assert ahead["reward"][mover].flatten().tolist() == [6, 20, 70, 9, 50, 13]
    assert moves["next", "terminated"].tolist() == [0, 0, 0, 1, 1, 0]
    assert ahead["observation"][[0, 1, 2, 5], 0, 0].tolist() == [3, 2, 4, 7]
    assert ahead["mask"][mover][[0, 1, 2, 5]].all()


def test_join_turns_refuses():
    batch = game([0, 1, 0, 1], [[0.0, 0.0]] * 3, [0, 0, 1])
    with pytest.raises(KeyError, match=r'join_turns: no \("players", "mask"\).*use_mask'):
        rlcore.join_turns(batch.exclude(("players", "mask")), "players")
    batch["players", "mask"][0] = True
    with pytest.raises(ValueError, match="together and then apart"):
        rlcore.join_turns(batch, "players")


def test_a_flag_of_the_users_own_ends_a_window():
    batch = toy.batch(discrete=True, size=(4,)).set(("next", "reward"), torch.ones(4, 1))
    batch["next", "done"][:] = batch["next", "terminated"][:] = False
    batch["next", "end-of-life"] = torch.arange(4)[:, None] == 1
    spanned = rlcore.n_step(batch, 3, 0.9, done_keys=["end-of-life"])
    assert spanned["next", "reward"].flatten().tolist() == pytest.approx([1.9, 1, 1.9, 1])
    assert spanned["next", "end-of-life"].flatten().tolist() == [True, True, False, False]
    with pytest.raises(KeyError, match="done_keys"):
        rlcore.n_step(batch, 3, 0.9, done_keys=["life"])


def test_trajectory_ids_of_the_users_own_end_a_window():
    batch = toy.batch(discrete=True, size=(4,)).set("episode", torch.tensor([7, 7, 7, 8]))
    batch["next", "done"][:] = batch["next", "terminated"][:] = False
    assert rlcore.n_step(batch, 3, 0.9, traj_key="episode")["steps_to_next_obs"].tolist() == [3, 2, 1, 1]


def test_a_window_ends_before_an_agent_that_ended_in_it_acts_again():
    acting, ended = torch.ones(5, 2, dtype=torch.bool), torch.zeros(4, 2, 1, dtype=torch.bool)
    acting[1, 1], ended[0, 1] = False, True
    agents = TensorDict(mask=acting[1:], reward=acting[:-1, :, None].float(), terminated=ended, batch_size=[4, 2])
    ahead = {"agents": agents, "done": torch.zeros(4, 1, dtype=torch.bool)}
    batch = TensorDict(agents=TensorDict(mask=acting[:-1], batch_size=[4, 2]), next=ahead, batch_size=[4])
    spanned = rlcore.n_step(batch, 3, 0.9)
    assert spanned["steps_to_next_obs"].tolist() == [1, 3, 2, 1]
    assert spanned["next", "agents", "reward"][:2].sum((1, 2)).tolist() == pytest.approx([2, 1 + 0.9 * 2 + 0.81 * 2])
