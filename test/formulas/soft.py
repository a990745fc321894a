"""Soft actor-critic and its kin."""

import math

import cases
import torch
from formulas.harness import distance, draw, formula, log_bounds, pick
from formulas.settings import BESIDES_SMOOTH_L1, ONE_HOT, REPLAY, SEPARATE
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP

from rlcore import toy


class Temperature:
    """``alpha`` and its loss. Training first puts ``log_alpha`` back within its bounds."""

    def __init__(self, m, target_entropy, alpha_init=1.0, min_alpha=None, max_alpha=None, fixed_alpha=False):
        self.log_alpha, bounds = m.own("log_alpha", math.log(alpha_init)), log_bounds(min_alpha, max_alpha)
        assert self.log_alpha.requires_grad != fixed_alpha
        self.alpha = self.log_alpha.detach().clamp(*bounds).exp()
        self.target = -2.0 if target_entropy == "auto" else target_entropy  # An action has two dimensions.
        self.bounds, self.training = bounds, m.loss.training

    def terms(self, b, log_pi):
        if self.training:
            self.log_alpha.data.clamp_(*self.bounds)
        loss = b.reduce(-self.log_alpha * (log_pi.detach() + self.target))
        summaries = {} if b.reduction == "none" else {"alpha": self.alpha, "entropy": -log_pi.mean()}
        return {"loss_alpha": loss, **summaries}


def warm(*settings):
    """At the default ``alpha`` of 1 a lost factor would not show, and the temperature's loss is 0."""
    return tuple({"alpha_init": 0.4, **setting} for setting in settings)


TEMPERATURE = (
    {"target_entropy": "auto", "min_alpha": 0.2, "max_alpha": 0.6},
    {"target_entropy": 0.7, "min_alpha": 0.6},
    {"max_alpha": 0.2, "training": False},
)
SOFT = warm(*REPLAY, *TEMPERATURE)
CRITICS = warm(*SEPARATE, {"num_qvalue_nets": 3})
DELAY = warm({"delay_qvalue": False})
DEFAULT_COUNT = {"without": ("num_qvalue_nets",)}
SAC = (*SOFT, *CRITICS, *DELAY, *warm({"skip_done_states": True}))


def own_values(Q):
    def of_agent(i, s, a):
        fixed = a.detach().clone()
        fixed[..., i, :] = a[..., i, :]
        return Q(s, fixed)[..., i]

    return lambda s, a: torch.stack([of_agent(i, s, a) for i in range(a.shape[-2])], -1)


def soft_value(actor, Q, s, alpha):
    """Return ``min Q(s, a~) - alpha log pi(a~ | s)``, and that log-probability."""
    a, log_pi = draw(actor(s))
    return Q(s, a).amin(0) - alpha * log_pi, log_pi


RIVALS = {"climb_own_value": True, "group": "agents", "networks": (toy.gaussian_actor, cases.team_critic)}


@formula("SACLoss", *SAC, *BESIDES_SMOOTH_L1, {"delay_actor": True}, RIVALS, when=lambda case: len(case.networks) == 2)
def sac(
    m,
    b,
    num_qvalue_nets=2,
    loss_function="smooth_l1",
    delay_actor=False,
    delay_qvalue=True,
    skip_done_states=False,
    climb_own_value=False,
    **options,
):
    """The next action is the trained actor's, also with ``delay_actor``."""
    actor, Q, T = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets), Temperature(m, **options)
    target = Q.target(delay_qvalue)
    q, y = Q(b.s, b.a), b.returns(soft_value(actor, target, b.next_s, T.alpha)[0], target(b.s, b.a).amin(0))
    value, log_pi = soft_value(actor, own_values(Q.frozen) if climb_own_value else Q.frozen, b.s, T.alpha)
    return {
        "loss_actor": b.reduce(-value),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "priority": (q - y).abs().amax(0),
        **T.terms(b, log_pi),
    }


