"""DreamerV3's running range of returns, which scales the actor's objective."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from rlcore.functional.moments import percentiles
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, check_unit_interval
from rlcore.objectives.world_models.precision import sparing


class ReturnRange(nn.Module):
    """Moving averages of a ``low`` and a ``high`` quantile, over the steps that count.

    It has the state of torchrl's ``PercentileValueNorm``, which takes no mask.
    """

    low: Tensor
    high: Tensor

    def __init__(self, quantiles: tuple[float, float], rate: float, min_scale: float) -> None:
        super().__init__()
        check_unit_interval(rate, "return_normalization_rate")
        if len(quantiles) != 2 or not 0 <= quantiles[0] < quantiles[1] <= 1:
            raise InputError(f"return_normalization_quantiles is {quantiles}. Pass two in [0, 1], the lower first.")
        if not min_scale > 0:
            raise InputError(f"return_normalization_min_scale is {min_scale}. Pass a positive number.")
        self.quantiles = (float(quantiles[0]), float(quantiles[1]))
        self.rate = rate
        self.min_scale = min_scale
        self.register_buffer("low", torch.zeros(1))
        self.register_buffer("high", torch.zeros(1))

    def scale(self) -> Tensor:
        """Return ``max(min_scale, high - low)``."""
        return (self.high - self.low).clamp_min(self.min_scale)

    def normalize(self, value_target: Tensor) -> Tensor:
        """Return values divided by the scale."""
        return value_target / self.scale()

    def denormalize(self, normalised_value: Tensor) -> Tensor:
        """Undo ``normalize``."""
        return normalised_value * self.scale()

    @torch.no_grad()
    def update(self, returns: Tensor, steps: Reducer | None = None) -> None:
        """Move towards the quantiles of the returns. Where those are not finite, or none count, stay."""
        steps = steps or Reducer()
        values = steps.keep(returns.detach()).to(self.low.dtype)
        rows = steps.gather(torch.stack([values, steps.live(returns).to(values.dtype)], -1).reshape(-1, 2))
        low, high = percentiles(rows[:, 0], rows[:, 1] > 0, [100 * quantile for quantile in self.quantiles])
        for average, found in ((self.low, low), (self.high, high)):
            average.copy_(torch.where((high - low).isfinite(), average.lerp(found, self.rate), average))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # In half precision a small step would round to nothing.
        super()._apply(sparing(fn, self.low, self.high), recurse)  # type: ignore[no-untyped-call]
        return self
