"""Rewrites the long sums of gradients that autograd leaves behind a loop.

- For each ``x[:, t]`` it adds a whole tensor of zeros with one piece in it. Those terms all differ, so they could not
  be rolled up. They become one ``cat``.
- For each use of a weight it adds a product of that weight's size. They become one product.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import fx

from rlcore.training.compiled.forms import Flow, Form, added, form_at
from rlcore.training.compiled.repeats import FEWEST_ROUNDS

aten = torch.ops.aten


class _Term(NamedTuple):
    """One piece's gradient, its place along ``dim``, and the node that adds it."""

    start: int
    stop: int
    dim: int
    piece: fx.Node
    sum: fx.Node

    @property
    def kind(self) -> object:
        return self.dim


def _term(node: fx.Node) -> _Term | None:
    before, spread = node.args
    if node.kwargs or not (isinstance(before, fx.Node) and isinstance(spread, fx.Node)):
        return None
    is_slice = spread.target is aten.slice_backward.default and spread.args[5] == 1
    if not (is_slice or spread.target is aten.select_backward.default) or len(spread.users) > 1:
        return None
    if not form_at(before)[:3] == form_at(spread)[:3] == form_at(node)[:3]:
        return None
    piece, shape = cast(fx.Node, spread.args[0]), form_at(node).shape
    dim = cast(int, spread.args[2]) % len(shape)
    start = slice(spread.args[3], None).indices(shape[dim])[0]
    return _Term(start, start + (form_at(piece).shape[dim] if is_slice else 1), dim, piece, node)


class _Product(NamedTuple):
    """A matrix product, the transposes after it, and the node that adds it."""

    nodes: list[fx.Node]
    sum: fx.Node

    @property
    def kind(self) -> object:
        return len(self.nodes), form_at(self.nodes[0]).shape


def _product(node: fx.Node) -> _Product | None:
    """Return the term of a node that adds a product whose factors are small beside it, as those of a few rows are."""
    before, *nodes = node.args
    while isinstance(nodes[0], fx.Node) and nodes[0].target is aten.t.default:
        nodes.insert(0, nodes[0].args[0])
    found = [one for one in nodes if isinstance(one, fx.Node) and len(one.users) == 1]
    if node.kwargs or found != nodes or found[0].target is not aten.mm.default or not isinstance(before, fx.Node):
        return None
    (rows, columns), inner = form_at(found[0]).shape, form_at(cast(fx.Node, found[0].args[0])).shape[1]
    is_alike = form_at(before)[:3] == form_at(found[-1])[:3]
    return _Product(found, node) if is_alike and 2 * inner * (rows + columns) < rows * columns else None


def _multiply_once(graph: fx.Graph, terms: list[_Product]) -> None:
    def add(
        op: torch._ops.OpOverload, shape: tuple[int, ...], *args: fx.node.Argument, **kwargs: fx.node.Argument
    ) -> fx.Node:
        return added(
            graph,
            op,
            form_at(terms[0].sum)._replace(shape=shape, order=(1, 0) if op is aten.t.default else (0, 1)),
            *args,
            **kwargs,
        )

    def transposed(node: fx.Node) -> fx.Node:
        return add(aten.t.default, form_at(node).shape[::-1], node)

    sides: list[list[fx.Node]] = [[], []]
    for term in terms:
        left, right = cast("tuple[fx.Node, fx.Node]", term.nodes[0].args)
        with graph.inserting_before(term.nodes[0]):
            for side, factor in zip(sides, (transposed(left), right), strict=True):
                side.append(
                    add(aten.clone.default, form_at(factor).shape, factor, memory_format=torch.contiguous_format)
                )
    product, inner = terms[-1].nodes[0], sum(form_at(one).shape[0] for one in sides[0])
    with graph.inserting_before(product):
        left, right = (add(aten.cat.default, (inner, form_at(side[0]).shape[1]), side) for side in sides)
        product.args, product.meta["given"] = (transposed(left), right), []
    terms[-1].sum.args = (terms[0].sum.args[0], terms[-1].sum.args[1])
    for term in terms[-2::-1]:
        for node in (term.sum, *term.nodes[::-1]):
            graph.erase_node(node)