@formula("SACLoss", *SAC, *BESIDES_SMOOTH_L1, {"fixed_alpha": True}, when=lambda case: len(case.networks) == 3)
def sac_with_state_value(
    m,
    b,
    num_qvalue_nets=2,
    loss_function="smooth_l1",
    delay_actor=False,
    delay_qvalue=True,
    delay_value=True,
    skip_done_states=False,
    **options,
):
    actor, Q, V = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets), m.net("value_network")
    target, T = Q.target(delay_qvalue), Temperature(m, **options)
    y = b.returns(V.target(delay_value)(b.next_s), target(b.s, b.a).amin(0))
    # Each critic learns from its own consecutive share of the steps.
    shares = Q(b.s, b.a).flatten(1, b.data.ndim).chunk(num_qvalue_nets, 1)
    q = torch.cat([share[i] for i, share in enumerate(shares)]).view_as(y)
    value, log_pi = soft_value(actor, Q.frozen, b.s, T.alpha)
    value_target, _ = soft_value(actor.target(delay_actor), target, b.s, T.alpha)
    return {
        "loss_actor": b.reduce(-value),
        "loss_qvalue": b.reduce(distance(q, y, loss_function)),
        "loss_value": b.reduce(distance(V(b.s), value_target, loss_function)),
        "priority": (q - y).abs(),
        **T.terms(b, log_pi),
    }


@formula("DiscreteSACLoss", *SAC, *BESIDES_SMOOTH_L1, ONE_HOT, *warm({"target_entropy_weight": 0.5, "num_actions": 7}))
def discrete_sac(
    m,
    b,
    action_space,
    num_actions,
    num_qvalue_nets=2,
    loss_function="smooth_l1",
    target_entropy="auto",
    target_entropy_weight=0.98,
    delay_qvalue=True,
    skip_done_states=False,
    **options,
):
    actor, Q = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets)
    if target_entropy == "auto":
        target_entropy = target_entropy_weight * math.log(num_actions)
    target, T = Q.target(delay_qvalue), Temperature(m, target_entropy, **options)

    def V(Q, s):
        pi = actor(s).probs
        return (pi * (Q(s).amin(0) - T.alpha * pi.log())).sum(-1)

    q, y = pick(Q(b.s), b.a), b.returns(V(target, b.next_s), pick(target(b.s), b.a).amin(0))
    return {
        "loss_actor": b.reduce(-V(Q.frozen, b.s)),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "priority": (q - y).abs().amax(0),
        **T.terms(b, -actor(b.s).entropy()),
    }


@formula(
    "REDQLoss",
    *SOFT,
    *CRITICS,
    *DELAY,
    *BESIDES_SMOOTH_L1,
    {"alpha_init": 0.01, **DEFAULT_COUNT},
    {"alpha_init": 30.0, "num_qvalue_nets": 2},
    {"sub_sample_len": 3, "num_qvalue_nets": 3},
)
def redq(
    m,
    b,
    num_qvalue_nets=10,
    sub_sample_len=2,
    loss_function="smooth_l1",
    delay_qvalue=True,
    min_alpha=0.1,
    max_alpha=10.0,
    **options,
):
    actor, Q = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets)
    target, T = Q.target(delay_qvalue), Temperature(m, min_alpha=min_alpha, max_alpha=max_alpha, **options)
    subset = torch.randperm(num_qvalue_nets)[: min(sub_sample_len, num_qvalue_nets - 1)]  # Never all of them.
    (a, log_pi), (next_a, next_log_pi) = draw(actor(b.s)), draw(actor.frozen(b.next_s))
    next_value = target(b.next_s, next_a)[subset].amin(0) - T.alpha * next_log_pi
    q, y = Q(b.s, b.a), b.returns(next_value, target(b.s, b.a).amin(0))
    actor_values = Q.frozen(b.s, a)
    ended = b.terminated[..., None] if log_pi.ndim > b.data.ndim else b.terminated
    both = torch.stack([log_pi, torch.where(ended, log_pi, next_log_pi)]).detach()
    alpha = T.alpha * (1 + T.log_alpha - T.log_alpha.detach())  # It has the gradient of exp, also at a bound.

    def over_both(stack):
        each = torch.stack([b.reduce(x) for x in stack])
        return {"mean": each.mean(), "sum": each.sum(), "none": each}[b.reduction]

    return {
        "loss_actor": over_both(T.alpha * log_pi - actor_values),
        "loss_qvalue": over_both(distance(q, y, loss_function)),
        "loss_alpha": over_both(-alpha * (both + T.target)),
        **({} if b.reduction == "none" else {"alpha": T.alpha, "entropy": -both.mean()}),
        "state_action_value_actor": actor_values,
        "action_log_prob_actor": log_pi,
        "next.state_value": next_value,
        "target_value": y,
        "priority": (q - y).abs().amax(0),
    }


