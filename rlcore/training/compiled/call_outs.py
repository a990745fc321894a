"""Lets a graph call Python, through one operator that a compiler does not look into."""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, fx
from torch._ops import OpOverload

from rlcore.functional.host import CallOut
from rlcore.training.compiled.forms import Form


class Running:
    """Within the block, the operator calls these. It has only their numbers, so that compiled code can be cached."""

    def __init__(self, call_outs: Sequence[CallOut]) -> None:
        self.call_outs = call_outs
        self.called: set[int] = set()
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        self._token = _RUNNING.set(self)

    def __exit__(self, *_: object) -> None:
        _RUNNING.reset(self._token)
        error, self._error = self._error, None
        if error is not None:  # C++ has made a RuntimeError of it, also of a KeyboardInterrupt.
            raise error from None

    def call(self, number: int, given: Sequence[Tensor]) -> list[Tensor]:
        """Call one of them."""
        self.called.add(number)
        try:
            return [x.contiguous() for x in self.call_outs[number](given)]
        except BaseException as error:
            self._error = error
            raise


_RUNNING = contextvars.ContextVar[Running]("rlcore_call_outs")


def _call(given: list[Tensor], after: Tensor | None, number: int, results: str) -> tuple[Tensor, ...]:
    tokens = [torch.empty(1, dtype=torch.uint8, device="cpu") for _ in range(2)]
    return *tokens, *_RUNNING.get().call(number, given)


def _results(given: list[Tensor], after: Tensor | None, number: int, results: str) -> tuple[Tensor, ...]:
    described = [one.split() for one in ("uint8 cpu 1", "uint8 cpu 1", *results.split(";")) if one]
    return tuple(torch.empty([*map(int, size)], dtype=getattr(torch, kind), device=on) for kind, on, *size in described)


@functools.cache
def _operator(count: int) -> OpOverload:
    """Return the operator with so many results. One that returned a list would crash Inductor's C++ wrapper."""
    name, results = f"rlcore::call_out_{count}", ", ".join(["Tensor"] * (count + 2))
    torch.library.define(name, f"(Tensor[] given, Tensor? after, int number, str results) -> ({results})")
    torch.library.impl(name, "default", _call)
    torch.library.register_fake(name, _results)
    return cast(OpOverload, getattr(torch.ops.rlcore, f"call_out_{count}").default)


class Sequel:
    """Adds calls to a graph. Each reads a token from the one before, so that a compiler keeps their order."""

    def __init__(self, graph: fx.Graph, call_outs: list[CallOut]) -> None:
        self._graph = graph
        self._call_outs = call_outs
        self.token: fx.Node | None = None

    def add(self, function: CallOut, given: Sequence[fx.Node], results: Sequence[Form]) -> list[fx.Node]:
        """Add a call, and return its results, which have the packed shapes of these forms."""
        # Inductor pastes this text into C++, so it has no quotes.
        forms = [" ".join(map(str, (one.dtype, one.device, *one.packed_shape))) for one in results]
        arguments = ([*given], self.token, len(self._call_outs), ";".join(forms).replace("torch.", ""))
        call = self._graph.call_function(_operator(len(forms)), arguments)
        self._call_outs.append(function)
        places = (0, *range(2, len(forms) + 2))  # With two tokens, the result is always a tuple.
        self.token, *found = [self._graph.call_function(operator.getitem, (call, place)) for place in places]
        for node, form in zip(found, results, strict=True):
            node.meta["form"] = form._replace(shape=tuple(form.packed_shape), order=tuple(range(len(form.order))))
        return found
