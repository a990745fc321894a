"""What the modules are built from."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Device = torch.device | str | None


def mlp(inputs: int, outputs: int, widths: Sequence[int], device: Device) -> nn.Sequential:
    """Return linear layers with a ReLU after each hidden one."""
    sizes = [inputs, *widths]
    hidden = [x for pair in zip(sizes, widths, strict=False) for x in (nn.Linear(*pair, device=device), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(sizes[-1], outputs, device=device))


def flattened(owner: nn.Module, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    """Join the last dimensions of an input, which must have this shape."""
    if x.shape[x.ndim - len(shape) :] != tuple(shape):
        raise ValueError(f"{type(owner).__name__}: {name} has shape {list(x.shape)}. It must end in {list(shape)}.")
    return x.flatten(-len(shape))
