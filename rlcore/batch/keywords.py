"""Calls with tensors as keywords, such as ``next_reward=``, in place of a TensorDict."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensordict import TensorDict

from rlcore.batch.errors import nearest
from rlcore.batch.keys import Key, parts


def batch_from_keywords(owner: str, tensors: Mapping[str, Any], known: Sequence[Key]) -> TensorDict:
    """Build a batch from keywords, each a key's parts joined by underscores."""
    keys = {"_".join(parts(key)): key for key in reversed(known)}
    for name in tensors:
        if name not in keys:
            raise TypeError(f"{owner}: {name!r} is not an entry that it reads. {nearest(name, keys)}")
    entries = {keys[name]: value for name, value in tensors.items() if value is not None}
    if not entries:
        raise TypeError(f"{owner}: pass a TensorDict, or its entries as keywords.")
    # The batch is what all entries share, less a last dimension that every one of them could use as features.
    shapes = [value.shape for value in entries.values()]
    shared = 0
    while all(len(shape) > shared and shape[shared] == shapes[0][shared] for shape in shapes):
        shared += 1
    if shared > 1 and (shapes[0][shared - 1] == 1 or all(len(shape) == shared for shape in shapes)):
        shared -= 1
    return TensorDict(entries, batch_size=shapes[0][:shared])
