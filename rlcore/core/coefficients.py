"""Numbers that may be assigned during training, such as ``entropy_coeff`` or ``gamma``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.functional.shapes import InputError, check_unit_interval

_UNIT_INTERVAL = ("gamma", "lmbda", "expectile")
_PER_STEP = ("gamma", "lmbda")


class _Number:
    """Shows a buffer of shape ``[1]`` as the number that it holds, still sharing its memory.

    Buffers have that shape because torch.compile takes a float64 tensor with no dimension for a Python float,
    and then loses writes to it.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, owner: Any, _: type | None = None) -> Any:
        if owner is None:
            return self
        if self.name not in owner._buffers:
            raise AttributeError(self.name)
        value = owner._buffers[self.name]
        return value[0] if value is not None and value.shape == (1,) else value


class Coefficients(TensorDictModuleBase):  # type: ignore[misc]
    """A module whose coefficients are buffers on the device of its networks.

    Assigning a number writes into the buffer, so compiled code needs no recompile. A coefficient ignores
    ``.to(dtype)``: in bfloat16, a gamma of 0.999 would be 1. It is float64 on the CPU and beside float64 networks,
    and else float32, since some devices have no float64.
    """

    def __init__(self) -> None:
        super().__init__()
        self._coefficients: list[str] = []
        self._place = (torch.device("cpu"), torch.float64)
        self._exact: dict[str, Tensor] = {}  # What was rounded to float32, as it was before.
        self._for_each_stream: list[str] = []  # Those that were given as a sequence.

    def add_coefficients(self, **values: float | Sequence[float] | Tensor | None) -> None:
        """Register each number as an attribute that can be annealed, and that the state dict holds."""
        for name, value in values.items():
            self._coefficients.append(name)
            self._buffers[name] = None
            setattr(self, name, value)
        self._show_coefficients()

    def _show_coefficients(self) -> None:
        for name in self._coefficients:
            if not isinstance(getattr(type(self), name, None), _Number):
                setattr(type(self), name, _Number(name))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._show_coefficients()  # Another process has not run the constructor.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_coefficients", ()):
            self._assign(name, value)
        elif isinstance(value, int | float) and name in self.__dict__.get("_parameters", ()):
            self._parameters[name].data.fill_(value)
        elif isinstance(value, int | float) and self.__dict__.get("_buffers", {}).get(name) is not None:
            self._buffers[name].fill_(value)
        else:
            super().__setattr__(name, value)

    def _assign(self, name: str, value: Any) -> None:
        label = f"{type(self).__name__}: {name}"
        is_sequence = isinstance(value, Sequence) and not isinstance(value, str) and name in _PER_STEP
        if is_sequence:
            for one in value:
                check_unit_interval(one, name)
            value = torch.tensor([float(one) for one in value], dtype=torch.float64)
        if value is not None and (isinstance(value, bool) or not isinstance(value, int | float | Tensor)):
            if not hasattr(value, "__float__") or isinstance(value, bool):
                raise TypeError(f"{label} is {value!r}. Pass a number or a tensor.")
            value = float(value)
        if isinstance(value, Tensor) and value.numel() != 1 and name not in _PER_STEP:
            raise InputError(f"{name} has shape {list(value.shape)}. Pass one number.")
        if value is not None and name in _UNIT_INTERVAL:
            check_unit_interval(value, name)
        self._for_each_stream = [one for one in self._for_each_stream if one != name] + [name] * is_sequence
        current = self._buffers[name]
        if value is None or (isinstance(value, Tensor) and value.requires_grad):
            self._buffers[name] = value  # A learnt coefficient stays the user's own tensor.
            return
        fresh = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64, device="cpu")
        fresh = self._placed(name, fresh.reshape(1) if fresh.numel() == 1 else fresh)
        if current is not None and current.shape == fresh.shape and not current.requires_grad:
            current.copy_(fresh)
        else:
            self._buffers[name] = fresh.clone()

    def _placed(self, name: str, value: Tensor) -> Tensor:
        """Return a coefficient on the module's device and in its dtype."""
        device, dtype = self._place
        if value.dtype is torch.float64 and dtype is torch.float32:
            self._exact[name] = value.cpu().clone()
            return value.to(dtype).to(device)
        value, exact = value.to(device), self._exact.get(name)
        if dtype is torch.float64 and value.dtype is torch.float32 and exact is not None and exact.shape == value.shape:
            return torch.where(value == exact.float().to(device), exact.to(device), value)
        return value.to(dtype)

    def _follow(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Put the coefficients where tensors of this kind are, and say whether they were elsewhere."""
        place = (device, torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32)
        if place == self._place:
            return False
        self._place = place
        for name in self._coefficients:
            value = self._buffers[name]
            if value is not None:
                self._buffers[name] = value.to(device) if value.requires_grad else self._placed(name, value)
        return True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = {name: self._buffers[name] for name in self._coefficients if self._buffers[name] is not None}
        self._buffers.update(dict.fromkeys(held))
        try:
            nn.Module._apply(self, fn, recurse)
        finally:
            self._buffers.update(held)
        like = fn(torch.empty(0, dtype=torch.float32, device=self._place[0]))
        self._follow(like.device, like.dtype)
        return self
