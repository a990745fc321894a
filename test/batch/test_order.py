"""What a batch's entries show about its order is used, at any size; what they contradict is refused."""

import pytest
import torch
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.testing import assert_close
from torchrl.data import MultiStep

import rlcore
from rlcore import Learner, toy
from rlcore import objectives as O
from rlcore.objectives.value import GAE

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
IDS = ("collector", "traj_ids")


def gae(critic=None):
    return GAE(gamma=0.9, lmbda=0.8, value_network=critic or toy.state_critic())


@pytest.mark.parametrize("size", [(2, 2), (3, 5), (40, 2), (6, 50)])
@pytest.mark.parametrize("group", [None, "agents"])
def test_a_flattened_rollout_is_cut_where_only_the_observations_show_a_rows_end(size, group):
    estimator, batch = gae(toy.state_critic(group)), toy.batch(group, size=size)
    if group:
        estimator.set_group(group)
    key = estimator.tensor_keys.advantage
    assert_close(estimator(batch.reshape(-1))[key], estimator(batch.clone())[key].flatten(0, 1))


def test_step_counts_cut_slices_that_have_no_flag():
    estimator, batch = gae(), toy.batch(size=(3, 4)).set("step_count", torch.arange(4).expand(3, 4))
    batch["next", "observation"] += 1
    assert_close(estimator(batch.reshape(-1))["advantage"], estimator(batch.clone())["advantage"].flatten(0, 1))


@pytest.mark.parametrize("steps", [2, 4, 8, 23, 200])
@pytest.mark.parametrize("evidence", ["observations", "counts", "ids"])
def test_ppo_with_no_advantage_refuses_a_shuffled_trajectory(steps, evidence):
    batch, order = toy.batch(size=(steps,)), torch.randperm(steps) if steps > 4 else torch.arange(steps).flip(0)
    if evidence != "observations":
        batch["next", "observation"] += 1
        batch["step_count" if evidence == "counts" else IDS] = torch.arange(steps) // (
            1 + (evidence == "ids" and steps > 4)
        )
    with pytest.raises(ValueError, match="shuffled.*before shuffling"):
        O.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic())(batch[order])


def compact(steps=12, group=None):
    batch = toy.batch(group, discrete=True, size=(steps,)).exclude(("next", *[group] * bool(group), "observation"))
    batch["next", "done"][5] = batch["next", "terminated"][5] = True
    return batch.update({IDS: (torch.arange(steps) > 5).long(), "step_count": torch.arange(steps) % 6})


def test_a_small_random_minibatch_of_a_compact_batch_is_refused():
    with pytest.raises(KeyError, match="shuffled"):
        O.DQNLoss(toy.q_network())(compact()[torch.tensor([7, 2, 9])])


@pytest.mark.parametrize("group", [None, "agents"])
def test_fit_on_a_compact_batch_gives_the_ordered_batchs_update(group):
    losses, batch = [O.DQNLoss(toy.q_network(group)) for _ in range(2)], compact(group=group)
    losses[1].load_state_dict(losses[0].state_dict())
    for loss in losses if group else ():
        loss.set_group(group)
        batch["agents", "mask"] = (torch.arange(12) % 6)[:, None] < torch.tensor([3, 6])
    first, second = (Learner(loss, torch.optim.SGD(loss.parameters(), lr=0.1)) for loss in losses)
    ordered, key = batch.clone(), losses[0].tensor_keys.priority
    assert_close(first.fit(batch)["loss"], second.step(ordered)["loss"])
    assert_close((losses[0].state_dict(), batch[key]), (losses[1].state_dict(), ordered[key]))


def constant_q(**keys):
    network = Module(nn.Linear(3, 4), ["observation"], ["action_value"])
    nn.init.zeros_(network.module.weight), nn.init.constant_(network.module.bias, 100)
    loss = O.DQNLoss(network, action_space="categorical", loss_function="l1", reduction="none")
    loss.make_value_estimator(gamma=0.5).set_keys(**keys)
    return loss


def ending(steps=3):
    batch = toy.batch(discrete=True, size=(steps,))
    batch["next", "reward"].fill_(1)
    batch["next", "done"][-1] = batch["next", "terminated"][-1] = True
    return batch


def test_torchrls_multi_step_before_an_ending():
    batch = MultiStep(0.5, 3)(ending(5))
    assert (100 - constant_q()(batch)["loss"]).tolist() == [14.25, 14.25, 1.75, 1.5, 1]
    assert "td_error" in batch.keys()
    with pytest.raises(ValueError, match="MultiStep.*loss.n_step"):
        constant_q()(batch[torch.tensor([3, 0])])


@pytest.mark.parametrize("keys", [{"done": "end-of-life", "terminated": "end-of-life"}, {"reward": "shaped"}])
def test_n_step_transitions_have_the_losss_own_flags_and_reward_or_are_refused(keys):
    loss, batch = constant_q(**keys), ending(4)
    batch["next", "end-of-life"], batch["next", "shaped"] = (
        torch.tensor([[0], [1], [0], [1]]).bool(),
        torch.full((4, 1), 2.0),
    )
    expected = [16, 3.5, 3, 2] if "reward" in keys else [1.5, 1, 1.5, 1]
    assert (100 - loss(loss.n_step(batch, 3))["loss"]).tolist() == expected
    with pytest.raises(ValueError, match="last alone.*loss.n_step"):
        loss(rlcore.n_step(batch, 3, 0.5))


def test_a_multi_step_estimator_refuses_n_step_transitions():
    with pytest.raises(ValueError, match="count rewards twice"):
        gae()(rlcore.n_step(ending(6), 3, 0.9))


def test_check_says_how_to_mask_the_filler_of_a_next_step_autoreset():
    loss, batch = O.ValueLoss(toy.state_critic(), delay_value=False), toy.batch(size=(9,))
    batch["next", "done"][[2, 6]], batch["next", "reward"][[3, 7]] = True, 0
    (finding,) = loss.check(batch, verbose=False)
    assert finding.kind == "filler_step" and "auto_reset_env" not in finding.fix
    batch["collector", "mask"] = ~batch["next", "done"][:, 0].roll(1)
    assert not loss.check(batch, verbose=False)


def test_a_nan_is_no_sign_that_next_observations_are_the_following_ones():
    batch = toy.batch(size=(6,))
    batch["next", "observation"] = torch.randn(6, 3)  # They are of another kind, and so show nothing.
    estimator = gae()
    expected = estimator(batch.clone())["advantage"][1:]
    batch["next", "observation"][0] = torch.nan
    assert_close(estimator(batch)["advantage"][1:], expected)
