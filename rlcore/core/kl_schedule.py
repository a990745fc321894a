"""A learning rate that follows the policy's KL divergence."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import SupportsFloat

from torch import Tensor
from torch.optim import Optimizer

_SAVED = ("target_kl", "factor", "min_lr", "max_lr", "last_kl")


class KLAdaptiveLR:
    """Steers an optimiser's rates so that an update changes the policy by about ``target_kl`` (Rudin et al., 2021)::

        lr / factor    if kl > 2 target_kl
        lr * factor    if 0 < kl < target_kl / 2

    Call ``step`` yourself after an update, with a PPO loss's ``kl_approx``. A compiled learner follows it.

    >>> import rlcore
    >>> from rlcore import objectives, toy
    >>> learner = rlcore.Learner(objectives.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic()), lr=0.003)
    >>> schedule = KLAdaptiveLR(learner.optimizer, target_kl=0.01)
    >>> schedule.step(0.3)
    >>> schedule.get_last_lr()
    [0.002]

    Args:
        optimizer: all its groups' rates are changed.
        target_kl: the divergence to aim at, above 0.
        factor: how much a rate changes at once, above 1.
        min_lr: no rate stays below this.
        max_lr: no rate stays above this.

    Attributes:
        last_kl: what ``step`` was given last.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        target_kl: float,
        *,
        factor: float = 1.5,
        min_lr: float = 1e-5,
        max_lr: float = 1e-2,
    ) -> None:
        if not (0 < target_kl < math.inf and 1 < factor < math.inf and 0 < min_lr <= max_lr < math.inf):
            raise ValueError(
                f"KLAdaptiveLR: target_kl is {target_kl}, factor is {factor}, and the rates run from {min_lr} to "
                f"{max_lr}. Pass finite numbers with target_kl > 0, factor > 1 and 0 < min_lr <= max_lr."
            )
        self.optimizer = optimizer
        self.target_kl = float(target_kl)
        self.factor = float(factor)
        self.min_lr = float(min_lr)
        self.max_lr = float(max_lr)
        self.last_kl: float | None = None

    def step(self, kl: SupportsFloat) -> None:
        """Change the rates after an update with this mean divergence."""
        kl = float(kl)
        if not math.isfinite(kl):
            raise ValueError(f"KLAdaptiveLR: kl is {kl}. Call loss.check(batch) to find the cause.")
        direction = (0 < kl < self.target_kl / 2) - (kl > 2 * self.target_kl)
        # All are read first, since groups may share one tensor.
        for group, rate in zip(self.optimizer.param_groups, self.get_last_lr(), strict=True):
            rate = max(self.min_lr, min(rate * self.factor**direction, self.max_lr))
            # Captured and compiled steps read a tensor rate from where it lies.
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        self.last_kl = kl

    def get_last_lr(self) -> list[float]:
        """Return each group's rate."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, float | None]:
        """Return the settings and ``last_kl``. The rates are in the optimiser's state."""
        return {name: getattr(self, name) for name in _SAVED}

    def load_state_dict(self, state_dict: Mapping[str, float | None]) -> None:
        """Take what ``state_dict`` returned."""
        state = {"last_kl": None, **state_dict}
        vars(self).update({name: state[name] for name in _SAVED})
