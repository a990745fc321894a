"""What is particular to transitive RL: its records, their masks, and the distances that it learns."""

import copy

import pytest
import torch
import torchrl.objectives as peer
from peers import needs
from row import cast
from rows.goals import goal_actor, goal_critic, triplets
from support import assert_same, evaluate, spoil
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import data as buffers
from torchrl import modules as rl

from rlcore import Learner
from rlcore.objectives import SoftUpdate
from rlcore.objectives.imitation.transitive_q import TransitiveQLoss

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater", "ignore:No target network updater")
sampled = needs("torchrl 0.15", "SubgoalTriplet")
EXACT = 1e-10


def build(group=None, **options):
    loss = TransitiveQLoss(goal_actor(group=group), goal_critic(group=group), **options).double()
    if group:
        loss.set_group(group)
    return loss


def records(group=None):
    return cast(triplets((6, 4), group), torch.float64)


def buffer_of(steps, anchors, **options):
    unit = buffers.replay_buffers.SubgoalTriplet(**options)
    storage = buffers.LazyTensorStorage(len(steps))
    buffer = buffers.TensorDictReplayBuffer(storage=storage, batch_size=anchors, sample_unit=unit)
    buffer.extend(steps)
    return buffer


class Table(nn.Module):
    """Numbers for each state and goal."""

    def __init__(self, states, outputs):
        super().__init__()
        self.entries = nn.Parameter(torch.zeros(states, states, outputs))

    def forward(self, state, goal, *_):
        return self.entries[state, goal]


@sampled
def test_it_learns_the_distances_of_a_corridor_and_the_way_to_each_goal():
    """One episode walks right through eight states, and one left. Only single steps have an exact target."""
    states, last = torch.cat([torch.arange(8), torch.arange(8).flip(0)]), torch.arange(16)[:, None] % 8 == 7
    action = torch.tensor([[0.5], [-0.5]]).repeat_interleave(8, 0)
    steps = TensorDict({"observation": states, "action": action, ("next", "done"): last}, [16])
    buffer, way, table = buffer_of(steps, 256, goal_discount=None), Table(8, 1), Table(8, 1)
    trunk = TensorDictModule(way, ["observation", "goal"], ["loc"])
    actor = rl.ProbabilisticActor(
        trunk, ["loc"], distribution_class=rl.IndependentNormal, distribution_kwargs={"scale": torch.ones(1)}
    )
    critic = TensorDictModule(table, ["observation", "goal", "action"], ["state_action_value"])
    loss = TransitiveQLoss(actor, critic, discount=0.8, num_qvalue_nets=1)
    learner = Learner(loss, lr=0.05, target_updater=SoftUpdate(loss, tau=0.5))
    for _ in range(150):
        learner.step(buffer.sample())
    ahead = torch.arange(8) - torch.arange(8)[:, None]
    learnt = table.entries.detach()[..., 0].sigmoid().log() / loss.log_discount
    assert (learnt - ahead.abs())[ahead != 0].abs().max() < 0.25
    assert (way.entries.detach()[..., 0] - 0.5 * ahead.sign()).abs().max() < 0.05


@sampled
def test_a_sample_gives_torchrls_numbers_flat_or_in_fours():
    steps = triplets((10, 4)).reshape(-1).exclude("step_offset")
    steps["next", "done"] = torch.isin(torch.arange(40), torch.tensor([14, 15, 16, 17, 39]))[:, None]
    flat, modules = buffer_of(steps, 64, goal_discount=0.8).sample(), (goal_actor(), goal_critic())
    assert not flat["validity_mask"].all()  # Three episodes have a single record.
    theirs = peer.TransitiveQLoss(*copy.deepcopy(modules), distance_weight=0.5)
    ours = TransitiveQLoss(*modules, distance_weight=0.5)
    ours.load_state_dict(theirs.state_dict())
    SoftUpdate(ours, tau=0.1)
    expected = theirs(flat.clone()).to_dict()
    for batch in (flat, flat.unflatten(0, (64, 4)), flat.reshape(4, 16, 4)):
        assert_close(ours(batch).to_dict(), expected)
        assert ours.check(batch, verbose=False) == []
    assert_close(ours.qvalue_loss(flat), theirs.qvalue_loss(flat.reshape(64, 4)))
    assert_close(ours.actor_loss(flat), theirs.actor_loss(flat.reshape(64, 4)))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("key", "record"), [("validity_mask", 0), ("own", 0), *((("collector", "mask"), record) for record in range(4))]
)
def test_four_records_count_in_nothing_if_the_anchor_is_invalid_or_one_is_padding(key, record, flat):
    loss, batch, real = build(), records(), torch.ones(6, 4, dtype=torch.bool)
    expected, real[0, record] = evaluate(loss, batch[1:]), False
    spoil(batch, ~real).set(key, real.to(torch.uint8).unsqueeze(-1))
    if key == "own":
        loss.loss_mask_key = key
    assert_same(evaluate(loss, batch.reshape(-1) if flat else batch), expected, EXACT)


