"""Numbers that may be assigned during training, such as ``entropy_coeff`` or ``gamma``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, SupportsFloat, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.functional.host import address_of, is_traced
from rlcore.functional.shapes import InputError, check_unit_interval
from rlcore.internals import buffers_of, parameters_of

Read = TypeVar("Read", covariant=True)
Written = TypeVar("Written", contravariant=True)
Number: TypeAlias = float | Tensor
Factor: TypeAlias = float | Sequence[float] | Tensor  # also one for each step, or each reward stream
FACTORS = ("gamma", "lmbda")
_UNIT_INTERVAL = (*FACTORS, "expectile")


class _Assignable(Protocol[Read, Written]):
    def __get__(self, owner: object, kind: type | None = None, /) -> Read: ...

    def __set__(self, owner: object, value: Written, /) -> None: ...


# For annotations, as in `entropy_coeff: Coefficient`: it reads as a tensor, and takes a number too.
Coefficient: TypeAlias = _Assignable[Tensor, Number]
OptionalCoefficient: TypeAlias = _Assignable[Tensor | None, Number | None]
FactorCoefficient: TypeAlias = _Assignable[Tensor, Factor]


@torch.library.custom_op("rlcore::kept_copy", mutates_args=())
def _kept_copy(x: Tensor) -> Tensor:
    """A compiled backward pass would repeat a plain ``clone``, and so read the number after it has moved."""
    return x.clone()


_kept_copy.register_fake(lambda x: torch.empty_like(x))


class CoefficientSet:
    """A module's coefficients, which are buffers of that module.

    Assigning a number writes into the buffer, so that compiled code and CUDA graphs follow it. The tensor that was read
    before is first given memory of its own, and so keeps its number. A buffer has shape ``[1]``,
    because torch.compile takes a float64 tensor with no dimension for a Python float, and then loses writes to it.

    Attributes:
        names: the coefficients.
        for_each_stream: those that were given as a sequence.
        learnt: those that were given as parameters, which the loss lists among its own.
        shaped: those that may have a number for each part of an action.
        copied: those that the module reads only through ``copy_of``.
        device, dtype: where they are kept, and as what.
    """

    def __init__(self, owner: nn.Module) -> None:
        self._owner = owner
        self.names: list[str] = []
        self.for_each_stream: list[str] = []
        self.learnt: dict[str, nn.Parameter] = {}
        self.switches: dict[str, str] = {}  # For a coefficient, the flag that its next assignment turns on.
        self.shaped: list[str] = []
        self.copied: list[str] = []
        self._shown: dict[str, tuple[Tensor, Tensor]] = {}  # Each buffer that was read, and what was returned for it.
        self.device = torch.device("cpu")
        self.dtype = torch.float64
        self._exact: dict[str, Tensor] = {}  # What was rounded to float32, as it was before.

    def add(self, values: Mapping[str, Factor | None]) -> None:
        """Register coefficients. ``None`` stands for one that is turned off."""
        for name, value in values.items():
            if name not in self.names:
                self.names.append(name)
                vars(self._owner).pop(name, None)
                buffers_of(self._owner)[name] = None
            setattr(self._owner, name, value)

    def get(self, name: str) -> Tensor | None:
        """Return a coefficient. One number has no dimension, and shares the buffer's memory."""
        value = buffers_of(self._owner)[name]
        if value is None or is_traced() or value.requires_grad:
            return value[0] if value is not None and value.shape == (1,) else value
        if name not in self._shown or self._shown[name][0] is not value:
            with torch.inference_mode(False):  # Its own count of changes leaves a pending backward pass alone.
                self._shown[name] = value, (value[0] if value.shape == (1,) else value).data
        return self._shown[name][1]

    def copy_of(self, name: str) -> Tensor:
        """Return the present number of a coefficient that is about to move."""
        value = buffers_of(self._owner)[name]
        assert value is not None
        return (_kept_copy(value) if torch.compiler.is_compiling() and not value.requires_grad else value.clone())[0]

    def kept_apart(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the outputs, with a copy for each that is a coefficient's memory and would follow it."""
        alike = [
            name for name, x in outputs.items() if isinstance(x, Tensor) and not x.requires_grad and x.numel() == 1
        ]
        if is_traced() or not (alike and self._shown):  # In this order, or torch.compile would guard on the count.
            return outputs
        memory = {address_of(buffer) for buffer, _ in self._shown.values()} - {None}
        return {**outputs, **{name: outputs[name].clone() for name in alike if address_of(outputs[name]) in memory}}

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_shown": {}}

    def take(self, name: str, value: object) -> bool:
        """Assign to a coefficient, or a number to another tensor of the module; say whether it was either."""
        if name in self.names:
            self._assign(name, value)
            return True
        if not isinstance(value, int | float):
            return False
        held = parameters_of(self._owner).get(name, buffers_of(self._owner).get(name))
        if held is not None:
            (held.data if held.requires_grad else held).fill_(value)
        return held is not None

    def move(self, name: str, value: Number) -> None:
        """Change a coefficient between a forward pass and its backward pass, which still sees the old number."""
        current = buffers_of(self._owner).get(name) if name in self.names else None
        # A trace cannot give what was read other memory, so there only what was read as a copy moves in place.
        if current is None or current.requires_grad or (name not in self.copied and is_traced()):
            return self.replace(name, value)
        self._write(name, current, self._as_buffer(name, self._checked(name, value)))

    def release(self, names: Iterable[str]) -> None:
        """Give what was read of these coefficients memory of its own, before they are written."""
        for name in names:
            if name in self._shown:
                shown = self._shown.pop(name)[1]
                with torch.inference_mode(False):
                    shown.data = shown.detach().clone()

    def _write(self, name: str, buffer: Tensor, value: Tensor) -> None:
        if not is_traced():
            self.release([name])
        buffer.copy_(value)

    def replace(self, name: str, value: Number) -> None:
        """Give a coefficient a new tensor, so that a backward pass still sees the value that was used."""
        if name not in self.names:
            raise UnknownNameError(f"{name!r} is no coefficient. {nearest(name, self.names)}")
        buffers_of(self._owner)[name] = self._as_buffer(name, self._checked(name, value)).clone()

    def _checked(self, name: str, value: object) -> Tensor:
        if isinstance(value, Sequence) and not isinstance(value, str) and name in FACTORS:
            for one in value:
                check_unit_interval(one, name)
            return torch.tensor([float(one) for one in value], dtype=torch.float64, device="cpu")
        if isinstance(value, bool) or not isinstance(value, int | float | Tensor | SupportsFloat):
            raise TypeError(f"{type(self._owner).__name__}: {name} is {value!r}. Pass a number or a tensor.")
        number = value if isinstance(value, Tensor) else float(value)
        if isinstance(number, Tensor) and number.numel() != 1 and name not in (*FACTORS, *self.shaped):
            raise InputError(f"{name} has shape {list(number.shape)}. Pass one number.")
        if name in _UNIT_INTERVAL:
            check_unit_interval(number, name)
        return number if isinstance(number, Tensor) else torch.tensor(number, dtype=torch.float64, device="cpu")

    def _assign(self, name: str, value: object) -> None:
        buffers, given = buffers_of(self._owner), None if value is None else self._checked(name, value)
        others = [one for one in self.for_each_stream if one != name]
        self.for_each_stream[:] = [*others, name] if isinstance(value, Sequence) else others
        self.learnt.pop(name, None)
        if isinstance(given, nn.Parameter) and given.requires_grad:
            self.learnt[name] = given
        if given is None or given.requires_grad:
            buffers[name] = given  # A learnt coefficient stays the user's own tensor.
            return
        fresh, current = self._as_buffer(name, given), buffers[name]
        if current is not None and current.shape == fresh.shape and not current.requires_grad:
            self._write(name, current, fresh)
        else:
            buffers[name] = fresh.clone()

    def _as_buffer(self, name: str, value: Tensor) -> Tensor:
        value, device = value.detach().reshape(1) if value.numel() == 1 else value.detach(), self.device
        if value.dtype is torch.float64 and self.dtype is torch.float32:
            self._exact[name] = value.cpu().clone()
            return value.to(self.dtype).to(device)
        value, exact = value.to(device), self._exact.get(name)
        is_widened = self.dtype is torch.float64 and value.dtype is torch.float32
        if is_widened and exact is not None and exact.shape == value.shape:
            return torch.where(value == exact.float().to(device), exact.to(device), value)
        return value.to(self.dtype)

    def move_to(self, device: torch.device, dtype: torch.dtype) -> bool:
        """Put the coefficients where tensors of this kind are, and say whether they were elsewhere.

        They are never half precision, in which a gamma of 0.999 would be 1. They are float64 on the CPU and beside
        float64 tensors, and else float32, since some devices have no float64.
        """
        dtype = torch.float64 if device.type == "cpu" or dtype is torch.float64 else torch.float32
        if (device, dtype) == (self.device, self.dtype):
            return False
        self.device = device
        self.dtype = dtype
        buffers = buffers_of(self._owner)
        for name in self.names:
            value = buffers[name]
            if value is not None:
                buffers[name] = value.to(device) if value.requires_grad else self._as_buffer(name, value)
        return True
