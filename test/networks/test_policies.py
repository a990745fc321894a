"""Inside a loss, a policy of any form has the probabilities and the gradients of its own distribution."""

import copy
from functools import partial

import pytest
import torch
import torch.distributions as D
from support import FixedNoise
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, InteractionType, set_composite_lp_aggregate, set_interaction_type
from tensordict.nn import ProbabilisticTensorDictModule as Sampler
from tensordict.nn import ProbabilisticTensorDictSequential as Chain
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.modules.distributions.discrete import LLMMaskedCategorical, ReparamGradientStrategy

from rlcore import objectives as O
from rlcore.core.network_set import target_networks

RANDOM = InteractionType.RANDOM
LOW, HIGH = torch.tensor([-1.0, 0.0, -3.0]), torch.tensor([2.0, 1.0, 3.0])
RELAXED = {"grad_method": ReparamGradientStrategy.RelaxedOneHot}
MAKE = {
    "loc": lambda x: x[..., :3] / 2,
    "scale": lambda x: x[..., 3:].sigmoid() / 2,
    "param": lambda x: x[..., :3] / 2,
    "logits": lambda x: x[..., :3],
    "scores": lambda x: x[..., :3],
    "probs": lambda x: x[..., :3].softmax(-1),
    "mask": lambda x: torch.tensor([True, False, True]).expand(*x.shape[:-1], 3),
    "indices": lambda x: torch.tensor([2, 0]).expand(*x.shape[:-1], 2),
    "padded": lambda x: torch.tensor([2, 0, -1]).expand(*x.shape[:-1], 3),
    "concentration1": lambda x: x[..., :3].exp() + 1,
    "concentration0": lambda x: x[..., 3:].exp() + 1,
    "concentration": lambda x: x[..., :3].exp() + 1,
    "scale_tril": lambda x: x[..., 3:].sigmoid().diag_embed(),
    "low": lambda x: LOW.expand(*x.shape[:-1], 3),
    "high": lambda x: HIGH + x[..., :3].sigmoid(),
}


class Shifted(rl.TanhNormal):
    def __init__(self, loc, scale):
        super().__init__(loc + 0.3, scale)


class Tempered(D.Categorical):
    def __init__(self, logits):
        super().__init__(logits=logits * 3)


def squashed(loc, scale):
    return D.Independent(D.TransformedDistribution(D.Normal(loc, scale), D.TanhTransform(cache_size=1)), 1)


def tokens(logits):
    logits = torch.stack([logits, -logits], -2)
    return LLMMaskedCategorical(logits, torch.ones_like(logits).bool())


