"""Further ways to a weight. A target finds its own, or is refused."""

import functools
from types import SimpleNamespace

import pytest
import torch
from networks import zoo
from networks.pairs import Pair, episodes
from tensordict.nn import TensorDictModule
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torchrl.modules import QValueActor

from rlcore.objectives import DQNLoss, HardUpdate


def enclosing(holder, read):
    return lambda x: x * read(holder)


WAYS = {
    "dict in a closure": lambda w: enclosing({"w": w}, lambda holder: holder["w"]),
    "list in a closure": lambda w: enclosing([w], lambda holder: holder[0]),
    "nested in a closure": lambda w: enclosing(SimpleNamespace(all={"w": [w]}), lambda holder: holder.all["w"][0]),
    "partial in a closure": lambda w: enclosing(functools.partial(torch.sin, w), lambda holder: holder()),
    "method": lambda w: w.mul,
    "method of a view": lambda w: w[None].mul,
    "method written in Python": lambda w: w.__rsub__,
    "method in a closure": lambda w: enclosing(w.sin, lambda holder: holder()),
    "method in a partial": lambda w: functools.partial(w.add, alpha=2),
    "method of a list": lambda w: enclosing([w].__getitem__, lambda holder: holder(0)),
}


def bound(way):
    net = zoo.Net(lambda m, x: m.use(m.layer(x)), layer=nn.Linear(3, 4), w=nn.Parameter(torch.randn(4))).double()
    net.use = WAYS[way](net.w)
    return net


def parametrized(outputs=4):
    return parametrize.register_parametrization(nn.Linear(3, outputs), "weight", nn.Tanh()).double()


def assert_target_keeps_its_weights(make, context):
    body, old, batch = make(), make(), zoo.episodes(discrete=True)
    old.load_state_dict(body.state_dict())
    loss = DQNLoss(QValueActor(body, action_space="categorical"), action_space="categorical")
    HardUpdate(loss)
    for parameter in body.parameters():
        nn.init.normal_(parameter)
    with context:
        found = loss(batch)["loss"]
    ahead = old(batch["next", "observation"]).amax(-1, keepdim=True) * ~batch["next", "terminated"]
    error = body(batch["observation"]).gather(-1, batch["action"][..., None]) - batch["next", "reward"] - 0.99 * ahead
    expected = error.square().mean()
    assert_close(found, expected)
    assert_close(*[torch.autograd.grad(term, list(body.parameters())) for term in (found, expected)])


@pytest.mark.parametrize("way", WAYS)
def test_a_weight_behind_a_reference_is_refused(way):
    with pytest.raises(ValueError, match="module.w' through"):
        assert_target_keeps_its_weights(lambda: bound(way), torch.enable_grad())


def test_cached_parametrizations():
    assert_target_keeps_its_weights(parametrized, parametrize.cached())


def test_a_parametrization_that_an_estimate_computes_first_still_learns():
    pair = Pair(*[TensorDictModule(parametrized(zoo.WIDTH), ["observation"], ["features"]) for _ in range(2)])
    batch, weights = episodes().exclude("advantage", "value_target"), list(pair.critic.parameters())
    expected = pair.loss(batch)["loss_critic"]
    with parametrize.cached():
        found = pair.loss(batch)["loss_critic"]
    assert_close(*[torch.autograd.grad(term, weights) for term in (found, expected)])
