"""What sets each of the team algorithms apart, on games that can be solved by hand."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from objectives.games import ACTION, OBSERVATION, Table, one_shot, writes
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl

import rlcore
from rlcore import modules, objectives, toy

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
UTILITY = ("agents", "chosen_action_value")
CLIMBING = torch.tensor([[8.0, -12, -12], [-12, 0, 0], [-12, 0, 0]])


def every_joint_action(agents, actions):
    return torch.tensor(list(itertools.product(range(actions), repeat=agents)))


def factored(name, local):
    mixer = writes(rl.QMixer((2, 2), 8, 2, "cpu"), [UTILITY, OBSERVATION], "chosen_action_value")
    joint = writes(modules.JointCritic((2, 2), 2, 3), [OBSERVATION, ACTION], "joint_value")
    if name in ("qmix", "vdn"):
        return objectives.QMixerLoss(local, mixer if name == "qmix" else rl.VDNMixer(2, "cpu"))
    if name == "qplex":
        reads = [UTILITY, ("agents", "advantage"), ACTION, OBSERVATION]
        return objectives.QPLEXLoss(local, writes(modules.QPLEXMixer((2, 2), 2, 3), reads, "chosen_action_value"))
    if name == "qtran":
        return objectives.QTRANLoss(local, joint, writes(modules.JointCritic((2, 2)), [OBSERVATION], "state_value"))
    return objectives.WeightedQMixerLoss(local, mixer, joint, weighting=name, alpha=0.01)


def utilities_after_training(name, seed):
    torch.manual_seed(seed)
    network = rl.MLP(2, 3, num_cells=[32], activation_class=nn.ReLU)
    learner = rlcore.Learner(factored(name, writes(network, [OBSERVATION], ("agents", "action_value"))), lr=0.003)
    batch = one_shot(every_joint_action(2, 3), CLIMBING.flatten())
    for _ in range(500):
        learner.step(batch)
    return network(torch.eye(2)).detach()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["qplex", "optimistic", "central", "qtran"])
def test_the_8_among_the_penalties_is_found(name, seed):
    assert utilities_after_training(name, seed).argmax(-1).tolist() == [0, 0]


@pytest.mark.parametrize("seed", range(3))
def test_qmix_misses_the_8(seed):
    assert utilities_after_training("qmix", seed).argmax(-1).tolist() != [0, 0]


def test_vdn_fits_the_least_squares_sum():
    first, second = utilities_after_training("vdn", 0)
    expected = torch.tensor([[-56.0, -44, -44], [-44, -32, -32], [-44, -32, -32]]) / 9
    assert_close(first[:, None] + second, expected, rtol=0, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_comas_expected_gradient_is_the_exact_policy_gradient(seed):
    torch.manual_seed(seed)
    payoff, table, actions = torch.randn(4, 4, 4), Table(torch.randn(3, 4)), every_joint_action(3, 4)

    def exact(other_actions):
        others = other_actions.unflatten(-1, (3, 4))
        rows = ["xyz,...y,...z->...x", "xyz,...x,...z->...y", "xyz,...x,...y->...z"]
        seen = [[others[..., i, j, :] for j in range(3) if j != i] for i in range(3)]
        return torch.stack([torch.einsum(row, payoff, *pair) for row, pair in zip(rows, seen, strict=True)], -2)

    logits = writes(table, [OBSERVATION], ("agents", "logits"))
    actor = rl.ProbabilisticActor(
        logits, [("agents", "logits")], [ACTION], distribution_class=torch.distributions.Categorical
    )
    loss = objectives.COMALoss(actor, writes(exact, [("agents", "other_actions")], ("agents", "action_value")))
    chance = torch.einsum("x,y,z->xyz", *table.rows.softmax(-1))
    out = loss(one_shot(actions, payoff.flatten()).set("priority_weight", chance.flatten().detach()))
    (found,), (exact_gradient,) = (
        torch.autograd.grad(x, table.rows) for x in (out["loss_objective"], (chance * payoff).sum())
    )
    assert_close(-3 * found, exact_gradient)  # The loss is a mean over the agents.
    assert out["loss_critic"] == pytest.approx(0, abs=1e-10)


def test_coma_refuses_a_critic_that_could_see_its_own_action():
    critic = writes(lambda action: F.one_hot(action, 4).float(), [ACTION], ("agents", "action_value"))
    with pytest.raises(ValueError, match="must not see.*other_actions"):
        objectives.COMALoss(toy.categorical_actor("agents"), critic)(toy.batch("agents", discrete=True))


def rivalry(action):
    return action - action.flip(-2)


@pytest.mark.parametrize(("name", "expected"), [("MADDPGLoss", -0.5), ("DDPGLoss", 0.0)])
def test_rivals_each_climb_their_own_value(name, expected):
    table = Table([[0.3], [-0.2]])
    loss = getattr(objectives, name)(
        writes(table, [OBSERVATION], ACTION), writes(rivalry, [ACTION], ("agents", "state_action_value"))
    )
    loss.set_group("agents")
    loss(one_shot(torch.randn(5, 2, 1)))["loss_actor"].backward()
    assert_close(table.rows.grad, torch.full((2, 1), expected))


@pytest.mark.parametrize(("climb_own_value", "expected"), [(True, -0.5), (False, 0.0)])
def test_soft_rivals_do_so_on_request(climb_own_value, expected):
    table, moments = Table([[0.3, 0.0], [-0.2, 0.0]]), [("agents", "loc"), ("agents", "scale")]
    trunk = TensorDictModule(nn.Sequential(table, rl.NormalParamExtractor()), [OBSERVATION], moments)
    actor = rl.ProbabilisticActor(trunk, moments, [ACTION], distribution_class=rl.IndependentNormal)
    critic = writes(rivalry, [ACTION], ("agents", "state_action_value"))
    loss = objectives.SACLoss(actor, critic, num_qvalue_nets=1, target_entropy=-1, climb_own_value=climb_own_value)
    loss.set_group("agents")
    loss(one_shot(torch.randn(5, 2, 1)))["loss_actor"].backward()
    assert_close(table.rows.grad[:, 0], torch.full((2,), expected))  # A normal's entropy does not depend on its mean.


def test_facmacs_gradient_goes_through_the_mixer_at_the_present_actions():
    """Q_i = a_i^2 and Q = Q_0 Q_1 + Q_2. At (1, 2, 3) that is 13, and its slopes are 2 a_0 4, 2 a_1 1 and 2 a_2."""
    table, local = Table([[1.0], [2.0], [3.0]]), ("agents", "state_action_value")
    mixer = writes(lambda q: q[..., 0, :] * q[..., 1, :] + q[..., 2, :], [local], "state_action_value")
    loss = objectives.FACMACLoss(writes(table, [OBSERVATION], ACTION), writes(torch.square, [ACTION], local), mixer)
    out = loss(one_shot(torch.randn(5, 3, 1)))
    out["loss_actor"].backward()
    assert out["loss_actor"] == -13 and table.rows.grad.flatten().tolist() == pytest.approx([-8, -4, -6])


def test_the_duelling_mixer_keeps_the_agents_best_and_trains_no_utility_through_an_advantage():
    mixer, state, actions = (
        modules.QPLEXMixer((5,), 3, 4, 4, 5.0),
        torch.randn(5).expand(64, 5),
        every_joint_action(3, 4),
    )
    values = torch.randn(3, 4)
    chosen, best = values[torch.arange(3), actions].unsqueeze(-1), values.amax(-1, keepdim=True)
    advantage = (chosen - best).requires_grad_()
    total = mixer(chosen, advantage, F.one_hot(actions).float(), state).squeeze(-1)
    assert torch.equal(actions[total.argmax()], values.argmax(-1))
    assert torch.autograd.grad(total.sum(), advantage, allow_unused=True) == (None,)

    # With its two MLPs constant: w = 2, b = 0.5, and lambda = 5 * 4 heads of 1/2 * 1/2 * 3.
    for network, bias in (
        (mixer.of_state, [-2.0] * 3 + [0.5] * 3 + [0.0] * 12 + [-3.0] * 4),
        (mixer.of_actions, [0.0] * 12),
    ):
        network[-1].load_state_dict({"weight": 0 * network[-1].weight, "bias": torch.tensor(bias)})
    expected = (2 * best + 0.5 + 15 * 2 * (chosen - best)).sum(-2)
    assert_close(mixer(chosen, advantage, F.one_hot(actions).float(), state), expected)


class Remembering(nn.Module):
    """A critic whose memory holds the joint actions."""

    def __init__(self, actions, *shape):
        super().__init__()
        self.gru, self.head = nn.GRU(6 + actions, 5, batch_first=True), nn.Linear(5, torch.Size(shape).numel())
        self.shape = shape

    def forward(self, observation, action):
        states = self.gru(torch.cat([observation.flatten(-2), action.flatten(-2)], -1))[0]
        return self.head(states).unflatten(-1, self.shape)


def decided_actor():
    """A categorical policy that takes the observation's largest feature."""
    logits = writes(lambda x: 1e9 * F.pad(x, (0, 1), value=-9), [OBSERVATION], ("agents", "logits"))
    kind = torch.distributions.Categorical
    return rl.ProbabilisticActor(logits, [("agents", "logits")], [ACTION], distribution_class=kind)


