"""Returns and advantages, on tensors that already share one shape and a dtype of float32 or wider.

``terminated`` drops the bootstrap, ``done`` cuts the trace, and ``dim`` is time counted from the left. With ``dim=1``
a team's tensors are ``[B, T, N, 1]``: values, rewards, flags, log-ratios and results alike. A factor is one number, or
has that shape too.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rlcore.functional.host import is_readable
from rlcore.functional.scan import cpu_kernel, is_plain, scan
from rlcore.functional.shapes import shift_back

Factor = float | Tensor


def _tensor(factor: Factor, like: Tensor) -> Tensor:
    """Return a factor that is no narrower than the data, so that a product of two is not rounded."""
    if not isinstance(factor, Tensor):
        return like.new_full((), factor)
    return factor if factor.dtype in (like.dtype, torch.float64) else factor.to(like.dtype)


def _fusable(factors: tuple[Factor, ...], flags: tuple[Tensor, ...], reals: tuple[Tensor, ...]) -> bool:
    """Say whether the kernel may do a whole estimate. Autograd and tracers cannot see into it."""
    like, held = reals[0], [factor for factor in factors if isinstance(factor, Tensor)]
    if not (is_readable(like) and is_plain(*flags, *reals, *held)):
        return False
    shape, dtype = like.shape, like.dtype
    misfits = [x for x in flags if x.shape != shape or not x.is_cpu]
    misfits += [x for x in reals[1:] if x.shape != shape or not x.is_cpu or x.dtype is not dtype]
    return not misfits and all(x.is_cpu and not x.ndim for x in held)


def td0(gamma: Factor, next_value: Tensor, reward: Tensor, terminated: Tensor) -> Tensor:
    """``r + gamma V'``. The bootstrap is selected away at a termination, so a NaN there does no harm."""
    return torch.addcmul(reward, next_value.masked_fill(terminated, 0), _tensor(gamma, reward))


def n_step(
    gamma: Factor, n: int, next_value: Tensor, reward: Tensor, done: Tensor, terminated: Tensor, dim: int
) -> Tensor:
    """``G_n = r + gamma G'_(n-1)`` with ``G_0 = V``: up to ``n`` rewards, then a bootstrap. Time is O(n T)."""
    cut = done | terminated
    cut.select(dim, -1).fill_(True)
    target = td0(gamma, next_value, reward, terminated)
    for _ in range(min(n, reward.shape[dim]) - 1):
        target = td0(gamma, torch.where(cut, next_value, shift_back(target, dim, 0)), reward, terminated)
    return target


def td_lambda(
    gamma: Factor,
    lmbda: Factor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
) -> Tensor:
    """``G = r + gamma ((1 - lambda) V' + lambda G')`` (Sutton, 1988)."""
    flags, reals = (done, terminated), (next_value, reward)
    if _fusable((gamma, lmbda), flags, reals):
        fused: Tensor = cpu_kernel().td_lambda((float(gamma), float(lmbda)), flags + reals, dim)
        return fused
    cut = done | terminated
    cut.select(dim, -1).fill_(True)
    gamma, lmbda = _tensor(gamma, reward), _tensor(lmbda, reward)
    share = torch.where(cut, gamma.to(reward), (gamma * (1 - lmbda)).to(reward))
    return scan(td0(share, next_value, reward, terminated), gamma * lmbda, cut, dim)


def td_lambda_from_each_start(
    gamma: Factor,
    lmbda: Factor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
) -> Tensor:
    """TD(lambda) in which step t uses its own gamma and lambda for its whole future. Time is O(T^2)."""
    gammas, lmbdas = (_tensor(factor, reward).to(reward).expand_as(reward) for factor in (gamma, lmbda))
    returns = []
    for t in range(reward.shape[dim]):
        future = [x.narrow(dim, t, reward.shape[dim] - t) for x in (next_value, reward, done, terminated)]
        ahead = td_lambda(gammas.narrow(dim, t, 1), lmbdas.narrow(dim, t, 1), *future, dim)  # type: ignore[call-arg, arg-type]
        returns.append(ahead.narrow(dim, 0, 1).clone())
    return torch.cat(returns, dim)


