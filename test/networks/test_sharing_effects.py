"""Running a shared stage once changes no number, no random draw and no running statistic."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from networks import zoo
from networks.encoders import FORMS, LOSSES, STAGED, Encoder, Networks, build, runs, transitions
from networks.pairs import Pair, episodes, using
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule

from rlcore import objectives as O


def reassigned(width):
    def shift(m, x):
        m.mean = 0.5 * (m.mean + x.detach().mean())
        return x - m.mean

    return zoo.Net(shift, mean=nn.Buffer(torch.zeros(())))


EFFECTS = {
    "none": nn.Identity,
    "dropout": lambda _: nn.Dropout(0.5),
    "NumPy's noise": lambda _: zoo.Net(lambda _, x: x + np.random.rand()),
    "Python's noise": lambda _: zoo.Net(lambda _, x: x + random.random()),
    "batch norm": nn.BatchNorm1d,
    "a buffer that is assigned": reassigned,
}


def seeded_calls(name, form, effect, reuse):
    torch.manual_seed(0)
    networks = Networks(form, Encoder(norm=EFFECTS[effect], reuse=reuse))
    loss, batch = build(name, networks), transitions(name)
    random.seed(0), np.random.seed(0)
    outs = [dict(loss(batch.clone())) for _ in range(2)]
    slopes = torch.autograd.grad(loss.total(outs[1]), list(networks.encoder.parameters()))
    buffers = dict(loss.named_buffers())
    return outs, slopes, buffers, torch.rand(()), random.random(), np.random.rand()


@pytest.mark.parametrize("effect", EFFECTS)
@pytest.mark.parametrize("name", LOSSES)
def test_all_is_as_when_each_network_runs_the_stage(name, effect):
    assert_close(*[seeded_calls(name, "sequence", effect, reuse) for reuse in (None, False)])


@pytest.mark.parametrize("form", FORMS)
def test_twin_critics_over_a_stage_with_dropout_get_a_mask_each(form):
    networks, batch = Networks(form, Encoder(norm=lambda _: nn.Dropout(0.5))), transitions()
    loss = O.TD3Loss(networks.deterministic(), networks.q(), bounds=(-1, 1))
    loss.qvalue_network_others[0].load_state_dict(loss.qvalue_network.state_dict())
    O.SoftUpdate(loss, tau=0.1)
    assert not torch.allclose(*loss(batch)["pred_value"])
    assert_close(*loss.eval()(batch)["pred_value"])


@pytest.mark.parametrize("form", STAGED)
def test_noise_that_is_turned_on_later(form):
    networks, batch = Networks(form), transitions()
    loss = build("ppo", networks)
    assert runs(networks, lambda: loss(batch)) == 1
    networks.encoder.jitter = 0.5
    networks.encoder.seen.clear()
    loss(batch)
    assert not torch.equal(*networks.encoder.seen)


@pytest.mark.parametrize("form", STAGED)
@pytest.mark.parametrize("place", ["encoder", "layer", "network"])
def test_opting_out(place, form):
    networks, batch = Networks(form), transitions()
    loss = build("ppo", networks)
    chosen = {"encoder": networks.encoder, "layer": networks.encoder.body[0], "network": loss.critic_network}[place]
    chosen.reuse_outputs = False
    assert runs(networks, lambda: loss(batch)) == 2


GAIN = [1]


def test_an_encoder_inside_the_users_own_code_with_a_switch_in_a_global():
    encoder = zoo.Net(lambda m, x: m.body(x) * GAIN[0], body=zoo.around(3))
    trunks = [using(encoder, lambda e, x, n=n: (GAIN.__setitem__(0, n), e(x))[1]) for n in (1, 2)]
    Pair(*trunks).assert_ordinary(episodes())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", LOSSES)
def test_nothing_keeps_a_batch_or_its_features_alive(name, form):
    networks, seen = Networks(form), []
    loss = build(name, networks)
    loss(transitions(name))
    networks.encoder.register_forward_hook(lambda _, inputs, out: seen.extend(map(weakref.ref, (*inputs, out))))
    loss(transitions(name))
    gc.collect(), gc.disable(), seen.clear()
    try:
        loss.total(loss(transitions(name))).backward()
        assert seen and all(reference() is None for reference in seen)
    finally:
        gc.enable()


def counted(module, counts, name):
    module.register_forward_hook(lambda *_: counts.append(name))
    return module


@pytest.mark.parametrize("trainers", ["both", "actor"])
def test_stages_are_shared_up_to_the_first_with_an_effect(trainers):
    counts = []
    first = Module(counted(zoo.linear(3), counts, "first"), ["observation"], ["a"])
    second = Module(counted(nn.Sequential(nn.ReLU(True), zoo.linear()), counts, "second"), ["a"], ["b"])
    noisy = Module(counted(nn.Dropout(0.5), counts, "noisy"), ["b"], ["features"])
    pair, batch = Pair(*[Sequence(first, second, noisy) for _ in range(2)], encoder_trained_by=trainers), episodes()
    pair.loss(batch), counts.clear(), torch.manual_seed(0)
    out = pair.loss(batch)
    assert sorted(counts) == ["first", "noisy", "noisy", "second"]
    torch.manual_seed(0)
    assert_close((out["loss_objective"], out["loss_critic"]), pair.formula(batch))


@pytest.mark.parametrize("second", ["plain", "own code", "memory"])
@pytest.mark.parametrize("first", ["LSTMModule", "cell", "lstm over time", "transformer over time", "layer norm"])
@pytest.mark.parametrize("layout", ["rows", "ends", "padded", "burn-in"])
def test_a_shared_stage_under_each_kind_of_memory_and_batch(first, second, layout):
    def step(m, x, h):
        return (m.cell(x.flatten(0, -2), None if h is None else h.flatten(0, -2)).view(*x.shape[:-1], -1),) * 2

    def later():
        if second == "memory":
            return GRUModule(6, 6, in_keys=["features", "g", "is_init"], out_keys=["features", ("next", "g")])
        return Module(zoo.around(6) if second == "plain" else zoo.experts(6), ["features"], ["features"])

    if first == "cell":
        trunk = Module(zoo.Net(step, cell=nn.GRUCell(3, 6)), ["observation", "h"], ["features", ("next", "h")])
    elif first == "LSTMModule":
        trunk = LSTMModule(3, 6, in_key="observation", out_key="features")
    else:
        trunk = Module(zoo.KINDS[first].make(3), ["observation"], ["features"])
    shared, batch = Pair(Sequence(trunk, later()), Sequence(trunk, later())).loss, episodes(2, 6)
    if layout == "ends":
        batch["next", "done"][0, 2] = batch["is_init"][0, 3] = True
    elif layout == "padded":
        batch["collector", "mask"] = torch.arange(6) < torch.tensor([[6], [4]])
    shared.burn_in = 2 * (layout == "burn-in")
    apart = copy.deepcopy(shared)
    apart.critic_network.reuse_outputs = apart.actor_network.reuse_outputs = False
    totals = [(loss, loss.total(loss(batch.exclude("advantage", "value_target")))) for loss in (shared, apart)]
    assert_close(*[(total, torch.autograd.grad(total, list(loss.parameters()))) for loss, total in totals])


def test_in_inference_mode():
    trunk = Module(zoo.linear(3), ["observation"], ["features"])
    pair, batch = Pair(*[Sequence(trunk, Module(nn.ReLU(True), ["features"], ["features"])), trunk]), episodes()
    with torch.inference_mode():
        out = pair.loss(batch)
        assert_close((out["loss_objective"], out["loss_critic"]), pair.formula(batch))
