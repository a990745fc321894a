"""What DreamerV3's losses learn, and their own edge cases."""

import copy
import math

import pytest
import torch
import torchrl.objectives as peer
from networks import zoo
from peers import needs
from rows.dreamer_v3 import VECTORS, actor_loss, real, whole
from support import FixedNoise, Opaque, assert_same, evaluate, spoil
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import DreamerEnv

from rlcore import Learner, toy
from rlcore.functional.reduction import Reducer
from rlcore.objectives import DreamerModelLoss, DreamerValueLoss, SoftUpdate
from rlcore.objectives.world_models import dreamer_v3
from rlcore.objectives.world_models.dreamer_v3 import (
    DreamerV3ActorLoss,
    DreamerV3Loss,
    DreamerV3ModelLoss,
    DreamerV3ValueLoss,
)
from rlcore.objectives.world_models.return_range import ReturnRange

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def model_loss(world_model=None, **options):
    loss = DreamerV3ModelLoss(world_model or toy.dreamer_v3().world_model, **options)
    loss.set_keys(**VECTORS)
    return loss


def acting(parts=None, **options):
    parts = parts or toy.dreamer_v3()
    return actor_loss(dreamer_v3, parts.actor, parts.critic, parts.env, parts.continuation, **options)


def everything(parts=None, home=dreamer_v3, **options):
    parts = parts or toy.dreamer_v3()
    return whole(home, parts.world_model, parts.actor, parts.critic, parts.env, parts.continuation, **options)


def either_model(kind):
    if kind == "V3":
        return model_loss(free_bits=0.0)
    loss = DreamerModelLoss(toy.dreamer().world_model, free_nats=0.0)
    loss.set_keys(**VECTORS)
    return loss


def column(*values):
    return torch.tensor(values).view(1, -1, 1)


def test_the_model_learns_the_mean_reward_and_the_chance_to_go_on():
    loss, batch = model_loss(lambda_continue=1.0), toy.dreamer_batch((4, 1)).apply(torch.zeros_like)
    batch["next", "reward"][0] = 8.0
    batch["next", "terminated"][0] = True
    batch["next", "observation"] += 2.0
    learner = Learner(loss, lr=0.03)
    with FixedNoise():
        for _ in range(200):
            learner.step(batch)
        predicted = loss(batch)[1]["next"]
    assert predicted["reward"].mean().item() == pytest.approx(2.0, abs=0.1)
    assert predicted["continue_pred"].sigmoid().mean().item() == pytest.approx(0.75, abs=0.02)
    assert_close(predicted["reco_observation"], batch["next", "observation"], rtol=0, atol=0.05)


def bandit(group=(), agents=()):
    """An actor, a critic of zero, and a model in which the state stays and the best action is 0.5."""
    state, belief, action, reward, value, loc, scale = (
        (*group, name) for name in ("state", "belief", "action", "reward", "state_value", "loc", "scale")
    )
    env = DreamerEnv(TensorDictModule(lambda a: -((a - 0.5) ** 2), [action], [reward]), (1,), (1,))

    def spec(**entries):
        return Composite({group[0]: Composite(entries, shape=agents)} if group else entries)

    env.observation_spec = spec(state=Unbounded((*agents, 1)), belief=Unbounded((*agents, 1)))
    env.state_spec, env.full_reward_spec = env.observation_spec.clone(), spec(reward=Unbounded((*agents, 1)))
    env.full_action_spec = spec(action=Bounded(-1, 1, (*agents, 1)))
    trunk = TensorDictModule(nn.Sequential(nn.Linear(1, 2), NormalParamExtractor()), [state], [loc, scale])
    actor = rl.ProbabilisticActor(trunk, [loc, scale], [action], distribution_class=rl.IndependentNormal)
    return actor, TensorDictModule(torch.zeros_like, [belief], [value]), env


