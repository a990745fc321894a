"""TorchRL's own trainers, with rlcore's losses and updaters."""

import copy

import pytest
import torch
from peers import collector, require
from tensordict.nn import TensorDictSequential
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymEnv
from torchrl.modules import MLP, EGreedyModule, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator
from torchrl.trainers import algorithms

from rlcore import objectives

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["PPO", "SAC", "TD3", "DQN"])
def test_a_trainer_moves_the_networks_and_their_targets(name):
    from tensordict.nn import NormalParamExtractor, TensorDictModule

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
