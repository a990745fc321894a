"""Whatever the user does during training, no graph goes stale."""

import random
import weakref
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from training.twins import Twins, traced  # noqa: F401

from rlcore import objectives, toy

pytestmark = pytest.mark.usefixtures("traced")
GAIN = 1.0
PACKAGE = ModuleType("package")
PACKAGE.settings = ModuleType("package.settings")
PACKAGE.settings.gain = 1.0


class Held:
    pass


WEAKLY_HELD = Held()
WEAKLY_HELD.shift = 0.0


class Critic(nn.Module):
    offset = 0.0

    def __init__(self):
        super().__init__()
        self.first, self.activation, self.dropout = nn.Linear(5, 6), nn.LeakyReLU(0.1), nn.Dropout(0.0)
        self.last, self.scale, self.shift = nn.Linear(6, 1), 1.0, torch.zeros(1)
        self.config, self.table = SimpleNamespace(gains=[1.0]), np.ones(1)
        self.active, self.pending, self.named, self._cache = [], [0.5] * 20, {"a": 0.0}, 0.0
        self.weak = weakref.ref(WEAKLY_HELD)

    def forward(self, observation, action):
        hidden = self.dropout(self.activation(self.first(torch.cat([observation, action], -1))))
        hidden = (
            hidden * PACKAGE.settings.gain + sum(self.active) + ("b" in self.named) + self._cache + self.weak().shift
        )
        return self.last(hidden) * self.scale * GAIN * self.config.gains[0] * self.table[0] + self.shift + self.offset


def make():
    critic = TensorDictModule(Critic(), ["observation", "action"], ["state_action_value"])
    return objectives.SACLoss(toy.gaussian_actor(), critic).double()


def critic(learner):
    return learner.loss.qvalue_network.module


def setting(owner, name, value):
    return lambda learner, x: setattr(owner(learner), name, value(x))


def the_loss(learner):
    return learner.loss


ANNEALING = {
    "lr": lambda learner, x: learner.optimizer.param_groups[0].update(lr=0.02 * x),
    "betas and decay": lambda learner, x: learner.optimizer.param_groups[0].update(betas=(x, 0.9), weight_decay=x / 9),
    "gamma": setting(the_loss, "gamma", lambda x: x),
    "alpha": setting(the_loss, "alpha", lambda x: x),
    "clipping": setting(lambda learner: learner, "max_grad_norm", lambda x: x if x < 0.7 else None),
    "tau": setting(lambda learner: learner.target_updater, "eps", lambda x: x),
    "a tensor's value": lambda learner, x: critic(learner).shift.fill_(x),
    "a weight's value": lambda learner, x: critic(learner).last.bias.data.fill_(x),
}
CHANGES = {
    **ANNEALING,
    "target entropy": setting(the_loss, "target_entropy", lambda x: -x if x < 0.6 else "auto"),
    "an option": setting(the_loss, "loss_function", lambda x: "l1" if x < 0.5 else "l2"),
    "the reduction": setting(the_loss, "reduction", lambda x: "sum" if x < 0.5 else "mean"),
    "the mask's key": setting(the_loss, "loss_mask_key", lambda x: None if x < 0.5 else "auto"),
    "a key": lambda learner, x: learner.loss.set_keys(reward="cost" if x < 0.6 else None),
    "an estimator's key": lambda learner, x: learner.loss.value_estimator.set_keys(reward="cost" if x < 0.6 else None),
    "the estimator": lambda learner, x: learner.loss.make_value_estimator("tdlambda" if x < 0.6 else "td0", gamma=x),
    "an attribute": setting(critic, "scale", lambda x: x),
    "a layer's attribute": setting(lambda learner: critic(learner).activation, "negative_slope", lambda x: x),
    "dropout": setting(lambda learner: critic(learner).dropout, "p", lambda x: x / 2),
    "a nested attribute": lambda learner, x: critic(learner).config.gains.__setitem__(0, x),
    "an array": lambda learner, x: critic(learner).table.fill(x),
    "a class's attribute": setting(lambda _: Critic, "offset", lambda x: x),
    "a module's attribute": setting(lambda _: PACKAGE.settings, "gain", lambda x: x),
    "a weakly held object": setting(lambda _: WEAKLY_HELD, "shift", lambda x: x),
    "a cache": setting(critic, "_cache", lambda x: x),
    "an item between lists": lambda learner, _: critic(learner).active.append(critic(learner).pending.pop(0)),
    "a dict's key": lambda learner, _: critic(learner).named.update(b=critic(learner).named.pop("a", 0.0)),
    "the updater's step": setting(lambda learner: learner.target_updater, "step", lambda _: lambda: None),
    "a global": lambda _, x: globals().update(GAIN=x),
    "a tensor": setting(critic, "shift", lambda x: torch.full((1,), x)),
    "a weight's data": setting(
        lambda learner: critic(learner).last.bias, "data", lambda x: torch.full((1,), x).double()
    ),
    "a weight": setting(
        lambda learner: critic(learner).last, "bias", lambda x: nn.Parameter(torch.full((1,), x).double())
    ),
    "a layer": setting(critic, "last", lambda _: nn.Linear(6, 1).double()),
    "an activation": setting(critic, "activation", lambda x: nn.Tanh() if x < 0.5 else nn.LeakyReLU(0.3)),
    "freezing": lambda learner, x: critic(learner).first.requires_grad_(x > 0.6),
    "a hook": lambda learner, x: critic(learner).first.register_forward_hook(lambda _, __, out: out * x),
    "a gradient's hook": lambda learner, x: next(learner.loss.actor_network.parameters()).register_hook(
        lambda g: g * x
    ),
    "the mode": lambda learner, x: learner.loss.train(x > 0.6),
    "the delay": setting(lambda learner: learner, "actor_delay", lambda x: 1 + (x < 0.6)),
    "the updater": lambda learner, x: setattr(learner, "target_updater", objectives.SoftUpdate(learner.loss, tau=x)),
    "the optimiser": lambda learner, x: setattr(
        learner, "optimizer", torch.optim.AdamW(learner.loss.parameters(), x / 50, eps=1e-3)
    ),
    "the optimiser's state": lambda learner, _: learner.optimizer.state.clear(),
}


