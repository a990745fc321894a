"""Losses that fit a value to its target, one number for each element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from rlcore.functional.shapes import InputError
from rlcore.internals import mse_kernel, smooth_l1_kernel

_UNREDUCED: dict[str, Callable[..., Tensor]] = {"l2": mse_kernel, "smooth_l1": smooth_l1_kernel}
Distance: TypeAlias = Literal["l1", "l2", "smooth_l1"]
DISTANCES = get_args(Distance)


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    """Return ``|d|`` ("l1"), ``d^2`` ("l2") or Huber's loss ("smooth_l1") of ``d = v1 - v2``, unreduced.

    The shapes must be equal unless ``strict_shape=False``, which lets them broadcast.

    >>> distance_loss(torch.tensor([1.0, 3.0]), torch.zeros(2), "smooth_l1")
    tensor([0.5000, 2.5000])
    """
    if v1.shape != v2.shape:
        if strict_shape:
            raise InputError(
                f"a value of shape {list(v1.shape)} is compared with a target of shape {list(v2.shape)}. "
                "Make the network give one value for each target."
            )
        v1, v2 = torch.broadcast_tensors(v1, v2)
    if v1.dtype is not v2.dtype:
        dtype = torch.promote_types(v1.dtype, v2.dtype)
        v1, v2 = v1.to(dtype), v2.to(dtype)
    if loss_function not in DISTANCES:
        raise InputError(f"the distance is {loss_function!r}. Choose one of {DISTANCES}.")
    return (v1 - v2).abs() if loss_function == "l1" else _UNREDUCED[loss_function](v1, v2, 0)


def ensemble_distance(values: Tensor, target: Tensor, loss_function: str) -> Tensor:
    """Return each critic's distance to the one target. The critics are the first dimension.

    ``values`` and the result are ``[E, ...]`` for E critics, and ``target`` is ``[...]``.
    """
    return distance_loss(values, target.expand(values.shape[0], *target.shape), loss_function)


def clipped_value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, clip: Tensor, loss_function: str
) -> tuple[Tensor, Tensor]:
    """``max(d(V, G), d(V_old + clip(V - V_old), G))``, and where the clip was hit (PPO2 in Baselines).

    The values, the target and both results are ``[...]``. ``clip`` is one number.
    """
    change = value - old_value
    allowed = change.clamp(-clip, clip)
    free = distance_loss(value, target, loss_function)
    return torch.maximum(free, distance_loss(old_value + allowed, target, loss_function)), allowed != change


def expectile_loss(residual: Tensor, expectile: Tensor | float) -> Tensor:
    """``|tau - 1(u < 0)| u^2`` (Kostrikov et al., 2021)."""
    return (expectile - (residual <= 0).to(residual.dtype)).abs() * residual.square()