@pytest.mark.parametrize("name", ["COMALoss", "MADDPGLoss", "QTRANLoss"])
def test_a_recurrent_critic_bootstraps_after_the_actions_that_were_taken(name):
    batch = toy.batch("agents", discrete=True, size=(3, 5))
    s, next_s, r = batch[OBSERVATION], batch["next", OBSERVATION], batch["next", "agents", "reward"]
    a, next_a = F.one_hot(batch[ACTION], 4).float(), F.one_hot(next_s.argmax(-1), 4).float()
    if name == "COMALoss":
        module, term = Remembering(16, 2, 4), "loss_critic"
        critic = writes(module, [OBSERVATION, ("agents", "other_actions")], ("agents", "action_value"))
        loss = objectives.COMALoss(decided_actor(), critic)
    elif name == "MADDPGLoss":
        module, term = Remembering(8, 2, 1), "loss_value"
        critic = writes(module, [OBSERVATION, ACTION], ("agents", "state_action_value"))
        loss = objectives.MADDPGLoss(decided_actor(), critic)
    else:
        module, term, r = Remembering(8, 1), "loss_td", r.sum(-2)
        local = writes(lambda x: F.pad(x, (0, 1), value=-9), [OBSERVATION], ("agents", "action_value"))
        joint = writes(module, [OBSERVATION, ACTION], "joint_value")
        state = writes(modules.JointCritic((2, 3)), [OBSERVATION], "state_value")
        loss = objectives.QTRANLoss(local, joint, state, reward_aggregation="sum")

    def Q(s, a):
        if name != "COMALoss":
            return module(s, a)
        others = (a.unsqueeze(-3) * (1 - torch.eye(2))[..., None]).flatten(-2)
        return (module(s, others) * a).sum(-1, keepdim=True)

    def after(t):
        return [torch.cat([now[:, : t + 1], ahead[:, t : t + 1]], 1) for now, ahead in ((s, next_s), (a, next_a))]

    target = r + 0.9 * torch.stack([Q(*after(t))[:, -1] for t in range(5)], 1)
    assert_close(loss.make_value_estimator("td0", gamma=0.9)(batch)[term], (Q(s, a) - target).square().mean())


