"""The CPU kernel of the scan. Importing this module loads Numba, so it is imported on first use.

Arrays are flat views of ``[rows, steps, width]``. ``_walk`` goes through them backwards in tiles that stay in the
cache. Each form of the scan gives it two functions: one prepares a tile's ``x`` and ``a``, and one finishes the
outputs. Indices are unsigned, which spares Numba's check for negative ones and lets LLVM use SIMD.

All compiled code stays in this file, because Numba's cache does not notice a change in another.
"""

from __future__ import annotations

import math
import pickletools
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numba
import numpy as np
import torch
from numba import uint64
from torch import Tensor

Array = Any  # a flat NumPy array, as Numba sees it
Real = Any  # one of its elements
Dtype = Any  # a NumPy scalar type
Arrays = tuple[Array, ...]
Numbers = tuple[float, ...]
Span = tuple[int, int, int, int]  # the elements in a row and in a step, and where a thread's start and end
P = ParamSpec("P")
T = TypeVar("T")

TILE = 4096
LEAST_TILE = 256
SIMD_WIDTH = 8
ELEMENTS_PER_THREAD = 1 << 18
COPIED_AT_ONCE = 1 << 16
PIECES = 4


def _compiled(function: Callable[P, T]) -> Callable[P, T]:
    """Compile with a cache on disk, if Numba finds a folder that it can write."""
    njit: Any = numba.njit
    options = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
    try:
        kernel = njit(cache=True, **options)(function)
    except RuntimeError:
        kernel = njit(**options)(function)
    return kernel  # type: ignore[no-any-return]


def _inlined(function: Callable[P, T]) -> Callable[P, T]:
    """Compile into each caller. A function that is handed to it is then a constant, which the cache can hold."""
    njit: Any = numba.njit
    return njit(inline="always")(function)  # type: ignore[no-any-return]


class _Tile(NamedTuple):
    """The elements from ``base`` on, and scratch arrays that start there."""

    base: int
    size: int
    later: int  # one step after ``base``; in the very last step, where all is cut, ``base`` itself
    x: Array
    a: Array
    cut: Array


@_inlined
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
        # Where only ``middle`` overflows, the carry stays finite and would not show that a NaN has crossed.
        y[i3], y[i2], y[i1] = x3 + a3 * carry, middle, x1 if a1 == 0 else x1 + a1 * middle
        y[i0] = carry = (near + a_near * far) + (a_near * a_far) * carry
    while left:
        left -= uint64(1)
        i0 = left * step + column
        y[i0] = carry = x[i0] + a[i0] * carry
    return carry


@_compiled
def _recur(tile: _Tile, x: Array, y: Array, width: int) -> None:
    """Fill the tile's part of ``y`` from ``x`` and the tile's ``a``, which is zero at a cut."""
    base, size, later, _, a, _ = tile
    own, zero, finite = y[base : base + size], y.dtype.type(0), width < SIMD_WIDTH
    if width == 1:
        finite = np.isfinite(_column(x, a, own, uint64(0), uint64(1), y[base + size] if later > base else zero))
    elif finite:
        for i in range(uint64(width)):
            finite &= np.isfinite(_column(x, a, own, i, uint64(width), y[base + size + i] if later > base else zero))
    if finite:
        return
    # Multiplying by zero lets a NaN cross a cut and reach the carry. Such a tile is done again by selecting,
    # which is also the fast way for a wide one.
    while size:
        count = min(size, uint64(width))
        size -= count
        for i in range(size, size + count):
            term, factor = x[i], a[i]
            ahead = term + factor * y[later + i]
            own[i] = term if factor == 0 else ahead


@_compiled
def _mark_cuts(cut: Array, done: Array, terminated: Array | None, low: int, high: int, row: int, width: int) -> None:
    base = uint64(low)
    for i in range(uint64(high - low)):
        cut[i] = done[base + i] if terminated is None else done[base + i] | terminated[base + i]
    for stop in range(row - low % row, high - low + width, row):
        if width == 1:
            cut[uint64(stop - 1)] = True
        else:
            for i in range(uint64(max(stop - width, 0)), uint64(min(stop, high - low))):
                cut[i] = True


