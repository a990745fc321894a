"""What a recorded graph knows about its tensors, and which of them are views of which."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.fx.node import Argument

aten = torch.ops.aten
_PARTS = (aten.unbind.int, aten.split.Tensor, aten.split_with_sizes.default)


class Form(NamedTuple):
    """A tensor but for its values. ``order`` lists its dimensions as they lie in memory, the outermost first."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]

    @property
    def packed_shape(self) -> list[int]:
        """The shape of the contiguous tensor that has its memory's order."""
        return [self.shape[dim] for dim in self.order]

    def packed_example(self) -> Tensor:
        """Return such a tensor."""
        return torch.empty(self.packed_shape, dtype=self.dtype, device=self.device)


@functools.lru_cache(4096)
def _form(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Form:
    telling = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    ordered = iter(sorted(telling, key=lambda dim: -strides[dim]))
    return Form(tuple(shape), dtype, device, tuple(next(ordered) if d in telling else d for d in range(len(shape))))


def form_of(tensor: Tensor) -> Form:
    """Describe a dense tensor."""
    return _form(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def form_at(node: fx.Node) -> Form:
    """Return the form of the tensor that a node gave when it was recorded."""
    return cast(Form, node.meta["form"])


def added(graph: fx.Graph, op: OpOverload, form: Form, *args: Argument, **kwargs: Argument) -> fx.Node:
    """Add a node whose result has this form."""
    node = graph.call_function(op, args, kwargs)
    node.meta["form"] = form
    return node


def packed(node: fx.Node, form: Form, leading: int = 0) -> fx.Node:
    """Add a contiguous copy in the memory's order. Tensors pass between graphs like that, so no stride can differ."""
    order = [*range(leading), *[dim + leading for dim in form.order]]
    ordered = node if order == sorted(order) else node.graph.call_function(aten.permute.default, (node, order))
    return node.graph.call_function(aten.clone.default, (ordered,), {"memory_format": torch.contiguous_format})


def unpacked(node: fx.Node, form: Form, leading: int = 0) -> fx.Node:
    """Undo ``packed``."""
    order = [*range(leading), *[form.order.index(dim) + leading for dim in range(len(form.order))]]
    return node if order == sorted(order) else node.graph.call_function(aten.permute.default, (node, order))


def frozen(argument: object) -> Hashable:
    """Return what is equal for two arguments that differ at most in their tensors."""
    if type(argument) is fx.Node:
        return fx.Node
    if isinstance(argument, (list, tuple)):
        return tuple(map(frozen, argument))
    if isinstance(argument, dict):
        return tuple([(name, frozen(one)) for name, one in argument.items()])
    return type(argument), argument


class View(NamedTuple):
    """One view operator and the form of its result. If it takes a piece, ``args`` are dimension, start and length."""

    op: Callable[..., Tensor]
    args: tuple[Argument, ...]
    kwargs: dict[str, Argument]
    form: Form

    @property
    def is_piece(self) -> bool:
        """Whether it takes some positions along one dimension."""
        return self.op is aten.select.int or self.op is aten.narrow.default


class Operand(NamedTuple):
    """A tensor as a series of views of the result that owns its memory.

    Attributes:
        kind: equal for two whose roots have one form, and whose views differ at most in where their pieces start.
        starts: those starts, and 0 for each other view.
    """

    root: fx.Node
    views: tuple[View, ...]
    kind: int
    starts: tuple[int, ...]


def _piece(source: fx.Node, dim: int, start: int | None, form: Form) -> View:
    shape = form_at(source).shape
    dim, start = dim % len(shape), slice(start, None).indices(shape[dim])[0]
    if len(form.shape) < len(shape):
        return View(aten.select.int, (dim, start), {}, form)
    return View(aten.narrow.default, (dim, start, form.shape[dim]), {}, form)


def _argument(node: fx.Node, index: int, default: int) -> int:
    return cast(int, node.args[index]) if index < len(node.args) else default


def _as_view(node: fx.Node) -> tuple[fx.Node, View] | None:
    """Return the node that this one is a view of, and how."""
    source = cast(fx.Node, node.args[0]) if node.args else node
    if node.target is operator.getitem and source.target in _PARTS:
        whole, index = cast(fx.Node, source.args[0]), _argument(node, 1, 0)
        if source.target is aten.unbind.int:
            return whole, _piece(whole, _argument(source, 1, 0), index, form_at(node))
        sizes = cast("int | Sequence[int]", source.args[1])
        start = sizes * index if isinstance(sizes, int) else sum(sizes[:index])
        return whole, _piece(whole, _argument(source, 2, 0), start, form_at(node))
    if not (isinstance(node.target, OpOverload) and node.target.is_view):
        return None
    if node.target is aten.select.int or (node.target is aten.slice.Tensor and _argument(node, 4, 1) == 1):
        return source, _piece(source, _argument(node, 1, 0), _argument(node, 2, 0), form_at(node))
    return source, View(node.target, node.args[1:], node.kwargs, form_at(node))


class Flow:
    """A graph as the steps that compute. A view is no step, since it makes no difference when it is taken.

    Attributes:
        steps: the nodes that compute, in order, and then the output.
        reads: the operands of each step, in the order of its arguments.
        places: where each step is among them.
        last_writes: for a root that some step writes into, the place of the last such step.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.operands: dict[fx.Node, Operand] = {}
        self.steps: list[fx.Node] = []
        self.reads: list[list[Operand]] = []
        self.last_writes: dict[fx.Node, int] = {}
        self._kinds: dict[object, int] = {}
        for node in graph.nodes:
            if node.target not in _PARTS:
                self._add(node)
        self.places = {node: place for place, node in enumerate(self.steps)}

    def _kind(self, description: object) -> int:
        return self._kinds.setdefault(description, len(self._kinds))

    def _add(self, node: fx.Node) -> None:
        if (found := _as_view(node)) is not None:
            (root, views, kind, starts), view = self.operands[found[0]], found[1]
            how = (view.args[0], view.form) if view.is_piece else (view.op, frozen((view.args, view.kwargs)))
            start = cast(int, view.args[1]) if view.is_piece else 0
            # as_strided names places in memory, so it is like no other.
            kind = self._kind((kind, how, view.op is aten.as_strided.default and node))
            self.operands[node] = Operand(root, (*views, view), kind, (*starts, start))
            return
        self.operands[node] = Operand(node, (), self._kind(node.meta.get("form")), ())
        if node.op != "placeholder":
            read: list[Operand] = []
            fx.map_arg((node.args, node.kwargs), lambda one: read.append(self.operands[one]))
            for at in node.meta.get("writes", ()):
                self.last_writes[read[at].root] = len(self.steps)
            self.steps.append(node)
            self.reads.append(read)

    def written_at(self, place: int) -> list[fx.Node]:
        """Return the roots that a step writes into."""
        return [self.reads[place][at].root for at in self.steps[place].meta.get("writes", ())]


def viewed(node: fx.Node, views: Sequence[View]) -> fx.Node:
    """Add these views of a node to its graph."""
    for view in views:
        node = node.graph.call_function(view.op, (node, *view.args), view.kwargs)
    return node
