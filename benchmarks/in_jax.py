"""The updates of ``plain.PPO`` and ``plain.SAC`` in JAX, each as one jitted function."""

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
            count += 1
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, grads)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, grads)
            rate, correction = lr / (1 - 0.9**count), 1 - 0.999**count
            params = jax.tree.map(
                lambda p, m, v: p - rate * m / (jnp.sqrt(v / correction) + 1e-8), params, first, second
            )
            targets = jax.tree.map(lambda t, p: t + 0.005 * (p - t), targets, params["critics"]) if targets else targets
            return (params, targets, first, second, count, key), value

        self.update = jax.jit(update, donate_argnums=0)

    def data_of(self, hand: Any) -> dict[str, Any]:
        return {name: array(getattr(hand, name)) for name in self.names}

    def step(self, data: dict[str, Any], with_torchs_noise: bool = False) -> None:
        shape = data["action"].shape
        noise = jnp.stack([array(torch.randn(shape)) for _ in range(self.draws)]) if with_torchs_noise else None
        self.state, value = self.update(self.state, data, noise)
        value.block_until_ready()

    def weights(self) -> torch.Tensor:
        return torch.cat([torch.tensor(jax.device_get(x)).flatten() for x in jax.tree.leaves(self.state[0])])
