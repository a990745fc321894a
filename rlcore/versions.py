"""What the installed torch, tensordict and torchrl can do. Each difference between versions is asked about here."""

from __future__ import annotations

import inspect
from dataclasses import dataclass

import torch
import torchrl.modules
from tensordict import TensorDict
from tensordict.nn import set_interaction_type


@dataclass(frozen=True)
class Feature:
    """Something that older versions lack. ``needs`` names a version that has it, for messages."""

    is_present: bool
    needs: str


# It leans on torch's tracing machinery as a whole, so no single name tells.
COMPILED_STEP = Feature(torch.__version__ >= "2.13.0a0", "torch 2.13")
MODES_BY_THREAD = Feature(
    "thread_local" in inspect.signature(set_interaction_type.__init__).parameters, "tensordict 0.15"
)
NORMALIZER_SCALE = Feature(hasattr(getattr(torchrl.modules, "ValueNorm", None), "scale"), "torchrl 0.14")
PLAIN_STATE_DICT = Feature("__batch_size" not in TensorDict().state_dict(), "tensordict 0.12")