NORMAL = "loc scale"
DISTRIBUTIONS = {
    "tanh": (rl.TanhNormal, NORMAL, {}),
    "tanh, numbers": (rl.TanhNormal, NORMAL, {"low": 0, "high": 2.5}),
    "tanh, tensors": (rl.TanhNormal, NORMAL, {"low": LOW, "high": HIGH}),
    "tanh, one bound": (rl.TanhNormal, NORMAL, {"high": HIGH}),
    "tanh, arrays": (rl.TanhNormal, NORMAL, {"low": LOW.numpy(), "high": HIGH.numpy()}),
    "tanh, computed bounds": (rl.TanhNormal, "loc scale low high", {}),
    "tanh, tanh_loc": (rl.TanhNormal, NORMAL, {"tanh_loc": True, "upscale": 0.5}),
    "tanh, tanh_loc and bounds": (rl.TanhNormal, NORMAL, {"tanh_loc": True, "low": LOW, "high": HIGH}),
    "tanh, unsafe": (rl.TanhNormal, NORMAL, {"safe_tanh": False}),
    "tanh, no event": (rl.TanhNormal, NORMAL, {"event_dims": 0}),
    "tanh, no event and bounds": (rl.TanhNormal, NORMAL, {"event_dims": 0, "low": LOW, "high": HIGH}),
    "tanh, fixed scale": (rl.TanhNormal, "loc", {"scale": 0.3}),
    "tanh, scale tensor": (rl.TanhNormal, "loc", {"scale": HIGH / 9}),
    "tanh, scale function": (rl.TanhNormal, "loc", {"scale": torch.ones_like}),
    "tanh, subclass": (Shifted, NORMAL, {}),
    "tanh, partial": (partial(rl.TanhNormal, low=-2, high=2), NORMAL, {}),
    "tanh, torch's": (squashed, NORMAL, {}),
    "independent": (rl.IndependentNormal, NORMAL, {}),
    "independent, tanh_loc": (rl.IndependentNormal, NORMAL, {"tanh_loc": True, "upscale": 0.5}),
    "independent, no event": (rl.IndependentNormal, NORMAL, {"event_dim": 0}),
    "independent, fixed scale": (rl.IndependentNormal, "loc", {"scale": 0.3}),
    "truncated": (rl.TruncatedNormal, NORMAL, {}),
    "truncated, bounds": (rl.TruncatedNormal, NORMAL, {"low": LOW, "high": HIGH, "tanh_loc": True}),
    "normal": (D.Normal, NORMAL, {"validate_args": False}),
    "multivariate": (D.MultivariateNormal, "loc scale_tril", {}),
    "beta": (D.Beta, "concentration1 concentration0", {}),
    "dirichlet": (D.Dirichlet, "concentration", {}),
    "bernoulli": (D.Bernoulli, "logits", {}),
    "categorical": (D.Categorical, "logits", {}),
    "categorical, probs": (D.Categorical, "probs", {}),
    "categorical, subclass": (Tempered, "logits", {}),
    "one-hot, torch's": (D.OneHotCategorical, "logits", {}),
    "one-hot, straight through": (D.OneHotCategoricalStraightThrough, "logits", {}),
    "one-hot": (rl.OneHotCategorical, "logits", {}),
    "one-hot, probs": (rl.OneHotCategorical, "probs", {}),
    "one-hot, relaxed": (rl.OneHotCategorical, "logits", RELAXED),
    "masked": (rl.MaskedCategorical, "logits mask", {}),
    "masked, probs": (rl.MaskedCategorical, "probs mask", {}),
    "masked, finite": (rl.MaskedCategorical, "logits mask", {"neg_inf": -1.0}),
    "masked, one mask": (rl.MaskedCategorical, "logits", {"mask": torch.tensor([True, False, True])}),
    "masked, no cross entropy": (rl.MaskedCategorical, "logits mask", {"use_cross_entropy": False}),
    "masked, indices": (rl.MaskedCategorical, "logits indices", {}),
    "masked, padded indices": (rl.MaskedCategorical, "logits padded", {"padding_value": -1}),
    "masked one-hot": (rl.MaskedOneHotCategorical, "logits mask", {}),
    "masked one-hot, relaxed": (rl.MaskedOneHotCategorical, "logits mask", RELAXED),
    "masked one-hot, indices": (rl.MaskedOneHotCategorical, "logits indices", {}),
    "tokens": (tokens, "logits", {}),
    "ordinal": (rl.Ordinal, "scores", {}),
    "one-hot ordinal": (rl.OneHotOrdinal, "scores", {}),
}


class Parameters(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.layer, self.names = nn.Linear(4, 6), names

    def forward(self, observation):
        return tuple(MAKE[name](self.layer(observation)) for name in self.names)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)

    def forward(self, observation, *actions):
        push = sum(action.reshape(len(observation), -1).cumsum(-1).sum(-1, keepdim=True) for action in actions)
        return self.layer(observation + push).tanh()


def actor_of(kind, names, options):
    names = names.split()
    network = Module(Parameters(names), ["observation"], names)
    reads = {"indices" if name == "padded" else name: name for name in names}
    return rl.ProbabilisticActor(
        network, reads, distribution_class=kind, distribution_kwargs=options, return_log_prob=True
    )


def collected(actor, rows=8):
    with torch.no_grad(), set_interaction_type(RANDOM):
        batch = actor(TensorDict(observation=torch.randn(rows, 4), batch_size=[rows]))
    ahead = {"observation": torch.randn(rows, 4), "reward": torch.randn(rows, 1), "done": torch.zeros(rows, 1).bool()}
    return batch.update({"advantage": torch.randn(rows, 1), "next": ahead})


def assert_term(found, expected, module):
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    slopes = [
        torch.autograd.grad(x, list(module.parameters()), retain_graph=True, materialize_grads=True)
        for x in (found, expected)
    ]
    assert_close(*slopes, atol=1e-4, rtol=1e-4)


def joint(log_prob):
    return log_prob.reshape(len(log_prob), -1).sum(-1, keepdim=True)