def test_batch_statistics_carry_no_gradient_from_one_rivals_value_to_another():
    table, norm = Table([[0.3], [-0.2]]), nn.BatchNorm1d(2, affine=False)

    def values(observation, action):
        return norm(observation[..., 0] * action.sum(-2)).exp().unsqueeze(-1)

    critic = writes(values, [OBSERVATION, ACTION], ("agents", "state_action_value"))
    critic.norm = norm
    batch = one_shot(torch.randn(5, 2, 1)).set(OBSERVATION, torch.randn(5, 2, 2))
    found = objectives.MADDPGLoss(writes(table, [OBSERVATION], ACTION), critic)(batch)["loss_actor"]
    each = [torch.where(torch.arange(2)[:, None] == i, table.rows, batch[ACTION]) for i in range(2)]
    expected = -torch.stack([values(batch[OBSERVATION], each[i])[:, i] for i in range(2)]).mean()
    assert_close(*[(x, *torch.autograd.grad(x, table.rows)) for x in (found, expected)])


def test_maddpgs_retrace_is_cut_by_a_teammates_action():
    batch = toy.batch("agents", discrete=True)
    batch[ACTION] = (batch[OBSERVATION].argmax(-1) + torch.tensor([0, 1])) % 4  # The policy takes the first's only.
    critic = writes(lambda action: 0 * action[..., :1], [ACTION], ("agents", "state_action_value"))
    loss = objectives.MADDPGLoss(decided_actor(), critic).make_value_estimator("retrace")
    assert_close(loss(batch)["loss_value"], batch["next", "agents", "reward"].square().mean())


def test_qtran_sums_no_steps_in_a_group_without_a_dimension_of_agents():
    batch = toy.batch("agents", discrete=True)
    batch["agents"], batch["next", "agents"] = batch["agents"][:, 0], batch["next", "agents"][:, 0]
    local = writes(lambda x: F.pad(x, (0, 1)), [OBSERVATION], ("agents", "action_value"))
    zeros = [writes(lambda x: 0 * x[..., :1], [OBSERVATION], name) for name in ("joint_value", "state_value")]
    expected = batch[OBSERVATION].amax(-1).clamp_min(0).square().mean()
    assert_close(objectives.QTRANLoss(local, *zeros)(batch)["loss_opt"], expected)


