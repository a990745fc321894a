"""Losses on distributions of returns."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def project(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Move the mass at ``atoms`` onto the two nearest points of ``support`` (Bellemare et al., 2017).

    The support is increasing and may be uneven. Mass beyond either end lands on that end.

    ``atoms``, ``probs`` and the result are ``[..., Z]``, and ``support`` is ``[Z]``.
    """
    if support.numel() == 1:
        return probs
    atoms = atoms.clamp(support[0], support[-1]).contiguous()
    upper = torch.bucketize(atoms, support).clamp(1, support.numel() - 1)
    lower = upper - 1
    upper_mass = probs * (atoms - support[lower]) / (support[upper] - support[lower])
    return torch.zeros_like(probs).scatter_add(-1, lower, probs - upper_mass).scatter_add(-1, upper, upper_mass)


def quantile_huber(
    quantiles: Tensor, targets: Tensor, fractions: Tensor | None = None, kappa: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Return the mean of ``|tau - 1(u < 0)| huber(u) / kappa`` and of ``|u|`` over all pairs (Dabney et al., 2017).

    ``u`` is a target less a quantile; each tensor lists its own along the last dimension. ``tau`` is the
    ``fractions``, by default evenly spread.

    ``quantiles`` and ``fractions`` are ``[..., Q]``, ``targets`` is ``[..., P]``, and both results are ``[...]``.
    """
    count = quantiles.shape[-1]
    tau = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count
    tau = (tau if fractions is None else fractions.detach().to(tau.dtype)).unsqueeze(-1)
    error = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
    weight = torch.where(error < 0, 1 - tau, tau)
    huber = F.smooth_l1_loss(error, error.new_zeros(()).expand_as(error), reduction="none", beta=kappa)
    return (weight * huber).mean((-1, -2)), error.detach().abs().mean((-1, -2))