def sac(actor, *actions, kind=O.SACLoss, **options):
    critic = Module(Critic(), ["observation", *actions], ["state_action_value"])
    loss = kind(actor, [critic, copy.deepcopy(critic)], **{"num_qvalue_nets": 2, **options})
    if target_networks(loss):
        O.SoftUpdate(loss, tau=0.1)
    return loss, critic.module


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", [name for name in DISTRIBUTIONS if name != "masked, probs"])  # Its own slope is NaN.
def test_ppo_scores_any_distribution_as_it_scores_itself(name, padded):
    actor = actor_of(*DISTRIBUTIONS[name])
    batch, loss = collected(actor), O.PPOLoss(actor)
    real = slice(6 if padded else 8)
    if padded:
        batch["collector", "mask"] = torch.arange(8) < 6
    assert abs(loss(batch)["kl_approx"]) < 1e-4
    with torch.no_grad():
        actor.module[0].module.layer.bias.add_(torch.rand(6) / 5)
    out, own = loss(batch), actor.get_dist(batch[real].select("observation"))
    ratio = joint(own.log_prob(batch["action"][real]) - batch["action_log_prob"][real]).exp()
    assert_term(out["loss_objective"], -(ratio * batch["advantage"][real]).mean(), actor)
    assert out["entropy"].isfinite()
    if not name.startswith("tanh"):
        own = D.Categorical(logits=own.logits) if isinstance(own, D.Categorical) else own
        assert_close(out["entropy"], joint(own.entropy()).mean(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_kl_penalty_of_any_distribution_is_the_mean_log_ratio(name):
    actor = actor_of(*DISTRIBUTIONS[name])
    batch, loss = collected(actor, 4000), O.KLPENPPOLoss(actor, entropy_bonus=False)
    assert abs(loss(batch)["kl"].mean()) < 1e-4
    with torch.no_grad():
        actor.module[0].module.layer.bias.add_(torch.tensor([0.4, 0.1, -0.4, 0.2, 0.0, 0.1]))
        new = actor.get_dist(batch.select("observation")).log_prob(batch["action"])
    sampled = joint(batch["action_log_prob"] - new)
    assert abs(loss(batch)["kl"].mean() - sampled.mean()) <= 6 * sampled.std() / 4000**0.5


@pytest.mark.parametrize(
    "name", [name for name in DISTRIBUTIONS if name.startswith(("tanh", "indep", "norm", "multi"))]
)
def test_sac_draws_from_any_gaussian_as_it_draws_itself(name):
    actor = actor_of(*DISTRIBUTIONS[name])
    batch, (loss, critic) = collected(actor), sac(actor, "action")
    with FixedNoise():
        own = actor.get_dist(batch.select("observation"))
        action, out = own.rsample(), loss(batch)
    assert_term(out["loss_actor"], (joint(own.log_prob(action)) - critic(batch["observation"], action)).mean(), actor)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_sac_draws_from_any_distribution_with_the_right_frequencies(name):
    actor = actor_of(*DISTRIBUTIONS[name])
    batch, (loss, critic) = collected(actor, 4000), sac(actor, "action")
    sampled = joint(batch["action_log_prob"]) - critic(batch["observation"], batch["action"])
    assert abs(loss(batch)["loss_actor"] - sampled.mean()) < 6 * sampled.std() / 4000**0.5


@pytest.mark.parametrize("name", [name for name in DISTRIBUTIONS if name.startswith(("cat", "one-", "mask", "ord"))])
def test_discrete_sac_sums_over_any_categorical_distribution(name):
    actor, table = actor_of(*DISTRIBUTIONS[name]), nn.Linear(4, 3)
    batch, critic = collected(actor), Module(table, ["observation"], ["action_value"])
    loss = O.DiscreteSACLoss(actor, critic, num_actions=3, num_qvalue_nets=1, delay_qvalue=False)
    own, actions = actor.get_dist(batch.select("observation")), torch.eye(3) if "one-hot" in name else torch.arange(3)
    probs = torch.stack([own.log_prob(action.expand_as(batch["action"]).clone()) for action in actions], -1).exp()
    expected = (probs.xlogy(probs) - probs * table(batch["observation"])).sum(-1).mean()
    assert_close(loss(batch)["loss_actor"], expected)


@pytest.mark.parametrize("name", ["one-hot", "one-hot, relaxed", "masked one-hot, indices", "one-hot ordinal"])
def test_a_one_hot_policy_scores_indices_too_and_passes_the_critics_gradient(name):
    actor = actor_of(*DISTRIBUTIONS[name])
    batch, (loss, _) = collected(actor), sac(actor, "action", alpha_init=1e-12)
    assert torch.autograd.grad(loss(batch)["loss_actor"], list(actor.parameters()))[0].abs().max() > 1e-4
    assert abs(O.PPOLoss(actor)(batch.set("action", batch["action"].argmax(-1)))["kl_approx"]) < 1e-5


@pytest.mark.parametrize("kind", [rl.Delta, rl.TanhDelta])
def test_ddpg_takes_a_deterministic_distribution(kind):
    actor = actor_of(kind, "param", {})
    batch, critic = collected(actor), Module(Critic(), ["observation", "action"], ["state_action_value"])
    found = O.DDPGLoss(actor, critic, delay_value=False)(batch)["loss_actor"]
    assert_term(found, -critic(actor(batch.select("observation")))["state_action_value"].mean(), actor)


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Parameter(torch.zeros(2))

    def forward(self, observation):
        loc = self.loc.expand(len(observation), 2)
        return loc, torch.full_like(loc, 4.0)


@pytest.mark.parametrize("keeps_parameters", [True, False])
@pytest.mark.parametrize("options", [{}, {"low": 0, "high": 5}, {"low": 9, "high": 10}, {"tanh_loc": True}, None])
def test_saturated_actions_of_an_unchanged_policy_are_not_clipped(options, keeps_parameters):
    kind = squashed if options is None else rl.TanhNormal
    network = Module(Wide(), ["observation"], ["loc", "scale"])
    actor = rl.ProbabilisticActor(
        network, ["loc", "scale"], distribution_class=kind, distribution_kwargs=options, return_log_prob=True
    )
    batch = collected(actor, 4000)
    out = O.ClipPPOLoss(actor)(batch if keeps_parameters else batch.exclude("loc", "scale"))
    assert out["clip_fraction"] == 0
    assert abs(out["mean_ratio"] - 1) < 1e-3


def composite(out_keys, second, prefix=("action",)):
    kind, names = second
    heads = {"move": (rl.TanhNormal, ["loc", "scale"]), "pick": (kind, names.split())}
    members = [
        Module(Parameters(n), ["observation"], [("params", head, x) for x in n]) for head, (_, n) in heads.items()
    ]
    options = {
        "distribution_map": {head: kind for head, (kind, _) in heads.items()},
        "name_map": {head: (*prefix, head) for head in heads},
    }
    keys = {} if out_keys is None else {"out_keys": out_keys}
    return rl.ProbabilisticActor(
        rl.SafeSequential(*members),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
        **keys,
    )


PARTS = [("action", "move"), ("action", "pick")]


class WholeAction(nn.Module):
    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def forward(self, observation, action):
        return self.critic(observation, action["move"], action["pick"])


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("aggregate", [False, True])
@pytest.mark.parametrize("out_keys", [None, ["action"], PARTS])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_critics_gradient_reaches_every_head_of_a_composite_actor(out_keys, aggregate, whole):
    with set_composite_lp_aggregate(aggregate):
        if out_keys == ["action"] and not aggregate:
            actor = composite(None, (rl.IndependentNormal, NORMAL))
            batch, actor = collected(actor), composite(out_keys, (rl.IndependentNormal, NORMAL))
        else:
            actor = composite(out_keys, (rl.IndependentNormal, NORMAL))
            batch = collected(actor)
        critic = Critic()
        reader = (WholeAction(critic), ["observation", "action"]) if whole else (critic, ["observation", *PARTS])
        loss = O.SACLoss(actor, Module(*reader, ["state_action_value"]), num_qvalue_nets=1, delay_qvalue=False)
        with FixedNoise():
            out, heads = loss(batch), actor.get_dist(batch.select("observation")).dists.values()
            actions = [head.rsample() for head in heads]
    log_prob = sum(joint(head.log_prob(action)) for head, action in zip(heads, actions, strict=True))
    assert_term(out["loss_actor"], (log_prob - critic(batch["observation"], *actions)).mean(), actor)


@pytest.mark.parametrize("kind", [O.SACLoss, O.CrossQLoss, O.REDQLoss])
def test_a_categorical_head_gets_the_gradient_of_the_exact_expectation(kind):
    actor = composite(None, (D.Categorical, "logits"))
    batch, (loss, critic) = collected(actor, 1).expand(20000).clone(), sac(actor, *PARTS, kind=kind, alpha_init=0.2)
    critic.layer.weight.data.fill_(0.2), critic.layer.bias.data.fill_(-1)
    loss.qvalue_network_others[0].load_state_dict(loss.qvalue_network.state_dict())
    move, pick = actor.get_dist(batch.select("observation")).dists.values()
    values = torch.cat([critic(batch["observation"], move.sample(), torch.full([20000], i)) for i in range(3)], -1)
    bias = actor.module[0].module[1].module.layer.bias
    (expected,) = torch.autograd.grad((pick.probs * (0.2 * pick.logits - values)).sum(-1).mean(), bias)
    assert expected.abs().max() > 0.05
    assert_close(torch.autograd.grad(loss(batch)["loss_actor"], bias)[0], expected, atol=0.01, rtol=0)


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.parameters_of = Parameters(["loc", "scale"])

    def forward(self, observation, first):
        return self.parameters_of(observation + joint(first))


def autoregressive(kind, names, second=("loc2", "scale2")):
    names = names.split()
    sampling = {"return_log_prob": True, "default_interaction_type": RANDOM}
    reads = dict(zip(("loc", "scale"), second, strict=True))
    return Chain(
        Module(Parameters(names), ["observation"], names),
        Sampler(names, ["first"], distribution_class=kind, **sampling),
        Module(Conditioned(), ["observation", "first"], list(second)),
        Sampler(reads, ["second"], distribution_class=rl.IndependentNormal, **sampling),
        return_composite=True,
    )


@pytest.mark.parametrize("second", [("loc2", "scale2"), ("loc", "scale")])
@pytest.mark.parametrize(
    "first", [(D.Categorical, "logits"), (rl.OneHotCategorical, "logits"), (rl.TanhNormal, NORMAL)]
)
def test_a_head_that_reads_another_gets_the_stored_sample(first, second):
    actor = autoregressive(*first, second)
    batch, loss = collected(actor), O.ClipPPOLoss(actor)
    out, observation = loss(batch), batch["observation"]
    assert_close(out["max_ratio"], torch.tensor(1.0), atol=1e-4, rtol=0)
    one = first[0](**dict(zip(first[1].split(), actor[0].module(observation), strict=True)))
    other = rl.IndependentNormal(*actor[2].module(observation, batch["first"]))
    log_prob = one.log_prob(batch["first"]) + other.log_prob(batch["second"])
    ratio = (log_prob - batch["first_log_prob"] - batch["second_log_prob"]).exp()
    assert_term(out["loss_objective"], -(ratio[:, None] * batch["advantage"]).mean(), actor)


def test_the_kl_penalty_needs_each_heads_own_parameters():
    actor = autoregressive(rl.TanhNormal, NORMAL)
    assert abs(O.KLPENPPOLoss(actor)(collected(actor))["kl"]).max() < 1e-5
    actor = autoregressive(rl.TanhNormal, NORMAL, ("loc", "scale"))
    with pytest.raises(ValueError, match="keys of its own"):
        O.KLPENPPOLoss(actor)(collected(actor))


def test_sac_values_the_sample_that_the_later_head_read():
    actor = autoregressive(rl.TanhNormal, NORMAL)
    batch, (loss, critic) = collected(actor), sac(actor, "first", "second")
    with FixedNoise():
        out, one = loss(batch), rl.TanhNormal(*actor[0].module(batch["observation"]))
        first = one.rsample()
        other = rl.IndependentNormal(*actor[2].module(batch["observation"], first))
        second = other.rsample()
    log_prob = joint(one.log_prob(first) + other.log_prob(second))
    assert_term(out["loss_actor"], (log_prob - critic(batch["observation"], first, second)).mean(), actor)


def test_the_entropy_of_dependent_heads_is_that_of_the_joint_action():
    actor = autoregressive(D.Categorical, "logits")
    actor[2].module.parameters_of.layer.weight.data.fill_(-0.3)
    with torch.no_grad(), set_interaction_type(RANDOM):
        batch = actor(
            TensorDict(observation=torch.zeros(20000, 4), advantage=torch.zeros(20000, 1), batch_size=[20000])
        )
    observation = batch["observation"][:1]
    one = D.Categorical(logits=actor[0].module(observation)[0])
    later = [rl.IndependentNormal(*actor[2].module(observation, torch.tensor([i]))).entropy() for i in range(3)]
    expected = one.entropy().sum() + (one.probs * torch.cat(later)).sum()
    assert_close(O.PPOLoss(actor, entropy_coeff=1.0)(batch)["entropy"], expected, atol=0.05, rtol=0)


def test_masked_probabilities_have_the_slope_of_masked_logits():
    actors = [actor_of(rl.MaskedCategorical, names, {}) for names in ("probs mask", "logits mask")]
    actors[1].load_state_dict(actors[0].state_dict())
    batch = collected(actors[0])
    own = actors[1].get_dist(batch.select("observation"))
    (-own.log_prob(batch["action"]).mean()).backward()
    O.BCLoss(actors[0])(batch)["loss_bc"].backward()
    assert_close(*[[p.grad for p in actor.parameters()] for actor in actors])
