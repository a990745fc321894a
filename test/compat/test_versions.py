"""What must hold beside every supported torch and torchrl, and what a user of an older one is told."""

import copy
import warnings

import pytest
import torch
import torchrl.objectives as peer
from peers import has
from torch import nn
from torch.testing import assert_close
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore import objectives, toy
from rlcore.networks.direct.trust import direct_calls

pytestmark = pytest.mark.filterwarnings("ignore")


def team_loss(library=objectives):
    network = toy.q_network("agents")
    network[0].module = MultiAgentMLP(3, 4, 2, centralized=False, share_params=False, depth=0)
    return library.DQNLoss(network, action_space="categorical")


def test_the_short_cuts_agree_with_this_versions_modules():
    assert direct_calls()


def test_a_team_network_saves_only_its_own_tensors():
    loss = team_loss()
    state = {key: x for key, x in loss.state_dict().items() if ".params." in key}
    assert set(state) == {
        f"{holder}.module.0.module.params.0.{name}"
        for holder in ("value_network", "target_value_network.0")
        for name in ("weight", "bias")
    }
    for x in state.values():
        x.fill_(2.0)
    assert all(x.eq(2.0).all() for x in [*loss.parameters(), *loss.target_value_network_params.values(True, True)])


@pytest.mark.parametrize("library", [objectives, peer], ids=["rlcore", "TorchRL"])
def test_a_team_network_loads_from_either_librarys_state(library):
    saved, loss = team_loss(library), copy.deepcopy(team_loss())
    loss.load_state_dict(saved.state_dict())
    for view in ("value_network_params", "target_value_network_params"):
        assert_close(*[dict(getattr(one, view).items(True, True)) for one in (loss, saved)])


def test_an_old_torch_updates_eagerly_and_says_so():
    with warnings.catch_warnings(record=True, action="always") as caught:
        learner = rlcore.Learner(objectives.DQNLoss(toy.q_network()), compile=True)
    assert any("needs torch 2.13" in str(one.message) for one in caught) == (not has("torch 2.13"))
    before = [x.detach().clone() for x in learner.loss.parameters()]
    learner.step(toy.batch(discrete=True))
    assert not any(map(torch.equal, before, learner.loss.parameters()))


def test_an_advantage_norm_with_no_scale_is_refused():
    class Unscaled(nn.Module):
        def update(self, rows):
            pass

    loss = objectives.PPOLoss(toy.gaussian_actor(), toy.state_critic(), advantage_norm=Unscaled())
    with pytest.raises(ValueError, match="Pass a ValueNorm" if has("torchrl 0.14") else "Install torchrl 0.14"):
        loss(toy.batch())
