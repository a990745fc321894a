"""Finds out whether one step of a batch affects a module's output at another, by changing a step and looking.

A layer's class cannot tell: a GRU may run over an instruction's tokens, and attention over time.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rlcore.batch.history import Entries
from rlcore.batch.keys import BatchKeys, Key, KeyMap, is_under, join, parts
from rlcore.batch.transitions import Transitions
from rlcore.networks.batch_stats import evaluating
from rlcore.networks.call import Call
from rlcore.networks.calling import marker_keys, run_module, state_keys
from rlcore.networks.direct import known
from rlcore.networks.direct.slots import standing_in, untraced
from rlcore.networks.heads import Walk, Whole
from rlcore.networks.sequence_call import ACTING, RUNS_AND_STEPS, Arrangement, Run

_STEPS = 8
_REACH = 32  # The longest gap over which a second look finds a memory that skips the steps between.
Use = Literal["call", "policy", "draws"]  # its outputs; its distribution; that with new samples for later heads
Effects = frozenset[Literal["earlier", "later", "other runs"]]


@dataclass(frozen=True)
class Behaviour:
    """How a module's output at a step depends on the other steps.

    Attributes:
        time: on "none" of its run's; on the "past"; on the "whole episode", in order; or on a "set" of steps.
        batch_statistics: on steps of other runs too, or only in training, as with BatchNorm.
        arrangement: how it takes runs of steps.
        one_step: it must be stepped through time from its state.
        remembered: the inputs that affect later steps; ``None`` if any may.
    """

    time: Literal["none", "past", "whole episode", "set"] = "none"
    batch_statistics: bool = False
    arrangement: Arrangement = RUNS_AND_STEPS
    one_step: bool = False
    remembered: frozenset[Key] | None = None

    @property
    def mixes_steps(self) -> bool:
        """Whether its output changes when the batch is cut or reordered."""
        return self.time != "none" or self.batch_statistics


def known_behaviour(module: Any) -> Behaviour | None:
    """Return the behaviour of a module whose every part is known, or ``None``."""
    statistics = known.has_batch_norm(module)
    if not state_keys(module):
        return Behaviour(batch_statistics=statistics) if known.works_step_by_step(module) else None
    remembered = known.remembered_inputs(module)
    return Behaviour("past", statistics, remembered=frozenset(remembered)) if remembered else None


def _pattern(like: Tensor, phase: float) -> Tensor:
    """Return numbers that look random, and draw nothing."""
    places = torch.arange(like.numel(), device=like.device, dtype=torch.float32)
    return (places * 1.7 + phase).sin().view(like.shape).to(like.dtype)


def _nudged(x: Tensor, share: float, phase: float) -> Tensor:
    """Move numbers towards zero, and zeros up, which keeps them in the domain of a root, a logarithm or an arc."""
    amount = share * _pattern(x, phase).abs()
    return torch.where(x == 0, amount, x * (1 - amount))


def _is_continuous(x: Tensor) -> bool:
    """Say whether runs of steps may change by a little. Floats that vary by whole numbers may be indices."""
    if not x.is_floating_point():
        return False
    x = x.cpu()
    return bool((x != x.round()).any() or (x == x[:, :1]).all())


def _count_nan(entries: Entries) -> int:
    return sum(int(value.cpu().isnan().sum()) for value in entries.values())


def _awake(weight: Tensor) -> Tensor:
    """Replace zeros, which hide a path now and will not after training."""
    if not weight.is_floating_point():
        return weight
    spread = 0.5 / math.sqrt(max(weight.numel() // max(len(weight), 1), 1)) if weight.ndim else 0.5
    return torch.where(weight == 0, _pattern(weight, 0.3) * spread, weight.detach())


def _distance(first: Entries, second: Entries) -> Tensor:
    """Return the largest difference at each run and step, on the CPU."""
    sides = [[side[key].cpu().float() for key in first if parts(key)[0] != "next"] for side in (first, second)]
    gaps = [(a - b).nan_to_num(0.0, 1.0, 1.0).abs().reshape(*a.shape[:2], -1) for a, b in zip(*sides, strict=True)]
    return torch.cat(gaps, -1).amax(-1)


def _is_close(first: Entries, second: Entries) -> bool:
    values = [value for value in first.values() if value.is_floating_point()]
    tolerance = max([math.sqrt(torch.finfo(value.dtype).eps) for value in values], default=0.0)
    real = [{key: side[key] for key, value in first.items() if value.is_floating_point()} for side in (first, second)]
    scale = max(
        [float(value.cpu().nan_to_num(0.0, 0.0, 0.0).clamp(-1e6, 1e6).abs().mean()) for value in values], default=0.0
    )
    return not values or float(_distance(*real).max()) <= tolerance * scale


class _Probe:
    """A few steps made from a batch's, and a module to try on them."""

    def __init__(
        self, module: Any, run: Run, step: Transitions, values: dict[Key, Any], size: torch.Size, length: int
    ) -> None:
        self.module, self.run, self.step, self.length = module, run, step, length
        self.changed = (self.length - 1) // 2
        self.states, self.markers = state_keys(module), marker_keys(module)
        self.sample: Entries = {}
        self.state: Entries = {}
        places, real = torch.arange(step.batch_size.numel(), device="cpu"), step.masks.real
        if real is not None and (usable := real.cpu().flatten()).any():  # Padding may be no valid input.
            places = places[usable]
        rows = places[torch.arange(2 * length, device="cpu").view(2, -1) % len(places)] % size.numel()
        for key, value in values.items():
            if isinstance(value, Tensor):
                x = value.detach().flatten(0, len(size) - 1)[rows.to(value.device)]
                if key in self.states:
                    self.state[key] = torch.zeros_like(x[:, :1])
                elif key in self.markers:
                    self.sample[key] = torch.zeros_like(x)
                else:  # Steps that are all alike would hide their order.
                    self.sample[key] = _nudged(x.nan_to_num(0.0), 0.05, 1.0) if _is_continuous(x) else x
        like = next(iter(self.sample.values()))
        for key in self.markers:
            self.sample.setdefault(key, like.new_zeros(2, self.length, 1, dtype=torch.bool))
        self.inputs = [key for key in self.sample if key not in self.markers]

    @contextlib.contextmanager
    def _without_a_trace(self) -> Iterator[None]:
        device = next(iter(self.sample.values())).device
        draws = device.type == getattr(torch.accelerator.current_accelerator(), "type", None)
        same_noise = torch.random.fork_rng([device] if draws else [], device_type=device.type if draws else "cpu")
        with same_noise, torch.no_grad(), untraced(self.module), standing_in(self.module, None, _awake, torch.clone):
            yield

    def outputs(self, arrangement: Arrangement, sample: Entries) -> Entries:
        runs = 1 if arrangement.is_single else 2
        with self._without_a_trace():
            entries, state = ({key: x[:runs].clone() for key, x in side.items()} for side in (sample, self.state))
            return arrangement.call(self.run, self.step, entries, state)

    def stepped(self, arrangement: Arrangement, sample: Entries) -> Entries:
        state, pieces = self.state, []
        with self._without_a_trace():
            for t in range(self.length):
                now = {key: x[:, t : t + 1].clone() for key, x in sample.items()}
                pieces.append(arrangement.call(self.run, self.step, now, state))
                state = {key: pieces[-1][join("next", key)] for key in self.states}
        return {key: torch.cat([piece[key] for piece in pieces], 1) for key in pieces[0]}

    def with_change(self, keys: Sequence[Key], gentle: bool) -> Entries:
        """Return the sample with other entries at one step of its first run. A gentle change keeps their signs."""
        sample = dict(self.sample)
        for key in keys:
            x = sample[key] = sample[key].clone()
            own, other = x[0, self.changed], x[1, -1]
            if _is_continuous(x) and gentle:
                x[0, self.changed] = _nudged(own, 0.7, 2.0)
            elif _is_continuous(x):
                x[0, self.changed] = own + 0.3 * _pattern(own, 2.0) * (own.abs().nan_to_num(0.0, 0.0).amax() + 0.3)
            elif x.dtype is torch.bool:  # Another step's mask is surely a valid one.
                x[0, self.changed] = other if len(self.inputs) > 1 else ~own
            else:  # Zero and one are indices of any table.
                x[0, self.changed] = torch.where(own == other, (own != 0 if gentle else own == 0).to(x.dtype), other)
        if gentle and all(torch.equal(sample[key].cpu(), self.sample[key].cpu()) for key in keys):
            raise ValueError("there is no other valid value to try")
        return sample

    def effects(self, arrangement: Arrangement, keys: Sequence[Key] | None = None, stepwise: bool = False) -> Effects:
        """Return where else the output changes when one step does."""
        evaluate = self.stepped if stepwise else self.outputs
        base, moved = evaluate(arrangement, self.sample), None
        with contextlib.suppress(Exception):
            moved = evaluate(arrangement, self.with_change(keys or self.inputs, gentle=False))
        if moved is None or _count_nan(moved) > _count_nan(base):  # The change left the module's domain.
            moved = evaluate(arrangement, self.with_change(keys or self.inputs, gentle=True))
        gap, t = _distance(base, moved), self.changed
        gap[0, t] = 0
        if gap.any():  # Some modules and devices never give the same numbers twice.
            gap = gap > 10 * _distance(base, evaluate(arrangement, self.sample)).max()
        found = {"earlier": gap[0, :t], "later": gap[0, t + 1 :], "other runs": gap[1:]}
        return frozenset([name for name, part in found.items() if part.any()])  # type: ignore[misc]

    def attempt(self, arrangement: Arrangement) -> Effects | None:
        """Return the effects, or ``None`` if the module cannot be called that way."""
        try:
            return self.effects(arrangement)
        except Exception:  # The real call reports what is wrong with a module that never runs.
            return None

    def remembered(self, arrangement: Arrangement, stepwise: bool = False) -> frozenset[Key]:
        def matters(key: Key) -> bool:
            is_untested = len(self.inputs) == 1 or self.sample[key].dtype is torch.bool
            with contextlib.suppress(Exception):
                return is_untested or bool(self.effects(arrangement, [key], stepwise))
            return True

        return frozenset(filter(matters, self.inputs))

    def minds_order(self, arrangement: Arrangement) -> bool:
        order = torch.arange(self.length).roll(1)
        order[:2] = order[:2].flip(0)
        moved = self.outputs(arrangement, {key: x[:, order] for key, x in self.sample.items()})
        return not _is_close({key: x[:, order] for key, x in self.outputs(arrangement, self.sample).items()}, moved)

    def agree(self, first: Arrangement, second: Arrangement) -> bool:
        try:
            outputs = [self.outputs(arrangement, self.sample) for arrangement in (first, second)]
            return _is_close(*[{key: x[:1] for key, x in side.items()} for side in outputs])
        except Exception:
            return False


