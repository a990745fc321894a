"""Last layers of Q-networks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rlcore.modules.layers import Device, mlp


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
        self.num_samples = num_samples
        self.embed = nn.Linear(embedding, features, device=device)
        self.layers = mlp(features, num_actions, num_cells, device)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the quantiles, their fractions, and their mean for each action."""
        wide = torch.promote_types(x.dtype, torch.float32)
        fractions = torch.rand((*x.shape[:-1], self.num_samples), dtype=wide, device=x.device)
        angles = fractions.unsqueeze(-1) * math.pi * torch.arange(self.embed.in_features, device=x.device)
        quantiles = self.layers(x.unsqueeze(-2) * self.embed(angles.cos().to(self.embed.weight.dtype)).relu())
        return quantiles, fractions, quantiles.mean(-2)
