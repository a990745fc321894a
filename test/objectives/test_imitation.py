"""The losses that learn from demonstrations, and RND: what they learn, and their edges."""

import copy

import pytest
import torch
import torch.distributions as D
import torchrl.modules as rl
from peers import needs
from rows import ROWS
from rows.imitation import CHUNK, both_sides, bounded_actor, chunk_actor, chunks, diffusion_actor, discriminator
from support import FixedNoise, assert_same, evaluate, spoil
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.envs import ExplorationType, set_exploration_type

import rlcore
from rlcore import toy
from rlcore.objectives import ACTLoss, DiffusionBCLoss, DTLoss, GAILLoss, OnlineDTLoss, RNDLoss

NAMED = {row.name: row for row in ROWS}
MASK = ("collector", "mask")


def train(loss, batch, steps, lr=0.01):
    learner = rlcore.Learner(loss, lr=lr)
    for index in range(steps):
        learner.optimizer.param_groups[0]["lr"] = lr * (1 - index / steps)
        out = learner.step(batch())
    return out


class Causal(nn.Module):
    """Attention over the steps so far."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Linear(3, 16), nn.Linear(16, 2)
        self.places = nn.Parameter(torch.randn(6, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

    def forward(self, x):
        length = x.shape[-2]
        later = torch.ones(length, length, dtype=torch.bool).triu(1)
        return self.out(self.layer(self.embed(x) + self.places[:length], later))


# Each learns a problem with a known answer.


def test_the_discriminator_learns_the_ratio_of_the_densities():
    def batch():  # With N(1, 1) against N(-1, 1), the best is sigmoid(2 x).
        return TensorDict(
            observation=torch.randn(1024, 1) + 1, collector_observation=torch.randn(1024, 1) - 1, batch_size=[1024]
        )

    network, x = discriminator(inputs=1, reads=["observation"]), torch.linspace(-1, 1, 5)[:, None]
    train(GAILLoss(network), batch, 200, lr=0.03)
    assert_close(network.module(x), (2 * x).sigmoid(), atol=0.04, rtol=0)


def test_a_transformer_learns_to_repeat_the_first_step_of_its_context():
    def batch():
        seen = torch.randn(32, 4, 3)
        return TensorDict(observation=seen, action=seen[:, :1, :2].expand(32, 4, 2), batch_size=[32, 4])

    assert train(DTLoss(TensorDictModule(Causal(), ["observation"], ["action"])), batch, 150)["loss"] < 0.05


def test_the_online_transformer_keeps_the_target_entropy_around_the_datas_action():
    def batch():  # Its own entropy is -0.38.
        return TensorDict(observation=torch.zeros(128, 3), action=0.5 + 0.2 * torch.randn(128, 2), batch_size=[128])

    actor = rl.ProbabilisticActor(toy.gaussian_actor()[0], ["loc", "scale"], distribution_class=D.Normal)
    train(OnlineDTLoss(actor, target_entropy=1.0, alpha_init=0.5), batch, 300, lr=0.02)
    found = actor.get_dist(batch()[0])
    assert_close(found.loc, torch.full((2,), 0.5), atol=0.02, rtol=0)
    assert abs(found.entropy().sum() - 1) < 0.15


def test_a_chunk_that_follows_from_the_observation_needs_no_latent():
    def batch():
        seen = torch.randn(64, 3)
        return TensorDict({"observation": seen, CHUNK: seen[:, None, :2] * torch.linspace(0, 1, 5)[:, None]}, [64])

    out = train(ACTLoss(chunk_actor()), batch, 250)
    assert out["loss_reconstruction"] < 0.05 and out["loss_kl"] < 0.01


def test_a_diffusion_policy_learns_both_of_two_actions():
    def batch():
        action = (torch.randint(2, (256, 1)) * 2.0 - 1).expand(256, 2)
        return TensorDict(observation=torch.zeros(256, 3), action=action, batch_size=[256])

    actor = diffusion_actor(score_network=rl.MLP(6, 2, num_cells=[64, 64]), beta_start=0.02, beta_end=0.6)
    train(DiffusionBCLoss(actor), batch, 500)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        drawn = actor(batch())["action"]
    near = [((drawn - mode).abs() < 0.4).all(-1).float().mean() for mode in (-1, 1)]
    assert min(near) > 0.3 and sum(near) > 0.9


def test_a_seen_state_gets_a_smaller_error_than_a_new_one():
    def batch(place=0):
        return TensorDict({("next", "observation"): place + 0.3 * torch.randn(128, 3)}, [128])

    loss = RNDLoss(rl.MLP(3, 8, num_cells=[32]), rl.MLP(3, 8, num_cells=[32]))
    target = copy.deepcopy(loss.target_network.state_dict())
    train(loss, batch, 150)
    assert 50 * loss(batch())["loss_predictor"] < loss(batch(3))["loss_predictor"]
    assert_close(loss.target_network.state_dict(), target, rtol=0, atol=0)


# Teams


def team(name):
    """Return a loss for a group, the same for one agent, and a batch of the group's."""
    makers = {
        "GAILLoss": lambda group: [discriminator(group)],
        "DTLoss": lambda group: [toy.deterministic_actor(*group)],
        "OnlineDTLoss": lambda group: [toy.gaussian_actor(*group)],
        "ACTLoss": lambda group: [chunk_actor(group)],
        "DiffusionBCLoss": lambda group: [
            diffusion_actor(in_keys=[(*group, "observation")], out_keys=[(*group, "action")])
        ],
        "RNDLoss": lambda _: None,
    }
    row, losses = NAMED[name], []
    for group in (("agents",), ()):
        torch.manual_seed(0)
        losses.append(row.build(modules=makers[name](group), **({"update_fraction": 1.0} if name == "RNDLoss" else {})))
    losses[0].set_group("agents")
    return *losses, row.batch((4, 6))[:, :2]


