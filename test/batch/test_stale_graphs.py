"""Stored results carry no gradient back into the loss's own networks, and keep one that leads elsewhere."""

import pytest
import torch
from cases import CASES
from row import key
from support import assert_same, evaluate

import rlcore
from rlcore import objectives, toy

STORED = ("action", "action_log_prob", "advantage", "value_target", "state_value", "loss_weight", "loc", "scale")


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("combined", [False, True])
def test_a_graph_to_any_of_the_networks_is_cut(case, combined):
    loss, batch = case.build(**({"clip_value": 0.01} if case.on_policy else {})).eval(), case.batch()
    if case.on_policy:
        loss.value_estimator(batch)
        batch[key(case.group, "state_value")] += 0.1
    batch[key(case.group, "loss_weight")] = torch.rand_like(batch["next", key(case.group, "reward")]) + 0.5
    trained = loss
    if combined:  # The graph leads to the other loss's network only.
        trained = objectives.BCLoss(toy.gaussian_actor(case.group))
        trained.compute = lambda step: {"loss_bc": torch.zeros((), dtype=torch.float64)}
        loss = rlcore.CombinedLoss({"one": loss, "other": trained}).double()
    expected = evaluate(loss, batch)
    total = sum(parameter.sum() for parameter in trained.parameters())
    for name in [*[key(case.group, name) for name in STORED], ("next", key(case.group, "reward"))]:
        if name in batch.keys(True) and batch[name].is_floating_point():
            batch[name] = batch[name] + (total - total.detach())
    assert_same(evaluate(loss, batch), expected, 1e-12)


def test_an_advantage_made_with_gradients_on_does_not_train_the_critic():
    critic, batch = toy.state_critic(), toy.batch()
    batch["value_target"] = batch["next", "reward"] + critic.module(batch["next", "observation"])
    batch["advantage"] = batch["value_target"] - critic.module(batch["observation"])
    objectives.ClipPPOLoss(toy.gaussian_actor(), critic)(batch)["loss_objective"].backward()
    assert all(parameter.grad is None for parameter in critic.parameters())


def test_an_action_from_a_rollout_with_gradients_on_does_not_train_the_actor_by_the_critics_loss():
    actor = toy.deterministic_actor()
    objectives.DDPGLoss(actor, toy.action_critic(), delay_value=False)(actor(toy.batch()))["loss_value"].backward()
    assert all(parameter.grad is None for parameter in actor.parameters())


def test_a_graph_that_leads_elsewhere_stays():
    scale, batch = torch.ones((), requires_grad=True), toy.batch()
    batch["advantage"] = scale * torch.randn(8, 1)
    objective = objectives.A2CLoss(toy.gaussian_actor())(batch)["loss_objective"]
    torch.testing.assert_close(torch.autograd.grad(objective, scale)[0], objective.detach())
