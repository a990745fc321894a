"""oneDNN's LSTM layer for a graph, as operators that a compiler does not look into.

The layer keeps what its backward pass needs only in grad mode. That pass ignores strides, and returns one tensor for
both biases, neither of which a compiler knows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

_LAYER, _BACKWARD = torch.ops.aten.mkldnn_rnn_layer.default, torch.ops.aten.mkldnn_rnn_layer_backward.default


def _forward(*args: Any) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        return tuple(_LAYER(*[x.detach() if isinstance(x, Tensor) else x for x in args[:-1]]))


def _forward_shapes(*args: Any) -> tuple[Tensor, ...]:
    return (*_LAYER(*args[:-1])[:3], args[0].new_empty(args[-1], dtype=torch.uint8))


def _backward(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in _BACKWARD(*args))


def _backward_shapes(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in _BACKWARD(*args))


def _schema_of(op: OpOverload) -> str:
    return str(op._schema).removeprefix(op._schema.name)


_WITH_SIZE = _schema_of(_LAYER).replace(") ->", ", int workspace_size) ->")
torch.library.custom_op("rlcore::lstm", _forward, mutates_args=(), schema=_WITH_SIZE).register_fake(_forward_shapes)
_registered = torch.library.custom_op("rlcore::lstm_backward", _backward, mutates_args=(), schema=_schema_of(_BACKWARD))
_registered.register_fake(_backward_shapes)


def make_opaque(node: fx.Node, result: Any) -> None:
    """Make a node that is one of the layer's passes call the operator here. ``result`` is what it gave."""
    if node.target is _LAYER and result[3] is not None:
        node.target = torch.ops.rlcore.lstm.default
        node.args = (*node.args, result[3].numel())
    elif node.target is _BACKWARD:
        node.target = torch.ops.rlcore.lstm_backward.default


def as_cells(
    x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return what ``torch.lstm`` gives on one step, from plain operators; ``None`` for any other call.

    The fused layer prepares its weights in each call, which takes many times as long as one step.
    """
    if isinstance(state, Tensor):  # A packed sequence.
        return None
    has_biases, layers, dropout, is_training, is_bidirectional, batch_first = options
    count = 4 if has_biases else 2
    if x.shape[batch_first] != 1 or is_bidirectional or (dropout and is_training) or len(weights) != count * layers:
        return None
    x, states = x.squeeze(int(batch_first)), []
    for layer, before in enumerate(zip(*state, strict=True)):
        states.append(torch.lstm_cell(x, before, *weights[layer * count : (layer + 1) * count]))
        x = states[-1][0]
    return x.unsqueeze(int(batch_first)), torch.stack([h for h, _ in states]), torch.stack([c for _, c in states])
