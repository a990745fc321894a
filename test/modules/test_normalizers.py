"""Running statistics, and the value head that learns on their scale."""

import copy

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

import rlcore
from rlcore import objectives, toy
from rlcore.modules import NormalizedValueHead, Standardizer

either_kind = pytest.mark.parametrize("popart", [False, True])


def test_it_has_the_statistics_of_all_real_rows():
    data, layer = 100 + torch.randn(10, 5, 3) * torch.tensor([1.0, 20.0, 0.0]), Standardizer(3)
    real = torch.rand(10, 5) < 0.6
    real[:2] = False
    assert_close(layer(torch.ones(3)), torch.ones(3))
    for rows, mask in zip(data.masked_fill(~real[..., None], torch.nan).split(2), real.split(2), strict=True):
        layer.update(rows, mask)
    rows = data[real]
    assert_close(layer(rows)[:, :2], ((rows - rows.mean(0)) / rows.std(0, correction=0))[:, :2], rtol=0, atol=1e-4)
    assert layer(rows)[:, 2].eq(0).all() and layer(rows + 1)[:, 2].eq(10).all()


def test_decay_weighs_earlier_rows_less():
    layer = Standardizer(1, decay=0.5)
    for rows in ([[0.0], [0.0]], [[4.0]]):
        layer.update(torch.tensor(rows))
    assert (float(layer.mean), float(layer.scale)) == (2, 2)


def test_what_it_cannot_count_is_refused():
    with pytest.raises(ValueError, match="mask has shape"):
        Standardizer(3).update(torch.zeros(4, 5, 3), torch.ones(5))
    with pytest.raises(ValueError, match="must end in"):
        Standardizer(1).update(torch.zeros(4, 5))
    with pytest.raises(ValueError, match="bfloat16"):
        Standardizer(1).bfloat16().update(torch.zeros(4, 1))


def critic_with(head, group=()):
    layers = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), head)
    return TensorDictModule(layers, [(*group, "observation")], [(*group, "state_value")])


def test_popart_keeps_every_value_when_the_statistics_move():
    head, x = NormalizedValueHead(4, 2, popart=True).double(), torch.randn(9, 4).double()
    before = head(x)
    for size in (1000, 0.5):
        head.update(size * (1 + torch.randn(20, 2)))
        assert_close(head(x), before)


@either_kind
@pytest.mark.parametrize("is_passed", [False, True])
def test_three_updates_are_those_of_a_plain_loop(popart, is_passed):
    """The loop keeps a plain last layer, and for PopArt rescales that layer's own weights."""
    head = NormalizedValueHead(16, popart=popart, decay=1.0)
    critic = critic_with(head).double()
    plain = nn.Sequential(*copy.deepcopy(critic.module[:2]), copy.deepcopy(head.linear))
    learner = rlcore.Learner(objectives.ValueLoss(critic, value_norm=head if is_passed else None), lr=0.01)
    optimizer, seen, mean, scale = torch.optim.Adam(plain.parameters(), 0.01), [], 0.0, 1.0
    for size in (10, 300, 50):
        batch, real = toy.batch().double(), torch.arange(8) < 6
        target = size * (1 + torch.randn(6, 1).double())
        batch.update({"value_target": torch.cat([target, target[:2] * torch.nan]), ("collector", "mask"): real})
        seen.append(target)
        new_mean, new_scale = torch.cat(seen).mean(), torch.cat(seen).std(correction=0)
        if popart:
            plain[2].weight.data.mul_(scale / new_scale)
            plain[2].bias.data.mul_(scale).add_(mean - new_mean).div_(new_scale)
        mean, scale = new_mean, new_scale
        error = (plain(batch["observation"][:6]) - (target - mean) / scale).square().mean()
        optimizer.zero_grad()
        error.backward()
        optimizer.step()
        assert_close(learner.step(batch)["loss_value"], error)
        assert_close(critic.module(batch["observation"]), plain(batch["observation"]) * scale + mean)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["MAPPOLoss", "A2CLoss"])
def test_it_learns_returns_near_a_thousand(name, seed):
    torch.manual_seed(seed)
    critic, batch = critic_with(NormalizedValueHead(16), ["agents"]), toy.batch("agents", size=(64,))
    batch["next", "agents", "reward"] = returns = 1000 + 100 * batch["agents", "observation"][..., :1]
    batch["next", "terminated"] = batch["next", "done"] = torch.ones(64, 1, dtype=torch.bool)
    loss = getattr(objectives, name)(toy.gaussian_actor("agents"), critic)
    loss.set_group("agents")
    learner = rlcore.Learner(loss.make_value_estimator("td0"), lr=3e-3)
    for _ in range(150):
        learner.step(batch)
    assert (critic(batch)["agents", "state_value"] - returns).abs().mean() < 20


@either_kind
def test_it_moves_only_in_an_update_that_is_taken(popart):
    critic = critic_with(NormalizedValueHead(16, popart=popart))
    loss, before = objectives.ValueLoss(critic), copy.deepcopy(critic.state_dict())
    with pytest.raises(rlcore.NonFiniteGradientError):
        rlcore.Learner(loss).step(toy.batch().set("value_target", torch.full((8, 1), torch.nan)))
    loss.eval()(toy.batch())
    assert_close(critic.state_dict(), before)
    (loss.train()(toy.batch())["loss_value"] + loss(toy.batch())["loss_value"]).backward()


def test_a_head_that_may_be_another_outputs_is_refused():
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.value, self.cost = NormalizedValueHead(3), nn.Linear(3, 1)

        def forward(self, x):
            return self.value(x), self.cost(x)

    both = TensorDictModule(Both(), ["observation"], ["state_value", "cost_value"])
    with pytest.raises(ValueError, match="Pass the head"):
        objectives.ValueLoss(both)(toy.batch())
    objectives.ValueLoss(both, value_norm=both.module.value)(toy.batch())

    head = NormalizedValueHead(16)
    costs = objectives.ValueLoss(
        TensorDictSequential(critic_with(head), TensorDictModule(nn.Linear(3, 1), ["observation"], ["cost_value"]))
    )
    costs.set_keys(value="cost_value")
    costs(toy.batch())
    assert not head.statistics.moments.any()


@either_kind
def test_a_soft_target_has_the_present_statistics(popart):
    critic, batch = critic_with(NormalizedValueHead(16, popart=popart)), toy.batch()
    loss = objectives.ValueLoss(critic, delay_value=True)
    learner = rlcore.Learner(loss, lr=0.0, target_updater=objectives.SoftUpdate(loss, tau=0.01))
    for _ in range(3):
        learner.step(batch.clone().set("value_target", 1000 + 100 * torch.randn(8, 1)))
        ahead = loss.value_estimator(batch.clone())["next", "state_value"]
        assert_close(ahead, critic.module(batch["next", "observation"]))


def test_twins_and_targets_follow_the_statistics_of_the_inputs():
    layer, batch = Standardizer(3), toy.batch(discrete=True)
    critic = TensorDictModule(nn.Sequential(layer, nn.Linear(3, 4)), ["observation"], ["action_value"])
    loss = objectives.DiscreteSACLoss(toy.categorical_actor(), critic, action_space="categorical", num_actions=4)
    updater = objectives.SoftUpdate(loss, tau=0.01)
    layer.update(100 + batch["observation"])
    updater.step()
    means = [x for name, x in loss.state_dict().items() if name.endswith(".mean")]
    assert len(means) > 2 and all(x.equal(layer.mean) for x in means)
