"""Time in a batch: which dimension it is, and episodes of uneven length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase

from rlcore.functional.shapes import InputError, resolve_dim
from rlcore.internals import has_names

PADDING_MASK = ("collector", "mask")


def names_time(batch: TensorDictBase) -> bool:
    """Say whether a batch dimension is named "time"."""
    return has_names(batch) and "time" in batch.names


def time_dim_of(batch: TensorDictBase, chosen: int | None) -> int:
    """Return ``chosen``, else the batch dimension named "time", else the last."""
    if not batch.ndim:
        raise InputError("the batch has no batch dimension, so it has no time. Set batch_size=[..., steps].")
    if chosen is not None:
        return resolve_dim(chosen, batch.ndim)
    return int(batch.names.index("time") if names_time(batch) else batch.ndim - 1)


def ragged_error(what: str) -> InputError:
    """Return the error for episodes of different lengths that were stacked without padding."""
    return InputError(
        f"{what} is ragged: its rows differ in length. Pad the episodes with rlcore.pad_episodes(batch), which "
        "also writes their mask, or join them in time with torch.cat. Agents that differ need a group each."
    )


def is_ragged(node: Any, name: str) -> bool:
    """Say whether the members of a lazy stack disagree on the shape of an entry, or on having it."""
    if not isinstance(node, LazyStackedTensorDict):
        return False
    if any(is_ragged(member, name) for member in node.tensordicts):
        return True
    entries = [member.get(name, None) for member in node.tensordicts]
    return len({None if entry is None else getattr(entry, "shape", ()) for entry in entries}) > 1


def check_rectangular(batch: Any) -> None:
    """Refuse what is not a TensorDict with at least one step."""
    if isinstance(batch, list | tuple):
        raise ragged_error("a list of episodes")
    if not hasattr(batch, "batch_size"):
        raise InputError(f"the batch is a {type(batch).__name__}. Pass TensorDict(entries, batch_size=[...]).")
    for size in batch.batch_size:
        if size < 0:
            raise ragged_error("the batch")
        if size == 0:
            raise InputError(f"the batch is empty (batch size {list(batch.batch_size)}). Pass at least one step.")


def pad_episodes(episodes: Sequence[TensorDictBase] | TensorDictBase) -> TensorDictBase:
    """Stack episodes of different lengths into ``[episodes, longest]``, padded with zeros.

    Takes a list or a ragged stack, with time as each entry's first dimension. Writes
    ``("collector", "mask")``, which every loss and estimator reads.

    >>> episodes = [TensorDict(observation=torch.ones(steps, 7), batch_size=[steps]) for steps in (3, 1)]
    >>> pad_episodes(episodes)["collector", "mask"]
    tensor([[ True,  True,  True],
            [ True, False, False]])
    """
    rows = list(episodes.tensordicts if isinstance(episodes, LazyStackedTensorDict) else episodes)
    if not rows:
        raise InputError("pad_episodes: there are no episodes. Pass at least one.")
    rows = [row if row.ndim else row.copy().auto_batch_size_(1) for row in rows]
    if any(row.ndim != 1 for row in rows):
        sizes = [list(row.batch_size) for row in rows]
        raise InputError(f"pad_episodes: the batch sizes are {sizes}. Give each episode batch_size=[steps].")
    longest = max(len(row) for row in rows)
    padded = []
    for row in rows:
        row = row.copy()
        row.names = None
        if row.get(PADDING_MASK, None) is None:
            # A TensorDict need not name the device that its entries are on.
            device = next((x.device for x in row.values(True, True) if isinstance(x, torch.Tensor)), row.device)
            row.set(PADDING_MASK, torch.ones(len(row), dtype=torch.bool, device=device))
        padded.append(torch.cat([row, row.new_zeros(torch.Size([longest - len(row)]))]))
    batch: TensorDict = TensorDict.maybe_dense_stack(padded)
    return batch.refine_names(None, "time")
