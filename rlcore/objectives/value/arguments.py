"""Checks the arguments of the estimates on plain tensors, and lines them up."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rlcore.functional import returns
from rlcore.functional.scan import is_plain
from rlcore.functional.shapes import InputError, as_flag, check_unit_interval, expand, resolve_dim

Factor = float | Sequence[float] | Tensor


class Layout:
    """Checks one call's arguments and brings them to the shape of its value and to a wide dtype."""

    def __init__(self, time_dim: int | None, value: Tensor, *others: Tensor) -> None:
        self.shape = value.shape
        self.device = value.device
        if not value.numel():
            raise InputError(f"the inputs are empty (shape {list(self.shape)}). Pass at least one step.")
        self.dim = -1 if time_dim is None else resolve_dim(time_dim, value.ndim)
        dtype = value.dtype
        for other in others:
            if other.dtype is not dtype:
                dtype = torch.promote_types(dtype, other.dtype)
        self.dtype = dtype if dtype.is_floating_point else torch.float32
        self.wide = dtype if dtype is torch.float64 else torch.float32

    def _expand(self, x: Tensor, name: str) -> Tensor:
        if x.shape == self.shape:
            return x
        if self.dim >= 0 and self.shape[self.dim] > 1 and x.shape[self.dim :].numel() == 1:
            raise InputError(
                f"{name} has shape {list(x.shape)}: it has no steps along dimension {self.dim} of the values, "
                f"{list(self.shape)}. Pass the right time_dim, or give {name} an entry for each step."
            )
        if self.dim >= 0 and x.ndim == len(self.shape) and x.shape[self.dim] != self.shape[self.dim]:
            raise InputError(
                f"{name} has shape {list(x.shape)}. Give it the {self.shape[self.dim]} steps of the values."
            )
        if x.ndim == len(self.shape) - 1 > max(self.dim + 1, 1) and x.shape[-1] == self.shape[-1] == self.shape[-2] > 1:
            raise InputError(
                f"{name} has shape {list(x.shape)} and the values have shape {list(self.shape)}, so its last dimension "
                f"may be either of theirs. Pass it as {[*x.shape, 1]} or as {[*x.shape[:-1], 1, x.shape[-1]]}."
            )
        return expand(x, self.shape, name)

    def real(self, x: Tensor, name: str) -> Tensor:
        return self._expand(x if x.dtype is self.wide else x.to(self.wide), name)

    def flag(self, x: Tensor, name: str) -> Tensor:
        return self._expand(as_flag(x), name)

    def steps(
        self, next_value: Tensor, reward: Tensor, done: Tensor, terminated: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        done = self.flag(done, "done")
        terminated = done if terminated is None else self.flag(terminated, "terminated")
        return (
            self.real(next_value, "next_state_value"),
            self.real(reward, "reward"),
            done,
            terminated,
            self.dim,
        )

    def beside(self, x: Tensor) -> Tensor:
        """Bring a coefficient to the data's device, which may refuse a CPU number or have no float64."""
        return x if x.device == self.device else x.to(self.wide).to(self.device)

    def factor(self, x: Factor, name: str) -> returns.Factor:
        if isinstance(x, Sequence):
            if len(x) != self.shape[-1] or self.dim == len(self.shape) - 1:
                raise InputError(
                    f"{name} has {len(x)} values and the values have shape {list(self.shape)}. "
                    "Pass one for each stream."
                )
            return torch.tensor([self.factor(one, name) for one in x], dtype=self.wide, device=self.device).expand(
                self.shape
            )
        check_unit_interval(x, name)
        return self.lined_up(x, name)

    def lined_up(self, x: returns.Factor, name: str) -> returns.Factor:
        """Return a coefficient as one number, or in the values' shape."""
        if not isinstance(x, Tensor):
            return float(x)
        x = self.beside(x)
        if x.numel() == 1:
            return x.reshape(())
        if x.ndim == len(self.shape) and all(a in (1, b) for a, b in zip(x.shape, self.shape, strict=True)):
            x = x.expand(self.shape)
        return self.real(x, name)

    def less(self, target: Tensor, state_value: Tensor) -> Tensor:
        """Return an advantage from a new, wide target. Rounding that first would lose a small difference."""
        value = expand(state_value, target.shape, "state_value")
        return self.result(target.sub_(value) if is_plain(target, value) else target - value)

    def result(self, x: Tensor) -> Tensor:
        return x if x.dtype is self.dtype else x.to(self.dtype)
