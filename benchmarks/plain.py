"""PPO, DQN, TD3 and SAC as one would write them by hand: plain tensors, closed forms, no checks or diagnostics."""

from __future__ import annotations

import copy
import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.modules import MLP

GAMMA = 0.99
SCALE_BIAS = math.log(math.expm1(0.99))  # As in NormalParamExtractor, so that the losses are equal.


def layers(module: nn.Module) -> nn.Sequential:
    """Return a copy of the module's MLP as a bare ``nn.Sequential``."""
    return nn.Sequential(*copy.deepcopy(next(child for child in module.modules() if isinstance(child, MLP))))


class Plain(nn.Module):
    """Starts from the weights of an rlcore loss, and holds the batch as plain tensors."""

    def __init__(self, data: TensorDict) -> None:
        super().__init__()
        self.sources: list[Tensor] = []
        self.targets: list[Tensor] = []
        self.read(data)

    def read(self, data: TensorDict) -> None:
        self.obs, self.action, self.next_obs = (
            data["observation"],
            data["action"],
            data["next", "observation"],
        )
        self.reward, self.alive = (
            data["next", "reward"].squeeze(-1),
            (~data["next", "terminated"]).squeeze(-1).float(),
        )
        mask = data.get(("collector", "mask"), None)
        self.mask = None if mask is None else mask.float()

    def target_of(self, network: nn.Module) -> nn.Module:
        target = copy.deepcopy(network).requires_grad_(False)
        self.sources += network.parameters()
        self.targets += target.parameters()
        return target

    @torch.no_grad()
    def update_targets(self) -> None:
        if self.targets:
            torch._foreach_lerp_(self.targets, self.sources, 0.005)

    def mean(self, x: Tensor) -> Tensor:
        return x.mean() if self.mask is None else (x * self.mask).sum() / self.mask.sum()


def moments(output: Tensor) -> tuple[Tensor, Tensor]:
    loc, raw = output.chunk(2, -1)
    return loc, F.softplus(raw + SCALE_BIAS) + 0.01


def log_prob(x: Tensor, z: Tensor, scale: Tensor) -> Tensor:
    """Of the action ``tanh(x)``, where ``z`` is ``x`` standardised."""
    normal = -0.5 * z.square() - scale.log() - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)


def sample(loc: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    z = torch.randn_like(loc)
    x = loc + scale * z
    return x.tanh(), log_prob(x, z, scale)


class PPO(Plain):
    def __init__(self, loss: Any, data: TensorDict) -> None:
        super().__init__(data)
        self.actor, self.critic = layers(loss.actor_network), layers(loss.critic_network)

    def read(self, data: TensorDict) -> None:
        super().read(data)
        self.old, self.advantage, self.target = (
            data["action_log_prob"],
            data["advantage"][:, 0],
            data["value_target"][:, 0],
        )

    def forward(self) -> Tensor:
        loc, scale = moments(self.actor(self.obs))
        x = self.action.clamp(-0.999999, 0.999999).atanh()
        ratio = (log_prob(x, (x - loc) / scale, scale) - self.old).exp()
        gain = torch.minimum(ratio * self.advantage, ratio.clamp(0.8, 1.2) * self.advantage)
        z = torch.randn_like(loc)
        entropy = -log_prob(loc + scale * z, z, scale)
        error = F.smooth_l1_loss(self.critic(self.obs).squeeze(-1), self.target, reduction="none")
        return self.mean(error) - self.mean(gain) - 0.01 * self.mean(entropy)


class DQN(Plain):
    def __init__(self, loss: Any, data: TensorDict) -> None:
        super().__init__(data)
        self.q = layers(loss.value_network)
        self.target_q = self.target_of(self.q)

    def forward(self) -> Tensor:
        value = self.q(self.obs).gather(-1, self.action[:, None]).squeeze(-1)
        with torch.no_grad():
            target = self.reward + GAMMA * self.alive * self.target_q(self.next_obs).amax(-1)
        return self.mean(F.mse_loss(value, target, reduction="none"))


def detached_call(network: nn.Sequential, x: Tensor) -> Tensor:
    for layer in network:
        x = F.linear(x, layer.weight.detach(), layer.bias.detach()) if isinstance(layer, nn.Linear) else layer(x)
    return x


class TwoCritics(Plain):
    def __init__(self, loss: Any, data: TensorDict) -> None:
        super().__init__(data)
        self.actor = layers(loss.actor_network)
        self.critics = nn.ModuleList([layers(loss.qvalue_network), layers(loss.qvalue_network_others[0])])
        self.critic_parameters = list(self.critics.parameters())
        self.target_critics = self.target_of(self.critics)

    def values(self, critics: Any, obs: Tensor, action: Tensor) -> list[Tensor]:
        pair = torch.cat([obs, action], -1)
        return [critic(pair).squeeze(-1) for critic in critics]

    def frozen_values(self, critics: Any, action: Tensor) -> list[Tensor]:
        if torch.compiler.is_compiling():  # The compiler cannot follow a change of requires_grad.
            return self.values([partial(detached_call, critic) for critic in critics], self.obs, action)
        for parameter in self.critic_parameters:
            parameter.requires_grad = False
        values = self.values(critics, self.obs, action)
        for parameter in self.critic_parameters:
            parameter.requires_grad = True
        return values

    def critic_loss(self, next_value: Tensor) -> Tensor:
        target = self.reward + GAMMA * self.alive * next_value
        first, second = (
            F.smooth_l1_loss(q, target, reduction="none") for q in self.values(self.critics, self.obs, self.action)
        )
        return self.mean(first + second)


class TD3(TwoCritics):
    def __init__(self, loss: Any, data: TensorDict) -> None:
        super().__init__(loss, data)
        self.target_actor = self.target_of(self.actor)

    def forward(self) -> Tensor:
        with torch.no_grad():
            noise = (0.2 * torch.randn_like(self.action)).clamp(-0.5, 0.5)
            action = (self.target_actor(self.next_obs).tanh() + noise).clamp(-1, 1)
            next_value = torch.minimum(*self.values(self.target_critics, self.next_obs, action))
        (value,) = self.frozen_values([self.critics[0]], self.actor(self.obs).tanh())
        return self.critic_loss(next_value) - self.mean(value)


class SAC(TwoCritics):
    def __init__(self, loss: Any, data: TensorDict) -> None:
        super().__init__(loss, data)
        self.log_alpha = nn.Parameter(torch.zeros(()))

    def forward(self) -> Tensor:
        alpha = self.log_alpha.detach().exp()
        with torch.no_grad():
            action, logp = sample(*moments(self.actor(self.next_obs)))
            next_value = torch.minimum(*self.values(self.target_critics, self.next_obs, action)) - alpha * logp
        action, logp = sample(*moments(self.actor(self.obs)))
        actor_loss = self.mean(alpha * logp - torch.minimum(*self.frozen_values(self.critics, action)))
        alpha_loss = -self.log_alpha * self.mean(logp.detach() - action.shape[-1])
        return self.critic_loss(next_value) + actor_loss + alpha_loss


VERSIONS = {"PPO": PPO, "DQN": DQN, "TD3": TD3, "SAC": SAC}