@pytest.mark.parametrize("use_reinforce", [False, True])
def test_the_actor_learns_the_best_action_and_the_spread_that_its_bonus_pays_for(use_reinforce):
    actor, critic, env = bandit()
    options = {"entropy_bonus": 0.08, "use_reinforce": use_reinforce, "return_normalization": False}
    learner = Learner(DreamerV3ActorLoss(actor, critic, env, imagination_horizon=1, **options), lr=0.05)
    starts = TensorDict(state=torch.ones(2048, 1), belief=torch.ones(2048, 1), batch_size=[2048])
    for _ in range(120):
        learner.step(starts)
    acted = actor(starts[0])  # -scale^2 + 0.08 log(scale) is largest at 0.2.
    assert [acted["loc"].item(), acted["scale"].item()] == pytest.approx([0.5, 0.2], abs=0.03)


@pytest.mark.parametrize("kind", ["symlog_mse", "two_hot"])
def test_the_critic_and_its_slow_copy_learn_the_return(kind):
    critic = toy.dreamer_v3().critic if kind == "two_hot" else toy.dreamer().critic
    loss = DreamerV3ValueLoss(critic, kind, slow_critic_regularization=1.0)
    learner = Learner(loss, lr=0.02, target_updater=SoftUpdate(loss, tau=0.2))
    batch = toy.dreamer_batch((1, 1)).set("lambda_target", column(5.0))
    for _ in range(250):
        learner.step(batch)
    assert critic(batch.clone())["state_value"].item() == pytest.approx(5.0, abs=0.1)
    assert loss.critic.target.value(loss.read_batch(batch).now).item() == pytest.approx(5.0, abs=0.1)


def test_the_whole_loss_learns_the_value_of_a_steady_reward():
    """The state stays, every step earns 1, and both discounts are 0.5."""

    def ahead(*names):
        return [("next", name) for name in names]

    def filtered(state):
        return state, state, state, state[..., None], state[..., None]

    actor, _, env = bandit()
    reward, critic = nn.Linear(1, 1), TensorDictModule(nn.Linear(1, 1), ["state"], ["state_value"])
    env.world_model = TensorDictModule(reward, ["state"], ["reward"])
    written = ahead("state", "belief", "reco_pixels", "prior_logits", "posterior_logits")
    model = TensorDictSequential(
        TensorDictModule(filtered, ["state"], written), TensorDictModule(reward, ["state"], ahead("reward"))
    )
    loss = DreamerV3Loss(
        DreamerV3ModelLoss(model, reward_two_hot=False, detach_output=False),
        DreamerV3ActorLoss(actor, critic, env, imagination_horizon=1).make_value_estimator(gamma=0.5),
        DreamerV3ValueLoss(critic),
        continuation_horizon=2.0,
    )
    ones = torch.ones(1, 2, 1)
    batch = TensorDict(state=ones, next={"pixels": ones, "reward": ones, "done": 0 * ones}, batch_size=[1, 2])
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), lr=1.0))
    for _ in range(50):
        learner.step(batch)
    assert critic(batch[0, 0])["state_value"].item() == pytest.approx(2.0, abs=0.01)


@needs("torchrl 0.15", "this comparison")
@pytest.mark.parametrize("entropy_bonus", [0.0, 0.5])
def test_dropout_and_all_other_draws_are_torchrls(entropy_bonus):
    parts, batch, results = toy.dreamer_v3(), toy.dreamer_batch(), []
    parts.continuation[0].module.insert(2, nn.Dropout(0.5))
    for home in (peer, dreamer_v3):
        own = copy.deepcopy(parts)
        loss = actor_loss(home, own.actor, own.critic, own.env, own.continuation, entropy_bonus=entropy_bonus)
        torch.manual_seed(1)
        results.append((loss(batch[0])[0].to_dict(), torch.get_rng_state()))
    assert_close(*results)


@needs("torchrl 0.15", "this comparison")
@pytest.mark.parametrize("use_reinforce", [False, True])
def test_a_discrete_actor_and_the_imagined_steps_equal_torchrls(use_reinforce):
    parts, batch, results = toy.dreamer_v3(), toy.dreamer_batch(), []
    logits = TensorDictModule(rl.MLP(12, 2, num_cells=[8]), ["state", "belief"], ["logits"])
    parts.actor = rl.ProbabilisticActor(logits, ["logits"], distribution_class=rl.OneHotCategorical)
    networks = (parts.actor, parts.critic, parts.env, parts.continuation)
    for home in (peer, dreamer_v3):
        torch.manual_seed(1)
        out, imagined = actor_loss(home, *networks, entropy_bonus=0.5, use_reinforce=use_reinforce)(batch[0])
        imagined = imagined.exclude("collector", "action_log_prob").to_dict()
        results.append((out.to_dict(), imagined, torch.autograd.grad(out["loss_actor"], list(logits.parameters()))))
    assert_close(*results)