@pytest.fixture(autouse=True)
def as_it_was():
    yield
    globals()["GAIN"], Critic.offset, PACKAGE.settings.gain, WEAKLY_HELD.shift = 1.0, 0.0, 1.0, 0.0


def batch(size=8, masked=True):
    data = toy.batch(size=(size,)).set(("next", "cost"), torch.rand(size, 1))
    if masked:
        data["collector", "mask"] = torch.arange(size) < size - 2
    return data.apply(lambda x: x.double() if x.is_floating_point() else x)


@pytest.mark.parametrize("name", CHANGES)
def test_each_change(name):
    twins = Twins(make)
    twins.run(batch, steps=4)
    twins.change(lambda learner: CHANGES[name](learner, 0.4))
    before = twins.counts["compiled"]
    assert twins.run(batch, steps=8) == []
    assert before >= 1 and twins.counts["compiled"] >= before + 2


@pytest.mark.filterwarnings("ignore:Learner")
@pytest.mark.parametrize("seed", range(4))
def test_random_sequences_of_changes(seed, tmp_path):
    dice, twins, shape = random.Random(seed), Twins(make), (8, True)
    for _ in range(16):
        name, x = dice.choice([*CHANGES, *["batch", "checkpoint"] * 3]), dice.uniform(0.1, 0.9)
        if name == "batch":
            shape = (dice.choice([5, 8]), x < 0.5)
        elif name == "checkpoint":  # Each goes back to what the other saved.
            for index, learner in enumerate(twins.learners):
                learner.save(tmp_path / str(index))
            twins.run(lambda shape=shape: batch(*shape), steps=2)
            for index, learner in enumerate(twins.learners):
                learner.load(tmp_path / str(1 - index))
        else:
            twins.change(lambda learner, name=name, x=x: CHANGES[name](learner, x))
        twins.run(lambda shape=shape: batch(*shape), steps=dice.choice([1, 3, 5]))
    assert twins.counts["compiled"] + twins.counts["replayed"] >= 8


def test_annealing_never_records_or_compiles_again():
    dice, twins = random.Random(0), Twins(make)
    twins.run(batch, steps=3)
    before = twins.counts.copy()
    for _ in range(10):
        for change in ANNEALING.values():
            twins.change(lambda learner, change=change, x=dice.uniform(0.1, 0.9): change(learner, x))  # noqa: B008
        twins.step(batch())
    assert twins.counts - before == {"compiled": 10}


def test_an_attribute_that_changes_at_every_step_is_named():
    def annealed():
        twins.change(lambda learner: setattr(critic(learner), "scale", 0.99**twins.turn))
        return batch()

    twins = Twins(make)
    (said,) = twins.run(annealed, steps=12)
    assert "loss.qvalue_network.module.scale changes at every step" in said and twins.counts["graphs"] == 0
    twins.run(batch, steps=36)
    assert twins.counts["compiled"] >= 1
