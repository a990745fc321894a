"""Runs EPyMARL's own training loop, with its own config files, and writes its evaluations as the examples do.

python benchmarks/epymarl_run.py CHECKOUT ALGORITHM SETTINGS FOLDER

SETTINGS is JSON with the options that differ from EPyMARL's files. ``epymarl.py`` calls this.
"""

from __future__ import annotations

import csv
import json
import logging
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import torch
import yaml
from omegaconf import OmegaConf


def cpu_seconds() -> float:
    """Return the processor time of this process and of the simulators that it has started."""
    workers = [child.cpu_times() for child in psutil.Process().children()]
    return time.process_time() + sum(times.user + times.system for times in workers)


def main(checkout: Path, algorithm: str, settings: dict[str, object], folder: Path) -> None:
    sys.path.insert(0, str(checkout / "src"))
    from run import run_sequential
    from runners import REGISTRY
    from utils.logging import Logger

    files = ["default.yaml", "envs/gymma.yaml", f"algs/{algorithm}.yaml"]
    config: dict = {}
    for name in files:
        # Its vdn.yaml has one key twice, which only a plain reader takes.
        config |= yaml.safe_load((checkout / "src/config" / name).read_text())
    config = OmegaConf.to_container(OmegaConf.merge(config, settings))
    args = SimpleNamespace(**config | {"use_cuda": False, "device": "cpu"})
    args.env_args["seed"] = args.seed
    torch.set_num_threads(1)
    np.random.seed(args.seed)
    torch.manual_seed(args.seed)

    folder.mkdir(parents=True, exist_ok=True)
    file = open(folder / "metrics.csv", "w", newline="", encoding="utf-8", buffering=1)  # noqa: SIM115
    rows = csv.writer(file)
    rows.writerow(["frames", "cpu_seconds", "eval_return"])
    logger = Logger(logging.getLogger("epymarl"))

    class Timed(REGISTRY[args.runner]):
        """The runner, with a clock that stands still while it evaluates."""

        left_out = cpu_seconds()

        def run(self, test_mode: bool = False) -> object:
            if not test_mode:
                return super().run()
            start = cpu_seconds()
            batch = super().run(test_mode=True)
            if not self.test_returns:
                rows.writerow([self.t_env, start - self.left_out, logger.stats["test_return_mean"][-1][1]])
            self.left_out += cpu_seconds() - start
            return batch

    REGISTRY[args.runner] = Timed
    with file:
        run_sequential(args, logger)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3]), Path(sys.argv[4]))
