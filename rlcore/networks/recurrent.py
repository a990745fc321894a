"""Runs a recurrent network so that each step is seen after its own episode's history, and no other.

The batch is cut into runs of consecutive steps. The next observation of a step continues that step's history,
and so does an action that was not the one taken: each is a branch off the history, and does not enter it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torchrl.modules import set_recurrent_mode

from rlcore.batch.errors import show
from rlcore.batch.frame import Frame
from rlcore.batch.history import RESPAWN, Entries, History
from rlcore.batch.inputs import over
from rlcore.batch.keys import Key, join, parts
from rlcore.batch.segments import Segments, split
from rlcore.batch.timeline import equal
from rlcore.functional.shapes import InputError, align, any_to
from rlcore.networks.calling import Scope, state_keys

RNN_LAYERS = (nn.RNNBase, nn.RNNCellBase)
Seen = list[tuple[Tensor, int]]  # each input of a recurrent layer, and how many steps it held


def is_recurrent(module: Any) -> bool:
    """Say whether a module has a recurrent layer, or writes an input back under "next"."""
    return bool(state_keys(module)) or any(isinstance(layer, RNN_LAYERS) for layer in module.modules())


def _cut(entries: Entries, start: int, stop: int | None = None) -> Entries:
    return {key: value[:, start:stop] for key, value in entries.items()}


def _length(entries: Entries) -> int:
    return next(iter(entries.values())).shape[1]


def _chain(pieces: list[Entries]) -> Entries:
    return {key: torch.cat([piece[key] for piece in pieces], 1) for key in pieces[0]}


def _choose(where: Tensor, chosen: Entries, others: Entries) -> Entries:
    return {key: torch.where(over(where, value), value, others[key]) for key, value in chosen.items()}


class _Unroller:
    """One call of one recurrent module on one frame."""

    def __init__(self, module: Any, run: Callable[[Scope], None], frame: Frame) -> None:
        self.run, self.frame, self.step = run, frame, frame.step
        self.states = state_keys(module)
        self.markers = [key for key in module.in_keys if parts(key)[-1] == "is_init"]
        self.inputs = [key for key in module.in_keys if key not in self.states + self.markers]
        self.layers = [layer for layer in module.modules() if isinstance(layer, RNN_LAYERS)]
        step, stateless = self.step, not self.states and not self.markers
        # A bare module gets the layout that it would get from the user, who may rely on it.
        in_sequences = step.lookup("is_init") is not None or step.timeline.ids is not None
        self.flat = stateless and step.ndim == 1 and not in_sequences
        batch_first = any(getattr(layer, "batch_first", False) for layer in self.layers)
        self.time_major = stateless and step.ndim > 1 and step.time_dim == 0 and not batch_first
        self.group: Key = ()  # Where the agents lie that can start anew on their own.
        self.branched = False

    def __call__(self) -> Entries:
        step = self.step
        source = torch.zeros(step.batch_size.numel(), dtype=torch.long)
        pieces, filled = [], 0
        for runs in split(step.timeline, self.inputs + self.markers, step.burn_in, self.flat):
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

    def _unroll(self, runs: Segments) -> Entries:
        """Return the outputs at each step after the burn-in."""
        history = History(self.frame, runs, self.inputs, self.states + self.markers)
        happened, skip, self.group, self.branched = history.happened, runs.warm, history.group, False
        marks = self._marks(runs, _length(happened))
        happened = {**happened, **marks}
        state = {}
        for key in self.states:
            stored = self.step.input(key)
            if stored is not None:
                first = history.gather(stored, runs.index[:, :1]).detach()
                state[key] = first.masked_fill(align(runs.fresh, first.shape, "is_init"), 0)
        start = skip if self.states else 0
        if start:
            with torch.no_grad():
                warming = _cut(happened, 0, start)
                state = self._state_after(self._evaluate(warming, warming, state))
        result: Entries = {}
        for branch, served in history.branches():
            outputs = self._evaluate(_cut(happened, start), _cut({**branch, **marks}, start), state)
            outputs = {key: value for key, value in outputs.items() if parts(key)[0] != "next"}
            picked = _cut(history.at_steps(outputs, start), skip)
            result = _choose(served[:, skip:], picked, result) if result else picked
        unseen = history.unseen(self.branched)
        if unseen is None or not unseen.any():
            return result
        return _choose(unseen[:, skip:], _cut(self._from_next_state(history, marks), skip), result)

    def _marks(self, runs: Segments, length: int) -> Entries:
        """Return the module's ``is_init`` entries: true at the first position of a run that begins an episode."""
        marks = {}
        for key in self.markers:
            stored = self.step.lookup(key)
            trailing = (1,) if stored is None else stored.shape[self.step.ndim :]
            marks[key] = runs.valid.new_zeros(len(runs.fresh), length, *trailing)
            marks[key][:, 0] = align(runs.fresh, marks[key][:, 0].shape, "is_init")
        return marks

    def _from_next_state(self, history: History, marks: Entries) -> Entries:
        """Evaluate each next observation from the state that was stored with it, which has seen the steps between."""
        stored = {key: self.step.lookup(key, ahead=True) for key in self.states}
        if not stored or any(value is None for value in stored.values()):
            keep = f", or keep {show([join('next', key) for key in stored])} in the batch" if stored else ""
            raise InputError(
                "the transitions span several steps, and the batch lacks some of the observations or actions between, "
                f"which a recurrent network needs. Sample slices and call rlcore.n_step on the sample{keep}."
            )
        runs = history.runs.index
        state = {key: history.gather(self.step.input(key, True), runs).flatten(0, 1)[:, None] for key in stored}
        entries = {key: value.flatten(0, 1)[:, None] for key, value in history.own.items() if key != RESPAWN}
        entries.update({key: mark.new_zeros(runs.numel(), 1, *mark.shape[2:]) for key, mark in marks.items()})
        outputs = self._pass(entries, state)[0]
        return {key: value[:, 0].unflatten(0, runs.shape) for key, value in outputs.items() if parts(key)[0] != "next"}

    def _evaluate(self, history: Entries, branch: Entries, state: Entries) -> Entries:
        length = _length(branch)
        outputs, seen = self._pass(branch, state)
        if length == 1:
            return outputs
        unrolled = sum(steps for _, steps in seen) >= length * max(len(self.layers), 1)
        respawns = RESPAWN in history and bool(history[RESPAWN][:, 1:].any())
        whole = not self.states or (unrolled and not respawns)
        branches = not all(equal(history[key], branch[key], 0) for key in branch)
        if branches and seen and whole:
            with torch.no_grad():  # What differs may join after the recurrent layers, as an action often does.
                remembered = self._pass(history, state)[1]
            branches = len(seen) != len(remembered) or not all(
                a.shape == b.shape and equal(a, b, 0) for (a, _), (b, _) in zip(seen, remembered, strict=True)
            )
        self.branched = self.branched or branches
        if whole and not branches:
            return outputs
        pieces = []
        for t in range(length):
            now = _cut(branch, t, t + 1)
            if self.states:
                pieces.append(self._pass(now, state)[0])
                state = self._state_after(self._pass(_cut(history, t, t + 1), state)[0] if branches else pieces[-1])
            else:  # With no state to resume from, each branch replays its history.
                pieces.append(_cut(self._pass(_chain([_cut(history, 0, t), now]), state)[0], t))
        return _chain(pieces)

    def _state_after(self, outputs: Entries) -> Entries:
        return {key: outputs[join("next", key)][:, -1:] for key in self.states}

    def _for_agents(self, respawn: Tensor, key: Key, value: Tensor) -> bool:
        return self.step.layout.for_agents(respawn, self.group, key, value)

    def _pass(self, entries: Entries, state: Entries) -> tuple[Entries, Seen]:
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
        outputs, seen = self._call(entries, state)
        if self.states or told:
            return outputs, seen
        for t in any_to(respawn.transpose(0, 1), 1)[1:].nonzero().flatten().add(1).tolist():
            anew, more = self._call(_cut(entries, t), state)
            seen += more
            for key, value in anew.items():
                restarted = respawn[:, t : t + 1].expand(-1, value.shape[1], *respawn.shape[2:])
                if self._for_agents(restarted, key, value):
                    later = torch.where(over(restarted, value), value, outputs[key][:, t:])
                    outputs[key] = torch.cat([outputs[key][:, :t], later], 1)
        return outputs, seen

    def _call(self, entries: Entries, state: Entries) -> tuple[Entries, Seen]:
        """Run the module once."""
        seen: Seen = []

        def record(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            x = args[0] if args else kwargs["input"]
            if isinstance(x, nn.utils.rnn.PackedSequence):
                seen.append((x.data, len(x.batch_sizes)))
            else:
                steps = x.shape[int(layer.batch_first and x.ndim == 3)] if isinstance(layer, nn.RNNBase) else 1
                seen.append((x, steps))

        size = next(iter(entries.values())).shape[:2]
        values = {**entries, **{key: value.expand(*size, *value.shape[2:]) for key, value in state.items()}}
        if self.flat:
            values, size = {key: value[0] for key, value in values.items()}, size[1:]
        elif self.time_major:
            values, size = (
                {key: value.transpose(0, 1) for key, value in values.items()},
                torch.Size(size[::-1]),
            )
        scope = Scope({key: value.contiguous() for key, value in values.items()}, size, self.step.batch)
        hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in self.layers]
        try:
            with set_recurrent_mode(True):
                self.run(scope)
        finally:
            for hook in hooks:
                hook.remove()
        outputs = scope.written
        if self.flat or self.time_major:
            outputs = {key: value[None] if self.flat else value.transpose(0, 1) for key, value in outputs.items()}
        return outputs, seen


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unroll(module: Any, run: Callable[[Scope], None], frame: Frame) -> Entries:
    """Return what ``run`` writes at each step of the frame, given that step's episode so far."""
    return _Unroller(module, run, frame)()
