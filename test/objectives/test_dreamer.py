"""Dreamer's own edge cases, and the comparisons with TorchRL that its rows cannot make."""

import copy

import pytest
import torch
import torchrl.objectives as peer
from peers import needs, require
from support import FixedNoise
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

from rlcore import objectives, toy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def make(kind, library=objectives, parts=None, **options):
    parts = parts or toy.dreamer()
    if kind == "Model":
        loss = library.DreamerModelLoss(parts.world_model, **{"free_nats": 0.01, **options})
        loss.set_keys(pixels="observation", reco_pixels="reco_observation")
        return loss
    if kind == "Actor":
        return library.DreamerActorLoss(parts.actor, parts.critic, parts.env, **{"imagination_horizon": 4, **options})
    return library.DreamerValueLoss(parts.critic, **options)


def data(kind):
    batch = toy.dreamer_batch((2, 8))
    return batch[0] if kind == "Actor" else batch.set("lambda_target", torch.randn(2, 8, 1))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("Model", {}),
        ("Model", {"global_average": True, "reco_loss": "l1", "lambda_kl": 2.0}),
        ("Model", {"delayed_clamp": True, "free_nats": 3}),
        ("Actor", {}),
        ("Actor", {"discount_loss": False}),
    ],
    ids=str,
)
def test_equals_torchrl(kind, options):
    parts, batch = toy.dreamer(), data(kind)
    if kind == "Model":  # TorchRL takes pictures only.
        model = parts.world_model[0]
        flat = TensorDictModule(lambda x: x.flatten(-3), [("next", "picture")], [("next", "observation")])
        tall = TensorDictModule(
            lambda x: x[..., None, None], [("next", "reco_observation")], [("next", "reco_picture")]
        )
        parts.world_model = TensorDictSequential(TensorDictSequential(flat, *model, tall), parts.world_model[1])
        batch["next", "picture"] = batch.pop(("next", "observation"))[..., None, None]
    ours, theirs = make(kind, objectives, copy.deepcopy(parts), **options), make(kind, peer, parts, **options)
    ours.load_state_dict(theirs.state_dict())
    if kind == "Actor":
        ours.make_value_estimator(lmbda=0.0)  # TorchRL's default return has one step.
    results = []
    for loss in (ours, theirs):
        if kind == "Model":
            loss.set_keys(pixels="picture", reco_pixels="reco_picture")
        torch.manual_seed(1)
        out, passed_on = loss(batch.clone())
        trained = (loss.actor_model if kind == "Actor" else loss).parameters()
        key = ("next", "state") if kind == "Model" else "lambda_target"
        results.append((out.to_dict(), passed_on[key], torch.autograd.grad(ours.total(out), list(trained))))
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_actors_loss_trains_the_actor_alone():
    parts = toy.dreamer()
    make("Actor", parts=parts)(data("Actor"))[0]["loss_actor"].backward()
    assert all(p.grad is not None for p in parts.actor.parameters())
    assert all(
        p.grad is None and p.requires_grad for p in (*parts.critic.parameters(), *parts.world_model.parameters())
    )


@pytest.mark.parametrize("flag", ["terminated", "done"])
def test_imagined_flags_end_the_return(flag):
    parts = toy.dreamer()
    parts.env.observation_spec = parts.env.observation_spec.clone().set(
        "over", parts.env.full_done_spec["done"].clone()
    )
    ending = TensorDictModule(lambda reward: torch.ones_like(reward, dtype=torch.bool), ["reward"], ["over"])
    parts.env.world_model = TensorDictSequential(parts.env.world_model, ending)
    loss = make("Actor", parts=parts)
    loss.set_keys(**{flag: "over"})
    with FixedNoise():
        out, imagined = loss(data("Actor"))
    first = imagined["next"][:, 0]
    expected = first["reward"] + (flag == "done") * 0.99 * parts.critic(first.clone())["state_value"]
    assert_close(out["loss_actor"], -expected.mean())


def test_a_chosen_lambda_gives_lambda_returns():
    loss = make("Actor").make_value_estimator(gamma=0.5, lmbda=0.5)
    assert loss.lambda_target(torch.ones(1, 3, 1), torch.zeros(1, 3, 1)).flatten().tolist() == [
        1.3125,
        1.25,
        1,
    ]
    _, imagined = loss(data("Actor"))
    value = loss.value_model(imagined["next"].clone())["state_value"]
    assert_close(imagined["lambda_target"], loss.lambda_target(imagined["next", "reward"], value))


@needs("torch 2.13", "one graph")
@pytest.mark.parametrize("kind", ["Model", "Actor", "Value"])
def test_compiles_as_one_graph(kind):
    if kind == "Actor":
        require("torchrl 0.15", "compiling a rollout")
    torch._dynamo.reset()
    loss = make(kind, imagination_horizon=2) if kind == "Actor" else make(kind)
    batch, results = data(kind)[..., :2], []
    for call in (loss, torch.compile(loss, fullgraph=True, backend="eager")):
        torch.manual_seed(1)
        total = loss.total(call(batch.clone()))
        results.append((total, torch.autograd.grad(total, list(loss.parameters()))))
    assert_close(*results)
