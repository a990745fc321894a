"""DreamerV3's losses against the paper's formulas."""

import pytest
import torch
import torch.distributions as D
from formulas.harness import RepeatedNoise, assert_agree, gradients
from tensordict import TensorDict

from rlcore import toy
from rlcore.objectives.world_models.dreamer_v3 import (
    DreamerV3ActorLoss,
    DreamerV3Loss,
    DreamerV3ModelLoss,
    DreamerV3ValueLoss,
)


@pytest.fixture
def parts():
    parts = toy.dreamer_v3()
    with torch.no_grad():  # Rewards and values well away from zero, where symlog is no straight line.
        for head, shift in ((parts.critic.module, 6), (parts.world_model[2].module, -4)):
            head.tails.copy_(head.tails.roll(shift))
            head.net[-1].weight.mul_(8)
    return parts


@pytest.fixture
def data():
    data = toy.dreamer_batch((2, 5))
    data["next", "done"][0, 1] = data["next", "done"][1, 2] = data["next", "terminated"][1, 2] = True
    return data


def assert_follows(parts, out, expected):
    """Compare the outputs, and each term's gradient for the parameters of all networks."""
    out = dict(out.items())
    assert_agree(out, expected, "the outputs")
    networks = torch.nn.ModuleList([parts.world_model, parts.actor, parts.critic])
    named = dict(networks.named_parameters())
    for name, value in out.items():
        if name.startswith("loss"):
            trained = {key: p for key, p in named.items() if name != "loss_actor" or key.startswith("1.")}
            wanted = {key: torch.zeros_like(p) for key, p in named.items()} | gradients(expected[name], trained)
            assert_agree(gradients(value, named), wanted, f"the gradient of {name}")
        else:
            assert not value.requires_grad, f"{name} is not detached"


def symlog(x):
    return torch.where(x < 0, -(1 - x.clamp(max=0)).log(), (1 + x.clamp(min=0)).log())


def two_hot_loss(logits, y):
    grid = torch.linspace(-20, 20, 255)
    bins, losses = grid.sign() * (grid.abs().exp() - 1), []
    for log_p, x in zip(logits.log_softmax(-1).flatten(0, -2), y.detach().flatten(), strict=True):
        k = int((bins <= x).sum()) - 1
        losses.append(-((bins[k + 1] - x) * log_p[k] + (x - bins[k]) * log_p[k + 1]) / (bins[k + 1] - bins[k]))
    return torch.stack(losses).view(logits.shape[:-1])


def world_model(
    parts,
    data,
    lambda_kl=1.0,
    lambda_reco=1.0,
    lambda_reward=1.0,
    lambda_continue=0.0,
    kl_mode="balanced",
    lambda_dynamic=1.0,
    lambda_representation=0.1,
    unimix=0.0,
    continue_target_scale=1.0,
    kl_alpha=0.8,
    free_bits=1.0,
    reco_loss="l2",
    reco_symlog=True,
    reward_two_hot=True,
    global_average=False,
):
    m, real = parts.world_model(data.clone())["next"], data["next"]
    q, p = ((1 - unimix) * m[f"{side}_logits"].softmax(-1) + unimix / 2 for side in ("posterior", "prior"))
    dyn, rep = ((a * (a / b).log()).sum(-1) for a, b in ((q.detach(), p), (q, p.detach())))
    if kl_mode == "separate":
        out = {
            "loss_model_dynamic": lambda_kl * lambda_dynamic * dyn.sum(-1).clamp(min=free_bits).mean(),
            "loss_model_representation": lambda_kl * lambda_representation * rep.sum(-1).clamp(min=free_bits).mean(),
        }
    else:
        kl = kl_alpha * dyn.clamp(min=free_bits) + (1 - kl_alpha) * rep.clamp(min=free_bits)
        out = {"loss_model_kl": lambda_kl * kl.mean()}
    f = symlog if reco_symlog else torch.clone
    error = (f(m["reco_observation"]) - f(real["observation"])).abs() ** {"l1": 1, "l2": 2}[reco_loss]
    out["loss_model_reco"] = lambda_reco * (error if global_average else error.sum(-1)).mean()
    squared = (symlog(m["reward"]) - symlog(real["reward"])) ** 2
    error = two_hot_loss(m["reward_logits"], real["reward"]) if reward_two_hot else squared
    out["loss_model_reward"] = lambda_reward * error.mean()
    if lambda_continue:
        c, y = m["continue_pred"].sigmoid(), continue_target_scale * (1 - real["terminated"].double())
        out["loss_model_continue"] = -lambda_continue * (y * c.log() + (1 - y) * (1 - c).log()).mean()
    return out, m


