"""Transitive RL against its paper's formula, written with ordinary calls."""

import math

import pytest
import torch
import torch.distributions as D
from formulas.harness import Model, RepeatedNoise, assert_follows, lift, normal
from formulas.test_rows import label, tie
from row import cast
from rows.goals import goal_actor, goal_critic, triplets
from tensordict import TensorDict
from torchrl.modules import IndependentNormal, TanhNormal

from rlcore.objectives import SoftUpdate
from rlcore.objectives.imitation.transitive_q import TransitiveQLoss


def transitive(
    m,
    data,
    group,
    oracle,
    squashed,
    num_qvalue_nets=2,
    discount=0.99,
    expectile=0.7,
    distance_weight=0.0,
    alpha=1.0,
    actor_action="mode",
    reduction="mean",
):
    own, dim = data if group is None else data[group], data.ndim - 1
    (s_i, s_k, s_j, _), (a_i, a_k, _, _) = own["observation"].unbind(dim), own["action"].unbind(dim)
    _, _, g_j, g = own["position" if oracle else "observation"].unbind(dim)
    _, k, j, _ = data["step_offset"].double().unbind(dim)
    reduce = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}[reduction]

    def half(steps, *inputs):
        learnt = Q.target()(*inputs).sigmoid()
        return torch.where(lift(steps, learnt[0]) <= 1, discount ** lift(steps, learnt[0]), learnt)

    def cross_entropy(p, y):
        return -y * p.log() - (1 - y) * (1 - p).log()

    Q, out = m.net("qvalue_network", num_qvalue_nets), {}
    q, y = Q(s_i, s_j, a_i).sigmoid(), half(k, s_i, s_k, a_i) * half(j - k, s_k, s_j, a_k)
    weight = (expectile * (y >= q).double() + (1 - expectile) * (y < q).double()).detach()
    weight = weight / (1 + y.log() / math.log(discount)) ** distance_weight
    out["loss_qvalue"] = reduce((weight * cross_entropy(q, y)).mean(0))
    if oracle:
        Q = m.net("oracle_qvalue_network", num_qvalue_nets)
        out["loss_oracle_qvalue"] = reduce(cross_entropy(Q(s_i, g_j, a_i).sigmoid(), q.detach()).mean(0))

    actor = m.module("actor_network")
    written = actor(TensorDict(dict(zip(actor.in_keys, (s_i, g), strict=True))))
    loc, scale = ((written if group is None else written[group])[name] for name in ("loc", "scale"))
    pi, mode = normal(loc, scale), loc.tanh() if squashed else loc
    pi = D.TransformedDistribution(pi, D.TanhTransform()) if squashed else pi
    value = Q.frozen(s_i, g, (mode if actor_action == "mode" else pi.rsample()).clamp(-1, 1)).amin(0)
    cost, cloning = -value / (value.abs().mean().detach() + 1e-6), -alpha * pi.log_prob(a_i)
    out.update(loss_actor=reduce(cost + cloning), actor_q_loss=cost.mean(), bc_loss=cloning.mean())
    out.update(q_mean=q.mean(), q_min=q.min(), q_max=q.max(), target_mean=y.mean(), bc_mse=((mode - a_i) ** 2).mean())
    return out


def check(oracle=False, squashed=False, size=(12, 4), group=None, shared=False, trainers="both", **options):
    goals = 2 if oracle else 3
    actor = goal_actor(goals, TanhNormal if squashed else IndependentNormal, group)
    critic, second = goal_critic(3, group), goal_critic(goals, group) if oracle else None
    layer = tie([actor, critic]) if shared else None
    loss = TransitiveQLoss(actor, critic, oracle_qvalue_network=second, encoder_trained_by=trainers, **options).double()
    SoftUpdate(loss, tau=0.1)
    for target in loss.target_qvalue_network.state_dict().values():
        target.add_(0.1 * torch.randn_like(target))
    if group:
        loss.set_group(group)
    if oracle:
        loss.set_keys(policy_goal="position" if group is None else (group, "position"))
    data, model = cast(triplets(size, group), torch.float64), Model(loss, trainer=trainers, shared=layer)
    with RepeatedNoise():
        assert_follows(loss, model, loss(data), transitive(model, data, group, oracle, squashed, **options))


@pytest.mark.parametrize(
    "setting",
    [
        {},
        {"discount": 0.8, "expectile": 0.9},
        {"distance_weight": 0.7, "num_qvalue_nets": 3},
        {"alpha": 0.3, "actor_action": "rsample", "num_qvalue_nets": 1},
        {"squashed": True},
        {"squashed": True, "actor_action": "rsample"},
        {"oracle": True, "reduction": "sum"},
        {"oracle": True, "reduction": "none", "size": (3, 4, 4)},
        {"oracle": True, "group": "agents", "size": (2, 4), "distance_weight": 1.0},
        *({"shared": True, "trainers": who} for who in ("both", "actor", "critics")),
    ],
    ids=label,
)
def test_the_loss_is_its_formula(setting):
    check(**setting)