@pytest.mark.parametrize("name", ["GAILLoss", "DTLoss", "OnlineDTLoss", "ACTLoss", "DiffusionBCLoss", "RNDLoss"])
def test_each_agent_of_a_group_counts_as_a_step_does(name):
    of_team, single, steps = team(name)
    weights = torch.tensor([[1, 1], [1, 0], [0, 1], [1, 1]]).bool()
    own = spoil(steps.clone(), ~weights)
    batch = TensorDict({"agents": own.exclude("next").set("mask", weights)}, [4])
    if name == "RNDLoss":  # A state counts while its agent waits, so here the user leaves it out.
        batch["next", "agents"] = own["next"].select("observation")
        batch["agents", "loss_weight"] = batch.pop(("agents", "mask")).double()
    assert_same(evaluate(of_team, batch), evaluate(single, steps.set(MASK, weights)), 1e-10)


# Networks with batch statistics, and with memory


@pytest.mark.parametrize("name", ["GAILLoss", "DiffusionBCLoss", "RNDLoss"])
def test_padding_stays_out_of_batch_norm(name):
    row = NAMED[name]
    networks = row.modules()
    for mlp in [part for network in networks for part in network.modules() if isinstance(part, rl.MLP)]:
        mlp[1] = nn.BatchNorm1d(16)
    loss, batch, real = row.build(modules=networks), row.batch()[0], torch.arange(6) < 4
    twin = copy.deepcopy(loss)
    assert_same(evaluate(loss, spoil(batch.clone(), ~real).set(MASK, real)), evaluate(twin, batch[:4]), 1e-8)
    assert_close(loss.state_dict(), twin.state_dict())


def test_a_transformer_sees_no_padding_before_its_context():
    network, batch = Causal(), toy.batch(size=(2, 6)).select("observation", "action")
    real = torch.arange(6) >= torch.tensor([[2], [0]])
    errors = [network(row["observation"][None])[0] - row["action"] for row in (batch[0, 2:], batch[1])]
    loss = DTLoss(TensorDictModule(network, ["observation"], ["action"]))
    assert_close(loss(spoil(batch, ~real).set(MASK, real))["loss"], torch.cat(errors).square().mean())


@pytest.mark.parametrize("kind", [DTLoss, OnlineDTLoss])
@pytest.mark.parametrize("masked", [False, True])
def test_a_context_within_each_entry_is_averaged_as_one_in_the_batch(kind, masked):
    actor, batch = toy.gaussian_actor(), toy.batch(size=(4, 4)).select("observation", "action")
    loss = kind(actor)
    if masked:
        loss.loss_mask_key = "counts"
        batch["counts"] = torch.rand(4, 4) < 0.6
    assert_same(evaluate(loss, TensorDict(batch.to_dict(), [4])), evaluate(loss, batch))


