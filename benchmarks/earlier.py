"""Times ``Learner.step`` of this checkout against an earlier commit's, eager and compiled, on one core.

python benchmarks/earlier.py COMMIT [--only LSTM SAC] [--modes eager]

Each version runs in a process of its own, and the two take turns. A ratio under 1 means that this checkout is faster.
"""

from __future__ import annotations

import argparse
import io
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from timing import processor

ROOT, ROUNDS, BURST_SECONDS = Path(__file__).parents[1], 41, 0.04


def workloads() -> dict[str, Callable[[], tuple]]:
    """Import rlcore only now, when the path says which version it is."""
    import real_networks
    import workloads as small

    import rlcore

    def real(make: Callable[[], real_networks.Workload]) -> tuple:
        workload = make()
        return workload.loss, workload.batch

    def on_mlps(algorithm: str) -> tuple:
        return small.build(rlcore.objectives, algorithm, 64), small.batch(algorithm, 96, False)

    return {
        **{name: lambda make=make: real(make) for name, make in real_networks.WORKLOADS.items()},
        **real_networks.OWN_MODULES,
        **{f"{name}, MLPs": lambda name=name: on_mlps(name) for name in small.ALGORITHMS},
    }


def serve(folder: str, pipe: Connection) -> None:
    """Build the update that is named, or repeat the last one so many times and answer with its seconds."""
    sys.path.insert(0, folder)
    import torch

    import rlcore

    assert Path(rlcore.__file__).is_relative_to(folder)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    known = workloads()
    pipe.send(list(known))
    for order in iter(pipe.recv, None):
        if isinstance(order, tuple):
            torch.manual_seed(0)
            torch.compiler.reset()
            loss, batch = known[order[0]]()
            batches = itertools.cycle([batch, batch.apply(lambda x: x.roll(1, 0))])  # No real run repeats one batch.
            learner = rlcore.Learner(loss, lr=1e-7, compile=order[1] == "compiled")
            for _ in range(5):
                learner.step(next(batches))
            order = 3
        start = time.perf_counter()
        for _ in range(order):
            learner.step(next(batches))
        pipe.send((time.perf_counter() - start) / order)


def ask(pipe: Connection, order: object) -> float:
    pipe.send(order)
    return pipe.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", nargs="+", default=[""], help="words that a row's name must have, any one of them")
    parser.add_argument("--modes", nargs="+", default=["eager", "compiled"], choices=["eager", "compiled"])
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    archive = subprocess.run(["git", "archive", options.commit, "rlcore"], cwd=ROOT, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as earlier:
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(earlier, filter="data")
        context, pipes = multiprocessing.get_context("spawn"), []
        for folder in (str(ROOT), earlier):
            ours, theirs = context.Pipe()
            context.Process(target=serve, args=(folder, theirs), daemon=True).start()
            theirs.close()
            pipes.append(ours)
        names, _ = (pipe.recv() for pipe in pipes)
        print(f"{processor()}\n| Update | Mode | Time (ms) | Time / {options.commit} |")
        for name in [name for name in names if any(word in name for word in options.only)]:
            for mode in options.modes:
                repeats = max(1, round(BURST_SECONDS / max(ask(pipe, (name, mode)) for pipe in pipes)))
                turns = [[ask(pipe, repeats) for pipe in pipes] for _ in range(ROUNDS)]
                now, ratio = statistics.median(a for a, _ in turns), statistics.median(a / b for a, b in turns)
                print(f"| {name} | {mode} | {now * 1e3:.2f} | {ratio:.2f} |", flush=True)
        for pipe in pipes:
            pipe.send(None)


if __name__ == "__main__":
    main()
