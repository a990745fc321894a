"""Networks whose output for one step depends on the other steps in the batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.networks.direct.known import BATCH_NORMS, has_batch_norm
from rlcore.networks.direct.slots import intercepting
from rlcore.networks.origins import noted
from rlcore.networks.scope import Scope

T = TypeVar("T")


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode, and afterwards give each layer back the mode that it had."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


def on_real_rows(
    module: nn.Module, values: dict[Key, Any], size: torch.Size, run: Callable[[Scope], None], step: Transitions
) -> dict[Key, Any]:
    """Run a network that takes statistics over its batch, such as BatchNorm, on the steps that are not padding."""
    assert step.masks.real is not None
    real = step.masks.real.flatten()
    real = real.repeat(size.numel() // len(real))
    rows = real.nonzero().squeeze(1)
    if len(rows) < 2:  # No statistic can be taken of these, so the stored ones serve and stay as they are.
        with evaluating([module]):
            run(scope := Scope(values, size, step))
        return scope.written
    few = torch.Size([1] * (step.ndim - 1) + [len(rows)])
    picked = {key: noted(x.flatten(0, step.ndim - 1)[rows], "real", x, step.masks.real) for key, x in values.items()}
    scope = Scope({key: x.unflatten(0, few) for key, x in picked.items()}, few, step)
    run(scope)
    source = (real.cumsum(0) - 1).clamp_min(0)
    written = {key: x for key, x in scope.written.items() if isinstance(x, Tensor)}
    return {key: x.flatten(0, step.ndim - 1)[source].unflatten(0, size) for key, x in written.items()}


def output_of(module: nn.Module, x: Tensor, step: Transitions) -> Tensor:
    """Call a plain module that treats each step alone. Padding stays out of its batch statistics."""
    if step.masks.real is None or not (step.ndim and module.training and has_batch_norm(module)):
        return cast(Tensor, module(x))

    def run(scope: Scope) -> None:
        scope.call(lambda data: data.set("output", module(data["input"])), ["output"])

    return cast(Tensor, on_real_rows(module, {"input": x}, step.batch_size, run, step)["output"])


class _JointNorms:
    """Lets each batch norm see the inputs of many calls as one batch."""

    def __init__(self) -> None:
        self.outputs: dict[nn.Module, Iterator[Tensor]] = {}
        self.settled: dict[nn.Module, list[Tensor]] = {}
        self.open: tuple[nn.Module, Callable[[Tensor], Tensor]] | None = None
        self.inputs: list[Tensor] = []

    def route(self, layer: nn.Module, call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        if layer in self.outputs:
            return next(self.outputs[layer])
        self.open = self.open or (layer, call)
        if self.open[0] is layer:
            self.inputs.append(x)
        return x

    def settle(self) -> None:
        """Normalise what the first open layer was given, with its channels second and all else as rows."""
        assert self.open is not None
        (layer, call), rows = self.open, [x.movedim(1, -1) for x in self.inputs]
        joined = torch.cat([x.flatten(0, -2) for x in rows])
        with evaluating([layer] if len(joined) < 2 else []):
            normalised = call(joined[(..., *[None] * (rows[0].ndim - 2))]).flatten(1)
        pieces = normalised.split([x.shape[:-1].numel() for x in rows])
        self.settled[layer] = [y.view(x.shape).movedim(-1, 1).contiguous() for x, y in zip(rows, pieces, strict=True)]
        self.open, self.inputs = None, []


def with_joint_statistics(module: nn.Module, calls: Callable[[], T]) -> T:
    """Return the result of several calls of a module, whose batch norms take their statistics over all of them.

    The calls are made once for each such layer, to collect its inputs, and once more.
    """
    norms = _JointNorms()
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, BATCH_NORMS) and layer.training:
                stack.enter_context(intercepting(layer, partial(norms.route, layer)))
        while True:
            norms.outputs = {layer: (x.clone() for x in outputs) for layer, outputs in norms.settled.items()}
            result = calls()
            if norms.open is None:
                return result
            norms.settle()
