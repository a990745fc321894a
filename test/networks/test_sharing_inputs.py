"""A shared module whose inputs are not plain tensors, or whose changes torch does not count."""

from types import SimpleNamespace

import pytest
import torch
from networks import zoo
from networks.pairs import Pair, episodes
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from torch import nn

# How to pack a tensor, and how to get it back.
BOXES = {
    "list": (lambda x: [x], lambda box: box[0]),
    "tuples": (lambda x: ((x,),), lambda box: box[0][0]),
    "dict": (lambda x: {"x": x}, lambda box: box["x"]),
    "object": (lambda x: SimpleNamespace(x=x), lambda box: box.x),
    "tensordicts": (lambda x: [TensorDict(x=x)], lambda box: box[0]["x"]),
}


def trunks(function, firsts, second):
    return [Module(zoo.Net(function, first=first, second=second), ["observation"], ["features"]) for first in firsts]


@pytest.mark.parametrize("weights", ["trained", "frozen", "none"])
@pytest.mark.parametrize("before", ["private", "shared"])
@pytest.mark.parametrize("box", BOXES)
def test_gradients_pass_through_a_container(box, before, weights):
    pack, unpack = BOXES[box]
    body = nn.Tanh() if weights == "none" else zoo.around(zoo.WIDTH).requires_grad_(weights == "trained")
    second = zoo.Net(lambda m, packed: m.body(unpack(packed)), body=body)
    firsts = [zoo.linear(3)] * 2 if before == "shared" else [zoo.linear(3), zoo.linear(3)]
    Pair(*trunks(lambda m, x: m.second(pack(m.first(x))), firsts, second)).assert_ordinary(episodes())


def test_a_change_in_place_between_two_shared_stages_in_inference_mode():
    pair = Pair(*trunks(lambda m, x: m.second(m.first(x).relu_()), [zoo.linear(3)] * 2, zoo.linear()))
    with torch.inference_mode():
        pair.assert_ordinary(episodes())
