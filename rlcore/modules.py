"""Mixers, critics and heads that torchrl lacks. Each works on plain tensors: wrap it in a ``TensorDictModule``."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

__all__ = ["COMACritic", "ImplicitQuantiles", "JointCritic", "QPLEXMixer", "QuantileMean"]

Device = torch.device | str | None


def _mlp(inputs: int, outputs: int, widths: Sequence[int], device: Device) -> nn.Sequential:
    sizes = [inputs, *widths]
    hidden = [x for pair in zip(sizes, widths, strict=False) for x in (nn.Linear(*pair, device=device), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs, device=device))


def _flat(owner: nn.Module, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape[x.ndim - len(shape) :] != tuple(shape):
        raise ValueError(f"{type(owner).__name__}: {name} has shape {list(x.shape)}. It must end in {list(shape)}.")
    return x.flatten(-len(shape))


class JointCritic(nn.Module):
    """An unrestricted value of the team: ``Q(s, a_1, ..., a_n)``, or without actions ``V(s)``.

    It is an MLP of the state and all actions, as QTRAN (Son et al., 2019) and weighted QMIX (Rashid et al., 2020) need.

    >>> JointCritic((3, 5), n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 4)).shape
    torch.Size([7, 1])

    Args:
        state_shape: the shape of one state, such as ``(agents, features)`` for all agents' observations.
        n_agents: how many agents' actions it reads.
        num_actions: the size of an agent's action, which is one-hot if it is discrete.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        n_agents: int = 0,
        num_actions: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.state_shape, self.action_shape = tuple(state_shape), (n_agents, num_actions)
        self.layers = _mlp(math.prod(state_shape) + n_agents * num_actions, 1, num_cells, device)

    def forward(self, state: Tensor, action: Tensor | None = None) -> Tensor:
        """Return ``[..., 1]`` from ``[..., *state_shape]`` and ``[..., n_agents, num_actions]``."""
        inputs = [_flat(self, "the state", state, self.state_shape)]
        inputs += [] if action is None else [_flat(self, "the action", action, self.action_shape)]
        value: Tensor = self.layers(torch.cat(inputs, -1))
        return value


