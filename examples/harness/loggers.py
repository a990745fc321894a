"""Sends a run's rows to TensorBoard or to Weights & Biases."""

from __future__ import annotations

import importlib
import importlib.util
import math
from collections.abc import Mapping
from pathlib import Path

from torchrl.record.loggers import get_logger

from harness.options import Logger, UsageError


def check_installed(logger: Logger) -> None:
    if logger.backend not in ("csv", None) and importlib.util.find_spec(logger.backend) is None:
        raise UsageError(
            f"logger.backend is {logger.backend}, which is not installed. Run: pip install {logger.backend}"
        )


class Board:
    """Each run is one of W&B's own, known by its ``identity``. The runs in one parent folder are a group."""

    def __init__(self, logger: Logger, folder: Path, identity: str, options: Mapping[str, object]) -> None:
        self._wandb = self._tensorboard = None
        if logger.backend == "tensorboard":
            self._tensorboard = get_logger("tensorboard", str(folder), folder.parent.name)
        elif logger.backend == "wandb":
            self._wandb = importlib.import_module("wandb").init(
                project=logger.project,
                group=folder.parent.name,
                name=f"{folder.parent.name}/{folder.name}",
                id=identity,
                resume="allow",
                dir=folder,
                config=dict(options),
            )

    def log(self, row: Mapping[str, float], step: int) -> None:
        row = {name: value for name, value in row.items() if not math.isnan(value)}
        if self._wandb is not None:
            self._wandb.log(row, step=step, commit=True)
        for name, value in row.items() if self._tensorboard is not None else ():
            self._tensorboard.log_scalar(name, value, step=step)

    def close(self) -> None:
        if self._wandb is not None:
            self._wandb.finish()
        if self._tensorboard is not None:
            self._tensorboard.experiment.close()
