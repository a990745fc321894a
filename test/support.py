"""Plain loops and small tools that the tests share."""

import torch
from tensordict import TensorDict, TensorDictBase
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode


class FixedNoise(TorchFunctionMode):
    """Every row gets the same draw, so results compare across libraries, paddings and ranks."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")

        def pattern(like):
            return (torch.arange(like.shape[-1], dtype=like.dtype) * 0.7 + 0.4).sin().expand(like.shape).clone()

        if name == "randn":
            return pattern(func(*args, **(kwargs or {})))
        if name == "randn_like":
            return pattern(args[0])
        if name == "normal_":
            return args[0].copy_(pattern(args[0]))
        if name == "normal":
            return args[0] + args[1] * pattern(args[0])
        if name == "rand_like":
            return pattern(args[0]) * 0.4 + 0.5
        if name == "uniform_":
            return args[0].copy_(args[1] + (args[2] - args[1]) * (pattern(args[0]) * 0.4 + 0.5))
        if name == "randint":
            drawn = func(*args, **(kwargs or {}))
            return (torch.arange(drawn.shape[-1]) * 3 % args[-2]).expand(drawn.shape).clone()
        if name == "randperm":
            return torch.arange(args[0]).flip(0)
        return func(*args, **(kwargs or {}))


def spoil(batch, where):
    """Fill the chosen steps with what padding might hold."""
    for name, value in batch.items(True, True):
        if name != "mask" and value.ndim >= where.ndim and value.shape[: where.ndim] == where.shape:
            value[where] = torch.nan if value.is_floating_point() else True if value.dtype is torch.bool else 99
    return batch


def outputs(result):
    return result[0] if isinstance(result, tuple) else result


def gradients(loss, total):
    named = {name: p for name, p in loss.named_parameters() if p.requires_grad}
    if not named:
        return {}
    grads = torch.autograd.grad(total, list(named.values()), allow_unused=True)
    return {name: torch.zeros_like(p) if g is None else g for (name, p), g in zip(named.items(), grads, strict=True)}


def evaluate(loss, batch):
    """Return the one-number outputs and the gradient of the total, under fixed noise."""
    with FixedNoise():
        out = outputs(loss(batch.clone()))
    numbers = {
        name: value.detach().reshape(())
        for name, value in out.items()
        if not isinstance(value, TensorDictBase) and value.numel() == 1
    }
    return numbers, gradients(loss, loss.total(out))


def assert_same(first, second, tolerance=1e-5):
    shared = first[0].keys() & second[0].keys()
    assert any(name.startswith("loss") for name in shared)
    assert_close(*[{name: one[0][name] for name in shared} for one in (first, second)], rtol=tolerance, atol=tolerance)
    assert_close(first[1], second[1], rtol=tolerance, atol=tolerance)


def loop_estimate(kind, gamma, lmbda, value, next_value, reward, done, terminated, ratio=None):
    """Return (advantage, target) for one row of Python floats, straight from the papers."""
    steps = len(reward)
    advantage, target = [0.0] * steps, [0.0] * steps
    for t in reversed(range(steps)):
        cut = done[t] or terminated[t] or t == steps - 1
        ahead = 0.0 if terminated[t] else next_value[t]
        delta = reward[t] + gamma[t] * ahead - value[t]
        if kind == "td0":
            target[t] = reward[t] + gamma[t] * ahead
        elif kind in ("td1", "tdlambda"):
            mix = 1.0 if kind == "td1" else lmbda[t]
            target[t] = reward[t] + gamma[t] * (ahead if cut else (1 - mix) * ahead + mix * target[t + 1])
        elif kind == "nstep":
            last = next(k for k in range(t, steps) if done[k] or terminated[k] or k in (t + 4, steps - 1))
            target[t] = 0.0 if terminated[last] else next_value[last]
            for k in range(last, t - 1, -1):
                target[t] = reward[k] + gamma[k] * target[t]
        elif kind in ("gae", "magae"):
            target[t] = value[t] + delta + (0.0 if cut else gamma[t] * lmbda[t] * advantage[t + 1])
        elif kind == "vtrace":
            rho = min(1.0, ratio[t])
            target[t] = value[t] + rho * delta + (0.0 if cut else gamma[t] * rho * (target[t + 1] - value[t + 1]))
        elif kind == "retrace":
            trace = 0.0 if cut else lmbda[t + 1] * min(1.0, ratio[t + 1]) * (target[t + 1] - value[t + 1])
            target[t] = reward[t] + gamma[t] * (ahead + trace)
        advantage[t] = target[t] - value[t]
        if kind == "vtrace":
            advantage[t] = rho * (reward[t] + gamma[t] * (ahead if cut else target[t + 1]) - value[t])
    return advantage, target


class Opaque(TorchDispatchMode):
    """Hides values from the code's short cuts, as a device or a tracer does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def stored_values(reward, value=0.0, next_value=0.0, group="agents", **ahead):
    """A flat team batch with rewards ``[steps, agents]`` and the values that an estimator with no critic reads."""
    reward = torch.as_tensor(reward, dtype=torch.float64).unsqueeze(-1)
    now = TensorDict(state_value=torch.full_like(reward, value), batch_size=reward.shape[:-1])
    after = TensorDict(state_value=torch.full_like(reward, next_value), reward=reward, batch_size=now.shape)
    flags = {name: torch.as_tensor(flag).bool().unsqueeze(-1) for name, flag in ahead.items()}
    return TensorDict({group: now, "next": {group: after, **flags}}, batch_size=reward.shape[:1])
