"""Compiles graphs, each code once, and no more of them than is worth the wait."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, fx

from rlcore.training.compiled import inductor
from rlcore.training.compiled.graph import Graph, without_autocast
from rlcore.training.compiled.loops import Loop

MOST_GRAPHS = 12
_LOGGER = logging.getLogger("rlcore")


def first_line(error: Exception) -> str:
    """Return the short form of an error, for a warning."""
    return "".join(str(error).strip().splitlines()[:1]) or type(error).__name__


def _key(module: fx.GraphModule, examples: Sequence[Tensor]) -> Hashable:
    """Return what is equal for graphs that compile to the same."""
    return module.code, *[(x.shape, x.stride(), x.dtype, x.device) for x in examples], torch.get_num_threads()


class Compiler:
    """``name`` is the loss's. It adds to ``counts["graphs"]``, and tells ``say`` why a graph stays uncompiled.

    Attributes:
        works: false once it is known that nothing can be compiled here.
    """

    def __init__(self, name: str, counts: Counter[str], say: Callable[[str], None]) -> None:
        self.works = True
        self._name = name
        self._counts = counts
        self._say = say
        self._graphs: dict[Hashable, inductor.Runnable] = {}
        self._bodies: dict[Hashable, inductor.Body] = {}

    def prepare_for(self, device: torch.device) -> None:
        """Find out whether this machine can compile for a device."""
        if self.works and device.type == "cpu" and inductor.lacks_compiler():
            self._give_up("this machine has no C++ compiler")

    def _give_up(self, reason: str) -> None:
        self.works = False
        self._say(f"it replays the update's operators uncompiled, because {reason}")

    def compile(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        """Give a graph and its loops their compiled code, if they can have it."""
        graph.is_final = True
        examples = [*inputs, *[draw.example() for draw in graph.draws]]
        key = _key(graph.module, examples)
        if not self.works:
            return
        if key not in self._graphs:
            if len(self._graphs) >= MOST_GRAPHS:
                return self._say(f"it has compiled {MOST_GRAPHS} graphs, and replays further ones uncompiled")
            _LOGGER.warning("rlcore is compiling the update of %s. Later runs take it from the cache.", self._name)
        try:
            with torch.no_grad(), without_autocast():
                for loop in [one for one in graph.call_outs if isinstance(one, Loop)]:
                    loop.run = self._body_of(loop)
                if key not in self._graphs:
                    self._graphs[key] = inductor.compile_graph(graph.module, examples)
                    self._counts["graphs"] += 1
        except Exception as error:  # The compiler raises errors of every kind.
            return self._give_up(f"the compiler failed: {first_line(error)}")
        graph.compiled = self._graphs[key]

    def _body_of(self, loop: Loop) -> inductor.Body:
        examples = [form.packed_example() for form in loop.forms]
        key = _key(loop.module, examples)
        if key not in self._bodies:
            self._bodies[key] = inductor.compile_body(loop.module, examples)
        return self._bodies[key]