def test_lambda_returns_by_hand():
    reward, value, goes_on = column(1.0, 2.0, 3.0), column(10.0, 20.0, 30.0), column(1.0, 0.5, 0.0)
    loss = acting().make_value_estimator(gamma=0.5, lmbda=0.5)
    assert loss.lambda_target(reward, value).flatten().tolist() == [6.375, 11.5, 18]
    assert loss.lambda_target(reward, value, goes_on).flatten().tolist() == [4.71875, 4.875, 3]
    assert loss.make_value_estimator("td0", gamma=0.5).lambda_target(reward, value, goes_on).equal(column(6.0, 7, 3))
    assert (
        acting(continues=False)
        .make_value_estimator(lmbda=0.0)
        .lambda_target(reward, value)
        .equal(reward + 0.99 * value)
    )


def test_overrides_in_torchrls_style_are_called():
    class Doubled(DreamerV3ActorLoss):
        def lambda_target(self, reward, value, continuation=None):
            return 2 * super().lambda_target(reward, value, continuation)

    class Constant(DreamerV3ValueLoss):
        def replay_value_loss(self, tensordict, **options):
            return TensorDict(loss_replay_value=tensordict["bootstrap"].mean() * 0 + options["horizon"])

    parts, batch = toy.dreamer_v3(), real((2, 4))
    plain, doubled = (
        kind(parts.actor, parts.critic, parts.env, imagination_horizon=2) for kind in (DreamerV3ActorLoss, Doubled)
    )
    with FixedNoise():
        assert_close(doubled(batch)[1]["lambda_target"], 2 * plain(batch)[1]["lambda_target"])
    loss = DreamerV3Loss(model_loss(parts.world_model, detach_output=False), plain, Constant(parts.critic))
    assert loss(batch)["replay_value"] == 333


def test_an_imagined_end_leaves_out_what_follows():
    parts = toy.dreamer_v3()
    ending = TensorDictModule(lambda reward: torch.ones_like(reward, dtype=torch.bool), ["reward"], ["terminated"])
    parts.env.world_model = TensorDictSequential(parts.env.world_model, ending)
    out, imagined = acting(parts, entropy_bonus=0.0, return_normalization=False)(toy.dreamer_batch()[0])
    assert_close(out["loss_actor"], -(imagined["continuation"] * imagined["next", "reward"])[:, 0].mean())
    value = DreamerV3ValueLoss(parts.critic)
    assert_same(evaluate(value, imagined), evaluate(value, imagined[:, :1]))


@pytest.mark.parametrize("how", ["mask", "loss_weight"])
def test_an_agent_that_is_left_out_counts_in_no_dream(how):
    actor, critic, env = bandit(("agents",), (2,))
    options = {"imagination_horizon": 2, "entropy_bonus": 0.5, "use_reinforce": True, "return_normalization_rate": 1.0}
    team, alone = DreamerV3ActorLoss(actor, critic, env, **options), DreamerV3ActorLoss(*bandit(), **options)
    alone.load_state_dict(team.state_dict())
    team.set_group("agents")
    agents = TensorDict(state=torch.randn(3, 2, 1), belief=torch.randn(3, 2, 1), batch_size=[3, 2])
    agents["state"][:, 1] = torch.nan
    counts = torch.tensor([True, False]).expand(3, 2)
    batch = TensorDict(agents=agents.copy().set(how, counts if how == "mask" else 2.0 * counts), batch_size=[3])
    assert_same(evaluate(team, batch), evaluate(alone, agents[:, 0]))


def test_a_deterministic_actor_has_no_entropy_to_reward():
    parts = toy.dreamer_v3()
    parts.actor = TensorDictModule(rl.MLP(12, 2, num_cells=[8]), ["state", "belief"], ["action"])
    with pytest.raises(ValueError, match="DreamerV3ActorLoss.*entropy_bonus=0"):
        acting(parts)(toy.dreamer_batch())
    assert all(grad.any() for grad in evaluate(acting(parts, entropy_bonus=0), toy.dreamer_batch())[1].values())


