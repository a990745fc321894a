"""How tensors line up: from the batch dimensions on the left, never from the right."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


class InputError(ValueError):
    """Bad data or a bad key layout. The loss that meets it puts its own name in front."""


def widen(x: Tensor) -> Tensor:
    """Return half-precision, integer and boolean data as float32, and wider data as it is."""
    return x if x.dtype is torch.float32 or x.dtype is torch.float64 else x.float()


def as_flag(x: Tensor) -> Tensor:
    """Return a bool, integer or float flag as a bool."""
    return x if x.dtype is torch.bool else x != 0


def per_step(x: Tensor, batch_ndim: int) -> Tensor:
    """Drop a trailing dimension of size 1, so that ``[B, 1]`` and ``[B]`` are the same."""
    return x.squeeze(-1) if x.ndim > batch_ndim and x.shape[-1] == 1 else x


def align(x: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Return a view of ``x`` that broadcasts to ``shape`` along trailing dimensions only.

    The exception is a team's streams, ``[..., 1, streams]``, which broadcast over the agents.
    """
    if x.shape == shape:
        return x
    kept = x.ndim
    while kept and x.shape[kept - 1] == 1:
        kept -= 1
    if x.shape[:kept] == shape[:kept]:
        return x.reshape(x.shape[:kept] + (1,) * (len(shape) - kept))
    if x.ndim == len(shape) > 2 and x.shape == (*shape[:-2], 1, shape[-1]):
        return x
    raise InputError(
        f"{name} has shape {list(x.shape)}, which does not line up with {list(shape)}. Entries line up "
        "from the left: give one for each step, or one for each step and agent."
    )


def fit_flag(flag: Tensor, x: Tensor) -> Tensor:
    """Line a flag up with ``x``. A team's quantity is flagged where any of its agents is."""
    if flag.shape == x.shape:
        return flag
    flag = any_to(flag, x.ndim)
    if flag.ndim and x.shape[flag.ndim - 1] == 1:
        flag = flag.any(-1, keepdim=True)
    return align(flag, x.shape, "the mask")


def both(first: Tensor, second: Tensor, name: str) -> Tensor:
    """Return the logical and of two flags, of which one may be the team's."""
    if first.ndim < second.ndim:
        first, second = second, first
    return first & align(second, first.shape, name)


def either(first: Tensor, second: Tensor, name: str) -> Tensor:
    """Return the logical or of two flags, of which one may be the team's."""
    if first.ndim < second.ndim:
        first, second = second, first
    return first | align(second, first.shape, name)


def expand(x: Tensor, shape: torch.Size, name: str) -> Tensor:
    """Return ``x`` repeated along trailing dimensions, so that a team's entry reaches each agent."""
    return x if x.shape == shape else align(x, shape, name).expand(shape)


def sum_to(x: Tensor, ndim: int) -> Tensor:
    """Sum the dimensions after the first ``ndim``."""
    return x.sum(tuple(range(ndim, x.ndim))) if x.ndim > ndim else x


def any_to(flag: Tensor, ndim: int) -> Tensor:
    """Say whether any flag is set in the dimensions after the first ``ndim``."""
    return flag.flatten(ndim).any(-1) if flag.ndim > ndim else flag


def all_to(flag: Tensor, ndim: int) -> Tensor:
    """Say whether every flag is set in the dimensions after the first ``ndim``."""
    return flag.flatten(ndim).all(-1) if flag.ndim > ndim else flag


def shift_back(x: Tensor, dim: int, last: Tensor | float) -> Tensor:
    """Return ``x[t + 1]`` at each ``t`` along ``dim``, and ``last`` at the final step."""
    end = x.narrow(dim, 0, 1)
    end = last.narrow(dim, x.shape[dim] - 1, 1) if isinstance(last, Tensor) else torch.full_like(end, last)
    return torch.cat([x.narrow(dim, 1, x.shape[dim] - 1), end], dim)


def shift_on(x: Tensor, dim: int, first: float) -> Tensor:
    """Return ``x[t - 1]`` at each ``t`` along ``dim``, and ``first`` at the first step."""
    return torch.cat([torch.full_like(x.narrow(dim, 0, 1), first), x.narrow(dim, 0, x.shape[dim] - 1)], dim)


def resolve_dim(dim: int, ndim: int, name: str = "time_dim") -> int:
    """Return ``dim`` counted from the left."""
    if not -ndim <= dim < ndim:
        raise InputError(
            f"{name} is {dim}, which is out of range for {ndim} dimension(s). "
            f"Pass a dimension from {-ndim} to {ndim - 1}."
        )
    return dim % ndim


def check_unit_interval(factor: Tensor | float, name: str) -> None:
    """Refuse a scalar outside [0, 1]. A tensor is read only where that costs no sync and breaks no graph."""
    if isinstance(factor, Tensor):
        if factor.numel() != 1 or not factor.is_cpu or torch.compiler.is_compiling():
            return
        factor = float(factor.detach())
    if not 0 <= factor <= 1:
        raise InputError(f"{name} is {factor}. Pass a value in [0, 1].")


def pair(first: Tensor, second: Tensor, name: str) -> tuple[Tensor, Tensor]:
    """Return two tensors in one shape, where either may be the team's and the other per agent."""
    if first.ndim >= second.ndim:
        return first, expand(second, first.shape, name)
    if second.ndim == first.ndim + 1 > 2 and second.shape[-2] == 1:  # A team's streams.
        second = second.expand(*second.shape[:-2], first.shape[-1], -1)
    return expand(first, second.shape, name), second


def action_index(action: Tensor, shape: Sequence[int], one_hot: bool, counted: Tensor | None = None) -> Tensor:
    """Return the index of a stored action among ``shape[-1]`` choices, with a last dimension of size 1.

    The action's rank tells an index from a one-hot vector. Of several ones, the first counts. Outside ``counted``
    an index may be out of range.
    """
    steps = tuple(shape[:-1])
    if action.shape == steps:
        action = action.unsqueeze(-1)
    elif one_hot and action.shape == tuple(shape):
        return (action.byte() if action.dtype is torch.bool else action).argmax(-1, keepdim=True)
    elif action.shape != (*steps, 1):
        raise InputError(
            f"the action has shape {list(action.shape)} and the network's output has shape {list(shape)}. Store "
            f"indices of shape {list(steps)}, or one-hot vectors with action_space='one_hot'."
        )
    index = action if action.dtype is torch.long else action.long()
    return index if counted is None else torch.where(fit_flag(counted, index), index, index.clamp(0, shape[-1] - 1))
