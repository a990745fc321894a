"""The CPU kernel of the scan. Importing this module loads Numba, so it is imported on first use.

Arrays are flat views of ``[rows, steps, width]``. The kernel walks them backwards in tiles that fit the
first-level cache. Indices are unsigned, which spares Numba's check for negative ones and lets LLVM use SIMD.
"""

from __future__ import annotations

import getpass
import os
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import uint64
from torch import Tensor

Array = Any  # a flat NumPy array, as Numba sees it

TILE = 2048
SIMD_WIDTH = 8
ELEMENTS_PER_THREAD = 1 << 18


def _private_cache() -> str:
    path = os.path.join(tempfile.gettempdir(), f"rlcore-kernel-{getpass.getuser()}")
    os.makedirs(path, mode=0o700, exist_ok=True)
    if hasattr(os, "getuid") and os.lstat(path).st_uid != os.getuid():
        raise PermissionError(path)  # The cache holds machine code: never load another user's.
    return path


def _compiled(function: Callable[..., None]) -> Callable[..., None]:
    """Compile with a cache on disk: Numba's own folders, else a temporary one, else none."""
    njit: Any = numba.njit
    config: Any = numba.config
    options = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    configured = config.CACHE_DIR
    try:
        try:
            kernel = njit(cache=True, **options)(function)
        except RuntimeError:
            config.CACHE_DIR = _private_cache()
            kernel = njit(cache=True, **options)(function)
    except (RuntimeError, OSError, KeyError):
        kernel = njit(**options)(function)
    finally:
        config.CACHE_DIR = configured
    return kernel  # type: ignore[no-any-return]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _column(x: Array, a: Array, y: Array, column: int, step: int, carry: float) -> float:
    """Scan every ``step``-th element. Four steps wait for one multiply-add on the carry, not for four."""
    left = uint64(len(y)) // step
    while left >= uint64(4):
        left -= uint64(4)
        i0 = left * step + column
        i1 = i0 + step
        i2 = i1 + step
        i3 = i2 + step
        x1, x3, a1, a3 = x[i1], x[i3], a[i1], a[i3]
        near, a_near, far, a_far = x[i0] + a[i0] * x1, a[i0] * a1, x[i2] + a[i2] * x3, a[i2] * a3
        middle = far + a_far * carry
        y[i3], y[i2], y[i1] = x3 + a3 * carry, middle, x1 + a1 * middle
        y[i0] = carry = (near + a_near * far) + (a_near * a_far) * carry
    while left:
        left -= uint64(1)
        i0 = left * step + column
        y[i0] = carry = x[i0] + a[i0] * carry
    return carry


@_compiled
def _recur(x: Array, a: Array, y: Array, low: int, high: int, row: int, width: int) -> None:
    """Fill ``y[low:high]`` from one tile's ``x`` and ``a``, where ``a`` is zero at a cut."""
    for last in range((low // row + 1) * row - width - low, high - low, row):
        for column in range(uint64(width)):
            a[uint64(last) + column] = 0
    zero, finite = y.dtype.type(0), width < SIMD_WIDTH
    if width == 1:
        finite = np.isfinite(_column(x, a, y[low:high], uint64(0), uint64(1), y[high] if high % row else zero))
    elif finite:
        for i in range(width):
            carry = y[high + i] if high % row else zero
            finite &= np.isfinite(_column(x, a, y[low:high], uint64(i), uint64(width), carry))
    if finite:
        return
    # Multiplying by zero lets a NaN cross a cut and reach the carry. Such a tile is done again by selecting,
    # which is also the fast way for a wide one.
    for start in range(high - width, low - 1, -width):
        offset, now = uint64(start - low), y[start : start + width]
        later = y[start + width :] if (start + width) % row else x
        for i in range(uint64(width)):
            own, factor = x[offset + i], a[offset + i]
            ahead = own + factor * later[i]
            now[i] = own if factor == 0 else ahead


@_compiled
def _scan(x: Array, a: Array, cut: Array, y: Array, row: int, width: int, first: int, end: int) -> None:
    tile = max(TILE // width, 1) * width
    decay, zero = np.empty(tile, x.dtype), x.dtype.type(0)
    stride = uint64(len(a) > 1)
    for high in range(end, first, -tile):
        low = max(high - tile, first)
        base = uint64(low)
        for i in range(uint64(high - low)):
            factor = a[base + i] if stride else a[0]
            decay[i] = zero if cut[base + i] else factor
        _recur(x[low:high], decay, y, low, high, row, width)


@_compiled
def _gae(
    value: Array,
    next_value: Array,
    reward: Array,
    done: Array,
    terminated: Array,
    advantage: Array,
    target: Array,
    gamma: float,
    lmbda: float,
    row: int,
    width: int,
    first: int,
    end: int,
) -> None:
    tile = max(TILE // width, 1) * width
    delta, decay = np.empty(tile, value.dtype), np.empty(tile, value.dtype)
    discount, trace, zero = value.dtype.type(gamma), value.dtype.type(gamma * lmbda), value.dtype.type(0)
    for high in range(end, first, -tile):
        low = max(high - tile, first)
        base, size = uint64(low), uint64(high - low)
        for i in range(size):
            ahead, ended = next_value[base + i], terminated[base + i]
            delta[i] = reward[base + i] + discount * (zero if ended else ahead) - value[base + i]
            decay[i] = zero if done[base + i] | ended else trace
        _recur(delta, decay, advantage, low, high, row, width)
        for i in range(size):
            target[base + i] = advantage[base + i] + value[base + i]


def _launch(kernel: Callable[..., None], tensors: tuple[Tensor, ...], dim: int, *scalars: float) -> None:
    """Share the rows between plain threads, which survive a fork where an OpenMP pool does not."""
    shape, total = tensors[0].shape, tensors[0].numel()
    if not total:
        return
    width = shape[dim + 1 :].numel()
    row = shape[dim] * width
    arguments = (*[tensor.numpy(force=True).ravel() for tensor in tensors], *scalars, row, width)
    rows = total // row
    parts = min(total // ELEMENTS_PER_THREAD, rows, torch.get_num_threads())
    if parts < 2:
        kernel(*arguments, 0, total)
        return
    edges = [rows * part // parts * row for part in range(parts + 1)]
    kernel(*arguments, 0, 0)  # Any compile error is raised here, not lost in a thread.
    threads = [threading.Thread(target=kernel, args=(*arguments, *edges[i : i + 2])) for i in range(1, parts)]
    for thread in threads:
        thread.start()
    kernel(*arguments, *edges[:2])
    for thread in threads:
        thread.join()


def scan(x: Tensor, a: Tensor, cut: Tensor, dim: int) -> Tensor:
    """Run the scan on CPU tensors of one shape."""
    if not any(a.stride()):
        a = a.as_strided((1,), (1,))  # One number stands for all, and is not spread out in memory.
    y = torch.empty_like(x, memory_format=torch.contiguous_format)
    _launch(_scan, (x, a, cut, y), dim)
    return y


def gae(gamma: float, lmbda: float, inputs: tuple[Tensor, ...], dim: int) -> tuple[Tensor, Tensor]:
    """Return advantage and target from (value, next value, reward, done, terminated), with no temporary."""
    advantage = torch.empty_like(inputs[0], memory_format=torch.contiguous_format)
    target = torch.empty_like(advantage)
    _launch(_gae, (*inputs, advantage, target), dim, gamma, lmbda)
    return advantage, target
