"""A shared stage runs as often on a device as on the CPU."""

import pytest
import torch
from devices.pretend import never_waiting, on_both, put
from networks import zoo
from networks.pairs import Pair, episodes
from support import gradients
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl.modules import GRUModule

from rlcore.objectives import BCLoss, CombinedLoss


def counted(*layers):
    return zoo.Net(lambda m, x: (m.calls.append(None), m.body(x))[1], body=zoo.Rows(zoo.linear(3), *layers), calls=[])


def wrapped(encoder):
    return Module(encoder, ["observation"], ["features"])


def memory(state="h"):
    keys = {"in_keys": ["features", state, "is_init"], "out_keys": ["features", ("next", state)]}
    return GRUModule(zoo.WIDTH, zoo.WIDTH, **keys)


def padded(device):
    return put(episodes().set(("collector", "mask"), torch.arange(4) < torch.tensor([[4], [3]])), device)


def update(loss, batch, encoder, runs):
    loss(batch), encoder.calls.clear()
    out = loss(batch)
    assert len(encoder.calls) == runs
    return out, gradients(loss, loss.total(out)), dict(encoder.named_buffers())


@pytest.mark.parametrize("burn_in", [0, 1])
@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize("shared", ["encoder", "encoder and memory"])
def test_under_a_memory(shared, ends, burn_in):
    def scenario(device):
        encoder, batch = counted(), episodes(2, 6).set("h", torch.randn(2, 6, 1, zoo.WIDTH).double())
        if ends:
            batch["collector", "mask"] = torch.ones(2, 6, dtype=torch.bool)
            batch["next", "done"][:, 2] = batch["is_init"][:, 3] = True
        first = Sequence(wrapped(encoder), memory())
        second = Sequence(wrapped(encoder), memory("g") if shared == "encoder" else first[1])
        loss = Pair(first, second, device=device).loss
        loss.burn_in = burn_in
        return update(
            loss, put(batch, device), encoder, (1 + burn_in * (1 + ends)) * (1 + burn_in * (shared == "encoder"))
        )

    on_both(scenario, float64=True)


def test_with_batch_statistics_and_padding():
    def scenario(device):
        encoder = counted(nn.BatchNorm1d(zoo.WIDTH))
        encoder.reuse_outputs = True
        return update(Pair(wrapped(encoder), wrapped(encoder), device=device).loss, padded(device), encoder, 1)

    on_both(scenario, float64=True)


@pytest.mark.parametrize("masks", ["same", "other"])
def test_in_the_parts_of_a_combined_loss_with_padding(masks):
    def scenario(device):
        encoder, batch = counted(), padded(device)
        pair = Pair(wrapped(encoder), wrapped(encoder), device=device)
        loss = CombinedLoss({"a2c": pair.loss, "bc": BCLoss(pair.actor)})
        if masks == "other":
            loss.losses["bc"].loss_mask_key, batch["expert"] = "expert", batch["collector", "mask"].flip(0)
        result = update(loss, batch, encoder, 1 if masks == "same" else 2)
        with never_waiting():
            loss(batch)
        return result

    on_both(scenario, float64=True)
