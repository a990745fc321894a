"""The stages with which several networks begin run once for each input and set of weights.

A stage's keys say all that it reads, and nothing of its network runs before it. So the same stage on the very same
tensors gives the same result, unless it draws noise or moves a statistic.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from rlcore.batch.keys import Key, is_under, join
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.host import note_one_off
from rlcore.internals import has_backward_hooks
from rlcore.networks import purity, stock
from rlcore.networks.calling import state_keys
from rlcore.networks.job import Job
from rlcore.networks.kept_graphs import with_kept_graph
from rlcore.networks.sequences.memory import POINTWISE, Behaviour
from rlcore.networks.sequences.trials import is_autocast
from rlcore.networks.side_effects import Traces
from rlcore.networks.stages import Beginning, Span, names_of

_SURROUNDING: contextvars.ContextVar[Sharing | None] = contextvars.ContextVar("rlcore_sharing", default=None)


@contextlib.contextmanager
def sharing_between_losses(beginnings: frozenset[Beginning]) -> Iterator[None]:
    """Let the losses that are called within the block take these stages' results from each other."""
    token = _SURROUNDING.set(_SURROUNDING.get() or (Sharing(beginnings) if beginnings else None))
    try:
        yield
    finally:
        _SURROUNDING.reset(token)


def sharing_of(step: Transitions, beginnings: frozenset[Beginning]) -> Sharing | None:
    """Return the results so far on a batch, if its networks share anything."""
    if torch.compiler.is_compiling():
        return None
    sharing: Sharing | None = step.cache.get("sharing") or _SURROUNDING.get()
    if beginnings:
        sharing = step.cache["sharing"] = sharing or Sharing(beginnings)
        sharing.beginnings |= beginnings
    return sharing


@dataclass
class _Result:
    outputs: dict[Key, Any]
    has_graph: bool
    inputs: object  # They are named by their ids, so they must stay alive.


class Layouts:
    """The ways in which a network's members were cut into spans, which last until a layer is replaced."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._spans: dict[Hashable, Span] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_layers": self._layers, "_spans": {}}

    def span(self, job: Job, stages: list[Any], start: int, stop: int | None = None) -> Span:
        """Return some of a member's stages."""
        name = (id(job.member[1]), *[id(module) for module, _ in stages[start:stop]])
        if name not in self._spans:
            self._spans[name] = Span(stages[start:stop])
        return self._spans[name]

    def choices(self) -> dict[nn.Module, bool]:
        """Return the layers on which the user set ``reuse_outputs``, or on whose class."""
        found = [
            (one, vars(one).get("reuse_outputs", getattr(type(one), "reuse_outputs", None))) for one in self._layers
        ]
        return {layer: bool(choice) for layer, choice in found if choice is not None}


class Sharing:
    """The results of shared stages during one call of a loss.

    Attributes:
        beginnings: the runs of first stages that are shared.
        trains_on_next: whether a later call will need the graph of a result on next states.
    """

    def __init__(self, beginnings: frozenset[Beginning]) -> None:
        self.beginnings = beginnings
        self.trains_on_next = False
        self._results: dict[Hashable, _Result] = {}

    def concerns(self, module: nn.Module) -> bool:
        """Say whether a network begins with a shared stage."""
        return names_of(stock.stages(module, None)[:1]) in self.beginnings

    def remainder(self, job: Job, layouts: Layouts) -> Job:
        """Run the shared stages of a job, or take their results. Return the job that is left."""
        stages = stock.stages(*job.member)
        names = names_of(stages)
        if names[:1] not in self.beginnings or not all((choices := layouts.choices()).values()):
            return job
        reused = {part for layer in choices for part in layer.modules()}
        frames = job.frame.parts or (job.frame,)
        found: list[dict[Key, Any]] = [{} for _ in frames]
        opened: set[bool] = set()
        start, rest = 0, None
        for stop in range(1, len(stages) + 1):
            if names[:stop] not in self.beginnings:
                break
            span, after = layouts.span(job, stages, start, stop), layouts.span(job, stages, stop)
            if not _can_cut(job, layouts.span(job, stages, 0, stop), after):
                continue
            is_reused = not reused.isdisjoint(span.layers)
            trained = {job.call.trains(weight) for weight in span.weights if weight.requires_grad}
            if len(opened | trained) > 1 or not _can_share(
                _part(job, span, frames[0], found[0]), span, is_reused, job.frame
            ):
                break
            trains = any(opened | trained)
            outputs = [
                self._outputs(_part(job, span, frame, done), span, trains, is_reused)
                for frame, done in zip(frames, found, strict=True)
            ]
            if not all(one is not None and _is_complete(span, one) for one in outputs):
                break
            found = [{**done, **(one or {})} for done, one in zip(found, outputs, strict=True)]
            opened, start, rest = opened | trained, stop, after
        if rest is None:
            return job
        done = {key: _handed_out([one[key] for one in found], any(opened)) for key in found[0]}
        return _part(job, rest, job.frame, done)

    def _outputs(self, job: Job, span: Span, trains: bool, is_reused: bool) -> dict[Key, Any] | None:
        """Return a span's outputs, computed only if no network has before; ``None`` if this one's must be its own."""
        frame, values = job.frame, job.values()
        tensors = [x for x in values.values() if isinstance(x, Tensor)]
        if any(x.requires_grad for key, x in values.items() if isinstance(x, Tensor) and key not in job.done):
            return None
        modes, inputs = _modes(job, span), [_source(frame, key, x) for key, x in values.items()]
        history = (frame.is_next, frame.acted, id(frame.step.timeline)) if job.behaviour.time != "none" else None
        masks = id(frame.step.masks.real) if job.takes_statistics and is_reused else None
        precision = [torch.get_autocast_dtype(kind) for kind in {x.device.type for x in tensors} if is_autocast(kind)]
        name = (span.identity, modes, history, masks, is_reused, *precision, *[id(x) for one in inputs for x in one])
        result = self._results.get(name)
        if result is not None and (result.has_graph or not trains):
            return result.outputs
        is_foreseen = frame.step.records and (self.trains_on_next or not frame.is_next)
        traces = Traces(span.holders, tensors, job.call.is_stock)
        with torch.set_grad_enabled(trains or is_foreseen):
            # A stage may work in place on what the one before it wrote.
            given = {key: _handed_out([x], True) if key in job.done else x for key, x in values.items()}
            call = job.call.but(frozen=False, detached=())
            outputs = replace(job, call=call).outputs(given)
            is_dense = all(isinstance(x, Tensor) for x in outputs.values())
            if not is_dense or not (is_reused or traces.are_unchanged()):
                span.is_pure.pop(modes, None)  # It is tested again, since another thread may have drawn the numbers.
                return outputs
            kept = with_kept_graph(outputs)
        has_graph = kept is not None and (trains or is_foreseen)
        self._results[name] = _Result(kept or outputs, has_graph, (inputs, frame.step.timeline))
        return kept or outputs


