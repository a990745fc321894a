"""Keeps tensors that half precision would ruin, such as wide bins, out of it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def sparing(convert: Callable[[Tensor], Tensor], *kept: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the conversion of ``Module.to``, except that it moves these tensors and never halves their precision."""

    def converted(x: Tensor) -> Tensor:
        result = convert(x)
        is_spared = result.element_size() < x.element_size() and any(x is one for one in kept)
        return x.to(result.device, torch.float32) if is_spared else result

    return converted
