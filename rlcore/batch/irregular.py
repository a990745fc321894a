"""Inputs that are no dense tensors: strings, graphs, sparse matrices, agents whose observations differ in width."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase, lazy_stack
from torch import Tensor

from rlcore.batch.entries import Entries
from rlcore.batch.keys import Key


class Irregular:
    """One such entry, before and after the step.

    Whatever reorders steps works on tensors. So it is given the steps' numbers, and a network gets the steps.

    Attributes:
        numbers: the numbers of the batch's steps, and those of their next states.
    """

    def __init__(self, entries: Entries, key: Key) -> None:
        self._sides = (entries.batch, entries.lookup("next"))
        self._key = key
        size = entries.batch.batch_size
        self.numbers = torch.arange(2 * size.numel(), device=entries.device).view(2, *size).unbind(0)

    def _side(self, ahead: int) -> TensorDictBase:
        return self._sides[ahead].select(self._key, strict=False)

    def at(self, numbers: Tensor) -> TensorDictBase:
        """Return a TensorDict with only this entry, at some steps."""
        for ahead, own in enumerate(self.numbers):
            if numbers is own:
                return self._side(ahead)
        size = self.numbers[0].shape
        places = torch.unravel_index(numbers.flatten().cpu(), (2, *size))
        steps = zip(*[place.tolist() for place in places], strict=True)
        sides = [self._side(ahead) if (places[0] == ahead).any() else None for ahead in (0, 1)]
        return _stacked([sides[ahead][tuple(place)] for ahead, *place in steps], numbers.shape)


def _stacked(steps: list[TensorDictBase], size: torch.Size) -> TensorDictBase:
    if len(size) > 1:
        stride = size[1:].numel()
        steps = [_stacked(steps[start : start + stride], size[1:]) for start in range(0, len(steps), stride)]
    return lazy_stack(steps) if size else steps[0]
