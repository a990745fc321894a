"""A shared trunk with batch statistics, under a memory."""

import pytest
from networks import zoo
from networks.pairs import Pair, episodes, using
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl.modules import GRUModule


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("remembering", ["actor", "critic", "both"])
def test_a_shared_trunk_with_batch_norm_under_a_memory(remembering, inside):
    encoder = zoo.Rows(zoo.linear(3), nn.BatchNorm1d(zoo.WIDTH), nn.Tanh())

    def trunk(name):
        first = using(encoder, lambda e, x: e(x)) if inside else Module(encoder, ["observation"], ["features"])
        memory = GRUModule(zoo.WIDTH, zoo.WIDTH, in_key="features", out_key="features")
        return Sequence(first, memory) if remembering in (name, "both") else first

    Pair(trunk("actor"), trunk("critic")).assert_ordinary(episodes())
