"""Episodes that start anywhere in a row: one graph resets the state by masks, where the eager update cuts runs."""

import pytest
import torch
from networks import zoo
from peers import needs
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torchrl import modules as rl
from training.twins import Twins, traced  # noqa: F401

from rlcore import objectives
from rlcore.training.compiled import inductor

with_traces = pytest.mark.usefixtures("traced")
WIDTH, ACTIONS = 4, 3


class Cell(nn.Module):
    """With no state it starts from one that it learns, so zeros in its place would show."""

    def __init__(self, inputs):
        super().__init__()
        self.cell, self.first = nn.GRUCell(inputs, WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, h, *inputs):
        x = torch.cat(inputs, -1)
        h = self.first.expand(*x.shape[:-1], WIDTH) if h is None else h
        h = self.cell(x.flatten(0, -2), h.flatten(0, -2)).view(h.shape)
        return h, h


def memory(kind, name, group=(), reads=("observation",)):
    inputs, features, state = [(*group, key) for key in reads], (*group, f"{name}_features"), (*group, name)
    size = 2 + 2 * ("action" in reads)
    if kind == "cell":
        return Module(Cell(size), [state, *inputs], [features, ("next", *state)])
    states = [name, f"{name}_c"] if kind is rl.LSTMModule else [name]
    layer = kind(
        size, WIDTH, 2, in_keys=[f"{name}_in", *states], out_keys=[features, *[("next", one) for one in states]]
    )
    return Sequence(Module(lambda *parts: torch.cat(parts, -1), inputs, [f"{name}_in"]), layer)


def network(kind, name, head, outputs, group=(), **options):
    last = Module(head, [(*group, f"{name}_features")], [(*group, key) for key in outputs])
    return Sequence(memory(kind, name, group, **options), last)


def q_network(kind, group=()):
    values, legal, action, chosen = (
        (*group, key) for key in ("action_value", "legal", "action", "chosen_action_value")
    )
    head = rl.QValueModule("categorical", values, legal, out_keys=[action, values, chosen])
    return Sequence(network(kind, "h", nn.Linear(WIDTH, ACTIONS), ["action_value"], group), head)


def gaussian(kind):
    body = network(kind, "h", nn.Sequential(nn.Linear(WIDTH, 4), NormalParamExtractor()), ["loc", "scale"])
    return rl.ProbabilisticActor(body, ["loc", "scale"], distribution_class=rl.TanhNormal)


def qmix(kind):
    mixer = Module(rl.VDNMixer(3, "cpu"), [("agents", "chosen_action_value")], ["chosen_action_value"])
    return objectives.QMixerLoss(q_network(kind, ("agents",)), mixer, action_space="categorical")


LOSSES = {
    "DQN": lambda kind: objectives.DQNLoss(q_network(kind), double_dqn=True),
    # The critics' states are not in the batch, and SAC's remember the action.
    "PPO": lambda kind: objectives.ClipPPOLoss(
        gaussian(kind), network(kind, "v", nn.Linear(WIDTH, 1), ["state_value"])
    ),
    "SAC": lambda kind: objectives.SACLoss(
        gaussian(kind),
        network(kind, "q", nn.Linear(WIDTH, 1), ["state_action_value"], reads=("observation", "action")),
        target_entropy=-2,
    ),
    "QMIX": qmix,
}


def collected(name, kind, size=(3, 9), ends=0.25, dtype=torch.float64):
    """Return a collector's batch, with time last."""
    *rows, steps = size
    shape = (*rows, steps + 1, *[3] * (name == "QMIX"))
    starts = torch.rand(*rows, steps + 1, 1) < ends
    state = (WIDTH,) if kind == "cell" else (2, WIDTH)
    seen = TensorDict(observation=torch.randn(*shape, 2, dtype=dtype), batch_size=shape)
    if name in ("DQN", "QMIX"):
        action = torch.randint(ACTIONS, shape)
        seen["legal"] = (torch.rand(*shape, ACTIONS) < 0.6) | nn.functional.one_hot(action, ACTIONS).bool()
    else:
        action = torch.randn(*shape, 2, dtype=dtype).tanh()
    now, ahead = (seen[(*[slice(None)] * len(rows), part)].clone() for part in (slice(-1), slice(1, None)))
    now["action"] = action.narrow(len(rows), 0, steps)
    now.update(
        {key: torch.randn(*now.shape, *state, dtype=dtype) for key in ["h", "h_c"][: 1 + (kind is rl.LSTMModule)]}
    )
    done = starts[..., 1:, :].clone()
    ahead["observation"][done[..., 0]] += 1  # An episode's last observation is not the next one's first.
    batch = TensorDict({"agents": now, "next": {"agents": ahead}}, size) if name == "QMIX" else now.set("next", ahead)
    flags = {"done": done, "terminated": done & (torch.rand(done.shape) < 0.5)}
    batch["next"].update({"reward": torch.randn(*size, 1, dtype=dtype), **flags})
    return batch.update({"is_init": starts[..., :-1, :].clone(), "action_log_prob": -torch.rand(size, dtype=dtype)})


