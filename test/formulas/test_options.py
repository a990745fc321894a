"""Options whose effect needs a threshold, a spy, a Learner or networks of its own to show."""

import math

import pytest
import torch
import torch.distributions as D
from formulas.harness import Batch, Model, RepeatedNoise, assert_equal, call, normal, rows
from formulas.on_policy import estimated_earlier
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded, MultiOneHot
from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, TanhNormal

from rlcore import Learner, NonFiniteGradientError, objectives, toy

(KLPEN,) = rows("KLPENPPOLoss")


@pytest.mark.parametrize(("excess", "factor"), [(1.51, 2.0), (1.49, 1.0), (1 / 1.49, 1.0), (1 / 1.51, 0.5)])
def test_beta_moves_when_the_kl_is_half_as_much_again_off_its_target(excess, factor):
    modules, data = KLPEN.modules(), KLPEN.batch()
    kl = D.kl_divergence(normal(data["loc"], data["scale"]), call(modules[0], data["observation"]).base_dist)
    loss = KLPEN.build(modules=modules, beta=0.3, dtarg=kl.mean().item() / excess)
    with torch.no_grad():
        loss(data)
    assert_equal(loss.beta, 0.3)
    for calls in (1, 2):
        loss(data)
        assert_equal(loss.beta, 0.3 * factor**calls)
    loss.reset()
    assert_equal(loss.beta, 0.3)


@pytest.mark.parametrize(("excess", "factor"), [(1.51, 2.0), (1.49, 1.0)])
def test_the_kl_target_is_a_hundredth_by_default(excess, factor):
    loss, data = KLPEN.build(), KLPEN.batch()
    pi = call(loss.actor_network, data["observation"]).base_dist
    data["scale"] = pi.stddev.detach()
    data["loc"] = pi.mean.detach() + math.sqrt(0.01 * excess) * data["scale"]  # Half of its square in each of two.
    loss(data)
    assert_equal(loss.beta, factor)


def test_a_refused_update_leaves_beta_as_it_was():
    learner, data = Learner(KLPEN.build(beta=0.3)), KLPEN.batch()
    learner.step(data)
    assert_equal(learner.loss.beta, 0.6)
    spoilt = data.clone()
    spoilt["next", "reward"][0] = torch.nan  # The KL stays finite, so the forward pass does move beta.
    with pytest.raises(NonFiniteGradientError):
        learner.step(spoilt)
    assert_equal(learner.loss.beta, 0.6)
    learner.step(data)
    assert_equal(learner.loss.beta, 1.2)


class Unlisted(D.Distribution):
    """A normal distribution for which torch knows no KL."""

    has_rsample = True

    def __init__(self, loc, scale):
        self.known = normal(loc, scale)
        self.rsample, self.log_prob = self.known.rsample, self.known.log_prob
        super().__init__(self.known.batch_shape, self.known.event_shape, validate_args=False)


@pytest.mark.parametrize("options", [{}, {"samples_mc_kl": 5}], ids=str)
def test_a_kl_with_no_closed_form_is_sampled_from_the_old_policy(options):
    trunk = TensorDictModule(nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    actor = ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=Unlisted, return_log_prob=True)
    loss, data = KLPEN.build(modules=[actor, toy.state_critic()], **options), KLPEN.batch()
    old, new = normal(data["loc"], data["scale"]), normal(*trunk.module(data["observation"]))
    with RepeatedNoise():
        actions = old.rsample((options.get("samples_mc_kl", 1),))
        assert_equal(loss(data)["kl"], (old.log_prob(actions) - new.log_prob(actions)).mean(0))


