"""Does one real step while recording it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.parameter import is_lazy

from rlcore.batch.entries import tensors_of
from rlcore.batch.errors import show
from rlcore.batch.keys import Key
from rlcore.networks.tensordicts import Layout, put_together, take_apart
from rlcore.training.compiled.descent import Descent
from rlcore.training.compiled.ranks import Alone
from rlcore.training.compiled.recorder import Recorder, Recording
from rlcore.training.compiled.snapshot import Snapshot, generator_states
from rlcore.training.rows import Rows
from rlcore.training.update import Outcome, Update

DONE, BAD_GRADIENT, BROKEN_ASSUMPTION = 1, 0, -1  # A graph's first output. Unless it is DONE, nothing has changed.

# Beside this many operators an optimiser's own step takes little time, and compiling it would take a third of the wait.
_LONG = 4000


@dataclass
class Results:
    """What a graph's outputs mean, after the first.

    Attributes:
        metrics: each one's name, and its layout if it is a TensorDict.
        handed_on: the layout of that data.
        written: the entries that go into the batch.
        gradients: the positions in the snapshot of the parameters whose gradients follow, if the graph stops at them.
        descends: whether it goes on, and does the optimisers' work.
    """

    metrics: list[tuple[str, Layout | None]]
    handed_on: Layout | None
    written: list[Key]
    gradients: list[int]
    descends: bool

    def of_eager(self, outcome: Outcome, batch: TensorDictBase, state: Sequence[Tensor]) -> list[tuple[str, object]]:
        """Return the name of each output, and what an eager step has left in its place."""
        named: list[tuple[str, object]] = []
        returned: dict[str, object] = {name: outcome.metrics.get(name) for name, _ in self.metrics}
        for name, value in {**returned, "the data that it hands on": outcome.handed_on}.items():
            leaves: list[Tensor] = [value] if isinstance(value, Tensor) else []
            if isinstance(value, TensorDictBase):
                take_apart(value, leaves)
            named += [(name, x) for x in leaves]
        named += [(show(key), batch.get(key, None)) for key in self.written]
        return named + [("gradient", state[position].grad) for position in self.gradients]

    def unpack(self, outputs: Sequence[Tensor], rows: Rows, state: Sequence[Tensor]) -> Outcome:
        """Put the outputs where an eager step leaves them."""
        rest = iter(outputs)
        next(rest)
        metrics = {name: next(rest) if layout is None else put_together(layout, rest) for name, layout in self.metrics}
        handed_on = None if self.handed_on is None else put_together(self.handed_on, rest)
        for key in self.written:
            rows.write(key, next(rest))
        for position in self.gradients:
            state[position].grad = next(rest)
        return Outcome(metrics, handed_on)


@dataclass
class Captured:
    """A recorded step.

    Attributes:
        sources: for each of the recording's tensors, its position among the snapshot's, the descent's and the batch's
            in turn; ``None`` for a constant.
        rewritten: the positions of the tensors that an eager step replaces, and that the graph writes into.
        outputs: those of the recorded run.
        batch: the tensors of the batch that it was run on.
        precision: the spacing of the coarsest numbers in the loss and its gradient.
    """

    recording: Recording
    sources: list[int | None]
    rewritten: list[int]
    results: Results
    outputs: list[Tensor]
    batch: list[Tensor]
    precision: float


class Unrepeatable(NamedTuple):
    """A whole step that was done, and whose graph could not be written."""

    results: Results
    outputs: list[Tensor]
    error: Exception


class NotCaptured(NamedTuple):
    """A step that has only computed its gradients. With no ``reason``, a later one may be captured."""

    outcome: Outcome
    reason: str | None


def _addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [
        x.data_ptr() if x.layout is torch.strided and type(x.data) is Tensor else 0 for x in tensors if not is_lazy(x)
    ]


def _python_problem(recorder: Recorder, before: Snapshot, after: Snapshot, learning: Sequence[Tensor]) -> str | None:
    """Return what the run did that operators cannot repeat."""
    if after.key != before.key:
        return f"each call changes {before.difference(after)}"
    for old, new in zip(before.tensors, after.tensors, strict=True):
        if new is not old and before.places.get(id(old)) is None:
            return "each call replaces a tensor that is not an attribute of one object"
    if recorder.differentiated - set(map(id, learning)):
        return "a gradient leaves the step, through a tensor that is no parameter of the loss or of the optimiser"
    return None


def capture(
    update: Update, ranks: Alone, look: Callable[[], Snapshot], before: Snapshot, descent: Descent, rows: Rows
) -> Captured | NotCaptured | Unrepeatable:
    """Run a step and return its graph. That goes as far as the gradients, and on if ``descent`` has a key."""
    assert rows.layout is not None
    # Two entries that are one tensor now need not be in the next batch.
    leaves = [x.clone(memory_format=torch.contiguous_format) for x in rows.leaves]
    own, recorder = put_together(rows.layout, iter(leaves)), Recorder()
    stored, noise, addresses = tensors_of(own), generator_states(before.generators), _addresses(before.tensors)
    torch.clear_autocast_cache()
    with recorder.running():
        outcome = update.compute_gradients(own, past_ddp=True)
        recorder.pass_the_gradients()
        with torch.no_grad():
            holds = recorder.assumptions_hold()
            # A compiler's derivative of Huber's loss, for one, is finite where the loss is NaN.
            faults = ranks.average(None if holds is None else ~holds, ~update.loss.total(outcome.metrics).isfinite())
    written = {key: x for key, x in tensors_of(own).items() if x is not stored.get(key)}
    after, trained, precision = look(), update.trained, recorder.precision
    if generator_states(before.generators) != noise:
        recorder.give_up("it draws random numbers with Python or NumPy")
    if _addresses(before.tensors) != addresses:
        recorder.give_up("it assigns to a tensor's .data")
    nested: list[Tensor] = []
    parts = [x for x in (*outcome.metrics.values(), outcome.handed_on) if x is not None and not isinstance(x, Tensor)]
    if any(take_apart(part, nested) is None for part in parts):
        recorder.give_up("an output is not made of tensors")
    reason = recorder.problem or _python_problem(recorder, before, after, trained.all + trained.stepped())
    is_long = recorder.length > _LONG and update.loss.tensor_placement.device.type == "cpu"
    is_apart, is_refused, is_one_off = ranks.any_of(descent.key is None or is_long, bool(reason), recorder.is_one_off)
    taken = None if is_apart else descent
    if is_refused or is_one_off or not (taken is None or taken.has_state_for_the_gradients()):
        for key, value in written.items():
            rows.write(key, value)
        reason = reason or ("another rank does" if is_refused else None)
        return NotCaptured(outcome, None if is_one_off else reason)

    with torch.no_grad():
        # What the step replaced is written in place, into a tensor that nobody else holds.
        rewritten = [
            i for i, (old, new) in enumerate(zip(before.tensors, after.tensors, strict=True)) if new is not old
        ]
        twins = {i: before.tensors[i].detach().clone() for i in rewritten}
        for position, twin in twins.items():
            recorder.stand_in(before.tensors[position], twin)
        with recorder.running():
            outputs, results = _finish(
                recorder,
                update,
                taken,
                outcome,
                faults,
                written,
                [(twins[i], after.tensors[i]) for i in rewritten],
                before,
            )
    for position, twin in twins.items():
        before.put(position, twin)
    try:
        recording = recorder.finish(outputs)
    except Exception as error:  # The weights have moved, so the step must not be done again.
        ranks.are_alike(None)
        return Unrepeatable(results, outputs, error)
    if not ranks.are_alike(recording.collectives):
        return Unrepeatable(results, outputs, ValueError("the ranks' graphs have different collectives"))
    positions = {id(x): i for i, x in enumerate([*before.tensors, *descent.tensors, *leaves])}
    sources = [positions.get(id(x)) for x in recording.tensors]
    return Captured(recording, sources, rewritten, results, outputs, leaves, precision)


def _finish(
    recorder: Recorder,
    update: Update,
    descent: Descent | None,
    outcome: Outcome,
    faults: tuple[Tensor | None, Tensor],
    written: dict[Key, Tensor],
    replaced: Sequence[tuple[Tensor, Tensor]],
    snapshot: Snapshot,
) -> tuple[list[Tensor], Results]:
    """Do the rest of the step, and return the graph's outputs."""
    metrics, (is_broken, is_bad) = outcome.metrics, faults
    outputs: list[Tensor] = []
    layouts: list[tuple[str, Layout | None]] = []
    for name, value in metrics.items():
        outputs += [value] if isinstance(value, Tensor) else []
        layouts.append((name, None if isinstance(value, Tensor) else take_apart(value, outputs)))
    handed_on = None if outcome.handed_on is None else take_apart(outcome.handed_on, outputs)
    # An output must not be a view of something that the next step overwrites.
    outputs = [x if recorder.has_made(x) else x.clone() for x in (*outputs, *written.values())]
    for (old, _), value in zip(replaced, [new.clone() for _, new in replaced], strict=True):
        old.copy_(value)
    norms, scales = ({}, {}) if descent is None else descent.measure()
    is_usable = ~is_bad & norms["grad_norm"].isfinite() if norms else ~is_bad  # Otherwise an eager step decides.
    status = torch.where(is_usable, DONE, BAD_GRADIENT)
    if is_broken is not None:
        status = torch.where(is_broken.to(status.device), BROKEN_ASSUMPTION, status)
        is_usable = status == DONE
    recorder.keep_writes_if(is_usable)
    if descent is None:
        learning = [(i, x.grad) for i, x in enumerate(snapshot.tensors) if x.is_leaf and x.requires_grad]
        grads = {position: grad for position, grad in learning if grad is not None}
        return [status, *outputs, *grads.values()], Results(layouts, handed_on, [*written], [*grads], False)
    descent.apply(scales, is_usable)
    norms.update({"skipped": (~is_usable).to(norms["grad_norm"].dtype)} if update.skip_non_finite else {})
    layouts[:0] = [(name, None) for name in norms]
    return [status, *norms.values(), *outputs], Results(layouts, handed_on, [*written], [], True)