def model_loss(parts, **options):
    loss = DreamerV3ModelLoss(parts.world_model, **options)
    loss.set_keys(pixels="observation", reco_pixels="reco_observation")
    return loss


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"free_bits": 0.05, "kl_alpha": 0.6, "lambda_kl": 2.0, "lambda_reco": 3.0, "lambda_reward": 0.5, "unimix": 0.2},
        {"kl_mode": "separate", "free_bits": 0.1, "lambda_continue": 1.0},
        {"kl_mode": "separate", "free_bits": 0.0, "unimix": 0.2, "lambda_kl": 2.0, "lambda_dynamic": 0.5},
        {"kl_mode": "separate", "lambda_representation": 0.7, "lambda_continue": 2.0, "continue_target_scale": 0.9},
        {"reco_loss": "l1", "reco_symlog": False, "reward_two_hot": False, "global_average": True},
    ],
    ids=str,
)
def test_the_world_model(parts, data, options):
    with RepeatedNoise():
        out, posterior = model_loss(parts, **options)(data)
        expected, modelled = world_model(parts, data, **options)
    assert_follows(parts, out, expected)
    assert not posterior.requires_grad
    assert_agree(dict(posterior["next"].exclude("true_reward").items()), dict(modelled.items()), "the posterior")


def actor(
    parts,
    starts,
    continues=True,
    gamma=0.99,
    lmbda=0.95,
    imagination_horizon=3,
    discount_loss=True,
    entropy_bonus=3e-4,
    use_reinforce=False,
    return_normalization=True,
    return_normalization_rate=0.01,
    return_normalization_quantiles=(0.05, 0.95),
    return_normalization_min_scale=1.0,
):
    def pi(s):
        s = parts.actor.module[0](s.clone())
        return D.TransformedDistribution(D.Independent(D.Normal(s["loc"], s["scale"]), 1), D.TanhTransform(1))

    states, actions, rewards = [starts.select("state", "belief").detach().reshape(-1)], [], []
    for _ in range(imagination_horizon):
        actions.append(pi(states[-1]).rsample())
        after = parts.env.world_model(states[-1].clone().set("action", actions[-1]))
        states.append(after.select("state", "belief"))
        rewards.append(after["reward"][:, 0])
    V = [parts.critic(s.clone())["state_value"][:, 0] for s in states]
    c = [parts.continuation(s.clone())["continuation"][:, 0] if continues else torch.ones(len(s)) for s in states]
    G, w = [V[-1]], [c[0]]
    for t in reversed(range(imagination_horizon)):
        G.insert(0, rewards[t] + gamma * c[t + 1] * ((1 - lmbda) * V[t + 1] + lmbda * G[0]))
    for t in range(1, imagination_horizon):
        w.append(w[-1] * gamma * c[t])
    G, V, s = (torch.stack(x[:-1], 1) for x in (G, V, states))
    w = torch.stack(w, 1).detach() if discount_loss else torch.ones_like(G)
    low, high = return_normalization_rate * G.detach().quantile(torch.tensor(return_normalization_quantiles))
    S = (high - low).clamp(min=return_normalization_min_scale)
    if not return_normalization:
        low, high, S = torch.tensor([0.0, 0.0, 1.0])
    policy = pi(s.detach())
    H = -policy.log_prob(policy.rsample())
    gain = policy.log_prob(torch.stack(actions, 1).detach()) * (G - V).detach() if use_reinforce else G
    out = {
        "loss_actor": -(w * (gain / S + entropy_bonus * H)).mean(),
        "actor_entropy": (w * H).mean() * bool(entropy_bonus),
        "return_low": low,
        "return_high": high,
        "return_scale": S,
        "continuation_mean": torch.stack(c[1:]).mean(),
    }
    return out, s.detach().update({"lambda_target": G.detach()[..., None], "discount_weight": w[..., None]})


def actor_loss(parts, continues=True, gamma=None, lmbda=None, **options):
    options = {"imagination_horizon": 3, "continuation_model": parts.continuation if continues else None, **options}
    loss = DreamerV3ActorLoss(parts.actor, parts.critic, parts.env, **options)
    return loss if gamma is None else loss.make_value_estimator(gamma=gamma, lmbda=lmbda)


FAST = {"return_normalization_rate": 0.5, "return_normalization_min_scale": 0.01}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"continues": False, "gamma": 0.9, "lmbda": 0.5, "entropy_bonus": 0.0, **FAST},
        {"use_reinforce": True, "entropy_bonus": 0.5, "gamma": 0.9, "lmbda": 1.0, **FAST},
        {"discount_loss": False, "entropy_bonus": 0.5, "return_normalization_quantiles": (0.3, 1.0), **FAST},
        {"return_normalization": False, "imagination_horizon": 1, "use_reinforce": True, **FAST},
    ],
    ids=str,
)
def test_the_actor(parts, data, options):
    with RepeatedNoise():
        out, imagined = actor_loss(parts, **options)(data[0])
        expected, dream = actor(parts, data[0], **options)
    assert_follows(parts, out, expected)
    assert not imagined.requires_grad
    assert_agree(dict(imagined.select(*dream.keys()).items()), dict(dream.items()), "the imagined steps")


def fit(parts, states, G, slow_critic, value_loss="symlog_mse", slow_critic_regularization=0.0):
    """Return each step's loss, and its distance to the slow critic."""
    valued = parts.critic(states.clone())

    def d(y):
        if value_loss == "two_hot":
            return two_hot_loss(valued["state_value_logits"], y)
        return (symlog(valued["state_value"][..., 0]) - symlog(y.detach())) ** 2

    slow = d(slow_critic(states.clone())["state_value"][..., 0]) * bool(slow_critic_regularization)
    return d(G) + slow_critic_regularization * slow, slow


