"""Maximum a posteriori policy optimisation."""

import torch
import torch.distributions as D
import torch.nn.functional as F
from formulas.harness import distance, formula, normal, pick
from formulas.settings import BESIDES_L2, ENCODER, REPLAY

MPO = (
    *REPLAY,
    *BESIDES_L2,
    *ENCODER,
    {"estimator": {"value_type": "retrace", "lmbda": 0.9}},
    {"epsilon": 0.3, "epsilon_mean": 0.05, "epsilon_std": 0.02},
    {"temperature_init": 0.2, "alpha_mean_init": 3.0, "alpha_std_init": 0.5},
    *({"state": {"raw_duals": [0.5, -30.0, -30.0]}, "training": training} for training in (True, False)),
)


def duals(m, temperature_init=1.0, alpha_mean_init=1.0, alpha_std_init=10.0):
    raw = m.own("raw_duals", torch.tensor([temperature_init, alpha_mean_init, alpha_std_init]).expm1().log())
    if m.loss.training:
        raw.data.clamp_(min=-18)
    return F.softplus(raw) + 1e-8


@formula("MPOLoss", *MPO, {"without": ("num_samples",)}, when=lambda case: not case.discrete)
def gaussian_mpo(m, b, num_samples=20, epsilon=0.1, epsilon_mean=0.01, epsilon_std=1e-4, loss_function="l2", **options):
    actor, Q, (eta, alpha_mean, alpha_std) = m.net("actor_network"), m.net("qvalue_network"), duals(m, **options)
    old_actor, target = actor.target(), Q.target()

    def sampled(s):
        """Return the old policy's points before the squashing, and the target critic's values of their actions."""
        points = old_actor(s).base_dist.rsample((num_samples,))
        return points, target(s.expand(num_samples, *s.shape), points.tanh())

    points, values = sampled(b.s)
    weights = (values / eta.detach()).softmax(0)
    old, new = old_actor(b.s).base_dist, actor(b.s).base_dist
    moved_mean, moved_std = normal(new.mean, old.stddev), normal(old.mean, new.stddev)
    fit = (weights * (moved_mean.log_prob(points) + moved_std.log_prob(points))).sum(0)
    kl_mean, kl_std = D.kl_divergence(old, moved_mean), D.kl_divergence(old, moved_std)
    ratio = (old_actor(b.s).log_prob(b.a) - b.log_mu).exp()
    q, y = Q(b.s, b.a), b.returns(sampled(b.next_s)[1].mean(0), target(b.s, b.a), ratio)
    slack = alpha_mean * (epsilon_mean - kl_mean.detach()) + alpha_std * (epsilon_std - kl_std.detach())
    return {
        "loss_actor": b.reduce(-fit + alpha_mean.detach() * kl_mean + alpha_std.detach() * kl_std),
        "loss_qvalue": b.reduce(distance(q, y, loss_function)),
        "loss_temperature": b.reduce(eta * (epsilon + (values / eta).exp().mean(0).log())),
        "loss_alpha": b.reduce(slack),
        "temperature": eta,
        "kl_mean": kl_mean.mean(),
        "kl_std": kl_std.mean(),
        "priority": (q - y).abs(),
    }


@formula("MPOLoss", *MPO, when=lambda case: case.discrete)
def categorical_mpo(m, b, epsilon=0.1, epsilon_mean=0.01, epsilon_std=None, loss_function="l2", **options):
    actor, Q, (eta, alpha, _) = m.net("actor_network"), m.net("qvalue_network"), duals(m, **options)
    old_actor, target = actor.target(), Q.target()
    old, new = old_actor(b.s), actor(b.s)
    unnormalised = old.probs * (target(b.s) / eta).exp()
    Z = unnormalised.sum(-1)
    fit = ((unnormalised / Z[..., None]).detach() * new.logits).sum(-1)
    kl = D.kl_divergence(old, new)
    next_value = (old_actor(b.next_s).probs * target(b.next_s)).sum(-1)
    q, y = pick(Q(b.s), b.a), b.returns(next_value, pick(target(b.s), b.a), (old.log_prob(b.a) - b.log_mu).exp())
    return {
        "loss_actor": b.reduce(-fit + alpha.detach() * kl),
        "loss_qvalue": b.reduce(distance(q, y, loss_function)),
        "loss_temperature": b.reduce(eta * (epsilon + Z.log())),
        "loss_alpha": b.reduce(alpha * (epsilon_mean - kl.detach())),
        "temperature": eta,
        "kl_mean": kl.mean(),
        "kl_std": torch.tensor(0.0),
        "priority": (q - y).abs(),
    }
