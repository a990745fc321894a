"""What the one-step world model, PILCO's cost and TD-MPC2 learn, and their own edge cases."""

import copy
from types import SimpleNamespace

import pytest
import torch
from rows.world_models import ALL_TERMS, beliefs, layer, one_step_model, sequences, tdmpc2_networks
from support import FixedNoise, Opaque, assert_same, evaluate
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from training.twins import Twins, traced  # noqa: F401

from rlcore import CombinedLoss, Learner, toy
from rlcore.objectives import HardUpdate, SoftUpdate
from rlcore.objectives.world_models.pilco import ExponentialQuadraticCost
from rlcore.objectives.world_models.tdmpc2 import TdMpc2Loss
from rlcore.objectives.world_models.world_model_loss import WorldModelLoss

MASK = ("collector", "mask")


class Joined(nn.Linear):
    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


class Normalised(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x.reshape(-1, x.shape[-1])).view(x.shape)


def padded(batch, real):
    batch = batch.clone()
    for value in batch.values(True, True):
        value[~real] = torch.nan if value.is_floating_point() else True
    return batch.set(MASK, real)


def test_a_world_model_learns_linear_dynamics_and_rewards():
    dynamics, reward = Joined(5, 3), Joined(5, 1)
    model = TensorDictSequential(
        TensorDictModule(dynamics, ["observation", "action"], ["predicted_latent"]),
        TensorDictModule(reward, ["observation", "action"], [("next", "reward")]),
    )
    loss, truth, batch = WorldModelLoss(model, losses=["reward", "latent"]), torch.randn(4, 5), toy.batch(size=(64,))
    loss.set_keys(target_latent=("next", "observation"))
    result = torch.cat([batch["observation"], batch["action"]], -1) @ truth.T
    batch["next", "observation"], batch["next", "reward"] = result.split([3, 1], -1)
    learner = Learner(loss, lr=0.1)
    for _ in range(200):
        learner.step(batch)
    assert_close(torch.cat([dynamics.weight, reward.weight]), truth, atol=0.01, rtol=0)


def test_a_world_model_sees_the_truth_only_under_its_other_name():
    model, batch, seen = one_step_model(), sequences(), []
    model.register_forward_pre_hook(lambda _, given: seen.append(given[0]["next"].clone()))
    WorldModelLoss(model, losses=ALL_TERMS)(batch)
    assert set(seen[0].keys()) == {"observation", "true_reward", "true_done", "true_terminated"}
    assert torch.equal(seen[0]["true_reward"], batch["next", "reward"])


@pytest.mark.parametrize(("key", "share"), [("done", 0.5), ("terminated", 0.25)])
def test_the_other_flags_imply_done_and_nothing_else(key, share):
    loss = WorldModelLoss(TensorDictModule(lambda x: 0 * x[:, 0], ["observation"], [("next", key)]), losses=["done"])
    loss.set_keys(done=key)
    batch = toy.batch(size=(4,))
    batch["next", "terminated"], batch["next", "truncated"] = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0]]).byte()
    assert loss(batch)["loss_done"] == share


def test_a_stored_target_latent_gets_no_gradient():
    model, batch = layer(3, 3, ["observation"], "predicted_latent"), toy.batch()
    batch["target_latent"] = model.module(batch["next", "observation"])
    loss = WorldModelLoss(model, losses=["latent"])
    assert_same(evaluate(loss, batch), evaluate(loss, batch.detach()))


@pytest.mark.parametrize("lacks", ["a terminal state", "every next observation"])
def test_an_unknown_next_observation_is_no_latent_target(lacks):
    loss, batch = WorldModelLoss(one_step_model(), losses=["reward", "latent"]), sequences((1, 4))
    expected = loss(batch)["loss_reward"], loss(batch[:, :3])["loss_latent"]
    if lacks == "a terminal state":
        batch["next", "observation"][0, -1, 0] = torch.inf
    else:
        batch = batch.exclude(("next", "observation")).refine_names(None, "time")
    found, grads = evaluate(loss, batch)
    assert_close((found["loss_reward"], found["loss_latent"]), expected)
    assert all(grad.isfinite().all() for grad in grads.values())


def test_padding_stays_out_of_a_world_models_batch_statistics():
    loss = WorldModelLoss(one_step_model(norm_class=Normalised, norm_kwargs={"num_features": 8}), losses=ALL_TERMS)
    twin, batch = copy.deepcopy(loss), sequences((2, 4))
    assert_same(evaluate(loss, padded(batch, torch.arange(4).expand(2, 4) < 3)), evaluate(twin, batch[:, :3]))
    assert_close(loss.state_dict(), twin.state_dict())


