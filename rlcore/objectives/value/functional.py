"""Returns and advantages on plain tensors.

``terminated`` drops the bootstrap and implies ``done``, which cuts the trace; without it, every ``done`` is a
termination. The last step bootstraps. Time is ``time_dim`` of the values, by default the last but one. A
team's reward and flags may lack the agent dimension. ``gamma`` and ``lmbda`` are numbers in [0, 1], or
tensors with a value for each step; a tuple has one for each reward stream, the values' last dimension.
Results have the inputs' dtype and are accumulated in float32 or wider.
"""

from __future__ import annotations

from torch import Tensor

from rlcore.functional import returns
from rlcore.objectives.value.arguments import Factor, Layout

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


def td0_return_estimate(
    gamma: Factor,
    next_state_value: Tensor,
    reward: Tensor,
    terminated: Tensor | None = None,
    *,
    done: Tensor | None = None,
) -> Tensor:
    """The one-step target ``r + gamma V'`` (Sutton, 1988). ``done`` stands in for a missing ``terminated``.

    >>> import torch
    >>> td0_return_estimate(0.5, torch.tensor([10.0, 20.0]), torch.ones(2), torch.tensor([False, True]))
    tensor([6., 1.])
    """
    ended = done if terminated is None else terminated
    if ended is None:
        raise TypeError("td0_return_estimate: pass terminated, the steps that must not bootstrap.")
    layout = Layout(None, next_state_value, reward)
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
    layout = Layout(None, next_state_value, reward, state_value)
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

    >>> import torch
    >>> reward, next_value = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    >>> td_lambda_return_estimate(0.5, 0.5, next_value, reward, torch.tensor([0, 1, 0]), time_dim=0)
    tensor([ 4.,  2., 18.])
    """
    layout = Layout(time_dim, next_state_value, reward)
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
    layout = Layout(time_dim, next_state_value, reward, state_value)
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

    >>> import torch
    >>> reward, next_value = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([10.0, 20.0, 30.0])
    >>> done = torch.tensor([False, True, False])
    >>> generalized_advantage_estimate(0.5, 0.5, torch.zeros(3), next_value, reward, done, time_dim=0)[0]
    tensor([ 6.5000,  2.0000, 18.0000])
    """
    layout = Layout(time_dim, state_value, next_state_value, reward)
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

    >>> import torch
    >>> pi, mu, zero = torch.tensor([[0.1]]), torch.tensor([[0.5]]), torch.zeros(1, 1)
    >>> vtrace_advantage_estimate(0.9, pi.log(), mu.log(), zero, zero, zero + 1, zero)[1]
    tensor([[0.2000]])
    """
    layout = Layout(time_dim, state_value, next_state_value, reward)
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

    >>> import torch
    >>> pi, mu, zero = torch.full((2, 1), 0.1), torch.full((2, 1), 0.5), torch.zeros(2, 1)
    >>> retrace_estimate(0.5, 1.0, pi.log(), mu.log(), zero, zero, zero + 1, zero).flatten()
    tensor([1.1000, 1.0000])
    """
    layout = Layout(time_dim, action_value, next_state_value, reward)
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

    >>> import torch
    >>> reward2go(torch.ones(3), torch.tensor([False, True, False]), 0.5, time_dim=0)
    tensor([1.5000, 1.0000, 1.0000])
    """
    layout = Layout(time_dim, reward)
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