T = TypeVar("T", _Term, _Product)


def _sums(graph: fx.Graph, as_term: Callable[[fx.Node], T | None]) -> list[list[T]]:
    """Return the terms of each long sum of one kind."""
    ending_at: dict[object, list[T]] = {}
    for term in filter(None, map(as_term, graph.find_nodes(op="call_function", target=aten.add.Tensor))):
        before = cast(fx.Node, term.sum.args[0])
        goes_on = before in ending_at and len(before.users) == 1 and ending_at[before][0].kind == term.kind
        ending_at[term.sum] = ending_at.pop(before) if goes_on else []
        ending_at[term.sum].append(term)
    return [terms for terms in ending_at.values() if len(terms) >= FEWEST_ROUNDS]


def _sized(form: Form, dim: int, size: int) -> Form:
    return form._replace(shape=(*form.shape[:dim], size, *form.shape[dim + 1 :]))


def _join(graph: fx.Graph, terms: list[_Term]) -> None:
    last, dim, form = terms[-1].sum, terms[0].dim, form_at(terms[-1].sum)

    def add(op: torch._ops.OpOverload, size: int, *args: fx.node.Argument, **kwargs: fx.node.Argument) -> fx.Node:
        return added(graph, op, _sized(form, dim, size)._replace(order=tuple(range(len(form.shape)))), *args, **kwargs)

    pieces: dict[tuple[int, int], fx.Node] = {}
    for start, stop, _, piece, node in terms:
        with graph.inserting_before(node):
            if len(form_at(piece).shape) < len(form.shape):
                piece = add(aten.unsqueeze.default, 1, piece, dim)
            if (start, stop) in pieces:
                both = add(aten.add.Tensor, stop - start, pieces[start, stop], piece)
                piece = add(aten.clone.default, stop - start, both, memory_format=torch.contiguous_format)
            pieces[start, stop] = piece
    with graph.inserting_before(last):
        edges = sorted({0, form.shape[dim], *itertools.chain(*pieces)})
        filled = [
            pieces.get((a, b))
            or add(aten.zeros.default, b - a, _sized(form, dim, b - a).shape, dtype=form.dtype, device=form.device)
            for a, b in itertools.pairwise(edges)
        ]
        joined = add(aten.cat.default, form.shape[dim], filled, dim)
    spreads = [cast(fx.Node, term.sum.args[1]) for term in terms]
    last.args = (terms[0].sum.args[0], joined)
    for node in [term.sum for term in terms[-2::-1]] + spreads:
        graph.erase_node(node)


def _can_join(flow: Flow, terms: list[_Term]) -> bool:
    """Say whether the pieces do not overlap, and nothing that is added up changes once the sum has begun."""
    places = sorted({(term.start, term.stop) for term in terms})
    added = [cast(fx.Node, one) for term in terms for one in (term.piece, *term.sum.args)]
    begin = flow.places[cast(fx.Node, terms[0].sum.args[1])]
    return all(first[0] < first[1] <= second[0] < second[1] for first, second in itertools.pairwise(places)) and all(
        flow.last_writes.get(flow.operands[node].root, -1) < begin for node in added
    )


def shorten_sums(graph: fx.Graph) -> None:
    """Rewrite each long sum of pieces or of products."""
    pieces, products = _sums(graph, _term), _sums(graph, _product)
    if not (pieces or products):
        return
    flow = Flow(graph)
    pieces = [terms for terms in pieces if _can_join(flow, terms)]
    firsts = [flow.operands[cast(fx.Node, terms[0].sum.args[0])].root for terms in products]
    products = [terms for terms, first in zip(products, firsts, strict=True) if first not in flow.last_writes]
    for terms in pieces:
        _join(graph, terms)
    for factors in products:
        _multiply_once(graph, factors)
