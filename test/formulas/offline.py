"""The offline losses: implicit, conservative and flow Q-learning, and behaviour cloning."""

from functools import partial

import torch
from cases import values
from flows import STEPS, flow_policy, one_step_policy
from formulas.harness import distance, draw, formula, pick
from formulas.settings import BESIDES_SMOOTH_L1, DISTANCES, ENCODER, ONE_HOT, REPLAY, SEPARATE, SHAPES, prioritised
from formulas.soft import DELAY, SOFT, Temperature, soft_value, warm
from torchrl.data import Bounded
from torchrl.modules import OneHotCategorical, ProbabilisticActor

from rlcore import toy

IQL = (*REPLAY, *BESIDES_SMOOTH_L1, *SEPARATE, {"expectile": 0.7, "temperature": 3.0}, {"num_qvalue_nets": 3})


def pessimistic_value(group):
    """With it some advantages are so large that their weight is capped."""
    critic = toy.state_critic(group)
    critic.module[-1].bias.data -= 0.5
    return critic


@formula(
    "IQLLoss",
    *IQL,
    {"networks": (toy.gaussian_actor, toy.action_critic, pessimistic_value), "temperature": 10.0},
)
def iql(m, b, num_qvalue_nets=2, loss_function="smooth_l1", temperature=1.0, expectile=0.5, taken=None):
    taken = taken or (lambda Q: Q(b.s, b.a))
    Q, V = m.net("qvalue_network", num_qvalue_nets), m.net("value_network")
    lowest = taken(Q.target()).amin(0)
    u, log_pi = lowest - V(b.s), m.net("actor_network")(b.s).log_prob(b.a)
    q, y = taken(Q), b.returns(V(b.next_s), lowest)
    return {
        "loss_value": b.reduce((expectile - (u < 0).double()).abs() * u**2),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "loss_actor": b.reduce(-(temperature * u.detach()).exp().clamp(max=100) * log_pi),
        **({} if b.reduction == "none" else {"entropy": -log_pi.mean()}),
        "priority": (q - y).abs().amax(0),
    }


def one_hot_actor(group):
    trunk = toy.categorical_actor().module[0]
    return ProbabilisticActor(trunk, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)


ACTION_VALUES = partial(values, name="state_action_value")


@formula("DiscreteIQLLoss", *IQL, {**ONE_HOT, "networks": (one_hot_actor, ACTION_VALUES, toy.state_critic)})
def discrete_iql(m, b, action_space, **options):
    return iql(m, b, taken=lambda Q: pick(Q(b.s), b.a), **options)


LAGRANGE = {"with_lagrange": True, "lagrange_thresh": 1.5, "min_q_weight": 2.0, "state": {"log_alpha_prime": 0.6}}


@formula(
    "CQLLoss",
    *SOFT,
    *DELAY,
    *BESIDES_SMOOTH_L1,
    *ENCODER,
    {"shared": True, "encoder_trained_by": "both"},
    *warm({"deterministic_backup": False}, {"deterministic_backup": False, "max_q_backup": True, "num_random": 6}),
    {"action_spec": Bounded(torch.tensor([-0.5, 0.0]), torch.tensor([1.0, 0.25]))},
    {"with_lagrange": True, "without": ("num_random",)},
    {"delay_actor": True},
    *({**LAGRANGE, "reduction": reduction} for reduction in ("mean", "sum", "none")),
)
def cql(
    m,
    b,
    num_random=10,
    loss_function="smooth_l1",
    action_spec=None,
    delay_actor=False,
    delay_qvalue=True,
    temperature=1.0,
    min_q_weight=1.0,
    max_q_backup=False,
    deterministic_backup=True,
    with_lagrange=False,
    lagrange_thresh=0.0,
    **options,
):
    """Every action is the trained actor's, also with ``delay_actor``."""
    actor, Q, T = m.net("actor_network"), m.net("qvalue_network", 2), Temperature(m, **options)
    target = Q.target(delay_qvalue)

    def of_each(Q, s, actions):
        return Q(s.expand(len(actions), *s.shape), actions)

    if max_q_backup:
        next_value = of_each(target, b.next_s, draw(actor(b.next_s), num_random)[0]).amax(1).amin(0)
    else:
        next_value, _ = soft_value(actor, target, b.next_s, 0 if deterministic_backup else T.alpha)
    q, y = Q(b.s, b.a), b.returns(next_value, target(b.s, b.a).amin(0))

    # The paper estimates the log-sum-exp by importance sampling from three proposals.
    low, high = (-torch.ones(2), torch.ones(2)) if action_spec is None else (action_spec.low, action_spec.high)
    uniform = low + (high - low) * torch.rand(num_random, *b.a.shape), -(high - low).double().log().sum()
    proposals = uniform, draw(actor.frozen(b.s), num_random), draw(actor.frozen(b.next_or_now()), num_random)
    scores = torch.cat([of_each(Q, b.s, actions) - log_density for actions, log_density in proposals], 1)
    gaps = min_q_weight * (temperature * (scores / temperature).logsumexp(1) - q)

    value, log_pi = soft_value(actor, Q.frozen, b.s, T.alpha)
    out = {
        "loss_actor": b.reduce(-value),
        "loss_actor_bc": b.reduce(T.alpha * log_pi - actor(b.s).log_prob(b.a)),
        "loss_qvalue": b.reduce(distance(q, y, loss_function).sum(0)),
        "loss_cql": b.reduce(gaps.sum(0)),
        "priority": (q - y).abs().amax(0),
        **T.terms(b, log_pi),
    }
    if with_lagrange:
        alpha_prime, excess = m.own("log_alpha_prime", 0).exp().clamp(max=1e6), gaps - lagrange_thresh
        out["loss_cql"] = b.reduce(alpha_prime.detach() * excess.sum(0))
        reduction = "mean" if b.reduction == "sum" else None
        out["loss_alpha_prime"] = b.reduce(-alpha_prime * excess.detach().mean(0), reduction)
    return out


