"""Runs a graph on copies of what it writes, and compares its results with those of the eager update."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.training.compiled.descent import Descent
from rlcore.training.compiled.graph import Graph

_GRADIENTS = ("gradient", "exp_avg", "exp_avg_sq")


class _Rounding(NamedTuple):
    """How far two right results may lie apart: as a share of their size, and in any case."""

    share: float
    floor: float


def _rounding(precision: float) -> _Rounding:
    if precision > torch.finfo(torch.float32).eps:  # A compiler skips most roundings to half precision.
        return _Rounding(0.25, 2e-2)
    return _Rounding(1e-2, 1e-5) if precision > torch.finfo(torch.float64).eps else _Rounding(1e-5, 1e-10)


class _Pair(NamedTuple):
    """A graph's result and the eager one. ``size`` is the norm that their distance is measured against."""

    name: str
    found: Tensor
    expected: Tensor
    size: float


def _norms(tensors: Sequence[Tensor]) -> list[float]:
    if not tensors:
        return []
    norms = [torch.linalg.vector_norm(x if x.is_floating_point() or x.is_complex() else x.float()) for x in tensors]
    sizes: list[float] = torch.stack([x.to(norms[0].device, torch.float32) for x in norms]).nan_to_num(0, 0).tolist()
    return sizes


def _gap(found: Tensor, expected: Tensor) -> Tensor:
    return found != expected if found.dtype is torch.bool else found - expected


class Trial:
    """One run of a graph, which leaves the loss and the optimisers as they are.

    Attributes:
        outputs: the graph's.
    """

    @torch.no_grad()
    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self._rounding = _rounding(graph.precision)
        given = list(inputs)
        self._originals = [inputs[place] for place, _ in graph.written]
        self._copies = [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in self._originals]
        for (place, _), copy in zip(graph.written, self._copies, strict=True):
            given[place] = copy
        self.outputs = graph(given)
        self._moves = _norms(list(map(_gap, self._copies, self._originals)))

    @torch.no_grad()
    def difference(
        self, outputs: Sequence[tuple[str, object]], written: Sequence[Tensor], descent: Descent
    ) -> str | None:
        """Name a result that differs by more than rounding from an eager step's outputs, or from what it wrote."""
        found, roles = self.outputs[1:], descent.roles()
        if [getattr(x, "shape", None) for _, x in outputs] != [x.shape for x in found]:
            return "the set of outputs"
        named = [(name, x) for name, x in outputs if isinstance(x, Tensor)]
        pairs = [_Pair(name, own, x, size) for (name, x), own, size in zip(named, found, _norms(found), strict=True)]
        for original, copy, x, move in zip(self._originals, self._copies, written, self._moves, strict=True):
            if roles.get(id(original)) != "step":  # An eager step may keep its counts elsewhere.
                pairs.append(_Pair(roles.get(id(original), "a weight or a buffer"), copy, x, move))
        largest: dict[str, float] = defaultdict(float)
        for pair in pairs:
            largest[pair.name] = max(largest[pair.name], pair.size)
        share, floor = self._rounding
        for pair in pairs:
            # A gradient that should be zero is rounding alone, of the size of the others' rounding.
            least = (share * largest[pair.name] + floor) / 100 if pair.name in _GRADIENTS else floor
            limit = share * pair.size + least
            if not self._is_within(pair, limit, descent):
                return "the gradient" if pair.name in _GRADIENTS else pair.name
        return None

    def _is_within(self, pair: _Pair, limit: float, descent: Descent) -> bool:
        found, expected = pair.found, pair.expected
        if not (found.is_floating_point() or found.is_complex()):
            return bool((found != expected).sum() <= self._rounding.share * (found.numel() - 1))
        if float(torch.dist(found, expected)) <= limit:
            return True
        is_excused = torch.isclose(found, expected, rtol=4 * torch.finfo(found.dtype).eps, atol=0, equal_nan=True)
        mean = descent.mean_gradients().get(id(expected))
        for original, copy in zip(self._originals, self._copies, strict=True):
            if original is mean:  # Adam makes a whole step of a gradient that is rounding alone.
                is_excused |= ~torch.isclose(copy, mean, rtol=self._rounding.share / 4, atol=0)
        return float(torch.linalg.vector_norm((found - expected).masked_fill(is_excused, 0))) <= limit
