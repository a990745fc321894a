"""Merges the collectives of a graph that do not depend on each other, since each takes as long as a small update."""

from __future__ import annotations

import itertools
import operator
from typing import cast

import torch
from torch import fx

from rlcore.distributed.collectives import Summing
from rlcore.functional.host import CallOut
from rlcore.training.compiled.call_outs import Sequel
from rlcore.training.compiled.forms import Flow, Form, added, form_at

aten = torch.ops.aten


def _flat(like: Form, size: int) -> Form:
    return like._replace(shape=(size,), order=(0,))


class _Merger:
    """Holds collectives back, and all that needs their results, until one needs another's.

    Attributes:
        sizes: the number of elements in each merged collective.
    """

    def __init__(self, graph: fx.Graph, call_outs: list[CallOut]) -> None:
        self.sizes: list[int] = []
        self._graph = graph
        self._call_outs = call_outs
        self._sequel = Sequel(graph, call_outs)
        self._calls: list[fx.Node] = []
        self._held: dict[fx.Node, None] = {}
        self._unready: set[fx.Node] = set()  # The roots that held nodes make or change.
        self._in_use: set[fx.Node] = set()  # Those that they read.
        flow = Flow(graph)
        for node in list(graph.nodes):
            place = flow.places.get(node)
            read = set() if place is None else {one.root for one in flow.reads[place]}
            written = set() if place is None else set(flow.written_at(place))
            waits = bool(read & self._unready or written & self._in_use) or any(
                x in self._held for x in node.all_input_nodes
            )
            if node.op == "output" or (waits and self._is_collective(node)):
                self._release()
            if self._is_collective(node):
                self._calls.append(node)
            elif node.op == "output" or not waits:
                continue
            self._held[node] = None
            self._unready |= {node, *written}
            self._in_use |= read

    def _is_collective(self, node: fx.Node) -> bool:
        is_call = getattr(node.target, "__name__", "").startswith("call_out")
        return is_call and isinstance(self._call_outs[cast(int, node.args[2])], Summing)

    def _release(self) -> None:
        """Merge the collectives in the place of the last. What follows that keeps its order, and so its loops."""
        before = self._calls[-1]
        given = {call: cast("list[fx.Node]", call.args[0])[0] for call in self._calls}
        gone = set(given)
        with self._graph.inserting_before(before):
            for kind in dict.fromkeys(form_at(one)[1:3] for one in given.values()):
                gone |= self._merge({call: one for call, one in given.items() if form_at(one)[1:3] == kind})
        for node in itertools.takewhile(lambda one: one is not before, self._held):
            before.prepend(node)
        for node in [node for node in reversed(self._held) if node in gone]:
            self._graph.erase_node(node)
        for held in (self._calls, self._held, self._unready, self._in_use):
            held.clear()

    def _merge(self, given: dict[fx.Node, fx.Node]) -> set[fx.Node]:
        """Add one collective in the place of these, and return the nodes that took their results."""
        graph, like = self._graph, form_at(next(iter(given.values())))
        sizes = [torch.Size(form_at(one).shape).numel() for one in given.values()]
        parts = [
            added(graph, aten.reshape.default, _flat(like, n), one, [n])
            for one, n in zip(given.values(), sizes, strict=True)
        ]
        whole, start, replaced = _flat(like, sum(sizes)), 0, set[fx.Node]()
        (total,) = self._sequel.add(
            Summing(whole.packed_example()), [added(graph, aten.cat.default, whole, parts)], [whole]
        )
        self.sizes.append(sum(sizes))
        for call, size in zip(given, sizes, strict=True):
            self._call_outs[cast(int, call.args[2])] = list
            for result in [user for user in call.users if user.target is operator.getitem]:
                piece = added(graph, aten.slice.Tensor, _flat(like, size), total, 0, start, start + size)
                shaped = added(graph, aten.view.default, form_at(result), piece, form_at(result).shape)
                result.replace_all_uses_with(added(graph, aten.clone.default, form_at(result), shaped))
                replaced.add(result)
            start += size
        return replaced


def merge_collectives(graph: fx.Graph, call_outs: list[CallOut]) -> list[int]:
    """Merge them and fix their order. Return their sizes, which must be the same on all ranks."""
    return _Merger(graph, call_outs).sizes if any(isinstance(one, Summing) for one in call_outs) else []
