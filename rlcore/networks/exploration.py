"""Sets the exploration mode for the length of a call."""

from __future__ import annotations

import contextlib
import threading
import warnings

import torch
from tensordict.nn import InteractionType, set_interaction_type

from rlcore.versions import MODES_BY_THREAD


def interaction(mode: InteractionType) -> contextlib.AbstractContextManager[None]:
    """Set the exploration mode for this thread alone: a collector beside it goes on exploring."""
    context: contextlib.AbstractContextManager[None]
    if MODES_BY_THREAD.is_present:
        context = set_interaction_type(mode, thread_local=True)
        return context
    if not torch.compiler.is_compiling() and threading.active_count() > 1:
        warnings.warn(
            "rlcore: with this tensordict all threads have one exploration mode, which a loss sets. If another thread "
            f"is acting, install {MODES_BY_THREAD.needs} or later, or collect in another process.",
            stacklevel=1,
        )
    context = set_interaction_type(mode)
    return context
