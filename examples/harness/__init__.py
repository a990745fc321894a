"""What the examples share: options, the run folder with its logs and checkpoints, and two small tasks."""

from harness.options import Options, UsageError, launch, option
from harness.run import Run, episode_return, evaluate

__all__ = ["Options", "Run", "UsageError", "episode_return", "evaluate", "launch", "option"]
