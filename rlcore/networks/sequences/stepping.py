"""Takes a module with a state through time, one step of each row in a call, as when it acted."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchrl.modules import set_recurrent_mode

from rlcore.batch.history import RESPAWN, Entries, History
from rlcore.batch.inputs import over
from rlcore.batch.keys import Key, is_under, join, parts
from rlcore.batch.transitions import Transitions
from rlcore.networks.scope import Scope
from rlcore.networks.sequences.sequence_call import ACTING, Arrangement, Run


def choose(where: Tensor, chosen: Entries, others: Entries) -> Entries:
    """Return the ``chosen`` entries where a flag is set, and the ``others`` elsewhere."""
    return {key: torch.where(over(where, value), value, others[key]) for key, value in chosen.items()}


def _each(function: Callable[[Tensor], Tensor], entries: Entries) -> Entries:
    return {key: function(x) for key, x in entries.items()}


def _steps(entries: Entries) -> Iterator[Entries]:
    return (
        dict(zip(entries, step, strict=True)) for step in zip(*[x.unbind(1) for x in entries.values()], strict=True)
    )


def _stacked(steps: Sequence[Entries]) -> Entries:
    return {key: torch.stack([one[key] for one in steps], 1) for key in steps[0] if parts(key)[0] != "next"}


@dataclass
class Stepper:
    """Entries are ``[rows, steps, ...]``, and those of one step ``[rows, ...]``.

    Attributes:
        run: does the module's work on a scope.
        states, markers: its keys of recurrent state and of ``is_init``.
        group: where the agents of ``RESPAWN`` lie.
    """

    run: Run
    step: Transitions
    arrangement: Arrangement
    states: Sequence[Key]
    markers: Sequence[Key]
    group: Key

    def __post_init__(self) -> None:
        self._read_as: dict[Key, Key | None] = {}

    def _once(self, entries: Entries, state: Entries) -> Entries:
        """Run the module on one step, and on copies of its own. It clears the memory of each agent that starts anew."""
        values = {key: x.clone(memory_format=torch.contiguous_format) for key, x in (entries | state).items()}
        if (respawn := values.pop(RESPAWN, None)) is not None:
            for key in (*self.markers, *state):
                if self.step.layout.for_agents(respawn, self.group, key, values[key]):
                    values[key] = values[key].masked_fill(over(respawn, values[key]), key in self.markers)
        if self.arrangement != ACTING:
            outputs = self.arrangement.call(self.run, self.step, _each(lambda x: x[:, None], values), {})
            return _each(lambda x: x.squeeze(1), outputs)
        scope = Scope(values, next(iter(values.values())).shape[:1], self.step)
        self.run(scope)
        return {key: value for key, value in scope.written.items() if isinstance(value, Tensor)}

    def _state_in(self, outputs: Entries) -> Entries:
        for key in outputs.keys() - self._read_as.keys():
            is_state = any(is_under(key, join("next", one)) for one in self.states)
            self._read_as[key] = join(parts(key)[1:]) if is_state else None
        return {name: x for key, x in outputs.items() if (name := self._read_as[key]) is not None}

    def _all_at_once(self, entries: Entries, states: Entries) -> Entries:
        """Run the module on every step from a state of its own."""
        size = next(iter(entries.values())).shape[:2]
        outputs = self._once(*[_each(lambda x: x.flatten(0, 1), one) for one in (entries, states)])
        return _each(lambda x: x.unflatten(0, size), outputs)

    def through(self, history: Entries | None, branch: Entries, first: Entries) -> tuple[Entries, Entries]:
        """Return the outputs on each step of ``branch``, after the steps of ``history`` before it, and the last state.

        With no ``history``, the branch is its own. Both states are ``[rows, 1, ...]``.
        """
        state, outputs = _each(lambda x: x[:, 0], first), []
        with set_recurrent_mode(False):
            happened = None if history is None else _steps(history)
            for entries in _steps(branch):
                outputs.append(self._once(entries, state))
                state = self._state_in(outputs[-1] if happened is None else self._once(next(happened), state))
        return _stacked(outputs), _each(lambda x: x[:, None], state)

    def with_resets(
        self, history: History, marks: Entries, firsts: Entries, is_complete: bool, branches: bool
    ) -> Entries:
        """Return the outputs on rows in which a run may start at any step. No shape depends on where they do.

        Args:
            firsts: for each step, the state from which a run would start there.
            is_complete: whether that is all of the state. If not, the module makes the rest itself.
            branches: whether the frame differs from the history in something that is remembered.
        """
        runs, own = history.runs, history.own | marks
        assert runs.starts is not None
        happened = history.happened | marks if branches else own
        with set_recurrent_mode(False):
            anew = {} if is_complete else self._all_at_once(happened, firsts)
            outputs, before, after = self._along(happened, firsts if is_complete else anew, is_complete, history)
            if not branches:
                return _stacked(outputs)
            ahead = {}
            if history.frame.is_next:
                unmarked = _each(torch.zeros_like, marks)
                ahead = self._all_at_once(history.own | unmarked, _stacked(after))
                if history.stays is None:
                    return ahead
            now = self._all_at_once(own, _stacked(before))
            now = now if is_complete else choose(runs.starts, self._all_at_once(own, firsts), now)
        return now if history.stays is None else choose(history.stays, now, ahead)

    def _along(
        self, happened: Entries, at_starts: Entries, are_states: bool, history: History
    ) -> tuple[list[Entries], list[Entries], list[Entries]]:
        """Return each step's outputs, and the states before and after it. ``at_starts`` replaces states or outputs."""
        starts, warming = history.runs.starts, history.runs.warming
        assert starts is not None
        outputs, before, after = list[Entries](), list[Entries](), list[Entries]()
        for t, (entries, start, given) in enumerate(
            zip(_steps(happened), starts.unbind(1), _steps(at_starts), strict=True)
        ):
            if are_states:
                before.append(choose(start, given, after[-1]) if t else given)
                outputs.append(self._once(entries, before[-1]))
            else:
                before.append(after[-1] if t else self._state_in(given))
                outputs.append(choose(start, given, self._once(entries, before[-1])) if t else given)
            state = self._state_in(outputs[-1])
            after.append(state if warming is None else choose(warming[:, t], _each(Tensor.detach, state), state))
        return outputs, before, after
