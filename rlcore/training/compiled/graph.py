"""A captured step, run on the tensors of the moment."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from rlcore.functional.host import CallOut
from rlcore.training.compiled.call_outs import Running
from rlcore.training.compiled.capture import Captured
from rlcore.training.compiled.inductor import Runnable
from rlcore.training.compiled.trust import Trust


def without_autocast() -> contextlib.AbstractContextManager[object]:
    """A recording has its casts in it."""
    return torch._C._DisableAutocast() if torch._C._is_any_autocast_enabled() else contextlib.nullcontext()


class Graph:
    """Keeps of a captured step only its constants, so that no batch and no replaced weight stays alive.

    Attributes:
        compiled: the compiled code, or ``None`` while the operators are replayed one by one.
        is_final: whether compiling was tried.
        written: for each input that it writes into, its place and its source.
        misses: how many batches broke its assumptions.
        trust: when it must next be compared with the eager update.
    """

    def __init__(self, captured: Captured) -> None:
        recording = captured.recording
        self.module = recording.graph
        self.draws = recording.draws
        self.call_outs = recording.call_outs
        self.assumes_values = recording.assumes_values
        self.results = captured.results
        self.rewritten = captured.rewritten
        self.compiled: Runnable | None = None
        self.is_final = False
        self.misses = 0
        self.written = [(place, captured.sources[place]) for place in recording.written]
        self.precision = captured.precision
        self.trust = Trust(captured.batch)
        pairs = zip(recording.tensors, captured.sources, strict=True)
        self._sources = [tensor if source is None else source for tensor, source in pairs]
        self._renewed = [
            (place, one) for place, one in enumerate(captured.sources) if one is not None and one in self.rewritten
        ]
        self._running = Running(self.call_outs)
        self._bound_to: Sequence[Tensor] = ()
        self._inputs: list[Tensor] = []
        self._from_batch: list[tuple[int, int]] = []

    def inputs(self, state: Sequence[Tensor], leaves: Sequence[Tensor]) -> list[Tensor]:
        """Return the tensors of the loss, the optimisers and the batch that it reads."""
        if state is not self._bound_to:
            self._bound_to = state
            count = len(state)
            self._inputs = [one if isinstance(one, Tensor) else state[min(one, count - 1)] for one in self._sources]
            self._from_batch = [
                (i, one - count) for i, one in enumerate(self._sources) if isinstance(one, int) and one >= count
            ]
        inputs = self._inputs.copy()
        for place, position in self._renewed:
            inputs[place] = state[position]
        for place, leaf in self._from_batch:
            inputs[place] = leaves[leaf].contiguous()
        return inputs

    def __call__(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        self._running = Running(self.call_outs)
        with torch.no_grad(), without_autocast(), self._running:
            return (self.compiled or self.module.forward)(*inputs, *[draw() for draw in self.draws])

    @property
    def not_called(self) -> list[CallOut]:
        """The call-outs that the latest run did not reach."""
        return [one for number, one in enumerate(self.call_outs) if number not in self._running.called]
