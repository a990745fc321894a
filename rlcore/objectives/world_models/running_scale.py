"""TD-MPC2's scale of the values, which lets one entropy coefficient serve every task."""

from __future__ import annotations

import torch
from torch import Tensor

from rlcore.functional.moments import percentiles
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, widen
from rlcore.objectives.common import LossModule

_LEVELS = (5, 95)


class RunningScale:
    """A moving average of ``max(P95 - P5, 1)``. The loss holds it as the coefficient ``pi_scale``."""

    __slots__ = ("_loss",)

    def __init__(self, loss: LossModule, tau: float) -> None:
        if not 0 < tau <= 1:
            raise InputError(f"scale_tau is {tau}. Pass a value in (0, 1].")
        self._loss = loss
        loss.add_coefficients(pi_scale=1.0, scale_tau=tau)
        loss.coefficient_set.copied.append("pi_scale")

    def _coefficient(self, name: str) -> Tensor:
        value: Tensor = getattr(self._loss, name)
        return value

    @property
    def value(self) -> Tensor:
        """The scale, with shape ``[1]``."""
        return self._coefficient("pi_scale")[None]

    @value.setter
    def value(self, value: Tensor) -> None:
        self._loss.coefficient_set.take("pi_scale", value.reshape(()))

    @property
    def tau(self) -> Tensor:
        """The share of a batch in the average."""
        return self._coefficient("scale_tau")

    @tau.setter
    def tau(self, tau: float) -> None:
        self._loss.add_coefficients(scale_tau=tau)

    def update(self, value: Tensor, steps: Reducer | None = None) -> None:
        """Move towards the spread of the values that count, if the loss is adapting."""
        if not self._loss.is_adapting():
            return
        steps, value, old = steps or Reducer(), widen(value.detach()), self._loss.coefficient_set.copy_of("pi_scale")
        rows = steps.gather(torch.stack([value, steps.live(value).to(value.dtype)], -1).reshape(-1, 2))
        low, high = percentiles(rows[:, 0], rows[:, 1] > 0, _LEVELS)
        spread = (high - low).clamp_min(1).to(old.dtype)
        self._loss.adapt(pi_scale=torch.where(spread.isfinite(), old.lerp(spread, self.tau), old))

    def __call__(self, value: Tensor, *, update: bool = False) -> Tensor:
        """Return the values divided by the scale."""
        if update:
            self.update(value)
        return value / self._loss.coefficient_set.copy_of("pi_scale").to(value.dtype)