def test_a_teams_reward_and_flag_are_each_agents_and_absent_agents_count_in_nothing():
    loss, batch = WorldModelLoss(one_step_model(("agents",)), losses=ALL_TERMS), sequences((2, 2), "agents")
    loss.set_group("agents")
    batch["next", "reward"] = batch.pop(("next", "agents", "reward"))[:, :, 0]
    alone = WorldModelLoss(one_step_model(), losses=ALL_TERMS)
    alone.load_state_dict(loss.state_dict())
    first = batch.exclude("agents", ("next", "agents")).update(batch["agents"][:, :, 0])
    first["next", "observation"] = batch["next", "agents", "observation"][:, :, 0]
    batch["agents", "loss_weight"] = torch.tensor([1.0, 0.0]).expand(2, 2, 2)
    batch["agents", "observation"][:, :, 1] = torch.nan
    assert_same(evaluate(loss, batch), evaluate(alone, first))


def test_a_world_model_needs_flags_only_to_predict_them():
    loss, batch = WorldModelLoss(one_step_model(), losses=["reward", "latent"]), toy.batch()
    expected = evaluate(loss, batch)
    with Opaque():
        assert_same(evaluate(loss, batch.exclude(("next", "done"), ("next", "terminated"))), expected)


def test_a_world_model_may_be_a_plain_module_or_return_its_outputs_alone():
    model, batch = one_step_model(), sequences()
    expected = WorldModelLoss(model, losses=ALL_TERMS)(batch).to_dict()
    batch["predicted_latent"] = torch.zeros(8, 3, 4)
    for other in (nn.Sequential(model), TensorDictSequential(*model, inplace=False)):
        assert_close(WorldModelLoss(other, losses=ALL_TERMS)(batch).to_dict(), expected)
    with pytest.raises(KeyError, match='does not write "predicted_latent"'):
        WorldModelLoss(nn.Sequential(model[1]), losses=["latent"])(batch)


def test_a_world_models_errors_name_the_fix():
    with pytest.raises(ValueError, match="WorldModelLoss: an entry of losses is 'rewards'. Did you mean 'reward'"):
        WorldModelLoss(one_step_model(), losses=["rewards"])
    with pytest.raises(ValueError, match="losses is empty"):
        WorldModelLoss(one_step_model(), losses=[])
    with pytest.raises(KeyError, match=r'does not write \("next", "reward"\).*set_keys\(reward='):
        WorldModelLoss(layer(3, 1, ["observation"], "guess"))(toy.batch())
    with pytest.raises(KeyError, match='does not write "predicted_latent"'):
        stale = toy.batch().set("predicted_latent", torch.ones(8, 1))
        WorldModelLoss(layer(3, 1, ["observation"], "target_latent"), losses=["latent"])(stale)
    with pytest.raises(KeyError, match='no "target_latent" in the batch'):
        WorldModelLoss(layer(3, 1, ["observation"], "predicted_latent"), losses=["latent"])(toy.batch())
    with pytest.raises(KeyError, match='WorldModelLoss: no "action" in the batch'):
        WorldModelLoss(one_step_model())(toy.batch().exclude("action"))
    with pytest.raises(ValueError, match=r"prediction has shape \[8, 8\] and its target has shape \[8\]"):
        WorldModelLoss(layer(3, 8, ["observation"], ("next", "reward")))(toy.batch())


def test_the_cost_finds_the_controller_that_cancels_the_uncertainty():
    """After ``x + gain x + bias`` the state is the target, for sure, at a gain of -1."""
    target, start = torch.tensor([1.0, -0.5]), beliefs((4,), 2)["observation"]
    gain, bias = torch.zeros(2, 2, requires_grad=True), torch.zeros(2, requires_grad=True)
    cost, optimizer = ExponentialQuadraticCost(target), torch.optim.Adam([gain, bias], 0.05)
    for _ in range(200):
        closed = torch.eye(2) + gain
        state = {"mean": start["mean"] @ closed.T + bias, "var": closed @ start["var"] @ closed.T}
        optimizer.zero_grad()
        cost.total(cost(TensorDict({"observation": state}, [4]))).backward()
        optimizer.step()
    assert_close((gain, bias), (-torch.eye(2), target), atol=0.01, rtol=0)