def _with_state(probe: _Probe, statistics: bool) -> Behaviour:
    """Stepping from the state is how it acted. One call for a whole run is used if it gives the same."""
    with evaluating([probe.module]):
        for arrangement in (RUNS_AND_STEPS, ACTING):
            with contextlib.suppress(Exception):
                stepped = probe.stepped(arrangement, probe.sample)
                break
        else:
            return Behaviour("past", statistics)
        one_step = True
        with contextlib.suppress(Exception):
            one_step = not _is_close(stepped, probe.outputs(RUNS_AND_STEPS, probe.sample))
        arrangement = arrangement if one_step else RUNS_AND_STEPS
        return Behaviour("past", statistics, arrangement, one_step, probe.remembered(arrangement, one_step))


def _is_in_sequences(step: Transitions) -> bool:
    return step.ndim > 1 or step.lookup("is_init") is not None or step.timeline.ids is not None


def _without_state(probe: _Probe, statistics: bool) -> Behaviour:
    step, module = probe.step, probe.module
    arrangement = Arrangement(step.ndim, step.time_dim)
    effects = as_it_is = probe.attempt(arrangement)
    # On a flat batch such a layer may run along the features, so it is also tried on runs of steps.
    has_rnn = any(isinstance(layer, nn.RNNBase | nn.RNNCellBase) for layer in module.modules())
    if effects is not None and not effects and not (has_rnn and _is_in_sequences(step)):
        return Behaviour(batch_statistics=statistics)
    with evaluating([module]):
        effects = probe.attempt(arrangement) if effects else effects
        statistics = statistics or effects != as_it_is
        is_along_time = bool(effects) and "other runs" not in (effects or ())
        if arrangement != RUNS_AND_STEPS and (not is_along_time or arrangement.is_single):
            # The module may want its runs first and their steps second, however the batch lies.
            usual = probe.attempt(RUNS_AND_STEPS)
            fits = (
                bool(usual)
                and "other runs" not in (usual or ())
                and ("earlier" not in (usual or ()) or probe.minds_order(RUNS_AND_STEPS))
            )
            if fits and (not is_along_time or probe.agree(arrangement, RUNS_AND_STEPS)):
                arrangement, effects, is_along_time = RUNS_AND_STEPS, usual, True
        if not effects or not is_along_time:
            return Behaviour(batch_statistics=statistics or bool(effects))
        if "earlier" not in effects:
            return Behaviour("past", statistics, arrangement, remembered=probe.remembered(arrangement))
        if probe.minds_order(arrangement):
            return Behaviour("whole episode", statistics, arrangement)
        return Behaviour(batch_statistics=True) if step.ndim == 1 else Behaviour("set", statistics, arrangement)