def test_a_named_mask_is_needed_and_none_reads_no_mask():
    loss, batch = build(), records()
    expected, loss.loss_mask_key = evaluate(loss, batch), None
    assert_same(evaluate(loss, batch.set("validity_mask", torch.zeros(6, 4, dtype=torch.bool))), expected, EXACT)
    loss.loss_mask_key = "own"
    with pytest.raises(KeyError, match='no "own"'):
        loss(batch)


def test_an_agent_that_is_absent_from_a_record_counts_in_nothing():
    team, batch = build("agents"), records("agents")
    alone = build()
    alone.load_state_dict(team.state_dict())
    expected = evaluate(alone, batch["agents"][..., 0].set("step_offset", batch["step_offset"]))
    present = torch.ones(6, 4, 2, dtype=torch.bool)
    present[torch.arange(6), torch.arange(6) % 4, 1] = False
    batch["agents", "observation"][~present] = torch.nan
    assert_same(evaluate(team, batch.set(("agents", "mask"), present)), expected, EXACT)


def test_other_keys_nested_goals_and_a_call_with_keywords():
    loss, batch = build(), records()
    expected = evaluate(loss, batch)
    assert_close(
        loss(**batch.exclude("position").to_dict())[:2], (expected[0]["loss_qvalue"], expected[0]["loss_actor"])
    )
    for network in (loss.actor_network, *loss.actor_network.modules(), loss.qvalue_network):
        if hasattr(network, "in_keys"):
            network.in_keys = [("aim", "place") if key == "goal" else key for key in network.in_keys]
    batch["reached", "place"] = batch["observation"]
    batch["gap"] = batch.pop("step_offset").double().unsqueeze(-1)
    loss.set_keys(goal="aim", achieved_goal="reached", policy_goal="reached", step_offset="gap")
    assert_same(evaluate(loss, batch), expected, EXACT)


def test_a_recurrent_critic_resumes_each_record_from_its_own_state():
    memory = rl.GRUModule(3, 3, in_keys=["observation", "h"], out_keys=["observation", ("next", "h")])
    critic = TensorDictSequential(memory, goal_critic())
    loss, batch = TransitiveQLoss(goal_actor(), critic, num_qvalue_nets=1), triplets((6, 4))
    batch["h"], batch["is_init"] = torch.randn(6, 4, 1, 3), torch.zeros(6, 4, 1, dtype=torch.bool)
    acted = critic(batch[:, 0].clone().set("goal", batch["observation"][:, 2]))
    assert_close(loss(batch)["q_mean"], acted["state_action_value"].sigmoid().mean())


def test_a_very_far_goal_keeps_its_weight():
    """Each half is worth exp(-100), and float32 has no room for their product."""
    critic = goal_critic()
    nn.init.zeros_(critic.module[-1].weight), nn.init.constant_(critic.module[-1].bias, -100)
    loss = TransitiveQLoss(goal_actor(), critic, distance_weight=1.0, discount=0.5)
    nn.init.constant_(critic.module[-1].bias, 0)
    loss.qvalue_network_others[0].load_state_dict(critic.state_dict())
    log_two = torch.tensor(2.0).log()
    assert_close(loss(triplets((1, 4)))["loss_qvalue"], 0.3 * log_two / (1 + 200 / log_two), rtol=1e-5, atol=0)


