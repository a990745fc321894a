"""Runs a recurrent network so that each step is seen after its own episode's history, and no other.

The batch is cut into runs of consecutive steps. The next observation of a step continues that step's history,
and so does an action that was not the one taken: each is a branch off the history, and does not enter it.
"""

from __future__ import annotations

import contextlib
import contextvars
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from rlcore.batch.entries import is_nested, leaves
from rlcore.batch.errors import show
from rlcore.batch.history import RESPAWN, Entries, History
from rlcore.batch.inputs import over
from rlcore.batch.keys import Key, is_under, join, parts
from rlcore.batch.segments import Segments, as_rows, row_length, split
from rlcore.batch.timeline import equal
from rlcore.batch.transitions import Frame, Transitions
from rlcore.functional.host import is_recorded, is_traced, note_one_off
from rlcore.functional.shapes import InputError, any_to
from rlcore.internals import Dropout, unobserved
from rlcore.networks.call import Call
from rlcore.networks.calling import marker_keys, next_states, reads, state_keys
from rlcore.networks.known import MEMORIES
from rlcore.networks.sequences.batch_stats import with_joint_statistics
from rlcore.networks.sequences.branches import off_history
from rlcore.networks.sequences.memory import Behaviour
from rlcore.networks.sequences.sequence_call import Work
from rlcore.networks.sequences.stepping import Stepper, choose
from rlcore.networks.side_effects import same_noise

_REFUSAL = contextvars.ContextVar[Callable[[str], str] | None]("rlcore_memory_refusal", default=None)


def _cut(entries: Entries, start: int, stop: int | None = None) -> Entries:
    if not start and stop is None:
        return entries
    return {key: value[:, start:stop] for key, value in entries.items()}


def _length(entries: Entries) -> int:
    return next(iter(entries.values())).shape[1]


def _chain(pieces: list[Entries]) -> Entries:
    return {key: torch.cat([piece[key] for piece in pieces], 1) for key in pieces[0]}


def _with_real_padding(runs: Segments, has_padding: bool) -> Segments:
    """Repeat a real step as padding. Zeros may be no valid input: an empty sentence, or a logarithm's pole."""
    if not has_padding or (not is_traced() and runs.valid.all()):
        return runs
    real = runs.index.flatten()[runs.valid.flatten().to(torch.uint8).argmax(0, keepdim=True)]
    return replace(runs, index=torch.where(runs.valid, runs.index, real), whole=False)


def _stored_leaves(step: Transitions, key: Key) -> list[Key]:
    stored = step.input(key)
    return [] if stored is None else [leaf for leaf, _ in leaves(key, stored)] if is_nested(stored) else [key]


