"""Shuffled minibatches and slices of real rollouts: neighbours by chance are not each other's history."""

import pytest
import torch
from peers import collector
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import Compose, GymEnv, InitTracker, RenameTransform, StepCounter, TransformedEnv
from torchrl.modules import LSTMModule, ProbabilisticActor, QValueModule, TanhNormal

import rlcore
from rlcore import objectives
from rlcore.objectives.value import GAE, TD0Estimator


def collect(env, policy, frames, **options):
    env.set_seed(0)
    return next(iter(collector(env, policy, frames_per_batch=frames, **options)))


def summing_critic():
    return TensorDictModule(lambda x: x.sum(-1, True), ["observation"], ["state_value"])


def recurrent_actor(game):
    discrete = game == "FrozenLake-v1"
    lstm = LSTMModule(16 if discrete else 3, 8, in_key="x", out_key="features")
    for parameter in lstm.parameters():
        parameter.data *= 3
    encode = (lambda x: nn.functional.one_hot(x, 16).float()) if discrete else torch.clone
    keys = ["logits"] if discrete else ["loc", "scale"]
    head = nn.Linear(8, 4) if discrete else nn.Sequential(nn.Linear(8, 2), NormalParamExtractor())
    body = TensorDictSequential(
        TensorDictModule(encode, ["observation"], ["x"]), lstm, TensorDictModule(head, ["features"], keys)
    )
    kind = torch.distributions.Categorical if discrete else TanhNormal
    return ProbabilisticActor(body, keys, distribution_class=kind, return_log_prob=True), lstm


@pytest.mark.parametrize(("game", "compact"), [("Pendulum-v1", False), ("Pendulum-v1", True), ("FrozenLake-v1", False)])
def test_an_unchanged_recurrent_policy_has_a_ratio_of_one_on_a_shuffled_minibatch(game, compact):
    actor, lstm = recurrent_actor(game)
    env = GymEnv(game, categorical_action_encoding=True)
    env = TransformedEnv(env, Compose(InitTracker(), lstm.make_tensordict_primer()))
    if compact:  # Nothing else shows the order within a trajectory.
        env.append_transform(StepCounter())
    batch = collect(env, actor, 300, compact_obs=compact)
    batch["advantage"] = torch.ones(300, 1)
    loss = objectives.ClipPPOLoss(actor, None, entropy_bonus=False, reduction="none")
    for size in (12, 300):
        assert_close(loss(batch[torch.randperm(300)[:size]])["loss_objective"].flatten(), -torch.ones(size))


@pytest.mark.parametrize(("kind", "size"), [(TensorDictReplayBuffer, 8), (ReplayBuffer, 128)])
def test_a_random_sample_of_a_compact_batch_is_refused(kind, size):
    buffer = kind(storage=LazyTensorStorage(400), batch_size=size)
    buffer.extend(collect(GymEnv("Pendulum-v1"), None, 400, compact_obs=True))
    for _ in range(10):
        with pytest.raises(KeyError, match="shuffled"):
            TD0Estimator(gamma=0.9, value_network=summing_critic())(buffer.sample())


def test_gae_refuses_a_shuffle_of_two_long_trajectories():
    batch = collect(GymEnv("Pendulum-v1"), None, 260)[torch.randperm(260)]
    with pytest.raises(ValueError, match="shuffled"):
        GAE(gamma=0.9, lmbda=0.9, value_network=summing_critic())(batch)


def test_n_step_stops_at_the_end_of_an_unflagged_slice():
    batch = collect(GymEnv("Pendulum-v1"), None, 200)
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(200), sampler=SliceSampler(slice_len=8, traj_key=("collector", "traj_ids"))
    )
    buffer.extend(batch)
    assert rlcore.n_step(buffer.sample(24), 3, 0.9)["steps_to_next_obs"].tolist() == [3, 3, 3, 3, 3, 3, 2, 1] * 3


def test_n_step_fills_in_a_compact_observation_of_any_name_beside_a_recurrent_state():
    lstm = LSTMModule(4, 8, in_key="sensors", out_key="features")
    transforms = Compose(RenameTransform(["observation"], ["sensors"]), InitTracker(), lstm.make_tensordict_primer())
    env = TransformedEnv(GymEnv("CartPole-v1", categorical_action_encoding=True), transforms)
    head = TensorDictModule(nn.Linear(8, 2), ["features"], ["action_value"])
    batch = collect(env, TensorDictSequential(lstm, head, QValueModule("categorical")), 6, compact_obs=True)
    for key in ("sensors", "recurrent_state_h"):
        assert_close(rlcore.n_step(batch, 3, 0.9)["next", key][:3], batch[key][3:])


def test_check_tells_its_own_n_step_transitions_from_misused_ones():
    batch = collect(GymEnv("CartPole-v1", categorical_action_encoding=True), None, 100, compact_obs=True)
    network = TensorDictModule(nn.Linear(4, 2), ["observation"], ["action_value"])
    loss, spanned = (
        objectives.DQNLoss(network, action_space="categorical", delay_value=False),
        rlcore.n_step(batch, 3, 0.9),
    )
    assert loss.check(spanned, verbose=False) == []
    loss.make_value_estimator("tdlambda", gamma=0.9, lmbda=0.9)
    assert [finding.kind for finding in loss.check(spanned, verbose=False)] == ["error"]
