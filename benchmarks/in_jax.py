"""The hand-written updates of PPO, SAC and recurrent QMIX in JAX, each as one jitted function."""

from __future__ import annotations

import math
import os
from typing import Any

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1")

import jax
import jax.numpy as jnp
import plain
import torch
from torch import nn


def array(x: torch.Tensor) -> Any:
    return jnp.array(x.detach().numpy())


def weights_of(network: nn.Sequential) -> list[Any]:
    return [(array(layer.weight.T), array(layer.bias)) for layer in network if isinstance(layer, nn.Linear)]


def mlp(weights: list[Any], x: Any, activation: Any) -> Any:
    for weight, bias in weights[:-1]:
        x = activation(x @ weight + bias)
    return x @ weights[-1][0] + weights[-1][1]


def moments(output: Any) -> tuple[Any, Any]:
    loc, raw = jnp.split(output, 2, -1)
    return loc, jax.nn.softplus(raw + plain.SCALE_BIAS) + 0.01


def log_prob(x: Any, z: Any, scale: Any) -> Any:
    normal = -0.5 * z**2 - jnp.log(scale) - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - x - jax.nn.softplus(-2 * x))).sum(-1)


def huber(error: Any) -> Any:
    return jnp.where(jnp.abs(error) < 1, 0.5 * error**2, jnp.abs(error) - 0.5)


def ppo(params: Any, _: Any, data: Any, noise: Any) -> Any:
    loc, scale = moments(mlp(params["actor"], data["obs"], jnp.tanh))
    x = jnp.arctanh(jnp.clip(data["action"], -0.999999, 0.999999))
    ratio = jnp.exp(log_prob(x, (x - loc) / scale, scale) - data["old"])
    gain = jnp.minimum(ratio * data["advantage"], jnp.clip(ratio, 0.8, 1.2) * data["advantage"])
    entropy = -log_prob(loc + scale * noise[0], noise[0], scale)
    error = huber(mlp(params["critic"], data["obs"], jnp.tanh)[:, 0] - data["target"])
    return error.mean() - gain.mean() - 0.01 * entropy.mean()


def sac(params: Any, targets: Any, data: Any, noise: Any) -> Any:
    def sample(obs: Any, z: Any) -> tuple[Any, Any]:
        loc, scale = moments(mlp(params["actor"], obs, jax.nn.relu))
        return jnp.tanh(loc + scale * z), log_prob(loc + scale * z, z, scale)

    def values(critics: Any, obs: Any, action: Any) -> list[Any]:
        return [mlp(critic, jnp.concatenate([obs, action], -1), jax.nn.relu)[:, 0] for critic in critics]

    stop = jax.lax.stop_gradient
    alpha = stop(jnp.exp(params["log_alpha"]))
    action, logp = sample(data["next_obs"], noise[0])
    next_value = jnp.minimum(*values(targets, data["next_obs"], action)) - alpha * logp
    target = stop(data["reward"] + plain.GAMMA * data["alive"] * next_value)
    fit = sum(huber(q - target) for q in values(params["critics"], data["obs"], data["action"])).mean()
    action, logp = sample(data["obs"], noise[1])
    actor_loss = (alpha * logp - jnp.minimum(*values(stop(params["critics"]), data["obs"], action))).mean()
    return fit + actor_loss - params["log_alpha"] * (stop(logp) - action.shape[-1]).mean()


def adam(params: Any, grads: Any, first: Any, second: Any, count: Any, lr: float) -> tuple[Any, Any, Any, Any]:
    count += 1
    first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
    second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
    rate, correction = lr / (1 - 0.9**count), 1 - 0.999**count
    params = jax.tree.map(lambda p, m, v: p - rate * m / (jnp.sqrt(v / correction) + 1e-8), params, first, second)
    return params, first, second, count


