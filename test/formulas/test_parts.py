"""The parts of a loss that users call alone, and the formulas for networks and batches that no row has."""

import pytest
import torch
from formulas.harness import (
    Batch,
    Model,
    RepeatedNoise,
    assert_agree,
    assert_equal,
    call,
    distance,
    draw,
    gradients,
    pick,
    rows,
)
from formulas.on_policy import estimated_earlier, used_norm
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

from rlcore import objectives, toy
from rlcore.objectives.value import TD0Estimator


def assert_same_gradient(found, expected, module):
    parameters = dict(module.named_parameters())
    assert_equal(found, expected)
    assert_agree(gradients(found, parameters), gradients(expected, parameters), "the gradient")


@pytest.mark.parametrize(
    ("name", "options", "weight"),
    [
        ("PPOLoss", {"critic_coeff": 0.3}, 0.3),
        ("PPOLoss", {"critic_coeff": 0}, 1),
        ("A2CLoss", {"critic_coeff": 0.3}, 0.3),
        ("A2CLoss", {"critic_coeff": None}, 1),
        ("ReinforceLoss", {}, 1),
    ],
    ids=str,
)
def test_the_critics_loss_alone(name, options, weight):
    (case,) = rows(name)
    loss, data = case.build(**options), case.batch()
    estimated_earlier(data, data)
    error = distance(call(loss.critic_network, data["observation"]), data["value_target"][:, 0], "smooth_l1")
    assert_same_gradient(loss.loss_critic(data)[0], weight * error, loss)


@pytest.mark.parametrize("name", ["PPOLoss", "A2CLoss"])
def test_without_a_critic_there_is_no_critics_loss(name):
    data = toy.batch()
    estimated_earlier(data, data)
    loss = getattr(objectives, name)(toy.gaussian_actor())
    assert {key for key in loss(data).keys() if key.startswith("loss")} == {"loss_objective", "loss_entropy"}


def test_the_temperatures_loss_alone():
    loss = rows("SACLoss")[0].build(alpha_init=0.4)
    log_pi = torch.randn(8, requires_grad=True)
    found = loss.alpha_loss(log_pi)
    assert_same_gradient(found, -loss.log_alpha * (log_pi - 2), loss)
    assert not gradients(found, {"log_pi": log_pi})["log_pi"].any()


def test_cql_reports_the_likelihood_of_the_data():
    (case,) = rows("CQLLoss")
    loss, data = case.build(), case.batch()
    found = loss.actor_bc_loss(data)[1]["bc_log_prob"]
    assert_equal(found, call(loss.actor_network, data["observation"]).log_prob(data["action"]).mean())
    assert not found.requires_grad


@pytest.mark.parametrize(
    ("name", "options", "term", "entry"),
    [
        ("ReinforceLoss", {}, "loss_actor", "advantage"),
        ("MAPPOLoss", {"value_norm": used_norm}, "loss_critic", "value_target"),
        ("PPOLoss", {}, "explained_variance", "value_target"),
    ],
)
def test_no_gradient_reaches_a_stored_estimate(name, options, term, entry):
    (case,) = rows(name)
    loss, data = case.build(**{option: make() for option, make in options.items()}), case.batch()
    now = data if case.group is None else data[case.group]
    estimated_earlier(data, now)
    stored = {entry: now[entry].requires_grad_()}
    assert not gradients(loss(data)[term], stored)[entry].any()


@pytest.mark.parametrize("spread", [1.0, 1e-7])
def test_each_stream_of_advantages_can_be_standardised_on_its_own(spread):
    data = toy.batch()
    A = data["advantage"] = spread * torch.randn(8, 3) * torch.tensor([1.0, 2.0, 4.0])
    loss = objectives.PPOLoss(toy.gaussian_actor(), normalize_advantage=True, normalize_advantage_exclude_dims=(-1,))
    r = (call(loss.actor_network, data["observation"]).log_prob(data["action"]) - data["action_log_prob"]).exp()
    assert_equal(loss(data)["loss_objective"], (-r[:, None] * (A - A.mean(0)) / A.std(0).clamp(min=1e-6)).mean())


