"""Two sizes being equal decides nothing: every size is varied, and the result is right or refused."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FixedNoise, loop_estimate
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl import modules as rl

from rlcore import objectives, toy
from rlcore.objectives.value.registry import build

D = torch.distributions
SIZE = st.integers(1, 3)
LAYOUTS = ["group", "group with no batch size", "nested", "flat"]
pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")


def lay_out(size, agents, layout, own, team):
    """Return a batch whose ``own`` entries are the agents', and the prefix of their keys."""
    prefix = () if layout == "flat" else ("agents",)
    batch = TensorDict(team, size)
    for name, value in own.items():
        batch[("next", *prefix, name[1]) if isinstance(name, tuple) else (*prefix, name)] = value
    for side in (batch, batch.get("next", {})) if layout in ("group", "nested") else ():
        if "agents" in side.keys():
            side["agents"].batch_size = (*size, agents)
    return batch, prefix


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


@settings(max_examples=200)
@given(
    SIZE, SIZE, SIZE, SIZE, st.sampled_from(LAYOUTS), st.sampled_from(["gae", "magae"]), *[st.booleans()] * 5
)  # fmt: skip
def test_rewards_flags_and_values(
    rows, steps, agents, streams, layout, kind, own_value, own_reward, own_flag, vector, masked
):
    torch.manual_seed(0)
    size, grouped = (rows, steps), layout.startswith("group")
    value, ahead = rand(2, *size, *[agents] * own_value, streams if vector else 1)
    reward, flag = rand(*size, *[agents] * own_reward, streams), rand(*size, *[agents] * own_flag, 1) > 0.7
    entries = {"state_value": value, ("next", "state_value"): ahead, ("next", "reward"): reward, ("next", "done"): flag}
    is_own = dict(zip(entries, (own_value, own_value, own_reward, own_flag), strict=True))
    own = {name: x for name, x in entries.items() if is_own[name]}
    own.update({"observation": rand(*size, agents, 2), **({"mask": torch.ones(*size, agents) > 0} if masked else {})})
    batch, prefix = lay_out(size, agents, layout, own, {name: x for name, x in entries.items() if not is_own[name]})
    estimator = build(kind, {"gamma": 0.9, "lmbda": 0.8})
    if grouped:
        estimator.set_group("agents")
    estimator.set_keys(value=(*prefix * own_value, "state_value"), value_target="target", advantage="advantage")
    if not grouped:
        estimator.set_keys(reward=(*prefix * own_reward, "reward"), done=(*prefix * own_flag, "done"))
    fits = (vector or streams == 1) and (own_value or not own_reward)
    try:
        result = estimator(batch)["target"]
    except ValueError:
        assert not fits
        return
    if not fits:  # A size of one is the same whichever way it is read.
        assert 1 in (agents, streams)
        return
    if not own_value:
        flag = flag.all(-2) if own_flag else flag
    elif not own_flag:
        flag = flag.unsqueeze(-2)
    reward = reward.unsqueeze(-2) if own_value and not own_reward else reward
    series = [
        x.expand(value.shape).movedim(1, -1).reshape(-1, steps).tolist() for x in (value, ahead, reward, flag, result)
    ]
    for *inputs, done, found in zip(*series, strict=True):
        assert found == pytest.approx(loop_estimate("gae", [0.9] * steps, [0.8] * steps, *inputs, done, done)[1])


def actor(prefix, kind):
    keys = {name: (*prefix, name) for name in ("loc", "scale")}
    trunk = TensorDictModule(lambda x: (x, x.abs() + 0.5), [(*prefix, "observation")], list(keys.values()))
    return rl.ProbabilisticActor(trunk, keys, [(*prefix, "action")], distribution_class=kind)


@settings(max_examples=300)
@given(
    SIZE,
    st.none() | SIZE,
    st.lists(SIZE, min_size=1, max_size=2),
    SIZE,
    st.sampled_from(LAYOUTS),
    st.sampled_from([D.Normal, rl.IndependentNormal]),
    st.booleans(),
)
def test_agents_parts_of_an_action_and_advantages(rows, agents, parts, streams, layout, kind, own_advantage):
    torch.manual_seed(0)
    lead = (rows,) if agents is None else (rows, agents)
    layout, own_advantage = ("flat", False) if agents is None else (layout, own_advantage)
    x, action, advantage = (
        rand(*lead, *parts),
        rand(*lead, *parts),
        rand(*(lead if own_advantage else lead[:1]), streams),
    )
    log_prob = D.Normal(x, x.abs() + 0.5).log_prob(action).reshape(*lead, -1).sum(-1)
    own = {"observation": x, "action": action, "action_log_prob": log_prob - 0.1}
    batch, prefix = lay_out(lead[:1], agents, layout, own, {})
    loss = objectives.PPOLoss(actor(prefix, kind), entropy_bonus=False, reduction="sum")
    if layout.startswith("group"):
        loss.set_group("agents")
    name = (*prefix * own_advantage, "advantage")
    loss.set_keys(advantage=name, sample_log_prob=(*prefix, "action_log_prob"))
    try:
        result = loss(batch.set(name, advantage))["loss_objective"]
    except ValueError as error:
        declared = layout != "flat" and (own_advantage or streams == 1)
        assert not declared and not (agents is None and len(parts) == 1 and streams != parts[0])
        assert any(fix in str(error) for fix in ("Independent", "store it", "line up"))
        return
    copies = 1 if own_advantage or agents is None else agents
    assert_close(result, -copies * advantage.sum() * torch.tensor(0.1, dtype=torch.float64).exp())


