"""The TensorDict that a loss returns, in TorchRL's layout."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, TypeAlias, get_args

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batch.errors import check_choice
from rlcore.networks.tensordicts import of_scalars

ScalarOutputMode: TypeAlias = Literal["exclude", "non_tensor"]
_SUMMARIES = ("alpha", "entropy")


def checked_output_mode(mode: ScalarOutputMode | None) -> ScalarOutputMode | None:
    """Return a valid ``scalar_output_mode``."""
    check_choice("scalar_output_mode", mode, (None, *get_args(ScalarOutputMode)))
    return mode


def with_summaries(
    outputs: Mapping[str, Tensor], reduction: str, mode: ScalarOutputMode | None, size: torch.Size
) -> TensorDict:
    """Pack the outputs of SAC or its kin. Unreduced, they have a batch size, and so no room for a scalar."""
    if reduction != "none":
        return of_scalars(dict(outputs))
    packed = TensorDict({name: value for name, value in outputs.items() if name not in _SUMMARIES}, batch_size=size)
    for name in _SUMMARIES:
        if name in outputs and mode == "non_tensor":
            packed.set_non_tensor(name, outputs[name])
    return packed
