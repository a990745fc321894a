"""A recorded loop is compiled once, whatever its length, and gives what the eager update gives."""

import random

import pytest
import torch
from networks import zoo
from peers import needs
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from training.twins import Twins, traced  # noqa: F401

from rlcore import objectives
from rlcore.training.compiled import capture, inductor, loops, repeats

with_traces = pytest.mark.usefixtures("traced")
ROWS, WIDTH = 3, 4


@pytest.fixture(autouse=True)
def any_loop_pays(monkeypatch):
    monkeypatch.setattr(repeats, "LEAST_SAVING", 10)


def on_tokens(function, dtype=torch.float64, **parts):
    """A loss whose network reads ``[rows, tokens, features]``, and loops over the tokens as it likes."""
    layers = {"embed": nn.Linear(2, WIDTH), "cell": nn.GRUCell(WIDTH, WIDTH), "head": nn.Linear(WIDTH, 2)}
    network = zoo.Net(lambda m, x: m.head(function(m, m.embed(x))), **layers, **parts)
    return objectives.BCLoss(TensorDictModule(network, ["observation"], ["action"])).to(dtype)


def tokens(length, dtype=torch.float64):
    observation, action = torch.randn(ROWS, length, 2, dtype=dtype), torch.randn(ROWS, 2, dtype=dtype)
    return TensorDict(observation=observation, action=action, batch_size=[ROWS])


def folded(m, steps, step=lambda m, x, h: m.cell(x, h), join=lambda states: torch.stack(states, 1).mean(1)):
    states = [torch.zeros(ROWS, WIDTH, dtype=m.head.weight.dtype)]
    for x in steps:
        states.append(step(m, x, states[-1]))
    return join(states[1:])


def by_index(x):
    return (x[:, t] for t in range(x.shape[1]))


