"""Calls the kernel of a fused Adam without ``step``'s wrappers, which cost a small network more than the kernel."""

from __future__ import annotations

import functools
import sys

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer, lr_scheduler

from rlcore.networks.direct.trust import is_wanted

_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_STATE = ("exp_avg", "exp_avg_sq", "step")
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_UNFUSED = {"fused": False, "foreach": False}
_SETTINGS = ("lr", "weight_decay", "eps", "maximize")
_ONE = torch.ones((), device="cpu", dtype=torch.float32)  # A number would be wrapped anew for each parameter.
_EVERY_OPTIMIZER = vars(sys.modules[Optimizer.__module__])


def step_hooks(optimizer: Optimizer) -> list[object]:
    """Return the dicts of the hooks that run around an optimiser's step."""
    return [optimizer.__dict__.get(name, True) for name in _HOOKS] + [
        _EVERY_OPTIMIZER.get(name, True) for name in _GLOBAL_HOOKS
    ]


def is_plain_adam(optimizer: Optimizer) -> bool:
    """Say whether ``step`` would do no more than Adam's or AdamW's arithmetic, and what ``note_step`` does."""
    own = optimizer.__dict__
    return (
        type(optimizer) in (Adam, AdamW)
        and ("step" not in own or _is_a_schedulers(own["step"]))
        and not any(name in own for name in ("grad_scale", "found_inf"))
        and not any(step_hooks(optimizer))
        and not any(group["amsgrad"] or group["differentiable"] for group in optimizer.param_groups)
    )


def _is_a_schedulers(step: object) -> bool:
    return getattr(step, "__globals__", None) is vars(lr_scheduler)


def note_step(optimizer: Optimizer) -> None:
    """Tell a scheduler that the optimiser has stepped. It wraps ``step`` for that alone."""
    if "step" in optimizer.__dict__:
        optimizer.__dict__["_opt_called"] = True


def _is_plain(optimizer: Optimizer) -> bool:
    return is_plain_adam(optimizer) and all(
        g["fused"] and not isinstance(g["lr"], Tensor) for g in optimizer.param_groups
    )


def _step_directly(optimizer: Optimizer) -> bool:
    """Step and return true; or change nothing, if some parameter has no state yet or differs from the others."""
    calls = []
    for group in optimizer.param_groups:
        params = [p for p in group["params"] if p.grad is not None]
        states = [optimizer.state.get(p, {}) for p in params]
        if not all(states) or len({(type(p), p.dtype, p.device, p.grad.layout) for p in params}) > 1:
            return False
        calls += [(group, params, [[state[name] for state in states] for name in _STATE])] if params else []
    for group, params, (means, squares, steps) in calls:
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        (beta1, beta2), settings = map(float, group["betas"]), {name: group[name] for name in _SETTINGS}
        grads = [p.grad for p in params]
        with torch.no_grad():
            torch._foreach_add_(steps, [_ONE] * len(steps)) if params[0].is_cpu else torch._foreach_add_(steps, 1)
            kernel(params, grads, means, squares, [], steps, beta1=beta1, beta2=beta2, amsgrad=False, **settings)
    note_step(optimizer)
    return True


@functools.cache
def _agrees(ordinary_step: object) -> bool:
    """Say whether this is torch's own ``step``, and the short cut gives its numbers on a small example."""
    if getattr(ordinary_step, "__globals__", None) is not _EVERY_OPTIMIZER:
        return False
    weights = [torch.ones(3, device="cpu", requires_grad=True) for _ in range(2)]
    optimizers = [AdamW([weight], lr=0.1, betas=(0.5, 0.7), fused=True) for weight in weights]
    try:
        for turn in range(3):
            for weight in weights:
                weight.grad = torch.arange(3.0, device="cpu") - turn
            optimizers[0].step()
            _step_directly(optimizers[1]) if turn else optimizers[1].step()
    except (AttributeError, KeyError, TypeError, RuntimeError):
        return False
    return torch.equal(*weights)


def _has_no_gaps(x: Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def _lay_out_for_kernel(parameter: Tensor, grad: Tensor, state: dict[str, Tensor]) -> bool:
    """Give gradient and state the parameter's layout, dtype and device, and say whether the kernel can take it.

    The kernel walks through the memory of all of them side by side, and does not look at their strides.
    """
    dtype, mean = parameter.dtype, state.get("exp_avg", parameter)
    is_usual = parameter.is_contiguous() and grad.layout is torch.strided and grad.is_contiguous()
    if is_usual and mean.is_contiguous() and mean.dtype is dtype and mean.get_device() == parameter.get_device():
        return not dtype.is_complex  # The other moments are made, loaded and converted with this one.
    strides, device = parameter.stride(), parameter.device
    if grad.layout is torch.strided and grad.stride() != strides and _has_no_gaps(parameter):
        parameter.grad = torch.empty_like(parameter).copy_(grad)
    for name in _MOMENTS:
        moment = state.get(name)
        if moment is not None and (moment.stride() != strides or moment.dtype is not dtype or moment.device != device):
            state[name], state["step"] = torch.empty_like(parameter).copy_(moment), state["step"].to(device)
    return not dtype.is_complex and (parameter.is_contiguous() or _has_no_gaps(parameter))


def step_optimizer(optimizer: Optimizer) -> None:
    """Do what ``optimizer.step()`` does. A fused Adam gives plain Adam's result, whatever its weights' layout."""
    unfit = []
    for group in optimizer.param_groups if isinstance(optimizer, Adam) else ():
        params = [p for p in group["params"] if p.grad is not None] if group["fused"] else []
        fits = [_lay_out_for_kernel(p, p.grad, optimizer.state.get(p, {})) for p in params]
        if not all(fits):
            unfit.append((group, {name: group[name] for name in _UNFUSED}))
            group.update(_UNFUSED)
    try:
        if not (is_wanted() and _is_plain(optimizer) and _agrees(type(optimizer).step) and _step_directly(optimizer)):
            optimizer.step()
    finally:
        for group, options in unfit:
            group.update(options)