def _modes(job: Job, span: Span) -> tuple[bool, ...]:
    return tuple([layer.training and id(layer) not in job.call.evaluates for layer in span.active])


def _source(frame: Frame, key: Key, value: object) -> tuple[object, ...]:
    """Return what an input was made from. Each loss blanks the padding in a copy of its own."""
    step, masks = frame.step, frame.step.masks
    only_blanked = masks.real is not None and masks.doubtful is None and step.mask is masks.counted
    if only_blanked and value is step.inputs.known[False].get(key) and key not in step.inputs.irregular:
        return step.entries.for_network(key, False), masks.real
    return (value,)


def _behaviour(whole: Behaviour, span: Span) -> Behaviour:
    """Return how to run a part of a network. Unless its structure says otherwise, it needs what the whole needs."""
    if not whole.mixes_steps:
        return whole
    statistics = whole.batch_statistics if span.known is None else span.known.batch_statistics
    if whole.one_step and not span.states:
        return replace(whole, time="none", batch_statistics=statistics)
    return span.known or replace(whole, batch_statistics=statistics, context=whole.context and replace(whole.context))


def _part(job: Job, span: Span, frame: Frame, done: dict[Key, Any]) -> Job:
    frame = frame.with_entries(done) if done else frame
    return Job(job.name, job.whole, span.member, frame, job.call, job.supply, _behaviour(job.behaviour, span), done)


def _overlap(first: Sequence[Key], second: Sequence[Key]) -> bool:
    return any(is_under(a, b) or is_under(b, a) for a in first for b in second)


def _can_cut(job: Job, before: Span, after: Span) -> bool:
    """Say whether the later stages need no more of the earlier ones than their outputs on this frame."""
    if job.behaviour.time == "none":
        return True
    frame, states = job.frame, before.states + after.states
    carried = [*before.states, *[join("next", key) for key in before.states]]
    if set(states) != set(state_keys(job.whole)) or _overlap(carried, after.module.in_keys):
        return False
    if _overlap(after.states, before.module.in_keys):
        return False
    if _behaviour(job.behaviour, after).time == "none":
        return True
    # A memory would also need their outputs along the history, where that is not this frame.
    skips_steps = bool(frame.step.burn_in) and _behaviour(job.behaviour, before).time != "none"
    return not (frame.is_next or skips_steps or _overlap(frame.acted, before.module.in_keys))


def _can_share(job: Job, span: Span, is_reused: bool, whole: Frame) -> bool:
    """Say whether a span's result on the job's frame can stand for its call on ``whole``, which may hold more."""
    modes = _modes(job, span)
    if any(map(has_backward_hooks, span.layers)) or (
        whole.parts and _overlap(list(whole.written), span.module.in_keys)
    ):
        return False
    if span.known is POINTWISE and not job.call.noisy:  # Of the known layers, only dropout then has an effect.
        drops = any(mode and isinstance(layer, nn.Dropout) for mode, layer in zip(modes, span.active, strict=True))
        return is_reused or not drops
    if not is_reused and modes not in span.is_pure:
        note_one_off()
        span.is_pure[modes] = purity.is_steady(job, job.values())
    if not (is_reused or span.is_pure[modes]):
        return False
    if whole.parts and span.is_row_wise.get(modes) is None:
        note_one_off()
        span.is_row_wise[modes] = purity.is_row_wise(job, job.values())
    return not whole.parts or bool(span.is_row_wise[modes])


def _is_complete(span: Span, outputs: dict[Key, Any]) -> bool:
    """Say whether the outputs have all that later stages may read. Ragged entries, for one, are not among them."""
    keys = [key for key in span.module.out_keys if key != "_" and not is_under(key, "next")]
    return all(_overlap([key], list(outputs)) for key in keys)


def _handed_out(parts: Sequence[Any], trains: bool) -> Any:
    """Return a network's own copy of a result, which its next layer may change in place."""
    if not isinstance(parts[0], Tensor):
        return parts[0] if len(parts) == 1 else torch.cat(list(parts))
    tensors = [x if trains else x.detach() for x in parts]
    return tensors[0].clone(memory_format=_layout(tensors[0])) if len(tensors) == 1 else torch.cat(tensors)


def _layout(x: Tensor) -> torch.memory_format:
    return torch.contiguous_format if x.ndim == 3 else torch.preserve_format  # An RNN's output is transposed.