def test_the_range_of_returns_by_hand():
    returns, norm = torch.tensor([40.0, math.nan, 0.0, 10.0, -1e9]), ReturnRange((0.25, 1.0), 0.5, 1.0)
    assert norm.scale() == 1
    for expected in ([2.5, 20.0], [3.75, 30.0]):
        norm.update(returns, Reducer(torch.tensor([True, False, True, True, False])))
        assert [norm.low.item(), norm.high.item()] == expected
    norm.update(returns)  # A NaN that counts shows in the loss, and must not stay in the state.
    assert norm.scale() == 26.25 and norm.normalize(torch.tensor(52.5)) == 2 and norm.denormalize(2) == 52.5


@pytest.mark.parametrize("kind", ["V1", "V3"])
def test_leading_padding_is_not_remembered(kind):
    loss, batch = either_model(kind), toy.dreamer_batch((2, 3))
    is_real = torch.tensor([[False, True, True], [True, True, False]])
    short = batch[is_real].reshape(2, 2)
    padded = spoil(batch, ~is_real).set(("collector", "mask"), is_real)
    assert_same(evaluate(loss, padded), evaluate(loss, short))
    with FixedNoise():
        assert_close(loss(padded)[1]["next", "state"][is_real], loss(short)[1]["next", "state"].flatten(0, 1))


@pytest.mark.parametrize("kind", ["V1", "V3"])
def test_a_terminal_observation_that_is_not_finite_is_blank_and_not_reconstructed(kind):
    loss, batch = either_model(kind), toy.dreamer_batch((1, 3))
    batch["next", "terminated"][0, -1], batch["next", "observation"][0, -1] = True, 0
    expected = evaluate(loss, batch)[0] | {"loss_model_reco": evaluate(loss, batch[:, :2])[0]["loss_model_reco"]}
    batch["next", "observation"][0, -1] = math.nan
    found, grads = evaluate(loss, batch)
    assert_close(found, expected)
    assert all(grad.isfinite().all() for grad in grads.values())


def test_the_model_needs_flags_only_to_predict_them():
    loss, batch = model_loss(), toy.dreamer_batch((2, 2))
    expected, bare = evaluate(loss, batch), batch.exclude(("next", "done"), ("next", "terminated"))
    with Opaque():
        assert_same(evaluate(loss, bare), expected)
    with pytest.raises(KeyError, match='"done"'):
        model_loss(lambda_continue=1.0)(bare)


@pytest.mark.parametrize("leading", [False, True])
def test_padding_stays_out_of_a_sequence_models_batch_statistics(leading):
    norm, lengths = nn.BatchNorm1d(3, momentum=1.0), torch.tensor([[4], [2]])
    first = TensorDictModule(zoo.Rows(norm), [("next", "observation")], ["normalised"])
    loss, batch = model_loss(TensorDictSequential(first, toy.dreamer_v3().world_model)), toy.dreamer_batch()
    real = torch.arange(5) < lengths
    real = batch["collector", "mask"] = real.flip(1) if leading else real
    seen = loss(batch)[1]["normalised"][real]
    assert_close(norm.running_mean, batch["next", "observation"][real].mean(0))
    assert_close(seen, norm(batch["next", "observation"][real]))


def test_a_grid_of_latents_does_not_change_the_reconstruction():
    keys = [("next", "prior_logits"), ("next", "posterior_logits")]
    grid = TensorDictModule(lambda *both: tuple(x.unsqueeze(-2) for x in both), keys, keys)
    model, batch = toy.dreamer_v3().world_model, toy.dreamer_batch()
    assert_same(*[evaluate(model_loss(one), batch) for one in (model, TensorDictSequential(*model, grid))])


@pytest.mark.parametrize("key", ["loss_weight", "shifted_valid"])
def test_a_step_that_is_left_out_still_gives_the_replay_term_its_bootstrap(key):
    loss, batch, counts = everything().eval(), toy.dreamer_batch((1, 3)), torch.tensor([[1.0, 0.0, 1.0]])
    expected = evaluate(loss, batch.clone().set("loss_weight", counts + 1e-12))[0]["replay_value"]
    assert_close(evaluate(loss, batch.set(key, counts))[0]["replay_value"], expected)