class Jitted:
    """Starts from the weights of a hand-written PyTorch update."""

    def __init__(self, hand: Any, lr: float) -> None:
        is_sac = isinstance(hand, plain.SAC)
        self.draws, loss = (2, sac) if is_sac else (1, ppo)
        self.names = ["obs", "action", *(["next_obs", "reward", "alive"] if is_sac else ["old", "advantage", "target"])]
        params: dict[str, Any] = {"actor": weights_of(hand.actor)}
        if is_sac:
            params |= {"critics": [weights_of(one) for one in hand.critics], "log_alpha": array(hand.log_alpha)}
        else:
            params["critic"] = weights_of(hand.critic)
        targets = [weights_of(one) for one in hand.target_critics] if is_sac else []
        zeros = [jax.tree.map(jnp.zeros_like, params) for _ in range(2)]
        self.state = (params, targets, *zeros, jnp.zeros(()), jax.random.key(0))

        def update(state: Any, data: Any, noise: Any) -> Any:
            params, targets, first, second, count, key = state
            if noise is None:
                key, own = jax.random.split(key)
                noise = jax.random.normal(own, (self.draws, *data["action"].shape))
            value, grads = jax.value_and_grad(loss)(params, targets, data, noise)
            params, first, second, count = adam(params, grads, first, second, count, lr)
            targets = jax.tree.map(lambda t, p: t + 0.005 * (p - t), targets, params["critics"]) if targets else targets
            return (params, targets, first, second, count, key), value

        def fit(state: Any, data: Any, epochs: int, size: int) -> Any:
            key, *keys = jax.random.split(state[-1], epochs + 1)
            rows = jnp.concatenate([jax.random.permutation(one, len(data["obs"])) for one in keys]).reshape(-1, size)
            minibatches = jax.tree.map(lambda x: x[rows], data)
            return jax.lax.scan(lambda state, one: update(state, one, None), (*state[:-1], key), minibatches)

        self.update = jax.jit(update, donate_argnums=0)
        self._fit = jax.jit(fit, donate_argnums=0, static_argnums=(2, 3))

    def fit(self, data: dict[str, Any], epochs: int, size: int) -> None:
        self.state, values = self._fit(self.state, data, epochs, size)
        values.block_until_ready()

    def data_of(self, hand: Any) -> dict[str, Any]:
        return {name: array(getattr(hand, name)) for name in self.names}

    def step(self, data: dict[str, Any], with_torchs_noise: bool = False) -> None:
        shape = data["action"].shape
        noise = jnp.stack([array(torch.randn(shape)) for _ in range(self.draws)]) if with_torchs_noise else None
        self.state, value = self.update(self.state, data, noise)
        value.block_until_ready()

    def weights(self) -> torch.Tensor:
        return torch.cat([torch.tensor(jax.device_get(x)).flatten() for x in jax.tree.leaves(self.state[0])])


def linear(weights: dict[str, Any], name: str, x: Any, suffix: str = "") -> Any:
    return x @ weights[f"{name}.weight{suffix}"].T + weights[f"{name}.bias{suffix}"]


def unrolled(weights: dict[str, Any], observations: Any, first: Any) -> Any:
    def step(h: Any, observation: Any) -> Any:
        x = jax.nn.relu(linear(weights, "0.first", observation))
        inner, outer = (jnp.split(linear(weights, "0.cell", *one), 3, -1) for one in ((x, "_ih"), (h, "_hh")))
        reset, keep = jax.nn.sigmoid(inner[0] + outer[0]), jax.nn.sigmoid(inner[1] + outer[1])
        h = (1 - keep) * jnp.tanh(inner[2] + reset * outer[2]) + keep * h
        return h, linear(weights, "0.last", h)

    return jax.lax.scan(step, first, observations.swapaxes(0, 1))[1].swapaxes(0, 1)


def mixed(weights: dict[str, Any], values: Any, observations: Any) -> Any:
    state = observations.reshape(*observations.shape[:2], -1)
    first = jnp.abs(linear(weights, "1.hyper_w_1", state)).reshape(*values.shape[:3], -1)
    hidden = jax.nn.elu((values * first).sum(2) + linear(weights, "1.hyper_b_1", state))
    offset = linear(weights, "1.V.2", jax.nn.relu(linear(weights, "1.V.0", state)))
    return (hidden * jnp.abs(linear(weights, "1.hyper_w_final", state))).sum(-1, keepdims=True) + offset


def qmix(weights: Any, targets: Any, data: Any) -> Any:
    now, later, first = data["agents_observation"], data["next_agents_observation"], data["agents_h"][:, 0]
    taken = jnp.take_along_axis(unrolled(weights, now, first), data["agents_action"][..., None], -1)
    ahead = unrolled(targets, jnp.concatenate([now[:, :1], later], 1), first)[:, 1:]
    best = jnp.where(data["next_agents_action_mask"], ahead, -1e9).max(-1, keepdims=True)
    target = data["next_reward"] + plain.GAMMA * ~data["next_terminated"] * mixed(targets, best, later)
    error = (mixed(weights, taken, now) - target)[..., 0] ** 2
    return (error * data["collector_mask"]).sum() / data["collector_mask"].sum()


class RecurrentQMix:
    """Starts from the weights of ``QMixByHand``, and goes through time with ``lax.scan``."""

    def __init__(self, hand: Any, lr: float) -> None:
        weights, targets = (self.arrays(dict(hand.layers.named_parameters())) for _ in range(2))
        self.state = (weights, targets, *[jax.tree.map(jnp.zeros_like, weights) for _ in range(2)], jnp.zeros(()))

        def update(state: Any, data: Any) -> Any:
            weights, targets, *moments = state
            value, grads = jax.value_and_grad(qmix)(weights, targets, data)
            weights, *moments = adam(weights, grads, *moments, lr)
            return (weights, jax.tree.map(lambda t, p: t + 0.005 * (p - t), targets, weights), *moments), value

        self.update, self._total = jax.jit(update, donate_argnums=0), jax.jit(qmix)

    @staticmethod
    def arrays(tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
        return {name: array(x) for name, x in tensors.items()}

    def total(self, data: dict[str, Any]) -> torch.Tensor:
        return torch.tensor(float(self._total(*self.state[:2], data)))

    def step(self, data: dict[str, Any]) -> None:
        self.state, value = self.update(self.state, data)
        value.block_until_ready()
