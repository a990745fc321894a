"""How a team is evaluated."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from harness import Goal, option
from torch import Tensor


@dataclass
class Options:
    evaluation_episodes: int = option(low=1)
    render: bool = option()
    policy: str = option("greedy", choices=("greedy", "sampled", "epsilon_greedy"))
    epsilon: float = option(0.05, 0, 1)
    stop_at: float | None = None  # Training ends when two evaluations in a row have at least this return.
    absolute_metric: bool = False  # At the end, evaluate the best checkpoint ten times as long.

    def goal(self, iterations: int | None = None, frames: int | None = None) -> Goal:
        return Goal(iterations, frames, self.stop_at, self.absolute_metric)


def sometimes_random(action: Tensor, legal: Tensor | None = None, *, choices: int, epsilon: float) -> Tensor:
    """Replace each agent's action by a random legal one, with probability ``epsilon``."""
    noise = torch.rand(*action.shape, choices, device=action.device)
    random = (noise if legal is None else noise.masked_fill(~legal, -1)).argmax(-1)
    return torch.where(torch.rand(action.shape, device=action.device) < epsilon, random, action)
