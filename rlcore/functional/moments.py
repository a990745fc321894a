"""An expectation under a Gaussian, and percentiles of the values that count."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor


def expected_saturating_cost(offset: Tensor, covariance: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of ``1 - exp(-x' W x / 2)`` for ``x ~ N(offset, covariance)``.

    Neither matrix is inverted or decomposed alone, so both may be singular.

    >>> expected_saturating_cost(torch.zeros(1), torch.tensor([[3.0]]), torch.ones(1, 1))
    tensor(0.5000)

    Args:
        offset: the mean's distance from the target, ``[..., D]``.
        covariance: ``[..., D, D]``.
        weights: ``W``, symmetric and positive semi-definite, ``[D, D]``.
    """
    kind = offset.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext():
        widening = torch.eye(len(weights), dtype=offset.dtype, device=offset.device) + covariance @ weights
        # Unlike solve, this does not read its status on the host.
        solved: Tensor = torch.linalg.solve_ex(widening, offset.unsqueeze(-1)).result.squeeze(-1)
        distance = (offset @ weights * solved).sum(-1)
        return -torch.expm1(-0.5 * (distance + widening.logdet()))


def percentiles(values: Tensor, live: Tensor, levels: Sequence[float]) -> list[Tensor]:
    """Return linearly interpolated percentiles of the live ones among flat values. With none they are not finite.

    >>> percentiles(torch.tensor([4.0, 9.0, 0.0]), torch.tensor([True, False, True]), [25, 100])
    [tensor(1.), tensor(4.)]
    """
    ordered, last = values.masked_fill(~live, torch.inf).sort().values, (live.sum() - 1).clamp_min(0)
    found = []
    for level in levels:
        place = last.to(values.dtype) * (level / 100)
        low, high = ordered.gather(0, torch.stack([place.floor(), place.ceil()]).long().minimum(last))
        found.append(low.lerp(high, place.frac()))
    return found