def test_a_list_sets_the_number_of_critics():
    loss = TransitiveQLoss(goal_actor(), [goal_critic() for _ in range(3)], oracle_qvalue_network=goal_critic())
    assert (loss.num_qvalue_nets, len(loss.oracle_qvalue_network_others), loss.use_oracle) == (3, 2, True)
    with pytest.raises(ValueError, match="oracle_qvalue_network has 1 module"):
        TransitiveQLoss(goal_actor(), goal_critic(), oracle_qvalue_network=[goal_critic()])
    with pytest.raises(ValueError, match="has 1 module.*num_qvalue_nets is 3"):
        TransitiveQLoss(goal_actor(), [goal_critic()], num_qvalue_nets=3)


def test_an_override_in_torchrls_style_gets_the_records():
    class Doubled(TransitiveQLoss):
        def actor_loss(self, tensordict):
            assert tensordict.shape == (6, 4)
            loss, statistics = super().actor_loss(tensordict)
            return 2 * loss, statistics

    modules, batch = (goal_actor(), goal_critic()), triplets((6, 4)).reshape(-1)
    batch["validity_mask"] = torch.arange(24) >= 4
    plain, doubled = (kind(*modules, num_qvalue_nets=1)(batch)["loss_actor"] for kind in (TransitiveQLoss, Doubled))
    assert_close(doubled, 2 * plain)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda loss, batch: batch.reshape(3, 8), r"size \[3, 8\].*SubgoalTriplet"),
        (lambda loss, batch: batch.reshape(-1)[:6], r"size \[6\].*SubgoalTriplet"),
        (lambda loss, batch: batch.reshape(-1)[1:21], '"step_offset" does not rise'),
        (lambda loss, batch: batch[:, [0, 2, 1, 3]], '"step_offset" does not rise'),
        (lambda loss, batch: batch.set("step_offset", torch.zeros(6, 4, 2)), "one number for each record"),
        (lambda loss, batch: loss.set_keys(goal="aim"), 'does not read "aim"'),
        (lambda loss, batch: loss.set_keys(policy_goal="position"), "pass an oracle_qvalue_network"),
        (lambda loss, batch: setattr(loss, "discount", 1.0), r"discount is outside \(0, 1\)"),
        (lambda loss, batch: setattr(loss, "actor_action", "mean"), "actor_action is 'mean'"),
    ],
)
def test_what_cannot_work_is_named(change, message):
    loss, batch = build(), records()
    changed = change(loss, batch)
    with pytest.raises(ValueError, match=f"TransitiveQLoss.*{message}"):
        loss(batch if changed is None else changed)


def test_a_discrete_policy_and_options_out_of_range_are_refused():
    trunk = TensorDictModule(rl.MLP(6, 2, num_cells=[]), ["observation", "goal"], ["logits"])
    actor = rl.ProbabilisticActor(trunk, ["logits"], distribution_class=rl.OneHotCategorical)
    with pytest.raises(ValueError, match="no gradient passes through the policy's actions"):
        TransitiveQLoss(actor, goal_critic())(triplets((6, 4)))
    for options in ({"discount": 1.0}, {"expectile": 0.0}):
        with pytest.raises(ValueError, match=r"Pass values in \(0, 1\)"):
            build(**options)


def test_the_mode_is_the_most_likely_action_and_not_the_mean():
    actor, batch = goal_actor(kind=rl.TruncatedNormal), triplets((6, 4))
    anchors = batch[:, 0].set("goal", batch["observation"][:, 3])
    expected = (actor.get_dist(anchors).mode - anchors["action"]).square().mean()
    assert_close(TransitiveQLoss(actor, goal_critic())(batch)["bc_mse"], expected)


def test_the_action_is_the_one_that_the_critic_reads():
    actor, critic, batch = goal_actor(), goal_critic(), triplets((6, 4))
    expected = evaluate(TransitiveQLoss(actor, critic, num_qvalue_nets=1), batch)[0]
    other = rl.ProbabilisticActor(actor[0], ["loc", "scale"], ["own"], distribution_class=rl.IndependentNormal)
    batch["own"] = torch.zeros(6, 4, 2)
    assert_close(evaluate(TransitiveQLoss(other, critic, num_qvalue_nets=1), batch)[0], expected)
    critic.in_keys, batch["own"] = ["observation", "goal", "own"], batch.pop("action")
    assert_close(evaluate(TransitiveQLoss(other, critic, num_qvalue_nets=1), batch)[0], expected)
