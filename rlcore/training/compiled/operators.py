"""What the recorder must know about torch's operators."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

aten = torch.ops.aten
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)  # They write, and do not say so.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
FILLS = (aten.normal_, aten.uniform_, aten.bernoulli_, aten.exponential_, aten.random_, aten.cauchy_, aten.geometric_)
WRITABLE = (
    Tensor,
    type(None),
    int,
    float,
    complex,
    str,
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Generator,
)
RESHAPES = {
    aten.squeeze_.default: aten.squeeze.default,
    aten.squeeze_.dim: aten.squeeze.dim,
    aten.squeeze_.dims: aten.squeeze.dims,
    aten.unsqueeze_.default: aten.unsqueeze.default,
    aten.transpose_.default: aten.transpose.int,
    aten.t_.default: aten.t.default,
    aten.detach_.default: aten.detach.default,
}
LIKES = (aten.randn_like, aten.rand_like, aten.randint_like)


def flat(values: Iterable[object]) -> list[object]:
    """Return an operator's arguments or results, with their lists opened."""
    return [x for one in values for x in (one if isinstance(one, (list, tuple)) else (one,))]


def tensors_in(*values: object) -> list[Tensor]:
    """Return the tensors among arguments or results."""
    return [x for x in flat(values) if isinstance(x, Tensor)]


class Traits(NamedTuple):
    """What an operator's schema and tags say. ``writes`` has the place and name of each argument that it changes."""

    writes: list[tuple[int, str]]
    aliases: bool
    draws: bool
    reshapes: bool
    reads_values: bool


@functools.cache
def traits_of(op: OpOverload) -> Traits:
    """Read them, once for each operator."""
    shapes_by_values = torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket not in INDEXING
    return Traits(
        [(i, one.name) for i, one in enumerate(op._schema.arguments) if one.alias_info and one.alias_info.is_write],
        any(one.alias_info is not None for one in op._schema.returns),
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.inplace_view in op.tags,
        torch.Tag.data_dependent_output in op.tags or shapes_by_values,
    )


def written_by(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """Return the tensors that this call changes."""
    if op.overloadpacket in _BATCH_NORMS:
        return tensors_in(*args[3:5]) if args[5] else []
    writes = traits_of(op).writes
    return tensors_in(*[args[i] if i < len(args) else kwargs.get(name) for i, name in writes]) if writes else []
