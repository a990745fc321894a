"""Calls a module on entries of shape ``[runs, steps, ...]``, in whichever layout that module takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torchrl.modules import set_recurrent_mode

from rlcore.batch.history import Entries
from rlcore.batch.transitions import Transitions
from rlcore.networks.call import Call
from rlcore.networks.scope import Scope

Run = Callable[[Scope], object]
Work = Callable[[Call, Scope], object]


@dataclass(frozen=True)
class Arrangement:
    """The batch dimensions that a module gets.

    Attributes:
        ndim: how many there are. With one and a ``time_dim``, it takes one run at a time.
        time_dim: which of them is time; ``None`` for one step of each run, as when it acts.
    """

    ndim: int
    time_dim: int | None

    @property
    def is_single(self) -> bool:
        """Whether there is no dimension of runs."""
        return self.ndim == 1 and self.time_dim is not None

    def lay_out(self, x: Tensor) -> Tensor:
        """Turn ``[runs, steps, ...]`` into this arrangement."""
        if self.ndim == 1:
            return x[0] if self.is_single else x[:, 0]
        x = x if self.ndim == 2 else x.reshape(len(x), *[1] * (self.ndim - 2), *x.shape[1:])
        return x if self.time_dim == self.ndim - 1 else x.movedim(self.ndim - 1, self.time_dim or 0)

    def restore(self, x: Tensor) -> Tensor:
        """Undo ``lay_out``."""
        if self.ndim == 1:
            return x[None] if self.is_single else x[:, None]
        x = x if self.time_dim == self.ndim - 1 else x.movedim(self.time_dim or 0, self.ndim - 1)
        return x if self.ndim == 2 else x.flatten(0, self.ndim - 2)

    def call(self, run: Run, step: Transitions, entries: Entries, state: Entries) -> Entries:
        """Return what ``run`` writes. ``state`` is that of the first step."""
        size = next(iter(entries.values())).shape[:2]
        values = {key: self.lay_out(value).contiguous() for key, value in entries.items()}
        values.update({key: self.lay_out(value.expand(*size, *value.shape[2:])) for key, value in state.items()})
        scope = Scope(values, next(iter(values.values())).shape[: self.ndim], step)
        with set_recurrent_mode(self.time_dim is not None):
            run(scope)
        return {key: self.restore(value) for key, value in scope.written.items() if isinstance(value, Tensor)}


RUNS_AND_STEPS = Arrangement(2, 1)
ACTING = Arrangement(1, None)
