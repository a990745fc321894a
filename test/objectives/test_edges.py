"""Action spaces, composite actions, groups and extreme numbers."""

import copy
import math

import pytest
import torch
import torchrl.objectives as peer
from cases import CASES
from peers import PercentileValueNorm, PopArtValueNorm, RunningValueNorm
from row import cast, key
from support import FixedNoise, assert_same, evaluate, gradients
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.data import Binary, Bounded, Composite, MultiOneHot

import rlcore
from rlcore import objectives, toy
from rlcore.functional.distributional import project

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
D = torch.distributions


def constant(*outputs):
    layer = nn.Linear(3, len(outputs))
    nn.init.zeros_(layer.weight)
    layer.bias.data = torch.tensor(outputs, dtype=torch.float32)
    return layer


def assert_finite(loss, batch):
    out = loss(batch)
    assert all(x.isfinite().all() for x in (*out.values(True, True), *gradients(loss, loss.total(out)).values()))
    return out


@pytest.mark.parametrize(
    ("space", "q", "action", "value", "best"),
    [
        ("one_hot", (1, 1, 1, 1), [0, 1, 0, 0], 1, 1),
        ("one_hot", (1, 2, 3, 4), 2, 3, 4),
        ("categorical", (1, -math.inf, 3, 2), [3], 2, 3),
        (MultiOneHot([2, 3]), (1, 2, 5, 5, 3), [1, 0, 0, 0, 1], 4, 7),
        (Binary(3), (1, -2, 4), [1, 1, 0], -1, 5),
    ],
)
@pytest.mark.parametrize("double", [False, True])
def test_action_spaces_and_ties(space, q, action, value, best, double):
    loss = objectives.DQNLoss(
        TensorDictModule(constant(*q), ["observation"], ["action_value"]),
        action_space=space,
        double_dqn=double,
    )
    batch = toy.batch(size=(4,)).update({"action": torch.tensor([action] * 4), ("next", "reward"): torch.zeros(4, 1)})
    assert_close(loss.make_value_estimator(gamma=0.9)(batch)["loss"], torch.tensor((value - 0.9 * best) ** 2))


def masked_modules(case):
    """The case's networks, with action 3 forbidden by "legal"."""
    modules = case.modules()
    logits, legal, action = (key(case.group, name) for name in ("logits", "legal", "action"))
    if case.networks[0] is not toy.categorical_actor:
        head = modules[0][-1]
        head.action_mask_key, head.in_keys = legal, [head.in_keys[0], legal]
        modules[0].in_keys = [*modules[0].in_keys, legal]
        return modules
    modules[0] = rl.ProbabilisticActor(
        modules[0][0], {"logits": logits, "mask": legal}, [action], distribution_class=rl.MaskedCategorical
    )
    return modules


@pytest.mark.parametrize("case", [case for case in CASES if case.discrete], ids=str)
def test_an_illegal_action_has_no_effect_nor_has_a_terminal_state_with_none_legal(case):
    modules, batch, place = masked_modules(case), case.batch(), (case.group,) * bool(case.group)
    batch[*place, "action"].clamp_(max=2)
    for side in (batch, batch["next"]):
        side[*place, "legal"] = (torch.arange(4) < 3).expand(*batch[*place, "action"].shape, 4).clone()
    loss = case.build(modules=modules).eval()
    expected = evaluate(loss, batch)
    batch["next", *place, "legal"][1] = False
    for name, tensor in loss.state_dict().items():
        if name.endswith("2.bias") and len(tensor) % 4 == 0 and "mixer" not in name:
            tensor.view(-1, 4)[:, 3] += torch.arange(1, len(tensor) // 4 + 1) * 50
    assert_same(evaluate(loss, batch), expected, 1e-9)
    assert_finite(loss, batch)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "KLPENPPOLoss", "A2CLoss"])