def ratio(actor, now):
    return (call(actor, now["observation"]).log_prob(now["action"]) - now["action_log_prob"]).exp()


@pytest.mark.parametrize("excluded", [(), (-2,)])
def test_a_teams_advantage_is_standardised_over_its_steps_or_over_each_agents_own(excluded):
    data = toy.batch("agents")
    alive = torch.ones(data["agents"].shape, dtype=torch.bool)
    alive[:3, 0] = False
    data["agents", "mask"], data["advantage"] = alive, torch.randn(8, 1)
    loss = objectives.PPOLoss(
        toy.gaussian_actor("agents"), normalize_advantage=True, normalize_advantage_exclude_dims=excluded
    )
    loss.set_group("agents")
    loss.set_keys(advantage="advantage")
    r, A, terms = ratio(loss.actor_network, data["agents"]), data["advantage"][:, 0], []
    for agent, steps in enumerate(alive.T):
        among = A[steps] if excluded else A
        terms.append(-r[steps, agent] * (A[steps] - among.mean()) / among.std())
    assert_equal(loss(data)["loss_objective"], torch.cat(terms).mean())


def test_keeping_agents_apart_changes_nothing_for_a_single_agent():
    data = toy.batch()
    data["advantage"] = torch.randn(8, 1)
    loss = objectives.PPOLoss(toy.gaussian_actor(), normalize_advantage=True, normalize_advantage_exclude_dims=(-2,))
    r, A = ratio(loss.actor_network, data), data["advantage"][:, 0]
    assert_equal(loss(data)["loss_objective"], (-r * (A - A.mean()) / A.std()).mean())


@pytest.mark.parametrize(("excluded", "over"), [((), (0, 1, 2)), ((-2,), (0, 2)), ((-1,), (0, 1)), ((-2, -1), (0,))])
def test_streams_and_agents_are_kept_apart_by_their_own_dimensions(excluded, over):
    data = toy.batch("agents")
    A = data["agents", "advantage"] = torch.randn(*data["agents"].shape, 5) * torch.arange(1.0, 6.0)
    loss = objectives.PPOLoss(
        toy.gaussian_actor("agents"), normalize_advantage=True, normalize_advantage_exclude_dims=excluded
    )
    loss.set_group("agents")
    standard = (A - A.mean(over, keepdim=True)) / A.std(over, keepdim=True)
    expected = -ratio(loss.actor_network, data["agents"])[..., None] * standard
    assert_equal(loss(data)["loss_objective"], expected.mean())


def actor_with_features():
    """Return an actor that also writes "features", and a critic of V(s) that reads them."""
    trunk = TensorDictModule(nn.Linear(3, 6), ["observation"], ["features"])
    head = TensorDictModule(nn.Sequential(nn.Linear(6, 4), NormalParamExtractor()), ["features"], ["loc", "scale"])
    actor = ProbabilisticActor(
        TensorDictSequential(trunk, head), ["loc", "scale"], distribution_class=TanhNormal, return_log_prob=True
    )
    return actor, TensorDictModule(nn.Linear(6, 1), ["features"], ["state_value"])


def features(actor, s):
    return actor(TensorDict(observation=s))["features"]


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    ("name", "term"), [("PPOLoss", "loss_critic"), ("A2CLoss", "loss_critic"), ("ReinforceLoss", "loss_value")]
)
def test_a_critic_trains_the_actors_features_unless_the_losses_are_separate(name, term, separate):
    (actor, critic), data = actor_with_features(), toy.batch()
    estimated_earlier(data, data)
    loss, x = getattr(objectives, name)(actor, critic, separate_losses=separate), features(actor, data["observation"])
    error = distance(call(critic, x.detach() if separate else x), data["value_target"][:, 0], "smooth_l1")
    assert_same_gradient(loss(data)[term], error.mean(), loss)


def test_sacs_target_value_reads_the_target_actors_features():
    case, (actor, V) = rows("SACLoss")[1], actor_with_features()
    loss, data = case.build(modules=[actor, toy.action_critic(), V], delay_actor=True, num_qvalue_nets=1), case.batch()
    m, b = Model(loss), Batch(data)
    y = b.returns(m.net("value_network").target()(features(m.net("actor_network").target().members[0], b.next_s)))
    assert_equal(loss(data)["loss_qvalue"], distance(m.net("qvalue_network")(b.s, b.a), y, "smooth_l1").mean())


