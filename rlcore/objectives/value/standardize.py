"""Standardises an estimator's rewards or advantages."""

from __future__ import annotations

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import align, per_step


def standardized(
    step: Transitions,
    x: Tensor,
    eps: float,
    group_key: Key | None,
    agent_dim: int | None = None,
    steps: Reducer | None = None,
) -> Tensor:
    """Standardise over ``steps``, by default those that count, within each id of ``group_key`` and each agent."""
    steps = steps or step
    if group_key is None:
        return steps.standardize(x, eps, () if agent_dim is None else (agent_dim,))
    ids = step.lookup(group_key)
    if ids is None:
        raise step.missing(group_key, None, "Add it, or change group_key.")
    ids = align(per_step(ids, step.ndim), x.shape, "group_key").long()
    if agent_dim is not None:
        agents = torch.arange(x.shape[agent_dim], device=x.device)
        ids = ids * len(agents) + agents.view(-1, *[1] * (x.ndim - agent_dim - 1))
    return steps.standardize_groups(x, ids, eps)
