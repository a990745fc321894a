"""Makes a TensorDict without the checks that cannot fail."""

from __future__ import annotations

import torch
from tensordict import TensorDict
from torch import Tensor

_NO_BATCH = torch.Size([])


def of_scalars(entries: dict[str, Tensor]) -> TensorDict:
    """Return a TensorDict with no batch dimension, which takes entries of any shape."""
    is_plain = not torch.compiler.is_compiling() and hasattr(TensorDict, "_new_unsafe")
    if is_plain and all(type(name) is str and isinstance(value, Tensor) for name, value in entries.items()):
        packed: TensorDict = TensorDict._new_unsafe(entries, batch_size=_NO_BATCH)  # type: ignore[arg-type]
        return packed
    return TensorDict(entries, batch_size=[])
