"""Chooses for each batch between a graph and the eager update, so that both give the same."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensordict import TensorDictBase
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from rlcore.core.updaters import HardUpdate, SoftUpdate
from rlcore.networks.direct.adam import note_step
from rlcore.networks.tensordicts import take_apart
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
from rlcore.training.compiled.descent import return_counts
from rlcore.training.compiled.graph import Graph
from rlcore.training.compiled.ranks import MOST_VARIANTS, ranks_of
from rlcore.training.compiled.situations import PATIENCE, Eager, Situation, Situations, State
from rlcore.training.compiled.trial import Trial
from rlcore.training.rows import Rows
from rlcore.training.update import Outcome, Restore, Update

_UNEVEN = (
    "values steer Python or decide shapes, and differ from batch to batch. A memory with no state keys, or with "
    "dropout, needs whole padded episodes or slices of one length. A layer that looks ahead, and a statistic over the "
    "batch other than a plain BatchNorm's, need batches with no padding"
)
_HIDDEN = "Some code computes outside torch's operators, or reads a setting that cannot be watched"


class _Choice(NamedTuple):
    situation: Situation
    graph: Graph
    state: State


def _runs_no_other_code(update: Update) -> bool:
    """Say whether schedulers and updater are the libraries' own, and hold no function."""
    held = [
        x
        for one in update.schedulers
        for value in vars(one).values()
        for x in (value if type(value) is list else [value])
    ]
    return (
        all(type(one) in (SoftUpdate, HardUpdate) and "step" not in vars(one) for one in update.updaters)
        and all(type(one).__module__ == LRScheduler.__module__ for one in update.schedulers)
        and not any(callable(x) or isinstance(x, LRScheduler) for x in held)
    )


class CompiledStep:
    """Runs ``update`` as a graph wherever one is known to give the same.

    A situation's first step is eager, and its second is recorded. Its third runs both the graph and the eager update,
    and keeps the eager result.

    Attributes:
        counts: how many steps were "eager", "recorded", "replayed" or "compiled", how many of those were
            "checked", and how many "graphs" were compiled.
    """

    is_opaque_to_snapshots = True

    def __init__(self, update: Update) -> None:
        self._update = update
        self.counts: Counter[str] = Counter()
        self._compiler = Compiler(str(type(update.loss).__name__), self.counts, self._say_once)
        self._situations = Situations(update, self._compiler)
        self._ranks = ranks_of(update)
        self._latest: _Choice | None = None  # If a graph did all of the latest step.
        self._said: set[str] = set()
        self._failure = ""
        self._has_gradients = True

    def __reduce__(self) -> tuple[type, tuple[Update]]:
        return CompiledStep, (self._update,)  # A copy makes graphs of its own.

    def run(self, batch: TensorDictBase) -> Outcome:
        """Do the whole step."""
        leaves, ranks = list[Tensor](), self._ranks
        self._latest = None
        rows = Rows(batch, take_apart(batch, leaves), leaves)
        found = self._situations.of(rows) if ranks.obstacle is None else Eager(ranks.obstacle)
        if isinstance(found, Eager):
            ranks.agreed(None)
            return self._eager(batch, found.reason)
        situation, state = found
        state.release_coefficients()
        graphs = situation.graphs.setdefault((state.descent.key, state.settings), {})
        likeliest_first = sorted(graphs.items(), key=lambda item: item[1].misses)
        offers = ranks.agreed((number, graph.trust.is_due(leaves)) for number, graph in likeliest_first)
        if offers is None:
            return self._eager(batch)
        for number, is_due in offers:
            outcome = (self._check if is_due else self._try)(situation, graphs[number], state, rows)
            if outcome is not None:
                situation.misses = max(situation.misses - 1, 0)
                return outcome
            graphs[number].misses += 1
        situation.misses += bool(graphs)
        if situation.misses >= PATIENCE:
            self._give_up(situation, _UNEVEN + self._failure)
        if ranks.any_of(situation.is_eager or len(graphs) >= MOST_VARIANTS)[0]:
            return self._eager(batch)
        return self._record(situation, graphs, state, rows)

    def run_each(self, parts: Sequence[Rows]) -> Iterator[Outcome]:
        """Do a step on each part of one batch, when its outcome is asked for. The caller changes nothing between.

        After a graph's step no code of the user's has run, so the loss need not be looked at for the next.
        """
        update, is_undisturbed = self._update, _runs_no_other_code(self._update) and not self._ranks.are_several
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
        self.counts["eager"] += 1
        self._prepare_eager()
        outcome = self._update.run(batch)  # It raises, if the batch or a network is at fault.
        if reason is not None:
            self._say_once(f"it updates eagerly, because {reason}")
        return outcome

    def _prepare_eager(self) -> None:
        self._has_gradients = True
        self._latest = None
        if self._update.loss.tensor_placement.device.type != "cpu":
            return_counts(self._update.trained.optimizers)

    def _give_up(self, situation: Situation, reason: str | None = None) -> None:
        situation.is_eager = True
        situation.graphs.clear()
        if reason is not None:
            self._say_once(f"it updates eagerly, because {reason}")

    def _record(self, situation: Situation, graphs: dict[int, Graph], state: State, rows: Rows) -> Outcome:
        update, batch, restore = self._update, rows.batch, self._update.remember()
        self.counts["recorded"] += 1
        self._has_gradients = True
        state.descent.refresh_settings()
        try:
            captured = capture(update, self._ranks, self._situations.look, state.snapshot, state.descent, rows)
        except Exception as error:  # The user's code may do anything under a recorder.
            if self._ranks.are_several:
                error.add_note("The other ranks cannot follow. If the update works with compile=False, pass that.")
                raise
            restore()
            outcome = self._eager(batch, f"recording the update failed: {first_line(error)}")
            self._give_up(situation)
            return outcome
        if isinstance(captured, NotCaptured):
            if captured.reason is not None:
                self._give_up(situation, captured.reason)
            self._prepare_eager()
            return update.finish(captured.outcome, batch, restore)
        if isinstance(captured, Unrepeatable):
            done = self._conclude(captured.results, True, captured.outputs, state, rows, restore)
            self._give_up(situation, f"writing its graph failed: {first_line(captured.error)}")
            return done or self._eager(batch)
        graph = graphs[self.counts["recorded"]] = Graph(captured)
        graph.assumes_values |= self._ranks.are_several  # Another rank's may.
        if captured.rewritten:
            self._situations.look_anew()
        if not graph.assumes_values:  # Any other is compiled once a second batch has kept its assumptions.
            self._compiler.compile(graph, captured.recording.tensors)
        done = self._conclude(graph.results, graph.assumes_values, captured.outputs, state, rows, restore)
        return done or self._eager(batch)

    def _check(self, situation: Situation, graph: Graph, state: State, rows: Rows) -> Outcome | None:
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
            now = self._situations.look().tensors if graph.rewritten else []  # The eager step has replaced those.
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
        self, situation: Situation, graph: Graph, batch: TensorDictBase, error: Exception
    ) -> Outcome | None:
        self._failure = f". A graph also failed: {first_line(error)}"
        self._ranks.answer(graph.not_called)
        if graph.assumes_values:  # Past a broken assumption that is to be expected.
            return None
        outcome = self._eager(batch, f"its graph failed: {first_line(error)}")
        self._give_up(situation)
        return outcome

    def _try(
        self, situation: Situation, graph: Graph, state: State, rows: Rows, has_settings: bool = False
    ) -> Outcome | None:
        """Do the step with a graph; or change nothing and return ``None``, if it is not one for this batch."""
        state.release_coefficients()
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
        state: State,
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