@pytest.mark.parametrize("name", ["PPOLoss", "A2CLoss"])
@pytest.mark.parametrize(("coefficient", "each"), [(0.3, (0.3, 0.3)), ({"move": 0.1, "speak": 0.7}, (0.1, 0.7))])
def test_each_head_of_a_composite_action_has_its_entropy_bonus(name, coefficient, each):
    heads, layer = ("move", "speak"), nn.Linear(3, 8)
    trunk = TensorDictModule(
        lambda x: layer(x).chunk(2, -1), ["observation"], [("params", head, "logits") for head in heads]
    )
    actor = ProbabilisticActor(
        trunk,
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs={"distribution_map": dict.fromkeys(heads, D.Categorical)},
        return_log_prob=True,
    )
    data = actor(toy.batch().exclude("action", "action_log_prob")).detach()
    estimated_earlier(data, data)
    out = getattr(objectives, name)(actor, toy.state_critic(), entropy_coeff=coefficient)(data)
    move, speak = (D.Categorical(logits=logits).entropy().mean() for logits in layer(data["observation"]).chunk(2, -1))
    assert_equal(out["loss_entropy"], -each[0] * move - each[1] * speak)
    assert_equal(out["entropy"], move + speak)
    assert not out["entropy"].requires_grad


@pytest.mark.parametrize("skip", [None, True])
@pytest.mark.parametrize("case", rows("SACLoss", "DiscreteSACLoss", "TQCLoss"), ids=repr)
def test_skip_done_states_hides_terminal_states_and_not_time_limits(case, skip):
    modules, data, seen = case.modules(), case.batch(), []
    for mlp in [part for module in modules for part in module.modules() if isinstance(part, MLP)]:
        mlp[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().flatten()))
    case.build(modules=modules, **({"skip_done_states": True} if skip else {}))(data)
    terminal, time_limit = (torch.isin(data["next", "observation"][t], torch.cat(seen)) for t in (1, 3))
    assert time_limit.all()
    assert not terminal.any() if skip else terminal.all()


@pytest.mark.parametrize("case", rows("SACLoss", "REDQLoss", "CrossQLoss", "TQCLoss", "CQLLoss"), ids=repr)
def test_the_automatic_target_entropy_is_minus_the_size_of_the_action_spec(case):
    assert_equal(case.build(target_entropy="auto", action_spec=Bounded(-1, 1, (5,))).target_entropy, -5.0)
    actor, *critics = case.modules()
    spec = Bounded(-1, 1, (2,))
    actor = ProbabilisticActor(actor.module[0], ["loc", "scale"], spec=spec, distribution_class=TanhNormal)
    assert_equal(case.build(modules=[actor, *critics], target_entropy="auto").target_entropy, -2.0)


def test_redq_draws_state_dependent_noise_anew():
    (case,), seen = rows("REDQLoss"), []
    layers = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())

    def policy(observation, noise):
        seen.append(noise)
        return layers(observation)

    trunk = TensorDictModule(policy, ["observation", "_eps_gSDE"], ["loc", "scale"])
    actor, data = ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=Unlisted), case.batch()
    data["_eps_gSDE"] = data["next", "_eps_gSDE"] = torch.ones(8)
    for anew in (False, True):
        loss = case.build(modules=[actor, toy.action_critic()], **({"gSDE": True} if anew else {}))
        loss(data)  # The first call also probes the actor.
        seen.clear()
        loss(data)
        assert_equal(torch.cat(seen).unique(), 0.0 if anew else 1.0)  # Zeros ask TorchRL's layer for a new draw.


def test_the_lagrange_weight_is_capped():
    (case,) = rows("CQLLoss")
    loss, data = case.build(with_lagrange=True), case.batch()
    with RepeatedNoise():
        at_one = loss(data)
        loss.log_alpha_prime.data.fill_(20.0)
        capped = loss(data)
    for name in ("loss_cql", "loss_alpha_prime"):
        assert_equal(capped[name] / at_one[name], 1e6)


@pytest.mark.parametrize("space", ["mult_one_hot", "binary"])
def test_the_values_of_several_choices_add_up(space):
    spec = MultiOneHot([2, 3]) if space == "mult_one_hot" else None
    network = TensorDictModule(MLP(3, 5, num_cells=[16]), ["observation"], ["action_value"])
    (case,) = rows("DiscreteCQLLoss")
    loss, data = case.build(modules=[network], action_space=spec or space), case.batch()
    action = spec.rand(data.shape).long() if spec else torch.randint(2, (8, 5))
    b, Q = Batch(data.set("action", action)), Model(loss).net("value_network")

    def choices(values):
        """The values to choose among: in each segment, or between a switch's being on and off."""
        return values.split([2, 3], -1) if spec else torch.stack([values, 0 * values], -1).unbind(-2)

    q, y = (Q(b.s) * action).sum(-1), b.returns(sum(x.amax(-1) for x in choices(Q.target()(b.next_s))))
    out = loss(data)
    assert_equal(out["loss_qvalue"], ((q - y) ** 2 / 2).mean())
    assert_equal(out["loss_cql"], (sum(x.logsumexp(-1) for x in choices(Q(b.s))) - q).mean())


