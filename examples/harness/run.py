"""One training run: its folder, progress bar, CSV, learning curve and checkpoint."""

from __future__ import annotations

import csv
import dataclasses
import importlib.util
import math
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ExplorationType, set_exploration_type
from torchrl.record.loggers import get_logger
from tqdm import tqdm

import rlcore
from harness.options import Options, UsageError

CHECKPOINT = "checkpoint.pt"
INTERRUPTED = 130
_PLOTTED = ("train_return", "eval_return")


def episode_return(batch: TensorDictBase, key: Any = "episode_reward") -> float:
    """Return the mean return, by ``RewardSum``, of the episodes that ended in the batch; NaN if none did."""
    return float(batch["next", key][batch["next", "done"].squeeze(-1)].mean())


@torch.no_grad()
def evaluate(env: EnvBase, policy: Any, steps: int, episodes: int = 1, **rollout: Any) -> float:
    """Return the deterministic policy's mean return over the first episode of each environment."""
    returns = []
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.random.fork_rng(devices=[]):
        for _ in range(episodes):
            data = env.rollout(steps, policy, break_when_any_done=not env.batch_size, **rollout)
            done = data["next", "done"].squeeze(-1).long()
            reward = data["next", env.reward_key].reshape(*done.shape, -1).mean(-1)
            returns.append((reward * (done.cumsum(-1) == done)).sum(-1).mean())
    return float(torch.stack(returns).mean())


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