def test_an_unreduced_critic_has_a_row_for_each_start():
    loss = everything()
    loss.value_loss.reduction = "none"
    out = loss(real((3, 4)))
    assert out["loss_value"].shape == out["value_slow_loss"].shape == (12, 2) and out["replay_value"].shape == (3, 3)


def test_a_critics_logits_are_not_taken_for_values():
    parts, batch = toy.dreamer_v3(), toy.dreamer_batch().set("lambda_target", torch.ones(2, 5, 1))
    parts.critic = TensorDictModule(parts.critic.module, ["state", "belief"], ["state_value", "_"])
    for loss in (acting(parts), DreamerV3ValueLoss(parts.critic), DreamerValueLoss(parts.critic)):
        with pytest.raises(ValueError, match="state_value.*255.*two_hot_decode"):
            loss(batch)


def test_a_misspelt_option_is_refused_when_it_is_assigned_too():
    for part, name in (("model_loss", "kl_mode"), ("value_loss", "value_loss")):
        loss = everything()
        setattr(getattr(loss, part), name, "twohot")
        with pytest.raises(ValueError, match=f"{name} is 'twohot'"):
            loss(real((2, 4)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_bins_and_the_range_of_returns_stay_out_of_half_precision(dtype):
    loss = everything()
    bins = loss.model_loss.reward_bins.clone()
    loss.to(dtype)
    assert loss.model_loss.reward_bins.equal(bins) and loss.value_loss.value_bins.equal(bins)
    assert loss.actor_loss.return_low.dtype is torch.float32


def test_several_observations_add_up_and_integer_pictures_are_scaled():
    grey = TensorDictModule(lambda x: x.new_zeros(2, 5, 4, 4), [("next", "state")], [("next", "reco_picture")])
    model, batch = TensorDictSequential(toy.dreamer_v3().world_model, grey), toy.dreamer_batch()
    batch["next", "picture"] = torch.full((2, 5, 4, 4), 51, dtype=torch.uint8)
    alone, both = evaluate(model_loss(model), batch)[0]["loss_model_reco"], model_loss(model)
    both.set_keys(pixels=["observation", "picture"], reco_pixels=["reco_observation", "reco_picture"])
    for both.reco_symlog, error in ((True, math.log(52)), ([True, False], 0.2)):
        assert_close(evaluate(both, batch)[0]["loss_model_reco"], alone + 16 * error**2)
    batch["next", "picture"] = batch["next", "picture"].bool()
    assert_close(evaluate(both, batch)[0]["loss_model_reco"], alone + 16)
    both.reco_symlog = [True]
    with pytest.raises(ValueError, match="one of each"):
        both(batch)


def test_plain_modules_that_write_logits_under_the_older_keys():
    class Older(nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, data):
            data = self.module(data)
            return data.set(("next", "reward"), data.pop(("next", "reward_logits")))

    parts, batch = toy.dreamer_v3(), toy.dreamer_batch().set("lambda_target", torch.randn(2, 5, 1))
    assert_close(*[evaluate(model_loss(one), batch)[0] for one in (parts.world_model, Older(parts.world_model))])
    older = TensorDictModule(parts.critic.module, ["state", "belief"], ["state_value", "_"])
    losses = [DreamerV3ValueLoss(one, "two_hot", slow_critic_regularization=1.0) for one in (parts.critic, older)]
    assert_same(*[evaluate(loss, batch) for loss in losses])


@pytest.mark.parametrize("mark", ["done", "truncated", "is_init", "traj_ids"])
def test_a_replayed_return_stays_in_its_episode(mark):
    scale = nn.Linear(1, 1, bias=False)
    loss = DreamerV3ValueLoss(TensorDictModule(scale, ["x"], ["state_value"]), reduction="none")
    batch = TensorDict(x=torch.zeros(1, 5, 1), bootstrap=column(10.0, 20, 30, math.nan, 50), batch_size=[1, 5])
    batch["next"] = {"reward": column(1.0, 2, 3, math.nan, 5), "terminated": torch.zeros(1, 5, 1, dtype=torch.bool)}
    marks = {"is_init": ("is_init", (0, 0, 0, 1, 0)), "traj_ids": (("collector", "traj_ids"), (0, 0, 0, 1, 1))}
    key, flags = marks.get(mark, (("next", mark), (0, 0, 1, 0, 0)))
    errors = loss.replay_value_loss(batch.set(key, column(*flags)), horizon=2.0, lmbda=0.5)["loss_replay_value"]
    assert_close(errors.sqrt().expm1(), torch.tensor([[11.5, 18, 0, 30]]))
    assert torch.autograd.grad(errors.sum(), scale.weight)[0].isfinite()


def test_the_whole_loss_follows_its_keys():
    loss, batch = everything().eval(), real((2, 4))
    plain, resets = evaluate(loss, batch), (torch.arange(4) == 3).expand(2, 4)
    expected = evaluate(loss, batch.clone().update({"is_init": resets, "loss_weight": resets + 1.0}))
    assert evaluate(loss, batch.clone().set("is_init", resets))[0]["replay_value"] != plain[0]["replay_value"]
    loss.set_keys(is_init="first", loss_weight="weight", replay_context=("kept", "latents"))
    assert_same(evaluate(loss, batch.update({"first": resets, "weight": resets + 1.0})), expected)
    assert loss(batch)["kept", "latents", "belief"].shape == (2, 4, 8)
    assert loss(batch[:, :1])["loss_replay_value"] == 0


def test_coefficients_and_gamma_can_be_changed():
    loss, batch = everything().eval(), real((2, 4))
    before = evaluate(loss, batch)[0]
    loss.replay_value_loss_weight, loss.model_loss.lambda_continue = 0.6, 2.0
    after = evaluate(loss, batch)[0]
    for name in ("loss_replay_value", "loss_model_continue"):
        assert_close(after[name], 2 * before[name])
    value = DreamerV3ValueLoss(toy.dreamer_v3().critic)
    value.sync_gamma_with_actor_loss(loss.make_value_estimator(gamma=0.5).actor_loss)
    assert value.gamma == 0.5
    twin = copy.deepcopy(loss)
    twin.actor_loss.gamma = 0.0
    weighed = [evaluate(one.value_loss, batch.set("lambda_target", torch.ones(2, 4, 1)))[0] for one in (loss, twin)]
    assert weighed[0]["loss_value"] > 1.5 * weighed[1]["loss_value"]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (model_loss, "lambda_continue"),
        (model_loss, "num_reward_bins"),
        (acting, "continuation_model"),
        (acting, "return_normalization_rate"),
        (acting, "retnorm"),
        (lambda: DreamerV3ValueLoss(toy.dreamer_v3().critic), "slow_critic_regularization"),
        (lambda: everything().value_loss, "gamma"),
        (lambda: everything(replay_value_loss_weight=0), "replay_value_loss_weight"),
    ],
)
def test_an_assignment_that_could_have_no_effect_is_refused(make, name):
    with pytest.raises(AttributeError, match=name):
        setattr(make(), name, 0.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: model_loss(kl_mode="seperate"), "Did you mean 'separate'"),
        (lambda: model_loss(continue_target_scale=0), "continue_target_scale"),
        (lambda: model_loss(num_reward_bins=41), "change num_reward_bins"),
        (lambda: model_loss(toy.dreamer_v3().world_model[:3], lambda_continue=1), "continue_pred"),
        (lambda: acting(return_normalization_quantiles=(0.9, 0.1)), "the lower first"),
        (lambda: DreamerV3ValueLoss(toy.dreamer().critic, "two_hot"), "255 logits"),
        (lambda: DreamerV3Loss(model_loss(), acting(), everything().value_loss), "detach_output=False"),
        (lambda: DreamerV3Loss(acting(), model_loss(), everything().value_loss), "rlcore's DreamerV3ModelLoss"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((KeyError, ValueError, TypeError), match=f"DreamerV3.*{message}"):
        make()(toy.dreamer_batch().set("lambda_target", torch.ones(2, 5, 1)))
