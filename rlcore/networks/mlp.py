"""The arithmetic of a plain MLP. Large float32 products on the CPU go to oneDNN, which torch ships."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# What may follow a linear layer, besides "none". Each overwrites that layer's fresh output.
_IN_PLACE = {"relu": torch.relu_, "tanh": torch.tanh_}
# Multiply-adds from which oneDNN's kernels repay their slower start.
_ONEDNN_FROM = 1 << 22
_onednn: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None


class _LargeLinear(torch.autograd.Function):
    """``x W^T + b`` by oneDNN, whose operator has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        out: Tensor = _onednn(x, weight, bias, "none", [], "")
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        product: Any = _LargeLinear.apply
        grad_weight = product(grad.t(), x.t(), None) if needed[1] else None
        return (
            product(grad, weight.t(), None) if needed[0] else None,
            grad_weight,
            grad.sum(0) if needed[2] else None,
        )


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Say whether the product is large, on plain float32 CPU data that no compiler or transform follows."""
    return (
        not torch.compiler.is_compiling()
        and x.shape[0] * weight.numel() >= _ONEDNN_FROM
        and _onednn is not None
        and type(x) is Tensor
        and x.is_cpu
        and x.dtype is weight.dtype is torch.float32
        and x.shape[1] == weight.shape[1]
        and bool(torch.backends.mkldnn.enabled)
        and not (torch._C._are_functorch_transforms_active() or torch.is_autocast_enabled("cpu"))
    )


def run(activations: Sequence[str], x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Run ``[rows, features]`` through layers whose weights and biases alternate in ``params``."""
    for activation, weight, bias in zip(activations, params[::2], params[1::2], strict=True):
        if not _suits_onednn(x, weight):
            x = F.linear(x, weight, bias)
        elif torch.is_grad_enabled():
            x = _LargeLinear.apply(x, weight, bias)  # type: ignore[no-untyped-call]
        else:
            x, activation = _onednn(x, weight, bias, activation, [], ""), "none"
        if activation != "none":
            x = _IN_PLACE[activation](x)
    return x


def run_stacked(activations: Sequence[str], x: Tensor, params: Sequence[Tensor]) -> Tensor:
    """Run ``[members, rows, features]`` through weights and biases that are stacked by member."""
    x = x.mT  # With the rows last, each weight's gradient comes out in that weight's own layout.
    for activation, weight, bias in zip(activations, params[::2], params[1::2], strict=True):
        x = torch.baddbmm(bias.unsqueeze(-1), weight, x)
        if activation != "none":
            x = _IN_PLACE[activation](x)
    return x.mT


def prefers_stacking(rows: Tensor, params: Sequence[Tensor]) -> bool:
    """Say whether an ensemble is faster as batched products than one member after another."""
    large = rows.shape[0] * max([weight.numel() for weight in params[::2]]) >= _ONEDNN_FROM
    return not (large and _onednn is not None and rows.is_cpu and rows.dtype is torch.float32)
