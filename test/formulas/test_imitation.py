"""The losses that learn from demonstrations, and RND, against their papers' formulas."""

import math

import pytest
import torch
import torch.distributions as D
import torch.nn.functional as F
from rows import ROWS
from rows.imitation import CHUNK
from support import gradients
from torch.testing import assert_close

NAMED = {row.name: row for row in ROWS}


def gail(loss, batch, use_grad_penalty=True, gp_lambda=10):
    network = loss.discriminator_network.module
    expert, own = ([batch[side + name] for name in ("observation", "action")] for side in ("", "collector_"))
    value = -(network(*expert).log() + (1 - network(*own)).log()).mean()
    if not use_grad_penalty:
        return {"loss": value}
    between = torch.cat([a + torch.rand(a.shape) * (b - a) for a, b in zip(expert, own, strict=True)], -1)
    slopes = torch.vmap(torch.func.grad(lambda x: network(x).sum()))(between.flatten(0, 1))
    penalty = gp_lambda * (slopes.norm(dim=-1) - 1).square().mean()
    return {"loss": value + penalty, "gp_loss": penalty.detach()}


def dt(loss, batch, loss_function="l2"):
    distance = {"l2": F.mse_loss, "l1": F.l1_loss, "smooth_l1": F.smooth_l1_loss}[loss_function]
    return {"loss": distance(loss.actor_network.module(batch["observation"]), batch["action"])}


def online_dt(loss, batch, alpha_init=1.0, max_alpha=math.inf, target_entropy=-2.0, samples_mc_entropy=1):
    loc, scale = loss.actor_network[0].module(batch["observation"])

    def log_prob(unsquashed):
        return (D.Normal(loc, scale).log_prob(unsquashed) - (1 - unsquashed.tanh().square()).log()).sum(-1)

    entropy = -log_prob(loc + scale * torch.randn(samples_mc_entropy, *loc.shape, dtype=loc.dtype)).mean()
    alpha = min(alpha_init, max_alpha)
    return {
        "loss_log_likelihood": -log_prob(batch["action"].atanh()).mean(),
        "loss_entropy": -alpha * entropy,
        "loss_alpha": loss.log_alpha.exp() * (entropy.detach() - target_entropy),
        "alpha": torch.tensor(alpha, dtype=loc.dtype),
        "entropy": entropy.detach(),
    }


def act(loss, batch, kl_weight=10.0):
    predicted, mu, log_var = loss.actor_network.module(batch["observation"], batch[CHUNK])
    kl = D.kl_divergence(D.Normal(mu, (log_var / 2).exp()), D.Normal(0, 1)).sum(-1).mean()
    error = F.l1_loss(predicted, batch[CHUNK])
    return {"loss_act": error + kl_weight * kl, "loss_reconstruction": error.detach(), "loss_kl": kl.detach()}


def diffusion(loss, batch):
    level, noise = torch.randint(0, 10, batch.shape).unsqueeze(-1), torch.randn_like(batch["action"])
    kept = (1 - torch.linspace(1e-4, 0.02, 10)).cumprod(0).double()[level]
    noisy = kept.sqrt() * batch["action"] + (1 - kept).sqrt() * noise
    found = loss.actor_network.module.score_network(noisy, batch["observation"], level.double())
    return {"loss_diffusion_bc": F.mse_loss(found, noise)}


class Doubling:
    def normalize(self, x):
        return 2 * x


def rnd(loss, batch, update_fraction=0.8, obs_rms=None, obs_clip=5.0):
    x = batch["next", "observation"]
    x = x if obs_rms is None else (2 * x).clamp(-obs_clip, obs_clip)
    x = x[torch.rand(batch.shape, dtype=x.dtype) < update_fraction]
    return {"loss_predictor": F.mse_loss(loss.predictor_network(x), loss.target_network(x))}


@pytest.mark.parametrize(
    ("name", "formula", "options"),
    [
        ("GAILLoss", gail, {}),
        ("GAILLoss", gail, {"gp_lambda": 0.3}),
        ("GAILLoss", gail, {"use_grad_penalty": False}),
        ("DTLoss", dt, {}),
        ("DTLoss", dt, {"loss_function": "l1"}),
        ("DTLoss", dt, {"loss_function": "smooth_l1"}),
        ("OnlineDTLoss", online_dt, {}),
        ("OnlineDTLoss", online_dt, {"alpha_init": 4.0, "max_alpha": 2.0, "target_entropy": 1.0}),
        ("OnlineDTLoss", online_dt, {"samples_mc_entropy": 4}),
        ("ACTLoss", act, {}),
        ("ACTLoss", act, {"kl_weight": 0.3}),
        ("DiffusionBCLoss", diffusion, {}),
        ("RNDLoss", rnd, {}),
        ("RNDLoss", rnd, {"update_fraction": 1.0, "obs_clip": 0.1}),
        ("RNDLoss", rnd, {"obs_rms": Doubling(), "obs_clip": 1.3}),
    ],
    ids=lambda x: ",".join(x) if isinstance(x, dict) else getattr(x, "__name__", None),
)
def test_a_loss_is_its_formula(name, formula, options):
    loss, batch, results = NAMED[name].build(**options), NAMED[name].batch(), []
    for compute in (lambda: loss(batch).to_dict(), lambda: formula(loss, batch, **options)):
        torch.manual_seed(1)
        out = compute()
        results.append((out, gradients(loss, sum(value for value in out.values() if value.requires_grad))))
    # The temperature's logarithm starts as a float32.
    assert_close(*results, rtol=1e-7 if "alpha_init" in options else 1e-10, atol=1e-10)