@pytest.mark.parametrize("name", ["HAPPOLoss", "MADDPGLoss"])
@pytest.mark.parametrize("action", [("blue", "scouts", "move"), ("blue", "scouts", "action", "move")])
def test_the_group_is_found_whatever_the_action_is_called(name, action):
    actor = writes(nn.Linear(3, 2), [("blue", "scouts", "observation", "position")], action)
    assert getattr(objectives, name)(actor, toy.state_critic()).batch_reader.keys.group == ("blue", "scouts")


def test_an_actor_that_could_get_no_gradient_is_refused():
    logits, kind = writes(nn.Linear(3, 2), [OBSERVATION], ("agents", "logits")), torch.distributions.Bernoulli
    actor = rl.ProbabilisticActor(logits, [("agents", "logits")], [ACTION], distribution_class=kind)
    with pytest.raises(ValueError, match="no gradient can pass"):
        objectives.MADDPGLoss(actor, toy.action_critic("agents"))(toy.batch("agents"))


@pytest.mark.parametrize("aggregation", ["sum", "mean"])
def test_a_team_loss_of_ones_own_aggregates_the_reward(aggregation):
    class Own(objectives.multiagent.TeamValueLoss):
        def __init__(self, agents, **options):
            super().__init__(**options)
            self.agents = self.add_network("agents_network", agents, "action_value")

        def compute(self, step):
            value, best = step.chosen(self.agents(step.now)).sum(-1), self.agents(step.next).amax(-1).sum(-1)
            return {"loss": self.team_loss(step, value, self.team_target(step, value, best))}

    agents, batch = toy.q_network("team"), toy.batch("team", discrete=True)
    loss = Own(agents, reward_aggregation=aggregation)
    loss.set_group("team")
    now, ahead = (agents(side.clone())["team", "action_value"] for side in (batch, batch["next"]))
    reward = getattr(batch["next", "team", "reward"], aggregation)((1, 2))
    target = reward + 0.99 * ahead.amax(-1).sum(-1) * ~batch["next", "terminated"][:, 0]
    assert_close(
        loss(batch)["loss"], (now.gather(-1, batch["team", "action"][..., None]).sum((1, 2)) - target).square().mean()
    )


def test_the_penalty_takes_any_output_of_the_actor_and_no_illegal_logit():
    table = Table([[3.0], [-1.0]])
    actor = TensorDictSequential(
        writes(table, [OBSERVATION], ("agents", "raw")), writes(nn.Tanh(), [("agents", "raw")], ACTION)
    )
    loss = objectives.MADDPGLoss(actor, writes(rivalry, [ACTION], ("agents", "state_action_value")), action_penalty=0.1)
    loss.set_keys(penalized=("agents", "raw"))
    assert_close(loss(one_shot(torch.randn(5, 2, 1)))["loss_penalty"], torch.tensor(0.1 * (9 + 1) / 2))
    loss.set_keys(penalized="other")
    with pytest.raises(ValueError, match="set_keys.penalized"):
        loss(one_shot(torch.randn(5, 2, 1)))

    logits = writes(Table([[2.0, -torch.inf], [-1e10, 0.0]]), [OBSERVATION], ("agents", "logits"))
    actor = rl.ProbabilisticActor(
        logits, [("agents", "logits")], [ACTION], distribution_class=torch.distributions.Categorical
    )
    critic = writes(lambda action: action[..., :1], [ACTION], ("agents", "state_action_value"))
    assert objectives.MADDPGLoss(actor, critic, action_penalty=1)(one_shot(torch.tensor([[0, 1]])))["loss_penalty"] == 1


@pytest.mark.parametrize("name", ["qtran", "optimistic"])
def test_what_was_stored_with_no_target_of_the_agents_loads(name, tmp_path):
    old, new = (
        rlcore.Learner(factored(name, writes(nn.Linear(2, 3), [OBSERVATION], ("agents", "action_value")))) for _ in "ab"
    )
    old.loss.register_state_dict_post_hook(
        lambda _, state, *rest: [state.pop(key) for key in list(state) if key.startswith("target_local")] and None
    )
    old.save(tmp_path / "old.pt")
    new.load(tmp_path / "old.pt")
    assert_close(new.loss.target_local_value_network_params.data, old.loss.local_value_network_params.data)
