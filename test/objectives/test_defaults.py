"""Defaults that give the right number, where TorchRL's do not."""

import copy

import pytest
import torch
from cases import CASES
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.testing import assert_close

from rlcore import Learner, toy
from rlcore import objectives as O

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")


@pytest.mark.parametrize("case", [case for case in CASES if case.name != "DistributionalDQNLoss"], ids=str)
def test_priorities_for_errors_of_one_and_three_are_as_one_to_three(case):
    loss, found = case.build(), []
    for reward in (1e5, 3e5):
        batch = case.batch()
        for key in [key for key in batch.keys(True, True) if key[-1] == "reward"]:
            batch[key].fill_(reward)
        loss(batch)
        found += [x.mean() for key, x in batch.flatten_keys().items() if key.endswith("td_error")]
    assert bool(found) == ("priority" in loss.batch_reader.keys)
    if found:
        assert_close(float(found[1] / found[0]), 3.0, rtol=1e-3, atol=0)


@pytest.mark.parametrize("version", [1, 3])
def test_the_dreamers_default_return_is_the_lambda_return(version):
    parts, kind = (toy.dreamer(), O.DreamerActorLoss) if version == 1 else (toy.dreamer_v3(), O.DreamerV3ActorLoss)
    loss = kind(parts.actor, parts.critic, parts.env)
    found = loss.lambda_target(torch.tensor([[[0.0], [0.0], [1.0]]]), torch.zeros(1, 3, 1))
    assert_close(found.flatten(), torch.tensor([(0.99 * 0.95) ** 2, 0.99 * 0.95, 1.0]))


def td3(**options):
    return O.TD3Loss(toy.deterministic_actor(), toy.action_critic(), **{"bounds": (-1, 1), **options})


def targets_of(loss):
    return {key: x.clone() for key, x in loss.state_dict().items() if "target_" in key}


@pytest.mark.parametrize("around", [Learner, O.HardUpdate, lambda loss: O.SoftUpdate(loss, tau=0.1)])
@pytest.mark.parametrize("way", ["loss", "copy", "combined", "target", "view"])
def test_loaded_targets_stay_loaded(way, around):
    loss, other = td3(), td3()
    nn.init.normal_(next(other.target_actor_network[0].parameters()))
    if way == "target":
        loss.target_actor_network[0].load_state_dict(other.target_actor_network[0].state_dict())
    elif way == "view":
        loss.target_actor_network_params = other.target_actor_network_params.data
    else:
        loss.load_state_dict(other.state_dict())
    loss, expected = copy.deepcopy(loss) if way == "copy" else loss, targets_of(loss)
    around(O.CombinedLoss({"td3": loss}) if way == "combined" else loss)
    assert_close(targets_of(loss), expected)


def test_networks_that_were_loaded_alone_reach_their_targets():
    loss, actor = td3(), toy.deterministic_actor()
    loss.load_state_dict({"_format": torch.tensor(1)} | actor.state_dict(prefix="actor_network."), strict=False)
    O.SoftUpdate(loss, tau=0.1)
    assert_close(loss.target_actor_network[0].state_dict(), actor.state_dict())


@pytest.mark.parametrize("part", ["layer", "parameter"])
def test_a_target_starts_from_a_layer_that_is_put_in_later(part):
    body = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    loss = O.TD3Loss(Module(body, ["observation"], ["action"]), toy.action_critic(), bounds=(-1, 1))
    O.SoftUpdate(loss, tau=0.1)
    if part == "layer":
        body[0], body[1] = nn.Linear(3, 2), nn.BatchNorm1d(2)
        body[1].running_mean.fill_(3)
    else:
        body[0].weight = nn.Parameter(torch.ones(2, 3))
    loss.sync_networks()
    assert_close(loss.target_actor_network[0].state_dict(), loss.actor_network.state_dict())


@pytest.mark.parametrize("with_targets", [False, True])
def test_weights_that_are_loaded_before_a_learners_first_step(with_targets):
    loss, other = td3(), td3()
    learner = Learner(loss, lr=0.0, target_updater=O.SoftUpdate(loss, tau=0.0))
    nn.init.normal_(next(other.actor_network.parameters()))
    loss.load_state_dict(other.state_dict()) if with_targets else loss.actor_network.load_state_dict(
        other.actor_network.state_dict()
    )
    learner.step(toy.batch())
    expected = other.target_actor_network[0] if with_targets else other.actor_network
    assert_close(loss.target_actor_network[0].state_dict(), expected.state_dict())


def test_a_warm_start_reaches_twins_and_targets():
    loss, pretrained = td3(), toy.action_critic().state_dict()
    loss.qvalue_network.load_state_dict(pretrained)
    O.CombinedLoss({"td3": loss}).warm_start()
    copies = [*loss.qvalue_network_others, *loss.target_qvalue_network]
    assert_close([one.state_dict() for one in copies], [pretrained] * 3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"bounds": (-100, 100)}, [20.0, 20.0]),
        ({"bounds": (torch.tensor([-1.0, -100.0]), torch.tensor([1.0, 100.0]))}, [0.2, 20.0]),
        ({"bounds": (-100, 100), "policy_noise": 0.2}, [0.2, 0.2]),
        ({"bounds": (-100, 100), "policy_noise": torch.tensor([1.0, 3.0])}, [1.0, 3.0]),
    ],
)
def test_td3s_target_noise(options, expected):
    seen, actor = [], Module(nn.Linear(3, 2), ["observation"], ["action"])
    nn.init.zeros_(actor.module.weight), nn.init.zeros_(actor.module.bias)
    loss, batch = O.TD3Loss(actor, toy.action_critic(), **options), toy.batch(size=(4000,))
    loss.qvalue_network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]["action"]))
    loss.value_loss(batch), seen.clear(), loss.value_loss(batch)
    assert_close(seen[0].std(0), torch.tensor(expected), rtol=0.05, atol=0)


def test_a_stored_td3_keeps_its_one_noise(tmp_path):
    bounds = torch.tensor([-1.0, -100.0]), torch.tensor([1.0, 100.0])
    Learner(td3(bounds=bounds, policy_noise=0.25, noise_clip=0.5)).save(tmp_path / "run.pt")
    learner = Learner(td3(bounds=bounds))
    learner.load(tmp_path / "run.pt")
    assert learner.loss.policy_noise.tolist() == 0.25


def test_an_absurd_ensemble_is_refused_before_it_is_built():
    with pytest.raises(ValueError, match="num_qvalue_nets of at most 10000"):
        O.SACLoss(toy.gaussian_actor(), toy.action_critic(), num_qvalue_nets=10**9)