def probe_behaviour(
    module: Any, use: Use, noisy: bool, step: Transitions, values: dict[Key, Any], size: torch.Size
) -> Behaviour:
    """Return how a module behaves on entries like ``values``, whose batch size is ``size``. It changes nothing."""
    statistics, states = known.has_batch_norm(module), state_keys(module)
    inputs = [x for key, x in values.items() if not any(is_under(key, one) for one in states + marker_keys(module))]
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if not tensors or any(x.is_meta and type(x) is Tensor for x in tensors):  # There is nothing to look at.
        return Behaviour("past" if states else "none", statistics)
    call = Call(False, noisy=noisy)
    run: Run = partial(run_module, module, None, call=call)
    if use != "call":
        walk = Walk(module, None, use == "draws")
        run = partial(walk.run if walk.heads else Whole("the policy", module, None).run, call)
    steps = step.batch_size[step.time_dim]
    probe = _Probe(module, run, step, values, size, max(3, min(_STEPS, steps)))
    if states:
        return _with_state(probe, statistics)
    found = _without_state(probe, statistics)
    if found.time != "none" or steps < 3 or not _is_in_sequences(step):
        return found
    further = _without_state(_Probe(module, run, step, values, size, 2 * min(_REACH, steps - 1) + 1), statistics)
    return found if further.time == "none" else further


