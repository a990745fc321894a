"""Joins the gradients of a tensor's pieces, where autograd adds up a whole tensor of zeros for each.

A network's own loop over ``x[:, t]`` leaves such a sum. Its terms all differ, so it could not be rolled up.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple, cast

import torch
from torch import fx

from rlcore.training.compiled.forms import Flow, Form, form_at
from rlcore.training.compiled.repeats import FEWEST_ROUNDS

aten = torch.ops.aten


class _Term(NamedTuple):
    """One piece's gradient, its place along ``dim``, and the node that adds it."""

    start: int
    stop: int
    dim: int
    piece: fx.Node
    sum: fx.Node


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


def _sums(graph: fx.Graph) -> list[list[_Term]]:
    """Return the terms of each long sum of pieces."""
    ending_at: dict[object, list[_Term]] = {}
    for term in filter(None, map(_term, graph.find_nodes(op="call_function", target=aten.add.Tensor))):
        before = cast(fx.Node, term.sum.args[0])
        goes_on = before in ending_at and len(before.users) == 1 and ending_at[before][0].dim == term.dim
        ending_at[term.sum] = ending_at.pop(before) if goes_on else []
        ending_at[term.sum].append(term)
    return [terms for terms in ending_at.values() if len(terms) >= FEWEST_ROUNDS]


def _sized(form: Form, dim: int, size: int) -> Form:
    return form._replace(shape=(*form.shape[:dim], size, *form.shape[dim + 1 :]))


def _join(graph: fx.Graph, terms: list[_Term]) -> None:
    last, dim, form = terms[-1].sum, terms[0].dim, form_at(terms[-1].sum)

    def add(op: torch._ops.OpOverload, size: int, *args: fx.node.Argument, **kwargs: fx.node.Argument) -> fx.Node:
        node = graph.call_function(op, args, kwargs)
        node.meta["form"] = _sized(form, dim, size)._replace(order=tuple(range(len(form.shape))))
        return node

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


def join_pieces(graph: fx.Graph) -> None:
    """Replace each long sum of pieces by one ``cat``."""
    if sums := _sums(graph):
        flow = Flow(graph)
        for terms in [terms for terms in sums if _can_join(flow, terms)]:
            _join(graph, terms)
