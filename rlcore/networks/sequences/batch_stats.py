"""Networks whose output for one step depends on the other steps in the batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from rlcore.batch.history import Entries
from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.functional.host import is_recorded
from rlcore.networks.call import Call
from rlcore.networks.known import BATCH_NORMS, has_batch_norm
from rlcore.networks.scope import Scope
from rlcore.networks.sequences.masked_norms import with_masked_norms
from rlcore.networks.sequences.sequence_call import Arrangement, Run, Work
from rlcore.networks.side_effects import noise_now

T = TypeVar("T")
_Use = tuple[nn.Module, int]  # a layer, and how often the network has used it before in this call


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, and afterwards give each layer back the mode that it had."""
    training = [layer for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = False
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


def on_real_rows(call: Call, values: dict[Key, Any], size: torch.Size, work: Work, step: Transitions) -> dict[Key, Any]:
    """Run a network that takes statistics over its batch, such as BatchNorm, on the steps that are not padding."""
    assert step.masks.real is not None
    real = step.masks.real.flatten()
    real = real.repeat(size.numel() // len(real))

    def on_rows(terms: Call, rows: Tensor) -> Entries:
        few = torch.Size([1] * (step.ndim - 1) + [len(rows)])
        scope = Scope(
            {key: x.flatten(0, step.ndim - 1)[rows].unflatten(0, few) for key, x in values.items()}, few, step
        )
        work(terms, scope)
        return {key: x.flatten(0, step.ndim - 1) for key, x in scope.written.items() if isinstance(x, Tensor)}

    if is_recorded() and (masked := with_masked_norms(call, on_rows, real)) is not None:
        return {key: x.unflatten(0, size) for key, x in masked.items()}
    rows = real.nonzero().squeeze(1)
    if len(rows) < 2:  # No statistic can be taken of these, so the stored ones serve and stay as they are.
        assert call.network is not None
        work(call.but(evaluates=frozenset(map(id, call.network.modules()))), scope := Scope(values, size, step))
        return scope.written
    source = (real.cumsum(0) - 1).clamp_min(0)
    return {key: x[source].unflatten(0, size) for key, x in on_rows(call, rows).items()}


def on_single_steps(
    values: dict[Key, Any], run: Run, step: Transitions, arrangement: Arrangement, takes_statistics: bool
) -> Entries:
    """Run a stage with no memory on all steps at once, each as a run of its own. It sees no padding."""
    entries = {key: x.flatten(0, step.ndim - 1)[:, None] for key, x in values.items() if isinstance(x, Tensor)}
    real, source = None if step.masks.real is None else step.masks.real.flatten(), None
    if real is not None:
        places, first = torch.arange(len(real), device=real.device), real.byte().argmax()
        rows = torch.where(real, places, first)
        if takes_statistics:
            rows, source = places[real | (places == first)], (real.cumsum(0) - 1).clamp_min(0)
        entries = {key: x[rows] for key, x in entries.items()}
    outputs = arrangement.call(run, step, entries, {})
    return {key: (x if source is None else x[source])[:, 0].unflatten(0, step.batch_size) for key, x in outputs.items()}


def output_of(module: nn.Module, x: Tensor, step: Transitions) -> Tensor:
    """Call a plain module that treats each step alone. Padding stays out of its batch statistics."""
    if step.masks.real is None or not (step.ndim and module.training and has_batch_norm(module)):
        return cast(Tensor, module(x))

    def run(call: Call, scope: Scope) -> None:
        scope.write("output", call.ordinary(module, scope.values["input"]))

    return cast(Tensor, on_real_rows(Call(False, module), {"input": x}, step.batch_size, run, step)["output"])


class _JointNorms:
    """Lets a batch norm see the inputs of many calls of a network as one batch. Its uses within a call stay apart."""

    def __init__(self) -> None:
        self.outputs: dict[_Use, Iterator[Tensor]] = {}
        self.settled: dict[_Use, list[Tensor]] = {}
        self.open: tuple[_Use, nn.Module] | None = None
        self.inputs: list[Tensor] = []
        self.uses: Counter[nn.Module] = Counter()

    def route(self, layer: nn.Module, replica: nn.Module, x: Tensor) -> Tensor:
        use = (layer, self.uses[layer])
        self.uses[layer] += 1
        if use in self.outputs:
            return next(self.outputs[use])
        self.open = self.open or (use, replica)
        if self.open[0] == use:
            self.inputs.append(x)
        return x

    def settle(self) -> None:
        """Normalise what the first open layer was given, with its channels second and all else as rows."""
        assert self.open is not None
        (use, replica), rows = self.open, [x.movedim(1, -1) for x in self.inputs]
        joined = torch.cat([x.flatten(0, -2) for x in rows])
        with evaluating(replica) if len(joined) < 2 else nullcontext():
            normalised = type(replica).forward(replica, joined[(..., *[None] * (rows[0].ndim - 2))]).flatten(1)
        pieces = normalised.split([x.shape[:-1].numel() for x in rows])
        self.settled[use] = [y.view(x.shape).movedim(-1, 1).contiguous() for x, y in zip(rows, pieces, strict=True)]
        self.open = None
        self.inputs = []


def with_joint_statistics(module: nn.Module, call: Call, work: Work, calls: Callable[[Call, Work], T]) -> T:
    """Return the result of several calls of ``work``, whose batch norms take their statistics over all of them.

    The calls are made once for each use of such a layer, to collect its inputs, and once more, all with the same noise.
    """
    norms = _JointNorms()
    layers = [one for one in module.modules() if isinstance(one, BATCH_NORMS) and one.training]
    call = call.but(forwards={one: partial(norms.route, one) for one in layers if id(one) not in call.evaluates})

    def counted(terms: Call, scope: Scope) -> object:
        norms.uses.clear()
        return work(terms, scope)

    while True:
        norms.outputs = {use: (x.clone() for x in outputs) for use, outputs in norms.settled.items()}
        rewind = noise_now(module.parameters())
        result = calls(call, counted)
        if norms.open is None:
            return result
        rewind()
        norms.settle()