@pytest.mark.parametrize("extreme", [-120.0, -math.inf])
def test_extreme_logits_stay_finite(name, extreme):
    actor = rl.ProbabilisticActor(
        TensorDictModule(constant(0, 1, 0, extreme), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=D.Categorical,
    )
    batch = toy.batch(discrete=True).set("logits", torch.tensor([0, 0, -120, extreme]).expand(8, 4))
    batch["action"].clamp_(max=2)
    assert_finite(getattr(objectives, name)(actor, toy.state_critic(), entropy_coeff=5.0, reduction="sum"), batch)


@pytest.mark.parametrize("case", [case for case in CASES if case.networks[0] is toy.gaussian_actor], ids=str)
def test_an_action_on_its_bound_and_a_log_ratio_of_100_stay_finite(case):
    batch, place = (
        cast(case.batch(), torch.float32),
        (case.group,) * bool(case.group),
    )
    batch[*place, "action"][:2] = batch[*place, "action"][:2].sign()
    batch[*place, "action_log_prob"][2:] = -100
    assert_finite(case.build().float(), batch)


def test_one_advantage_is_not_normalised():
    loss = objectives.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic(), normalize_advantage=True)
    batch = toy.batch()
    expected = evaluate(loss, batch[:1])
    assert_same(evaluate(loss, batch.set(("collector", "mask"), torch.arange(8) < 1)), expected)
    assert_finite(loss, batch[:1])


def test_projection_on_an_uneven_support():
    support, atoms = torch.tensor([-1.0, 0.1, 0.3, 7.0]), torch.tensor([[-5.0, 0.15, 7.0, 9.0]])
    assert_close(project(atoms, torch.tensor([[0.1, 0.4, 0.2, 0.3]]), support), torch.tensor([[0.1, 0.3, 0.1, 0.5]]))


@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss", "SACLoss", "IQLLoss", "CQLLoss", "BCLoss"])
@pytest.mark.parametrize("group", [None, "agents"])
def test_a_log_probability_for_each_dimension_is_summed(name, group):
    case = next(case for case in CASES if case.name == name)
    modules, results = case.modules(group), []
    batch, keys = case.batch(group=group), modules[0][-1]
    for kind in (rl.IndependentNormal, D.Normal):
        torch.manual_seed(0)
        actor = rl.ProbabilisticActor(modules[0][0], keys.in_keys, keys.dist_sample_keys, distribution_class=kind)
        results.append(evaluate(case.build(group, copy.deepcopy([actor, *modules[1:]])), batch))
        batch[keys.log_prob_keys[0]] = batch[keys.log_prob_keys[0]].unsqueeze(-1).repeat_interleave(2, -1) / 2
    assert_same(*results, 1e-9)


def test_agents_that_cannot_be_told_from_action_dimensions_are_refused():
    batch = toy.batch("agents", discrete=True).update({"advantage": torch.ones(8, 1), "value_target": torch.ones(8, 1)})
    batch["agents"].batch_size = [8]
    with pytest.raises(ValueError, match=r'\("agents", "action"\).*set_group'):
        objectives.PPOLoss(toy.categorical_actor("agents"))(batch)


def composite_actor():
    heads = [
        TensorDictModule(
            nn.Sequential(nn.Linear(3, 4), NormalParamExtractor()),
            ["observation"],
            [("params", "move", "loc"), ("params", "move", "scale")],
        ),
        TensorDictModule(nn.Linear(3, 4), ["observation"], [("params", "tool", "logits")]),
    ]
    options = {
        "distribution_map": {"move": D.Normal, "tool": D.Categorical},
        "name_map": {name: ("action", name) for name in ("move", "tool")},
    }
    return rl.ProbabilisticActor(
        TensorDictSequential(*heads),
        ["params"],
        distribution_class=CompositeDistribution,
        distribution_kwargs=options,
        return_log_prob=True,
    )


@pytest.mark.parametrize("name", ["ClipPPOLoss", "KLPENPPOLoss", "A2CLoss", "ReinforceLoss"])
def test_composite_actions_use_the_joint_probability(name):
    actor = composite_actor()
    batch = actor(toy.batch().exclude("action", "action_log_prob")).detach()
    batch["action", "move_log_prob"] += 0.05
    loss = getattr(objectives, name)(actor, toy.state_critic())
    loss.value_estimator(batch)
    parts = actor.get_dist(batch.clone()).dists
    log_prob = parts["action", "move"].log_prob(batch["action", "move"]).sum(-1) + parts["action", "tool"].log_prob(
        batch["action", "tool"]
    )
    weight = math.exp(-0.1) if "PPO" in name else log_prob
    out = assert_finite(loss, batch)
    assert_close(out[loss.out_keys[0]], -(weight * batch["advantage"][:, 0]).mean())
    if name != "ReinforceLoss":
        assert_close(
            out["entropy"],
            (parts["action", "move"].entropy().sum(-1) + parts["action", "tool"].entropy()).mean(),
        )


