import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import QValueActor, VDNMixer

import rlcore
from rlcore import objectives, toy
from rlcore import objectives as O


def ppo():
    loss = objectives.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic())
    return loss, loss.actor_network(toy.batch(size=(4, 12))).detach()


def kinds(loss, batch):
    findings = loss.check(batch, verbose=False)
    assert all(finding.problem and finding.fix for finding in findings)
    return [finding.kind for finding in findings]


def test_the_table_shows_each_entry_and_its_fallback(capsys):
    loss = objectives.DDPGLoss(toy.deterministic_actor("agents"), toy.action_critic("agents"), delay_value=False)
    loss.set_group("agents")
    assert loss.check(toy.batch("agents")) == []
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert 'reward ("next", "agents", "reward") [8, 2, 1] float32' in rows
    assert 'terminated ("next", "terminated") [8, 1] bool no ("agents", "terminated")' in rows


@pytest.mark.parametrize("key", ["observation", ("next", "reward"), ("next", "observation"), "action_log_prob"])
def test_non_finite_numbers_count_on_live_steps_only(key):
    loss, batch = ppo()
    batch[key][1, 11:].view(-1)[0] = torch.nan
    assert [(f.kind, f.key) for f in loss.check(batch, verbose=False)] == [("non_finite", key)]
    batch["collector", "mask"] = (torch.arange(12) < 11).expand(4, 12)
    assert kinds(loss, batch) == []


def test_a_nan_in_a_terminal_state_is_no_fault():
    loss, batch = ppo()
    batch["next", "observation"][1, 5], batch["next", "terminated"][1, 5] = torch.nan, True
    assert kinds(loss, batch) == []


def test_actions_outside_their_spec_or_mask():
    loss, batch = ppo()
    batch["action"][0, 0] = 1.5
    assert kinds(loss, batch) == ["illegal_action"]
    loss = objectives.DQNLoss(
        QValueActor(nn.Linear(3, 4), action_space="categorical", action_mask_key="legal"), delay_value=False
    )
    batch = toy.batch(discrete=True).update(
        {key: torch.ones(8, 4, dtype=torch.bool) for key in ("legal", ("next", "legal"))}
    )
    assert kinds(loss, batch) == []
    batch["legal"][2, batch["action"][2]] = False
    assert "illegal_action" in kinds(loss, batch)
    batch["action"][2] = 4
    assert "illegal_action" in kinds(loss, batch)


def test_stale_log_probabilities():
    loss, batch = ppo()
    batch["action_log_prob"] += 0.3
    assert kinds(loss, batch) == ["log_prob_mismatch"]


@pytest.mark.parametrize("with_ids", [False, True])
def test_shuffled_time_matters_until_the_advantage_is_stored(with_ids):
    loss, batch = ppo()
    if with_ids:
        batch["collector", "traj_ids"] = torch.arange(4)[:, None].expand(4, 12)
    order = torch.randperm(48)
    assert kinds(loss, batch.reshape(-1)[order]) == ["shuffled"]
    assert kinds(loss, loss.value_estimator(batch).reshape(-1)[order]) == []


@pytest.mark.parametrize("ends", [[11], [3, 7, 11]])
def test_a_time_limit_marked_as_an_ending(ends):
    loss, batch = ppo()
    batch["next", "done"][:, ends] = True
    batch["next", "observation"][:, ends] += 1
    assert kinds(loss, batch) == []
    batch["next", "terminated"][:, ends] = True
    assert kinds(loss, batch) == ["time_limit_as_termination"]


def test_next_observations_that_are_the_resets():
    loss, batch = ppo()
    batch["next", "done"][[0, 2], [3, 7]] = True
    assert kinds(loss, batch) == ["reset_observation"]


def test_no_updater_no_gradient_and_a_missing_key():
    unused = TensorDictModule(nn.Linear(3, 1), ["observation"], ["spare"])
    loss = objectives.DDPGLoss(TensorDictSequential(unused, toy.deterministic_actor()), toy.action_critic())
    findings = loss.check(toy.batch(), verbose=False)
    assert [finding.kind for finding in findings] == ["no_updater", "no_gradient"]
    assert "actor_network.module.0.module.weight" in findings[1].problem
    rlcore.Learner(loss)
    assert kinds(loss, toy.batch().exclude(("next", "reward"))) == ["error"]
    assert kinds(loss, toy.batch().set(("collector", "mask"), torch.zeros(8))) == ["all_masked"]


def test_vmas_max_steps_is_found_to_be_a_time_limit():
    from torchrl.envs import VmasEnv

    env = VmasEnv("navigation", num_envs=4, max_steps=5, n_agents=2)
    actor = TensorDictModule(
        nn.Sequential(nn.LazyLinear(2), nn.Tanh()), [("agents", "observation")], [("agents", "action")]
    )
    critic = TensorDictModule(nn.LazyLinear(1), [("agents", "action")], [("agents", "state_action_value")])
    loss = objectives.DDPGLoss(actor, critic, delay_value=False)
    loss.set_group("agents")
    assert kinds(loss, env.rollout(12, actor, break_when_any_done=False).detach()) == ["time_limit_as_termination"]


def test_the_next_mask_is_among_the_entries_that_were_read(capsys):
    loss = O.QMixerLoss(toy.q_network("agents"), VDNMixer(2, "cpu"), delay_value=False, reward_aggregation="sum")
    batch = toy.batch("agents", discrete=True)
    loss.set_group("agents")
    batch["agents", "mask"] = batch["next", "agents", "mask"] = torch.ones(8, 2, dtype=torch.bool)
    loss.check(batch)
    assert '("next", "agents", "mask")' in capsys.readouterr().out
