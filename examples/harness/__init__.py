"""What the examples share: options, the command line, the run folder, evaluation, and some networks."""

import os
import sys

# Under an ASCII locale Python cannot name a file that has other letters. This comes before the slow imports.
if sys.getfilesystemencoding() == "ascii":
    os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])

from harness.command_line import launch
from harness.options import Options, UsageError, option
from harness.run import Goal, Run
from harness.trial import Trial, episode_return

__all__ = ["Goal", "Options", "Run", "Trial", "UsageError", "episode_return", "launch", "option"]