def test_an_entropy_coefficient_for_each_head():
    actor = composite_actor()
    batch = actor(toy.batch().exclude("action", "action_log_prob")).detach()
    loss = objectives.ClipPPOLoss(
        actor, toy.state_critic(), entropy_coeff={("action", "move_entropy"): 0.0, ("action", "tool"): 2.0}
    )
    assert_close(
        loss(batch)["loss_entropy"],
        -2 * D.Categorical(logits=batch["params", "tool", "logits"]).entropy().mean(),
    )


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize("head_only", [False, True])
@pytest.mark.parametrize("name", ["ClipPPOLoss", "A2CLoss", "ReinforceLoss"])
def test_a_shared_trunk_gets_torchrls_gradient(name, head_only, separate):
    if name == "ReinforceLoss" and head_only and separate:
        separate = False  # TorchRL's lets the critic train the trunk through its features.
    trunk = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    policy = rl.ProbabilisticActor(
        TensorDictModule(nn.Linear(3, 4), ["hidden"], ["logits"]),
        ["logits"],
        distribution_class=D.Categorical,
        return_log_prob=True,
    )
    network = rl.ActorValueOperator(trunk, policy, rl.ValueOperator(nn.Linear(3, 1), ["hidden"]))
    batch = network(toy.batch()).detach().update({"advantage": torch.randn(8, 1), "value_target": torch.randn(8, 1)})
    results = []
    for library in (objectives, peer):
        network.zero_grad()
        critic = network.get_value_head() if head_only else network.get_value_operator()
        out = getattr(library, name)(network.get_policy_operator(), critic, separate_losses=separate)(batch.clone())
        sum(value for key, value in out.items() if key.startswith("loss")).backward()
        results.append([p.grad for p in network.parameters()])
    assert_close(*results)


@pytest.mark.parametrize("normaliser", [PopArtValueNorm, RunningValueNorm, PercentileValueNorm])
@pytest.mark.parametrize("role", ["value_norm", "advantage_norm"])
def test_running_normalisers_equal_torchrls_and_leave_out_padding(normaliser, role):
    modules, batch = (
        (toy.categorical_actor("agents"), toy.state_critic("agents")),
        toy.batch("agents", discrete=True),
    )
    ours, theirs = (
        library.MAPPOLoss(*copy.deepcopy(modules), normalize_advantage=False, **{role: normaliser()})
        for library in (objectives, peer)
    )
    ours.set_group("agents")
    theirs.set_keys(value=("agents", "state_value"), reward=("agents", "reward"))
    expected = theirs(batch[:5].clone())
    batch["next", "agents", "reward"][5:] = torch.nan
    out = ours(batch.set(("collector", "mask"), torch.arange(8) < 5))
    assert_close(
        *[[one[name] for name in ("loss_objective", "loss_critic")] for one in (out, expected)],
        rtol=1e-4,
        atol=1e-5,
    )
    state = copy.deepcopy(getattr(ours, role).state_dict())
    assert_close(state, getattr(theirs, role).state_dict())
    ours.eval()(batch)
    assert_close(getattr(ours, role).state_dict(), state)


def test_beta_moves_after_it_was_used():
    case = next(case for case in CASES if case.name == "KLPENPPOLoss")
    loss, batch = case.build(), case.batch()
    expected = evaluate(copy.deepcopy(loss).eval(), batch)
    assert_same(evaluate(loss, batch), expected, 1e-12)
    assert loss.beta == 2
    loss.reset()
    assert loss.beta == 1


@pytest.mark.parametrize("shape", [(), (2,)])
def test_the_automatic_target_entropy_is_for_one_agents_action(shape):
    spec = Composite(agents=Composite(action=Bounded(-1, 1, (2, 2)), shape=shape))
    modules, batch = (toy.gaussian_actor("agents"), toy.action_critic("agents")), toy.batch("agents")
    auto, given = (
        objectives.SACLoss(*modules, num_qvalue_nets=1, **options)
        for options in ({"action_spec": spec}, {"target_entropy": -2.0})
    )
    auto.set_group("agents"), given.set_group("agents")
    assert auto.target_entropy == -2
    assert_same(evaluate(auto, batch), evaluate(given, batch))


def test_cql_integrates_over_the_action_spec():
    """With Q = 0, the uniform third of the samples estimates the volume of the action space."""
    critic, seen = toy.action_critic(), []
    critic.module.register_forward_hook(lambda _, xs, out: seen.append(xs[1]) or out * 0)
    loss = objectives.CQLLoss(toy.gaussian_actor(), critic, action_spec=Bounded(10.0, 1010.0, (2,)))
    assert_close(loss(toy.batch())["loss_cql"], torch.tensor(2 * math.log(10 * 1000**2)), rtol=1e-4, atol=0)
    uniform = max(seen, key=len)[:80]
    assert uniform.min() >= 10 and uniform.max() > 900


