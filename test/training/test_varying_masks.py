"""Running statistics under masks that differ from batch to batch: one graph, and the eager update's numbers."""

import pytest
import torch
from networks import zoo
from peers import needs
from row import cast
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torchrl import modules as rl
from training.twins import Twins, traced  # noqa: F401

import rlcore
from rlcore import objectives, toy
from rlcore import objectives as O
from rlcore.training.compiled import inductor

with_traces = pytest.mark.usefixtures("traced")


def masked(group=None, size=(12,), share=0.7, dtype=torch.float64):
    batch, real = cast(toy.batch(group, size=size), dtype), torch.rand(size) < share
    real.view(-1)[:3] |= share > 0
    batch[(group, "observation") if group else "observation"][~real] = torch.nan
    if group:
        batch[group, "mask"] = torch.rand(*size, 2) < 0.8
    return batch.set(("collector", "mask"), real)


def check(make, batch=masked):
    twins = Twins(lambda: make().double())
    assert twins.run(batch, steps=8) == []
    assert twins.counts["graphs"] == 1 and twins.counts["compiled"] >= 4, twins.counts
    return twins


class OwnNorm(nn.Module):
    """It replaces a buffer and an attribute, and perhaps counts in Python."""

    def __init__(self, counts=False):
        super().__init__()
        self.mean, self.spread, self.counts, self.calls = nn.Buffer(torch.zeros(1)), torch.ones(1).double(), counts, 0

    def update(self, rows):
        self.calls += self.counts
        self.mean = 0.9 * self.mean + 0.1 * rows.median(0).values
        self.spread = 0.9 * self.spread + 0.1 * len(rows) + self.calls

    def normalize(self, x):
        return (x - self.mean) / self.spread


def mappo(norm, **options):
    loss = objectives.MAPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"), value_norm=norm, **options)
    loss.set_group("agents")
    return loss


NORMS = {
    "running": lambda: rl.RunningValueNorm(),
    "PopArt": lambda: rl.PopArtValueNorm(beta=0.9),
    "percentiles": lambda: rl.PercentileValueNorm(rate=0.5, min_scale=0.01),
    "for each agent": lambda: rl.RunningValueNorm(shape=(2, 1)),
    "the user's": OwnNorm,
}


@with_traces
@pytest.mark.parametrize("norm", NORMS)
def test_a_value_normaliser(norm):
    twins = check(lambda: mappo(NORMS[norm]()), lambda: masked("agents"))
    assert twins.run(lambda: masked("agents", share=0), steps=2) == []


@with_traces
def test_a_normaliser_that_counts_in_python_stays_eager():
    twins = Twins(lambda: mappo(OwnNorm(counts=True)).double())
    (said,) = twins.run(lambda: masked("agents"), steps=12)
    assert "calls changes" in said and twins.compiled.loss.value_norm.calls == 12


def with_norm(function, norm=None, **parts):
    network = zoo.Net(function, first=nn.Linear(3, 6), norm=norm or nn.BatchNorm1d(6), last=nn.Linear(6, 2), **parts)
    return objectives.BCLoss(Module(network, ["observation"], ["action"]))


def plain(m, x):
    return m.last(m.norm(m.first(x)).tanh())


def flattened(m, x):
    return plain(m, x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def critics():
    mlp = rl.MLP(5, 1, num_cells=[6, 6], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 6})
    return Module(mlp, ["observation", "action"], ["state_action_value"])


BY_MASKS = {
    "plain": lambda: with_norm(plain),
    "a cumulative mean": lambda: with_norm(plain, nn.BatchNorm1d(6, momentum=None, affine=False)),
    "no running statistics": lambda: with_norm(plain, nn.BatchNorm1d(6, track_running_stats=False)),
    "pictures": lambda: with_norm(
        lambda m, x: m.last(m.norm(m.first(x).view(-1, 2, 3, 1)).flatten(1)), nn.BatchNorm2d(2)
    ),
    "three for each row": lambda: with_norm(
        lambda m, x: m.last(m.norm(m.first(x).view(-1, 2)).view(-1, 6)), nn.BatchNorm1d(2)
    ),
    "twins and targets": lambda: objectives.SACLoss(toy.gaussian_actor(), critics()),
    "both states in one call": lambda: objectives.CrossQLoss(toy.gaussian_actor(), critics()),
}


@with_traces
@pytest.mark.parametrize("name", BY_MASKS)
def test_a_batch_norm(name):
    twins = check(BY_MASKS[name])
    assert twins.run(lambda: masked(share=0), steps=2) == []


@with_traces
def test_a_batch_norm_on_rows_of_steps():
    check(lambda: with_norm(flattened), lambda: masked(size=(3, 5)))


def rows_last(m, x):
    turned = m.first(x).view(-1, 3, 2).transpose(0, 1).flatten(0, 1)
    return m.last(m.norm(turned).view(3, -1, 2).transpose(0, 1).flatten(1))


def tracking(m, x):
    m.seen.lerp_(x.mean(0), 0.5)
    return plain(m, x)


NOT_BY_MASKS = {
    "its rows in another order": lambda: with_norm(rows_last, nn.BatchNorm1d(2)),
    "a further statistic": lambda: with_norm(lambda m, x: plain(m, x - x.mean(0))),
    "a further buffer": lambda: with_norm(tracking, seen=nn.Buffer(torch.zeros(3))),
    "dropout": lambda: with_norm(lambda m, x: plain(m, nn.functional.dropout(x, 0.2))),
}


@with_traces
@pytest.mark.parametrize("name", NOT_BY_MASKS)
def test_what_masks_cannot_give_stays_eager(name):
    twins = Twins(lambda: NOT_BY_MASKS[name]().double())
    (said,) = twins.run(lambda: masked(size=(24,)), steps=14)
    assert "differ from batch to batch" in said and twins.counts["graphs"] == 0


@needs("torch 2.13", "the compiled step")
@pytest.mark.skipif(inductor.lacks_compiler(), reason="Inductor needs a C++ compiler")
def test_inductor_on_both():
    def make():
        mlp = rl.MLP(3, 1, num_cells=[6], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 6})
        critic = Module(mlp, ["observation"], ["state_value"])
        return objectives.ClipPPOLoss(toy.gaussian_actor(), critic, value_norm=rl.RunningValueNorm())

    twins = Twins(make, tolerance=1e-4)
    assert twins.run(lambda: masked(dtype=torch.float32), steps=7) == []
    assert twins.counts["graphs"] == 1 and twins.counts["compiled"] >= 3


@pytest.mark.usefixtures("traced")
@pytest.mark.parametrize("popart", [False, True])
def test_a_normalising_head_compiles(popart):
    def make():
        layers = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), rlcore.modules.NormalizedValueHead(8, popart=popart))
        return O.ClipPPOLoss(
            toy.gaussian_actor(), Module(layers, ["observation"], ["state_value"]), delay_value=True
        ).double()

    twins = Twins(make)
    for _ in range(8):
        twins.step(
            toy.batch(size=(4, 6)).double().set(("collector", "mask"), torch.arange(6) < torch.randint(1, 6, (4, 1)))
        )
    assert twins.counts["compiled"] > 0
