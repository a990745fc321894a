"""Finds the stretches of a recorded graph that do the same again and again, as a loop over time leaves them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterator
from typing import NamedTuple, cast

import numpy as np
from torch import fx

from rlcore.training.compiled.forms import Flow, Operand, frozen

FEWEST_ROUNDS = 6
LEAST_SAVING = 100  # steps. A body is compiled on its own, which takes about as long as that many.
_LONGEST_BODY = 4000


class Repeat(NamedTuple):
    """Some rounds of ``length`` steps each, from the step at ``start``."""

    start: int
    length: int
    rounds: int

    @property
    def stop(self) -> int:
        """The place after its last step."""
        return self.start + self.length * self.rounds

    @property
    def saving(self) -> int:
        """How many steps less there are to compile."""
        return self.length * (self.rounds - 1)

    @property
    def pays(self) -> bool:
        """Whether it is worth a loop."""
        return self.rounds >= FEWEST_ROUNDS and self.saving >= LEAST_SAVING


def _stretches(flags: np.ndarray) -> np.ndarray:
    """Return start and stop of each stretch of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def _periodic(flow: Flow, stop: int) -> Iterator[tuple[int, int, int]]:
    """Yield start, stop and period of the stretches in which operators, options and forms recur."""
    known: dict[Hashable, int] = {}
    described = (
        (node.target, frozen(node.args), frozen(node.kwargs), *[one.kind for one in read])
        for node, read in zip(flow.steps[:stop], flow.reads, strict=False)
    )
    tokens = np.array([known.setdefault(one, len(known)) for one in described], dtype=np.int32)
    for period in range(1, min(stop // FEWEST_ROUNDS, _LONGEST_BODY) + 1):
        found = _stretches(tokens[period:] == tokens[:-period])
        long_enough = found[:, 1] - found[:, 0] >= max((FEWEST_ROUNDS - 1) * period, LEAST_SAVING)
        yield from ((first, last + period, period) for first, last in found[long_enough].tolist())


def _move(before: Operand, after: Operand) -> Hashable:
    """Say how an operand's piece moves on between two rounds: by its own length, along one tensor, or else ``None``."""
    moves = [(at, b - a) for at, (a, b) in enumerate(zip(before.starts, after.starts, strict=True)) if a != b]
    at, distance = moves[0]
    length = (*before.views[at].args, 1)[2]
    return moves[0] if len(moves) == 1 and before.root is after.root and abs(distance) == length else None


class _Search:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        # How far back each step depends on more than values: it writes into an earlier result, or unpacks it.
        tied = [
            [cast(fx.Node, node.args[0])] if node.target is operator.getitem else flow.written_at(place)
            for place, node in enumerate(flow.steps)
        ]
        self._ties = [min([flow.places.get(one, -1) for one in nodes], default=i) for i, nodes in enumerate(tied)]

    def _is_closed(self, start: int, length: int) -> bool:
        stop = start + length
        return min(self._ties[start:stop]) >= start and self._flow.steps[stop].target is not operator.getitem

    def _wiring(self, start: int, length: int) -> list[Hashable] | None:
        """Say where a round's operands come from, if the following round has the same steps on them."""
        places, reads, stop = self._flow.places, self._flow.reads, start + length
        if not (self._is_closed(start, length) and self._is_closed(stop, length)):
            return None
        wiring: list[Hashable] = []
        rounds = (itertools.chain.from_iterable(reads[first : first + length]) for first in (start, stop))
        for before, after in zip(*rounds, strict=True):
            own = max(places.get(before.root, -1) - start, -1)
            move = () if before.starts == after.starts else _move(before, after)
            if move is None or own != max(places.get(after.root, -1) - stop, -1):
                return None
            wiring.append((own, move))
        return wiring

    def longest(self, start: int, stop: int, length: int) -> Repeat:
        """Return the most rounds within a periodic stretch that one body can do."""
        best = Repeat(start, length, 0)
        if not Repeat(start, length, (stop - start) // length).pays:
            return best
        # The second round shows where to cut, since the first may lack what the others take from the one before.
        first = next((at for at in range(start, start + length) if self._is_closed(at + length, length)), stop)
        starts = range(first, stop - 2 * length + 1, length)
        for wiring, alike in itertools.groupby(starts, lambda at: self._wiring(at, length)):
            found = list(alike)
            if wiring is not None and len(found) >= best.rounds:
                best = Repeat(found[0], length, len(found) + 1)
        return best


def repeats_in(flow: Flow, stop: int) -> list[Repeat]:
    """Return the stretches before ``stop`` that pay as loops, in order."""
    search, is_free, found = _Search(flow), np.ones(stop, dtype=bool), []
    for first, last, period in sorted(_periodic(flow, stop), key=lambda one: one[0] + one[2] - one[1]):
        for start, end in (_stretches(is_free[first:last]) + first).tolist():
            repeat = search.longest(start, end, period)
            if repeat.pays:
                is_free[repeat.start : repeat.stop] = False
                found.append(repeat)
    return sorted(found)
