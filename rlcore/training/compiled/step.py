"""Chooses for each batch between a graph and the eager update, so that both give the same."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import composite_lp_aggregate, skip_existing
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from rlcore.core.coefficients import CoefficientSet
from rlcore.core.updaters import HardUpdate, SoftUpdate, UpdaterGroup
from rlcore.networks.direct.adam import note_step
from rlcore.networks.tensordicts import Layout, take_apart
from rlcore.objectives.common import LossModule
from rlcore.training.compiled.capture import (
    BAD_GRADIENT,
    BROKEN_ASSUMPTION,
    DONE,
    NotCaptured,
    Results,
    Unrepeatable,
    capture,
)
from rlcore.training.compiled.compiler import Compiler, first_line
from rlcore.training.compiled.descent import Descent, return_counts
from rlcore.training.compiled.graph import Graph
from rlcore.training.compiled.snapshot import Snapshot
from rlcore.training.compiled.trial import Trial
from rlcore.training.rows import Rows
from rlcore.training.update import Outcome, Restore, Update

_MOST_REMEMBERED = 64  # states of the loss, and kinds of batch in each
_MOST_VARIANTS = 3  # graphs for one kind of batch, which assume different values
_PATIENCE = 8  # how often in a row a graph may be of no use before that is given up
_REST = 32  # how many eager steps then pass with no look at the loss
_UNEVEN = (
    "values steer Python or decide shapes, and differ from batch to batch. A memory with no state keys, or with "
    "dropout, needs whole padded episodes or slices of one length. A statistic over the batch, other than a plain "
    "BatchNorm's, needs batches with no padding"
)
_HIDDEN = "Some code computes outside torch's operators, or reads a setting that cannot be watched"


@dataclass(eq=False)
class _Situation:
    """One kind of batch under one state of the loss.

    Attributes:
        graphs: for each way to descend.
        misses: how many more batches broke the graphs' assumptions than kept them, lately.
    """

    graphs: dict[Hashable, list[Graph]] = field(default_factory=dict)
    is_eager: bool = False
    misses: int = 0


class _State(NamedTuple):
    """The loss and the optimisers as they were last seen, and all their tensors."""

    snapshot: Snapshot
    descent: Descent
    settings: Hashable
    tensors: list[Tensor]
    moving: list[CoefficientSet]  # those with a coefficient that a graph writes


class _Choice(NamedTuple):
    situation: _Situation
    graph: Graph
    state: _State


def _release(state: _State) -> None:
    for coefficients in state.moving:
        coefficients.release(coefficients.copied)


def _runs_no_other_code(update: Update) -> bool:
    """Say whether schedulers and updater are the libraries' own, and hold no function."""
    updater = update.target_updater
    updaters = updater.updaters if type(updater) is UpdaterGroup else [] if updater is None else [updater]
    held = [
        x
        for one in update.schedulers
        for value in vars(one).values()
        for x in (value if type(value) is list else [value])
    ]
    return (
        all(type(one) in (SoftUpdate, HardUpdate) and "step" not in vars(one) for one in updaters)
        and all(type(one).__module__ == LRScheduler.__module__ for one in update.schedulers)
        and not any(callable(x) or isinstance(x, LRScheduler) for x in held)
    )


def _torch_settings() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch._C._is_any_autocast_enabled() and (torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")),
        composite_lp_aggregate(nowarn=True),
        str(skip_existing()),
    )


