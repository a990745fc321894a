"""Actions that are drawn from a policy for a critic to value, as SAC and its kin need them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rlcore.batch.keys import each
from rlcore.batch.transitions import Frame
from rlcore.functional.shapes import InputError, sum_to
from rlcore.networks.network import Network
from rlcore.networks.policy import Policy
from rlcore.objectives.parts.joint_actions import own_values
from rlcore.objectives.parts.own_climb import own_climb


def draw(actor: Network, frame: Frame) -> tuple[Frame, Tensor]:
    """Return the frame with an action drawn from the policy, and that action's log-probability."""
    policy = actor.exploring_policy(frame)
    action, log_prob = policy.rsample()
    return policy.frame.with_action(action), log_prob


def drawing(actor: Network) -> Callable[[Frame], Frame]:
    """Return the function that gives a frame an action drawn from the policy."""
    return lambda frame: draw(actor, frame)[0]


def per_value(frame: Frame, log_prob: Tensor, value: Tensor) -> Tensor:
    """Return one log-probability for each value: a team's critic goes with the joint action."""
    if log_prob.ndim > value.ndim:
        log_prob = sum_to(frame.actors.keep(log_prob), value.ndim)
    if log_prob.shape != value.shape or frame.step.layout.lists_streams(value):
        raise InputError(
            f"the policy's log-probability has shape {list(log_prob.shape)} and the critic's value has shape "
            f"{list(value.shape)}. Make the critic give one value for each step, [..., 1], or each step and "
            "agent, [..., agents, 1]."
        )
    return log_prob


def lowest_of(critic: Network) -> Callable[[Frame], Tensor]:
    """Return the function ``min_i Q_i`` of an ensemble."""
    return lambda frame: critic.value(frame).min(0).values


def own_lowest_of(critic: Network) -> Callable[[Frame], Tensor]:
    """``lowest_of``, in which an agent's value has a gradient for its own action only."""

    def lowest(frame: Frame) -> Tensor:
        keys = each(frame.step.key("action"))
        action = frame.get(keys[0])
        if len(keys) > 1 or not isinstance(action, Tensor):
            raise InputError("the policy has composite actions, which climb_own_value cannot use. Give it one head.")
        if frame.step.keys.team_value or not action.requires_grad:  # There is no other value, or no gradient to part.
            return lowest_of(critic)(frame)
        return own_values(critic, frame, action, action).min(0).values

    return lowest


def value_of_draw(
    actor: Network, critic: Network, frame: Frame, value_of: Callable[[Frame], Tensor], alpha: Tensor, lead: int = 0
) -> tuple[Tensor, Tensor]:
    """Return the value of an action drawn from the policy, and its log-probability for each value.

    No gradient passes through a drawn index. Such a head gets the score function's gradient of
    ``value - alpha log pi``, with a second draw as the baseline; that adds nothing to the value. ``lead`` dimensions of
    an ensemble come first in the value.
    """

    def once() -> tuple[Policy, Tensor, Tensor]:
        policy = actor.exploring_policy(frame)
        action, log_prob = policy.rsample()
        value = own_climb(critic, value_of, policy.frame.with_action(action), lead)
        return policy, value, per_value(frame, log_prob, value[0] if lead else value)

    policy, value, log_prob = once()
    if policy.score is None or not policy.score.requires_grad:
        return value, log_prob
    with torch.no_grad():
        _, other_value, other_log_prob = once()
        gain = value - other_value - alpha * (log_prob - other_log_prob)
        gain = frame.step.keep_each(gain.view(-1, *log_prob.shape))
    score = per_value(frame, policy.score, log_prob)
    return value + (score - score.detach()) * gain.view(value.shape), log_prob
