"""Fits a critic of V(s) to the value target."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from rlcore.batch.errors import show
from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.shapes import InputError, expand, per_step
from rlcore.functional.value import Distance, clipped_value_loss, distance_loss
from rlcore.modules import NormalizedValueHead
from rlcore.networks.network import Network
from rlcore.networks.normalizers import normalized, update_normalizer
from rlcore.objectives.common import LossModule


class Fit(NamedTuple):
    """The critic's error for each step, the two things compared, and the share of clipped values."""

    error: Tensor
    value: Tensor
    target: Tensor
    clip_fraction: Tensor | None


def fit_critic(
    loss: LossModule,
    step: Transitions,
    critic: Network | None,
    distance: Distance,
    clip: Tensor | None,
    norm: nn.Module | None = None,
) -> Fit:
    """Compare V(s) with ``value_target``, within ``clip`` of the stored value, and on the running scale of ``norm``."""
    if critic is None:
        raise TypeError(f"{type(loss).__name__} has no critic. Pass critic_network.")
    states, norm = step.states, _value_norm(critic, step.key("value"), norm)
    target = states.keep(step.scalar("value_target"))
    is_head = isinstance(norm, NormalizedValueHead)
    if norm is not None and is_head and loss.is_adapting():  # Its statistics decide the value, so they move first.
        update_normalizer(norm, target, states)
    value = critic.value(step.now)
    target = expand(target, value.shape, show(step.key("value_target")))
    old = None if clip is None else expand(states.keep(step.scalar("value")), value.shape, "the old value")
    if norm is not None:
        if not is_head and loss.is_adapting():
            update_normalizer(norm, target, states)
        value, target = normalized(value, norm), normalized(target.detach(), norm)
        old = None if old is None else normalized(old, norm)
    if old is None or clip is None:
        return Fit(distance_loss(value, target, distance), value, target, None)
    error, clipped = clipped_value_loss(value, old, target, clip, distance)
    return Fit(error, value, target, states.mean(clipped.to(value.dtype)))


def _value_norm(critic: Network, key: Key, given: nn.Module | None) -> nn.Module | None:
    """Return the normaliser that was given, or the head of the critic's stage that writes the value."""
    heads, outputs = critic.facts.value_heads.get(key, ([], []))
    if not heads or given in heads:
        return given
    if given is not None or len(heads) > 1 or outputs != [key]:
        raise InputError(
            f"the critic's module that writes {show(outputs)} has {len(heads)} NormalizedValueHead(s), and value_norm "
            f"is none of them. Pass the head that gives {show(key)} as value_norm, or give that entry a "
            "TensorDictModule of its own."
        )
    return heads[0]


def after_actor(loss: LossModule, step: Transitions, frame: Frame) -> Transitions:
    """Return the steps for a critic that may read what the actor wrote, such as a shared trunk's features."""
    if loss.separate_losses:
        frame = frame.with_entries({key: x.detach() for key, x in frame.written.items() if isinstance(x, Tensor)})
    return step.with_results(frame)


def as_column(step: Transitions, error: Tensor) -> Tensor:
    """Return an error as ``loss_critic`` gives it: zero where it does not count, with a last dimension of size 1."""
    return step.states.keep(error).unsqueeze(-1)


def reduce_column(step: Transitions, column: Tensor) -> Tensor:
    """Reduce what ``loss_critic`` gave. An override may have done that already."""
    return step.states.reduce(per_step(column, step.ndim)) if column.ndim else column


def explained_variance(step: Transitions, fit: Fit) -> Tensor:
    """Return ``1 - Var(target - value) / Var(target)``, along the first batch dimension."""
    target = fit.target.detach()
    both = torch.stack([target, target - fit.value.detach()])
    total, residual = step.states.column_variances(both)
    explained: Tensor = 1 - residual / (total + torch.finfo(total.dtype).eps)
    return explained.unsqueeze(-1)
