"""Returns and advantages on plain tensors.

``terminated`` drops the bootstrap and implies ``done``, which cuts the trace; without it, every ``done`` is a
termination. The last step bootstraps. Time is ``time_dim`` of the values, by default the last but one. A
team's reward and flags may lack the agent dimension. ``gamma`` and ``lmbda`` are numbers in [0, 1], or
tensors with a value for each step; a tuple has one for each reward stream, the values' last dimension.
Results have the inputs' dtype and are accumulated in float32 or wider.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from rlcore.functional import returns
from rlcore.functional.scan import is_plain
from rlcore.functional.shapes import InputError, as_flag, check_unit_interval, expand, resolve_dim

__all__ = [
    "generalized_advantage_estimate",
    "retrace_estimate",
    "reward2go",
    "td0_advantage_estimate",
    "td0_return_estimate",
    "td1_advantage_estimate",
    "td1_return_estimate",
    "td_lambda_advantage_estimate",
    "td_lambda_return_estimate",
    "vec_generalized_advantage_estimate",
    "vec_td1_advantage_estimate",
    "vec_td1_return_estimate",
    "vec_td_lambda_advantage_estimate",
    "vec_td_lambda_return_estimate",
    "vtrace_advantage_estimate",
]

Factor = float | Sequence[float] | Tensor


class _Layout:
    """Checks one call's arguments and brings them to the shape of its value and to a wide dtype."""

    def __init__(self, time_dim: int | None, value: Tensor, *others: Tensor) -> None:
        self.shape, self.device = value.shape, value.device
        if not value.numel():
            raise InputError(f"the inputs are empty (shape {list(self.shape)}). Pass at least one step.")
        self.dim = -1 if time_dim is None else resolve_dim(time_dim, value.ndim)
        dtype = value.dtype
        for other in others:
            if other.dtype is not dtype:
                dtype = torch.promote_types(dtype, other.dtype)
        self.dtype = dtype if dtype.is_floating_point else torch.float32
        self.wide = dtype if dtype is torch.float64 else torch.float32

    def _expand(self, x: Tensor, name: str) -> Tensor:
        if x.shape == self.shape:
            return x
        if self.dim >= 0 and self.shape[self.dim] > 1 and x.shape[self.dim :].numel() == 1:
            raise InputError(
                f"{name} has shape {list(x.shape)}: it has no steps along dimension {self.dim} of the values, "
                f"{list(self.shape)}. Pass the right time_dim, or give {name} an entry for each step."
            )
        if self.dim >= 0 and x.ndim == len(self.shape) and x.shape[self.dim] != self.shape[self.dim]:
            raise InputError(
                f"{name} has shape {list(x.shape)}. Give it the {self.shape[self.dim]} steps of the values."
            )
        if x.ndim == len(self.shape) - 1 > max(self.dim + 1, 1) and x.shape[-1] == self.shape[-1] == self.shape[-2] > 1:
            raise InputError(
                f"{name} has shape {list(x.shape)} and the values have shape {list(self.shape)}, so its last dimension "
                f"may be either of theirs. Pass it as {[*x.shape, 1]} or as {[*x.shape[:-1], 1, x.shape[-1]]}."
            )
        return expand(x, self.shape, name)

    def real(self, x: Tensor, name: str) -> Tensor:
        return self._expand(x if x.dtype is self.wide else x.to(self.wide), name)

    def flag(self, x: Tensor, name: str) -> Tensor:
        return self._expand(as_flag(x), name)

    def steps(
        self, next_value: Tensor, reward: Tensor, done: Tensor, terminated: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
        done = self.flag(done, "done")
        terminated = done if terminated is None else self.flag(terminated, "terminated")
        return (
            self.real(next_value, "next_state_value"),
            self.real(reward, "reward"),
            done,
            terminated,
            self.dim,
        )

    def beside(self, x: Tensor) -> Tensor:
        """Bring a coefficient to the data's device, which may refuse a CPU number or have no float64."""
        return x if x.device == self.device else x.to(self.wide).to(self.device)

    def factor(self, x: Factor, name: str) -> returns.Factor:
        if isinstance(x, Sequence):
            if len(x) != self.shape[-1] or self.dim == len(self.shape) - 1:
                raise InputError(
                    f"{name} has {len(x)} values and the values have shape {list(self.shape)}. "
                    "Pass one for each stream."
                )
            return torch.tensor([self.factor(one, name) for one in x], dtype=self.wide, device=self.device).expand(
                self.shape
            )
        check_unit_interval(x, name)
        return self.lined_up(x, name)

    def lined_up(self, x: returns.Factor, name: str) -> returns.Factor:
        """Return a coefficient as one number, or in the values' shape."""
        if not isinstance(x, Tensor):
            return float(x)
        x = self.beside(x)
        if x.numel() == 1:
            return x.reshape(())
        if x.ndim == len(self.shape) and all(a in (1, b) for a, b in zip(x.shape, self.shape, strict=True)):
            x = x.expand(self.shape)
        return self.real(x, name)

    def less(self, target: Tensor, state_value: Tensor) -> Tensor:
        """Return an advantage from a new, wide target. Rounding that first would lose a small difference."""
        value = expand(state_value, target.shape, "state_value")
        return self.result(target.sub_(value) if is_plain(target, value) else target - value)

    def result(self, x: Tensor) -> Tensor:
        return x if x.dtype is self.dtype else x.to(self.dtype)


def td0_return_estimate(
    gamma: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """The one-step target ``r + gamma V'`` (Sutton, 1988). ``done`` stands in for a missing ``terminated``.

    >>> td0_return_estimate(0.5, torch.tensor([10.0, 20.0]), torch.ones(2), torch.tensor([False, True]))
    tensor([6., 1.])
    """
    ended = done if terminated is None else terminated
    if ended is None:
        raise TypeError("td0_return_estimate: pass terminated, the steps that must not bootstrap.")
    layout = _Layout(None, next_state_value, reward)
    next_value, reward, _, ended, _ = layout.steps(next_state_value, reward, ended, None)
    return layout.result(returns.td0(layout.factor(gamma, "gamma"), next_value, reward, ended))


def td0_advantage_estimate(
    gamma: Factor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
) -> Tensor:
    """:func:`td0_return_estimate` less the state value."""
    layout = _Layout(None, next_state_value, reward, state_value)
    target = td0_return_estimate(gamma, next_state_value.to(layout.wide), reward, terminated, done=done)
    return layout.less(target, state_value)


def td_lambda_return_estimate(
    gamma: Factor,
    lmbda: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """The lambda-return ``G = r + gamma ((1 - lambda) V' + lambda G')`` (Sutton, 1988).

    With per-step factors each step discounts by its own. ``rolling_gamma=False`` instead applies a step's
    gamma and lambda to that step's whole future, which takes time quadratic in the number of steps.

    >>> reward, next_value = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    >>> td_lambda_return_estimate(0.5, 0.5, next_value, reward, torch.tensor([0, 1, 0]), time_dim=0)
    tensor([ 4.,  2., 18.])
    """
    layout = _Layout(time_dim, next_state_value, reward)
    gamma, lmbda = layout.factor(gamma, "gamma"), layout.factor(lmbda, "lmbda")
    per_step = any(isinstance(factor, Tensor) and factor.ndim for factor in (gamma, lmbda))
    rolling = rolling_gamma is None or rolling_gamma or not per_step
    estimate = returns.td_lambda if rolling else returns.td_lambda_from_each_start
    return layout.result(estimate(gamma, lmbda, *layout.steps(next_state_value, reward, done, terminated)))


def td_lambda_advantage_estimate(
    gamma: Factor,
    lmbda: Factor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """:func:`td_lambda_return_estimate` less the state value."""
    layout = _Layout(time_dim, next_state_value, reward, state_value)
    steps = (next_state_value.to(layout.wide), reward, done, terminated)
    return layout.less(td_lambda_return_estimate(gamma, lmbda, *steps, rolling_gamma, time_dim=time_dim), state_value)


def td1_return_estimate(
    gamma: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """:func:`td_lambda_return_estimate` with lambda = 1: the rewards up to a cut, then a bootstrap."""
    steps = (next_state_value, reward, done, terminated)
    return td_lambda_return_estimate(gamma, 1.0, *steps, rolling_gamma, time_dim=time_dim)


def td1_advantage_estimate(
    gamma: Factor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rolling_gamma: bool | None = None,
    time_dim: int = -2,
) -> Tensor:
    """:func:`td1_return_estimate` less the state value."""
    steps = (next_state_value, reward, done, terminated)
    return td_lambda_advantage_estimate(gamma, 1.0, state_value, *steps, rolling_gamma, time_dim)


def generalized_advantage_estimate(
    gamma: Factor,
    lmbda: Factor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """Return ``A = r + gamma V' - V + gamma lambda A'`` and the target ``A + V`` (Schulman et al., 2015).

    >>> reward, next_value = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    >>> done = torch.tensor([False, True, False])
    >>> generalized_advantage_estimate(0.5, 0.5, torch.zeros(3), next_value, reward, done, time_dim=0)[0]
    tensor([ 6.5000,  2.0000, 18.0000])
    """
    layout = _Layout(time_dim, state_value, next_state_value, reward)
    advantage, target = returns.gae(
        layout.factor(gamma, "gamma"),
        layout.factor(lmbda, "lmbda"),
        layout.real(state_value, "state_value"),
        *layout.steps(next_state_value, reward, done, terminated),
    )
    return layout.result(advantage), layout.result(target)


def vtrace_advantage_estimate(
    gamma: Factor,
    log_pi: Tensor,
    log_mu: Tensor,
    state_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    rho_thresh: returns.Factor = 1.0,
    c_thresh: returns.Factor = 1.0,
    time_dim: int = -2,
) -> tuple[Tensor, Tensor]:
    """Return V-trace's advantage ``rho (r + gamma v' - V)`` and target ``v`` (Espeholt et al., 2018).

    ``v = V + rho (r + gamma V' - V) + gamma c (v' - V')``, where ``rho`` and ``c`` are ``pi / mu`` of the
    stored action, capped at their thresholds.

    >>> pi, mu, zero = torch.tensor([[0.1]]), torch.tensor([[0.5]]), torch.zeros(1, 1)
    >>> vtrace_advantage_estimate(0.9, pi.log(), mu.log(), zero, zero, zero + 1, zero)[1]
    tensor([[0.2000]])
    """
    layout = _Layout(time_dim, state_value, next_state_value, reward)
    advantage, target = returns.vtrace(
        layout.factor(gamma, "gamma"),
        (layout.real(log_pi, "log_pi"), layout.real(log_mu, "log_mu")),
        layout.real(state_value, "state_value"),
        *layout.steps(next_state_value, reward, done, terminated),
        layout.lined_up(rho_thresh, "rho_thresh"),
        layout.lined_up(c_thresh, "c_thresh"),
    )
    return layout.result(advantage), layout.result(target)


def retrace_estimate(
    gamma: Factor,
    lmbda: Factor,
    log_pi: Tensor,
    log_mu: Tensor,
    action_value: Tensor,
    next_state_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor | None = None,
    *,
    time_dim: int = -2,
) -> Tensor:
    """Retrace's target for ``Q(s, a)``: ``G = r + gamma (V' + c' (G' - Q'))`` (Munos et al., 2016).

    ``V'`` is the policy's expected next Q, and ``c = lambda min(1, pi / mu)`` of the stored action.

    >>> pi, mu, zero = torch.full((2, 1), 0.1), torch.full((2, 1), 0.5), torch.zeros(2, 1)
    >>> retrace_estimate(0.5, 1.0, pi.log(), mu.log(), zero, zero, zero + 1, zero).flatten()
    tensor([1.1000, 1.0000])
    """
    layout = _Layout(time_dim, action_value, next_state_value, reward)
    target = returns.retrace(
        layout.factor(gamma, "gamma"),
        layout.factor(lmbda, "lmbda"),
        layout.real(log_pi, "log_pi") - layout.real(log_mu, "log_mu"),
        layout.real(action_value, "action_value"),
        *layout.steps(next_state_value, reward, done, terminated),
    )
    return layout.result(target)


def reward2go(reward: Tensor, done: Tensor, gamma: Factor, *, time_dim: int = -2) -> Tensor:
    """The discounted sum of the episode's remaining rewards, ``G = r + gamma G'``, with no bootstrap.

    >>> reward2go(torch.ones(3), torch.tensor([False, True, False]), 0.5, time_dim=0)
    tensor([1.5000, 1.0000, 1.0000])
    """
    layout = _Layout(time_dim, reward)
    gamma, reward, done = (
        layout.factor(gamma, "gamma"),
        layout.real(reward, "reward"),
        layout.flag(done, "done"),
    )
    return layout.result(returns.discounted_sum(gamma, reward, done, layout.dim))


vec_generalized_advantage_estimate = generalized_advantage_estimate
vec_td1_return_estimate = td1_return_estimate
vec_td1_advantage_estimate = td1_advantage_estimate
vec_td_lambda_return_estimate = td_lambda_return_estimate
vec_td_lambda_advantage_estimate = td_lambda_advantage_estimate