@_inlined
def _walk(
    prepare: Callable[[_Tile, Arrays, Numbers], Array],
    finish: Callable[[_Tile, Arrays, Numbers], None],
    arrays: Arrays,
    numbers: Numbers,
    span: Span,
) -> None:
    """Run a form, whose ``arrays`` start with ``done`` and ``terminated`` and end with the scan's ``y``.

    ``prepare`` fills a tile's ``a`` and returns its ``x``. ``finish`` runs when the tile's ``y`` is known.
    """
    (row, width, first, end), y = span, arrays[-1]
    most = min(max((end - first) // 8, LEAST_TILE), TILE)  # Scratch stays small beside a small output too.
    most -= most % width if width < SIMD_WIDTH else 0
    x, a, cut = np.empty(most, y.dtype), np.empty(most, y.dtype), np.empty(most, np.bool_)
    high = end
    while high > first:
        is_last = high > end - width  # The last step has tiles of its own, so that no tile reads past the end.
        low = max(high - most, end - width if is_last else first)
        tile = _Tile(uint64(low), uint64(high - low), uint64(low if is_last else low + width), x, a, cut)
        _mark_cuts(cut, arrays[0], arrays[1], low, high, row, width)
        _recur(tile, prepare(tile, arrays, numbers), y, width)
        finish(tile, arrays, numbers)
        high = low


@_compiled
def _leave(tile: _Tile, arrays: Arrays, numbers: Numbers) -> None:
    """Finish a form whose only output is ``y``."""


@_compiled
def _add_to(total: Array, other: Array, base: int, size: int) -> None:
    for i in range(base, base + size):
        total[i] += other[i]


@_compiled
def _prepare_scan(tile: _Tile, arrays: Arrays, numbers: Numbers) -> Array:
    base, size, _, x, a, cut = tile
    terms, factors = arrays[2:4]
    zero, is_one_number = x.dtype.type(0), len(factors) == 1
    for i in range(size):
        factor = factors[0] if is_one_number else factors[base + i]
        a[i] = zero if cut[i] else factor
    return terms[base : base + size]


@_compiled
def _scan(arrays: Arrays, numbers: Numbers, span: Span) -> None:
    _walk(_prepare_scan, _leave, arrays, numbers, span)


@_compiled
def _prepare_td_lambda(tile: _Tile, arrays: Arrays, numbers: Numbers) -> Array:
    base, size, _, x, a, cut = tile
    _, terminated, next_value, reward, _ = arrays
    (gamma, lmbda), real = numbers, x.dtype.type
    discount, share, trace, zero = real(gamma), real(gamma * (1 - lmbda)), real(gamma * lmbda), real(0)
    for i in range(size):
        ahead, is_cut = next_value[base + i], cut[i]
        x[i] = reward[base + i] + (discount if is_cut else share) * (zero if terminated[base + i] else ahead)
        a[i] = zero if is_cut else trace
    return x


@_compiled
def _td_lambda(arrays: Arrays, numbers: Numbers, span: Span) -> None:
    _walk(_prepare_td_lambda, _leave, arrays, numbers, span)


@_compiled
def _prepare_gae(tile: _Tile, arrays: Arrays, numbers: Numbers) -> Array:
    base, size, _, x, a, cut = tile
    _, terminated, next_value, reward, value, _, _ = arrays
    (gamma, lmbda), real = numbers, x.dtype.type
    discount, trace, zero = real(gamma), real(gamma * lmbda), real(0)
    for i in range(size):
        ahead = next_value[base + i]
        x[i] = reward[base + i] + discount * (zero if terminated[base + i] else ahead) - value[base + i]
        a[i] = zero if cut[i] else trace
    return x


@_compiled
def _finish_gae(tile: _Tile, arrays: Arrays, numbers: Numbers) -> None:
    value, target, advantage = arrays[4:]
    for i in range(tile.base, tile.base + tile.size):
        target[i] = advantage[i] + value[i]


@_compiled
def _gae(arrays: Arrays, numbers: Numbers, span: Span) -> None:
    _walk(_prepare_gae, _finish_gae, arrays, numbers, span)


_SERIES = tuple(1 / math.factorial(power) for power in range(14))
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469057e-4  # The first has few bits, so its multiples are exact.


@_inlined
def _exp(x: Real, real: Dtype, whole: Dtype, least: float, mantissa: int, bias: int, degree: int) -> Real:
    """``exp(min(x, 80))`` as ``2 ** n`` times a series. A call to libm would keep the loop from using SIMD.

    ``real`` has ``mantissa`` bits and an exponent's ``bias``, ``whole`` is as wide, and ``exp(least)`` rounds to zero.
    """
    x = real(80) if x > real(80) else x
    x = real(least) if x < real(least) else x
    rounder = real(3 << (mantissa - 1))  # Adding it leaves the nearest integer in the low bits.
    rounded = real(x * real(1 / math.log(2)) + rounder)
    rest = (x - (rounded - rounder) * real(_LN2_HIGH)) - (rounded - rounder) * real(_LN2_LOW)
    total = real(_SERIES[degree])
    for power in range(degree - 1, -1, -1):
        total = total * rest + real(_SERIES[power])
    n = whole(rounded.view(whole) - rounder.view(whole))
    half = whole(n >> 1)  # Two factors reach the subnormal numbers, and zero.
    return total * whole((half + bias) << mantissa).view(real) * whole((n - half + bias) << mantissa).view(real)


@_compiled
def _ratio(log_pi: Array, log_mu: Array | None, i: int) -> Real:
    log_ratio = log_pi[i] if log_mu is None else log_pi[i] - log_mu[i]
    if isinstance(log_ratio, np.float32):
        return _exp(log_ratio, np.float32, np.int32, -105.0, 23, 127, 7)
    return _exp(log_ratio, np.float64, np.int64, -746.0, 52, 1023, 13)


@_compiled
def _prepare_vtrace(tile: _Tile, arrays: Arrays, numbers: Numbers) -> Array:
    base, size, _, x, a, cut = tile
    _, terminated, next_value, reward, value, log_pi, log_mu, weight, _ = arrays
    real = x.dtype.type
    gamma, rho_thresh, c_thresh, zero = real(numbers[0]), real(numbers[1]), real(numbers[2]), real(0)
    for i in range(size):  # The advantage's array holds rho until the tile is finished.
        ratio, ahead = _ratio(log_pi, log_mu, base + i), next_value[base + i]
        weight[base + i] = rho = rho_thresh if ratio > rho_thresh else ratio
        x[i] = rho * (reward[base + i] + gamma * (zero if terminated[base + i] else ahead) - value[base + i])
        trace = gamma * (c_thresh if ratio > c_thresh else ratio)
        a[i] = zero if cut[i] else trace
    return x


@_compiled
def _finish_vtrace(tile: _Tile, arrays: Arrays, numbers: Numbers) -> None:
    base, size, later, x, _, cut = tile
    _, terminated, next_value, reward, value, _, _, advantage, target = arrays
    gamma, zero = x.dtype.type(numbers[0]), x.dtype.type(0)
    if later > base:  # The scan still needs the tile's first v - V, so V is added a step later in time.
        _add_to(target, value, later, size)
    for i in range(size):
        stored, scanned = next_value[base + i], target[later + i]
        ahead = stored if cut[i] else scanned
        advantage[base + i] *= reward[base + i] + gamma * (zero if terminated[base + i] else ahead) - value[base + i]


@_compiled
def _vtrace(arrays: Arrays, numbers: Numbers, span: Span) -> None:
    _walk(_prepare_vtrace, _finish_vtrace, arrays, numbers, span)
    (_, width, first, end), value, target = span, arrays[4], arrays[-1]
    _add_to(target, value, uint64(first), uint64(min(width, end - first)))  # No tile comes before the first step.


def _launch(
    form: Callable[[Arrays, Numbers, Span], None],
    inputs: tuple[Tensor | None, ...],
    numbers: Numbers,
    like: Tensor,
    count: int,
    dim: int,
) -> list[Tensor]:
    """Return a form's ``count`` outputs. Large inputs that must be copied go in pieces, to bound the memory."""
    outputs = [torch.empty_like(like, memory_format=torch.contiguous_format) for _ in range(count)]
    tensors, shape, total = (*inputs, *outputs), like.shape, like.numel()
    outer = next((one for one in range(dim) if shape[one] > 1), None) if total > COPIED_AT_ONCE else None
    if outer is not None and not all(x is None or x.is_contiguous() for x in inputs):
        for start in range(0, shape[outer], length := max(shape[outer] // PIECES, 1)):
            rows = (*[slice(None)] * outer, slice(start, start + length))
            piece = [x if x is None or x.shape != shape else x[rows] for x in tensors]
            _fill(form, piece, numbers, outputs[0][rows].shape, dim)
    elif total:
        _fill(form, tensors, numbers, shape, dim)
    return outputs


def _name_damaged_cache(form: Any, error: Exception) -> None:
    """Raise with the names of the files in Numba's cache of this module that cannot be read, if there are any."""
    damaged = []
    for path in sorted(Path(form.stats.cache_path).glob("kernel.*.nb[ic]")) if form.stats.cache_path else ():
        try:
            with open(path, "rb") as file:
                for _ in range(2 if path.suffix == ".nbi" else 1):  # An index has its version first.
                    list(pickletools.genops(file))
        except (ValueError, OSError):
            damaged.append(str(path))
    if damaged or any("caching" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
        files = " and ".join(damaged) or Path(form.stats.cache_path) / "kernel.*.nb[ic]"
        raise RuntimeError(f"rlcore's cached kernel is damaged. Delete {files}, and it is compiled again.") from error


def _fill(
    form: Callable[[Arrays, Numbers, Span], None],
    tensors: Sequence[Tensor | None],
    numbers: Numbers,
    shape: torch.Size,
    dim: int,
) -> None:
    """Run a form. Plain threads share the rows: they survive a fork, and OpenMP's do not."""
    total, width = shape.numel(), shape[dim + 1 :].numel()
    row = shape[dim] * width
    arrays = tuple([None if tensor is None else tensor.numpy(force=True).ravel() for tensor in tensors])
    rows = total // row
    parts = min(total // ELEMENTS_PER_THREAD, rows, torch.get_num_threads())
    try:  # With threads this only loads the kernel, so that no error is lost in one.
        form(arrays, numbers, (row, width, 0, total if parts < 2 else 0))
    except Exception as error:  # Unpickling a damaged file may raise anything.
        _name_damaged_cache(form, error)
        raise
    if parts < 2:
        return
    spans = [(row, width, rows * part // parts * row, rows * (part + 1) // parts * row) for part in range(parts)]
    threads = [threading.Thread(target=form, args=(arrays, numbers, span)) for span in spans[1:]]
    for thread in threads:
        thread.start()
    form(arrays, numbers, spans[0])
    for thread in threads:
        thread.join()


def scan(x: Tensor, a: Tensor, cut: Tensor, dim: int) -> Tensor:
    """Run the scan on CPU tensors of one shape."""
    if not any(a.stride()):
        a = a.as_strided((1,), (1,))  # One number stands for all, and is not spread out in memory.
    return _launch(_scan, (cut, None, x, a), (), x, 1, dim)[0]


def td_lambda(numbers: Numbers, inputs: tuple[Tensor, ...], dim: int) -> Tensor:
    """Return the target from (gamma, lambda) and (done, terminated, next value, reward)."""
    return _launch(_td_lambda, inputs, numbers, inputs[2], 1, dim)[0]


def gae(numbers: Numbers, inputs: tuple[Tensor, ...], dim: int) -> tuple[Tensor, Tensor]:
    """Return advantage and target from (gamma, lambda) and (done, terminated, next value, reward, value)."""
    target, advantage = _launch(_gae, inputs, numbers, inputs[2], 2, dim)
    return advantage, target


def vtrace(numbers: Numbers, inputs: tuple[Tensor, ...], dim: int) -> tuple[Tensor, Tensor]:
    """Return advantage and target from (gamma, rho's cap, c's cap) and (GAE's inputs, log pi, log mu).

    One tensor, their difference, may stand for the last two. A cap must not be NaN.
    """
    advantage, target = _launch(_vtrace, inputs if len(inputs) == 7 else (*inputs, None), numbers, inputs[2], 2, dim)
    return advantage, target
