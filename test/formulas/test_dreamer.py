"""Dreamer's three losses against the paper's formulas."""

import pytest
import torch
import torch.distributions as D
from formulas.harness import Model, RepeatedNoise, assert_agree, assert_follows, call, distance
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential

from rlcore import toy
from rlcore.objectives import DreamerActorLoss, DreamerModelLoss, DreamerValueLoss


@pytest.fixture
def parts():
    parts = toy.dreamer()
    for cell in [layer.rnn for layer in parts.world_model.modules() if hasattr(layer, "rnn")]:
        cell.register_forward_pre_hook(lambda _, inputs: tuple(x.double() for x in inputs))  # It is given float32.
    return parts


def world_model(
    m,
    data,
    lambda_kl=1.0,
    lambda_reco=1.0,
    lambda_reward=1.0,
    reco_loss="l2",
    reward_loss="l2",
    free_nats=3.0,
    delayed_clamp=False,
    global_average=False,
):
    modelled = m.module("world_model")(data.clone())["next"]
    posterior, prior = (D.Normal(modelled[f"{x}_mean"], modelled[f"{x}_std"]) for x in ("posterior", "prior"))
    kl = D.kl_divergence(posterior, prior)
    error = distance(modelled["reco_observation"], data["next", "observation"], reco_loss)
    if not global_average:
        kl, error = kl.sum(-1), error.sum(-1)
    losses = {
        "loss_model_kl": lambda_kl * (kl.mean() if delayed_clamp else kl).clamp(min=free_nats).mean(),
        "loss_model_reco": lambda_reco * error.mean(),
        "loss_model_reward": lambda_reward * distance(modelled["reward"], data["next", "reward"], reward_loss).mean(),
    }
    return losses, modelled, kl


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"free_nats": 0.0, "lambda_kl": 0.3, "lambda_reco": 2.0, "lambda_reward": 5.0},
        {"reco_loss": "l1", "reward_loss": "smooth_l1", "delayed_clamp": True},
        {"reco_loss": "smooth_l1", "reward_loss": "l1", "free_nats": 0.0, "global_average": True},
        {"free_nats": "some"},
        {"free_nats": "some", "global_average": True},
        {"free_nats": "some", "delayed_clamp": True},
    ],
    ids=str,
)
def test_the_world_model(parts, options):
    data = toy.dreamer_batch()
    with RepeatedNoise():
        if options.get("free_nats") == "some":  # Above some steps' KL, and below the mean.
            kl = world_model(Model(DreamerModelLoss(parts.world_model)), data, **{**options, "free_nats": 0})[2]
            options = {**options, "free_nats": (kl.min() + kl.mean()).item() / 2}
        loss = DreamerModelLoss(parts.world_model, **options)
        loss.set_keys(pixels="observation", reco_pixels="reco_observation")
        model = Model(loss)
        expected, modelled, _ = world_model(model, data, **options)
        out, posterior = loss(data)
    assert_follows(loss, model, out, expected)
    handed_on = {"state": modelled["state"], "belief": modelled["belief"], "true_reward": data["next", "reward"]}
    assert_agree({name: posterior["next", name] for name in handed_on}, handed_on, "the posterior")
    assert not posterior.requires_grad


def imagine(actor, parts, state, belief, horizon):
    """Return each imagined step's reward, its next state's value, and whether it terminates; time comes first."""
    steps = []
    for _ in range(horizon):
        action = call(actor, state, belief).rsample()
        step = parts.env.world_model(TensorDict(state=state, belief=belief, action=action, batch_size=len(state)))
        state, belief = step["state"], step["belief"]
        ended = step.get("terminated", torch.zeros(len(state), 1, dtype=torch.bool))
        steps.append((step["reward"][:, 0], call(parts.critic, state, belief), ended[:, 0]))
    return map(torch.stack, zip(*steps, strict=True))


def behaviour(m, parts, starts, imagination_horizon=15, discount_loss=True, gamma=0.99, lmbda=0.95):
    r, v, ended = imagine(m.module("actor_model"), parts, starts["state"], starts["belief"], imagination_horizon)
    G, returns = v[-1], []
    for t in reversed(range(imagination_horizon)):
        G = r[t] + gamma * ~ended[t] * ((1 - lmbda) * v[t] + lmbda * G)
        returns.insert(0, G)
    total = sum((gamma**t if discount_loss else 1) * ~ended[:t].any(0) * G for t, G in enumerate(returns))
    return {"loss_actor": -total.mean()}, torch.stack(returns, 1)


