"""The one-step world model, PILCO's cost and TD-MPC2 against their formulas."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from formulas.harness import distance
from rows.world_models import ALL_TERMS, beliefs, one_step_model, sequences, tdmpc2_networks
from support import FixedNoise, gradients
from tensordict import TensorDict
from torch.testing import assert_close

from rlcore.objectives.world_models.pilco import ExponentialQuadraticCost
from rlcore.objectives.world_models.tdmpc2 import TdMpc2Loss
from rlcore.objectives.world_models.world_model_loss import WorldModelLoss

EXACT = {"rtol": 1e-10, "atol": 1e-10}


def assert_agree(loss, found, expected):
    assert_close({name: found[name] for name in expected}, expected, **EXACT)
    totals = [sum(value for name, value in one.items() if name.startswith("loss")) for one in (found, expected)]
    assert_close(*[gradients(loss, total) for total in totals], **EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"losses": ["latent", "done"]},
        {"losses": ALL_TERMS, "reward_loss": "l1", "done_loss": "smooth_l1", "reward_weight": 2, "latent_weight": 0.3},
        {"losses": ALL_TERMS, "reconstruction_loss": "smooth_l1", "latent_loss": "l1", "done_weight": 0.5},
        {"losses": ["reconstruction"], "reconstruction_weight": 3.0},
    ],
    ids=str,
)
def test_world_model(options):
    model, batch = one_step_model(), sequences()
    loss, out = WorldModelLoss(model, **options), model(batch.clone())
    pairs = {
        "reward": (out["next", "reward"], batch["next", "reward"]),
        "done": (out["next", "done"], batch["next", "done"].double()),
        "reconstruction": (out["reconstructed_observation"], batch["observation"]),
        "latent": (out["predicted_latent"], out["target_latent"]),
    }
    expected = {
        f"loss_{name}": options.get(f"{name}_weight", 1)
        * distance(*pairs[name], options.get(f"{name}_loss", "l2")).mean()
        for name in options.get("losses", ["reward"])
    }
    found = loss(batch)
    assert set(found.keys()) == set(expected) == set(loss.out_keys)
    assert_agree(loss, found, expected)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("target", [None, 0.5, [1.0, -0.5], [[1.0, 0.0], [0.0, 1.0], [2.0, 2.0]]], ids=str)
@pytest.mark.parametrize(
    "weights", [None, [[1.0, 0.3], [0.3, 0.5]], [[1.0, 0.0], [0.0, 0.0]], [[1.0, 0.6], [0.0, 0.5]]], ids=str
)
def test_the_cost_is_the_integral(weights, target, reduction):
    target, weights = (None if x is None else torch.tensor(x) for x in (target, weights))
    mean, root = torch.randn(3, 2, requires_grad=True), (torch.randn(3, 2, 2) / 3).requires_grad_()
    nodes, masses = map(torch.tensor, np.polynomial.hermite_e.hermegauss(60))
    noise, mass = torch.cartesian_prod(nodes, nodes), torch.outer(masses, masses).flatten() / (2 * math.pi)
    x = (mean - (0 if target is None else target))[:, None] + noise @ root.mT
    each = (1 - torch.exp(-0.5 * (x @ (torch.eye(2) if weights is None else weights) * x).sum(-1))) @ mass
    expected = {"mean": each.mean(), "sum": each.sum(), "none": each}[reduction]
    batch = TensorDict({"observation": {"mean": mean, "var": root @ root.mT}}, [3])
    found = ExponentialQuadraticCost(target, weights, reduction)(batch)["loss_cost"]
    assert_close(found, expected, **EXACT)
    assert_close(*[torch.autograd.grad(cost.sum(), [mean, root]) for cost in (found, expected)], **EXACT)


def test_a_certain_state_has_the_plain_cost():
    batch = beliefs()
    batch["observation", "var"].zero_()
    expected = 1 - torch.exp(-0.5 * batch["observation", "mean"].square().sum(-1))
    assert_close(ExponentialQuadraticCost(reduction="none")(batch)["loss_cost"], expected, **EXACT)


def cross_entropy(logits, value):
    """On 11 bins from -4 to 4."""
    place = (min(max(math.copysign(math.log1p(abs(value)), value), -4), 4) + 4) / 0.8
    low, log_probs = min(int(place), 9), logits.log_softmax(-1)
    return -((low + 1 - place) * log_probs[..., low] + (place - low) * log_probs[..., low + 1]).mean()


def tdmpc2(
    networks,
    batch,
    horizon=3,
    discount=0.99,
    rho=0.5,
    consistency_coef=20.0,
    reward_coef=0.1,
    value_coef=0.1,
    entropy_coef=1e-4,
    scale_tau=0.01,
):
    """One step at a time. Under ``FixedNoise`` the two members that are drawn are the last two."""
    model, prior, ensemble = networks
    encode, dynamics, reward_of = model.encoder.module, model.dynamics.module, model.reward_head.module
    frozen = copy.deepcopy(ensemble)

    def logits(z, action, source="online", ensemble=ensemble):
        return ensemble(TensorDict(latent=z, action=action), source=source)["q_logits"]

    def values(z, action, source):
        mean = logits(z, action, source, frozen)[1:].softmax(-1) @ torch.linspace(-4, 4, 11)
        return mean.sign() * mean.abs().expm1()

    terms, visited = [], []
    for row in batch:
        z, depth, latents = None, 0, []
        for t, step in enumerate(row):
            if not step.get(("collector", "mask"), True):
                latents += [] if z is None else [z]
                z = None
                continue
            if z is None or row["next", "done"][t - 1] and t:
                z, depth = encode(step["observation"]), 0
            with torch.no_grad():
                ahead, reward = encode(step["next", "observation"]), float(step["next", "reward"])
                value = 0 if step["next", "terminated"] else values(ahead, prior.module(ahead)[0], "target").min()
            span, action = int(step.get("steps_to_next_obs", 1)), step["action"]
            latents.append(z)
            errors = (
                (dynamics(z, action) - ahead).square().mean(),
                cross_entropy(reward_of(z, action), reward),
                cross_entropy(logits(z, action), float(reward + discount**span * value)),
            )
            terms.append(rho**depth * torch.stack(errors))
            z, depth = dynamics(z, action), depth + 1
        visited.append([one.detach() for one in latents + ([] if z is None else [z])])
    drawn = [[(t, z, *prior.module(z)) for t, z in enumerate(latents)] for latents in visited]
    drawn = [
        (t, values(z, a, "online").mean(), h[0], scaled[0]) for t, z, a, _, _, h, scaled in itertools.chain(*drawn)
    ]
    low, high = np.percentile([value.item() for t, value, _, _ in drawn if t == 0], [5, 95])
    scale = 1 + scale_tau * (max(high - low, 1) - 1)
    consistency, reward, value = torch.stack(terms).mean(0)
    return {
        "loss_consistency": consistency_coef * consistency,
        "loss_reward": reward_coef * reward,
        "loss_value": value_coef * value,
        "loss_actor": -torch.stack([rho**t * (q / scale + entropy_coef * h) for t, q, _, h in drawn]).mean(),
        "pi_entropy": torch.stack([h for _, _, h, _ in drawn]).mean().detach(),
        "pi_scaled_entropy": torch.stack([h for _, _, _, h in drawn]).mean().detach(),
        "pi_scale": torch.tensor(scale),
    }


def with_cuts(batch):
    batch["next", "done"][1, 0] = batch["next", "done"][2, 1] = batch["next", "terminated"][2, 1] = True
    batch["observation"][1, 1], batch["observation"][2, 2] = torch.randn(2, 3)
    return batch


def with_padding(batch):
    real = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 1], [1, 0, 1], [0, 0, 0], [0, 0, 1]]).bool()
    for value in batch.values(True, True):
        value[~real] = torch.nan if value.is_floating_point() else True
    return batch.set(("collector", "mask"), real)


def with_spans(batch):
    return batch.set("steps_to_next_obs", torch.tensor([1, 1, 3]).expand(6, 3))


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, None),
        ({"horizon": 1, "discount": 0.5, "entropy_coef": 0.3, "scale_tau": 1.0}, None),
        ({"horizon": 4, "rho": 0.9, "consistency_coef": 2.0, "reward_coef": 0.7, "value_coef": 1.3}, None),
        ({"rho": 0.0, "discount": 1}, None),
        ({"scale_tau": 0.5}, with_cuts),
        ({"scale_tau": 0.5, "entropy_coef": 0.1}, with_padding),
        ({"discount": 0.5}, with_spans),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_tdmpc2(options, change):
    networks, batch = tdmpc2_networks(), sequences((6, options.get("horizon", 3)))
    batch = batch if change is None else change(batch)
    loss = TdMpc2Loss(*networks, with_actor=True, **options)
    with FixedNoise():
        expected = tdmpc2(networks, batch, **options)
        assert expected["pi_scale"] > 1 or "scale_tau" not in options  # At its floor it would show nothing.
        assert_agree(loss, loss(batch), expected)
        loss.pi_scale = 1.0
        total, parts = loss.model_loss(batch)
        actor, _ = loss.actor_loss_from_latents(parts["actor_latents"])
    assert_close(total, expected["loss_consistency"] + expected["loss_reward"] + expected["loss_value"], **EXACT)
    assert_close(actor, expected["loss_actor"], **EXACT)