def test_a_transformer_reads_the_stored_actions_that_it_also_predicts():
    layer, batch = nn.Linear(2, 2), toy.batch()
    loss = DTLoss(TensorDictModule(layer, ["action"], ["action"]))
    assert_close(loss(batch)["loss"], (layer(batch["action"]) - batch["action"]).square().mean())
    loss.set_keys(action_target="later")
    assert_close(loss(batch.set("later", torch.zeros(8, 2)))["loss"], layer(batch["action"]).square().mean())


def test_the_online_transformer_takes_discrete_actions_with_a_target():
    actor, batch = toy.categorical_actor(), toy.batch(discrete=True)
    out, policy = OnlineDTLoss(actor, target_entropy=0.5)(batch), actor.get_dist(batch.clone())
    assert_close(out["loss_log_likelihood"], -policy.log_prob(batch["action"]).mean())
    assert_close(out["loss_alpha"], policy.entropy().mean() - 0.5)


# Edges


def test_a_certain_discriminator_stays_finite_and_logits_are_refused():
    network = discriminator()
    network.module[-2].bias.data.fill_(200)
    numbers, grads = evaluate(GAILLoss(network, use_grad_penalty=True), both_sides((8,)))
    assert numbers["loss"] == 110 and all(grad.isfinite().all() for grad in grads.values())
    del network.module[-1]
    with pytest.raises(ValueError, match="GAILLoss.*sigmoid"):
        GAILLoss(network)(both_sides((8,)))


def test_gail_refuses_what_it_cannot_pair():
    batch = both_sides((2, 4)).set("goal", torch.zeros(2, 4, 2))
    with pytest.raises(ValueError, match='"goal".*no version for the policy'):
        GAILLoss(discriminator(reads=["observation", "goal"]))(batch)
    with pytest.raises(ValueError, match="one form"):
        GAILLoss(discriminator())(batch.clone().set("collector_action", torch.zeros(2, 4, 1)))
    memory = TensorDictModule(Causal(), ["observation"], ["features"])
    with pytest.raises(ValueError, match="remembers"):
        GAILLoss(TensorDictSequential(memory, discriminator(inputs=2, reads=["features"])))(batch)


def test_the_penalty_is_reported_without_gradients_too():
    loss, batch = GAILLoss(discriminator(), use_grad_penalty=True), both_sides((8,))
    with FixedNoise():
        expected = loss(batch).detach()
        with torch.no_grad():
            assert_close(loss(batch).to_dict(), expected.to_dict())


def test_the_penalty_is_reported_in_inference_mode_and_for_a_single_step():
    loss, batch = GAILLoss(discriminator(), use_grad_penalty=True), both_sides((2,)).set(MASK, torch.arange(2) < 1)
    with FixedNoise():
        expected = loss(batch).detach().to_dict()
        assert_close(loss(batch[0]).to_dict(), expected)
        with torch.inference_mode():
            assert_close(loss(batch).to_dict(), expected)


def test_the_penalty_takes_one_hot_actions_as_numbers():
    loss, batch = GAILLoss(discriminator(), use_grad_penalty=True), both_sides((4,))
    batch["action"], batch["collector_action"] = torch.eye(2)[[0, 1, 1, 0]], torch.eye(2)[[1, 1, 0, 0]]
    stored = batch.clone().update(batch.select("action", "collector_action").to(torch.long))
    assert_same(evaluate(loss, stored), evaluate(loss, batch))


@pytest.mark.parametrize(
    "reads", [[("observation", "x"), ("observation", "y")], ["observation"]], ids=["leaves", "all"]
)
def test_the_discriminator_reads_nested_observations_of_both_sides(reads):
    flat, batch = discriminator(), both_sides((8,))
    nested = batch.clone()
    for key in ("observation", "collector_observation"):
        nested[key] = TensorDict(x=batch[key][:, :1], y=batch[key][:, 1:], batch_size=[8])
    joins = TensorDictModule(
        lambda x, y=None: torch.cat([x["x"], x["y"]] if y is None else [x, y], -1), reads, ["flat"]
    )
    network = TensorDictSequential(joins, TensorDictModule(flat.module, ["flat", "action"], ["d_logits"]))
    assert_close(GAILLoss(network)(nested)["loss"], GAILLoss(flat)(batch)["loss"])
    for one in (batch, nested):  # The penalty's point is then the same, whatever is drawn.
        one.update({"collector_observation": one["observation"].clone(), "collector_action": one["action"]})
    found, expected = (GAILLoss(own, use_grad_penalty=True)(data) for own, data in ((network, nested), (flat, batch)))
    assert_close(found["gp_loss"], expected["gp_loss"])