def normalised_critic(group=None):
    layers = MLP(5, 1, num_cells=[16], norm_class=nn.BatchNorm1d, norm_kwargs={"num_features": 16})
    return TensorDictModule(layers, ["observation", "action"], ["state_action_value"])


BATCH_NORM = {"networks": (toy.gaussian_actor, normalised_critic)}


@formula("CrossQLoss", *SOFT, *CRITICS, *BESIDES_SMOOTH_L1, *warm(BATCH_NORM))
def crossq(m, b, num_qvalue_nets=2, loss_function="smooth_l1", **options):
    actor, Q, T = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets), Temperature(m, **options)
    next_s = b.next_or_now()  # A terminal state must not reach the batch statistics.
    next_a, next_log_pi = draw(actor.frozen(next_s))
    q, next_q = Q(torch.cat([b.s, next_s]), torch.cat([b.a, next_a])).chunk(2, 1)
    y = b.returns(next_q.amin(0) - T.alpha * next_log_pi, q.amin(0))
    for critic in Q.frozen.members:
        critic.eval()
    value, log_pi = soft_value(actor, Q.frozen, b.s, T.alpha)
    return {
        "loss_actor": b.reduce(-value),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "log_prob": log_pi,
        "td_error": (q - y).abs().amax(0),
        "priority": (q - y).abs().amax(0),
        **T.terms(b, log_pi),
    }


@formula("TQCLoss", *SAC, *warm({"top_quantiles_to_drop_per_net": 1, **DEFAULT_COUNT}))
def tqc(m, b, num_qvalue_nets=5, top_quantiles_to_drop_per_net=2, delay_qvalue=True, skip_done_states=False, **options):
    actor, Z, T = m.net("actor_network"), m.net("qvalue_network", num_qvalue_nets), Temperature(m, **options)
    z, target = Z(b.s, b.a), Z.target(delay_qvalue)
    M = z.shape[-1]

    def truncated(s, a):
        pooled = torch.cat(list(target(s, a)), -1).sort().values
        return pooled[..., : (M - top_quantiles_to_drop_per_net) * num_qvalue_nets]

    (a, log_pi), (next_a, next_log_pi) = draw(actor(b.s)), draw(actor(b.next_s))
    y = b.returns(truncated(b.next_s, next_a) - T.alpha * next_log_pi[..., None], truncated(b.s, b.a))
    u = y[..., None] - z[..., None, :]
    tau = (2 * torch.arange(1, M + 1) - 1) / (2 * M)
    rho = (tau - (u < 0).double()).abs() * distance(u, 0, "smooth_l1")
    return {
        "loss_actor": b.reduce(T.alpha * log_pi - Z.frozen(b.s, a).mean((0, -1))),
        "loss_qvalue": b.reduce(rho.mean((-1, -2)).sum(0)),
        "priority": u.abs().mean((-1, -2)).amax(0),
        **T.terms(b, log_pi),
    }
