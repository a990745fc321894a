"""Makes TensorDicts and takes them apart, without the checks that cannot fail."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import torch
from tensordict import NonTensorData, TensorDict, TensorDictBase
from torch import Tensor

from rlcore.batch.entries import replace_entry
from rlcore.batch.keys import Key
from rlcore.internals import dimension_names, entries_of, unchecked_tensordict

# All of a TensorDict but its tensors: size, dimension names, device, and for each entry its name and what it holds.
Layout: TypeAlias = tuple[torch.Size, tuple[str | None, ...] | None, torch.device | None, tuple["_Entry", ...]]
_Entry: TypeAlias = str | tuple[str, Layout] | tuple[str, None, str | int | float | None]
_NO_BATCH = torch.Size([])


def of_scalars(entries: dict[str, Tensor]) -> TensorDict:
    """Return a TensorDict with no batch dimension, which takes entries of any shape."""
    is_plain = not torch.compiler.is_compiling()
    if is_plain and all(type(name) is str and isinstance(value, Tensor) for name, value in entries.items()):
        return unchecked_tensordict(dict(entries), _NO_BATCH)
    return TensorDict(entries, batch_size=[])


def take_apart(data: TensorDictBase, leaves: list[Tensor]) -> Layout | None:
    """Append the tensors to ``leaves`` and return the rest; ``None`` unless it holds only dense tensors and labels."""
    if type(data) is not TensorDict:
        return None
    entries: list[_Entry] = []
    for name, value in entries_of(data).items():
        if isinstance(value, Tensor):
            if value.is_nested or value.layout is not torch.strided:
                return None
            leaves.append(value)
            entries.append(name)
        elif type(value) is NonTensorData and isinstance(value.data, str | int | float | None):
            entries.append((name, None, value.data))
        else:
            inner = take_apart(value, leaves)
            if inner is None:
                return None
            entries.append((name, inner))
    return data.batch_size, dimension_names(data), data.device, tuple(entries)


def put_together(layout: Layout, leaves: Iterator[Tensor], rows: int | None = None) -> TensorDict:
    """Undo ``take_apart``, with other tensors. ``rows`` is their first dimension, if that differs."""
    size, names, device, entries = layout
    size = size if rows is None else torch.Size([rows, *size[1:]])
    held: dict[str, object] = {}
    for entry in entries:
        if isinstance(entry, str):
            held[entry] = next(leaves)
        elif len(entry) == 2:
            held[entry[0]] = put_together(entry[1], leaves, rows)
        else:
            held[entry[0]] = NonTensorData(entry[2], batch_size=size, device=device)
    return unchecked_tensordict(held, size, device, list(names) if names else None)


def put(data: TensorDictBase, key: Key, value: Tensor) -> None:
    """``replace_entry``, for a value that is known to fit."""
    if type(key) is str and type(data) is TensorDict and not data.is_locked:
        entries_of(data)[key] = value
    else:
        replace_entry(data, key, value)