@pytest.mark.parametrize("case", [case for case in CASES if "SAC" in case.name or case.name == "TQCLoss"], ids=str)
def test_skip_done_states_still_bootstraps_at_a_time_limit(case):
    loss, batch = case.build(), case.batch()
    expected = evaluate(loss, batch)
    loss.skip_done_states = True
    assert_same(evaluate(loss, batch), expected, 1e-10)


def test_qmix_rewards_and_agents_that_die():
    local = TensorDictModule(constant(1, 2, 3, 4), [("agents", "observation")], [("agents", "action_value")])
    batch = toy.batch("agents", size=(2,)).update({("agents", "action"): torch.zeros(2, 2, dtype=torch.long)})
    batch["next", "agents", "reward"] = torch.tensor([[1.0, 3.0], [5.0, torch.nan]])[..., None]
    batch["agents", "mask"], batch["next", "agents", "mask"] = torch.tensor([[[1, 1], [1, 0]], [[1, 0], [1, 0]]]).bool()
    for aggregation, rewards in (("sum", (4, 5)), ("mean", (2, 5)), (None, ())):
        loss = objectives.QMixerLoss(
            local,
            rl.VDNMixer(2, "cpu"),
            action_space="categorical",
            reward_aggregation=aggregation,
            reduction="none",
        )
        loss.make_value_estimator(gamma=0.5).set_group("agents")
        if aggregation is None:
            with pytest.raises(ValueError, match="reward_aggregation"):
                loss(batch)
        else:
            assert loss(batch)["loss"].tolist() == [(2 - rewards[0] - 2) ** 2, (1 - rewards[1] - 2) ** 2]


def test_bc_leaves_out_the_padding_of_an_action_chunk():
    loss = objectives.BCLoss(
        TensorDictModule(nn.Sequential(constant(0, 0, 0, 0), nn.Unflatten(-1, (2, 2))), ["observation"], ["action"])
    )
    loss.set_keys(pad_mask="pad")
    batch = TensorDict(
        observation=torch.zeros(1, 3),
        action=[[[1.0, 3.0], [torch.nan] * 2]],
        pad=[[False, True]],
        batch_size=[1],
    )
    assert assert_finite(loss, batch)["loss_bc"] == 5


def test_set_group_prefers_the_groups_signals_and_a_later_set_keys_wins():
    loss = objectives.DDPGLoss(toy.deterministic_actor("agents"), toy.action_critic("agents")).make_value_estimator(
        gamma=0
    )
    batch = toy.batch("agents").set(("next", "reward"), torch.ones(8, 1))
    loss.set_group("agents")
    assert_close(loss(batch)["target_value"], batch["next", "agents", "reward"][..., 0])
    loss.set_keys(reward="reward")
    assert_close(loss(batch)["target_value"], torch.ones(8, 2))


def test_a_team_critic_with_a_policy_for_each_agent():
    critic = TensorDictModule(
        nn.Sequential(nn.Flatten(-2), nn.Linear(6, 1)), [("agents", "observation")], ["state_value"]
    )
    loss, batch = objectives.MAPPOLoss(toy.gaussian_actor("agents"), critic), toy.batch("agents")
    loss.set_group("agents")
    batch.update({("next", "reward"): torch.randn(8, 1), ("agents", "mask"): torch.rand(8, 2) < 0.8})
    expected = evaluate(loss, batch)
    assert loss.value_estimator(batch)["advantage"].shape == (8, 1)
    assert_same(evaluate(loss, batch), expected)


@pytest.mark.parametrize("mistake", ["data", "group"])
def test_another_groups_data_is_named_with_both_shapes(mistake):
    loss, batch = objectives.IPPOLoss(toy.gaussian_actor("red"), toy.state_critic("red")), toy.batch("red")
    wide = TensorDict(observation=torch.zeros(8, 2, 7), action=torch.zeros(8, 2, 2), batch_size=[8, 2])
    batch.update({"blue" if mistake == "group" else "red": wide})
    loss.set_group("blue" if mistake == "group" else "red")
    with pytest.raises(ValueError, match=r'group "(red|blue)".*\("red", "observation"\)') as error:
        loss(batch)
    assert "[8, 2, 7]" in str(error.value) and "[8, 2, 3]" in str(error.value)


