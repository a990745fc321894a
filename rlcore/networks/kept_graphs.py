"""Lets each term of a loss be backpropagated in turn through a result that they share."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.internals import has_gradient_hooks

_ONE_BACKWARD = contextvars.ContextVar("rlcore_one_backward", default=False)


@contextlib.contextmanager
def one_backward_pass() -> Iterator[None]:
    """Promise that the terms of the losses called within the block are backpropagated together."""
    token = _ONE_BACKWARD.set(True)
    try:
        yield
    finally:
        _ONE_BACKWARD.reset(token)


class _Kept(torch.autograd.Function):
    """Stands for a graph that a backward pass does not free."""

    @staticmethod
    def forward(ctx: Any, graph: tuple[list[Tensor], list[Tensor]], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in graph[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, sources = ctx.graph
        asked = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
        if not asked:
            return (None,) * (1 + len(sources))
        outputs, given = zip(*asked, strict=True)
        options = {"retain_graph": True, "allow_unused": True, "create_graph": torch.is_grad_enabled()}
        return (None, *torch.autograd.grad(outputs, sources, given, **options))


def trained_by(outputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the trained tensors that the outputs depend on; ``None`` if a reentrant checkpoint hides some."""
    pending, seen, found = [x.grad_fn for x in outputs], set(), []
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return None
            seen.add(node)
            found += [node.variable] if hasattr(node, "variable") else []
            pending += [earlier for earlier, _ in node.next_functions]
    return found


def with_kept_graph(entries: dict[Key, Tensor]) -> dict[Key, Tensor] | None:
    """Return the entries with a graph that serves any number of terms, or ``None`` if they can have none."""
    outputs = {key: x for key, x in entries.items() if x.requires_grad}
    if not outputs or _ONE_BACKWARD.get():
        return entries
    leaves = trained_by(list(outputs.values()))
    if leaves is None or any(map(has_gradient_hooks, leaves)):  # A weight's hook would be called twice.
        return None
    kept = _Kept.apply((list(outputs.values()), leaves), *leaves)  # type: ignore[no-untyped-call]
    return {**entries, **dict(zip(outputs, kept, strict=True))}
