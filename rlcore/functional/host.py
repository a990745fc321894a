"""The few places where a tensor's value steers Python. None of them makes a device wait."""

from __future__ import annotations

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeAlias, cast

import torch
from torch import Tensor

from rlcore.functional.shapes import InputError
from rlcore.internals import assert_on_device, count_dispatch_modes, is_under_functorch

# It changes none of the tensors that it is given, and keeps none. Those that it returns are new.
CallOut: TypeAlias = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Recorder(Protocol):
    """What notes the operators of one call for later batches."""

    def call_off(self) -> None:
        """Drop this recording."""

    def call_out(self, function: CallOut, given: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the function's results, and note the call in place of its operators."""


_MAY_WAIT = contextvars.ContextVar("rlcore_may_wait", default=False)
_RECORDING = contextvars.ContextVar[Recorder | None]("rlcore_recording", default=None)


@contextlib.contextmanager
def waiting_for_devices() -> Iterator[None]:
    """Within the block a refusal is an ordinary error on any device. An assertion there would end the process."""
    token = _MAY_WAIT.set(True)
    try:
        yield
    finally:
        _MAY_WAIT.reset(token)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Say that the operators within the block are recorded for later batches."""
    token = _RECORDING.set(recorder)
    try:
        yield
    finally:
        _RECORDING.reset(token)


def is_traced() -> bool:
    """Say whether this call stands for later ones, so that no shape may depend on its values."""
    return torch.compiler.is_compiling() or _RECORDING.get() is not None


def note_one_off() -> None:
    """Say that what follows is done only once, as a probe is, and must not be recorded."""
    if (recorder := _RECORDING.get()) is not None:
        recorder.call_off()


def is_recorded() -> bool:
    """``is_traced``, by a recorder. Unlike a compiler it has the real values, so a call may test something on them."""
    return not torch.compiler.is_compiling() and _RECORDING.get() is not None


def outside_the_graph(function: CallOut, *given: Tensor) -> Sequence[Tensor]:
    """Return the function's results. A recorded graph calls it anew, so only their shapes must stay the same."""
    recorder = _RECORDING.get()
    return function(given) if recorder is None else recorder.call_out(function, given)


def is_readable(x: Tensor) -> bool:
    """Say whether the values are at hand: on the CPU, and followed by no tracer that would freeze the answer."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and not count_dispatch_modes()
        and not is_under_functorch()
    )


def address_of(x: object) -> int | None:
    """Return where an ordinary tensor's memory begins."""
    is_plain = type(x) is Tensor and x.layout is torch.strided and not is_under_functorch()
    return cast(Tensor, x).data_ptr() if is_plain else None


def is_known_finite(x: Tensor) -> bool:
    """Say whether a look that costs one pass shows no NaN and no infinity. False only means that it may have one."""
    if not is_readable(x):
        return False
    total: float = (x.detach() if x.requires_grad else x).sum().tolist()  # type: ignore[assignment]
    return math.isfinite(total)


def refuse_if(condition: Tensor, message: str) -> None:
    """Raise if a one-element flag is set. On a device and in compiled code it is an assertion there."""
    if torch.compiler.is_compiling() or not (condition.is_cpu or _MAY_WAIT.get()):
        assert_on_device(~condition, message)
    elif condition.tolist():
        raise InputError(message)
