"""Times torch.compile itself, and the compiled update, for rlcore and TorchRL. Inductor's caches are off.

python benchmarks/compiled.py [PPO SAC ...]
"""

from __future__ import annotations

import sys
import time
import warnings

import torch
import torchrl.objectives as peer
import workloads
from timing import interleaved
from updates import library_contender

import rlcore.objectives as ours


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch.compiler.config.force_disable_caches = True
    torch.compile(torch.sin)(torch.ones(8))  # The compiler's own start is charged to neither library.
    print("| loss | library | compile (s) | eager update (ms) | compiled update (ms) |")
    for algorithm in sys.argv[1:] or ["PPO", "DQN", "SAC"]:
        calls, compiling = {}, {}
        for name, library in (("rlcore", ours), ("TorchRL", peer)):
            data = workloads.batch(algorithm, 64, masked=False)
            eager, compiled = (workloads.build(library, algorithm, 64) for _ in range(2))
            calls[name] = library_contender(library, eager, data, algorithm)[1]
            calls[name + " compiled"] = library_contender(library, compiled, data, algorithm)[1]
            compiled.compile()
            start = time.perf_counter()
            for _ in range(3):
                calls[name + " compiled"]()
            compiling[name] = time.perf_counter() - start
        seconds = interleaved(calls, rounds=25)
        for name, spent in compiling.items():
            print(
                f"| {algorithm} | {name} | {spent:.0f} | {seconds[name] * 1e3:.2f} | "
                f"{seconds[name + ' compiled'] * 1e3:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
