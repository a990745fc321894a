"""Lets each agent of a group climb its own value, where a critic also sees the others' actions."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rlcore.batch.keys import parts
from rlcore.batch.transitions import Frame
from rlcore.functional.shapes import per_step
from rlcore.networks.network import Network


def _agents_with_own_rewards(frame: Frame) -> int:
    step = frame.step
    found = step.entries.peek("reward", ahead=True)
    reward = None if found is None else per_step(found[1], step.ndim)
    is_for_agents = reward is not None and reward.ndim > step.ndim + bool(step.layout.streams)
    return reward.shape[step.ndim] if reward is not None and is_for_agents else 1


def own_climb(critic: Network, value_of: Callable[[Frame], Tensor], frame: Frame, lead: int = 0) -> Tensor:
    """Return ``value_of(frame)``, in which an agent's value has a gradient only by that agent's own action.

    Otherwise each would climb the sum of all values, and rivals' gradients would cancel. It takes one call for each
    agent, unless the reward is the team's or the critic is known to keep the agents apart. ``lead`` dimensions of an
    ensemble come first in the value.
    """
    agents = 1 if not torch.is_grad_enabled() or critic.facts.keeps_agents_apart else _agents_with_own_rewards(frame)
    if agents == 1:
        return value_of(frame)
    dim, values = frame.step.ndim, []
    acted = {key: x for key, x in frame.written.items() if isinstance(x, Tensor) and x.requires_grad}
    acted = {
        key: x
        for key, x in acted.items()
        if x.shape[dim : dim + 1] == (agents,) and (key in frame.acted or len(parts(key)) > 1)
    }
    for agent in range(agents):
        own = {}
        for key, x in acted.items():
            is_own = (torch.arange(agents, device=x.device) == agent).view(-1, *[1] * (x.ndim - dim - 1))
            own[key] = torch.where(is_own, x, x.detach())
        value = value_of(frame.with_entries(own))
        if value.ndim == dim + lead:  # One value for the team.
            return value_of(frame)
        values.append(value.select(dim + lead, agent))
    return torch.stack(values, dim + lead)
