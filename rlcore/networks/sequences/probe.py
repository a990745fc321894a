"""Finds the memory of a network that is neither declared nor made of known layers, by an exact test on a replica.

A layer's class cannot tell: a GRU may run over an instruction's tokens, and attention over time.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from rlcore.batch.history import Entries
from rlcore.batch.keys import Key, is_under
from rlcore.batch.transitions import Transitions
from rlcore.functional.shapes import InputError
from rlcore.networks import known
from rlcore.networks.call import Call
from rlcore.networks.calling import marker_keys, next_states, run_module, state_keys
from rlcore.networks.policies.heads import Walk, Whole
from rlcore.networks.scope import Scope
from rlcore.networks.sequences import branches
from rlcore.networks.sequences.memory import Behaviour, Context, declarations
from rlcore.networks.sequences.sequence_call import ACTING, RUNS_AND_STEPS, Arrangement, Work
from rlcore.networks.sequences.trials import (
    HALF,
    Effects,
    Trial,
    changed,
    copied,
    differs,
    draw_steps,
    is_autocast,
    made_up,
    redrawn,
)
from rlcore.networks.side_effects import same_noise

T = TypeVar("T")
Use = Literal["call", "policy", "draws"]  # its outputs; its distribution; that with new samples for later heads
_ALONG_TIME = frozenset(("earlier", "later"))
_SHORT = 64  # steps, on which a test is cheap
_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Conv1d)


class UnknownMemoryError(InputError):
    """No declaration, structure or test tells which steps a network's output depends on."""


def _refusal(name: str, reason: str) -> UnknownMemoryError:
    return UnknownMemoryError(
        f"nothing tells whether {name} remembers other steps: {reason}. Say so with rlcore.declare_memory(module, "
        'memory), where memory is "none", "batch", "past", "episode" or "step".'
    )


def work_for(module: Any, use: Use) -> Work:
    """Return what a loss does with a module."""
    if use == "call":
        return lambda call, scope: run_module(module, None, scope, call)
    walk = Walk(module, None, use == "draws")
    return walk.run if walk.heads else Whole("the policy", module).run


def is_in_sequences(step: Transitions) -> bool:
    """Say whether the batch has a dimension of time, or marks its episodes."""
    return step.ndim > 1 or step.lookup("is_init") is not None or step.timeline.ids is not None


