"""Rolls the repeats of a recorded graph up into loops, so that each body is compiled once however long they are.

Results pass from round to round, and from a forward loop to its backward loop, through a list of registers. The rest
of the graph sees a loop as one call.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx, nn

from rlcore.functional.host import CallOut
from rlcore.training.compiled.call_outs import Sequel
from rlcore.training.compiled.forms import Flow, Form, Operand, form_at, packed, unpacked, viewed
from rlcore.training.compiled.inductor import Body
from rlcore.training.compiled.repeats import Repeat, repeats_in
from rlcore.training.compiled.sums import shorten_sums

aten = torch.ops.aten


class _Round(NamedTuple):
    reads: list[int]
    writes: slice
    frees: list[int]


@dataclass(eq=False)
class Loop:
    """One loop, as its graph calls it.

    Attributes:
        module, forms: the body, and the forms of its inputs.
        run: does the body: by its operators, until compiled code is put here.
        taken, returned: the register of each tensor that the loop is given or returns; for a stack, a list of them.
    """

    module: fx.GraphModule
    forms: list[Form]
    run: Body
    registers: list[Tensor | None]
    taken: list[int | list[int]]
    rounds: list[_Round]
    returned: list[int | list[int]]
    frees: list[int] = field(default_factory=list)

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        registers, held, run = self.registers, cast("list[Tensor]", self.registers), self.run
        for where, tensor in zip(self.taken, map(Tensor.contiguous, given), strict=True):
            for register, one in [(where, tensor)] if isinstance(where, int) else zip(where, tensor, strict=True):
                registers[register] = one
        for reads, writes, frees in self.rounds:
            registers[writes] = run([held[register] for register in reads])
            for register in frees:
                registers[register] = None
        # They are copies, since compiled code reuses the memory of what it is given.
        results = [
            held[at].clone() if isinstance(at, int) else torch.stack([held[i] for i in at]) for at in self.returned
        ]
        for register in self.frees:
            registers[register] = None
        return results


def _free_after_last_use(loops: Sequence[Loop]) -> None:
    def flat(places: Sequence[int | list[int]]) -> list[int]:
        return [one for at in places for one in ([at] if isinstance(at, int) else at)]

    last: dict[int, list[int]] = {}
    for loop in loops:
        for reads, writes, frees in loop.rounds:
            last.update(dict.fromkeys([*reads, *range(writes.start, writes.stop)], frees))
        last.update(dict.fromkeys(flat(loop.returned), loop.frees))
    for register, frees in last.items():
        frees.append(register)


class _Source(NamedTuple):
    """Where a result comes from: the loop, the round, and the step within the round."""

    repeat: Repeat
    round: int
    step: int


def _copied(node: fx.Node, graph: fx.Graph, operands: Sequence[fx.Node]) -> fx.Node:
    given = iter(operands)
    return graph.node_copy(node, lambda _: next(given))


def _form(operand: Operand) -> Form:
    return operand.views[-1].form if operand.views else form_at(operand.root)


class _Body:
    """A loop's body while it is written.

    Attributes:
        forms, reads: for each input, its form and its register in each round.
        taken: what the rest of the graph gives the loop, and the registers that it goes to.
    """

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self.steps: list[fx.Node] = []
        self.inputs: dict[Hashable, fx.Node] = {}
        self.forms: list[Form] = []
        self.reads: list[list[int]] = []
        self.taken: dict[Hashable, tuple[fx.Node, int | list[int]]] = {}

    def add_input(self, name: Hashable, form: Form, registers: list[int]) -> None:
        self.inputs[name] = unpacked(self.graph.placeholder(f"input_{len(self.inputs)}"), form)
        self.forms.append(form)
        self.reads.append(registers)

    def finish(self, outputs: list[fx.Node]) -> fx.GraphModule:
        self.graph.output(outputs)
        for node in reversed(self.graph.find_nodes(op="placeholder")):
            next(iter(self.graph.nodes)).prepend(node)
        return fx.GraphModule(nn.Module(), self.graph)


class _Roller:
    """Writes the graph anew, with a call in the place of each repeat."""

    def __init__(self, old: fx.Graph, flow: Flow, repeats: Sequence[Repeat], call_outs: list[CallOut]) -> None:
        self.graph = fx.Graph()
        self.loops: list[Loop] = []
        self._flow = flow
        self._sequel = Sequel(self.graph, call_outs)
        self._sources = {
            flow.steps[place]: _Source(repeat, *divmod(place - repeat.start, repeat.length))
            for repeat in repeats
            for place in range(repeat.start, repeat.stop)
        }
        self._nodes = {node: self.graph.node_copy(node) for node in old.find_nodes(op="placeholder")}
        self._stacks: dict[tuple[Operand, ...] | Hashable, fx.Node] = {}
        self._registers: list[Tensor | None] = []
        self._register_of: dict[Hashable, int] = {}
        # What each loop's body puts out, and what the rest of the graph takes from each loop.
        self._outputs: dict[Repeat, dict[Hashable, Operand]] = defaultdict(dict)
        self._wanted: dict[Repeat, dict[Hashable, list[Operand]]] = defaultdict(dict)
        starts = {repeat.start: repeat for repeat in repeats}
        order = [starts.get(i, i) for i, node in enumerate(flow.steps) if i in starts or node not in self._sources]
        for part in order:
            self._note_reads_of_loop(part) if isinstance(part, Repeat) else self._note_reads_of_step(part)
        for part in order:
            self._add_loop(part) if isinstance(part, Repeat) else self._add_step(part)
        _free_after_last_use(self.loops)

    def _is_in_a_register(self, root: fx.Node) -> bool:
        """Say whether a loop makes it, and nothing writes into it afterwards."""
        source = self._sources.get(root)
        return source is not None and self._flow.last_writes.get(root, 0) < source.repeat.stop

    def _output_name(self, operand: Operand) -> Hashable:
        """Name what a body must put out, alike for all of its rounds."""
        source = self._sources[operand.root]
        return source.repeat, source.step, operand.kind, operand.starts

    def _put_out(self, operand: Operand) -> None:
        self._outputs[self._sources[operand.root].repeat].setdefault(self._output_name(operand), operand)

    def _register(self, operand: Operand) -> int:
        return self._register_of[self._output_name(operand)] + self._sources[operand.root].round * len(
            self._outputs[self._sources[operand.root].repeat]
        )

    def _want(self, name: Hashable, operands: list[Operand]) -> None:
        if operands[0].root in self._sources:
            self._put_out(operands[0])
            self._wanted[self._sources[operands[0].root].repeat][name] = operands

    def _want_root(self, root: fx.Node) -> None:
        self._want(root, [self._flow.operands[root]])

    def _joined(self, place: int) -> list[list[Operand]] | None:
        """Group the operands of a ``cat`` or ``stack``: those that one loop gives, round by round, stay together."""
        if self._flow.steps[place].target not in (aten.cat.default, aten.stack.default):
            return None
        groups = itertools.groupby(
            self._flow.reads[place],
            lambda one: self._output_name(one) if self._is_in_a_register(one.root) else object(),
        )
        found = [list(operands) for _, operands in groups]
        return found if any(len(operands) > 1 for operands in found) else None

    def _note_reads_of_step(self, place: int) -> None:
        for index, operands in enumerate(self._joined(place) or [[one] for one in self._flow.reads[place]]):
            self._want((place, index), operands) if len(operands) > 1 else self._want_root(operands[0].root)

    def _columns(self, repeat: Repeat) -> list[list[tuple[Operand, ...]]]:
        """Return for each step of the body its operands, each as it is in all the rounds."""
        places = range(repeat.start, repeat.start + repeat.length)
        return [list(zip(*self._flow.reads[at : repeat.stop : repeat.length], strict=True)) for at in places]

    def _is_own(self, column: Sequence[Operand], repeat: Repeat) -> bool:
        return self._flow.places.get(column[0].root, -1) >= repeat.start

    def _note_reads_of_loop(self, repeat: Repeat) -> None:
        for column in itertools.chain.from_iterable(self._columns(repeat)):
            for root in () if self._is_own(column, repeat) else dict.fromkeys(one.root for one in column):
                if self._is_handed_on(root, repeat) and column[0].starts == column[1].starts:
                    self._put_out(self._flow.operands[root])
                else:
                    self._want_root(root)

    def _is_handed_on(self, root: fx.Node, repeat: Repeat) -> bool:
        return self._is_in_a_register(root) or (root in self._sources and self._sources[root].repeat == repeat)

    def _add_step(self, place: int) -> None:
        node, groups, call = self._flow.steps[place], self._joined(place), self.graph.call_function
        if groups is None:
            operands = [viewed(self._nodes[one.root], one.views) for one in self._flow.reads[place]]
            self._nodes[node] = _copied(node, self.graph, operands)
            return
        dim, pieces = cast(int, (*node.args, 0)[1]) % len(form_at(node).shape), []
        for index, (first, *others) in enumerate(groups):
            if others:
                piece = call(aten.movedim.int, (self._stacks[place, index], 0, dim))
                is_cat = node.target is aten.cat.default
                pieces.append(call(aten.flatten.using_ints, (piece, dim, dim + 1)) if is_cat else piece)
            else:
                piece = viewed(self._nodes[first.root], first.views)
                pieces.append(piece if node.target is aten.cat.default else call(aten.unsqueeze.default, (piece, dim)))
        self._nodes[node] = unpacked(packed(call(aten.cat.default, (pieces, dim)), form_at(node)), form_at(node))

    def _new_registers(self, count: int) -> list[int]:
        self._registers.extend([None] * count)
        return list(range(len(self._registers) - count, len(self._registers)))

    def _pieces(self, column: Sequence[Operand], at: int) -> fx.Node:
        """Return a stack of the pieces that the rounds take of one tensor, in the order in which they lie there."""
        lowest, call = min(column[0], column[-1], key=lambda one: one.starts), self.graph.call_function
        dim, start, *length = cast("tuple[int, ...]", lowest.views[at].args)
        whole = viewed(self._nodes[lowest.root], lowest.views[:at])
        taken = call(aten.narrow.default, (whole, dim, start, len(column) * (*length, 1)[0]))
        parted = call(aten.unflatten.int, (taken, dim, [len(column), *length]))
        return packed(call(aten.movedim.int, (parted, dim, 0)), lowest.views[at].form, 1)

    def _register_for(self, root: fx.Node, repeat: Repeat, body: _Body) -> int:
        if self._is_handed_on(root, repeat):
            return self._register(self._flow.operands[root])
        if root not in body.taken:
            body.taken[root] = packed(self._nodes[root], form_at(root)), self._new_registers(1)[0]
        return cast(int, body.taken[root][1])

    def _operand(self, column: Sequence[Operand], repeat: Repeat, body: _Body) -> fx.Node:
        """Add an operand to the body: a result of its own, an input that is read from registers, or a moving piece."""
        one, following = column[:2]
        if self._is_own(column, repeat):
            return viewed(body.steps[self._sources[one.root].step], one.views)
        if one.starts == following.starts:
            roots = tuple(x.root for x in column)
            if roots not in body.inputs:
                body.add_input(roots, form_at(one.root), [self._register_for(root, repeat, body) for root in roots])
            return viewed(body.inputs[roots], one.views)
        at = next(at for at, start in enumerate(one.starts) if start != following.starts[at])
        name = (one.root, repr(one.views[: at + 1]), following.starts[: at + 1])
        if name not in body.inputs:
            registers = self._new_registers(repeat.rounds)
            body.taken[name] = self._pieces(column, at), registers
            body.add_input(name, one.views[at].form, registers if one.starts < following.starts else registers[::-1])
        return viewed(body.inputs[name], one.views[at + 1 :])

    def _add_loop(self, repeat: Repeat) -> None:
        outputs, wanted, body = self._outputs[repeat], self._wanted[repeat], _Body()
        first, width = self._new_registers(len(outputs) * repeat.rounds)[0], len(outputs)
        self._register_of.update({name: first + index for index, name in enumerate(outputs)})
        for node, columns in zip(self._flow.steps[repeat.start :], self._columns(repeat), strict=False):
            body.steps.append(_copied(node, body.graph, [self._operand(one, repeat, body) for one in columns]))
        results = [(viewed(body.steps[self._sources[x.root].step], x.views), _form(x)) for x in outputs.values()]
        module = body.finish([packed(node, form) for node, form in results])
        rounds = [
            _Round([column[i] for column in body.reads], slice(first + i * width, first + (i + 1) * width), [])
            for i in range(repeat.rounds)
        ]
        returned = [[*map(self._register, xs)] if len(xs) > 1 else self._register(xs[0]) for xs in wanted.values()]
        taken = [place for _, place in body.taken.values()]
        loop = Loop(module, body.forms, lambda given: module.forward(*given), self._registers, taken, rounds, returned)
        self.loops.append(loop)
        forms = [_stacked(_form(xs[0]), len(xs)) if len(xs) > 1 else _form(xs[0]) for xs in wanted.values()]
        found = self._sequel.add(loop, [node for node, _ in body.taken.values()], forms)
        for name, node, form in zip(wanted, found, forms, strict=True):
            (self._nodes if isinstance(name, fx.Node) else self._stacks)[name] = unpacked(node, form)


def _stacked(form: Form, count: int) -> Form:
    return form._replace(shape=(count, *form.shape), order=(0, *[dim + 1 for dim in form.order]))


def rolled(graph: fx.Graph, call_outs: list[CallOut]) -> fx.Graph:
    """Return a graph that gives the same with loops, which it appends to ``call_outs``.

    The nodes that are marked as ``final`` stay as they are.
    """
    shorten_sums(graph)
    flow = Flow(graph)
    stop = max((i + 1 for i, node in enumerate(flow.steps) if node.meta.get("final") is False), default=0)
    repeats = repeats_in(flow, stop)
    return _Roller(graph, flow, repeats, call_outs).graph if repeats else graph