def test_the_cost_follows_its_keys_and_its_group():
    cost, batch = ExponentialQuadraticCost(reduction="none"), beliefs((3, 3))
    expected = cost(batch)
    assert expected.batch_size == (3, 3)
    cost.set_keys(loss_cost=("costs", "state"))
    cost.set_group("agents")
    out = cost(TensorDict({"agents": batch}, [3]))
    assert_close((out["costs", "state"], cost.total(out)), (expected["loss_cost"], expected["loss_cost"].mean()))


def test_the_cost_goes_by_its_entries_and_not_by_the_batch_size():
    cost, batch = ExponentialQuadraticCost(reduction="none"), beliefs((3,))
    expected, state = cost(batch), batch["observation"]
    assert_close(cost(observation_mean=state["mean"], observation_var=state["var"]), expected["loss_cost"])
    assert cost(TensorDict(batch.to_dict())).batch_size == (3,)


def test_a_small_cost_keeps_its_digits_under_autocast():
    batch = TensorDict({"observation": {"mean": torch.full((1, 1), 1.001e-4), "var": torch.zeros(1, 1, 1)}}, [1])
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ExponentialQuadraticCost()(batch)["loss_cost"], torch.tensor(1.001e-4**2 / 2), rtol=1e-5, atol=0)


def test_the_cost_refuses_what_would_broadcast_or_is_no_distance():
    with pytest.raises(ValueError, match="diag_embed"):
        ExponentialQuadraticCost()(beliefs((3,)).set(("observation", "var"), torch.ones(3, 3)))
    with pytest.raises(ValueError, match=r"target has shape \[3, 3\]"):
        ExponentialQuadraticCost(torch.ones(3, 3))(beliefs((3, 3)))
    with pytest.raises(ValueError, match="the state has 3 numbers"):
        ExponentialQuadraticCost(weights=torch.eye(2))(beliefs())
    with pytest.raises(ValueError, match="square matrix"):
        ExponentialQuadraticCost(weights=torch.ones(3))
    with pytest.raises(ValueError, match="eigenvalue -1"):
        ExponentialQuadraticCost(weights=torch.tensor([1.0, -1.0]).diag())


def test_the_cost_loads_torchrls_empty_state():
    assert not ExponentialQuadraticCost().load_state_dict({}).missing_keys


def test_tdmpc2_learns_the_best_action_and_its_value():
    """The state flips between -1 and 1. Half of it is the action that earns 1, so with a discount of 0.5 Q is 2."""
    model, prior, ensemble = tdmpc2_networks(1, 1, width=32, spread=0.0, bins=101)
    loss = TdMpc2Loss(model, prior, ensemble, horizon=2, discount=0.5, consistency_coef=1.0, value_coef=1.0)
    learner = Learner(loss, lr={"actor": 3e-3, "default": 1e-2}, target_updater=SoftUpdate(loss, tau=0.2))
    state = torch.tensor([[-1.0, 1.0], [1.0, -1.0]]).repeat(32, 1).unsqueeze(-1)
    for _ in range(300):
        action = torch.rand(64, 2, 1) * 2 - 1
        ahead = {"observation": -state, "reward": 1 - (action - state / 2) ** 2, "terminated": torch.zeros(64, 2, 1)}
        learner.step(TensorDict({"observation": state, "action": action, "next": ahead}, [64, 2]))
    data = prior(model.encode(TensorDict({"observation": state[0]}, [2])))
    assert_close(data["mean"], state[0] / 2, atol=0.15, rtol=0)
    value = ensemble.reduce(data.set("action", state[0] / 2), reduction="avg")["q_value"]
    assert_close(value, torch.full((2, 1), 2.0), atol=0.15, rtol=0)


@pytest.fixture(scope="module")
def built():
    torch.manual_seed(0)
    return tdmpc2_networks()


@pytest.fixture
def loss(built):
    return TdMpc2Loss(*copy.deepcopy(built), scale_tau=0.5, entropy_coef=0.1)


