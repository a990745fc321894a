"""Updates on CNNs, RNNs and attention: each as an rlcore loss, and as one would write it by hand on the same layers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass

import plain
import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl import modules as rl

from rlcore import objectives

OBSERVATIONS, ACTIONS, AGENTS, WIDTH = 17, 6, 5, 128


@dataclass
class Workload:
    """A loss with its batch, and a hand-written ``total`` on copies of its layers."""

    loss: objectives.LossModule
    batch: TensorDict
    total: Callable[[], Tensor]
    trained: nn.Module
    sources: nn.Module | None = None
    targets: nn.Module | None = None


def cnn() -> nn.Module:
    """The network of Mnih et al. (2015), on four frames of 84 by 84."""
    convolutions = [
        nn.Conv2d(4, 32, 8, 4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, 2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
    ]
    return nn.Sequential(*convolutions, nn.Flatten(-3), nn.Linear(3136, 512), nn.ReLU())


def ending(*size: int) -> dict[str, Tensor]:
    done = torch.zeros(*size, 1, dtype=torch.bool)
    return {"reward": torch.randn(*size, 1), "done": done, "terminated": done.clone()}


def collected(*size: int) -> dict[str, Tensor]:
    return {
        "action": torch.randint(ACTIONS, size),
        "action_log_prob": 0.05 * torch.randn(size) - 1.8,
        "advantage": torch.randn(*size, 1),
        "value_target": torch.randn(*size, 1),
    }


def ppo_total(logits: Tensor, value: Tensor, data: dict[str, Tensor]) -> Tensor:
    log_probs, advantage = logits.log_softmax(-1), data["advantage"][..., 0]
    ratio = (log_probs.gather(-1, data["action"][..., None])[..., 0] - data["action_log_prob"]).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
    entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
    return F.smooth_l1_loss(value, data["value_target"]) - gain - 0.01 * entropy


def two_heads(trunk: nn.Module, policy: nn.Module, value: nn.Module) -> objectives.LossModule:
    body = Sequence(trunk, Module(policy, ["features"], ["logits"]))
    actor = rl.ProbabilisticActor(body, ["logits"], distribution_class=Categorical, return_log_prob=True)
    return objectives.ClipPPOLoss(actor, Sequence(trunk, Module(value, ["features"], ["state_value"])))


def ppo_cnn() -> Workload:
    layers = nn.ModuleList([cnn(), nn.Linear(512, ACTIONS), nn.Linear(512, 1)])
    trunk, policy, value = own = copy.deepcopy(layers)
    data = {"pixels": torch.rand(64, 4, 84, 84), **collected(64)}

    def total() -> Tensor:
        features = trunk(data["pixels"])
        return ppo_total(policy(features), value(features), data)

    loss = two_heads(Module(layers[0], ["pixels"], ["features"]), *layers[1:])
    return Workload(loss, TensorDict(data, [64]), total, own)


def ppo_lstm() -> Workload:
    memory = rl.LSTMModule(OBSERVATIONS, WIDTH, in_key="observation", out_key="features")
    layers = nn.ModuleList([memory.lstm, nn.Linear(WIDTH, ACTIONS), nn.Linear(WIDTH, 1)])
    lstm, policy, value = own = copy.deepcopy(layers)
    states = {f"recurrent_state_{name}": 0.1 * torch.randn(16, 40, 1, WIDTH) for name in "hc"}
    data = {"observation": torch.randn(16, 40, OBSERVATIONS), **states, **collected(16, 40)}

    def total() -> Tensor:
        features = lstm(data["observation"], [x[:, 0].transpose(0, 1).contiguous() for x in states.values()])[0]
        return ppo_total(policy(features), value(features), data)

    batch = TensorDict(data, [16, 40]).update({"is_init": torch.zeros(16, 40, 1) > 0, "next": ending(16, 40)})
    return Workload(two_heads(memory, *layers[1:]), batch, total, own)


class GRUAgents(nn.Module):
    """The agents of Rashid et al. (2018), on ``[episodes, steps, agents, features]``."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(OBSERVATIONS, 64), nn.Linear(64, ACTIONS)
        self.gru = nn.GRU(64, 64, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.gru(self.first(x).relu().transpose(1, 2).flatten(0, 1))[0]
        return self.last(hidden.unflatten(0, (len(x), -1)).transpose(1, 2))


def qmix_gru() -> Workload:
    layers = nn.ModuleList([GRUAgents(), rl.QMixer((AGENTS, OBSERVATIONS), 32, AGENTS, "cpu")])
    own, targets = copy.deepcopy(layers), copy.deepcopy(layers).requires_grad_(False)
    lengths, time = torch.randint(30, 61, (32, 1)), torch.arange(60)
    real, seen, ahead = time < lengths, torch.randn(32, 61, AGENTS, OBSERVATIONS), ending(32, 60)
    ahead["done"][..., 0] = ahead["terminated"][..., 0] = time == lengths - 1
    now, later, action = seen[:, :-1].clone(), seen[:, 1:].clone(), torch.randint(ACTIONS, (32, 60, AGENTS))

    def total() -> Tensor:
        value = own[1](own[0](now).gather(-1, action[..., None]), now)
        with torch.no_grad():
            best = targets[1](targets[0](seen)[:, 1:].amax(-1, True), later)
        error = (value - ahead["reward"] - plain.GAMMA * ~ahead["terminated"] * best).square()
        return (error[..., 0] * real).sum() / real.sum()

    action_key, values, chosen, observed = (
        ("agents", name) for name in ("action", "action_value", "chosen_action_value", "observation")
    )
    head = rl.QValueModule("categorical", values, out_keys=[action_key, values, chosen])
    loss = objectives.QMixerLoss(
        Sequence(Module(layers[0], [observed], [values]), head),
        Module(layers[1], [chosen, observed], ["chosen_action_value"]),
        action_space="categorical",
    )
    agents = TensorDict(observation=now, action=action, batch_size=action.shape)
    ahead_too = {**ahead, "agents": TensorDict(observation=later, batch_size=action.shape)}
    batch = TensorDict(agents=agents, next=ahead_too, collector={"mask": real}, batch_size=[32, 60])
    return Workload(loss, batch, total, own, own, targets)


def sac_cnn() -> Workload:
    encoder, policy = Module(cnn(), ["pixels"], ["features"]), rl.MLP(512, 2 * ACTIONS, num_cells=[256])
    body = Sequence(encoder, Module(nn.Sequential(policy, NormalParamExtractor()), ["features"], ["loc", "scale"]))
    head = Module(rl.MLP(512 + ACTIONS, 1, num_cells=[256]), ["features", "action"], ["state_action_value"])
    loss = objectives.SACLoss(
        rl.ProbabilisticActor(body, ["loc", "scale"], distribution_class=rl.TanhNormal),
        Sequence(encoder, head),
        target_entropy=-ACTIONS,
        encoder_trained_by="critics",
    )
    heads = [plain.layers(loss.qvalue_network), plain.layers(loss.qvalue_network_others[0])]
    critics, actor = nn.ModuleList([copy.deepcopy(encoder.module), *heads]), plain.layers(policy)
    targets, log_alpha = copy.deepcopy(critics).requires_grad_(False), nn.Parameter(torch.zeros(()))
    now, later, action, ahead = *torch.rand(2, 32, 4, 84, 84), torch.randn(32, ACTIONS).tanh(), ending(32)

    def values(networks: nn.ModuleList, features: Tensor, action: Tensor) -> list[Tensor]:
        pair = torch.cat([features, action], -1)
        return [networks[index](pair)[:, 0] for index in (1, 2)]

    def total() -> Tensor:
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            drawn, log_prob = plain.sample(*plain.moments(actor(critics[0](later))))
            soft = torch.minimum(*values(targets, targets[0](later), drawn)) - alpha * log_prob
            target = ahead["reward"][:, 0] + plain.GAMMA * ~ahead["terminated"][:, 0] * soft
        features = critics[0](now)
        first, second = (F.smooth_l1_loss(q, target) for q in values(critics, features, action))
        drawn, log_prob = plain.sample(*plain.moments(actor(features.detach())))
        critics.requires_grad_(False)
        value = torch.minimum(*values(critics, features.detach(), drawn))
        critics.requires_grad_(True)
        return first + second + (alpha * log_prob - value).mean() - log_alpha * (log_prob.detach() - ACTIONS).mean()

    batch = TensorDict(pixels=now, action=action, next={"pixels": later, **ahead}, batch_size=[32])
    trained = nn.ModuleList([critics, actor, nn.ParameterList([log_alpha])])
    return Workload(loss, batch, total, trained, critics, targets)


def mappo_attention() -> Workload:
    def network(outputs: int) -> nn.Module:
        block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True)
        return nn.Sequential(nn.Linear(OBSERVATIONS, WIDTH), block, nn.Linear(WIDTH, outputs))

    layers = nn.ModuleList([network(ACTIONS), network(1)])
    policy, value = own = copy.deepcopy(layers)
    data = {"observation": torch.randn(256, AGENTS, OBSERVATIONS), **collected(256, AGENTS)}
    observed, logits, action, values = (("agents", name) for name in ("observation", "logits", "action", "state_value"))
    actor = rl.ProbabilisticActor(
        Module(layers[0], [observed], [logits]),
        [logits],
        [action],
        distribution_class=Categorical,
        return_log_prob=True,
    )
    loss = objectives.MAPPOLoss(actor, Module(layers[1], [observed], [values]), normalize_advantage=False)
    loss.set_group("agents")
    batch = TensorDict(agents=TensorDict(data, [256, AGENTS]), batch_size=[256])
    return Workload(loss, batch, lambda: ppo_total(policy(data["observation"]), value(data["observation"]), data), own)