@needs("torchrl 0.15", "this comparison")
@pytest.mark.parametrize(("name", "key"), [("GAILLoss", "observation"), ("RNDLoss", ("next", "observation"))])
def test_an_encoder_outside_the_loss_gets_torchrls_gradient(name, key):
    row, grads = NAMED[name], []
    networks, batch = row.modules(), row.data((3, 6))
    for library in ("rlcore", "torchrl"):
        loss, features = row.make(copy.deepcopy(networks), library), batch[key].clone().requires_grad_()
        torch.manual_seed(1)
        grads += torch.autograd.grad(loss(batch.clone().set(key, features))[loss.out_keys[0]], features)
    assert_close(*grads)


def test_an_assigned_loss_function_takes_logits():
    network, batch = discriminator(), both_sides((8,))
    loss = GAILLoss(network)
    expected = loss(batch)["loss"]
    del network.module[-1]
    loss.loss_function = nn.BCEWithLogitsLoss(reduction="none")
    assert_close(loss(batch)["loss"], expected)
    loss.loss_function = nn.BCEWithLogitsLoss()
    with pytest.raises(ValueError, match='reduction="none"'):
        loss(batch)


@needs("torchrl 0.15", "this comparison")
@pytest.mark.parametrize("name", ["GAILLoss", "DTLoss"])
def test_positional_tensors_come_in_torchrls_order(name):
    losses = [NAMED[name].make(library=library) for library in ("rlcore", "torchrl")]
    for loss in losses:
        loss.set_keys(**{"collector_action" if name == "GAILLoss" else "action_target": "stored"})
    assert losses[0].in_keys == losses[1].in_keys


@pytest.mark.parametrize(
    ("name", "network", "role"),
    [
        ("GAILLoss", lambda: discriminator(inputs=3, reads=["observation"]), "collector_action"),
        ("OnlineDTLoss", bounded_actor, "action_pred"),
        (
            "ACTLoss",
            lambda: TensorDictModule(chunk_actor().module, ["state", CHUNK], chunk_actor().out_keys),
            "observation",
        ),
    ],
)
def test_a_named_key_that_is_nowhere_is_refused(name, network, role):
    loss = NAMED[name].build(modules=[network()])
    loss.set_keys(**{role: "nowhere"})
    with pytest.raises((KeyError, ValueError), match=f'{name}.*"nowhere"'):
        loss(NAMED[name].batch().set("state", torch.zeros(3, 6, 3).double()))


def test_the_target_entropy_is_known_when_the_target_has_a_key_of_its_own():
    loss = OnlineDTLoss(bounded_actor())
    loss.set_keys(action_target="action_cat")
    assert loss.target_entropy == -2
    loss.samples_mc_entropy = 0
    with pytest.raises(ValueError, match="samples_mc_entropy is 0"):
        loss(toy.batch().rename_key_("action", "action_cat"))


def test_the_entropy_of_one_hot_actions_is_exact_with_its_gradient():
    layer, batch = nn.Linear(3, 4), toy.batch().set("action", torch.eye(4).long().repeat(2, 1))
    trunk = TensorDictModule(layer, ["observation"], ["logits"])
    loss = OnlineDTLoss(rl.ProbabilisticActor(trunk, ["logits"], distribution_class=rl.OneHotCategorical))
    found, expected = -loss(batch)["loss_entropy"], D.Categorical(logits=layer(batch["observation"])).entropy().mean()
    assert_close(*[(one, torch.autograd.grad(one, layer.weight)) for one in (found, expected)])


def test_the_transformer_takes_one_number_in_either_shape_and_refuses_an_index():
    layer, batch = nn.Sequential(nn.Linear(3, 1), nn.Flatten(0)), toy.batch().set("action", torch.ones(8, 1))
    found = DTLoss(TensorDictModule(layer, ["observation"], ["action"]))(batch)["loss"]
    assert_close(found, (layer(batch["observation"]) - 1).square().mean())
    with pytest.raises(ValueError, match="DTLoss.*int64, which has no gradient"):
        DTLoss(toy.categorical_actor())(toy.batch(discrete=True))


