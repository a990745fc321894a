"""The one recurrence behind every multi-step estimate: ``y[t] = x[t] + a[t] * y[t + 1]``."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from rlcore.functional.host import is_readable
from rlcore.functional.shapes import shift_back
from rlcore.internals import has_tangents, is_under_functorch


def scan(x: Tensor, a: Tensor, cut: Tensor, dim: int) -> Tensor:
    """Return ``y[t] = x[t] + a[t] * y[t + 1]`` along ``dim``, with ``y[t] = x[t]`` at a cut and at the end.

    ``x`` is float32 or float64, and ``a`` broadcasts to it. A cut selects and does not multiply by zero, so
    a NaN stays on its own side.
    """
    a = a.to(x).expand_as(x)
    if _is_transformed():
        return scan_by_doubling(x, a, cut, dim)
    # A dispatch mode sees the operator, and would not see the kernel.
    is_direct = is_plain(x, a) and (is_readable(x) or not x.is_cpu)
    y: Tensor = _scan(x, a, cut, dim) if is_direct else _scan_op(x, a, cut, dim)
    return y


def scan_by_doubling(x: Tensor, a: Tensor, cut: Tensor, dim: int) -> Tensor:
    """The scan in log2(T) rounds of plain torch, with O(T) memory and no host sync (Hillis and Steele)."""
    y, a, cut = x.movedim(dim, 0), a.movedim(dim, 0), cut.movedim(dim, 0)
    reach = 1
    while reach < y.shape[0]:
        # y[t] sums `reach` steps. `a` and `cut` describe those spans, and lose the ones that pass the end.
        joined = y.shape[0] - reach
        a_head, cut_head = a[:joined], cut[:joined]
        ahead = a_head.masked_fill(cut_head, 0) * y[reach:].masked_fill(cut_head, 0)
        y = torch.cat([y[:joined] + ahead, y[joined:]])
        a, cut = a[:-reach] * a[reach:], cut[:-reach] | cut[reach:]
        reach *= 2
    return y.movedim(0, dim).clone(memory_format=torch.contiguous_format)


def _is_transformed() -> bool:
    """Say whether a tensor may carry a tangent or a hidden dimension, which the kernel would drop."""
    return is_under_functorch() or has_tangents()


def is_plain(*tensors: Tensor) -> bool:
    """Say whether the tensors hold real data that neither autograd nor a tracer follows."""
    if torch.compiler.is_compiling() or _is_transformed():
        return False
    recording = torch.is_grad_enabled()
    return all(not (type(tensor) is not Tensor or recording and tensor.requires_grad) for tensor in tensors)


@functools.cache
def cpu_kernel() -> Any:
    """Return the kernel's module, loading Numba the first time."""
    return importlib.import_module("rlcore.functional.kernel")


def _scan(x: Tensor, a: Tensor, cut: Tensor, dim: int) -> Tensor:
    y: Tensor = cpu_kernel().scan(x, a, cut, dim) if x.is_cpu else scan_by_doubling(x, a, cut, dim)
    return y


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor, int], output: Tensor) -> None:
    _, a, cut, ctx.dim = inputs
    ctx.save_for_backward(a, cut, output)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
    a, cut, y = ctx.saved_tensors
    dim = ctx.dim
    # The same scan, forwards in time: step t hands its gradient on to t + 1.
    a_before, cut_before = shift_back(a.flip(dim), dim, 0), shift_back(cut.flip(dim), dim, 1)
    grad_x = _scan_op(grad.flip(dim), a_before, cut_before, dim).flip(dim)
    grad_a = grad_x * shift_back(y, dim, 0).masked_fill(cut, 0) if ctx.needs_input_grad[1] else None
    return grad_x, grad_a, None, None


_scan_op = torch.library.custom_op("rlcore::scan", _scan, mutates_args=())
_scan_op.register_fake(lambda x, a, cut, dim: x.new_empty(x.shape))
_scan_op.register_autograd(_backward, setup_context=_remember)