LOW, HIGH = torch.tensor([-0.25, 0.0]), torch.tensor([0.125, 0.5])


def narrow_flow(group):
    return flow_policy(group, -0.5, 0.75)


def narrow_actor(group):
    return one_step_policy(group, LOW, HIGH)


@formula(
    "FQLLoss",
    *REPLAY,
    *ENCODER,
    {"num_qvalue_nets": 1},
    {"networks": (narrow_flow, narrow_actor, toy.action_critic)},
    {"normalize_q_loss": True, "edit": prioritised, "reduction": "sum"},
    {"q_aggregation": "min", "estimator": {"value_type": "gae", "gamma": 0.9, "lmbda": 0.7}},
)
def fql(m, b, num_qvalue_nets=2, alpha=10.0, q_aggregation="mean", normalize_q_loss=False):
    flow, actor = m.module("flow_policy").module, m.module("actor_network").module
    Q, z, t = m.net("qvalue_network", num_qvalue_nets), torch.randn_like(b.a), torch.rand_like(b.a[..., :1])

    def v(x, t):
        return flow.velocity_network(torch.cat([b.s, x, t], -1))

    def mu(s):
        return actor.network(torch.cat([s, z], -1))

    def target(s, a):
        return {"mean": torch.mean, "min": torch.amin}[q_aggregation](Q.target()(s, a), 0)

    x = z
    for step in range(STEPS):
        x = x + v(x, torch.full_like(t, step / STEPS)) / STEPS
    distillation = ((mu(b.s) - x.clamp(flow.low, flow.high).detach()) ** 2).mean(-1)
    value = Q.frozen(b.s, mu(b.s).clamp(actor.low, actor.high)).mean(0)
    if normalize_q_loss:
        value = value / b.reduce(value.abs(), "mean").detach()
    q, y = Q(b.s, b.a), b.returns(target(b.next_s, mu(b.next_s).clamp(actor.low, actor.high)), target(b.s, b.a))
    return {
        "loss_flow": b.reduce(((v((1 - t) * z + t * b.a, t) - (b.a - z)) ** 2).mean(-1)),
        "loss_actor": b.reduce(alpha * distillation - value),
        "loss_qvalue": b.reduce(((q - y) ** 2).mean(0)),
        "distillation_loss": distillation,
        "q_loss": -value,
        "target_value": y,
        "priority": (q - y).abs().amax(0),
    }


def cubed_error(predicted, action):
    return (predicted - 2 * action).abs() ** 3


ERRORS = (*SHAPES, *DISTANCES, {"loss_function": "mse"}, {"loss_function": cubed_error})


def action_error(predicted, action, kind):
    return kind(predicted, action) if callable(kind) else distance(predicted, action, {"mse": "l2"}.get(kind, kind))


@formula(
    "BCLoss",
    *ERRORS,
    {"networks": (toy.categorical_actor,)},
    {"networks": (toy.categorical_actor,), "loss_function": "cross_entropy"},
    when=lambda case: case.networks == (toy.gaussian_actor,),
)
def stochastic_cloning(m, b, loss_function=None):
    pi = m.net("actor_network")(b.s)
    if loss_function in (None, "cross_entropy"):
        return {"loss_bc": b.reduce(-pi.log_prob(b.a))}
    return {"loss_bc": b.reduce(action_error(pi.base_dist.mean.tanh(), b.a, loss_function))}


def indices(data, now):
    now["action"] = torch.randint(2, now.shape)


def soft_labels(data, now):
    now["action"] = now["action"].softmax(-1)


@formula(
    "BCLoss",
    *ERRORS,
    {"edit": indices},
    {"edit": soft_labels, "loss_function": "cross_entropy"},
    when=lambda case: case.networks == (toy.deterministic_actor,),
)
def deterministic_cloning(m, b, loss_function=None):
    predicted = m.net("actor_network")(b.s)
    if not b.a.is_floating_point():
        return {"loss_bc": b.reduce(-pick(predicted.log_softmax(-1), b.a))}
    if loss_function == "cross_entropy":
        return {"loss_bc": b.reduce(-(b.a * predicted.log_softmax(-1)).sum(-1))}
    return {"loss_bc": b.reduce(action_error(predicted, b.a, loss_function or "l2"))}
