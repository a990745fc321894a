"""The loss of a critic alone."""

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rlcore import CombinedLoss, Learner, toy
from rlcore.objectives import ClipPPOLoss, SoftUpdate, ValueLoss


def cost_critic():
    return TensorDictModule(nn.Linear(3, 1), ["observation"], ["cost_value"])


def with_costs():
    batch = toy.batch()
    batch["next", "cost"] = torch.rand(8, 1)
    batch["next", "terminated"][1] = batch["next", "done"][1] = batch["next", "done"][4] = True
    return batch


def lambda_returns(batch, next_value, gamma, lmbda):
    returns = torch.zeros(8)
    for t in reversed(range(8)):
        is_cut = t == 7 or batch["next", "done"][t]
        ahead = next_value[t] if is_cut else (1 - lmbda) * next_value[t] + lmbda * returns[t + 1]
        returns[t] = batch["next", "cost"][t, 0] + (0 if batch["next", "terminated"][t] else gamma * ahead)
    return returns


def test_it_fits_the_lambda_return_of_its_own_reward():
    critic, batch = cost_critic(), with_costs()
    loss = ValueLoss(critic).make_value_estimator(gamma=0.9, lmbda=0.7)
    loss.set_keys(reward="cost")
    value, next_value = (critic.module(side["observation"])[:, 0] for side in (batch, batch["next"]))
    target = lambda_returns(batch, next_value.detach(), 0.9, 0.7)
    expected, out = (value - target).square().mean(), loss(batch)
    assert_close(out["loss_value"], expected)
    assert_close(out["explained_variance"][0], 1 - (target - value).var() / target.var())
    assert_close(*[torch.autograd.grad(x, critic.module.weight) for x in (out["loss_value"], expected)])


def test_it_bootstraps_from_its_target():
    critic, batch = cost_critic(), with_costs()
    loss = ValueLoss(critic, delay_value=True, loss_function="l1", reduction="sum").make_value_estimator(
        "td0", gamma=0.5
    )
    loss.set_keys(reward="cost")
    SoftUpdate(loss, tau=0.1)
    target = lambda_returns(batch, critic.module(batch["next", "observation"])[:, 0].detach(), 0.5, 0.0)
    critic.module.bias.data += 3
    assert_close(loss(batch)["loss_value"], (critic.module(batch["observation"])[:, 0] - target).abs().sum())


def test_a_stored_target_is_used_with_clipping_and_padding_is_not():
    critic, batch = cost_critic(), toy.batch()
    batch.update({"value_target": torch.randn(8, 1), "cost_value": torch.randn(8, 1)})
    value, old, target = critic.module(batch["observation"])[:5], batch["cost_value"][:5], batch["value_target"][:5]
    expected = torch.max((value - target) ** 2, (old + (value - old).clamp(-0.1, 0.1) - target) ** 2).mean()
    batch["collector", "mask"] = torch.arange(8) < 5
    batch["value_target"] = torch.cat([target, torch.full((3, 1), torch.nan)])
    assert_close(ValueLoss(critic, clip_value=0.1)(batch)["loss_value"], expected)


@pytest.mark.parametrize("on_estimator", [False, True])
def test_it_does_not_take_another_critics_target(on_estimator):
    ppo, costs, batch = ClipPPOLoss(toy.gaussian_actor(), toy.state_critic()), ValueLoss(cost_critic()), with_costs()
    (costs.value_estimator if on_estimator else costs).set_keys(reward="cost")
    alone = costs(batch)["loss_value"]
    ppo.value_estimator(batch)
    with pytest.raises(ValueError, match=r"another critic's.*set_keys\(value_target="):
        costs(batch)
    costs.set_keys(value_target="cost_target")
    assert_close(CombinedLoss({"ppo": ppo, "costs": costs})(batch)["loss_costs_value"], alone)


def test_each_agent_learns_the_value_of_a_constant_reward():
    critic, batch = toy.state_critic("agents"), toy.batch("agents")
    batch["next", "agents", "reward"] = torch.ones(8, 2, 1)
    loss = ValueLoss(critic).make_value_estimator(gamma=0.5)
    loss.set_group("agents")
    learner = Learner(loss, lr=2e-2)
    for _ in range(300):
        batch["agents", "observation"], batch["next", "agents", "observation"] = torch.randn(2, 8, 2, 3)
        learner.step(batch)
    assert_close(critic(batch)["agents", "state_value"], torch.full((8, 2, 1), 2.0), atol=0.1, rtol=0)