@pytest.mark.parametrize(
    ("options", "estimator"),
    [
        ({}, {}),
        ({"imagination_horizon": 4}, {"gamma": 0.8}),
        ({"imagination_horizon": 4}, {"gamma": 0.8, "lmbda": 0.7}),
        ({"imagination_horizon": 3, "discount_loss": False}, {"lmbda": 0.95}),
    ],
    ids=str,
)
def test_the_actor(parts, options, estimator):
    loss, starts = DreamerActorLoss(parts.actor, parts.critic, parts.env, **options), toy.dreamer_batch().reshape(-1)
    if estimator:
        loss.make_value_estimator(**estimator)
    model = Model(loss)
    starts["state"].requires_grad_()
    with RepeatedNoise():
        expected, returns = behaviour(model, parts, starts, **options, **estimator)
        out, imagined = loss(starts)
    assert_follows(loss, model, out, expected)
    assert_agree({"returns": imagined["lambda_target"]}, {"returns": returns}, "the imagined steps")
    assert not imagined.requires_grad
    out["loss_actor"].backward()
    others = starts["state"], *parts.critic.parameters(), *parts.world_model.parameters()
    assert all(x.grad is None for x in others)


def test_the_actor_counts_nothing_after_an_imagined_ending(parts):
    def ends(state):
        return (state[:, :1] > 0.4,) * 2

    ending = TensorDictModule(ends, ["state"], ["done", "terminated"])
    parts.env.world_model = TensorDictSequential(parts.env.world_model, ending)
    loss = DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=4)
    model, starts = Model(loss.make_value_estimator(lmbda=0.7)), toy.dreamer_batch().reshape(-1)
    with RepeatedNoise():
        expected, _ = behaviour(model, parts, starts, imagination_horizon=4, lmbda=0.7)
        out, imagined = loss(starts)
    assert 0 < imagined["next", "terminated"][:, 0].sum() < len(starts)
    assert_follows(loss, model, out, expected)


def state_values(m, imagined, value_loss="l2", discount_loss=True, gamma=0.99):
    V = m.net("value_model")(imagined["state"], imagined["belief"])
    error = distance(V, imagined["lambda_target"][..., 0], value_loss)
    return {"loss_value": sum((gamma**t if discount_loss else 1) * e for t, e in enumerate(error.T)).mean()}


@pytest.mark.parametrize(
    "options", [{}, {"value_loss": "l1", "gamma": 0.7}, {"value_loss": "smooth_l1", "discount_loss": False}], ids=str
)
def test_the_critic(parts, options):
    loss, imagined = DreamerValueLoss(parts.critic, **options), toy.dreamer_batch()
    imagined["lambda_target"] = torch.randn(*imagined.shape, 1)
    model = Model(loss)
    assert_follows(loss, model, loss(imagined)[0], state_values(model, imagined, **options))


def test_the_critic_weighs_and_masks_its_starts(parts):
    loss, imagined = DreamerValueLoss(parts.critic), toy.dreamer_batch((4, 5))
    imagined["lambda_target"], weights = torch.randn(4, 5, 1), torch.tensor([0.5, 2.0, 3.0, 1.0])
    imagined["collector", "mask"] = torch.tensor([True, True, True, False])[:, None].expand(4, 5)
    loss.set_keys(loss_weight="weight")
    imagined["weight"] = weights[:, None].expand(4, 5)
    model = Model(loss)
    each = torch.stack([state_values(model, imagined[i : i + 1])["loss_value"] for i in range(3)])
    assert_follows(loss, model, loss(imagined)[0], {"loss_value": each @ weights[:3] / weights[:3].sum()})


def test_padding_alone_costs_no_free_nats(parts):
    loss, data = DreamerModelLoss(parts.world_model, delayed_clamp=True), toy.dreamer_batch()
    loss.set_keys(pixels="observation", reco_pixels="reco_observation")
    data["collector", "mask"] = torch.zeros(data.shape, dtype=torch.bool)
    assert loss(data)[0]["loss_model_kl"] == 0
