"""The function that TorchRL keeps under this module name."""

from __future__ import annotations

import torch
from torch import Tensor

from rlcore.functional.shapes import InputError

__all__ = ["cross_entropy_loss"]


def cross_entropy_loss(log_policy: Tensor, action: Tensor, inplace: bool = False) -> Tensor:
    """Return ``log pi(a)`` of each action. As in TorchRL, the sign is that of a likelihood: negate it to minimise.

    >>> cross_entropy_loss(torch.tensor([[-0.5, -1.0], [-2.0, -torch.inf]]), torch.tensor([1, 0]))
    tensor([-1., -2.])

    Args:
        log_policy: log-probabilities, with the actions in the last dimension.
        action: indices, without that dimension; or one-hot, bool or integer, with it.
        inplace: lets TorchRL overwrite ``log_policy`` to save time. Here it never changes.
    """
    if action.is_floating_point():
        raise TypeError(f"cross_entropy_loss: the action is {action.dtype}. Pass integer indices, or one-hot integers.")
    if action.shape == log_policy.shape:
        if not (((action == 0) | (action == 1)).all() and (action.sum(-1) == 1).all()):
            raise InputError("cross_entropy_loss: the action is not one-hot. Pass indices with no last dimension.")
        return log_policy.where(action.bool(), 0).sum(-1)
    if action.shape not in (log_policy.shape[:-1], (*log_policy.shape[:-1], 1)):
        raise InputError(
            f"cross_entropy_loss: the action has shape {list(action.shape)}. "
            f"Pass indices of shape {list(log_policy.shape[:-1])}, or one-hot actions of {list(log_policy.shape)}."
        )
    return torch.gather(log_policy, -1, action.long().reshape(*log_policy.shape[:-1], 1)).squeeze(-1)
