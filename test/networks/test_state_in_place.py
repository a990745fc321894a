"""A recurrent module may change the state and the ``is_init`` that it is given."""

import pytest
import torch
from networks import zoo
from networks.pairs import Pair, episodes
from tensordict.nn import TensorDictModule as Module


def memory(changes, key="h"):
    def step(m, x, is_init, h):
        if changes == "is_init":
            h = (h * is_init.logical_not_().clone() + m.layer(x)).tanh()
        else:
            h = h.mul_(~is_init).mul_(0.5).add_(m.layer(x))
        return h, h

    keys = ["observation", "is_init", key], ["features", ("next", key)]
    return Module(zoo.Net(step, layer=zoo.linear(3)), *keys)


def stepped(network, batch):
    key = "h" if "h" in network.in_keys else "g"
    h, steps = batch[key][:, 0], []
    for one in batch.unbind(1):
        steps.append(network(one.clone().set(key, h.clone())))
        h = steps[-1]["next", key]
    return torch.stack(steps, 1)


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("changes", ["state", "is_init"])
def test_each_call_starts_from_what_is_stored(changes, shared, steps):
    batch, trunk = episodes(3, steps).set("h", torch.randn(3, steps, zoo.WIDTH).double()), memory(changes)
    batch["is_init"][1:], batch["g"] = False, -batch["h"]
    before = batch.clone()
    Pair(trunk, trunk if shared else memory(changes, "g")).assert_ordinary(batch, stepped)
    assert (batch == before).all()
