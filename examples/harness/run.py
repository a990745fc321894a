"""One training run: its folder, progress bar, CSV, learning curve and checkpoint."""

from __future__ import annotations

import csv
import dataclasses
import importlib.util
import itertools
import math
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer
from torchrl.record.loggers import Logger, get_logger
from tqdm import tqdm

import rlcore
from harness import curves, stored
from harness.options import Options, UsageError
from harness.stored import CHECKPOINT, RANK, RANKS
from harness.trial import Trial

T = TypeVar("T")
INTERRUPTED = 130
SAVING_SHARE = 0.05  # A large replay buffer is saved less often than each iteration, to keep within this of the time.


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def _over_ranks(value: float) -> float:
    if not dist.is_initialized():
        return value
    values: list[float | None] = [None] * RANKS
    dist.all_gather_object(values, value)
    return float(torch.tensor(values).nanmean())


def _shown(values: Mapping[str, float]) -> str:
    return " ".join(f"{name}={value:.2f}" for name, value in values.items())


class Run:
    """Counts iterations, logs and saves. Under torchrun only rank 0 prints and writes.

    With ``resume`` it restores the learner, the ``buffer`` and the module ``state``. A ``command`` other than train is
    then carried out on the ``trial``, and ends the program.

    Attributes:
        frames: the environment steps so far, on all ranks, those before a resume included.
        interrupted: whether Ctrl-C was pressed.
    """

    def __init__(
        self,
        options: Options,
        learner: rlcore.Learner,
        iterations: int,
        trial: Trial | None = None,
        buffer: ReplayBuffer | None = None,
        state: torch.nn.Module | None = None,
    ) -> None:
        self.learner, self.iterations, self.trial, self.buffer, self.state = learner, iterations, trial, buffer, state
        self.folder, self.is_main, self.script = run_folder(), RANK == 0, Path(sys.argv[0]).stem
        self.rows: list[dict[str, float]] = []
        self.frames, self.interrupted, self._checked, self._next_save = 0, False, False, 0.0
        self._options, self._built = dataclasses.asdict(options), stored.coefficients(learner.loss)
        own = (self.folder / CHECKPOINT).resolve()
        source = stored.find_checkpoint(options.resume) if options.resume else None
        if int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) and own.exists():
            source = own
        if source is not None:
            self._resume(source)
        if options.command != "train":
            self._carry_out(options.command)
            sys.exit()
        self._logger = self._make_logger(options) if self.is_main else None
        self.say(f"Run folder: {self.folder}")
        if self.is_main and own.exists() and source != own:
            self.say(f"The folder held another run, which is now in {stored.set_aside(self.folder)}")
        if self.is_main:
            stored.record_options(self.folder, self._options)
        self._started = time.perf_counter() - (self.rows[-1]["seconds"] if self.rows else 0)

    @property
    def iteration(self) -> int:
        """The number of finished iterations, those before a resume included."""
        return len(self.rows)

    def say(self, message: str) -> None:
        if self.is_main:
            tqdm.write(message)
            sys.stdout.flush()

    def _resume(self, path: Path) -> None:
        extra = stored.load_with_options(self.learner, path)
        self.rows, self.frames = extra.get("rows", []), extra.get("frames", 0)
        if extra.get("options", self._options)["seed"] != self._options["seed"]:
            torch.manual_seed(self._options["seed"] + 1000 * RANK)  # Loading has restored the old seed's generator.
        if self.state is not None and "state" in extra:
            self.state.load_state_dict(extra["state"])
        news = ""
        if self.buffer is not None and self._options["command"] == "train":
            # Steps of another task, or rows of another length, must not be learnt from.
            same = ("env", "env_arguments", "sequence_length")
            if "buffer" in extra and all(extra["options"].get(name) == self._options.get(name) for name in same):
                stored.refill(self.buffer, extra["buffer"])
            news = f", with {len(self.buffer)} rows in the replay buffer"
        self.say(f"Resumed from {path} after iteration {self.iteration}{news}.")

    def _carry_out(self, command: str) -> None:
        if self.trial is None:
            raise UsageError(f"To {command}, the script must pass a Trial to its Run.")
        if command == "evaluate":
            self.say(_shown(self.trial.scores()))
        else:
            path = self.folder / (self.trial.film if command == "render" else "policy.pt2")
            (self.trial.render if command == "render" else self.trial.export)(path)
            self.say(f"Saved {path}")

    def _make_logger(self, options: Options) -> Logger | None:
        backend = options.logger.backend
        if backend in ("csv", None):
            return None
        if importlib.util.find_spec(backend) is None:
            raise UsageError(f"logger.backend is {backend}, which is not installed. Run: pip install {backend}")
        extra = {"wandb_kwargs": {"project": options.logger.project, "config": self._options}}
        return get_logger(backend, str(self.folder), self.folder.parent.name, **(extra if backend == "wandb" else {}))

    def check(self, batch: TensorDictBase) -> None:
        """Call ``loss.check`` on the first batch."""
        if not self._checked and self.is_main:
            with tqdm.external_write_mode():
                self.learner.loss.check(batch)
        self._checked = True

    def __iter__(self) -> Iterator[int]:
        """``batches`` for a loop that gets its own."""
        return self.batches(itertools.count(self.iteration))

    def batches(self, source: Iterable[T]) -> Iterator[T]:
        """Yield from ``source`` until the run is complete. The loop's body must call ``log`` once.

        Ctrl-C lets the iteration finish and saves it; a second one stops at once.
        """
        if self.iteration >= self.iterations:
            self.say(f"The run has done its {self.iterations} iterations. Ask for more to go on.")
        previous, items = signal.signal(signal.SIGINT, self._interrupt), iter(source)
        self._bar = tqdm(total=self.iterations, initial=self.iteration, disable=not self.is_main, dynamic_ncols=True)
        try:
            while self.iteration < self.iterations and not _over_ranks(float(self.interrupted)):
                yield next(items)
        finally:
            signal.signal(signal.SIGINT, previous)
            self._bar.close()
            if self.is_main:
                self._save()
                lines = {name.replace("_return", ""): (name, [self.rows]) for name in self._returns()}
                curves.draw(lines, self.folder / "learning_curve.png", self.script)
        if self.iteration < self.iterations:
            self.say(f"Interrupted. Continue with resume={self.folder}")
            sys.exit(INTERRUPTED)
        if self.is_main and self.trial is not None and self.trial.films_at_end:
            self._carry_out("render")
        self.say(f"{_shown(self._returns())} frames={self.frames}. Results are in {self.folder}")

    def _returns(self) -> dict[str, float]:
        """The latest of each."""
        kinds = ("train_return", "eval_return")
        return {name: x for row in self.rows for name, x in row.items() if name.startswith(kinds) and not math.isnan(x)}

    def _interrupt(self, *_: object) -> None:
        # torchrun passes its own Ctrl-C on to the ranks, so there the second one is no sign of impatience.
        if self.interrupted and not dist.is_initialized():
            raise KeyboardInterrupt
        self.interrupted = True

    def is_due(self, interval: int) -> bool:
        """Say whether this is one of every ``interval`` iterations, or the last, and this rank reports."""
        done = self.iteration + 1
        return self.is_main and interval > 0 and (done % interval == 0 or done == self.iterations)

    def evaluate(self, every: int) -> dict[str, float]:
        """Return the trial's scores if they are due, else nothing."""
        return self.trial.scores() if self.is_due(every) else {}

    def log(
        self, frames: int, metrics: Mapping[str, object], train_return: float = math.nan, **values: float | None
    ) -> None:
        """Finish an iteration in which this rank collected ``frames`` steps."""
        self.frames += frames * RANKS
        row = {"iteration": self.iteration + 1, "frames": self.frames, "seconds": time.perf_counter() - self._started}
        for name, value in {"train_return": train_return, **values}.items():
            if value is not None:
                row[name] = _over_ranks(value) if name.startswith("train_return") else value
        row.update({name: float(x.float().mean()) for name, x in metrics.items() if isinstance(x, torch.Tensor)})
        self.rows.append(row)
        for name, value in row.items() if self._logger is not None else ():
            if not math.isnan(value):
                self._logger.log_scalar(name, value, step=self.frames or self.iteration)
        for name in ("eval_return", "train_return"):
            if not math.isnan(row.get(name, math.nan)):
                self._bar.set_postfix_str(f"return {row[name]:.2f}", refresh=False)
        self._bar.update()
        if self.is_main and time.perf_counter() >= self._next_save:
            self._save()

    def _save(self) -> None:
        start = time.perf_counter()
        extra = {"rows": self.rows, "frames": self.frames, "script": self.script}
        extra |= {"options": self._options, "built": self._built}
        if self.buffer is not None and len(self.buffer):
            extra["buffer"] = stored.saved_buffer(self.buffer)
        if self.state is not None:
            extra["state"] = self.state.state_dict()
        self.learner.save(self.folder / CHECKPOINT, extra)
        with open(self.folder / "metrics.csv", "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(name for row in self.rows for name in row)))
            writer.writeheader()
            writer.writerows({name: value for name, value in row.items() if not math.isnan(value)} for row in self.rows)
        self._next_save = start + (time.perf_counter() - start) / SAVING_SHARE
