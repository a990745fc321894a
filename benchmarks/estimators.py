"""Times the estimator functions against TorchRL's, and against two elementwise passes.

python benchmarks/estimators.py
"""

from __future__ import annotations

import tracemalloc
from functools import partial
from statistics import geometric_mean
from types import ModuleType

import torch
from timing import Call, interleaved, peak_tensor_bytes
from torchrl.objectives.value import functional as peer

from rlcore.objectives.value import functional as ours

SHAPES = [(1, 2048, 1), (32, 128, 1), (600, 100, 4, 1), (4096, 24, 1), (1024, 1000, 1), (1, 100000, 1)]
NAMES = {
    "GAE": "generalized_advantage_estimate",
    "TD(lambda)": "td_lambda_return_estimate",
    "TD1": "td1_return_estimate",
    "V-trace": "vtrace_advantage_estimate",
    "reward2go": "reward2go",
}


def arguments(shape: tuple[int, ...]) -> dict[str, tuple[object, ...]]:
    value, next_value, reward, log_pi, log_mu = torch.randn(5, *shape)
    done = torch.rand(shape) < 0.01
    steps = (next_value, reward, done, done & (torch.rand(shape) < 0.5))
    return {
        "GAE": (0.99, 0.95, value, *steps),
        "TD(lambda)": (0.99, 0.95, *steps),
        "TD1": (0.99, *steps),
        "V-trace": (0.99, log_pi, log_mu, value, *steps),
        "reward2go": (reward, done, 0.99),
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


def measure(estimator: str, shape: tuple[int, ...]) -> tuple[float, str]:
    inputs = arguments(shape)
    mine = versions(ours, estimator, inputs[estimator])[NAMES[estimator]]
    theirs = versions(peer, estimator, inputs[estimator])
    torch.testing.assert_close(mine(), theirs[NAMES[estimator]](), rtol=1e-3, atol=1e-3)
    value, next_value, reward = inputs["GAE"][2:5]
    calls = {"rlcore": mine, "passes": lambda: (reward + next_value, reward + value), **theirs}
    seconds = interleaved(calls, rounds=7 if estimator == "GAE" else 3)
    best = min(seconds[name] for name in theirs)
    outputs = (2 if estimator in ("GAE", "V-trace") else 1) * reward.nbytes
    speedup = best / seconds["rlcore"]
    return speedup, (
        f"| {list(shape)} | {seconds['rlcore'] * 1e6:.0f} | {best * 1e6:.0f} | {speedup:.1f} | "
        f"{seconds['rlcore'] / seconds['passes']:.1f} | {peak_bytes(mine) / outputs:.2f} |"
    )


def main() -> None:
    torch.manual_seed(0)
    for estimator, threads in [("GAE", 1), ("GAE", 2), *[(name, 1) for name in list(NAMES)[1:]]]:
        torch.set_num_threads(threads)
        print(f"\n{estimator}, {threads} thread(s)")
        print("| shape | rlcore (us) | TorchRL's faster (us) | speed-up | time / two passes | peak / outputs |")
        speedups, rows = zip(*[measure(estimator, shape) for shape in SHAPES], strict=True)
        print(
            *rows,
            f"speed-up: least {min(speedups):.1f}, geometric mean {geometric_mean(speedups):.1f}",
            sep="\n",
        )


if __name__ == "__main__":
    main()
