"""Updates on sequences and under masks: each as a loss of either library, and by hand on the same layers."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import plain
import torch
import torch.nn.functional as F
from real_networks import ACTIONS, OBSERVATIONS, CellAgent, collected, ending, ppo_total
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import Tensor, nn
from torch.distributions import Categorical
from torchrl import modules as rl

import rlcore

AGENTS, WIDTH = 2, 64
Data = dict[str, Tensor]


class ByHand(nn.Module):
    """Copies of some layers, perhaps with targets. A call returns the total loss of what ``read`` gave."""

    has_targets = False

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.layers = copy.deepcopy(nn.ModuleList(layers))
        self.targets = copy.deepcopy(self.layers).requires_grad_(False) if self.has_targets else nn.ModuleList()
        self._pairs = [*self.targets.parameters()], [*self.layers.parameters()]

    @torch.no_grad()
    def update_targets(self) -> None:
        if self.has_targets:
            torch._foreach_lerp_(*self._pairs, 0.005)

    @staticmethod
    def read(batch: TensorDict) -> Data:
        return dict(batch.flatten_keys("_").items())


class Work(NamedTuple):
    """``loss`` builds one for a library, and ``batch`` draws a new one."""

    loss: Callable[[ModuleType], Any]
    by_hand: Callable[[], ByHand]
    batch: Callable[[], TensorDict]


def unrolled(agent: nn.Module, observations: Tensor, state: Tensor) -> Tensor:
    values = []
    for observation in observations.unbind(1):
        value, state = agent(observation, state)
        values.append(value)
    return torch.stack(values, 1)


class Looping(nn.Module):
    """TorchRL's losses do not carry a cell's state through time, so its users write this."""

    def __init__(self, agent: nn.Module) -> None:
        super().__init__()
        self.agent = agent

    def forward(self, observations: Tensor, states: Tensor) -> Tensor:
        return unrolled(self.agent, observations, states[:, 0])


class QMixByHand(ByHand):
    has_targets = True

    def forward(self, data: Data) -> Tensor:
        now, later, first = data["agents_observation"], data["next_agents_observation"], data["agents_h"][:, 0]
        value = self.layers[1](unrolled(self.layers[0], now, first).gather(-1, data["agents_action"][..., None]), now)
        with torch.no_grad():
            ahead = unrolled(self.targets[0], torch.cat([now[:, :1], later], 1), first)[:, 1:]
            best = ahead.masked_fill(~data["next_agents_action_mask"], -1e9).amax(-1, True)
            target = data["next_reward"] + plain.GAMMA * ~data["next_terminated"] * self.targets[1](best, later)
        return ((value - target).square()[..., 0] * data["collector_mask"]).sum() / data["collector_mask"].sum()


def recurrent_qmix(steps: int = 50) -> Work:
    """EPyMARL's agent, on 32 padded episodes with action masks."""
    agent, mixer = CellAgent(), rl.QMixer((AGENTS, OBSERVATIONS), 32, AGENTS, "cpu")
    observed, h, legal, action, values, chosen = (
        ("agents", name)
        for name in ("observation", "h", "action_mask", "action", "action_value", "chosen_action_value")
    )

    def loss(library: ModuleType) -> Any:
        own = copy.deepcopy(agent)
        is_ours = library is rlcore.objectives
        body = (
            Module(own, [observed, h], [values, ("next", *h)])
            if is_ours
            else Module(Looping(own), [observed, h], [values])
        )
        head = rl.QValueModule("categorical", values, legal, out_keys=[action, values, chosen])
        mixing = Module(copy.deepcopy(mixer), [chosen, observed], ["chosen_action_value"])
        return library.QMixerLoss(Sequence(body, head), mixing, action_space="categorical")

    def batch() -> TensorDict:
        size, time, lengths = (32, steps, AGENTS), torch.arange(steps), torch.randint(steps // 2, steps + 1, (32, 1))
        seen, taken = torch.randn(32, steps + 1, AGENTS, OBSERVATIONS), torch.randint(ACTIONS, (32, steps + 1, AGENTS))
        allowed = (torch.rand(*taken.shape, ACTIONS) < 0.7) | F.one_hot(taken, ACTIONS).bool()
        states, ahead = [torch.zeros(32, AGENTS, WIDTH)], ending(32, steps)
        with torch.no_grad():
            for observation in seen[:, :-1].unbind(1):
                states.append(agent(observation, states[-1])[1])
        agents = TensorDict(observation=seen, action_mask=allowed, h=torch.stack(states, 1), batch_size=taken.shape)
        ahead["done"][..., 0] = ahead["terminated"][..., 0] = time == lengths - 1
        now = agents[:, :-1].set("action", taken[:, :-1])
        entries = {"agents": now, "next": {**ahead, "agents": agents[:, 1:]}, "collector": {"mask": time < lengths}}
        return TensorDict(entries, size[:2]).clone()

    return Work(loss, lambda: QMixByHand(agent, mixer), batch)


def ppo_loss(library: ModuleType, trunk: list[nn.Module], policy: nn.Module, value: nn.Module, **options: Any) -> Any:
    read = ["features" if trunk else "observation"]
    body = Sequence(*trunk, Module(policy, read, ["logits"]))
    actor = rl.ProbabilisticActor(body, ["logits"], distribution_class=Categorical, return_log_prob=True)
    return library.ClipPPOLoss(actor, Sequence(*trunk, Module(value, read, ["state_value"])), **options)


class RecurrentPPOByHand(ByHand):
    """As in CleanRL's ``ppo_atari_lstm.py``, a flag clears the state. This takes a cell, which is quicker."""

    def forward(self, data: Data) -> Tensor:
        weights, outputs = self.layers[0].all_weights[0], []
        state = [data[f"recurrent_state_{name}"][:, 0, 0] for name in "hc"]
        for observation, goes_on in zip(data["observation"].unbind(1), (~data["is_init"]).unbind(1), strict=True):
            state = torch.lstm_cell(observation, [one * goes_on for one in state], *weights)
            outputs.append(state[0])
        features = torch.stack(outputs, 1)
        return ppo_total(self.layers[1](features), self.layers[2](features), data)


def recurrent_ppo(rows: int = 16, steps: int = 40) -> Work:
    """A shared ``LSTMModule``, on rows in which episodes start anywhere."""
    memory = rl.LSTMModule(OBSERVATIONS, WIDTH, in_key="observation", out_key="features")
    heads = nn.Linear(WIDTH, ACTIONS), nn.Linear(WIDTH, 1)

    def batch() -> TensorDict:
        ahead, starts = ending(rows, steps), torch.rand(rows, steps + 1, 1) < 0.05
        ahead["done"] = ahead["terminated"] = starts[:, 1:]
        states = {
            f"recurrent_state_{name}": torch.randn(rows, steps, 1, WIDTH) * ~starts[:, :-1, None] / 10 for name in "hc"
        }
        data = {"observation": torch.randn(rows, steps, OBSERVATIONS), "is_init": starts[:, :-1], "next": ahead}
        return TensorDict({**data, **states, **collected(rows, steps)}, [rows, steps]).clone()

    def loss(library: ModuleType) -> Any:
        return ppo_loss(library, [copy.deepcopy(memory)], *copy.deepcopy(heads))

    return Work(loss, lambda: RecurrentPPOByHand(memory.lstm, *heads), batch)


class MaskedPPOByHand(ByHand):
    def forward(self, data: Data) -> Tensor:
        real = data["collector_mask"]
        data = {name: data[name][real] for name in ("observation", *collected(1))}
        logits, value = (network(data["observation"]) for network in self.layers[:2])
        for norm in self.layers[2:]:
            norm.update(data["value_target"])
            value, data["value_target"] = norm.normalize(value), norm.normalize(data["value_target"])
        return ppo_total(logits, value, data)


def masked_ppo(norm: str) -> Work:
    """MLPs with a ``value_norm`` or with BatchNorm, on 96 steps of which a varying part is padding."""
    options = {"norm_class": nn.BatchNorm1d, "norm_kwargs": {"num_features": WIDTH}} if norm == "BatchNorm" else {}
    layers = [rl.MLP(OBSERVATIONS, outputs, num_cells=[WIDTH, WIDTH], **options) for outputs in (ACTIONS, 1)]
    norms = [] if options else [rl.RunningValueNorm()]

    def batch() -> TensorDict:
        data = {"observation": torch.randn(96, OBSERVATIONS), "collector": {"mask": torch.rand(96) < 0.8}}
        return TensorDict({**data, **collected(96), "next": ending(96)}, [96])

    def loss(library: ModuleType) -> Any:
        return ppo_loss(library, [], *copy.deepcopy(layers), value_norm=copy.deepcopy(norms[0]) if norms else None)

    return Work(loss, lambda: MaskedPPOByHand(*layers, *norms), batch)


def dreamer_v3() -> tuple[Any, list[TensorDict]]:
    """The example's loss, and three batches of its size."""
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
    import dreamer

    agent, size = dreamer.dreamer_v3(), (16, dreamer.STEPS)
    sizes = {"state": agent.latent, "belief": dreamer.WIDTH, "action": 2}

    def batch() -> TensorDict:
        ahead = TensorDict(observation=torch.randn(*size, 2), **ending(*size), batch_size=size).exclude("done")
        return TensorDict({name: torch.rand(*size, width) for name, width in sizes.items()}, size).set("next", ahead)

    return agent.loss, [batch() for _ in range(3)]
