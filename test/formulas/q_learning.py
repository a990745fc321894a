"""The losses of greedy Q-networks."""

import torch
import torch.nn.functional as F
from formulas.harness import distance, formula, lift, pick
from formulas.settings import BESIDES_L2, ONE_HOT, ONE_STEP, REPLAY

from rlcore import toy


def best(Q, target, s, double):
    """The target's value of the action that it prefers, or that the trained network does."""
    return pick(target(s), (Q if double else target)(s).argmax(-1))


@formula("DQNLoss", *REPLAY, *BESIDES_L2, ONE_HOT)
def dqn(m, b, action_space, loss_function="l2", delay_value=True, double_dqn=False):
    Q = m.net("value_network")
    target = Q.target(delay_value)
    q, y = pick(Q(b.s), b.a), b.returns(best(Q, target, b.next_s, double_dqn), pick(target(b.s), b.a))
    return {"loss": b.reduce(distance(q, y, loss_function)), "priority": (q - y).abs()}


@formula("DiscreteCQLLoss", *REPLAY, *BESIDES_L2, ONE_HOT, {"delay_value": False})
def discrete_cql(m, b, action_space, loss_function="l2", delay_value=True):
    Q = m.net("value_network")
    target, values = Q.target(delay_value), Q(b.s)
    q, y = pick(values, b.a), b.returns(target(b.next_s).amax(-1), pick(target(b.s), b.a))
    return {
        "loss_qvalue": b.reduce(distance(q, y, loss_function) / 2),
        "loss_cql": b.reduce(values.logsumexp(-1) - q),
        "td_error": ((q - y) ** 2).mean(0),
        "pred_value": values.mean(),
        "target_value": y.mean(),
        "priority": (q - y).abs(),
    }


def uneven_atoms(group):
    return toy.q_network(support=torch.tensor([-2.0, -0.5, 0.0, 0.25, 1.0, 3.0]))


@formula("DistributionalDQNLoss", *ONE_STEP, {"gamma": 0.5, "networks": (uneven_atoms,)})
def c51(m, b, gamma, delay_value=True):
    Z, z = m.net("value_network"), m.state["value_network.support"]
    greedy = (Z(b.next_s).exp() * z[:, None]).sum(-2).argmax(-1)
    p = pick(Z.target(delay_value)(b.next_s), greedy[..., None]).exp()
    moved = b.returns(z.expand_as(p), gamma=gamma).clamp(z[0], z[-1])
    # The paper's projection, with an atom's own distance to its neighbour on that side.
    offset, gaps = moved[..., None] - z, F.pad(z.diff(), (1, 1), value=1)
    projected = ((1 - offset.abs() / torch.where(offset < 0, gaps[:-1], gaps[1:])).clamp(0, 1) * p[..., None]).sum(-2)
    cross_entropy = -(projected * pick(Z(b.s), b.a[..., None])).sum(-1)
    return {"loss": b.reduce(cross_entropy), "priority": cross_entropy}


def team_reward(data, now):
    data["next", "reward"] = data.pop(("next", "agents", "reward"))[..., 0, :]


@formula(
    "QMixerLoss",
    *REPLAY,
    *BESIDES_L2,
    ONE_HOT,
    {"double_dqn": True},
    {"reward_aggregation": "sum"},
    {"reward_aggregation": None, "edit": team_reward},
    {"estimator": {"value_type": "tdlambda", "lmbda": 0.6}},
)
def qmix(m, b, action_space, reward_aggregation, loss_function="l2", delay_value=True, double_dqn=False):
    Q, mix = m.net("local_value_network"), m.net("mixer_network")
    target, target_mix = Q.target(delay_value), mix.target(delay_value)
    r = {"sum": b.r.sum(-1), "mean": b.r.mean(-1), None: b.r}[reward_aggregation]
    q = mix(lift(pick(Q(b.s), b.a), b.s), b.s)
    y = b.returns(
        target_mix(lift(best(Q, target, b.next_s, double_dqn), b.s), b.next_s),
        target_mix(lift(pick(target(b.s), b.a), b.s), b.s),
        reward=r,
    )
    return {"loss": b.reduce(distance(q, y, loss_function)), "priority": (q - y).abs()}