class COMACritic(nn.Module):
    """Each agent's value of each of its actions, given its teammates' (Foerster et al., 2018).

    One MLP serves all agents. It reads everyone's observations, the agent's own, its number, and ``other_actions``.

    >>> COMACritic(5, n_agents=3, num_actions=4)(torch.zeros(7, 3, 5), torch.zeros(7, 3, 12)).shape
    torch.Size([7, 3, 4])

    Args:
        features: the size of an agent's observation.
        n_agents: how many agents there are.
        num_actions: how many actions each has.
        state_features: the size of a global state that it also reads.
        num_cells: the widths of the hidden layers.
        device: where the weights start.
    """

    def __init__(
        self,
        features: int,
        n_agents: int,
        num_actions: int,
        state_features: int = 0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.observation_shape = (n_agents, features)
        inputs = (n_agents + 1) * features + n_agents * (1 + num_actions) + state_features
        self.layers = _mlp(inputs, num_actions, num_cells, device)

    def forward(self, observation: Tensor, other_actions: Tensor, state: Tensor | None = None) -> Tensor:
        """Return ``[..., n_agents, num_actions]``. ``COMALoss`` makes ``other_actions``."""
        team = observation.shape[:-1]
        common = [
            _flat(self, "the observation", observation, self.observation_shape),
            *([] if state is None else [state]),
        ]
        number = torch.eye(team[-1], dtype=observation.dtype, device=observation.device).expand(*team, -1)
        for_each = [x.unsqueeze(-2).expand(*team, -1) for x in common]
        values: Tensor = self.layers(torch.cat([*for_each, observation, number, other_actions], -1))
        return values


class QPLEXMixer(nn.Module):
    """The duplex duelling mixer (Wang et al., 2021)::

        Q = sum_i (w_i(s) Q_i + b_i(s)) + sum_i (lambda_i(s, a) - 1) w_i(s) A_i
        lambda_i(s, a) = scale sum_k sigmoid(f_ik(s, a)) sigmoid(g_ik(s)) |h_k(s)|

    ``w`` and ``lambda`` are positive, so the agents' best actions are the best joint action. No gradient passes
    through ``A_i``.

    >>> mixer, numbers = QPLEXMixer((3, 5), n_agents=3, num_actions=4), torch.zeros(7, 3, 1)
    >>> mixer(numbers, numbers, torch.zeros(7, 3, 4), torch.zeros(7, 3, 5)).shape
    torch.Size([7, 1])

    Args:
        state_shape: the shape of one state, such as ``(agents, features)`` for all agents' observations.
        n_agents: how many agents there are.
        num_actions: how many actions each has.
        num_heads: how many terms ``lambda`` has.
        scale: the paper's is 1. A large ``lambda`` keeps an agent's values close together, so that the agents can
            change their best actions at once. With 1 they often settle on a poor joint action.
        num_cells: the widths of the hidden layers of the two MLPs: of the state, and of state and actions.
        device: where the weights start.
    """

    def __init__(
        self,
        state_shape: Sequence[int],
        n_agents: int,
        num_actions: int,
        num_heads: int = 10,
        scale: float = 150.0,
        num_cells: Sequence[int] = (64, 64),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.state_shape, self.action_shape = tuple(state_shape), (n_agents, num_actions)
        if not 0 < scale < math.inf:
            raise ValueError(f"QPLEXMixer: scale is {scale}. Pass a positive number.")
        self.scale = scale
        self.sizes, features = [n_agents, n_agents, num_heads * n_agents, num_heads], math.prod(state_shape)
        self.of_state = _mlp(features, sum(self.sizes), num_cells, device)
        self.of_actions = _mlp(features + n_agents * num_actions, num_heads * n_agents, num_cells, device)

    def forward(self, value: Tensor, advantage: Tensor, action: Tensor, state: Tensor) -> Tensor:
        """Return ``[..., 1]`` from ``Q_i`` and ``A_i``, each ``[..., n_agents, 1]``, one-hot actions and a state."""
        state = _flat(self, "the state", state, self.state_shape)
        w, b, g, h = self.of_state(state).split(self.sizes, -1)
        f = self.of_actions(torch.cat([state, _flat(self, "the action", action, self.action_shape)], -1))
        heads = (f.sigmoid() * g.sigmoid()).unflatten(-1, (-1, self.action_shape[0]))
        w, lmbda = w.abs() + 1e-10, self.scale * (heads * (h.abs() + 1e-10).unsqueeze(-1)).sum(-2)
        each: Tensor = w * (value.squeeze(-1) + (lmbda - 1) * advantage.squeeze(-1).detach()) + b
        return each.sum(-1, keepdim=True)


class QuantileMean(nn.Module):
    """Ends a QR-DQN network: it passes ``[..., N, actions]`` on, and adds the means by which a policy acts.

    >>> quantiles, action_value = QuantileMean()(torch.tensor([[1.0, 0.0], [3.0, 8.0]]))
    >>> action_value
    tensor([2., 4.])
    """

    def forward(self, quantiles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the quantiles, and their mean for each action."""
        return quantiles, quantiles.mean(-2)


class ImplicitQuantiles(nn.Module):
    """IQN's head, which draws fractions and gives each action's quantiles at them (Dabney et al., 2018)::

        Z_tau(x) = f(x * relu(W cos(pi i tau) + b)),    tau ~ U(0, 1),    i = 0, ..., embedding - 1

    >>> quantiles, fractions, action_value = ImplicitQuantiles(16, num_actions=4)(torch.zeros(7, 16))
    >>> quantiles.shape, fractions.shape, action_value.shape
    (torch.Size([7, 32, 4]), torch.Size([7, 32]), torch.Size([7, 4]))

    Args:
        features: the size of ``x``, which an encoder makes of the observation.
        num_actions: how many actions there are.
        num_samples: how many fractions a call draws for each input.
        embedding: how many cosines a fraction has.
        num_cells: the widths of the hidden layers of ``f``.
        device: where the weights start.
    """

    def __init__(
        self,
        features: int,
        num_actions: int,
        num_samples: int = 32,
        embedding: int = 64,
        num_cells: Sequence[int] = (64,),
        device: Device = None,
    ) -> None:
        super().__init__()
        self.num_samples, self.embed = num_samples, nn.Linear(embedding, features, device=device)
        self.layers = _mlp(features, num_actions, num_cells, device)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the quantiles, their fractions, and their mean for each action."""
        wide = torch.promote_types(x.dtype, torch.float32)
        fractions = torch.rand((*x.shape[:-1], self.num_samples), dtype=wide, device=x.device)
        angles = fractions.unsqueeze(-1) * math.pi * torch.arange(self.embed.in_features, device=x.device)
        quantiles = self.layers(x.unsqueeze(-2) * self.embed(angles.cos().to(self.embed.weight.dtype)).relu())
        return quantiles, fractions, quantiles.mean(-2)