def form_of(step: Transitions, values: dict[Key, Any]) -> tuple[Any, ...]:
    """Describe entries by constants alone: each one's key, trailing shape, dtype and device, and the groups' sizes."""
    tensors = {key: x for key, x in values.items() if isinstance(x, Tensor)}
    entries = tuple(
        [(key, tuple([int(n) for n in x.shape[step.ndim :]]), x.dtype, x.device) for key, x in tensors.items()]
    )
    holders = [(parts(key)[:-1], step.lookup(parts(key)[:-1])) for key in tensors if len(parts(key)) > 1]
    groups = tuple([(key, tuple([int(n) for n in x.batch_size[step.ndim :]])) for key, x in holders if x is not None])
    return step.ndim, step.time_dim, entries, groups


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def time_and_statistics_in_form(module: Any, use: Use, noisy: bool, form: tuple[Any, ...]) -> tuple[str, bool]:
    """Probe on made-up entries while the compiler traces, so that an ordinary module breaks no graph."""
    ndim, time_dim, entries, groups = form
    size = torch.Size([3] * ndim)
    values = {key: torch.ones(*size, *shape, dtype=dtype, device=device) for key, shape, dtype, device in entries}
    batch = TensorDict({"is_init": torch.zeros(size, dtype=torch.bool), **values}, size)
    for key, shape in groups:
        batch[key].batch_size = size + shape
    keys = KeyMap(BatchKeys, "")
    found = probe_behaviour(module, use, noisy, Transitions(batch, keys, keys, time_dim=time_dim), values, size)
    return found.time, found.batch_statistics
