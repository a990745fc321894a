"""Rates and norms by network, optimisers, schedulers, accumulation, autocast and epochs, against plain loops."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.testing import assert_close
from torchrl.modules import GRUModule

import rlcore
from rlcore import Learner, toy
from rlcore.objectives import BCLoss, ClipPPOLoss, DQNLoss, SACLoss


def sac():
    return SACLoss(toy.gaussian_actor(), toy.action_critic(), delay_qvalue=False)


def parts_of(loss):
    critics = [*loss.qvalue_network.parameters(), *loss.qvalue_network_others.parameters()]
    return list(loss.actor_network.parameters()), critics, [loss.log_alpha]


def seeded(function, *args, **options):
    torch.manual_seed(1)
    return function(*args, **options)


@pytest.mark.parametrize("names", [("actor", "critic"), ("actor_network", "qvalue_network")])
def test_a_rate_and_a_norm_for_each_network(names):
    loss, batch = sac(), toy.batch()
    by_hand = copy.deepcopy(loss)
    rates, limits = (
        dict(zip((*names, "default"), (0.1, 0.2, 0.3), strict=True)),
        dict(zip(names, (1e-8, 1e-7), strict=True)),
    )
    out = seeded(Learner(loss, lr=rates, max_grad_norm=limits).step, batch)
    by_hand.total(seeded(by_hand, batch)).backward()
    groups = parts_of(by_hand)
    norms = [torch.cat([p.grad.flatten() for p in group]).norm() for group in groups]
    for group, limit in zip(groups, limits.values(), strict=False):
        nn.utils.clip_grad_norm_(group, limit)
    Adam([{"params": group, "lr": lr} for group, lr in zip(groups, rates.values(), strict=True)]).step()
    assert_close(list(loss.parameters()), list(by_hand.parameters()))
    assert_close(
        [out[f"grad_norm_{name}"] for name in names] + [out["grad_norm"]], [*norms[:2], torch.stack(norms).norm()]
    )


def test_the_parts_of_a_combined_loss_have_names_and_a_wrong_one_is_refused():
    ppo, bc = ClipPPOLoss(toy.gaussian_actor(), toy.state_critic()), BCLoss(toy.gaussian_actor())
    loss = rlcore.CombinedLoss({"ppo": ppo, "bc": bc})
    groups = Learner(loss, lr={"ppo.critic_network": 0.1, "bc": 0.2}).optimizer.param_groups
    expected = zip((ppo.critic_network, bc, ppo.actor_network), (0.1, 0.2, 3e-4), strict=True)
    assert [(set(group["params"]), group["lr"]) for group in groups] == [
        (set(one.parameters()), lr) for one, lr in expected
    ]
    with pytest.raises(KeyError, match="max_grad_norm names 'critics'.*Did you mean 'critic'"):
        Learner(loss, max_grad_norm={"critics": 1.0})


def long_run(loss):
    actor, critics, alpha = parts_of(loss)
    optimizers = [Adam(actor, 0.01), SGD(critics + alpha, 0.1, momentum=0.5)]
    return optimizers, [lr_scheduler.ExponentialLR(one, 0.5) for one in optimizers]


def test_optimisers_schedulers_and_accumulation_with_a_resume_halfway(tmp_path):
    loss, batches = sac(), [toy.batch() for _ in range(6)]
    by_hand, resumed = copy.deepcopy(loss), sac()
    first, second = (
        Learner(one, made[0], scheduler=made[1], accumulate=2, max_grad_norm=0.1)
        for one in (loss, resumed)
        for made in [long_run(one)]
    )
    for batch in batches[:3]:
        seeded(first.step, batch)
    first.save(tmp_path / "run.pt")
    second.load(tmp_path / "run.pt")
    with pytest.raises(rlcore.NonFiniteGradientError):
        second.step(toy.batch().set(("next", "reward"), torch.full((8, 1), torch.nan)))
    for batch in batches[3:]:
        seeded(second.step, batch)
    optimizers, schedulers = long_run(by_hand)
    for pair in zip(batches[::2], batches[1::2], strict=True):
        by_hand.zero_grad()
        (sum(by_hand.total(seeded(by_hand, batch)) for batch in pair) / 2).backward()
        nn.utils.clip_grad_norm_(by_hand.parameters(), 0.1)
        for one in (*optimizers, *schedulers):
            one.step()
    assert_close(list(resumed.parameters()), list(by_hand.parameters()))
    assert second.steps == 3
    with pytest.raises(
        rlcore.CheckpointError, match="its scheduler is ExponentialLR, ExponentialLR and this learner's is none"
    ):
        Learner(resumed, long_run(resumed)[0]).load(tmp_path / "run.pt")


def test_a_stored_checkpoint_with_the_optional_entries_opens():
    loss = sac()
    optimizers, schedulers = long_run(loss)
    learner = Learner(loss, optimizers, scheduler=schedulers, accumulate=2)
    expected = learner.load(Path(__file__).parents[1] / "data" / "checkpoint_v1_long_run.pt")
    seeded(learner.step, seeded(toy.batch))
    assert_close(list(loss.parameters()), expected["after the next step"])
    assert [one.param_groups[0]["lr"] for one in optimizers] == [0.0025, 0.025]


def test_autocast_runs_the_networks_in_bfloat16():
    loss, batch = BCLoss(toy.deterministic_actor()), toy.batch()
    exact = (loss.actor_network(batch.clone())["action"] - batch["action"]).square().mean()
    with torch.autocast("cpu", torch.bfloat16):
        rounded = (loss.actor_network(batch.clone())["action"].float() - batch["action"]).square().mean()
    found = Learner(loss, autocast=torch.bfloat16).step(batch)["loss_bc"]
    assert abs(found - rounded) < 1e-6 < abs(found - exact)


def test_a_gradient_whose_square_overflows_is_refused_unless_it_is_clipped():
    batch = toy.batch(discrete=True)
    batch["next", "reward"][0] = 1e22
    learner = Learner(DQNLoss(toy.q_network(), loss_function="l2"))
    with pytest.raises(rlcore.NonFiniteGradientError, match="or its square is not"):
        learner.step(batch)
    learner.max_grad_norm = 1.0
    learner.step(batch)
    assert all(x.isfinite().all() for state in learner.optimizer.state.values() for x in state.values())


def test_what_it_cannot_step_is_refused_by_name():
    table = nn.Embedding(4, 2, sparse=True)
    loss, batch = BCLoss(TensorDictModule(table, ["token"], ["action"])), toy.batch().set("token", torch.arange(8) % 3)
    with pytest.raises(TypeError, match="actor_network.module.weight has a sparse gradient, which Adam cannot take"):
        Learner(loss).step(batch)
    before = table.weight.clone()
    Learner(loss, torch.optim.SparseAdam(list(loss.parameters()))).step(batch)
    assert (table.weight != before).any(1).tolist() == [True, True, True, False]
    for options, message in [
        ({"optimizer": torch.optim.LBFGS(loss.parameters())}, "LBFGS needs a closure"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, "cannot step this ReduceLROnPlateau"),
        ({"scheduler": lr_scheduler.StepLR(SGD(loss.parameters()), 1)}, "a scheduler of its own optimiser"),
        ({"optimizer": [SGD(loss.parameters()) for _ in range(2)]}, "the same parameter"),
        ({"autocast": torch.float16}, "Pass torch.bfloat16"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Learner(loss, **options)


def test_fit_is_a_loop_over_shuffled_minibatches():
    loss, batch = DQNLoss(toy.q_network()), toy.batch(discrete=True, size=(10,))
    by_hand, seen, priorities = Learner(copy.deepcopy(loss), lr=0.01), [], torch.zeros(10, 1)
    out = seeded(Learner(loss, lr=0.01).fit, batch, epochs=2, minibatch_size=4)
    torch.manual_seed(1)
    for rows in [rows for _ in range(2) for rows in torch.randperm(10).split(4)]:
        minibatch = batch[rows]
        seen.append(by_hand.step(minibatch)["loss"])
        priorities[rows] = minibatch["td_error"]
    assert_close(
        (out["loss"], batch["td_error"], loss.state_dict()),
        (torch.stack(seen).mean(), priorities, by_hand.loss.state_dict()),
    )
    assert out["minibatches"] == 6


def test_fit_stops_after_the_first_update_beyond_max_kl():
    actor, batch = (
        toy.gaussian_actor(),
        toy.batch().set("advantage", -torch.ones(8, 1)).set("value_target", torch.ones(8, 1)),
    )
    batch["action_log_prob"] = actor.get_dist(batch).log_prob(batch["action"]).detach()
    loss = ClipPPOLoss(actor, toy.state_critic(), entropy_bonus=False)
    by_hand = Learner(copy.deepcopy(loss), lr=1e-3)
    beyond = [bool(by_hand.step(batch)["kl_approx"] > 0.03) for _ in range(30)].index(True)
    assert 1 < beyond + 1 == Learner(loss, lr=1e-3).fit(batch, epochs=30, max_kl=0.03)["minibatches"]
    with pytest.raises(ValueError, match="max_kl reads kl_approx"):
        Learner(BCLoss(actor)).fit(batch, max_kl=0.03)


def test_fit_never_shuffles_what_is_read_as_a_sequence():
    learner = Learner(ClipPPOLoss(toy.gaussian_actor(), toy.state_critic()))
    with pytest.raises(ValueError, match="Estimate first"):
        learner.fit(toy.batch())
    assert learner.fit(toy.batch(size=(4, 5)), minibatch_size=2)["minibatches"] == 2
    with pytest.raises(ValueError, match=r"\[sequences, steps\]"):
        Learner(BCLoss(GRUModule(3, 2, in_key="observation", out_key="action"))).fit(toy.batch())


def test_a_schedule_that_numpy_computes_is_saved(tmp_path):
    first, second = (
        Learner(sac(), lr=1.0, scheduler=lambda one: lr_scheduler.LambdaLR(one, lambda step: np.cos(step)))
        for _ in range(2)
    )
    first.step(toy.batch())
    first.save(tmp_path / "run.pt")
    second.load(tmp_path / "run.pt")
    assert second.optimizer.param_groups[0]["lr"] == np.cos(1)
    with pytest.raises(ValueError, match="its schedulers belong to the present optimiser"):
        second.optimizer = SGD(second.loss.parameters())
