"""A twin's layer learns when the same layer of the user's critic does."""

import copy

import pytest
import torch
from networks import zoo
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rlcore import Learner, toy
from rlcore.objectives import SoftUpdate, TD3Loss


def td3(frozen=False, first=None):
    body = nn.Sequential(first or nn.Linear(5, 4).requires_grad_(not frozen), nn.Tanh(), nn.Linear(4, 1))
    joined = zoo.Net(join, body=body)
    critic = TensorDictModule(joined, ["observation", "action"], ["state_action_value"])
    loss = TD3Loss(toy.deterministic_actor(), critic, bounds=(-1, 1), loss_function="l2")
    SoftUpdate(loss, tau=0.1)
    return loss


def join(module, *inputs):
    return module.body(torch.cat(inputs, -1))


def moved(loss):
    """Say for the critic and its twin whether an update moves the first layer."""
    weights = [one.module.body[0].weight for one in (loss.qvalue_network, *loss.qvalue_network_others)]
    before = [weight.clone() for weight in weights]
    Learner(loss).step(toy.batch())
    return [not torch.equal(*pair) for pair in zip(weights, before, strict=True)]


@pytest.mark.parametrize("then", [lambda loss: loss, copy.deepcopy, lambda loss: loss.float()])
@pytest.mark.parametrize("frozen", [False, True])
def test_a_later_change_reaches_the_twin(frozen, then):
    loss = td3(frozen)
    for learns in (frozen, not frozen):
        loss.qvalue_network.module.body[0].requires_grad_(learns)
        loss = then(loss)
        assert moved(loss) == [learns] * 2


def test_an_unfrozen_twin_has_the_gradient_of_its_ordinary_call():
    loss, batch = td3(frozen=True), toy.batch()
    batch["next", "terminated"] = torch.ones_like(batch["next", "done"])
    loss.qvalue_network.requires_grad_(True)
    found, twin = loss(batch)["loss_qvalue"], loss.qvalue_network_others[0]
    expected = (twin(batch)["state_action_value"] - batch["next", "reward"]).square().mean()
    assert_close(*[torch.autograd.grad(term, list(twin.parameters())) for term in (found, expected)])


def test_a_lazy_layer_that_is_frozen_before_it_is_built():
    loss = td3(first=nn.LazyLinear(4))
    loss.qvalue_network.module.body[0].weight.requires_grad = False
    loss(toy.batch())
    assert moved(loss) == [False, False]


def test_a_twin_that_is_frozen_on_its_own_follows_the_critic_and_says_so():
    loss = td3()
    loss.qvalue_network_others[0].requires_grad_(False)
    with pytest.warns(UserWarning, match="list of critics"):
        assert moved(loss) == [True, True]
