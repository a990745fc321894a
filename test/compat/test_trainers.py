"""TorchRL's own trainers, with rlcore's losses and updaters."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torchrl.objectives as peer
from cases import CASES
from peers import collector, needs, require
from rows import ROWS
from support import FixedNoise
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.data import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import (
    MLP,
    EGreedyModule,
    OneHotCategorical,
    ProbabilisticActor,
    QValueActor,
    TanhNormal,
    ValueOperator,
)
from torchrl.trainers import ReplayBufferTrainer, algorithms

from rlcore import objectives, toy

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3", "DQN"])
def test_a_trainer_moves_the_networks_and_their_targets(name):
    from tensordict.nn import NormalParamExtractor

    if name in ("TD3", "DQN"):
        require("torchrl 0.12", f"{name}Trainer")
    env, options = GymEnv("CartPole-v1" if name == "DQN" else "Pendulum-v1"), {}
    trunk = TensorDictModule(torch.nn.Sequential(MLP(3, 2), NormalParamExtractor()), ["observation"], ["loc", "scale"])
    policy = actor = ProbabilisticActor(
        trunk, ["loc", "scale"], spec=env.action_spec, distribution_class=TanhNormal, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1), ["observation", "action"])
    if name == "PPO":
        loss = objectives.ClipPPOLoss(actor, ValueOperator(MLP(3, 1)))
    elif name == "SAC":
        loss = objectives.SACLoss(actor, critic)
    elif name == "TD3":
        policy = TensorDictModule(MLP(3, 1), ["observation"], ["action"])
        loss = objectives.TD3Loss(policy, critic, action_spec=env.action_spec)
        actor_params, critic_params = (
            list(view.flatten_keys().values()) for view in (loss.actor_network_params, loss.qvalue_network_params)
        )
        stepper = algorithms.td3.TD3OptimizationStepper(torch.optim.Adam(actor_params), torch.optim.Adam(critic_params))
        options["optimization_stepper"] = stepper
    else:
        loss, options["greedy_module"] = (
            objectives.DQNLoss(QValueActor(MLP(4, 2), spec=env.action_spec)),
            EGreedyModule(env.action_spec),
        )
        policy = TensorDictSequential(loss.value_network, options["greedy_module"])
    if name != "PPO":
        options["target_net_updater"] = objectives.SoftUpdate(loss, tau=0.1)
    if name != "TD3":
        options["optimizer"] = torch.optim.Adam(loss.parameters())
    sampler = SamplerWithoutReplacement() if name == "PPO" else None
    before = copy.deepcopy(loss.state_dict())
    getattr(algorithms, name + "Trainer")(
        collector=collector(env, policy, frames_per_batch=50, total_frames=150),
        total_frames=150,
        frame_skip=1,
        optim_steps_per_batch=2,
        loss_module=loss,
        replay_buffer=TensorDictReplayBuffer(storage=LazyTensorStorage(50), sampler=sampler, batch_size=25),
        progress_bar=False,
        enable_logging=False,
        **options,
    ).train()
    weights = [key for key in before if key.endswith("weight")]
    assert weights and not any(torch.equal(before[key], loss.state_dict()[key]) for key in weights)


def sgd(*modules):
    return torch.optim.SGD([p for one in modules for p in one.parameters() if p.requires_grad], lr=0.01)


def trained_alike(make, train):
    """Train TorchRL's loss and rlcore's from one state, on the same noise, and compare where they end."""
    theirs, ours = make("torchrl"), make("rlcore")
    ours.load_state_dict(theirs.state_dict())
    before = copy.deepcopy(dict(ours.named_parameters()))
    for loss, library in ((theirs, peer), (ours, objectives)):
        torch.manual_seed(1)
        with FixedNoise():
            train(loss, library)
    expected = make("rlcore")
    expected.load_state_dict(theirs.state_dict())
    assert_close(dict(ours.named_parameters()), dict(expected.named_parameters()), rtol=1e-4, atol=1e-6)
    assert not any(torch.equal(before[name], p) for name, p in ours.named_parameters() if name.endswith("weight"))


@needs("torchrl 0.15", "FQLTrainer")
def test_the_fql_trainer_ends_where_it_does_with_torchrls_loss():
    (case,), buffer = [case for case in CASES if case.name == "FQLLoss"], ReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(toy.batch())

    def train(loss, library):
        updater = library.SoftUpdate(loss, tau=0.5)
        options = {"replay_buffer": buffer, "batch_size": 4, "offline_steps": 3, "target_net_updater": updater}
        algorithms.FQLTrainer(loss_module=loss, optimizer=sgd(loss), **options).train()

    trained_alike(lambda name: case.peer(peer if name == "torchrl" else objectives, case.modules()), train)


@needs("torchrl 0.15", "these steppers")
@pytest.mark.parametrize("name", ["TdMpc2Loss", "DreamerV3Loss"])
def test_a_stepper_ends_where_it_does_with_torchrls_loss(name):
    row = next(row for row in ROWS if row.name == name)
    batch = row.data((3, row.steps))

    def train(loss, library):
        if name == "TdMpc2Loss":
            optimizers = sgd(loss.world_model, loss.q_ensemble), sgd(loss.policy_prior)
            stepper = algorithms.TdMpc2OptimizationStepper(loss, *optimizers, target_tau=0.5)
        else:
            updater = library.SoftUpdate(loss.value_loss, tau=0.5)
            stepper = algorithms.DreamerV3OptimizationStepper(loss, sgd(loss), updater)
        for _ in range(3):
            stepper.step(
                SimpleNamespace(
                    loss_module=loss, learner_backend="local", process_group=None, clip_grad_norm=True, clip_norm=20.0
                ),
                batch.clone(),
            )

    trained_alike(lambda library: row.make(library=library), train)


@pytest.mark.parametrize("size", [(3,), (1, 3)])
def test_what_a_trainers_buffer_stores_gives_torchrls_targets(size):
    never, buffer = torch.zeros(*size, 1, dtype=torch.bool), ReplayBuffer(storage=LazyTensorStorage(3))
    ahead = {"reward": torch.ones(*size, 1), "state_value": torch.zeros(*size, 1)}
    ahead.update({name: never.clone() for name in ("done", "terminated", "truncated")})
    batch = TensorDict(state_value=torch.zeros(*size, 1), next=ahead, batch_size=size)
    stored = ReplayBufferTrainer(buffer, flatten_tensordicts=True).extend(batch)
    found = objectives.value.GAE(gamma=1.0, lmbda=1.0, value_network=None)(stored)["value_target"]
    assert found.flatten().tolist() == [3, 2, 1]


def test_the_ppo_trainer_learns_cartpole():
    env = GymEnv("CartPole-v1")
    logits = TensorDictModule(MLP(4, 2, num_cells=[32, 32]), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    loss = objectives.ClipPPOLoss(actor, ValueOperator(MLP(4, 1, num_cells=[32, 32])), normalize_advantage=True)
    algorithms.PPOTrainer(
        collector=collector(env, actor, frames_per_batch=500, total_frames=5000),
        total_frames=5000,
        frame_skip=1,
        optim_steps_per_batch=4,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters(), lr=3e-3),
        gae=objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=loss.critic_network),
        replay_buffer=TensorDictReplayBuffer(
            storage=LazyTensorStorage(500), sampler=SamplerWithoutReplacement(), batch_size=125
        ),
        progress_bar=False,
        enable_logging=False,
    ).train()
    with torch.no_grad():  # A policy that acts at random lasts 22 steps.
        assert sum(len(env.rollout(200, actor)) for _ in range(5)) / 5 > 80


@needs("torchrl 0.15", "these configs")
@pytest.mark.parametrize("name", ["SACLoss", "TD3Loss", "IQLLoss", "PPOLoss", "A2CLoss", "DDPGLoss", "CQLLoss", "GAE"])
def test_the_default_configs_build(name, monkeypatch):
    from hydra.utils import instantiate
    from torchrl.trainers.algorithms.configs import objectives as configs

    for kind in (name, "ClipPPOLoss"):
        monkeypatch.setattr(configs, kind, getattr(objectives.value if kind == "GAE" else objectives, kind))
    config, is_deterministic = getattr(configs, f"{name}Config")(), name in ("TD3Loss", "DDPGLoss")
    given = {
        "actor_network": toy.deterministic_actor() if is_deterministic else toy.gaussian_actor(),
        "qvalue_network": toy.action_critic(),
        "critic_network": toy.state_critic(),
        "value_network": None if name == "SACLoss" else toy.action_critic() if is_deterministic else toy.state_critic(),
        "bounds": (-1, 1),
        **({"gamma": 0.9, "lmbda": 0.8} if name == "GAE" else {}),
    }
    made = instantiate(config, _partial_=True)(**{key: x for key, x in given.items() if hasattr(config, key)})
    assert type(made).__module__.startswith("rlcore")
    assert all(x.isfinite().all() for x in made(toy.batch()).values(True, True))


def test_torchrls_estimator_loads():
    ours = objectives.value.GAE(gamma=0.5, lmbda=0.5, value_network=None)
    ours.load_state_dict(peer.value.GAE(gamma=0.75, lmbda=0.25, value_network=None).state_dict())
    assert (float(ours.gamma), float(ours.lmbda)) == (0.75, 0.25)
