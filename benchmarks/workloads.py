"""The networks and batches of the update benchmark, built from torchrl's modules as a user would."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules as rl

OBSERVATIONS, ACTIONS, AGENTS = 17, 6, 3
ALGORITHMS = ["PPO", "A2C", "DQN", "TD3", "SAC", "IQL", "REDQ", "MAPPO", "QMix"]
ON_POLICY = ["PPO", "A2C", "MAPPO"]
TEAMS = ["MAPPO", "QMix"]


def build(library: ModuleType, algorithm: str, width: int) -> Any:
    """Return the library's loss with default options, on networks that depend only on the seed."""
    torch.manual_seed(0)
    group = ("agents",) if algorithm in TEAMS else ()
    observation, loc, scale, action = ((*group, name) for name in ("observation", "loc", "scale", "action"))
    layers = {"num_cells": [width, width], "activation_class": nn.Tanh if algorithm in ON_POLICY else nn.ReLU}

    def mlp(inputs: int, outputs: int, central: bool = False) -> nn.Module:
        if group:
            return rl.MultiAgentMLP(inputs, outputs, AGENTS, centralized=central, share_params=True, **layers)
        return rl.MLP(inputs, outputs, **layers)

    def actor() -> nn.Module:
        trunk = nn.Sequential(mlp(OBSERVATIONS, 2 * ACTIONS), NormalParamExtractor())
        module = TensorDictModule(trunk, [observation], [loc, scale])
        return rl.ProbabilisticActor(
            module, [loc, scale], [action], distribution_class=rl.TanhNormal, return_log_prob=True
        )

    def value() -> nn.Module:
        return rl.ValueOperator(mlp(OBSERVATIONS, 1, central=True), [observation], [(*group, "state_value")])

    def critic() -> nn.Module:
        return rl.ValueOperator(mlp(OBSERVATIONS + ACTIONS, 1), [observation, action], ["state_action_value"])

    if algorithm in ON_POLICY:
        loss = getattr(library, {"PPO": "ClipPPO"}.get(algorithm, algorithm) + "Loss")(actor(), value())
        if group:
            loss.set_keys(
                value=(*group, "state_value"),
                advantage=(*group, "advantage"),
                value_target=(*group, "value_target"),
            )
        return loss
    if algorithm == "DQN":
        return library.DQNLoss(
            rl.QValueActor(mlp(OBSERVATIONS, ACTIONS), action_space="categorical"), action_space="categorical"
        )
    if algorithm == "QMix":
        keys = [action, (*group, "action_value"), (*group, "chosen_action_value")]
        local = rl.SafeSequential(
            TensorDictModule(mlp(OBSERVATIONS, ACTIONS), [observation], [keys[1]]),
            rl.QValueModule("categorical", keys[1], out_keys=keys),
        )
        mixer = TensorDictModule(
            rl.QMixer((AGENTS, OBSERVATIONS), 32, AGENTS, "cpu"),
            [keys[2], observation],
            ["chosen_action_value"],
        )
        return library.QMixerLoss(local, mixer, action_space="categorical")
    if algorithm == "TD3":
        policy = TensorDictModule(nn.Sequential(mlp(OBSERVATIONS, ACTIONS), nn.Tanh()), [observation], [action])
        return library.TD3Loss(policy, critic(), bounds=(-1.0, 1.0))
    if algorithm == "IQL":
        return library.IQLLoss(actor(), critic(), value())
    with warnings.catch_warnings(action="ignore"):
        return getattr(library, algorithm + "Loss")(actor(), critic(), target_entropy=-float(ACTIONS))


def batch(algorithm: str, size: int, masked: bool) -> TensorDict:
    """Return random transitions. With ``masked``, the last quarter of them is padding."""
    shape = (size, AGENTS) if algorithm in TEAMS else (size,)
    own = {"observation": torch.randn(*shape, OBSERVATIONS)}
    discrete = algorithm in ("DQN", "QMix")
    own["action"] = torch.randint(ACTIONS, shape) if discrete else torch.randn(*shape, ACTIONS).tanh()
    if algorithm in ON_POLICY:
        own["action_log_prob"] = rl.TanhNormal(0.05 * torch.randn(*shape, ACTIONS), 1.0).log_prob(own["action"])
        own.update(advantage=torch.randn(*shape, 1), value_target=torch.randn(*shape, 1))
    done = torch.rand(size, 1) < 0.05
    data = TensorDict({"next": {"reward": torch.randn(size, 1), "done": done, "terminated": done.clone()}}, [size])
    ahead = {"observation": torch.randn(*shape, OBSERVATIONS)}
    if algorithm in TEAMS:
        data.update({"agents": TensorDict(own, shape), ("next", "agents"): TensorDict(ahead, shape)})
    else:
        data.update({**own, "next": ahead})
    if masked:
        data["collector", "mask"] = torch.arange(size) < size * 3 // 4
    return data
