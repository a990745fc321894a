"""Lays the steps of some runs out in time, for a network that remembers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from rlcore.batch.inputs import over
from rlcore.batch.keys import Key, is_under, join, parts
from rlcore.batch.segments import Segments
from rlcore.batch.timeline import equal
from rlcore.batch.transitions import Frame
from rlcore.functional.host import is_traced
from rlcore.functional.shapes import all_to, as_flag, per_step

Entries = dict[Key, Tensor]  # each [runs, positions, ...]
RESPAWN = ("", "respawn")  # An entry of no batch: the agents that start anew while their team goes on.


class History:
    """What happened along some runs, and at which position of that each step's frame is to be evaluated.

    Position ``t`` is the run's step ``t``. A next observation lies one position on, or ``steps_to_next_obs`` on.

    Args:
        inputs: the frame's entries that the network reads at each step.
        memory: its keys of recurrent state and of ``is_init``.
        continues: whether a next observation continues the history. Otherwise the frame's entries are all there is.

    Attributes:
        happened: the stored entries at each position. Those past a run's end come from its next observations.
        own: the frame's entries at each step.
        group: where the agents of ``RESPAWN`` lie.
        moves_by_one: whether each next observation lies just one position on.
        stays: the steps whose next observation is unknown, so that their own value stands in; or ``None``.
    """

    def __init__(self, frame: Frame, runs: Segments, inputs: Entries, memory: Sequence[Key], continues: bool) -> None:
        self.frame = frame
        self.step = frame.step
        self.runs = runs
        self.own = {key: self.gather(value) for key, value in inputs.items()}
        self.happened = dict(self.own)
        for key, own in self.own.items() if continues else ():
            stored = self.step.input(key) if frame.is_next or key in frame.acted else None
            stored = self.step.taken.get(key, stored) if key in frame.acted else stored
            stored = frame.past.get(key, stored)
            if stored is not None:
                self.happened[key] = self.gather(stored).reshape(own.shape).to(own.dtype)
        self.group, respawn = self._respawns([*memory, *inputs], frame.is_next and continues)
        if respawn is not None:
            self.own[RESPAWN] = self.happened[RESPAWN] = respawn
        self._steps = torch.arange(runs.index.shape[1], device=runs.index.device).expand(runs.index.shape)
        self._landing: Tensor | None = None
        self.moves_by_one = False
        self.stays: Tensor | None = None
        if frame.is_next and continues:
            self._look_ahead()

    def _look_ahead(self) -> None:
        """Lay the next observations out. Rows with resets are stepped, and need no further positions."""
        observed = [key for key in self.own if key != RESPAWN and key not in self.frame.written]
        self.stays = stays = self._unknown(observed)
        if RESPAWN in self.own:
            now, coming = self.own[RESPAWN], self._respawns_next
            self.own[RESPAWN] = coming if stays is None else torch.where(over(stays, now), now, coming)
        if self.runs.starts is None:
            self._extend_by_one() if stays is None and self.step.timeline.spans is None else self._extend(observed)

    def gather(self, value: Tensor, index: Tensor | None = None) -> Tensor:
        """Return a batch's entry along the runs, or at some places of the flattened batch."""
        if index is None and self.runs.whole:
            return value
        return value.flatten(0, self.step.ndim - 1)[self.runs.index if index is None else index]

    def _respawns(self, keys: Sequence[Key], ahead: bool) -> tuple[Key, Tensor | None]:
        """Find the ``is_init`` of the agents that these keys belong to, and with ``ahead`` their next one too."""
        step, runs = self.step, self.runs
        for group in dict.fromkeys(parts(key)[:depth] for key in keys for depth in range(len(parts(key)))[::-1]):
            key = join(group, "is_init")
            marker = step.input(key)
            if isinstance(marker, Tensor) and (group or per_step(marker, step.ndim).ndim > step.ndim):
                alone = self._real(marker)
                alone[:, : runs.fresh.shape[1]] &= ~over(runs.fresh, alone)
                # A stored next observation may be an agent's last, while the following step has its new start.
                is_compact = not any(step.entries.has(one, True) for one in self.own if one not in self.frame.written)
                later = step.input(key, True) if ahead and (is_compact or step.entries.has(key, True)) else None
                self._respawns_next = torch.zeros_like(alone) if later is None else self._real(later)
                return group, alone if runs.starts is not None or alone.any() or self._respawns_next.any() else None
        return (), None

    def _real(self, marker: Tensor) -> Tensor:
        flag = self.gather(per_step(as_flag(marker), self.step.ndim))
        return flag & over(self.runs.valid, flag)

    def _unknown(self, observed: Sequence[Key]) -> Tensor | None:
        stand_ins = [self.step.inputs.stand_ins.get(key) for key in observed]
        if not stand_ins or any(one is None for one in stand_ins) or self.step.timeline.spans is not None:
            return None
        return torch.stack([self.gather(one) for one in stand_ins if one is not None]).all(0)

    def _extend_by_one(self) -> None:
        """``_extend`` where each next observation lies one position on, which takes no search."""
        self.moves_by_one = True
        goes_on = self.runs.valid[:, 1:]
        for key, own in self.own.items():
            now = self.happened[key]
            between = torch.where(over(goes_on, own), now[:, 1:], own[:, :-1])
            self.happened[key] = torch.cat([now[:, :1], between, own[:, -1:]], 1)

    def _extend(self, observed: Sequence[Key]) -> None:
        """Find where each next observation lies, and add the positions past each run's end."""
        step, runs, steps = self.step, self.runs, self._steps
        landing = steps + self._spans(observed)
        landing = landing if self.stays is None else torch.where(self.stays, steps, landing)
        self._landing = landing = torch.where(runs.valid, landing, 0)
        self._length = runs.valid.sum(1, keepdim=True)
        # A trace must serve a batch whose longest run fills its row.
        last = steps.shape[1] if is_traced() and step.timeline.spans is None else int(landing.max())
        positions = torch.arange(max(last + 1, steps.shape[1]), device=steps.device)
        arriving = self._arrivals(runs.valid, len(positions))
        inside = positions < self._length
        self._is_known = inside | (arriving >= 0)
        stored = positions.clamp_max(steps.shape[1] - 1).expand(arriving.shape)
        later = torch.where(arriving >= 0, arriving, self._length - 1).clamp_min(0)
        for key, own in self.own.items():
            happened = self._at(self.happened[key], stored)
            self.happened[key] = torch.where(over(inside, happened), happened, self._at(own, later))

    def _spans(self, observed: Sequence[Key]) -> Tensor | int:
        """Return how many positions on each next observation lies.

        The steps of an n-step batch overlap. Those of one that skips frames do not: there, however long a step
        takes, its next observation is the following step's.
        """
        if self.step.timeline.spans is None:
            return 1
        spans = self.gather(self.step.timeline.spans).clamp_min(1)
        length = self.runs.valid.sum(1, keepdim=True)

        def agree(landing: Tensor) -> Tensor:
            tested = (spans > 1) & (landing < length)
            there = landing.clamp_max(spans.shape[1] - 1)
            same = [equal(self.own[key], self._at(self.happened[key], there), 2)[tested] for key in observed]
            return torch.stack(same).all(0) if same else tested[:0, 0]

        overlapping, chained = agree(self._steps + spans), agree(self._steps + 1)
        is_telling = not (overlapping if len(overlapping) else agree(self._steps)).all()  # Not if nothing ever changes.
        skips_frames = len(chained) and chained.all() and is_telling
        return 1 if skips_frames else spans

    def _arrivals(self, pending: Tensor, positions: int) -> Tensor:
        """Return for each position the last of the pending steps that lands there, or -1."""
        assert self._landing is not None
        nobody = self._steps.new_full((len(pending), positions), -1)
        return nobody.scatter_reduce(1, self._landing, torch.where(pending, self._steps, -1), "amax")

    @staticmethod
    def _at(value: Tensor, places: Tensor) -> Tensor:
        return value[torch.arange(len(value), device=value.device)[:, None], places]

    def branches(self) -> Iterator[tuple[Entries, Tensor]]:
        """Yield entries to evaluate at each position, and the steps that they serve.

        One round serves all, unless steps that land together differ, as in the action that each of them drew.
        """
        pending = self.runs.valid
        if self.moves_by_one:
            yield {key: torch.cat([self.happened[key][:, :1], own], 1) for key, own in self.own.items()}, pending
            return
        if self._landing is None:
            yield self.own, pending
            return
        while True:
            arriving = self._arrivals(pending, self._is_known.shape[1])
            branch, served = {}, pending
            for key, own in self.own.items():
                there = self._at(own, arriving.clamp_min(0))
                branch[key] = torch.where(over(arriving >= 0, there), there, self.happened[key])
                served = served & equal(own, self._at(branch[key], self._landing), 2)
            yield branch, served
            pending = pending & ~served
            if not pending.any():
                return

    def at_steps(self, outputs: Entries, start: int) -> Entries:
        """Return for each step its position's outputs, which begin at position ``start``."""
        if self._landing is None and not start:
            return {key: x[:, 1:] for key, x in outputs.items()} if self.moves_by_one else outputs
        places = ((self._steps + self.moves_by_one if self._landing is None else self._landing) - start).clamp_min(0)
        return {key: self._at(value, places) for key, value in outputs.items()}

    def unseen(self, actions_matter: bool) -> Tensor | None:
        """Flag the steps that bootstrap from beyond what the run shows."""
        if self._landing is None or self.step.timeline.spans is None:
            return None
        reach = self._is_known.long().cumprod(1).sum(1, keepdim=True)
        acts = any(is_under(key, action) for key in self.own for action in self.frame.acted)
        ended = self.gather(all_to(self.step.terminated, self.step.ndim))
        unseen = (self._landing > (self._length if acts and actions_matter else reach)) & self.runs.valid & ~ended
        return unseen & (self._steps >= self.runs.warm)