def padded(batch):
    real = torch.rand(batch.shape) < 0.8
    for _, x in batch.items(True, True):
        x[~real] = torch.nan if x.is_floating_point() else 0
    return batch.set(("collector", "mask"), real)


def compact(batch):
    return batch.exclude(("next", "observation"), ("next", "agents", "observation"))


def with_respawns(batch):
    return batch.set(("agents", "is_init"), batch["is_init"][..., None, :] | (torch.rand(*batch.shape, 3, 1) < 0.1))


def check(name, kind, change=lambda batch: batch, burn_in=0, **options):
    def make():
        loss = LOSSES[name](kind).double()
        loss.burn_in = burn_in
        return loss

    twins = Twins(make)
    assert twins.run(lambda: change(collected(name, kind, **options)), steps=7) == []
    assert twins.run(lambda: change(collected(name, kind, **{**options, "ends": 0})), steps=1) == []
    assert twins.counts["graphs"] == 1 and twins.counts["compiled"] >= 5, twins.counts


PAIRS = [
    (name, kind)
    for name in LOSSES
    for kind in ("cell", rl.LSTMModule, rl.GRUModule)
    if name != "QMIX" or kind == "cell"
]


@with_traces
@pytest.mark.parametrize(("name", "kind"), PAIRS)
def test_one_graph_serves_all_batches(name, kind):
    check(name, kind)


FORMS = {
    "padding anywhere": {"change": padded},
    "compact": {"change": compact},
    "burn-in": {"burn_in": 2},
    "three dimensions": {"size": (2, 2, 7)},
    "time first": {"change": lambda batch: batch.permute(1, 0).refine_names("time", None)},
    "flat": {"size": (24,)},
    "a replay sample": {"change": lambda batch: batch.set("index", torch.arange(27).view(3, 9))},
}


@with_traces
@pytest.mark.parametrize("name", ["DQN", "SAC"])
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_batch(form, name):
    check(name, "cell", **FORMS[form])


@with_traces
@pytest.mark.parametrize("change", [with_respawns, lambda batch: compact(with_respawns(batch))])
def test_agents_that_start_anew_alone(change):
    check("QMIX", "cell", change)


@with_traces
def test_a_memory_with_no_state_stays_eager_and_it_says_so_once():
    def make():
        network = zoo.Net(lambda m, x: m.head(m.gru(x)[0]), gru=nn.GRU(2, 4, batch_first=True), head=nn.Linear(4, 3))
        return objectives.DQNLoss(
            Module(network, ["observation"], ["action_value"]), action_space="categorical"
        ).double()

    twins = Twins(make)
    (said,) = twins.run(lambda: collected("DQN", "cell"), steps=16)
    assert "eagerly" in said and "whole padded episodes" in said and twins.counts["graphs"] == 0


@needs("torch 2.13", "the compiled step")
@pytest.mark.skipif(inductor.lacks_compiler(), reason="Inductor needs a C++ compiler")
def test_inductor_on_resets_with_action_masks():
    twins = Twins(lambda: LOSSES["DQN"](rl.LSTMModule), tolerance=1e-4)
    assert twins.run(lambda: collected("DQN", rl.LSTMModule, (3, 12), dtype=torch.float32), steps=7) == []
    assert twins.counts["graphs"] == 1 and twins.counts["compiled"] >= 3


def padded_episodes(batch):
    real = torch.arange(batch.shape[-1]) < torch.randint(1, batch.shape[-1] + 1, (*batch.shape[:-1], 1))
    real[..., 0, :] = True
    return batch.set("is_init", batch["is_init"] | (torch.arange(batch.shape[-1]) == 0)[:, None]).set(
        ("collector", "mask"), real
    )


LAYOUTS = {"rows": lambda x: x, "flat": lambda x: x.reshape(-1), "time first": FORMS["time first"]["change"]}


@with_traces
@pytest.mark.parametrize("burn_in", [0, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding_that_varies_needs_no_masks_and_one_graph(layout, burn_in):
    check("DQN", rl.LSTMModule, lambda batch: LAYOUTS[layout](padded_episodes(batch)), burn_in, ends=0)
