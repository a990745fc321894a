"""Tries a network on steps of a batch, and sees which outputs change at all when some of those steps are replaced.

Each call is made on a fresh replica, with the same shapes and the same noise. So an output that does not depend on
what was replaced is the same to the last bit, and no tolerance is needed.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

import torch
from torch import Tensor, nn

from rlcore.batch.history import Entries
from rlcore.batch.inputs import over
from rlcore.batch.keys import Key, parts
from rlcore.batch.transitions import Transitions
from rlcore.networks.call import Call
from rlcore.networks.sequences.sequence_call import Arrangement, Work
from rlcore.networks.side_effects import same_noise

T = TypeVar("T")
HALF = (torch.float16, torch.bfloat16)
Effects = frozenset[str]  # Of "itself", "earlier", "later" and "other runs", where a change showed.


def redrawn(module: nn.Module) -> dict[int, Tensor]:
    """Return other weights of an ordinary scale. Zeros and tiny gains hide a path now, and will not after training."""
    generator, drawn = torch.Generator("cpu").manual_seed(0), {}
    for weight in [one for one in module.parameters() if one.is_floating_point()]:
        noise = torch.rand(weight.shape, generator=generator, device="cpu")
        inputs = weight.numel() // max(len(weight), 1) if weight.ndim > 1 else 0
        drawn[id(weight)] = ((2 * noise - 1) / math.sqrt(inputs) if inputs else 0.25 + noise / 2).to(weight.detach())
    return drawn


def differs(first: Tensor, second: Tensor, ndim: int = 2) -> Tensor:
    """Flag, on the CPU, the places along the first dimensions where two tensors are not the same."""
    first, second = first.detach().cpu(), second.detach().cpu()
    return ((first != second) & ~(first.isnan() & second.isnan())).reshape(*first.shape[:ndim], -1).any(-1)


def changed(first: Entries, second: Entries) -> Tensor:
    """Flag the runs and steps at which any output differs."""
    return torch.stack([differs(first[key], second[key]) for key in first]).any(0)


def made_up(x: Tensor) -> Tensor:
    """Return other values. They lie nearer to zero, so a root, a logarithm or a table still takes them."""
    if not x.is_floating_point():
        return (x == 0).to(x.dtype)
    share = 0.1 + 0.6 * (torch.arange(x.numel(), device=x.device) * 1.7).sin().abs().view(x.shape).to(x.dtype)
    return torch.where(x == 0, share, x * (1 - share))


def draw_steps(rows: Entries, runs: int, length: int, invents: bool) -> tuple[Entries, Entries]:
    """Return runs of a batch's rows, and for each of their steps another row.

    An entry that is the same in all rows has made-up other values if ``invents``, and else none.
    """
    sample, others = {}, {}
    for key, x in rows.items():
        places = torch.arange(runs * length, device=x.device).view(runs, length)
        own = sample[key] = x[places % len(x)]
        unlike = differs(x, x[:1].expand_as(x), 1).nonzero()
        if len(unlike):
            other = x[(places + len(x) // 2 + 1) % len(x)]
            for row in (0, int(unlike[0])):
                other = torch.where(over(differs(own, other).to(x.device), own), other, x[row])
            others[key] = other
        elif invents:
            others[key] = made_up(own)
    return sample, others


@dataclass
class Trial:
    """A network, and runs of steps to try it on.

    Attributes:
        call: the terms of each call. They leave no trace in the network.
        others: what replaces a step of ``sample``.
        state: the state at the first step, or at each.
        widens: whether half precision and autocast give way to float32, in which a small effect still shows.
    """

    work: Work
    call: Call
    step: Transitions
    arrangement: Arrangement
    sample: Entries
    others: Entries
    state: Entries
    widens: bool

    @property
    def length(self) -> int:
        """The number of steps in each run."""
        return next(iter(self.sample.values())).shape[1]

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Within the block the noise is the same each time."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(same_noise(self.sample.values()))
            for kind in {x.device.type for x in self.sample.values()} if self.widens else ():
                stack.enter_context(
                    torch.autocast(kind, enabled=False) if is_autocast(kind) else contextlib.nullcontext()
                )
            yield

    def run(self, call: Call, sample: Entries, state: Entries | None = None) -> Entries:
        """Return all that one call writes."""
        entries, first = (
            {key: x.float() if self.widens and x.dtype in HALF else x.clone() for key, x in side.items()}
            for side in (sample, self.state if state is None else state)
        )
        written = self.arrangement.call(partial(self.work, call), self.step, entries, first)
        size = next(iter(sample.values())).shape[:2]
        if not written or any(x.shape[:2] != size for x in written.values()):
            raise ValueError("it does not give an output for each step")
        return written

    def outputs(self, sample: Entries, state: Entries | None = None, states_too: bool = False) -> Entries:
        """Return the outputs of a call on a fresh replica."""
        with self.undisturbed(), torch.no_grad():
            written = self.run(self.call.but(), sample, state)
        return {key: x for key, x in written.items() if states_too or parts(key)[0] != "next"} or written

    def replaced(self, steps: slice, keys: Collection[Key] | None = None) -> Entries:
        """Return the sample with other entries at some steps of its first run."""
        sample = dict(self.sample)
        for key in [key for key in self.others if keys is None or key in keys]:
            sample[key] = sample[key].clone()
            sample[key][0, steps] = self.others[key][0, steps]
        return sample

    def _cuts(self) -> Sequence[tuple[slice, str]]:
        """Replace one step, which shows a lag of any length, and all but one, which shows a faint effect."""
        ends = dict.fromkeys((1, self.length - 1))
        return [(slice(end), "later") for end in ends] + [(slice(end, None), "earlier") for end in ends]

    def effects(self, base: Entries, keys: Collection[Key] | None = None, only: str | None = None) -> Effects:
        """Return where outputs change when steps are replaced. ``base`` has those of the sample itself."""
        found = set()
        for steps, side in self._cuts():
            if only in (None, side):
                found |= _where(changed(base, self.outputs(self.replaced(steps, keys))), steps, side)
        return frozenset(found)

    def slopes(self) -> Effects:
        """Return the effects that gradients show. They are exactly zero also where a kernel's rounding varies.

        The sample is tried backwards too, since a maximum over the batch has a slope in only one place.
        """
        with contextlib.suppress(Exception):  # Not every module can be differentiated by its inputs.
            return self._slopes(self.sample) | self._slopes({key: x.flip(0, 1) for key, x in self.sample.items()})
        return frozenset()

    def _slopes(self, sample: Entries) -> Effects:
        sample = {key: x.clone().requires_grad_(x.is_floating_point()) for key, x in sample.items()}
        inputs, found = [x for x in sample.values() if x.requires_grad], set()
        with self.undisturbed(), torch.enable_grad():
            outputs = [x for x in self.run(self.call.but(), sample).values() if x.requires_grad]

            def reached(run: int, steps: slice) -> Tensor:
                given = [torch.zeros_like(x) for x in outputs]
                for x in given:
                    x[run, steps] = made_up(x[run, steps])
                grads = torch.autograd.grad(outputs, inputs, given, retain_graph=True, materialize_grads=True)
                return torch.stack([differs(x.nan_to_num(0.0), torch.zeros_like(x)) for x in grads]).any(0)

            for steps, side in self._cuts():
                found |= _where(reached(0, steps), steps, "earlier" if side == "later" else "later")
            found |= {"other runs"} if reached(-1, slice(None))[:-1].any() else set()
        return frozenset(found)


def is_autocast(device: str) -> bool:
    """Say whether autocast is on for a kind of device."""
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _where(flags: Tensor, steps: slice, side: str) -> set[str]:
    rest = flags[0].clone()
    rest[steps] = False
    places = {"itself": flags[0, steps], side: rest, "other runs": flags[1:]}
    return {name for name, part in places.items() if part.any()}


def copied(value: T) -> T:
    """Return a copy of a tensor, which a module may change in place. Anything else stays as it is."""
    return cast(T, value.detach().clone()) if isinstance(value, Tensor) else value
