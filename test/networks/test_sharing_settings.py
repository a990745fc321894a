"""A shared module's result serves another network only if calling it again would do nothing else."""

import copy
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from networks import zoo
from networks.encoders import FORMS, Encoder, Networks, build, runs, transitions
from networks.pairs import Pair, episodes, using
from torch import nn
from torch.testing import assert_close

# How a network sets a number on the encoder, and how the encoder reads it.
SWITCHES = {
    "attribute": (lambda e, n: setattr(e, "gain", n), lambda e: e.gain),
    "attribute of a layer": (lambda e, n: setattr(e.body[0], "gain", n), lambda e: e.body[0].gain),
    "list": (lambda e, n: e.gains.__setitem__(0, n), lambda e: e.gains[0]),
    "nested": (lambda e, n: e.config.options.update(gain=n), lambda e: e.config.options["gain"]),
    "tensor": (lambda e, n: e.tensor.fill_(n), lambda e: e.tensor.clone()),
    "buffer": (lambda e, n: e.buffer.fill_(n), lambda e: e.buffer.clone()),
    "layer": (lambda e, n: setattr(e, "last", e.choices[n - 1]), lambda e: e.last(e.tensor)),
    "mode": (lambda e, n: e.body[0].train(n == 1), lambda e: 1 + e.body[0].training),
    "read once": (lambda e, n: e.gains.append(2) if n == 1 else None, lambda e: e.gains.pop() if e.gains[1:] else 1),
}


def encoder_with(function):
    choices = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])
    parts = {"gains": [1], "config": SimpleNamespace(options={}), "choices": choices, "last": choices[0]}
    return zoo.Net(function, body=zoo.around(3), tensor=torch.ones(()), buffer=nn.Buffer(torch.ones(())), **parts)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_that_each_network_sets(switch):
    write, read = SWITCHES[switch]
    encoder = encoder_with(lambda e, x: e.body(x) * read(e))
    Pair(*[using(encoder, lambda e, x, n=n: (write(e, n), e(x))[1]) for n in (1, 2)]).assert_ordinary(episodes())


def test_a_switch_that_both_networks_set_alike_costs_no_second_run():
    def features(encoder, x):
        encoder.gain = float(len(x))
        return encoder(x)

    encoder, batch = encoder_with(lambda e, x: (e.gains.append(0), e.body(x) * e.gain)[1]), episodes()
    loss = Pair(using(encoder, features), using(encoder, features)).loss
    loss(batch), encoder.gains.clear(), loss(batch)
    assert len(encoder.gains) == 1


def test_a_condition_with_a_graph_in_an_attribute():
    def features(m, x):
        m.encoder.condition = m.own(x)
        return m.encoder(x)

    encoder = zoo.Net(lambda e, x: e.body(x) * e.condition, body=zoo.around(3).requires_grad_(False))
    trunks = [using(encoder, None) for _ in range(2)]
    for trunk in trunks:
        trunk.module.own, trunk.module.function = zoo.linear(3), features
    Pair(*trunks).assert_ordinary(episodes())


@pytest.mark.parametrize("trainers", ["both", "actor", "critics"])
@pytest.mark.parametrize("kept", ["attribute", "list"])
def test_a_result_that_the_encoder_leaves_on_itself(kept, trainers):
    def encode(e, x):
        setattr(e, "gains", [e.body(x)]) if kept == "attribute" else e.gains.append(e.body(x))
        return e.gains[-1].sin()

    encoder, batch = encoder_with(encode), episodes()
    trunks = using(encoder, lambda e, x: e(x) + e(-x)), using(encoder, lambda e, x: e(x) + e.gains[-1])
    pair = Pair(*trunks, encoder_trained_by=trainers)
    out, (gain, fit), weights = pair.loss(batch), pair.formula(batch), list(encoder.parameters())
    assert_close([out["loss_objective"], out["loss_critic"]], [gain, fit])
    expected = gain * (trainers != "critics") + fit * (trainers != "actor")
    assert_close(*[torch.autograd.grad(total, weights) for total in (pair.loss.total(out), expected)])


@pytest.mark.parametrize("place", ["encoder", "layer", "every module"])
def test_a_hook_that_reads_a_switch_runs_for_each_network(place):
    encoder, gain = zoo.around(3), [1]
    hooked = encoder if place == "encoder" else encoder[0]
    register = nn.modules.module.register_module_forward_hook if "every" in place else hooked.register_forward_hook
    with register(lambda layer, _, out: out * gain[0] if layer is hooked else None):
        trunks = [using(encoder, lambda e, x, n=n: (gain.insert(0, n), e(x))[1]) for n in (1, 2)]
        Pair(*trunks).assert_ordinary(episodes())


ACTIVATIONS = {}


@pytest.mark.parametrize("kept", ["global", "closure", "object"])
def test_an_activation_that_a_hook_keeps_is_the_callers_own(kept):
    class Keeper:
        def keep(self, layer, inputs, out):
            self.latest = out

    def in_closure(layer, inputs, out):
        nonlocal latest
        latest = out

    encoder, keeper, latest = zoo.around(3), Keeper(), None
    hook, read = {
        "global": (lambda layer, inputs, out: ACTIVATIONS.update(latest=out), lambda: ACTIVATIONS["latest"]),
        "closure": (in_closure, lambda: latest),
        "object": (keeper.keep, lambda: keeper.latest),
    }[kept]
    encoder.register_forward_hook(hook)
    trunks = using(encoder, lambda e, x: e(x) + e(-x)), using(encoder, lambda e, x: e(x) + read())
    Pair(*trunks).assert_ordinary(episodes())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("name", "expected"), [("ppo", 1), ("sac", 3)])
@pytest.mark.parametrize("way", ["log", "closure", "dict", "list", "attribute"])
def test_counting_the_runs_does_not_add_to_them(way, name, expected, form):
    def in_closure(*_):
        nonlocal count
        count += 1

    networks, batch, log, count, counts, cell = Networks(form, Encoder()), transitions(), [], 0, Counter(), [0]
    hook, read = {
        "log": (lambda layer, inputs, out: log.append(out.shape), lambda: len(log)),
        "closure": (in_closure, lambda: count),
        "dict": (lambda *_: counts.update(["runs"]), lambda: counts["runs"]),
        "list": (lambda *_: cell.__setitem__(0, cell[0] + 1), lambda: cell[0]),
        "attribute": (lambda layer, *_: setattr(layer, "runs", layer.runs + 1), lambda: networks.encoder.runs),
    }[way]
    networks.encoder.runs = 0
    networks.encoder.register_forward_hook(hook)
    loss = build(name, networks)
    loss(batch)
    before = read()
    loss(batch)
    assert read() - before == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("place", ["encoder", "layer", "network"])
def test_opting_out(place, form):
    networks, batch = Networks(form, Encoder(norm=nn.BatchNorm1d)), transitions()
    loss, by_hand = build("ppo", networks), copy.deepcopy(networks.encoder)
    chosen = {"encoder": networks.encoder, "layer": networks.encoder.body[0], "network": loss.critic_network}[place]
    chosen.reuse_outputs = False
    assert runs(networks, lambda: loss(batch)) == 2
    for _ in range(4):
        by_hand(batch["observation"])
    assert_close(networks.encoder.state_dict(), by_hand.state_dict())
