"""When a graph must be compared with the eager update."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

BETWEEN_CHECKS = 2000  # A check takes as long as some ten compiled steps.
_TO_CLEAR_A_DOUBT = 3


class _Unvaried:
    """An entry of the batch that has had the recorded values in every check so far."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._last: tuple[weakref.ref[Tensor], int] | None = None

    def is_same(self, x: Tensor, may_wait: bool) -> bool:
        """Say whether it is known to have them now."""
        if self._last is not None and self._last[0]() is x and self._last[1] == x._version:
            return True
        if not (x.is_cpu or may_wait):
            return False
        if not (torch.equal(x, self.values) or torch.allclose(x, self.values, 0, 0, equal_nan=True)):
            return False
        self._last = None if x.is_inference() else (weakref.ref(x), x._version)
        return True


class Trust:
    """A graph is checked at its first use, when an entry first differs from the recorded one, and then now and again.

    A check on the recorded values could not show that the graph has kept something that was computed from them.
    """

    def __init__(self, recorded: Sequence[Tensor]) -> None:
        self._unvaried = {index: _Unvaried(x) for index, x in enumerate(recorded) if x.dtype is not torch.bool}
        self._uses_left = 0
        self._checks_owed = 0

    def is_due(self, batch: Sequence[Tensor]) -> bool:
        """Count a use on a batch with these tensors, and say whether it must be a check."""
        self._uses_left -= 1
        for index, entry in self._unvaried.items():
            if not entry.is_same(batch[index], False):
                return True
        return self._uses_left < 0

    def note_agreement(self, batch: Sequence[Tensor], written: Sequence[Tensor]) -> None:
        """Count a check that passed. The loss itself replaces the entries that are ``written``."""
        varied = [index for index, one in self._unvaried.items() if not one.is_same(batch[index], True)]
        is_another = any(all(batch[index] is not x for x in written) for index in varied)
        self._unvaried = {
            index: one
            for index, one in self._unvaried.items()
            if index not in varied and (one.values.is_cpu or not is_another)  # To watch a device is to wait for it.
        }
        self._checks_owed = max(self._checks_owed - 1, 0)
        self._uses_left = 0 if self._checks_owed else BETWEEN_CHECKS

    def survives_a_difference(self) -> bool:
        """Count a check that failed. One alone may be rounding that tipped a ReLU or a maximum the other way."""
        is_first = not self._checks_owed
        self._uses_left = 0
        self._checks_owed = _TO_CLEAR_A_DOUBT
        return is_first
