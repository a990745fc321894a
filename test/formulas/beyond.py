"""The losses for one agent that TorchRL lacks."""

import cases
import torch
import torch.nn.functional as F
from formulas.harness import distance, draw, formula, pick
from formulas.settings import BESIDES_L2, BESIDES_SMOOTH_L1, ENCODER, ONE_HOT, REDUCTIONS, REPLAY, one_hot
from tensordict import TensorDict


@formula(
    "MunchausenDQNLoss",
    *REPLAY,
    *REDUCTIONS,
    *BESIDES_SMOOTH_L1,
    ONE_HOT,
    {"delay_value": False},
    {"alpha": 0.5, "temperature": 0.4, "log_policy_min": -0.55},
    {"estimator": {"value_type": "tdlambda", "lmbda": 0.7}},
    {"estimator": {"average_rewards": True}},
)
def munchausen(
    m, b, action_space, alpha=0.9, temperature=0.03, log_policy_min=-1.0, loss_function="smooth_l1", delay_value=True
):
    Q, tau = m.net("value_network"), temperature
    now, ahead = (Q.target(delay_value)(s) for s in (b.s, b.next_s))
    log_pi, next_log_pi = (now / tau).log_softmax(-1), (ahead / tau).log_softmax(-1)
    r = (b.r - b.r.mean()) / b.r.std() if b.estimator.get("average_rewards") else b.r
    r = r + alpha * (tau * pick(log_pi, b.a)).clamp(log_policy_min, 0)
    q, next_v = pick(Q(b.s), b.a), (next_log_pi.exp() * (ahead - tau * next_log_pi)).sum(-1)
    if b.estimator.get("value_type") == "tdlambda":  # The sampled continuation earns its entropy, as V' does.
        r = r - 0.99 * b.estimator["lmbda"] * ~b.done * F.pad(tau * pick(log_pi, b.a)[..., 1:], (0, 1))
    y = b.returns(next_v, pick(now, b.a), reward=r)
    return {"loss": b.reduce(distance(q, y, loss_function)), "priority": (q - y).abs()}


def quantiles(network, s):
    """Return ``Z``, as ``[..., actions, N]``, and the fractions."""
    (module,) = network.members
    out = module(TensorDict({module.in_keys[0]: s})).flatten_keys()
    Z, tau = (next((x for key, x in out.items() if key.endswith(name)), None) for name in ("quantiles", "fractions"))
    N = Z.shape[-2]
    return Z.mT, (2 * torch.arange(1, N + 1).double() - 1) / (2 * N) if tau is None else tau


@formula(
    "QuantileDQNLoss",
    *REPLAY,
    *REDUCTIONS,
    {"edit": one_hot},
    {"delay_value": False, "kappa": 0.3},
    {"double_dqn": True, "kappa": 0.0},
    {"networks": (cases.implicit_quantiles,)},
    {"networks": (cases.implicit_quantiles,), "group": "agents"},
)
def qr_dqn(m, b, kappa=1.0, delay_value=True, double_dqn=False):
    def of(Z, a):
        return pick(Z.mT, a[..., None])

    network = m.net("value_network")
    target, (Z, tau) = network.target(delay_value), quantiles(network, b.s)
    greedy = quantiles(network if double_dqn else target, b.next_s)[0].mean(-1).argmax(-1)
    y = b.returns(of(quantiles(target, b.next_s)[0], greedy), of(quantiles(target, b.s)[0], b.a))
    u = y[..., None, :] - of(Z, b.a)[..., None]
    L = torch.where(u.abs() <= kappa, u**2 / 2, kappa * (u.abs() - kappa / 2)) / kappa if kappa else u.abs()
    rho = (tau[..., None] - (u < 0).double()).abs() * L
    return {"loss": b.reduce(rho.mean(-1).sum(-1)), "priority": u.abs().mean((-1, -2))}


@formula(
    "AWACLoss",
    *REPLAY,
    *REDUCTIONS,
    *BESIDES_L2,
    *ENCODER,
    {"estimator": {"value_type": "retrace", "lmbda": 0.9}},
    {"temperature": 0.05, "max_weight": 3.0, "num_qvalue_nets": 3, "delay_qvalue": False},
    *({"weighting": weighting, "num_samples": 3} for weighting in ("binary", "binary_max")),
)
def awac(
    m,
    b,
    weighting="exponential",
    temperature=1.0,
    max_weight=20.0,
    num_samples=1,
    num_qvalue_nets=2,
    loss_function="l2",
    delay_qvalue=True,
):
    actor, Q = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets)

    def drawn(Q, s):
        return torch.stack([Q(s, draw(actor(s))[0]).amin(0) for _ in range(num_samples)]).detach()

    q, target, own, log_pi = Q(b.s, b.a), Q.target(delay_qvalue), drawn(Q, b.s), actor(b.s).log_prob(b.a)
    A = q.amin(0).detach() - (own.amax(0) if weighting == "binary_max" else own.mean(0))
    w = (A / temperature).exp().clamp(max=max_weight) if weighting == "exponential" else (A > 0).double()
    y = b.returns(drawn(target, b.next_s).mean(0), target(b.s, b.a).amin(0), (log_pi - b.log_mu).exp())
    return {
        "loss_actor": b.reduce(-w * log_pi),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "weight": w.mean(),
        "priority": (q - y).abs().amax(0),
    }