def test_mpo_by_hand_for_a_categorical_policy():
    actor = rl.ProbabilisticActor(
        TensorDictModule(constant(0, 0), ["observation"], ["logits"]),
        ["logits"],
        distribution_class=D.Categorical,
    )
    loss = objectives.MPOLoss(
        actor,
        TensorDictModule(constant(0, math.log(3)), ["observation"], ["action_value"]),
        alpha_mean_init=2.0,
    )
    actor[0].module.bias.data = torch.tensor([0.2, 0.8]).log()
    batch = toy.batch(size=(1,)).update({"action": [0], ("next", "reward"): [[1.0]]})
    kl = 0.5 * math.log(0.5 / 0.2) + 0.5 * math.log(0.5 / 0.8)
    expected = {
        "loss_actor": -(0.25 * math.log(0.2) + 0.75 * math.log(0.8)) + 2 * kl,
        "loss_qvalue": (1 + 0.99 * 0.5 * math.log(3)) ** 2,
        "loss_temperature": 0.1 + math.log(2),
        "loss_alpha": 2 * (0.01 - kl),
    }
    assert {name: float(loss(batch)[name].detach()) for name in expected} == pytest.approx(expected, rel=1e-5)


def test_mpo_by_hand_for_a_gaussian_policy(monkeypatch):
    layer = constant(0, 1)
    trunk = TensorDictSequential(
        TensorDictModule(layer, ["observation"], ["both"]),
        TensorDictModule(lambda x: x.chunk(2, -1), ["both"], ["loc", "scale"]),
    )
    critic = TensorDictModule(lambda action: action * math.log(3) / 2, ["action"], ["state_action_value"])
    loss = objectives.MPOLoss(
        rl.ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=rl.IndependentNormal),
        critic,
        num_samples=2,
    )
    layer.bias.data = torch.tensor([0.5, 2.0])
    batch = toy.batch(size=(1,)).update({"action": [[0.0]], ("next", "reward"): [[1.0]]})
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.tensor([-1.0, 1.0]).view(shape))
    out = loss(batch)
    kl_mean, kl_std = 0.125, math.log(2) + 1 / 8 - 0.5
    fit = -0.5 * (0.25 * 1.5**2 + 0.75 * 0.5**2) - 1 / 8 - math.log(2) - math.log(2 * math.pi)
    expected = {
        "loss_actor": -fit + kl_mean + 10 * kl_std,
        "loss_qvalue": 1.0,
        "loss_temperature": 0.1 + math.log((3**0.5 + 3**-0.5) / 2),
        "loss_alpha": 0.01 - kl_mean + 10 * (1e-4 - kl_std),
    }
    assert {name: float(out[name].detach()) for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.name in ("SACLoss", "TD3Loss", "ClipPPOLoss")], ids=str
)
def test_random_draws_follow_torchrls_seed_for_seed(case):
    theirs, ours, batch = case.peer(peer, case.modules()).double(), case.build(), case.batch()
    ours.load_state_dict(theirs.state_dict())
    totals = []
    for loss in (ours, theirs):
        torch.manual_seed(3)
        totals.append(ours.total(loss(batch.clone())))
    assert_close(*totals, rtol=1e-5, atol=1e-6)


def test_retrace_in_sac_is_td0_when_lambda_is_zero():
    loss, batch = objectives.SACLoss(toy.gaussian_actor(), toy.action_critic()), toy.batch()
    expected = evaluate(loss, batch)
    assert_same(evaluate(loss.make_value_estimator("retrace", lmbda=0), batch), expected)
    with FixedNoise():
        assert loss.make_value_estimator("retrace")(batch)["loss_qvalue"] != expected[0]["loss_qvalue"]
    assert isinstance(loss.value_estimator, rlcore.objectives.value.Retrace)


def test_sac_with_composite_actions_whose_parameters_are_stored():
    actor = composite_actor()
    batch = actor(toy.batch().exclude("action", "action_log_prob")).detach()
    critic = TensorDictModule(rl.MLP(5, 1), ["observation", ("action", "move")], ["state_action_value"])
    loss = objectives.SACLoss(actor, critic, target_entropy=-2.0)
    with torch.random.fork_rng():
        expected = evaluate(loss, batch.exclude("params"))
    assert_same(evaluate(loss, batch), expected)


def test_vtrace_in_a_loss_is_td1_on_fresh_data():
    loss = objectives.A2CLoss(toy.categorical_actor(), toy.state_critic())
    batch = loss.actor_network(toy.batch()).detach()
    assert_same(*[evaluate(loss.make_value_estimator(name), batch) for name in ("vtrace", "td1")])
