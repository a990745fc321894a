"""What a loss needs to know from an action spec."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torchrl.data import Bounded, Composite

from rlcore.batch.keys import Key, each, is_under, parts
from rlcore.functional.shapes import InputError
from rlcore.networks.policies.actions import action_leaf

Bound: TypeAlias = float | Sequence[float] | Tensor


def _leaves(spec: Any, keys: Key | list[Key]) -> list[tuple[Any, int]]:
    """Return the action's specs, each with the number of its dimensions that are environments or agents."""
    if not isinstance(spec, Composite):
        grouped = spec is not None and len(parts(each(keys)[0])) > 1
        return [] if spec is None else [(spec, max(len(spec.shape) - 1, 0) if grouped else 0)]
    found = []
    for key, leaf in spec.items(True, True):
        if leaf is not None and any(is_under(key, wanted) for wanted in each(keys)):
            holder = spec[parts(key)[:-1]] if len(parts(key)) > 1 else spec
            lead = len(holder.shape)
            # A group whose spec does not declare its agents still has them first.
            undeclared = holder is not spec and lead == len(spec.shape) and len(leaf.shape) > lead + 1
            found.append((leaf, lead + undeclared))
    return found


def action_size(spec: Any, keys: Key | list[Key]) -> int | None:
    """Return how many numbers one agent's action has, if the spec says."""
    return sum(leaf.shape[lead:].numel() for leaf, lead in _leaves(spec, keys)) or None


def action_bounds(spec: Any, keys: list[Key]) -> tuple[Tensor, Tensor] | None:
    """Return the action's lowest and highest values, or ``None`` if it is not bounded."""
    found = _leaves(spec, keys) if isinstance(spec, Composite) else []
    leaf = found[0][0] if found else action_leaf(spec)
    if not isinstance(leaf, Bounded):
        return None
    first = (0,) * len(spec.shape) if isinstance(spec, Composite) else ()
    return leaf.space.low[first].clone(), leaf.space.high[first].clone()


def fit_bound(bound: Tensor, action: Tensor, batch_ndim: int) -> Tensor:
    """Return a bound without the dimensions of parallel environments, in the action's dtype."""
    while bound.ndim > max(action.ndim - batch_ndim, 0):
        bound = bound[0]
    own = action.shape[action.ndim - bound.ndim :]
    if any(a not in (1, b) for a, b in zip(bound.shape, own, strict=True)):
        raise InputError(
            f"the action has shape {list(action.shape)} and its bounds have shape {list(bound.shape)}. "
            "Pass the spec of these agents' action."
        )
    return bound if bound.dtype is action.dtype else bound.to(action.dtype)


def as_bounds(lowest: Bound, highest: Bound) -> tuple[Tensor, Tensor]:
    """Return a pair of bounds as floating-point tensors, or refuse one that is upside down."""
    low, high = (torch.as_tensor(bound) * 1.0 for bound in (lowest, highest))
    if (low.cpu() > high.cpu()).any():
        raise InputError(f"the bounds are {low.tolist()} and {high.tolist()}. Pass (low, high).")
    return low, high