def test_a_drawn_index_gets_the_score_functions_gradient_with_a_second_draw_as_baseline():
    class Critic(nn.Linear):
        def forward(self, s, a):
            drawn.append(a)
            return pick(super().forward(s), a)[..., None]

    case, drawn, data = rows("SACLoss")[0], [], toy.batch(discrete=True, size=(24,))
    actor, Q = (
        toy.categorical_actor(),
        TensorDictModule(Critic(3, 4), ["observation", "action"], ["state_action_value"]),
    )
    loss = case.build(modules=[actor, Q], alpha_init=0.4, num_qvalue_nets=1)
    found, (a, other), s = loss.actor_loss(data)[0], drawn[-2:], data["observation"]
    pi = call(actor, s)
    gain = (call(Q, s, a) - 0.4 * pi.log_prob(a)) - (call(Q, s, other) - 0.4 * pi.log_prob(other))
    score = pi.log_prob(a) - pi.log_prob(a).detach()
    assert (a != other).any()
    assert_same_gradient(found, (0.4 * pi.log_prob(a) - call(Q, s, a).detach() - score * gain.detach()).mean(), loss)


class TeamCritic(nn.Linear):
    def forward(self, s, a):
        return super().forward(torch.cat([s, a], -1).flatten(-2))


def team(case, **options):
    """Return a loss with one value for the team, a batch, and who acts now and next: one agent leaves early."""
    Q = TensorDictModule(TeamCritic(10, 1), [("agents", "observation"), ("agents", "action")], ["state_action_value"])
    loss = case.build("agents", [toy.gaussian_actor("agents"), Q], alpha_init=0.4, **options)
    data, acts = case.batch(group="agents", ends=False), torch.arange(9)[:, None] < torch.tensor([9, 5])
    data["next", "reward"] = data.pop(("next", "agents", "reward"))[:, 0]
    data["agents", "mask"], data["next", "agents", "mask"] = acts[:-1], acts[1:]
    return loss, data, acts[:-1], acts[1:]


def test_a_teams_target_entropy_counts_the_agents_that_act():
    loss, data, acts, _ = team(rows("SACLoss")[0], target_entropy="auto")
    with RepeatedNoise():
        log_pi = draw(call(loss.actor_network, data["agents", "observation"]))[1]
        assert_equal(loss(data)["loss_alpha"], (-loss.log_alpha * ((log_pi - 2) * acts).sum(1)).mean())


@pytest.mark.parametrize(
    ("name", "options"),
    [("SACLoss", {}), ("REDQLoss", {}), ("CrossQLoss", {}), ("CQLLoss", {"deterministic_backup": False})],
    ids=str,
)
def test_a_teams_next_entropy_is_that_of_the_agents_that_act_next(name, options):
    loss, data, _, acts_next = team(rows(name)[0], loss_function="l1", **options)
    # Every target is then above its value, so the loss changes with alpha by as much as the target does.
    data["next", "reward"] += 100
    with RepeatedNoise():
        log_pi = draw(call(loss.actor_network, data["next", "agents", "observation"]))[1]
        before = loss(data)["loss_qvalue"]
        loss.log_alpha.data.zero_()
        change = (loss(data)["loss_qvalue"] - before) / (1 if name == "REDQLoss" else 2)
    assert_equal(change, -0.99 * (1 - 0.4) * (log_pi * acts_next).sum(1).mean())


def test_an_estimator_with_a_critic_of_its_own_reads_that_one():
    (case,), other = rows("ReinforceLoss"), toy.state_critic()
    loss, data = case.build().make_value_estimator(TD0Estimator(gamma=0.99, value_network=other)), case.batch()
    b = Batch(data)
    A = b.returns(call(other, b.next_s)) - call(other, b.s)
    assert_equal(loss(data)["loss_actor"], (-call(loss.actor_network, b.s).log_prob(b.a) * A).mean())