@pytest.mark.parametrize("name", ["A2CLoss", "BCLoss", "SACLoss", "IQLLoss", "CQLLoss", "MPOLoss"])
@pytest.mark.parametrize("kind", [D.Normal, rl.IndependentNormal])
def test_one_agents_action_with_two_dimensions_is_joint_or_refused(name, kind):
    def result(shape):
        torch.manual_seed(0)
        x, action = rand(2, 2, 6), rand(2, 6).tanh()
        ahead = {"observation": x[1].view(2, *shape), "reward": rand(2, 1), "done": torch.zeros(2, 1)}
        batch = TensorDict(observation=x[0].view(2, *shape), action=action.view(2, *shape), next=ahead, batch_size=[2])
        q, v = (
            TensorDictModule(Sum(len(shape)), reads, [output])
            for reads, output in ((["action"], "state_action_value"), (["observation"], "state_value"))
        )
        critics = {"A2CLoss": [v], "BCLoss": [], "IQLLoss": [q, v]}.get(name, [q])
        with FixedNoise():
            return getattr(objectives, name)(actor((), kind), *critics)(batch)

    try:
        found = result((2, 3))
    except ValueError as error:
        assert "Independent" in str(error)
        return
    # The noise repeats along the last dimension, so only what does not depend on it compares.
    names = [key for key in ("loss_objective", "loss_bc") if key in found.keys()]
    assert name in ("SACLoss", "MPOLoss") or names
    assert_close(*[[out[key] for key in names] for out in (found, result((6,)))])
    assert all(value.isfinite().all() for value in found.values())


class Sum(torch.nn.Module):
    def __init__(self, dims):
        super().__init__()
        self.dims, self.weight = dims, torch.nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, x):
        return x.flatten(-self.dims).sum(-1, True) * self.weight


@given(SIZE, st.integers(2, 3), st.sampled_from(["no agents", "one agent"]), st.booleans())
def test_an_action_mask_named_mask_in_a_group_of_one_player(rows, actions, layout, declared):
    torch.manual_seed(0)
    lead = (rows,) if layout == "no agents" else (rows, 1)
    logits, legal = rand(*lead, actions), rand(*lead, actions) > 0
    legal[..., 0], action = True, torch.zeros(lead, dtype=torch.long)
    player = TensorDict(observation=logits, mask=legal, action=action, advantage=rand(*lead, 1), batch_size=lead)
    if declared:
        trunk = TensorDictModule(lambda x: x, [("player", "observation")], ["logits"])
        reads, kind = {"logits": "logits", "mask": ("player", "mask")}, rl.MaskedCategorical
    else:
        trunk = TensorDictModule(
            lambda x, mask: x.masked_fill(~mask, -1e9), [("player", "observation"), ("player", "mask")], ["logits"]
        )
        reads, kind = ["logits"], D.Categorical
    loss = objectives.A2CLoss(rl.ProbabilisticActor(trunk, reads, [("player", "action")], distribution_class=kind))
    loss.set_group("player")
    if layout == "no agents" and not declared:
        with pytest.raises(ValueError, match='agents or legal actions.*"action_mask"'):
            loss(TensorDict(player=player, batch_size=[rows]))
        return
    expected = -(logits.masked_fill(~legal, -1e9).log_softmax(-1)[..., :1] * player["advantage"]).mean()
    assert_close(loss(TensorDict(player=player, batch_size=[rows]))["loss_objective"], expected)


@pytest.mark.parametrize("quantiles", [2, 3])
def test_a_teams_quantiles_are_not_its_agents(quantiles):
    layer = torch.nn.Linear(4, quantiles)
    critic = TensorDictModule(
        torch.nn.Sequential(torch.nn.Flatten(-2), layer), [("agents", "action")], ["state_action_value"]
    )
    loss = objectives.TQCLoss(toy.gaussian_actor("agents"), critic, num_qvalue_nets=1, top_quantiles_to_drop_per_net=0)
    loss.set_group("agents")
    batch = toy.batch("agents")
    with pytest.raises(ValueError, match="the reward has shape"):
        loss(batch)
    batch = batch.exclude(("next", "done"), ("next", "terminated")).set(("next", "reward"), torch.randn(8, 1))
    results = []
    for ended in ([False, False], [True, False]):
        batch["next", "agents", "terminated"] = torch.tensor(ended).expand(8, 2).unsqueeze(-1)
        with FixedNoise():
            results.append(loss(batch)["loss_qvalue"])
    assert_close(*results)


def test_a_critic_with_as_many_outputs_as_the_action_has_parts_is_refused_by_sac():
    critic = TensorDictModule(lambda action: action, ["action"], ["state_action_value"])
    ahead = {"observation": rand(4, 2), "reward": rand(4, 2), "done": torch.zeros(4, 1)}
    batch = TensorDict(observation=rand(4, 2), action=rand(4, 2), next=ahead, batch_size=[4])
    with pytest.raises(ValueError, match="one value for each step"):
        objectives.SACLoss(actor((), D.Normal), critic, target_entropy=-2.0)(batch)
