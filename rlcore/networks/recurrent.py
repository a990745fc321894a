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

from rlcore.batch.episodes import TRAJECTORY_IDS
from rlcore.batch.frame import Frame
from rlcore.batch.keys import Key, join, parts
from rlcore.batch.segments import Segments, split
from rlcore.functional.shapes import align
from rlcore.networks.calling import Scope, state_keys

Entries = dict[Key, Tensor]  # each [runs, steps, ...]
RNN_LAYERS = (nn.RNNBase, nn.RNNCellBase)


def is_recurrent(module: Any) -> bool:
    """Say whether a module has a recurrent layer, or writes an input back under "next"."""
    return bool(state_keys(module)) or any(isinstance(layer, RNN_LAYERS) for layer in module.modules())


def _cut(entries: Entries, start: int, stop: int | None = None) -> Entries:
    return {key: value[:, start:stop] for key, value in entries.items()}


def _length(entries: Entries) -> int:
    return next(iter(entries.values())).shape[1]


def _chain(pieces: list[Entries]) -> Entries:
    return {key: torch.cat([piece[key] for piece in pieces], 1) for key in pieces[0]}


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
        in_sequences = step.lookup("is_init") is not None or step.lookup(TRAJECTORY_IDS) is not None
        self.flat = stateless and step.ndim == 1 and not in_sequences
        batch_first = any(getattr(layer, "batch_first", False) for layer in self.layers)
        self.time_major = stateless and step.ndim > 1 and step.time_dim == 0 and not batch_first

    def __call__(self) -> Entries:
        step, ahead = self.step, int(self.frame.is_next)
        source = torch.zeros(step.batch_size.numel(), dtype=torch.long)
        pieces, filled = [], 0
        for runs in split(step, self.inputs + self.markers, self.flat):
            outputs = self._unroll(runs)
            valid, index = runs.valid[:, runs.warm :], runs.index[:, runs.warm :]
            pieces.append({key: value[:, ahead:][valid] for key, value in outputs.items()})
            count = int(valid.sum())
            source = source.to(index.device)
            source[index[valid]] = torch.arange(filled, filled + count, device=index.device)
            filled += count
        # Steps that count in nothing show a real step's output, which is valid whatever it stands for.
        joined = {key: torch.cat([piece[key] for piece in pieces]) for key in pieces[0]}
        return {key: value[source].unflatten(0, step.batch_size) for key, value in joined.items()}

    def _gather(self, value: Any, runs: Segments) -> Tensor:
        gathered: Tensor = value.flatten(0, self.step.ndim - 1)[runs.index]
        return gathered

    def _lay_out(self, runs: Segments) -> tuple[Entries, Entries]:
        """Return what happened, and what is to be evaluated after it; position t + 1 holds step t's next."""
        frame, history, branch = self.frame, {}, {}
        for key in self.inputs:
            stored = self.step.input(key)
            if frame.get(key) is None and stored is None:
                continue
            branch[key] = history[key] = self._gather(frame[key], runs)
            if (frame.is_next or key in frame.acted) and stored is not None:
                history[key] = self._gather(stored, runs).reshape(branch[key].shape).to(branch[key].dtype)
            if frame.is_next:
                branch[key] = torch.cat([history[key][:, :1], branch[key]], 1)
                happened = align(runs.valid, history[key].shape, "the mask")
                history[key] = torch.where(happened, history[key], branch[key][:, :-1])
                history[key] = torch.cat([history[key], branch[key][:, -1:]], 1)
        if not branch:
            raise self.step.missing(self.inputs[0])
        for key in self.markers:
            stored = self.step.lookup(key)
            trailing = (1,) if stored is None else stored.shape[self.step.ndim :]
            marker = runs.valid.new_zeros(len(runs.fresh), _length(branch), *trailing)
            marker[:, 0] = align(runs.fresh, marker[:, 0].shape, "is_init")
            history[key] = branch[key] = marker
        return history, branch

    def _unroll(self, runs: Segments) -> Entries:
        history, branch = self._lay_out(runs)
        state = {}
        for key in self.states:
            stored = self.step.input(key)
            if stored is not None:
                first = stored.flatten(0, self.step.ndim - 1)[runs.index[:, :1]].detach()
                state[key] = first.masked_fill(align(runs.fresh, first.shape, "is_init"), 0)
        skip = runs.warm
        if skip and self.states:
            with torch.no_grad():
                warming = _cut(history, 0, skip)
                state = self._state_after(self._evaluate(warming, warming, state))
            history, branch, skip = _cut(history, skip), _cut(branch, skip), 0
        outputs = _cut(self._evaluate(history, branch, state), skip)
        return {key: value for key, value in outputs.items() if parts(key)[0] != "next"}

    def _evaluate(self, history: Entries, branch: Entries, state: Entries) -> Entries:
        length = _length(branch)
        outputs, seen = self._pass(branch, state)
        if length == 1:
            return outputs
        unrolled = sum(steps for _, steps in seen) >= length * max(len(self.layers), 1)
        branches = not all(torch.equal(history[key], branch[key]) for key in branch)
        if branches and seen and (unrolled or not self.states):
            with torch.no_grad():  # What differs may join after the recurrent layers, as an action often does.
                remembered = self._pass(history, state)[1]
            branches = not all(torch.equal(a, b) for (a, _), (b, _) in zip(seen, remembered, strict=True))
        if not branches and (unrolled or not self.states):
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

    def _pass(self, entries: Entries, state: Entries) -> tuple[Entries, list[tuple[Tensor, int]]]:
        """Run the module once. Also return each input of its recurrent layers, and how many steps it held."""
        seen: list[tuple[Tensor, int]] = []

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