def test_an_agent_whose_episode_has_ended_adds_nothing_to_the_teams_next_value():
    (case,) = rows("QMixerLoss")
    loss, data = case.build(), case.batch()
    m, b = Model(loss), Batch(data, "agents")
    ended = data["next", "agents", "terminated"] = (torch.arange(16) == 15).view(8, 2, 1)
    Q, mix = m.net("local_value_network"), m.net("mixer_network")
    y = b.returns(mix.target()(Q.target()(b.next_s).amax(-1, keepdim=True) * ~ended, b.next_s), reward=b.r.mean(-1))
    assert_equal(loss(data)["loss"], ((mix(pick(Q(b.s), b.a)[..., None], b.s) - y) ** 2).mean())


def test_crossq_reads_a_recurrent_critic_on_the_stored_sequences():
    class Critic(nn.GRU):
        def forward(self, s, a):
            return super().forward(torch.cat([s, a], -1))[0]

    (case,) = rows("CrossQLoss")
    Q = TensorDictModule(Critic(5, 1, batch_first=True), ["observation", "action"], ["state_action_value"])
    loss, data = case.build(modules=[toy.gaussian_actor(), Q], num_qvalue_nets=1), case.batch((3, 6), ends=False)
    b = Batch(data)
    found = loss.make_value_estimator(gamma=0)(data)["loss_qvalue"]
    assert_same_gradient(found, distance(call(Q, b.s, b.a), b.r, "smooth_l1").mean(), loss)


class LastIsIllegal(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(4) == 3, -torch.inf)


def test_mpo_does_not_read_the_value_of_an_illegal_action():
    case = rows("MPOLoss")[1]
    modules, data = case.modules(), case.batch()
    for mlp in [part for module in modules for part in module.modules() if isinstance(part, MLP)]:
        mlp.append(LastIsIllegal())
    loss = case.build(modules=modules)
    m, b = Model(loss), Batch(data.set("action", data["action"] % 3))
    pi, values = m.net("actor_network").target()(b.next_s), m.net("qvalue_network").target()(b.next_s)
    y = b.returns((pi.probs * values)[:, :3].sum(-1))
    assert_equal(loss(data)["loss_qvalue"], ((pick(m.net("qvalue_network")(b.s), b.a) - y) ** 2).mean())


def test_c51_does_not_choose_an_action_with_no_mass():
    class Atoms(nn.Linear):
        def forward(self, s):
            log_probs = super().forward(s).unflatten(-1, (3, 4)).log_softmax(-2)
            return LastIsIllegal()(log_probs)

    (case,), z = rows("DistributionalDQNLoss"), torch.tensor([-3.0, -2.0, -1.0])  # Every legal mean is below 0.
    network = TensorDictModule(Atoms(3, 12), ["observation"], ["action_value"])
    network.register_buffer("support", z)
    loss, data = case.build(modules=[network], gamma=1.0, delay_value=False), case.batch(ends=False)
    data["next", "reward"].zero_()
    b = Batch(data.set("action", data["action"] % 3))
    p = call(network, b.next_s).exp()[..., :3]
    p = pick(p, (p * z[:, None]).sum(-2).argmax(-1, keepdim=True))
    assert_equal(loss(data)["loss"], -(p * pick(call(network, b.s), b.a[:, None])).sum(-1).mean())


def test_td3_bc_bounds_its_weight_where_the_critic_gives_zero():
    (case,) = rows("TD3BCLoss")
    loss = case.build()
    for parameter in loss.qvalue_network.parameters():
        parameter.data.zero_()
    assert_equal(loss(case.batch())["lmbd"], 2.5e12)


def test_the_effective_share_of_a_batch_that_the_policy_has_left_is_zero():
    (case,) = rows("ClipPPOLoss")
    assert_equal(case.build()(case.batch().set("action_log_prob", torch.full((8,), 1000.0)))["ESS"], 0.0)


def test_a_log_ratio_is_capped_at_forty():
    (case,) = rows("ClipPPOLoss")
    out = case.build()(case.batch().set("action_log_prob", torch.full((8,), -1000.0)))
    assert_equal(out["max_ratio"].log(), 40.0)
