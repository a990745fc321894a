"""The rollouts of a latent model along the sequences of a batch."""

from __future__ import annotations

from typing import TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.transitions import Transitions
from rlcore.functional.shapes import fit_flag

Steps = TypeVar("Steps", Tensor, TensorDictBase)


def at_time(x: Steps, dim: int, time: int | slice) -> Steps:
    """Index the dimension of time."""
    return x[(*[slice(None)] * dim, time)]


class Rollouts:
    """Where a rollout must begin anew: after an episode's end, padding, a jump, or a transition of several steps.

    Args:
        like: a number for each step, or each step and agent. The attributes have its shape.

    Attributes:
        starts: the first step of each rollout.
        depth: how many steps of its rollout lie before each step.
    """

    def __init__(self, step: Transitions, like: Tensor) -> None:
        self._step = step
        self._like = like
        timeline = step.timeline
        linked = timeline.continues if timeline.spans is None else timeline.continues & (timeline.spans == 1)
        self._real = ~self._each(step.entries.never()) if step.masks.real is None else self._each(step.masks.real)
        self.starts = timeline.preceding(self._each(~linked) | self._each(step.done), True) & self._real
        time = timeline.positions(like)
        self.depth = time - (time * self.starts).cummax(step.time_dim).values

    def _each(self, flag: Tensor) -> Tensor:
        return fit_flag(flag, self._like).expand_as(self._like)

    def visited(self, latents: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Return the latent of each real step and the prediction after the last, and the weight of each in a loss.

        They have one more place in time than the batch, and begin at the first. One with no weight is infinite, so
        that the latents alone tell what counts.
        """
        step, dim = self._step, self._step.time_dim

        def now(x: Tensor) -> Tensor:
            return torch.cat([x, torch.zeros_like(x.narrow(dim, 0, 1))], dim)

        def after(x: Tensor) -> Tensor:
            return torch.cat([torch.zeros_like(x.narrow(dim, 0, 1)), x], dim)

        share, own = step.reduce(torch.ones_like(self._like), "none").detach(), now(self._real)
        weights = torch.where(own, now(share), after(share))
        states = torch.where(own[..., None], now(latents), after(predicted))
        if step.masks.real is not None:
            order = (~(own | after(self._real))).byte().argsort(dim=dim, stable=True)
            weights, states = weights.gather(dim, order), states.gather(dim, order[..., None].expand_as(states))
        return states.masked_fill((weights == 0)[..., None], torch.inf), weights