WORKLOADS = {
    "PPO, shared CNN": ppo_cnn,
    "PPO, shared LSTM": ppo_lstm,
    "QMIX, GRU agents": qmix_gru,
    "SAC, shared CNN": sac_cnn,
    "MAPPO, attention": mappo_attention,
}


class OwnMLP(nn.Module):
    """A small network as a user writes it. No short cut knows its class."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.last(self.second(self.first(torch.cat(inputs, -1)).relu()).relu())


class CellAgent(nn.Module):
    """The agent of EPyMARL, which takes one step from its state."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.cell, self.last = nn.Linear(OBSERVATIONS, 64), nn.GRUCell(64, 64), nn.Linear(64, ACTIONS)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        h = self.cell(self.first(x).relu().flatten(0, -2), None if h is None else h.flatten(0, -2))
        h = h.unflatten(0, x.shape[:-1])
        return self.last(h), h


def own_td3() -> tuple[objectives.LossModule, TensorDict]:
    actor = Module(OwnMLP(OBSERVATIONS, ACTIONS), ["observation"], ["action"])
    critic = Module(OwnMLP(OBSERVATIONS + ACTIONS, 1), ["observation", "action"], ["state_action_value"])
    now, later = torch.randn(2, 96, OBSERVATIONS)
    data = {"observation": now, "action": torch.rand(96, ACTIONS), "next": {"observation": later, **ending(96)}}
    return objectives.TD3Loss(actor, critic, bounds=(-1, 1)), TensorDict(data, [96])


def own_recurrent_dqn() -> tuple[objectives.LossModule, TensorDict]:
    agent, seen = (
        Module(CellAgent(), ["observation", "h"], ["action_value", ("next", "h")]),
        torch.randn(32, 11, OBSERVATIONS),
    )
    data = {
        "observation": seen[:, :-1],
        "action": torch.randint(ACTIONS, (32, 10)),
        "is_init": torch.zeros(32, 10, 1) > 0,
    }
    batch = TensorDict(data, [32, 10]).set("next", {"observation": seen[:, 1:], **ending(32, 10)}).clone()
    return objectives.DQNLoss(agent, action_space="categorical"), batch


# These have no hand-written version.
OWN_MODULES = {"TD3, own modules": own_td3, "DQN, own GRU cell": own_recurrent_dqn}