def value_loss(parts, **options):
    """Return the loss, and a critic that has the weights of its target."""
    loss, slow = DreamerV3ValueLoss(parts.critic, **options), toy.dreamer_v3().critic
    if options.get("slow_critic_regularization"):
        loss.target_value_model[0].load_state_dict(slow.state_dict())
    return loss, slow


def reduce(x, reduction):
    return {"mean": x.mean(), "sum": x.sum(), "none": x}[reduction]


CRITICS = [
    {},
    {"slow_critic_regularization": 0.5},
    {"value_loss": "two_hot"},
    {"value_loss": "two_hot", "slow_critic_regularization": 2.0},
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("critic", CRITICS, ids=str)
@pytest.mark.parametrize(
    ("options", "weights", "reduction"),
    [
        ({}, 0.99, "mean"),
        ({"gamma": 0.5}, 0.5, "none"),
        ({"discount_loss": False}, 1.0, "sum"),
        ({}, "stored", "mean"),
        ({"gamma": 0.5}, "the actor's", "mean"),
    ],
    ids=str,
)
def test_the_critic(parts, data, critic, options, weights, reduction):
    G, follows = 9 * torch.randn(2, 5), actor_loss(parts) if weights == "the actor's" else None
    loss, slow = value_loss(parts, **critic, **options, actor_loss=follows, reduction=reduction)
    if follows is not None:
        follows.gamma = weights = 0.7
    w = torch.rand(2, 5) if weights == "stored" else weights ** torch.arange(5.0)
    data.update({"lambda_target": G[..., None], **({"discount_weight": w[..., None]} if weights == "stored" else {})})
    errors = fit(parts, data, G, slow, **critic)
    expected = {"loss_value": reduce(w * errors[0], reduction), "value_slow_loss": reduce(w * errors[1], reduction)}
    assert_follows(parts, loss(data)[0], expected)


def replay(parts, states, real, bootstrap, slow, horizon=333.0, lmbda=0.95, **critic):
    r, done, terminated = (real[name][..., 0].double() for name in ("reward", "done", "terminated"))
    G = [bootstrap[:, -1]]
    for t in reversed(range(1, r.shape[1])):
        mix = lmbda * (1 - done[:, t])
        G.insert(0, r[:, t] + (1 - 1 / horizon) * (1 - terminated[:, t]) * ((1 - mix) * bootstrap[:, t] + mix * G[0]))
    return (fit(parts, states, torch.stack(G, 1), slow, **critic)[0] * (1 - done))[:, :-1]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("critic", "reduction"), list(zip(CRITICS, ["none", "sum", "mean", "none"], strict=True)))
def test_the_critic_on_real_steps(parts, data, critic, reduction):
    loss, slow = value_loss(parts, **critic, reduction=reduction)
    data["bootstrap"] = 9 * torch.randn(2, 5)
    errors = replay(parts, data, data["next"], data["bootstrap"], slow, 4.0, 0.6, **critic)
    out = loss.replay_value_loss(data, horizon=4.0, lmbda=0.6)
    assert_follows(parts, out, {"loss_replay_value": reduce(errors, reduction)})


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "weight", "horizon", "lmbda"),
    [
        ({}, 0.3, 333.0, 0.95),
        ({"replay_value_loss_weight": 2.0, "continuation_horizon": 3.0, "lmbda": 0.5}, 2.0, 3.0, 0.5),
        ({"replay_value_loss_weight": 0.0}, 0.0, 333.0, 0.95),
    ],
)
def test_all_of_it(parts, data, options, weight, horizon, lmbda):
    critic, modelling = CRITICS[-1], {"kl_mode": "separate", "free_bits": 0.0, "lambda_continue": 1.0}
    value, slow = value_loss(parts, **critic)
    loss = DreamerV3Loss(model_loss(parts, **modelling, detach_output=not weight), actor_loss(parts), value, **options)
    with RepeatedNoise():
        out = loss(data)
        expected, modelled = world_model(parts, data, **modelling)
        acted, dream = actor(parts, modelled)
    G, w, states = dream["lambda_target"][..., 0], dream["discount_weight"][..., 0], modelled.select("state", "belief")
    errors = fit(parts, dream, G, slow, **critic)
    real = replay(parts, states, data["next"], G[:, 0].view(2, 5), slow, horizon, lmbda, **critic).mean()
    expected |= acted | {"loss_value": (w * errors[0]).mean(), "value_slow_loss": (w * errors[1]).mean()}
    expected |= {"loss_replay_value": weight * real, "replay_value": real * bool(weight)}
    context = out.pop("replay_context")
    assert_follows(parts, out, expected)
    assert isinstance(context, TensorDict) and context.shape == data.shape and not context.requires_grad
    assert_agree(dict(context.items()), dict(states.items()), "the context")
