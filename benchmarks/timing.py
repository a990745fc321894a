"""What the benchmarks share: interleaved timing and peak memory."""

from __future__ import annotations

import gc
import operator
import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def processor() -> str:
    """Name the processor and the widest vector instructions that torch uses on it."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    return f"{name or platform.processor()} ({torch.backends.cpu.get_cpu_capability()})"


def interleaved(calls: Mapping[str, Call], rounds: int = 9, burst_seconds: float = 0.02) -> dict[str, float]:
    """Return each call's median seconds. The calls take turns, so a slow moment of the machine hits all."""
    repeats = {}
    for name, call in calls.items():
        call()
        start = time.perf_counter()
        call()
        repeats[name] = max(1, round(burst_seconds / (time.perf_counter() - start)))
    times: dict[str, list[float]] = {name: [] for name in calls}
    gc.collect()
    for _ in range(rounds):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats[name]):
                call()
            times[name].append((time.perf_counter() - start) / repeats[name])
    # Each round is scaled by how slow it was for all contenders, so that their ratios hold on a busy machine.
    paces = [statistics.geometric_mean(turn) for turn in zip(*times.values(), strict=True)]
    usual = statistics.median(paces)
    return {name: usual * statistics.median(map(operator.truediv, samples, paces)) for name, samples in times.items()}


def peak_tensor_bytes(call: Call) -> int:
    """Return the most memory that the call held at once in torch's allocator, beyond what it started with."""
    gc.collect()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        call()
    changes = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
