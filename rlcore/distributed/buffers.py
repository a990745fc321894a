"""Keeps the networks' buffers, such as running statistics, equal on all ranks."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from rlcore.distributed import collectives
from rlcore.internals import buffers_of


def _is_averaged(layer: nn.Module) -> bool:
    """A loss's own buffers follow from statistics of all ranks. Each rank keeps its own noise."""
    return "coefficient_set" not in vars(layer) and not hasattr(type(layer), "reset_noise")


def _layers(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Unlike ``named_modules``, this finds the targets."""
    yield path, module
    for name, child in module.named_children():
        yield from _layers(child, f"{path}.{name}")


class SharedBuffers:
    """The buffers of a loss's layers, and their values when the ranks last agreed.

    A buffer may move in a call of the loss, or between two, as a normaliser does during collection.
    """

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._agreed = {name: x.detach().clone() for name, x in self._present().items()}

    def _present(self) -> dict[str, Tensor]:
        layers = [(path, one) for path, one in _layers(self._loss) if _is_averaged(one)]
        named = {f"{path}.{name}": x for path, one in layers for name, x in buffers_of(one).items() if x is not None}
        return {name: x for name, x in named.items() if x.layout is torch.strided and not x.is_complex()}

    def __len__(self) -> int:
        return len(self._agreed)

    @torch.no_grad()
    def average(self, steps: Tensor) -> None:
        """Give each buffer its mean over the ranks on which it has moved, weighted by their ``steps``."""
        buffers: list[Tensor] = []
        parts: list[Tensor] = []
        present = self._present()
        for name, agreed in self._agreed.items():
            buffer = present.get(name, agreed)
            # One that has changed its shape holds something for each row, and is the rank's own.
            buffers.append(buffer if buffer.shape == agreed.shape else agreed)
            has_moved = (buffers[-1] != agreed).any().to(steps.device)
            weight, values = steps.clamp_min(1).double() * has_moved, buffers[-1].to(steps.device).flatten()
            parts += [weight.view(1), torch.where(has_moved, values.double() * weight, 0)]
        totals = collectives.total(torch.cat(parts)).split([len(part) for part in parts])
        for buffer, agreed, weight, total in zip(
            buffers, self._agreed.values(), totals[::2], totals[1::2], strict=True
        ):
            mean = total / weight if buffer.is_floating_point() else (total / weight).round()
            is_new = (weight[0] > 0).to(buffer.device)
            agreed.copy_(torch.where(is_new, mean.view(buffer.shape).to(buffer), buffer))
            buffer.data.copy_(agreed)
