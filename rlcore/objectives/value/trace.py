"""What an estimator works on."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from rlcore.batch import masks
from rlcore.batch.episodes import TRAJECTORY_IDS, is_shuffled
from rlcore.batch.transitions import Transitions
from rlcore.functional.shapes import InputError, all_to, expand, per_step, shift_back

_SHUFFLED = (
    "the batch is shuffled: most neighbouring steps belong to different trajectories, so a multi-step estimate "
    "means nothing. Estimate before shuffling, or sample whole slices."
)


class Trace:
    """The steps of a batch as plain tensors of one shape. Each is computed when it is first read.

    Masked steps are cut off from their neighbours, and their values are zero.

    Attributes:
        next_value: the value of each step's next state.
        step: the batch's reader.
    """

    def __init__(
        self,
        step: Transitions,
        gamma: Tensor,
        next_value: Tensor,
        value: Callable[[], Tensor] | None = None,
        log_ratio: Callable[[], Tensor] | None = None,
        reward: Tensor | None = None,
    ) -> None:
        self.step = step
        self.next_value = step.keep(next_value)
        self._gamma, self._reward = gamma, reward
        self._sources = {"value": value, "log_ratio": log_ratio}
        self._known: dict[str, Tensor] = {}
        self.lift: Callable[[Tensor], Tensor] | None = None

    def _expand(self, x: Tensor, name: str) -> Tensor:
        return expand(x if self.lift is None else self.lift(x), self.next_value.shape, name)

    def _flag(self, flag: Tensor, name: str) -> Tensor:
        if flag.ndim > self.next_value.ndim:  # A team's episode ends with that of its last living agent.
            flag = all_to(self.step.keep(flag, True), self.next_value.ndim)
        return self._expand(flag, name)

    def _supplied(self, name: str) -> Tensor:
        if name not in self._known:
            source = self._sources[name]
            if source is None:
                raise InputError(
                    f"the estimator needs {name}, which this loss does not have. Use TD0, TD1 or TDLambda."
                )
            self._known[name] = self.step.keep(expand(source(), self.next_value.shape, name))
        return self._known[name]

    @property
    def time_dim(self) -> int:
        """The dimension along which the steps follow each other."""
        return self.step.time_dim

    @property
    def value(self) -> Tensor:
        """The value that is being learnt: V(s), or Q(s, a) from the target network."""
        return self._supplied("value")

    @property
    def log_ratio(self) -> Tensor:
        """``log pi - log mu`` of the stored action."""
        return self._supplied("log_ratio")

    @property
    def reward(self) -> Tensor:
        """The reward, repeated for each agent if it is the team's."""
        reward = self.step.reward if self._reward is None else self._reward
        if reward.dtype is not self.next_value.dtype:
            reward = reward.to(self.next_value.dtype)
        return self._expand(reward, "the reward")

    @property
    def terminated(self) -> Tensor:
        """The steps that must not bootstrap."""
        return self._flag(self.step.terminated, "terminated")

    @property
    def done(self) -> Tensor:
        """The steps after which the trace is cut. Reading it refuses a batch that is plainly shuffled."""
        step, dim = self.step, self.time_dim
        done = self._flag(step.done, "done")
        ids = step.lookup(TRAJECTORY_IDS)
        if ids is not None:
            shuffled = is_shuffled(per_step(ids, step.ndim), step.flagged, step.mask, dim, step.ndim)
            if torch.compiler.is_compiling() or not shuffled.is_cpu:
                torch._assert_async(~shuffled, _SHUFFLED)
            elif shuffled.tolist():
                raise InputError(_SHUFFLED)
        if step.mask is None:
            return done
        live = step.live(self.next_value)
        return masks.either(done, ~(live & shift_back(live, dim, 1)), "the mask")

    @property
    def gamma(self) -> Tensor:
        """The discount: one number, or one for each step. It includes ``steps_to_next_obs``."""
        gamma, steps = self.factor(self._gamma), self.step.steps_to_next()
        if steps is None:
            return gamma
        return (gamma ** self._expand(steps, "steps_to_next_obs").to(gamma.dtype)).to(self.next_value.dtype)

    def factor(self, x: Tensor) -> Tensor:
        """Line a coefficient up with the steps, if it has a value for each."""
        return self.step.keep(self._expand(self.step.factor(x).to(self.next_value), "gamma or lmbda")) if x.ndim else x

    @property
    def steps(self) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        """``next_value``, ``reward``, ``done``, ``terminated`` and ``time_dim``, which multi-step returns take."""
        return self.next_value, self.reward, self.done, self.terminated, self.time_dim
