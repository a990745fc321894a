"""Frames a second of the MAPPO example, in one process and on ranks that each have one process's batch.

python benchmarks/ranks.py [--ranks 2] [--iterations 10] [--rounds 3]

It times collecting, training, logging and saving. Start-up, the first iteration and evaluation are left out.
The two take turns, and each figure is the median of its rounds.
"""

from __future__ import annotations

import argparse
import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from omegaconf import OmegaConf
from timing import processor

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "multiagent" / "mappo_ippo.py"


def frames_a_second(ranks: int, iterations: int) -> float:
    defaults = OmegaConf.load(EXAMPLE.with_suffix(".yaml"))
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    with tempfile.TemporaryDirectory() as folder:
        options = [
            f"collector.frames_per_batch={defaults.collector.frames_per_batch * ranks}",  # The ranks share these out.
            f"train.minibatch_size={defaults.train.minibatch_size * ranks}",
            f"collector.n_iters={iterations}",
            "eval.evaluation_interval=0",
            f"hydra.run.dir={folder}",
        ]
        command = [sys.executable, *(torchrun if ranks > 1 else []), str(EXAMPLE), *options]
        environment = {**loopback, **os.environ, "OMP_NUM_THREADS": "1"}
        run = subprocess.run(command, env=environment, capture_output=True, text=True)
        if run.returncode:
            sys.exit(run.stderr[-4000:])
        with open(Path(folder) / "metrics.csv", newline="") as file:
            first, *_, last = csv.DictReader(file)
    return (float(last["frames"]) - float(first["frames"])) / (float(last["seconds"]) - float(first["seconds"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--iterations", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.ranks < 2 or options.iterations < 2:
        parser.error("--ranks and --iterations must be 2 or more")
    print(f"{processor()}, {os.cpu_count()} cores, one thread for each process")
    rounds = [[frames_a_second(n, options.iterations) for n in (1, options.ranks)] for _ in range(options.rounds)]
    alone, shared = map(median, zip(*rounds, strict=True))
    print(f"1 process: {alone:8.0f} frames/s")
    print(f"{options.ranks} ranks:   {shared:8.0f} frames/s, {shared / alone:.2f} times as many")
    print("In each round:", *[f"{many / one:.2f}" for one, many in rounds])


if __name__ == "__main__":
    main()