def with_two_lags(m, x):
    states = [x[:, 0], x[:, 1]]
    for one in x.unbind(1):
        states.append(m.cell(one + states[-2], states[-1]))
    return states[-1] + states[len(states) // 2]


def changed_afterwards(m, x):
    sums = [x[:, 0] * 1]
    for one in x.unbind(1):
        sums.append(sums[-1] + m.cell(one))
    sums[5].mul_(3)
    return torch.stack(sums).mean(0)


def filled_in_place(m, x):
    states, h = x.new_zeros(x.shape), None
    for t in range(x.shape[1]):
        states[:, t] = h = m.cell(x[:, t], h)
    return states.mean(1)


def summed_in_place(m, x):
    total = x.new_zeros(ROWS, WIDTH)
    for one in x.unbind(1):
        total += m.cell(one)
    return total


def by_layer(m, x):
    return m.layer(x)[0].mean(1)


ROLLED = {
    "unbind": lambda m, x: folded(m, x.unbind(1)),
    "an index": lambda m, x: folded(m, by_index(x)),
    "an index twice": lambda m, x: folded(m, (x[:, t] * x[:, t] for t in range(x.shape[1]))),
    "neighbours": lambda m, x: folded(m, (x[:, t] - x[:, t - 1] for t in range(1, x.shape[1]))),
    "slices": lambda m, x: folded(m, (x[:, t : t + 2].sum(1) for t in range(0, x.shape[1], 2))),
    "split": lambda m, x: folded(m, (one[:, 0] for one in x.split(1, 1))),
    "backwards": lambda m, x: folded(m, x.unbind(1)[::-1]),
    "time first": lambda m, x: folded(m, x.transpose(0, 1), join=lambda states: torch.stack(states).mean(0)),
    "a transposed state": lambda m, x: folded(
        m, by_index(x), lambda m, x, h: (m.cell.weight_hh[:WIDTH] @ (x + h).T).T.tanh()
    ),
    "cat": lambda m, x: folded(
        m, x.unbind(1), join=lambda hs: torch.cat([h[:, None, :] for h in hs[::-1]], -2)[:, 2:].sum(1)
    ),
    "the last state": lambda m, x: folded(m, x.unbind(1), join=lambda states: states[-1]),
    "two loops": lambda m, x: folded(m, [m.cell(one) for one in x.unbind(1)]),
    "two lags": with_two_lags,
    "changed afterwards": changed_afterwards,
    "a wide cell": lambda m, x: folded(m, x.unbind(1), lambda m, x, h: m.wide(m.cell(x, h))),
    "GRU": by_layer,
    "two GRU layers both ways": lambda m, x: by_layer(m, x)[:, WIDTH // 2 : -WIDTH // 2],
}
LAYERS = {"GRU": {}, "two GRU layers both ways": {"num_layers": 2, "bidirectional": True}}
# Each has something for every step: noise, a check of a value, a write into one tensor, or pieces that overlap.
GROWING = {
    "dropout": lambda m, x: folded(m, x.unbind(1), lambda m, x, h: nn.functional.dropout(m.cell(x, h), 0.3)),
    "a branch": lambda m, x: folded(m, x.unbind(1), lambda m, x, h: m.cell(x, h) if h.abs().max() < 2 else h),
    "filled in place": filled_in_place,
    "summed in place": summed_in_place,
    "windows": lambda m, x: folded(m, (x[:, t : t + 3].sum(1) for t in range(x.shape[1] - 2))),
    "every other step": lambda m, x: folded(m, x.unbind(1)[::2]),
    "a shuffled order": lambda m, x: folded(m, random.Random(0).sample(x.unbind(1), x.shape[1])),
}


def graph_of(twins):
    (graph,) = [
        one
        for found in twins.compiled._compiled._situations.present.values()
        for of in found.graphs.values()
        for one in of.values()
    ]
    return graph


def sizes(graph):
    bodies = [one.module for one in graph.call_outs if isinstance(one, loops.Loop)]
    return [len(module.graph.nodes) for module in (graph.module, *bodies)]


def run(name, length):
    def make():
        layer = {"layer": nn.GRU(WIDTH, WIDTH, batch_first=True, **LAYERS[name])} if name in LAYERS else {}
        layer |= (
            {"wide": nn.Sequential(nn.Linear(WIDTH, 16), nn.Linear(16, 20), nn.Tanh(), nn.Linear(20, WIDTH))}
            if "wide" in name
            else {}
        )
        return on_tokens((ROLLED | GROWING)[name], **layer)

    twins = Twins(make)
    assert twins.run(lambda: tokens(length), steps=5) == [] and twins.counts["compiled"] >= 2
    return graph_of(twins)


@with_traces
@pytest.mark.parametrize("name", ROLLED)
def test_the_graphs_do_not_grow_with_the_length(name, monkeypatch):
    monkeypatch.setattr(capture, "_LONG", 0)
    short, long = (sizes(run(name, length)) for length in (24, 36))
    assert short == long and len(short) >= 3


@with_traces
def test_a_wide_weights_gradient_is_one_product():
    def products(module):
        return [
            node.meta["form"].shape
            for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        ]

    graph = run("a wide cell", 24)
    assert (20, 16) in products(graph.module) and (20, 16) not in products(graph.call_outs[-1].module)
    assert (16, WIDTH) in products(graph.call_outs[-1].module)


@with_traces
@pytest.mark.parametrize("name", GROWING)
def test_other_loops_give_the_eager_update(name):
    assert not any(register is not None for loop in run(name, 24).call_outs for register in loop.registers)


@with_traces
def test_a_branch_that_goes_the_other_way_in_one_round_is_noticed():
    def step(m, x, h):
        return m.cell(x, h) if x.abs().max() < 100 else h

    twins = Twins(lambda: on_tokens(lambda m, x: folded(m, x.unbind(1), step)))
    twins.run(lambda: tokens(12))
    assert len(sizes(graph_of(twins))) >= 3
    batch, before = tokens(12), twins.counts["compiled"]
    batch["observation"][:, 6] = 1e6
    twins.step(batch)
    assert twins.counts["compiled"] == before > 0


@needs("torch 2.13", "the compiled step")
@pytest.mark.skipif(inductor.lacks_compiler(), reason="Inductor needs a C++ compiler")
def test_inductor_on_a_loop_and_ctrl_c_within_it():
    twins = Twins(lambda: on_tokens(ROLLED["an index"], torch.float32), tolerance=1e-4)
    assert twins.run(lambda: tokens(12, torch.float32)) == [] and twins.counts["compiled"] >= 3
    loop = graph_of(twins).call_outs[-1]
    body = loop.run

    def interrupt(_):
        raise KeyboardInterrupt

    loop.run = interrupt
    with pytest.raises(KeyboardInterrupt):
        twins.compiled.step(tokens(12, torch.float32))
    loop.run = body
    assert twins.run(lambda: tokens(12, torch.float32), steps=2) == []