class CompiledStep:
    """Runs ``update`` as a graph wherever one is known to give the same.

    A situation's first step is eager, which builds whatever is built once. Its second is recorded. Its third runs both
    the graph and the eager update, and keeps the eager result.

    Attributes:
        counts: how many steps were "eager", "recorded", "replayed" or "compiled", how many of those were
            "checked", and how many "graphs" were compiled.
    """

    is_opaque_to_snapshots = True

    def __init__(self, update: Update) -> None:
        self._update = update
        self.counts: Counter[str] = Counter()
        self._known: dict[Hashable, tuple[Snapshot, dict[Hashable, _Situation]]] = {}
        self._situations: dict[Hashable, _Situation] = {}
        self._compiler = Compiler(str(type(update.loss).__name__), self.counts, self._say_once)
        self._state: _State | None = None
        self._latest: _Choice | None = None  # If a graph did all of the latest step.
        self._said: set[str] = set()
        self._new_in_a_row = self._resting = 0
        self._rest_from: Hashable = None
        self._changed = self._failure = ""
        self._has_gradients = True

    def __reduce__(self) -> tuple[type, tuple[Update]]:
        return CompiledStep, (self._update,)  # A copy makes graphs of its own.

    def run(self, batch: TensorDictBase) -> Outcome:
        """Do the whole step."""
        update, leaves = self._update, list[Tensor]()
        self._latest = None
        layout = take_apart(batch, leaves)
        if update.call is not update.loss:
            return self._eager(batch, "the loss takes statistics across ranks")
        if layout is None or any(x.requires_grad for x in leaves):
            return self._eager(batch, "the batch holds more than dense tensors with no gradient")
        shapes = tuple([(x.shape, x.dtype, x.device) for x in leaves])
        kind = (layout, shapes, update.actor_is_due, update.autocast, update.skip_non_finite, _torch_settings())
        if self._resting and self._rest_from in (None, kind):
            self._resting -= 1
            return self._eager(batch)
        try:
            state = self._keep_up()
        except Exception as error:  # It walks the user's objects, by private names of torch's.
            self._resting = _REST
            self._rest_from = None
            return self._eager_after(batch, "looking at the loss", error)
        situation = self._situations.get(kind)
        if situation is None or state.snapshot.problem:
            return self._meet(batch, kind, state.snapshot)
        self._new_in_a_row = 0
        if situation.is_eager:
            self._resting = _REST
            self._rest_from = kind
            return self._eager(batch)
        _release(state)
        graphs = situation.graphs.setdefault((state.descent.key, state.settings), [])
        for graph in sorted(graphs, key=lambda one: one.misses):
            attempt = self._check if graph.trust.is_due(leaves) else self._try
            outcome = attempt(situation, graph, state, Rows(batch, layout, leaves))
            if outcome is not None:
                situation.misses = max(situation.misses - 1, 0)
                return outcome
            graph.misses += 1
        situation.misses += bool(graphs)
        if situation.misses >= _PATIENCE:
            situation.is_eager = True
            return self._eager(batch, _UNEVEN + self._failure)
        if len(graphs) >= _MOST_VARIANTS:
            return self._eager(batch)
        return self._record(situation, graphs, state, batch, layout, leaves)

    def run_each(self, parts: Sequence[Rows]) -> Iterator[Outcome]:
        """Do a step on each part of one batch, when its outcome is asked for. The caller changes nothing between.

        After a graph's step no code of the user's has run, so the loss need not be looked at for the next.
        """
        update, is_undisturbed = self._update, _runs_no_other_code(self._update)
        chosen: dict[tuple[int, bool], _Choice] = {}
        for rows in parts:
            kind, outcome = (rows.leaves[0].shape[0] if rows.leaves else 0, update.actor_is_due), None
            choice, self._latest = chosen.get(kind) if rows.leaves else None, None
            if choice is not None and not choice.graph.trust.is_due(rows.leaves):
                outcome = self._try(*choice, rows, has_settings=not update.schedulers)
            outcome = outcome or self.run(rows.batch)
            if self._latest is not None and is_undisturbed:
                chosen[kind] = self._latest
            else:
                chosen.clear()
            yield outcome

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(f"Learner(compile=True): {message}.", stacklevel=2)

    def _eager(self, batch: TensorDictBase, reason: str | None = None) -> Outcome:
        if reason is not None:
            self._say_once(f"it updates eagerly, because {reason}")
        self.counts["eager"] += 1
        self._prepare_eager()
        return self._update.run(batch)

    def _prepare_eager(self) -> None:
        self._has_gradients = True
        self._latest = None
        if self._update.loss.tensor_placement.device.type != "cpu":
            return_counts(self._update.trained.optimizers)

    def _eager_after(self, batch: TensorDictBase, what: str, error: Exception) -> Outcome:
        outcome = self._eager(batch)  # It raises, if the batch or a network is at fault.
        self._say_once(f"it updates eagerly, because {what} failed: {first_line(error)}")
        return outcome

    def _give_up(self, situation: _Situation, reason: str | None = None) -> None:
        situation.is_eager = True
        situation.graphs.clear()
        if reason is not None:
            self._say_once(f"it updates eagerly, because {reason}")

    def _look(self) -> Snapshot:
        return Snapshot(
            {"loss": self._update.loss, "the optimiser's parameters": tuple(self._update.trained.stepped())}
        )

    def _descent_settings(self) -> tuple[Hashable, bool]:
        """Return the groups that are clipped, and whether the graph should go on past the gradients."""
        update = self._update
        names = tuple(update.max_grad_norm) if isinstance(update.max_grad_norm, Mapping) else None
        # With no compiler, the optimiser's own kernels are the faster way on the CPU.
        pays = self._compiler.works or update.loss.tensor_placement.device.type != "cpu"
        return names, pays and update.accumulate == 1 and not update.accumulator.count

    def _keep_up(self) -> _State:
        """Return the state of the loss and of the optimisers, looking anew only if either has changed."""
        update, state = self._update, self._state
        if (
            state
            and state.settings == self._descent_settings()
            and state.snapshot.is_current()
            and state.descent.is_current()
        ):
            return state
        update.loss.sync_networks()
        update.trained.follow_the_loss()
        snapshot = self._look()
        if snapshot.key not in self._known:
            if len(self._known) >= _MOST_REMEMBERED:
                del self._known[next(iter(self._known))]
            self._changed = "the batch" if state is None else snapshot.difference(state.snapshot)
        # The first snapshot stays with its key, which has the ids of some of its objects.
        self._known[snapshot.key] = self._known.pop(snapshot.key, (snapshot, {}))
        self._situations = self._known[snapshot.key][1]
        self._compiler.prepare_for(update.loss.tensor_placement.device)
        settings = self._descent_settings()
        descent = Descent(update, {id(x): i for i, x in enumerate(snapshot.tensors)}, settings[1])
        held = [part.coefficient_set for part in update.loss.modules() if isinstance(part, LossModule)]
        moving = [one for one in held if one.copied]
        self._state = _State(snapshot, descent, settings, [*snapshot.tensors, *descent.tensors], moving)
        return self._state

    def _meet(self, batch: TensorDictBase, kind: Hashable, snapshot: Snapshot) -> Outcome:
        """Do the first step in a situation."""
        reason = snapshot.problem
        self._changed = "the batch's layout" if self._situations else self._changed
        if len(self._situations) >= _MOST_REMEMBERED:
            del self._situations[next(iter(self._situations))]
        self._situations[kind] = _Situation()
        self._new_in_a_row += 1
        if reason or self._new_in_a_row >= _PATIENCE:
            if reason is None and not any("at every step" in said for said in self._said):
                reason = (
                    f"{self._changed} changes at every step. A number in a tensor or a coefficient may do that freely"
                )
            self._resting = _REST
            self._rest_from = None
            self._new_in_a_row = _PATIENCE - 4
        return self._eager(batch, reason)

    def _record(
        self,
        situation: _Situation,
        graphs: list[Graph],
        state: _State,
        batch: TensorDictBase,
        layout: Layout,
        leaves: Sequence[Tensor],
    ) -> Outcome:
        update, restore = self._update, self._update.remember()
        self.counts["recorded"] += 1
        self._has_gradients = True
        state.descent.refresh_settings()
        try:
            captured = capture(update, self._look, state.snapshot, state.descent, batch, layout, leaves)
        except Exception as error:  # The user's code may do anything under a recorder.
            restore()
            outcome = self._eager_after(batch, "recording the update", error)
            self._give_up(situation)
            return outcome
        if isinstance(captured, NotCaptured):
            if captured.reason is not None:
                self._give_up(situation, captured.reason)
            self._prepare_eager()
            return update.finish(captured.outcome, batch, restore)
        if isinstance(captured, Unrepeatable):
            done = self._conclude(captured.results, True, captured.outputs, state, Rows(batch), restore)
            self._give_up(situation, f"writing its graph failed: {first_line(captured.error)}")
            return done or self._eager(batch)
        graph = Graph(captured)
        self._state = None if captured.rewritten else state
        graphs.append(graph)
        if not graph.assumes_values:  # Any other is compiled once a second batch has kept its assumptions.
            self._compiler.compile(graph, captured.recording.tensors)
        done = self._conclude(graph.results, graph.assumes_values, captured.outputs, state, Rows(batch), restore)
        return done or self._eager(batch)

    def _check(self, situation: _Situation, graph: Graph, state: _State, rows: Rows) -> Outcome | None:
        """``_try``, in which the graph works on copies, and the eager update does the step and is compared with it."""
        update, rewind = self._update, self._update.remember_noise()
        batch, leaves = rows.batch, rows.leaves
        state.descent.refresh_settings()
        inputs = graph.inputs(state.tensors, leaves)
        try:
            trial = Trial(graph, inputs)
            if not graph.is_final and trial.outputs[0].item() == DONE:
                self._compiler.compile(graph, inputs)
                rewind()
                trial = Trial(graph, inputs)
        except Exception as error:
            rewind()
            return self._after_failure(situation, graph, batch, error)
        rewind()
        status = trial.outputs[0].item()
        if status == BROKEN_ASSUMPTION:
            return None

        def compare(outcome: Outcome) -> str | None:
            if status == BAD_GRADIENT:
                return "whether the gradient is finite"
            now = self._look().tensors if graph.rewritten else []  # The eager step has replaced those.
            written = [now[at] if at in graph.rewritten else inputs[place] for place, at in graph.written]
            return trial.difference(graph.results.of_eager(outcome, batch, state.tensors), written, state.descent)

        replaced, restore = [batch.get(key, None) for key in graph.results.written], update.remember()
        self._prepare_eager()
        outcome = update.compute_gradients(batch)
        difference = None if graph.results.descends else compare(outcome)
        outcome = update.finish(outcome, batch, restore)
        difference = compare(outcome) if graph.results.descends else difference
        self.counts.update(["checked", "replayed" if graph.compiled is None else "compiled"])
        if outcome.metrics.get("skipped", False):
            return outcome
        if difference is None:
            graph.trust.note_agreement(leaves, replaced)
        elif not graph.trust.survives_a_difference():
            self._give_up(situation, f"its graph and the eager update differ in {difference}. {_HIDDEN}")
        return outcome

    def _after_failure(
        self, situation: _Situation, graph: Graph, batch: TensorDictBase, error: Exception
    ) -> Outcome | None:
        self._failure = f". A graph also failed: {first_line(error)}"
        if graph.assumes_values:  # Past a broken assumption that is to be expected.
            return None
        outcome = self._eager_after(batch, "its graph", error)
        self._give_up(situation)
        return outcome

    def _try(
        self, situation: _Situation, graph: Graph, state: _State, rows: Rows, has_settings: bool = False
    ) -> Outcome | None:
        """Do the step with a graph; or change nothing and return ``None``, if it is not one for this batch."""
        _release(state)
        if not has_settings:
            state.descent.refresh_settings()
        for position in graph.rewritten:  # An eager step leaves the old tensor as it is, for whoever holds it.
            state.tensors[position] = state.tensors[position].detach().clone()
            state.snapshot.put(position, state.tensors[position])
        inputs = graph.inputs(state.tensors, rows.leaves)
        # A whole compiled step writes last. Any other may have written before it stops or is refused.
        if graph.compiled is None or not graph.results.descends:
            restore = self._update.remember()
        else:
            restore = self._update.remember_noise() if graph.draws else lambda: None
        try:
            outputs = graph(inputs)
        except Exception as error:
            restore()
            return self._after_failure(situation, graph, rows.batch, error)
        self._latest = _Choice(situation, graph, state) if graph.results.descends else None
        outcome = self._conclude(graph.results, graph.assumes_values, outputs, state, rows, restore)
        if outcome is not None:
            self.counts["replayed" if graph.compiled is None else "compiled"] += 1
        return outcome

    def _conclude(
        self,
        results: Results,
        assumes_values: bool,
        outputs: Sequence[Tensor],
        state: _State,
        rows: Rows,
        restore: Restore,
    ) -> Outcome | None:
        update, descent = self._update, state.descent
        must_ask = outputs[0].is_cpu or not results.descends or assumes_values or not update.skip_non_finite
        status = outputs[0].item() if must_ask else DONE
        if status != DONE:
            restore()
            self._latest = None
            return self._eager(rows.batch) if status == BAD_GRADIENT else None
        if self._has_gradients:
            update.trained.clear_gradients()
        self._has_gradients = not results.descends
        outcome = results.unpack(outputs, rows, state.tensors)
        if not results.descends:
            return update.finish(outcome, rows.batch, restore)
        for optimizer in update.trained.optimizers:
            note_step(optimizer)
        update.count_update(moves_targets=not descent.moves_targets)
        return outcome
