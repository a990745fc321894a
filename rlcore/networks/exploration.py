"""Sets the exploration mode for the length of a call."""

from __future__ import annotations

import contextlib
import sys
import threading
import traceback
import warnings

import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlcore.versions import MODES_BY_THREAD

_ACTING = ("torchrl.collectors", "torchrl.envs.common", "tensordict.nn")


def _another_thread_acts() -> bool:
    """Say whether another thread is inside a collector, an environment or a TensorDict module."""
    return threading.active_count() > 1 and any(
        str(frame.f_globals.get("__name__")).startswith(_ACTING)
        for thread, innermost in sys._current_frames().items()
        if thread != threading.get_ident()
        for frame, _ in traceback.walk_stack(innermost)
    )


def interaction(mode: InteractionType) -> contextlib.AbstractContextManager[None]:
    """Set the exploration mode for this thread alone: a collector beside it goes on exploring."""
    context: contextlib.AbstractContextManager[None]
    if MODES_BY_THREAD.is_present:
        context = set_interaction_type(mode, thread_local=True)
        return context
    if not torch.compiler.is_compiling() and _another_thread_acts():
        warnings.warn(
            "rlcore: another thread is acting, and with this tensordict all threads have one exploration mode, which "
            f"a loss sets. Install {MODES_BY_THREAD.needs} or later, or collect in another process.",
            stacklevel=1,
        )
    context = set_interaction_type(mode)
    return context
