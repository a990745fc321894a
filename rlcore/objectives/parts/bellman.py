"""What the losses that learn Q(s, a) share: their keys, their targets and their Bellman error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.batch.entries import leaves
from rlcore.batch.errors import check_choice
from rlcore.batch.keys import BatchKeys, Key, is_under
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.value import DISTANCES, Distance, ensemble_distance
from rlcore.networks.network import Network
from rlcore.objectives.value.trace import Supplier

__all__ = ["TransitionKeys"]


@dataclass
class TransitionKeys(BatchKeys):
    """The accepted keys of a loss that learns from a replay buffer."""

    priority: Key = "td_error"
    reward: Key = "reward"
    done: Key = "done"
    terminated: Key = "terminated"
    priority_weight: Key = "priority_weight"


def checked_distance(name: str, distance: Distance) -> Distance:
    """Return the argument ``name`` if it is one of the distances."""
    check_choice(name, distance, DISTANCES)
    return distance


def stored_q(critic: Network, step: Transitions) -> Supplier:
    """Return what gives the target critics' lowest Q(s, a), for the estimators that ask for it."""

    def lowest() -> Tensor:
        with torch.no_grad():
            values = critic.target.value(step.now)
        return values.amin(0) if critic.ensemble else values

    return lowest


def bellman_loss(step: Transitions, values: Tensor, target: Tensor, distance: Distance) -> tuple[Tensor, Tensor]:
    """Return ``sum_i d(Q_i, target)`` over an ensemble, reduced, and each member's detached error."""
    return step.states.reduce(ensemble_distance(values, target, distance).sum(0)), values.detach() - target.detach()


def or_idle(step: Transitions, taken: Tensor, idle: Callable[[], Tensor], members: bool = False) -> Tensor:
    """Return the value that a Bellman error trains. ``members`` says that the first dimension is an ensemble's.

    That is Q of the action that was ``taken``. Where an agent waits or is dead it took none, but an earlier step still
    bootstraps from this one. There it is ``idle``: what that bootstrap makes of the values of all actions.
    """
    if step.masks.acting is None:
        return taken
    value = torch.where(step.acted.live(taken[0] if members else taken), taken, idle())
    return step.states.keep_each(value) if members else step.states.keep(value)


def or_expected(step: Transitions, taken: Tensor, values: Tensor, actor: Network) -> Tensor:
    """``or_idle`` for an ensemble whose bootstrap is the mean of its ``values`` under a categorical policy."""

    def expected() -> Tensor:
        with torch.no_grad():
            head = actor.policy(step.now).discrete
        return torch.stack([head.expectation(one) for one in values])

    return or_idle(step, taken, expected, members=True)


def filled_in(now: Frame, act: Callable[[Frame], Frame]) -> Frame:
    """Return the frame in which each agent that took no action has the one that ``act`` gives it."""
    step = now.step
    if step.masks.acting is None:
        return now
    with torch.no_grad():
        chosen = act(step.now)
    actions, filled = step.entries.declared.actions(), {}
    for key in [key for key in chosen.acted if any(is_under(key, action) for action in actions)]:
        action = chosen.get(key)
        for leaf, own in [(key, action)] if isinstance(action, Tensor) else leaves(key, action):
            stored = now.get(leaf)
            if stored is not None:
                filled[leaf] = torch.where(step.acted.live(stored), stored, own.reshape(stored.shape).to(stored.dtype))
    return now.with_action(filled)


def trained_q(critic: Network, now: Frame, act: Callable[[Frame], Frame]) -> Tensor:
    """``or_idle`` for a critic that reads the action, and whose bootstrap reads the one that ``act`` gives."""
    return or_idle(now.step, critic.value(now), lambda: critic.value(filled_in(now, act)), critic.ensemble)