@pytest.mark.parametrize("double", [False, True])
def test_a_q_network_may_have_its_own_rule_for_a_states_value(double):
    class Soft(nn.Linear):
        def forward(self, x):
            return (values := super().forward(x)), values.logsumexp(-1, keepdim=True)

    (case,) = rows("DQNLoss")
    network = TensorDictModule(Soft(3, 4), ["observation"], ["action_value", "chosen_action_value"])
    loss, data = case.build(modules=[network], double_dqn=double), case.batch()
    b, Q = Batch(data), Model(loss).net("value_network")
    ahead, steps = Q.target()(b.next_s), torch.arange(8)
    y = b.returns(ahead[steps, Q(b.next_s).argmax(-1)] if double else ahead.logsumexp(-1))
    assert_equal(loss(data)["loss"], ((Q(b.s)[steps, b.a] - y) ** 2).mean())


def test_cloning_leaves_out_the_padded_part_of_an_action_chunk():
    actor = TensorDictModule(MLP(3, (4, 2), num_cells=[16]), ["observation"], ["action"])
    loss, data = objectives.BCLoss(actor), toy.batch()
    data["action"], data["padded"] = torch.randn(8, 4, 2), torch.arange(4) >= torch.randint(1, 5, (8, 1))
    loss.set_keys(pad_mask="padded")
    error = (call(actor, data["observation"]) - data["action"]) ** 2
    assert_equal(loss(data)["loss_bc"], error[~data["padded"]].mean())


@pytest.mark.parametrize(("bounds", "low", "high"), [(None, -1, 1), ({"low": -3.0, "high": 2.0}, -3, 2)])
def test_without_a_spec_cql_draws_within_the_policys_bounds(bounds, low, high):
    (case,), layer, seen = rows("CQLLoss"), nn.Linear(3, 2), []
    trunk = TensorDictModule(lambda s: (0 * layer(s), 0 * layer(s) + 1e-3), ["observation"], ["loc", "scale"])
    kind = IndependentNormal if bounds is None else TanhNormal
    actor = ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=kind, distribution_kwargs=bounds)
    loss, data = case.build(modules=[actor, toy.action_critic()], num_random=50), case.batch()
    loss.qvalue_network.module[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][..., 3:].flatten()))
    loss(data)
    seen.clear()
    loss(data.set("action", torch.zeros(8, 2)))
    assert low <= torch.cat(seen).min() < low + 0.1 and high - 0.1 < torch.cat(seen).max() <= high


@pytest.mark.parametrize(
    "case", rows("SACLoss", "DiscreteSACLoss", "REDQLoss", "CrossQLoss", "TQCLoss", "IQLLoss", "CQLLoss"), ids=repr
)
def test_an_unreduced_output_can_keep_the_mean_entropy(case):
    modules, data = case.modules(), case.batch()
    with RepeatedNoise():
        kept = case.build(modules=modules, reduction="none", scalar_output_mode="non_tensor")(data)
        assert_equal(kept.get_non_tensor("entropy"), case.build(modules=modules)(data)["entropy"])


@pytest.mark.parametrize("case", rows("PPOLoss", "A2CLoss", "ReinforceLoss"), ids=repr)
def test_the_networks_have_older_names(case):
    actor, critic = case.modules()
    loss = getattr(objectives, case.name)(actor=actor, critic=critic)
    assert loss.actor_network is actor and loss.critic_network is critic


def test_log_alpha_is_put_back_within_its_bounds_only_with_gradients_on():
    case = rows("SACLoss")[0]
    loss = case.build(alpha_init=3.0, max_alpha=2.0)
    with torch.no_grad():
        assert_equal(loss(case.batch())["alpha"], 2.0)
    assert_equal(loss.log_alpha.exp(), 3.0)