class Run:
    """Counts iterations, and saves after each. Under torchrun only rank 0 prints and writes.

    Attributes:
        iteration: the number of finished iterations, those before a resume included.
        frames: the environment steps so far, on all ranks.
    """

    def __init__(self, options: Options, learner: rlcore.Learner, iterations: int) -> None:
        self.learner, self.iterations, self.folder = learner, iterations, run_folder()
        self.is_main = int(os.environ.get("RANK", 0)) == 0
        self.rows: list[dict[str, float]] = []
        self.frames, self._interrupted, self._checked = 0, False, False
        self._resume(options.resume)
        self._started = time.perf_counter() - (self.rows[-1]["seconds"] if self.rows else 0)
        self._logger = self._make_logger(options) if self.is_main else None
        self._bar: Any = None
        self.say(f"Run folder: {self.folder}")

    @property
    def iteration(self) -> int:
        return len(self.rows)

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(message)
            sys.stdout.flush()

    def _resume(self, source: str | None) -> None:
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) and (self.folder / CHECKPOINT).exists():
            source = str(self.folder)
        if source is None:
            return
        path = Path(source) / CHECKPOINT if Path(source).is_dir() else Path(source)
        if not path.is_file():
            raise UsageError(f"resume: there is no checkpoint at {path}. Pass a run's folder or its {CHECKPOINT}.")
        extra = self.learner.load(path)
        self.rows, self.frames = extra.get("rows", []), extra.get("frames", 0)
        self.say(f"Resumed from {path} after iteration {self.iteration}.")

    def _make_logger(self, options: Options) -> Any:
        backend = options.logger.backend
        if backend in ("csv", None):
            return None
        if importlib.util.find_spec(backend) is None:
            raise UsageError(f"logger.backend is {backend}, which is not installed. Run: pip install {backend}")
        extra = {"wandb_kwargs": {"project": options.logger.project, "config": dataclasses.asdict(options)}}
        return get_logger(backend, str(self.folder), self.folder.parent.name, **(extra if backend == "wandb" else {}))

    def check(self, batch: TensorDictBase) -> None:
        """Call ``loss.check`` on the first batch."""
        if not self._checked and self.is_main:
            with tqdm.external_write_mode():
                self.learner.loss.check(batch)
        self._checked = True

    def batches(self, source: Iterable[Any]) -> Iterator[Any]:
        """Yield from ``source`` until the run is complete. The loop's body must call ``log`` once.

        Ctrl-C lets the iteration finish and saves it; a second one stops at once.
        """
        previous = signal.signal(signal.SIGINT, self._interrupt)
        self._bar = tqdm(total=self.iterations, initial=self.iteration, disable=not self.is_main, dynamic_ncols=True)
        items = iter(source)
        try:
            while self.iteration < self.iterations and not self._anyone_interrupted():
                yield next(items)
        finally:
            signal.signal(signal.SIGINT, previous)
            self._bar.close()
            self.save()
            self._draw()
        if self.iteration < self.iterations:
            self.say(f"Interrupted. Continue with resume={self.folder}")
            sys.exit(INTERRUPTED)
        last = {name: row[name] for row in self.rows for name in _PLOTTED if not math.isnan(row.get(name, math.nan))}
        self.say(
            " ".join(f"{name}={value:.2f}" for name, value in last.items())
            + f" frames={self.frames}. Results are in {self.folder}"
        )

    def _interrupt(self, *_: object) -> None:
        # torchrun passes its own Ctrl-C on to the ranks, so there the second one is no sign of impatience.
        if self._interrupted and not dist.is_initialized():
            raise KeyboardInterrupt
        self._interrupted = True

    @property
    def interrupted(self) -> bool:
        return self._interrupted

    def _anyone_interrupted(self) -> bool:
        return self._over_ranks(float(self._interrupted)) > 0

    @staticmethod
    def _over_ranks(value: float) -> float:
        if not dist.is_initialized():
            return value
        values: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return float(torch.tensor(values).nanmean())

    def is_due(self, interval: int) -> bool:
        """Say whether this is one of every ``interval`` iterations, or the last, and this rank reports."""
        done = self.iteration + 1
        return self.is_main and interval > 0 and (done % interval == 0 or done == self.iterations)

    def log(
        self, frames: int, metrics: Mapping[str, Any], train_return: float = math.nan, **values: float | None
    ) -> None:
        """Finish an iteration in which this rank collected ``frames`` steps."""
        self.frames += frames * (dist.get_world_size() if dist.is_initialized() else 1)
        row = {
            "iteration": self.iteration + 1,
            "frames": self.frames,
            "seconds": time.perf_counter() - self._started,
        }
        row["train_return"] = self._over_ranks(train_return)
        row.update({name: value for name, value in values.items() if value is not None})
        row.update(
            {name: float(value.float().mean()) for name, value in metrics.items() if isinstance(value, torch.Tensor)}
        )
        self.rows.append(row)
        for name, value in row.items() if self._logger is not None else ():
            if not math.isnan(value):
                self._logger.log_scalar(name, value, step=self.frames or self.iteration)
        shown = [row[name] for name in _PLOTTED if not math.isnan(row.get(name, math.nan))]
        if shown:
            self._bar.set_postfix_str(f"return {shown[0]:.2f}", refresh=False)
        self._bar.update()
        self.save()

    def save(self) -> None:
        if not self.is_main:
            return
        self.learner.save(self.folder / CHECKPOINT, {"rows": self.rows, "frames": self.frames})
        with open(self.folder / "metrics.csv", "w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in self.rows for name in row)))
            writer.writeheader()
            writer.writerows({name: value for name, value in row.items() if not math.isnan(value)} for row in self.rows)

    def _draw(self) -> None:
        if not self.is_main:
            return
        figure, across = (
            Figure(figsize=(6, 4), layout="constrained"),
            "frames" if self.frames else "iteration",
        )
        axis = figure.subplots()
        for name in _PLOTTED:
            points = [(row[across], row[name]) for row in self.rows if not math.isnan(row.get(name, math.nan))]
            if points:
                axis.plot(*zip(*points, strict=True), marker=".", label=name.removesuffix("_return"))
                axis.legend()
        axis.set(xlabel=across, ylabel="mean return", title=Path(sys.argv[0]).stem)
        figure.savefig(self.folder / "learning_curve.png", dpi=100)
