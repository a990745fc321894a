"""Tells that two tensors on a device are equal from how they were made, since a look would make the host wait."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

from rlcore.batch.transitions import Transitions
from rlcore.functional.host import is_readable

# For each tensor that was noted, its version then and how it was made.
_NOTED = WeakIdKeyDictionary()


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def origin(x: Tensor) -> Hashable:
    """Return a name that only equal tensors have in common."""
    if x.layout is not torch.strided or x.is_nested:
        return _version(x), WeakIdRef(x)
    base = x if x._base is None else x._base
    version, made = _NOTED.get(base, (None, None))
    memory = made if version == _version(base) else (_version(base), WeakIdRef(base))
    return memory, x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()


def noted(made: Tensor, how: str, *sources: Tensor) -> Tensor:
    """Return ``made``, having noted that it is what ``how`` gives for these sources. A view needs no note."""
    if not (is_readable(made) or torch.compiler.is_compiling() or made is sources[0] or made._base is not None):
        _NOTED[made] = (_version(made), (how, *map(origin, sources)))
    return made


def note_blanked_inputs(step: Transitions) -> None:
    """Note the current inputs in which only padding was blanked. Each loss makes its own copies of those."""
    real = step.masks.real
    if real is None or is_readable(real) or torch.compiler.is_compiling():
        return
    if step.masks.doubtful is not None or step.mask is not step.masks.counted:  # More than padding was replaced.
        return
    for key, x in step.inputs.known[False].items():
        if isinstance(x, Tensor) and key not in step.inputs.irregular and not _version(x) and x not in _NOTED:
            noted(x, "blanked", step.entries.for_network(key, False), real)
