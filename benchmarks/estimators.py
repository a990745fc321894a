"""Times the estimator functions against TorchRL's, and against two elementwise passes.

It prints the tables under "Estimators" in docs/results.md.

python benchmarks/estimators.py
"""

from __future__ import annotations

import time
import tracemalloc
from functools import partial
from statistics import geometric_mean
from types import ModuleType
from typing import NamedTuple

import torch
from timing import Call, interleaved, peak_tensor_bytes, processor
from torchrl.objectives.value import functional as peer

from rlcore.objectives.value import functional as ours

SHAPES = [(1, 2048, 1), (32, 128, 1), (600, 100, 4, 1), (4096, 24, 1), (1024, 1000, 1), (1, 100000, 1)]
NAMES = {
    "GAE": "generalized_advantage_estimate",
    "TD(λ)": "td_lambda_return_estimate",
    "TD(1)": "td1_return_estimate",
    "V-trace": "vtrace_advantage_estimate",
    "`reward2go`": "reward2go",
}
SLOW_SECONDS = 0.25  # A TorchRL function that takes longer is timed by one call.


class Result(NamedTuple):
    seconds: float
    speedup: float
    passes: float
    memory: float


def arguments(shape: tuple[int, ...]) -> dict[str, tuple[object, ...]]:
    value, next_value, reward, log_pi, log_mu = torch.randn(5, *shape)
    done = torch.rand(shape) < 0.01
    steps = (next_value, reward, done, done & (torch.rand(shape) < 0.5))
    return {
        "GAE": (0.99, 0.95, value, *steps),
        "TD(λ)": (0.99, 0.95, *steps),
        "TD(1)": (0.99, *steps),
        "V-trace": (0.99, log_pi, log_mu, value, *steps),
        "`reward2go`": (reward, done, 0.99),
    }


def versions(module: ModuleType, estimator: str, inputs: tuple[object, ...]) -> dict[str, Call]:
    names = [name for name in (NAMES[estimator], "vec_" + NAMES[estimator]) if hasattr(module, name)]
    return {name: partial(getattr(module, name), *inputs, time_dim=1) for name in names}


def peak_bytes(call: Call) -> int:
    """Add NumPy's and Python's allocations to torch's."""
    tracemalloc.start()
    call()
    outside = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_tensor_bytes(call) + outside


def measure(estimator: str, shape: tuple[int, ...]) -> Result:
    inputs = arguments(shape)
    mine = versions(ours, estimator, inputs[estimator])[NAMES[estimator]]
    theirs, once = versions(peer, estimator, inputs[estimator]), {}
    for name, call in theirs.items():
        start = time.perf_counter()
        expected = call()
        once[name] = time.perf_counter() - start
        if name == NAMES[estimator]:
            torch.testing.assert_close(mine(), expected, rtol=1e-3, atol=1e-3)
    quick = {name: call for name, call in theirs.items() if once[name] < SLOW_SECONDS}
    value, next_value, reward = inputs["GAE"][2:5]
    calls = {"rlcore": mine, "passes": lambda: (reward + next_value, reward + value), **quick}
    seconds = once | interleaved(calls, rounds=7)
    own, best = seconds["rlcore"], min(seconds[name] for name in theirs)
    outputs = (2 if estimator in ("GAE", "V-trace") else 1) * reward.nbytes
    return Result(own, best / own, own / seconds["passes"], peak_bytes(mine) / outputs)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n")


def summary(results: list[Result]) -> list[str]:
    _, speedups, passes, memory = zip(*results, strict=True)
    ranges = [f"{min(figures):.1f} to {max(figures):.1f}" for figures in (passes, memory)]
    return [f"{min(speedups):.1f}", f"{geometric_mean(speedups):.1f}", *ranges]


def main() -> None:
    torch.manual_seed(0)
    print(processor())
    results = {}
    for estimator, threads in [("GAE", 1), ("GAE", 2), *[(name, 1) for name in list(NAMES)[1:]]]:
        torch.set_num_threads(threads)
        results[estimator, threads] = [measure(estimator, shape) for shape in SHAPES]
    by_shape = zip(SHAPES, *[results[estimator, 1] for estimator in NAMES], strict=True)
    print_table(
        ["Shape", *NAMES],
        [[str(list(shape)), *[f"{x.seconds * 1e6:.0f} ({x.passes:.1f})" for x in row]] for shape, *row in by_shape],
    )
    print_table(
        ["Function", "Threads", "Least speed-up", "Geometric mean", "Time / two passes", "Peak memory / outputs"],
        [[estimator, str(threads), *summary(row)] for (estimator, threads), row in results.items()],
    )


if __name__ == "__main__":
    main()