def gae(
    gamma: Factor,
    lmbda: Factor,
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
) -> tuple[Tensor, Tensor]:
    """``A = delta + gamma lambda A'`` with ``delta = r + gamma V' - V``, and ``A + V`` (Schulman, 2015)."""
    flags, reals = (done, terminated), (next_value, reward, value)
    if _fusable((gamma, lmbda), flags, reals):
        fused: tuple[Tensor, Tensor] = cpu_kernel().gae((float(gamma), float(lmbda)), flags + reals, dim)
        return fused
    delta = td0(gamma, next_value, reward, terminated) - value
    gamma, lmbda = (_tensor(factor, reward) if isinstance(factor, Tensor) else factor for factor in (gamma, lmbda))
    advantage = scan(delta, _tensor(gamma * lmbda, reward), done | terminated, dim)
    return advantage, advantage + value


def _truncated(log_ratio: Tensor, ceiling: Factor) -> Tensor:
    # exp(80) is finite in float32, so the gradient of a clipped ratio is 0 and not 0 * inf.
    return log_ratio.clamp_max(80).exp().clamp_max(ceiling)


def vtrace(
    gamma: Factor,
    log_ratio: Tensor | tuple[Tensor, Tensor],
    value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
    rho_thresh: Factor,
    c_thresh: Factor,
) -> tuple[Tensor, Tensor]:
    """``v = V + rho delta + gamma c (v' - V')``, ``A = rho (r + gamma v' - V)`` (Espeholt et al., 2018).

    ``log_ratio`` may be the pair ``(log pi, log mu)``, whose difference the kernel does not have to store.
    """
    logs = log_ratio if isinstance(log_ratio, tuple) else (log_ratio,)
    flags, reals = (done, terminated), (next_value, reward, value, *logs)
    if _fusable((gamma, rho_thresh, c_thresh), flags, reals):
        numbers = (float(gamma), float(rho_thresh), float(c_thresh))
        if not any(map(math.isnan, numbers)):  # The kernel's quick minimum would hide a cap that is NaN.
            fused: tuple[Tensor, Tensor] = cpu_kernel().vtrace(numbers, flags + reals, dim)
            return fused
    if isinstance(log_ratio, tuple):
        log_ratio = log_ratio[0] - log_ratio[1]
    cut = done | terminated
    rho, c = _truncated(log_ratio, rho_thresh), _truncated(log_ratio, c_thresh)
    delta = td0(gamma, next_value, reward, terminated) - value
    target = value + scan(rho * delta, gamma * c, cut, dim)
    next_target = torch.where(cut, next_value, shift_back(target, dim, next_value))
    return rho * (td0(gamma, next_target, reward, terminated) - value), target


def retrace(
    gamma: Factor,
    lmbda: Factor,
    log_ratio: Tensor,
    action_value: Tensor,
    next_value: Tensor,
    reward: Tensor,
    done: Tensor,
    terminated: Tensor,
    dim: int,
) -> Tensor:
    """``G = r + gamma (V' + c' (G' - Q'))`` with ``c = lambda min(1, pi / mu)`` (Munos et al., 2016)."""
    next_c = shift_back(lmbda * _truncated(log_ratio, 1.0), dim, 0)
    delta = td0(gamma, next_value, reward, terminated) - action_value
    return action_value + scan(delta, gamma * next_c, done | terminated, dim)


def discounted_sum(gamma: Factor, reward: Tensor, done: Tensor, dim: int) -> Tensor:
    """``G = r + gamma G'``, with no bootstrap."""
    return scan(reward, _tensor(gamma, reward), done, dim)