class _Probe:
    """The real rows of a batch, and a module to try on runs of them."""

    def __init__(
        self, name: str, module: Any, use: Use, noisy: bool, step: Transitions, values: dict[Key, Any]
    ) -> None:
        self.name = name
        self.module = module
        self.step = step
        self.work = work_for(module, use)
        self.states = state_keys(module)
        self.markers = marker_keys(module)
        self.error = ""  # The exception itself would keep the batch alive in a cycle.
        self.has_sequence_layers = any(isinstance(layer, _SEQUENCE_LAYERS) for layer in module.modules())
        norms = [layer for layer in module.modules() if isinstance(layer, known.BATCH_NORMS)]
        self.call = Call(False, module, noisy=noisy, evaluates=frozenset(map(id, norms)), is_apart=True)
        self.rows: Entries = {}
        self.stored: Entries = {}
        real = None if step.masks.real is None else step.masks.real.cpu().flatten()
        for key, value in values.items():
            if isinstance(value, Tensor):
                x = value.detach().flatten(0, step.ndim - 1)
                if real is not None and real.any():  # Padding may be no valid input.
                    x = x[real.repeat(len(x) // len(real)).nonzero()[:, 0].to(x.device)]
                x = x.masked_fill(x.isnan(), 0) if x.is_floating_point() else x
                (self.stored if any(is_under(key, one) for one in self.states) else self.rows)[key] = x
        self.inputs = [key for key in self.rows if key not in self.markers]
        tensors = [*module.parameters(), *module.buffers(), *self.rows.values()]
        self.halves = [x for x in tensors if x.dtype in HALF]
        self.is_narrow = bool(self.halves) or any(is_autocast(x.device.type) for x in tensors)

    def _trials(self, arrangement: Arrangement, runs: int, length: int) -> Iterator[Trial]:
        """Yield ways to try the module, the most telling first."""
        for widens, invents in itertools.product((True, False) if self.is_narrow else (False,), (True, False)):
            sample, others = draw_steps({key: self.rows[key] for key in self.inputs}, runs, length, invents)
            for key in self.markers:
                trailing = self.rows[key].shape[1:] if key in self.rows else (1,)
                sample[key] = next(iter(sample.values())).new_zeros(runs, length, *trailing, dtype=torch.bool)
            state = {key: x[:1, None].expand(runs, 1, *x.shape[1:]) for key, x in self.stored.items()}
            call = self.call.but(given={id(x): x.detach().float() for x in self.halves} if widens else {})
            yield Trial(self.work, call, self.step, arrangement, sample, others, state, widens)

    def attempt(self, test: Callable[[Trial], T], arrangement: Arrangement, runs: int, length: int) -> T | None:
        """Return a test's result, or ``None`` if the module cannot be called that way."""
        for trial in self._trials(arrangement, runs, length):
            try:
                return test(trial)
            except UnknownMemoryError:
                raise
            except Exception as error:  # It has shown nothing, which the caller reports if no other way does.
                self.error = repr(error)
        return None

    def with_each_weights(self, trial: Trial, test: Callable[[Trial, Entries], frozenset[T]]) -> frozenset[T]:
        """Return what a test finds with the module's weights, and with others."""
        found = test(trial, trial.outputs(trial.sample))
        drawn = {name: x.float() if trial.widens and x.dtype in HALF else x for name, x in redrawn(self.module).items()}
        other = replace(trial, call=trial.call.but(given={**(trial.call.given or {}), **drawn}))
        with contextlib.suppress(Exception):  # Not every module takes any weights.
            found |= test(other, other.outputs(other.sample)) if drawn else frozenset()
        return found

    def effects(self, trial: Trial) -> tuple[Trial, Effects, bool]:
        """Return the trial that tells most, the effects that it shows, and whether there are statistics besides."""
        base, slopes = trial.outputs(trial.sample), trial.slopes()
        if changed(base, trial.outputs(trial.sample)).any():
            if "itself" not in slopes:
                raise _refusal(self.name, "two equal calls gave different outputs")
            return trial, slopes, True
        found = slopes | self.with_each_weights(trial, Trial.effects)
        if not found and changed(base, {key: x[:1, :1].expand_as(x) for key, x in base.items()}).any():
            raise _refusal(self.name, "its outputs vary, and none changed with its inputs")
        if "other runs" in found and len(trial.call.evaluates) < len(every := set(map(id, self.module.modules()))):
            return (*self.effects(replace(trial, call=trial.call.but(evaluates=every)))[:2], True)
        if found & {"earlier", "other runs"}:
            # A kernel may round a row by how many others take its way, as in a mixture of experts.
            slopes = self.with_each_weights(trial, lambda one, _: one.slopes())
            may_be_cut_off = self.has_sequence_layers and "later" not in slopes and "other runs" not in found
            if "itself" in slopes and not slopes & {"earlier", "other runs"} and not may_be_cut_off:
                return trial, slopes, True
        return trial, found, False

    def remembered(self, trial: Trial) -> frozenset[Key]:
        """Return the inputs that affect a later step, or the state."""

        def matter(one: Trial, base: Entries) -> frozenset[Key]:
            if one.length > 1:
                return frozenset(key for key in one.others if "later" in one.effects(base, [key], "later"))
            before, *after = (
                next_states(one.outputs(sample, states_too=True), self.states)
                for sample in (one.sample, *[one.replaced(slice(1), [key]) for key in one.others])
            )
            return frozenset(key for key, state in zip(one.others, after, strict=True) if changed(before, state).any())

        if len(self.inputs) == 1:
            return frozenset(self.inputs)
        # One other action mask or token may happen to change nothing, so only numbers can be shown not to matter.
        untold = [key for key in self.inputs if key not in trial.others or not self.rows[key].is_floating_point()]
        return self.with_each_weights(trial, matter) | frozenset(untold)

    def repeats(self, trial: Trial) -> tuple[bool, bool]:
        """Say whether a second call of one replica gives the same outputs: with the same noise, and with new noise."""
        call, outputs = trial.call.but(), []
        with torch.no_grad():
            with trial.undisturbed():
                outputs += [trial.run(call, trial.sample), trial.run(trial.call.but(), trial.sample)]
            with trial.undisturbed():
                outputs.append(trial.run(call, trial.sample))
        return not changed(outputs[0], outputs[2]).any(), not changed(outputs[0], outputs[1]).any()

    def carried(self, trial: Trial) -> Behaviour | None:
        """Return the behaviour of a module that takes a run from the state at its first step, or else ``None``."""
        first = {key: x[:, -1:] for key, x in next_states(trial.outputs(trial.sample, None, True), self.states).items()}
        trial = replace(trial, state=first)

        def reads(one: Trial, base: Entries) -> frozenset[str]:
            steps = {key: x.expand(-1, one.length, *x.shape[2:]) for key, x in first.items()}
            varied = {"later": {key: torch.cat([x[:, :1], made_up(x[:, 1:])], 1) for key, x in steps.items()}}
            varied["first"] = {key: made_up(x) for key, x in first.items()}
            return frozenset(
                name for name, state in varied.items() if changed(base, one.outputs(one.sample, state)).any()
            )

        if self.with_each_weights(trial, reads) != {"first"}:
            return None
        trial, found, statistics = self.effects(trial)
        if "later" not in found or "other runs" in found:
            return None
        statistics = statistics or not self.repeats(trial)[0]
        if "earlier" in found:
            return Behaviour("episode", statistics)
        return Behaviour("past", statistics, remembered=self.remembered(trial))

    def stepped(self, trial: Trial) -> Behaviour:
        """Return the behaviour of a module that takes one step of each run, as it did when it acted."""
        trial = replace(trial, state=next_states(trial.outputs(trial.sample, None, True), self.states))
        mixes = changed(trial.outputs(trial.sample), trial.outputs(trial.replaced(slice(1))))[1:].any()
        statistics = bool(mixes) or not self.repeats(trial)[0]
        return Behaviour("past", statistics, trial.arrangement, one_step=True, remembered=self.remembered(trial))

    def with_state(self, length: int) -> Behaviour | None:
        carried = None
        with contextlib.suppress(UnknownMemoryError):  # Stepping is right in any case.
            carried = self.attempt(self.carried, RUNS_AND_STEPS, 2, length)
        return carried or self.attempt(self.stepped, ACTING, 2, 1) or self.attempt(self.stepped, RUNS_AND_STEPS, 2, 1)

    def _has_long_lag(self, trial: Trial) -> bool:
        trial = replace(trial, call=trial.call.but(given={**redrawn(self.module), **(trial.call.given or {})}))
        base = trial.outputs(trial.sample)
        return any(changed(base, trial.outputs(trial.replaced(end))).sum() > 1 for end in (slice(1), slice(-1, None)))

    def without_state(self, longest_run: int) -> Behaviour | None:
        own, steps = Arrangement(self.step.ndim, self.step.time_dim), max(2, self.step.batch_size[self.step.time_dim])
        if steps > _SHORT:  # Most networks have no memory, and for them three calls of the batch's length are enough.
            found = self._on_runs(own, _SHORT, min(longest_run, _SHORT))
            if found is not None and found.time == "none" and self.attempt(self._has_long_lag, own, 1, steps) is False:
                return found
        found = self._on_runs(own, steps, longest_run if own.is_single else steps)
        while found is None and longest_run > 1:  # It may take fewer steps, as a table of positions does.
            found, longest_run = self._on_runs(own, longest_run, longest_run), longest_run // 2
        return found

    def _on_runs(self, own: Arrangement, steps: int, length: int) -> Behaviour | None:
        step = self.step
        seen = self.attempt(self.effects, own, 1 if own.is_single else 2, steps)
        if seen is None and step.ndim == 2:  # It may take only the batch's own shape.
            seen = self.attempt(self.effects, own, step.batch_size.numel() // step.batch_size[step.time_dim], steps)
        mixes = seen is None or bool(seen[1] - {"itself"})
        may_hide = self.has_sequence_layers and is_in_sequences(step)
        is_told = seen is not None and not own.is_single and "other runs" not in seen[1]
        if own != RUNS_AND_STEPS and not is_told and (mixes or may_hide):
            # It may want its runs first and their steps second, however the batch lies.
            usual = self.attempt(self.effects, RUNS_AND_STEPS, 2, length)
            if usual is not None and "other runs" not in usual[1] and usual[1] & _ALONG_TIME:
                seen = usual
            elif seen is not None and own.is_single and "earlier" in seen[1]:
                is_episode = usual is None and self.has_sequence_layers
                seen = seen if is_episode else (seen[0], seen[1] | {"other runs"}, True)
        return None if seen is None else self._described(*seen)

    def _described(self, trial: Trial, found: Effects, statistics: bool) -> Behaviour:
        if "other runs" in found:
            if self.has_sequence_layers and is_in_sequences(self.step):
                raise _refusal(
                    self.name,
                    'a step changes other rows of the batch. If that is all, as after a mean over them, it is "batch"',
                )
            return Behaviour(batch_statistics=True)
        is_still, is_quiet = self.repeats(trial)
        statistics = statistics or not is_still
        if "earlier" in found:
            if not self.has_sequence_layers and self.attempt(_ignores_order, trial.arrangement, 1, 2):
                by_row = Behaviour("episode", statistics, trial.arrangement, ignores_order=True)
                return by_row if self.step.ndim > 1 else Behaviour(batch_statistics=True)
            if not (self.has_sequence_layers or is_in_sequences(self.step)):
                raise _refusal(self.name, "it mixes the rows of a batch that marks no episodes")
            return Behaviour("episode", statistics, trial.arrangement)
        if "later" not in found:
            return Behaviour(batch_statistics=statistics, is_pointwise=is_quiet and _ignores_places(trial))
        runs = 1 if trial.arrangement.is_single else 2
        longer, shorter = (
            self.attempt(lambda one: (one, one.outputs(one.sample)), trial.arrangement, runs, max(1, trial.length + n))
            for n in (1, -1)
        )
        is_fixed = not (longer or shorter)  # Any other limit is looked for on the batch's own runs.
        context = Context(trial.length + bool(longer), is_limit=is_fixed, is_fixed=is_fixed)
        other = longer or shorter
        carriers = {} if other is None or statistics else branches.carriers(self.module, trial, other[0])
        return Behaviour("past", statistics, trial.arrangement, False, self.remembered(trial), context, carriers)


def _ignores_order(trial: Trial) -> bool:
    """Say whether two steps give each other's outputs when they change places. A sum of two does, to the last bit."""
    sample = trial.replaced(slice(1))
    if not any(differs(x[:, :1], x[:, 1:]).any() for x in sample.values()):
        sample = trial.sample
    swapped = trial.outputs({key: x.flip(1) for key, x in sample.items()})
    return not changed(trial.outputs(sample), {key: x.flip(1) for key, x in swapped.items()}).any()


def _ignores_places(trial: Trial) -> bool:
    """Say whether the same rows give the same outputs in another shape. Kernels then see the very same matrix."""
    if trial.arrangement.is_single:
        return True
    runs = len(next(iter(trial.sample.values())))
    size = (1, runs * trial.length) if trial.arrangement.time_dim == trial.arrangement.ndim - 1 else None
    with contextlib.suppress(Exception):
        joined = trial.outputs({key: x.flatten(0, 1).unflatten(0, size) for key, x in trial.sample.items()})
        return not changed({key: x.flatten(0, 1)[None] for key, x in trial.outputs(trial.sample).items()}, joined).any()
    return False


def tested_behaviour(
    name: str, module: Any, use: Use, noisy: bool, step: Transitions, values: dict[Key, Any]
) -> Behaviour:
    """Return how a module behaves on entries like ``values``, whatever is declared. It changes nothing."""
    statistics, states = known.has_batch_norm(module), state_keys(module)
    inputs = [x for key, x in values.items() if not any(is_under(key, one) for one in states + marker_keys(module))]
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or any(x.is_meta and type(x) is Tensor for x in tensors):  # There is nothing to look at.
        return Behaviour("past" if states else "none", statistics)
    probe, starts = _Probe(name, module, use, noisy, step, values), step.timeline.runs([], states)[0].cpu()
    starts = starts.movedim(step.time_dim, -1).flatten()
    longest_run = min(int(starts.cumsum(0).bincount().max()), step.batch_size[step.time_dim])
    found = probe.with_state(max(3, min(longest_run, _SHORT))) if states else probe.without_state(max(longest_run, 2))
    if found is None:
        refusal = _refusal(name, f"a test on some of the batch's steps failed with {probe.error}")
        given = {key: copied(x) for key, x in values.items()}
        try:  # If the batch is at fault, this raises the error that the user has to see.
            with same_noise(tensors), torch.no_grad():
                probe.work(probe.call.but(), Scope(given, tensors[0].shape[: step.ndim], step))
        except Exception as error:
            error.add_note(f"If the network takes its steps in another layout: {refusal}")
            raise
        raise refusal
    statistics = statistics or found.batch_statistics
    return replace(found, batch_statistics=statistics, is_pointwise=found.is_pointwise and not statistics)


def with_declared_parts(module: nn.Module, found: Behaviour) -> Behaviour:
    """Return the behaviour of a tested module, with at least the memory that parts of it declare."""
    declared = {memory for memory, _ in declarations(module)}
    statistics = found.batch_statistics or "batch" in declared
    length = min([context for _, context in declarations(module) if context], default=None)
    if "step" in declared and not found.one_step:
        return Behaviour("past", statistics, ACTING, one_step=True)
    if "episode" in declared and found.time != "episode":
        return Behaviour("episode", statistics)
    if "past" in declared and found.time == "none":
        found = Behaviour("past")
    found = found if length is None else replace(found, context=Context(length, True, True))
    return replace(found, batch_statistics=True, is_pointwise=False) if statistics else found
