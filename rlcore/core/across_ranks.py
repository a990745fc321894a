"""Keeps pending statistics within a call: what a distributed loss returns and stores are ordinary tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensordict import TensorDict
from torch import Tensor

from rlcore.core.coefficients import CoefficientSet, Number
from rlcore.functional import ranks
from rlcore.functional.pending import Pending, eager, plain
from rlcore.networks.direct.tensordicts import of_scalars

T = TypeVar("T")


def map_tensors(result: T, change: Callable[[Tensor], Tensor]) -> T:
    """Apply ``change`` to the tensors in what a loss or a term returned. It may change in place."""
    held: Any = result
    if isinstance(held, Tensor):
        return cast(T, change(held))
    if isinstance(held, tuple | list):
        items = [map_tensors(item, change) for item in held]
        return cast(T, type(held)(*items) if hasattr(held, "_fields") else type(held)(items))
    if type(held) is TensorDict and not (held.batch_size or held.device or held.is_locked):  # Faster than setting.
        entries: dict[str, Any] = {key: map_tensors(value, change) for key, value in held.items()}
        return cast(T, of_scalars(entries))
    if isinstance(held, dict | TensorDict):
        for key, value in list(held.items()):
            changed = map_tensors(value, change)
            if changed is value:
                continue
            if isinstance(held, TensorDict) and held.is_locked:
                with held.unlock_():
                    held[key] = changed
            else:
                held[key] = changed
    return result


@eager
def with_plain_tensors(result: T) -> T:
    """Return what a loss or a term returned, with an ordinary tensor for each ``Pending`` one."""
    return map_tensors(result, plain)


def with_gradients(result: object) -> list[Tensor]:
    """Return the tensors in what a loss returned that have a gradient."""
    found: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        found.extend([x] if x.requires_grad else [])
        return x

    map_tensors(result, note)
    return found


@eager
def replace_across_ranks(coefficients: CoefficientSet, name: str, value: Number) -> None:
    """Replace a coefficient by a value that may still wait for a collective. If that fails, the old one returns."""
    before = coefficients.get(name) if name in coefficients.names else None
    coefficients.replace(name, value)

    def settle(succeeded: bool) -> None:
        kept = coefficients.get(name) if succeeded else before
        coefficients.take(name, None) if kept is None else coefficients.replace(name, plain(kept))

    if isinstance(coefficients.get(name), Pending):
        ranks.present_meeting().endings.append(settle)