class _Unroller:
    """One call of one recurrent module on one frame."""

    def __init__(
        self, name: str, module: Any, call: Call, work: Work, frame: Frame, values: dict[Key, Any], behaviour: Behaviour
    ) -> None:
        self.name = name
        self.frame = frame
        self.step = frame.step
        self.behaviour = behaviour
        self._work = work
        self._terms = call
        self._whole = cast(nn.Module, call.network)
        self.states = state_keys(module)
        self.markers = marker_keys(module)
        memory = self.states + self.markers
        self.inputs = {
            key: x
            for key, x in values.items()
            if isinstance(x, Tensor) and not any(is_under(key, one) for one in memory)
        }
        if not self.inputs:
            raise self.step.missing(next(key for key in module.in_keys if key not in memory))
        self.continues = behaviour.time == "past"
        self.has_statistics = behaviour.batch_statistics and self._whole.training
        self.group: Key = ()  # Where the agents lie that can start anew on their own.
        self.branched = False

    def _runs(self) -> list[Segments]:
        """Return the batch's runs. Padding after a run is harmless only to a module that looks at its past alone."""
        step, timeline, behaviour = self.step, self.step.timeline, self.behaviour
        padding: Literal["some", "none", "one run"] = "some" if self.continues and not self.has_statistics else "none"
        padding = "one run" if behaviour.arrangement.is_single else padding
        states, markers = state_keys(self._whole), marker_keys(self._whole)
        observed = [key for key in reads(self._whole) if key not in states + markers and key not in self.frame.written]
        observed = [leaf for key in observed for leaf in _stored_leaves(step, key)]
        may_reset = is_recorded() and padding == "some" and self._can_reset_by_masks()
        name = f"runs {observed, markers, states, padding, behaviour.ignores_order, may_reset}"
        if name not in step.cache:
            start, fresh = timeline.runs([*observed, *markers], states)
            if behaviour.ignores_order:
                real = timeline.real if timeline.real is not None else ~step.entries.never()
                start = real & timeline.preceding(~real, True)
            if may_reset and self._needs_resets(start, states):
                groups = [as_rows(timeline, start, fresh, step.burn_in)]
            else:
                groups = list(split(timeline, start, fresh, step.burn_in, padding))
            step.cache[name] = [_with_real_padding(one, timeline.real is not None or not one.whole) for one in groups]
        runs: list[Segments] = step.cache[name]
        return runs

    def _needs_resets(self, start: Tensor, states: list[Key]) -> bool:
        step = self.step
        with unobserved():  # Masks serve every batch, so a graph need not check that this one needed them.
            if row_length(step.timeline, start) is not None:
                return False
        is_stored = not self._terms.withheld and all(_stored_leaves(step, key) for key in states)
        # A first state that the module learns must get no gradient, and not zeros, if only the burn-in starts from it.
        return is_stored or not step.burn_in or bool((start & ~step.timeline.burn_in(step.burn_in)).any())

    def _can_reset_by_masks(self) -> bool:
        """Say whether ``Stepper.with_resets`` gives what the runs give. Its noise would fall on other steps."""
        return bool(self.states) and self.step.timeline.spans is None and not self._drops_out()

    def _drops_out(self) -> bool:
        layers = [one for one in self._whole.modules() if one.training and isinstance(one, Dropout | nn.RNNBase)]
        return any(one.p if isinstance(one, Dropout) else one.dropout for one in layers)

    def _stepper(self) -> Stepper:
        run = partial(self._work, self._terms)
        return Stepper(run, self.step, self.behaviour.arrangement, self.states, self.markers, self.group)

    def __call__(self, call: Call, work: Work) -> Entries:
        self._terms = call
        self._work = work
        groups = self._runs()
        if call.of_now is None:
            return self._on(groups)
        both = self._both_frames(groups[0])
        if both is None:
            with torch.no_grad():
                return self._on(groups)
        call.of_now.update({key: self._in_batch(x[:, :-1], 0) for key, x in both.items()})
        return {key: self._in_batch(x[:, 1:].detach(), 0) for key, x in both.items()}

    def _both_frames(self, rows: Segments) -> Entries | None:
        """Return the outputs on each row's steps and on one more, if each next frame is just the following step."""
        if not rows.in_rows or rows.starts is not None or rows.warm or self._drops_out():
            return None
        history = History(self.frame, rows, self.inputs, self.states + self.markers, self.continues)
        if not history.moves_by_one or RESPAWN in history.own:
            return None
        ((branch, _),) = history.branches()
        if not all(equal(history.happened[key], x, 0) for key, x in branch.items()):
            return None
        branch |= self._marks(rows, _length(branch))
        outputs = self._evaluate(branch, branch, self._first_state(history))
        return {key: x for key, x in outputs.items() if parts(key)[0] != "next"}

    def _on(self, groups: list[Segments]) -> Entries:
        step = self.step
        if groups[0].in_rows:
            rows = groups[0]
            outputs = self._unroll(rows) if rows.starts is None else self._with_resets(rows)
            return {key: self._in_batch(x, rows.warm) for key, x in outputs.items() if parts(key)[0] != "next"}
        source = torch.zeros(step.batch_size.numel(), dtype=torch.long)
        pieces, filled = [], 0
        for runs in groups:
            outputs = self._unroll(runs)
            valid, index = runs.valid[:, runs.warm :], runs.index[:, runs.warm :]
            pieces.append({key: value[valid] for key, value in outputs.items()})
            count = int(valid.sum())
            source = source.to(index.device)
            source[index[valid]] = torch.arange(filled, filled + count, device=index.device)
            filled += count
        # Steps that count in nothing show a real step's output, which is valid whatever it stands for.
        joined = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
        return {key: value[source].unflatten(0, step.batch_size) for key, value in joined.items()}

    def _with_resets(self, rows: Segments) -> Entries:
        history = History(self.frame, rows, self.inputs, self.states + self.markers, self.continues)
        self.group = history.group
        firsts = self._first_state(history, rows.index.shape[1])
        is_complete = all(any(is_under(key, one) for key in firsts) for one in self.states)
        branches = self.frame.is_next or any(
            history.happened[key] is not history.own[key] for key in self._kept(history.own)
        )
        marks = self._marks(rows, rows.index.shape[1])
        return self._stepper().with_resets(history, marks, firsts, is_complete, branches)

    def _in_batch(self, x: Tensor, warm: int) -> Tensor:
        """Return the rows' outputs in the batch's layout. The burn-in shows those of the first step after it."""
        x = torch.cat([x[:, :1].expand(-1, warm, *x.shape[2:]), x], 1) if warm else x
        dim, size = self.step.timeline.dim, self.step.batch_size
        if len(size) == 2 and dim == 1:
            return x
        return x.reshape(*size[:dim], *size[dim + 1 :], size[dim], *x.shape[2:]).movedim(len(size) - 1, dim)

    def _unroll(self, runs: Segments) -> Entries:
        """Return the outputs at each step after the burn-in."""
        history = History(self.frame, runs, self.inputs, self.states + self.markers, self.continues)
        happened = history.happened
        skip = runs.warm
        self.group = history.group
        self.branched = False
        marks, state = self._marks(runs, _length(happened)), self._first_state(history)
        happened = {**happened, **marks}
        start = skip if self.states else 0
        if start:
            with torch.no_grad():
                state = self._warmed(_cut(happened, 0, start), state)
        result: Entries = {}
        for branch, served in history.branches():
            outputs = self._evaluate(_cut(happened, start), _cut({**branch, **marks}, start), state)
            outputs = {key: value for key, value in outputs.items() if parts(key)[0] != "next"}
            picked = _cut(history.at_steps(outputs, start), skip)
            result = choose(served[:, skip:], picked, result) if result else picked
        unseen = history.unseen(self.branched)
        if unseen is None or not unseen.any():
            return result
        return choose(unseen[:, skip:], _cut(self._from_next_state(history, marks), skip), result)

    def _first_state(self, history: History, steps: int = 1) -> Entries:
        """Return the stored state at each run's first ``steps``, which is zero where an episode begins."""
        runs, state = history.runs, {}
        for key in [leaf for one in self.states for leaf in _stored_leaves(self.step, one)]:
            is_withheld = any(is_under(key, one) for one in self._terms.withheld)
            if is_withheld and any(isinstance(one, MEMORIES) and key in one.in_keys for one in self._whole.modules()):
                continue  # torchrl's modules make their own zeros, of their own size.
            if key not in runs.first_states:
                stored = self.step.input(key)
                first = (stored[:, :steps] if runs.whole else history.gather(stored, runs.index[:, :steps])).detach()
                runs.first_states[key] = first.masked_fill(over(runs.fresh, first), 0)
            state[key] = torch.zeros_like(runs.first_states[key]) if is_withheld else runs.first_states[key]
        return state

    def _marks(self, runs: Segments, length: int) -> Entries:
        """Return the module's ``is_init`` entries: true at the first position of a run that begins an episode."""
        marks = {}
        for key in self.markers:
            if (key, length) not in runs.marks:
                stored = self.step.lookup(key)
                trailing = (1,) if stored is None else stored.shape[self.step.ndim :]
                mark = runs.marks[key, length] = runs.valid.new_zeros(len(runs.fresh), length, *trailing)
                mark[:, : runs.fresh.shape[1]] = over(runs.fresh, mark)
            marks[key] = runs.marks[key, length]
        return marks

    def _from_next_state(self, history: History, marks: Entries) -> Entries:
        """Evaluate each next observation from the state that was stored with it, which has seen the steps between."""
        stored = {key: self.step.lookup(key, ahead=True) for key in self.states}
        if not stored or self._terms.withheld or any(value is None for value in stored.values()):
            keep = f", or keep {show([join('next', key) for key in stored])} in the batch" if stored else ""
            raise InputError(
                "the transitions span several steps, and the batch lacks some of the observations or actions between, "
                f"which a recurrent network needs. Sample slices and call rlcore.n_step on the sample{keep}."
            )
        runs = history.runs.index
        state = {
            key: history.gather(self.step.input(key, True), runs).flatten(0, 1)[:, None]
            for one in stored
            for key in _stored_leaves(self.step, one)
        }
        entries = {key: value.flatten(0, 1)[:, None] for key, value in history.own.items() if key != RESPAWN}
        entries.update({key: mark.new_zeros(runs.numel(), 1, *mark.shape[2:]) for key, mark in marks.items()})
        outputs = self._pass(entries, state)
        return {key: value[:, 0].unflatten(0, runs.shape) for key, value in outputs.items() if parts(key)[0] != "next"}

    def _kept(self, entries: Entries) -> list[Key]:
        """Return the keys that reach the memory. Others may join after it, as an action often does."""
        remembered = self.behaviour.remembered
        return [
            key
            for key in entries
            if remembered is None or key == RESPAWN or any(is_under(key, one) for one in remembered)
        ]

    def _needs_steps(self, history: Entries) -> bool:
        respawns = bool(self.states) and RESPAWN in history and bool(history[RESPAWN][:, 1:].any())
        return respawns or self.behaviour.one_step

    def _warmed(self, history: Entries, state: Entries) -> Entries:
        """Return the state after some steps."""
        if self._needs_steps(history):
            return self._stepper().through(None, history, state)[1]
        return {key: x[:, -1:] for key, x in next_states(self._pass(history, state), self.states).items()}

    def _evaluate(self, history: Entries, branch: Entries, state: Entries) -> Entries:
        if _length(branch) == 1:
            return self._pass(branch, state)
        branches = not all(
            history[key] is branch[key] or equal(history[key], branch[key], 0) for key in self._kept(branch)
        )
        self.branched = self.branched or branches
        if not (branches or self._needs_steps(history)):
            return self._pass(branch, state)
        if not self.states:
            return self._off_history(history, branch)
        return self._stepper().through(history if branches else None, branch, state)[0]

    def _off_history(self, history: Entries, branch: Entries) -> Entries:
        """Evaluate each step of the branch after the history's steps before it, for a module with no state."""
        length, carriers = _length(branch), self.behaviour.carriers
        if carriers and RESPAWN not in history and self._context(history) is None:
            return off_history(self._terms, carriers, partial(self._run, history, {}), partial(self._run, branch, {}))
        warnings.warn(
            f"{self.name} remembers an action that the loss replaces, and has no state to resume from. So each step "
            "replays its history, in a time that is quadratic in an episode's length. Let it write a state under "
            '"next", or let the action join after its memory.',
            stacklevel=2,
        )
        return _chain(
            [_cut(self._pass(_chain([_cut(history, 0, t), _cut(branch, t, t + 1)]), {}), t) for t in range(length)]
        )

    def _for_agents(self, respawn: Tensor, key: Key, value: Tensor) -> bool:
        return self.step.layout.for_agents(respawn, self.group, key, value)

    def _run(self, entries: Entries, state: Entries, call: Call) -> Entries:
        """Run the module on its own copies of state and marks. It may change them, and other calls need them too."""
        marks = {key: entries[key].clone() for key in self.markers}
        state = {key: value.clone() for key, value in state.items()}
        return self.behaviour.arrangement.call(partial(self._work, call), self.step, {**entries, **marks}, state)

    def _takes(self, entries: Entries, steps: int) -> bool:
        """Say whether a replica of the module can be called on so many steps."""
        sample = {key: x[:1, :steps].clone() for key, x in entries.items() if key != RESPAWN}
        try:
            with same_noise(entries.values()), torch.no_grad():
                self._run(sample, {}, self._terms.but(is_apart=True, forwards={}))
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            return False
        return True

    def _context(self, entries: Entries) -> int | None:
        """Return the number of steps that the module must be given, if it cannot take these."""
        context, length = self.behaviour.context, _length(entries)
        if context is None or self.states:
            return None
        if length > context.longest and not context.is_limit:
            note_one_off()
            too_many, steps = length + 1, length
            while context.longest + 1 < too_many:
                context.longest, too_many = (
                    (steps, too_many) if self._takes(entries, steps) else (context.longest, steps)
                )
                steps = (context.longest + too_many) // 2
            context.is_limit = context.longest < length
        is_unfit = (context.is_limit and length > context.longest) or (context.is_fixed and length < context.longest)
        return context.longest if is_unfit else None

    def _call(self, entries: Entries, state: Entries) -> Entries:
        """Run the module on any number of steps. Past its context, the window moves on by one for each."""
        context, length = self._context(entries), _length(entries)
        if context is None:
            return self._run(entries, state, self._terms)
        if length < context:
            places = torch.arange(context, device=next(iter(entries.values())).device).clamp_max(length - 1)
            return _cut(self._run({key: x[:, places] for key, x in entries.items()}, state, self._terms), 0, length)
        windows = [self._run(_cut(entries, t, t + context), state, self._terms) for t in range(length - context + 1)]
        return _chain([windows[0], *[_cut(one, context - 1) for one in windows[1:]]])

    def _pass(self, entries: Entries, state: Entries) -> Entries:
        """Run the module, clearing the memory of each agent that starts anew.

        A state is cleared at the first position only. A module with none is run again from each such position.
        """
        entries = dict(entries)
        respawn = entries.pop(RESPAWN, None)
        if respawn is None:
            return self._call(entries, state)
        told = [key for key in self.markers if self._for_agents(respawn, key, entries[key])]
        entries.update({key: entries[key] | over(respawn, entries[key]) for key in told})
        first = respawn[:, :1]
        cleared = [key for key, value in state.items() if self._for_agents(first, key, value)]
        state = {**state, **{key: state[key].masked_fill(over(first, state[key]), 0) for key in cleared}}
        outputs = self._call(entries, state)
        if self.states or told:
            return outputs
        for t in any_to(respawn.transpose(0, 1), 1)[1:].nonzero().flatten().add(1).tolist():
            anew = self._call(_cut(entries, t), state)
            for key, value in anew.items():
                restarted = respawn[:, t : t + 1].expand(-1, value.shape[1], *respawn.shape[2:])
                if self._for_agents(restarted, key, value):
                    later = torch.where(over(restarted, value), value, outputs[key][:, t:])
                    outputs[key] = torch.cat([outputs[key][:, :t], later], 1)
        return outputs


@contextlib.contextmanager
def refusing_memory(explain: Callable[[str], str]) -> Iterator[None]:
    """Within the block a network with a memory is refused. ``explain`` makes the message from its name."""
    token = _REFUSAL.set(explain)
    try:
        yield
    finally:
        _REFUSAL.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unroll(
    name: str, module: Any, call: Call, work: Work, frame: Frame, values: dict[Key, Any], behaviour: Behaviour
) -> Entries:
    """Return what ``work`` writes at each step of the frame, given that step's episode.

    It runs ``module``, the call's network or some of its stages, on ``values``.
    """
    if (explain := _REFUSAL.get()) is not None:
        raise InputError(explain(name))
    unroller = _Unroller(name, module, call, work, frame, values, behaviour)
    return with_joint_statistics(module, call, work, unroller) if unroller.has_statistics else unroller(call, work)
