"""Tiny networks and random batches, for trying a loss and for the manual's examples.

Observations have 3 features. A continuous action has 2, and a discrete one 4 choices. With a ``group``, the entries
lie under that key and have a dimension of 2 agents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl import modules as rl
from torchrl.data import Bounded, Composite, Unbounded
from torchrl.envs import DreamerEnv

from rlcore.batch.keys import Key, join
from rlcore.functional.policy import hard_gumbel
from rlcore.functional.two_hot import symexp_bins, two_hot_decode
from rlcore.modules import QuantileMean

__all__ = [
    "action_critic",
    "batch",
    "categorical_actor",
    "deterministic_actor",
    "dreamer",
    "dreamer_batch",
    "dreamer_v3",
    "gaussian_actor",
    "q_network",
    "quantile_network",
    "state_critic",
]


def _keys(group: str | None, *names: str) -> list[Key]:
    return [join(group or (), name) for name in names]


def _module(inner: Callable[..., object], reads: Sequence[Key], writes: Sequence[Key]) -> TensorDictModule:
    return TensorDictModule(inner, [*reads], [*writes])


def _mlp(inputs: int, outputs: Any) -> Any:
    return rl.MLP(inputs, outputs, num_cells=[16])


def gaussian_actor(group: str | None = None) -> Any:
    """A ``TanhNormal`` policy."""
    observation, loc, scale, action = _keys(group, "observation", "loc", "scale", "action")
    trunk = _module(nn.Sequential(_mlp(3, 4), NormalParamExtractor()), [observation], [loc, scale])
    return rl.ProbabilisticActor(trunk, [loc, scale], [action], distribution_class=rl.TanhNormal, return_log_prob=True)


def categorical_actor(group: str | None = None) -> Any:
    """A categorical policy whose actions are indices."""
    observation, logits, action = _keys(group, "observation", "logits", "action")
    trunk, kind = _module(_mlp(3, 4), [observation], [logits]), torch.distributions.Categorical
    return rl.ProbabilisticActor(trunk, [logits], [action], distribution_class=kind, return_log_prob=True)


def deterministic_actor(group: str | None = None) -> TensorDictModule:
    """A policy with actions in [-1, 1]."""
    return _module(nn.Sequential(_mlp(3, 2), nn.Tanh()), _keys(group, "observation"), _keys(group, "action"))


def state_critic(group: str | None = None) -> TensorDictModule:
    """V(s)."""
    return _module(_mlp(3, 1), _keys(group, "observation"), _keys(group, "state_value"))


def action_critic(group: str | None = None, outputs: int = 1) -> TensorDictModule:
    """Q(s, a) of a continuous action, or ``outputs`` quantiles of it."""
    return _module(_mlp(5, outputs), _keys(group, "observation", "action"), _keys(group, "state_action_value"))


def q_network(group: str | None = None, support: Tensor | None = None) -> Any:
    """A greedy policy with a value for each action, or a distribution of values over ``support``."""
    if support is not None:
        return rl.DistributionalQValueActor(_mlp(3, (len(support), 4)), support, action_space="categorical")
    observation, *outputs = _keys(group, "observation", "action", "action_value", "chosen_action_value")
    head = rl.QValueModule("categorical", outputs[1], out_keys=outputs)
    return TensorDictSequential(_module(_mlp(3, 4), [observation], [outputs[1]]), head)


def quantile_network(group: str | None = None) -> TensorDictSequential:
    """A greedy policy with five quantiles of each action's return."""
    observation, quantiles, *outputs = _keys(
        group, "observation", "quantiles", "action", "action_value", "chosen_action_value"
    )
    trunk = _module(nn.Sequential(_mlp(3, (5, 4)), QuantileMean()), [observation], [quantiles, outputs[1]])
    return TensorDictSequential(trunk, rl.QValueModule("categorical", outputs[1], out_keys=outputs))


def batch(group: str | None = None, discrete: bool = False, size: tuple[int, ...] = (8,)) -> TensorDict:
    """Random transitions, in which time is the last dimension of ``size`` and no episode ends."""
    shape = size if group is None else (*size, 2)
    visited = torch.randn(*size[:-1], size[-1] + 1, *shape[len(size) :], 3)
    now = {
        "observation": visited.narrow(len(size) - 1, 0, size[-1]).clone(),
        "action": torch.randint(4, shape) if discrete else torch.rand(*shape, 2) * 2 - 1,
        "action_log_prob": torch.full(shape, 0.25).log(),
    }
    ahead = {
        "observation": visited.narrow(len(size) - 1, 1, size[-1]).clone(),
        "reward": torch.randn(*shape, 1),
    }
    data = TensorDict(
        {("next", name): torch.zeros(*size, 1, dtype=torch.bool) for name in ("done", "terminated")}, size
    )
    if group is None:
        return data.update({**now, "next": ahead})
    return data.update({group: TensorDict(now, shape), ("next", group): TensorDict(ahead, shape)})