def test_a_diffusion_policy_clones_the_action_and_not_its_own_stored_output():
    actor, batch = diffusion_actor(out_keys=["own"]), toy.batch()
    expected = evaluate(DiffusionBCLoss(diffusion_actor(score_network=actor.module.score_network)), batch)
    assert_same(evaluate(DiffusionBCLoss(actor), batch.set("own", torch.zeros(8, 2))), expected)


def test_weights_for_a_chunks_steps_weigh_those_steps():
    actor, batch, weights = chunk_actor(), chunks((4,)), torch.rand(4, 5)
    with FixedNoise():
        errors = (actor.module(batch["observation"], batch[CHUNK])[0] - batch[CHUNK]).abs().mean(-1)
        found = ACTLoss(actor)(batch.set("loss_weight", weights))["loss_reconstruction"]
    assert_close(found, (weights * errors).sum() / weights.sum())
    assert ACTLoss(actor)(chunks((1,))[0])["loss_act"].dtype is torch.float32


def test_the_chunk_actor_gets_a_nested_observation_and_one_that_is_the_teams():
    plain, batch = chunk_actor(), chunks((4, 2))
    batch["observation"] = batch["observation"][:, :1].expand(4, 2, 3)
    expected = evaluate(ACTLoss(plain), batch)
    loss = ACTLoss(TensorDictModule(plain.module, [("observation", "state"), "action_chunk"], plain.out_keys))
    loss.set_keys(observation="seen")
    assert_same(evaluate(loss, batch.clone().rename_key_("observation", ("seen", "state"))), expected)
    keys = chunk_actor(("agents",))
    loss = ACTLoss(TensorDictModule(plain.module, ["observation", keys.in_keys[1]], keys.out_keys))
    loss.set_group("agents")
    team = TensorDict(observation=batch["observation"], agents=batch.clone(), batch_size=[4])
    assert_same(evaluate(loss, team.set(("agents", "observation"), torch.zeros(4, 2, 3))), expected)


def test_the_padded_end_of_a_chunk_does_not_count():
    actor, batch = chunk_actor(), chunks((4,))
    loss, real = ACTLoss(actor, reduction="none"), torch.arange(5) < torch.tensor([[5], [3], [1], [0]])
    loss.loss_mask_key = "real"
    with FixedNoise():
        errors = (actor.module(batch["observation"], batch[CHUNK])[0] - batch[CHUNK]).abs()
        found = loss(batch.set("real", real))["loss_reconstruction"]
    assert_close(found, torch.stack([errors[0].mean(), errors[1, :3].mean(), errors[2, :1].mean(), torch.zeros(())]))


def test_the_chunk_actor_gets_the_entries_that_the_keys_name():
    loss, batch = ACTLoss(chunk_actor()), chunks((4,))
    expected = evaluate(loss, batch)
    loss.set_keys(observation="state", action_chunk="moves")
    moved = batch.clone().rename_key_("observation", "state").rename_key_(CHUNK, "moves")
    assert_same(evaluate(loss, moved.set("observation", torch.zeros(4, 3))), expected)
    with pytest.raises(ValueError, match=r"\[..., steps, action\]"):
        loss(moved.set("moves", torch.zeros(4, 10)))


def test_rnd_takes_pixels_and_leaves_out_a_next_observation_that_is_unknown():
    predictor, target = nn.Linear(3, 4), nn.Linear(3, 4)
    loss, seen = RNDLoss(predictor, target, update_fraction=1.0), torch.randint(256, (4, 3), dtype=torch.uint8)
    errors = (predictor(seen.float()) - target(seen.float())).square()
    assert_close(loss(TensorDict({("next", "observation"): seen}, [4]))["loss_predictor"], errors.mean())
    compact = TensorDict({"observation": seen.float(), ("next", "done"): torch.zeros(4, 1).bool()}, [4])
    assert_close(
        loss(compact.set(("collector", "traj_ids"), torch.zeros(4).long()))["loss_predictor"], errors[1:].mean()
    )
    with pytest.raises(ValueError, match="shares parameters"):
        RNDLoss(predictor, predictor)
    with pytest.raises(ValueError, match="update_fraction"):
        RNDLoss(predictor, target, update_fraction=25)
    assert RNDLoss(predictor, target, update_fraction=0)(toy.batch())["loss_predictor"] == 0