def test_torchrls_own_stepper_trains_tdmpc2_as_it_trains_torchrls():
    networks, batch, results = tdmpc2_networks(dropout=0.1), sequences(), []
    from torchrl.objectives import TdMpc2Loss as Peer
    from torchrl.trainers.algorithms import TdMpc2OptimizationStepper

    for kind in (Peer, TdMpc2Loss):
        model, prior, ensemble = own = copy.deepcopy(networks)
        loss = kind(*own, scale_tau=0.3, entropy_coef=0.1)
        optimizers = [
            torch.optim.SGD(x, 0.1) for x in ([*model.parameters(), *ensemble.parameters()], prior.parameters())
        ]
        stepper = TdMpc2OptimizationStepper(loss, *optimizers, target_tau=0.2)
        trainer = SimpleNamespace(loss_module=loss, clip_norm=20.0, clip_grad_norm=True)
        torch.manual_seed(1)
        metrics = [stepper.step(trainer, batch).to_dict() for _ in range(3)]
        results.append((metrics, [network.state_dict() for network in own], loss.scale.value))
    assert loss.pi_scale > 1
    assert_close(*results, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("inside", [False, True], ids=["alone", "combined"])
def test_a_learner_trains_the_policy_prior_and_moves_the_ensembles_targets(loss, inside):
    assert loss.check(toy.batch(size=(8, 3)), verbose=False) == [] and not loss.with_actor
    learner, ensemble = Learner(CombinedLoss({"plan": loss}) if inside else loss, lr=0.1), loss.q_ensemble
    before, targets = copy.deepcopy(loss), ensemble.target_q_params.data.clone()
    learner.step(sequences())
    assert not any(map(torch.equal, loss.parameters(), before.parameters()))
    assert_close(ensemble.target_q_params.data.to_dict(), targets.lerp(ensemble.q_params.data, 0.005).to_dict())


def test_a_compiled_learner_draws_the_ensembles_dropout_as_an_eager_one_does(traced):  # noqa: F811
    twins = Twins(lambda: TdMpc2Loss(*tdmpc2_networks(dropout=0.1)).double())
    assert not twins.run(lambda: sequences().apply(lambda x: x.double() if x.is_floating_point() else x), steps=3)
    assert twins.counts["compiled"]


def test_an_updater_follows_an_ensemble_that_is_converted_or_replaced(loss, built):
    updater = HardUpdate(loss, value_network_update_interval=1)
    loss.q_ensemble = copy.deepcopy(built[2])
    loss.double()
    updater.step()
    assert_close(loss.q_ensemble.target_q_params.data.to_dict(), built[2].q_params.data.double().to_dict())


def test_the_actors_term_and_the_models_train_different_networks(loss):
    total, parts = loss.model_loss(sequences())
    loss.actor_loss_from_latents(parts["actor_latents"])[0].backward()
    assert {name.partition(".")[0] for name, p in loss.named_parameters() if p.grad is not None} == {"policy_prior"}
    loss.zero_grad()
    total.backward()
    assert all(p.grad is None for p in loss.policy_prior.parameters())


def test_the_scale_moves_only_in_training_and_on_steps_that_count(loss):
    latents = 5 * torch.randn(16, 4, 8)
    with torch.no_grad():
        loss.actor_loss_from_latents(latents)
    loss.eval().actor_loss_from_latents(latents)
    loss.train().actor_loss_from_latents(latents * torch.nan)
    nothing, _ = loss.actor_loss_from_latents(torch.full_like(latents, torch.inf))
    assert loss.pi_scale == 1 and nothing == 0
    assert_close(loss.scale(torch.arange(101.0), update=True)[-1], torch.tensor(100 / 45.5))
    loss.scale.value = torch.tensor([4.0])
    loss.reset()  # As in TorchRL, a loop may call this between batches.
    assert loss.pi_scale == 4


@pytest.mark.parametrize("cut", ["done", "truncated", "traj_ids", "steps_to_next_obs"])
def test_a_rollout_begins_anew_after_a_cut(loss, cut):
    batch, at_first = toy.batch(size=(2, 3)), torch.tensor([1, 0, 0]).expand(2, 3)
    key = {"traj_ids": ("collector", cut), "steps_to_next_obs": cut}.get(cut, ("next", cut))
    batch[key] = at_first + (cut == "steps_to_next_obs")
    apart = torch.cat([padded(batch, at_first == 1), padded(batch, at_first == 0)])
    assert_same(evaluate(loss, batch), evaluate(loss, apart))


def test_padding_on_either_side_gives_the_shorter_sequences_result(loss):
    loss.with_actor, batch = True, sequences((6, 2))
    short = copy.deepcopy(loss)
    short.horizon = 2
    expected = evaluate(short, batch)
    for places, real in (([0, 1, 1], [True, True, False]), ([0, 0, 1], [False, True, True])):
        loss.pi_scale = 1.0
        assert_same(evaluate(loss, padded(batch[:, places], torch.tensor(real).expand(6, 3))), expected)


def test_padded_sequences_stay_out_of_the_encoders_batch_statistics(loss):
    loss.world_model.encoder.module[1], batch = Normalised(8), sequences()
    twin = copy.deepcopy(loss)
    assert_same(evaluate(loss, padded(batch, torch.arange(8)[:, None].expand(8, 3) < 5)), evaluate(twin, batch[:5]))
    assert_close(loss.state_dict(), twin.state_dict())


def test_a_weight_of_two_is_a_repeated_sequence(loss):
    loss.with_actor, batch = True, sequences((3, 3))
    repeated = evaluate(loss.eval(), batch[[0, 0, 1]])
    batch["loss_weight"] = torch.tensor([2.0, 1.0, 0.0])[:, None].expand(3, 3)
    batch["observation"][2] = torch.nan
    weighted, grads = evaluate(loss, batch)
    assert_same(({name: x for name, x in weighted.items() if name.startswith("loss")}, grads), repeated)


@pytest.mark.parametrize("lacks", ["a terminal state", "every next observation"])
def test_an_unknown_next_observation_is_left_out_of_the_consistency_alone(loss, lacks):
    batch = sequences((1, 3))
    expected = evaluate(loss, batch)[0]
    expected["loss_consistency"] = loss(padded(batch, torch.tensor([[True, True, False]])))["loss_consistency"]
    if lacks == "a terminal state":
        batch["next", "observation"][0, -1] = torch.nan
    else:
        batch = batch.exclude(("next", "observation")).refine_names(None, "time")
    found, grads = evaluate(loss, batch)
    assert_close(found, expected)
    assert all(grad.isfinite().all() for grad in grads.values())


def test_time_may_come_first_and_values_may_be_hidden(loss):
    loss.with_actor, batch = True, sequences((3, 3))
    expected = evaluate(loss.eval(), batch)
    assert_same(evaluate(loss, batch.transpose(0, 1).refine_names("time", None)), expected)
    with Opaque():
        assert_same(evaluate(loss, batch), expected)


def test_agents_are_further_sequences(loss):
    loss.with_actor, batch = True, sequences((3, 3), "agents")
    batch["next", "agents", "done"] = batch["next", "done"][:, :, None].repeat(1, 1, 2, 1)
    batch["next", "agents", "done"][1, 0, 1] = True
    flat = batch["agents"].clone().set("next", batch["next", "agents"].clone())
    flat["next", "terminated"] = batch["next", "terminated"][:, :, None].expand(3, 3, 2, 1)
    expected = evaluate(copy.deepcopy(loss), flat.transpose(1, 2))
    loss.set_group("agents")
    assert_same(evaluate(loss, batch), expected)


def test_the_keys_of_the_batch_need_not_be_the_networks(loss, built):
    names = {"observation": "pixels", "action": ("robot", "torque"), "reward": "score", "terminated": "fell"}
    other, batch = TdMpc2Loss(*built, **{f"{role}_key": key for role, key in names.items()}), sequences()
    with FixedNoise():
        expected = loss(batch)
        for role, key in names.items():
            for side in [side for side in (batch, batch["next"]) if role in side]:
                side.rename_key_(role, key)
        assert_close(other(batch).to_dict(), expected.to_dict())


def test_the_errors_of_tdmpc2_name_the_fix(loss, built):
    with pytest.raises(ValueError, match=r"TdMpc2Loss: the batch has shape \[12\] and horizon is 3.*reshape"):
        loss(toy.batch(size=(12,)))
    for name, value in {"horizon": 0, "discount": 1.5, "rho": -1, "scale_tau": 0, "value_coef": -1}.items():
        with pytest.raises(ValueError, match=f"TdMpc2Loss: {name} is {value}"):
            TdMpc2Loss(*built, **{name: value})
    with pytest.raises(TypeError, match="q_ensemble has no reduce"):
        TdMpc2Loss(*built[:2], toy.action_critic())
    with pytest.raises(ValueError, match="scaled entropy"):
        TdMpc2Loss(built[0], toy.deterministic_actor(), built[2])
    with pytest.raises(NotImplementedError, match="assign discount"):
        loss.make_value_estimator(gamma=0.9)
