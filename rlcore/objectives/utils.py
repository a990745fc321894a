"""Target updaters, estimator names and small helpers, under the module name that TorchRL gives them."""

from __future__ import annotations

import torch

from rlcore.core.updaters import HardUpdate, SoftUpdate, TargetNetUpdater
from rlcore.functional.value import distance_loss
from rlcore.objectives.value.registry import ValueEstimators, default_value_kwargs, register_value_estimator

__all__ = [
    "HardUpdate",
    "SoftUpdate",
    "TargetNetUpdater",
    "ValueEstimators",
    "default_value_kwargs",
    "distance_loss",
    "group_optimizers",
    "register_value_estimator",
]


def group_optimizers(*optimizers: torch.optim.Optimizer | None) -> torch.optim.Optimizer:
    """Join optimisers of one type into one, with their settings and state. ``None`` is skipped.

    A parameter that several of them have, as in a shared encoder, keeps the settings of the first.

    >>> first, second = (torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr) for lr in (0.1, 0.2))
    >>> [group["lr"] for group in group_optimizers(first, second).param_groups]
    [0.1, 0.2]
    """
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    kinds = {type(optimizer) for optimizer in given}
    if len(kinds) != 1:
        names = sorted(kind.__name__ for kind in kinds)
        raise ValueError(f"group_optimizers: the types are {names}. Pass optimisers of exactly one type.")
    seen: set[int] = set()
    groups = []
    for group in [group for optimizer in given for group in optimizer.param_groups]:
        own = {id(p): index for index, p in enumerate(group["params"]) if id(p) not in seen}
        seen.update(own)
        lists: dict[str, list[object]] = {
            name: [group[name][index] for index in own.values()] for name in ("params", "param_names") if name in group
        }
        groups.append(group if len(own) == len(group["params"]) else {**group, **lists})
    joined = kinds.pop()(groups)  # type: ignore[call-arg]
    for optimizer in reversed(given):
        joined.state.update(optimizer.state)
    return joined
