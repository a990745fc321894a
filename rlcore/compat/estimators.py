"""Calls the ``value_estimate`` of an estimator that is written as for TorchRL, and so works on the TensorDict."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.keys import join
from rlcore.batch.transitions import Transitions


class _Estimator(Protocol):
    def value_estimate(self, tensordict: TensorDictBase, /, *, next_value: Tensor) -> Tensor: ...


class Asked(NamedTuple):
    """What such a method has no argument for. Its call of the parent gets it back."""

    time_dim: int | None = None
    value: Callable[[], Tensor] | None = None
    log_ratio: Callable[[], Tensor] | None = None


_ASKED = contextvars.ContextVar[Asked | None]("rlcore_asked", default=None)


def what_was_asked() -> Asked:
    """Return what ``ask_value_estimate`` holds back, within its call."""
    return (None if torch.compiler.is_compiling() else _ASKED.get()) or Asked()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _ask(estimator: _Estimator, batch: TensorDictBase, next_value: Tensor, asked: Asked) -> Tensor:
    token = _ASKED.set(asked)
    try:
        return estimator.value_estimate(batch, next_value=next_value)
    finally:
        _ASKED.reset(token)


def ask_value_estimate(
    estimator: _Estimator,
    step: Transitions,
    next_value: Tensor,
    value: Callable[[], Tensor] | None,
    log_ratio: Callable[[], Tensor] | None = None,
    reward: Tensor | None = None,
) -> Tensor:
    """Return the method's target for these steps."""
    batch = step.batch.copy()
    if reward is not None:
        batch.set(join("next", step.flow_keys.names.reward), reward.unsqueeze(-1))
    next_value = step.flowing.keep(step.finite(next_value, ahead=True))
    asked = Asked(step.time_dim if step.ndim else None, value, log_ratio)
    target: Tensor = _ask(estimator, batch, next_value.unsqueeze(-1), asked)
    return target.reshape(next_value.shape)