def dreamer(observations: int = 3, actions: int = 2, width: int = 8, latent: int = 4) -> SimpleNamespace:
    """Dreamer's ``world_model``, imagined ``env``, ``actor`` and ``critic`` for vector observations."""

    def net(inputs: int, outputs: int, reads: list[Key], writes: Key) -> TensorDictModule:
        return _module(rl.MLP(inputs, outputs, num_cells=[width] * 2, activation_class=nn.ELU), reads, [writes])

    action_spec, features = Bounded(-1.0, 1.0, (actions,)), latent + width
    now: list[Key] = ["state", "belief"]
    ahead = [join("next", key) for key in now]
    prior = rl.RSSMPrior(action_spec, width, width, latent, action_dim=actions)
    posterior = rl.RSSMPosterior(hidden_dim=width, state_dim=latent, rnn_hidden_dim=width, obs_embed_dim=width)
    rollout = rl.RSSMRollout(
        _module(prior, [*now, "action"], [("next", "prior_mean"), ("next", "prior_std"), "_", ahead[1]]),
        _module(
            posterior,
            [ahead[1], ("next", "encoded")],
            [("next", "posterior_mean"), ("next", "posterior_std"), ahead[0]],
        ),
    )
    encoder = net(observations, width, [("next", "observation")], ("next", "encoded"))
    decoder, reward = (
        net(features, observations, ahead, ("next", "reco_observation")),
        net(features, 1, ahead, ("next", "reward")),
    )
    imagination = rl.WorldModelWrapper(
        _module(prior, [*now, "action"], ["_", "_", *now]),
        _module(reward.module, now, ["reward"]),
    )
    return SimpleNamespace(
        world_model=rl.WorldModelWrapper(TensorDictSequential(encoder, rollout, decoder), reward),
        env=_imagined_env(imagination, latent, width, actions),
        actor=_latent_actor(net(features, 2 * actions, now, "moments")),
        critic=net(features, 1, now, "state_value"),
    )


def _imagined_env(imagination: nn.Module, latent: int, width: int, actions: int) -> Any:
    env = DreamerEnv(imagination, torch.Size([latent]), torch.Size([width]))
    env.observation_spec = Composite(state=Unbounded(latent), belief=Unbounded(width))
    env.state_spec = env.observation_spec.clone()
    env.reward_spec = Unbounded(1)
    env.action_spec = Bounded(-1.0, 1.0, (actions,))
    return env


def _latent_actor(moments: TensorDictModule) -> Any:
    trunk = TensorDictSequential(moments, _module(NormalParamExtractor(), ["moments"], ["loc", "scale"]))
    return rl.ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=rl.TanhNormal)


def _draw_state(logits: Tensor) -> Tensor:
    return hard_gumbel(logits, logits.new_ones(())).flatten(-2)


class _Dynamics(nn.Module):
    """A belief of 8 features, and a state of two variables with two classes each."""

    def __init__(self) -> None:
        super().__init__()
        self.cell = _mlp(14, 8)
        self.prior = _mlp(8, (2, 2))

    def forward(self, state: Tensor, belief: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        belief = self.cell(state, belief, action).tanh()
        logits = self.prior(belief)
        return logits, _draw_state(logits), belief


class _Filter(nn.Module):
    """Follows the observations of a sequence from its first state."""

    def __init__(self, dynamics: _Dynamics) -> None:
        super().__init__()
        self.dynamics = dynamics
        self.posterior = _mlp(11, (2, 2))

    def forward(self, state: Tensor, belief: Tensor, actions: Tensor, observations: Tensor) -> tuple[Tensor, ...]:
        state, belief, steps, time = state[..., 0, :], belief[..., 0, :], [], actions.ndim - 2
        for action, observation in zip(actions.unbind(time), observations.unbind(time), strict=True):
            prior, _, belief = self.dynamics(state, belief, action)
            posterior = self.posterior(belief, observation)
            state = _draw_state(posterior)
            steps.append((prior, posterior, state, belief))
        return tuple([torch.stack(column, time) for column in zip(*steps, strict=True)])


class _TwoHotHead(nn.Module):
    """Gives logits and their mean. Far bins start unlikely, or a random head would predict millions."""

    bins: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.net = _mlp(inputs, 255)
        self.register_buffer("bins", symexp_bins(255))
        self.register_buffer("tails", -2 * self.bins.abs().log1p())

    def forward(self, *features: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.net(*features) + self.tails
        return logits, two_hot_decode(logits, self.bins).unsqueeze(-1)


def dreamer_v3() -> SimpleNamespace:
    """DreamerV3's ``world_model``, ``env``, ``continuation``, ``actor`` and ``critic``, for ``dreamer_batch()``."""

    def ahead(*names: str) -> list[Key]:
        return [("next", name) for name in names]

    now, dynamics, reward, goes_on = ["state", "belief"], _Dynamics(), _TwoHotHead(12), _mlp(12, 1)
    filtered = ahead("prior_logits", "posterior_logits", *now)
    world_model = TensorDictSequential(
        _module(_Filter(dynamics), [*now, "action", *ahead("observation")], filtered),
        _module(_mlp(12, 3), ahead(*now), ahead("reco_observation")),
        _module(reward, ahead(*now), ahead("reward_logits", "reward")),
        _module(goes_on, ahead(*now), ahead("continue_pred")),
    )
    imagination = rl.WorldModelWrapper(
        _module(dynamics, [*now, "action"], ["_", *now]), _module(reward, now, ["_", "reward"])
    )
    return SimpleNamespace(
        world_model=world_model,
        env=_imagined_env(imagination, 4, 8, 2),
        continuation=TensorDictSequential(
            _module(goes_on, now, ["continue_pred"]), _module(nn.Sigmoid(), ["continue_pred"], ["continuation"])
        ),
        actor=_latent_actor(_module(_mlp(12, 4), now, ["moments"])),
        critic=_module(_TwoHotHead(12), now, ["state_value_logits", "state_value"]),
    )


def dreamer_batch(size: tuple[int, int] = (2, 5)) -> TensorDict:
    """``batch`` with the latent state that the networks of ``dreamer()`` and ``dreamer_v3()`` start from."""
    return batch(size=size).update({"state": torch.randn(*size, 4), "belief": torch.randn(*size, 8)})
