"""A batch for one update, which is a TensorDict only if something needs one."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.networks.tensordicts import Layout, put, put_together, take_apart


class Rows:
    """A batch, or the parts to make it of. A graph reads only its tensors.

    Attributes:
        layout, leaves: what ``take_apart`` gives. For a part of a larger batch, the layout is that one's.
    """

    def __init__(
        self, batch: TensorDictBase | None, layout: Layout | None = None, leaves: Sequence[Tensor] = ()
    ) -> None:
        self.layout = layout
        self.leaves = leaves
        self._batch = batch
        self._written: dict[Key, Tensor] = {}

    @property
    def batch(self) -> TensorDictBase:
        """The TensorDict."""
        if self._batch is None:
            assert self.layout is not None
            self._batch = put_together(self.layout, iter(self.leaves), rows=len(self.leaves[0]))
            for key, value in self._written.items():
                put(self._batch, key, value)
        return self._batch

    def write(self, key: Key, value: Tensor) -> None:
        """Replace an entry."""
        self._written.update({key: value}) if self._batch is None else put(self._batch, key, value)

    def written(self, key: Key) -> Tensor:
        """Return an entry that an update has replaced."""
        return self._written[key] if self._batch is None else self._batch.get(key)


def in_parts(batch: TensorDictBase, order: Tensor | None, size: int) -> list[Rows]:
    """Return the rows, ``size`` at a time: in this order, or as they lie. Each entry is gathered once."""
    leaves: list[Tensor] = []
    layout = take_apart(batch, leaves)
    if layout is None or not leaves or any(x.requires_grad for x in leaves):
        return [Rows(batch[rows]) for rows in (torch.arange(len(batch)) if order is None else order).split(size)]
    gathered = leaves if order is None else [x.index_select(0, order.to(x.device)) for x in leaves]
    return [Rows(None, layout, pieces) for pieces in zip(*[x.split(size) for x in gathered], strict=True)]
