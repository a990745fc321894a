"""What the networks see of a batch: what is stored, made safe only where that changes nothing which counts."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rlcore.batch.entries import IRREGULAR, Entries
from rlcore.batch.errors import MissingEntryError
from rlcore.batch.flags import Flags
from rlcore.batch.irregular import Irregular
from rlcore.batch.keys import FLAGS, Key, is_under, join, parts
from rlcore.batch.layout import Layout
from rlcore.batch.masks import Masks
from rlcore.batch.timeline import Timeline
from rlcore.functional.host import is_known_finite, is_readable, refuse_if
from rlcore.functional.shapes import all_to

_HALF = (torch.float16, torch.bfloat16)
_NO_ORDER = (
    "In a compact batch it is the following step's, but nothing shows that these steps are in order. Store it, keep "
    'the collector\'s ("collector", "traj_ids"), or name the dimension "time".'
)
_SHUFFLED = (
    "In a compact batch it is the following step's, and this batch is shuffled. Store it, estimate before "
    "shuffling, or sample whole slices."
)
_SPANS = "The transitions span several steps, so it is not the following step's. Make them with rlcore.n_step."


def blank(entry: Tensor, dropped: Tensor) -> Tensor:
    """Zero the dropped steps. A bool entry may be an action mask, so there it allows everything."""
    return entry | dropped if entry.dtype is torch.bool else entry.masked_fill(dropped, 0)


def over(flag: Tensor, entry: Tensor) -> Tensor:
    """Return a flag with the trailing dimensions that let it broadcast to an entry."""
    extra = entry.ndim - flag.ndim
    return flag.unsqueeze(-1) if extra == 1 else flag[(..., *[None] * extra)] if extra else flag


class Inputs:
    """The entries that networks read, before and after the step.

    Args:
        in_sequence: whether the reader takes the steps to be in order, whatever the batch says.

    Attributes:
        stand_ins: for each key, the steps whose next entry is unknown, so that their own takes its place.
        irregular: the entries that are no dense tensors. ``get`` returns the numbers of their steps.
        half_precision: the inputs' dtype, if it is a half one.
    """

    def __init__(
        self, entries: Entries, layout: Layout, flags: Flags, timeline: Timeline, masks: Masks, in_sequence: bool
    ) -> None:
        self.entries = entries
        self.layout = layout
        self.flags = flags
        self.timeline = timeline
        self.masks = masks
        self.ndim = entries.ndim
        self.in_sequence = in_sequence
        self.known: tuple[dict[Key, Any], dict[Key, Any]] = ({}, {})
        self.stand_ins: dict[Key, Tensor] = {}
        self.irregular: dict[Key, Irregular] = {}
        self.half_precision: torch.dtype | None = None
        self._why_absent: dict[Key, str] = {}
        self._padding: dict[int, Tensor] = {}

    def get(self, key: Key, ahead: bool = False) -> Any:
        """Return an entry as a network may see it, or ``None``."""
        known = self.known[ahead]
        if key not in known:
            value = self.entries.for_network(key, ahead)
            if self.entries.log is not None and value is not None:
                self.entries.note("input", key, value, ahead)
            if isinstance(value, Tensor):
                value = self._prepared(key, self.completed(key, value) if ahead else value, ahead)
            elif value is IRREGULAR:
                value = self._unpadded(self._numbers(key, ahead))
            elif value is not None or ahead:
                value = self._nested(key, value, ahead)
            known[key] = value
        return known[key]

    def missing(self, key: Key) -> MissingEntryError:
        """Return the error for an entry that ``get`` did not find under "next"."""
        reasons = [reason for one, reason in self._why_absent.items() if is_under(one, key)]
        return self.entries.missing(join("next", key), None, "".join(reasons[:1]))

    def _numbers(self, key: Key, ahead: bool) -> Tensor:
        if key not in self.irregular:
            self.irregular[key] = Irregular(self.entries, key)
        return self.irregular[key].numbers[ahead]

    def _unpadded(self, numbers: Tensor) -> Tensor:
        """Put a real step in the place of padding, since a string or a graph has no blank."""
        real = self.masks.real
        return (
            numbers if real is None else torch.where(real, numbers, numbers.flatten()[real.flatten().byte().argmax()])
        )

    def _nested(self, key: Key, stored: TensorDictBase | None, ahead: bool) -> Any:
        now = self.entries.for_network(key, False)
        if stored is None and (now is IRREGULAR or isinstance(now, Tensor)):
            following = self.from_following(key, now if isinstance(now, Tensor) else self._numbers(key, False))
            if following is None:
                return None
            return self._unpadded(following) if now is IRREGULAR else self._prepared(key, following, True)
        own = [] if stored is None else list(stored.keys())
        is_bare = all(parts(full)[-1] in (*FLAGS, "reward") for full in (self.entries.names(key, ahead) if own else ()))
        if ahead and isinstance(now, TensorDictBase) and is_bare:
            own += [name for name in now.keys() if name not in own]
            stored = now if stored is None else stored
        if stored is None:
            return None
        found = {name: self.get(join(key, name), ahead) for name in own}
        found = {name: entry for name, entry in found.items() if entry is not None}
        return TensorDict(found, self.entries.batch.batch_size) if found else None

    def from_following(self, key: Key, now: Tensor) -> Tensor | None:
        """Return the next entry that a compact batch leaves out, or ``None`` if its order is not known."""
        timeline = self.timeline
        if not self.ndim or "action" in parts(key):  # What the next action would be is for a policy to say.
            return None
        reason = _SPANS if timeline.spans is not None else "" if timeline.is_declared else _NO_ORDER
        cut = ~timeline.continues
        if reason == _NO_ORDER and self.in_sequence and is_readable(cut) and not self.bootstraps(cut).any().tolist():
            reason = ""  # The estimator takes the order for granted anyway, and nothing has to stand in.
        if not reason and is_readable(cut):
            reason = _SHUFFLED if timeline.shuffled.tolist() else ""
        elif not reason:
            refuse_if(timeline.shuffled, "the batch has no next observation. " + _SHUFFLED)
        if reason:
            self._why_absent[key] = reason
            return None
        self.stand_ins[key] = cut
        self.entries.note("next input", key, now, fallback="the following step's")
        return torch.where(over(cut, now), now, timeline.following(now))

    def completed(self, key: Key, ahead: Tensor) -> Tensor:
        """Return a next entry with the step's own where it is wholly NaN at a cut: that is how "unknown" is stored."""
        if not (self.ndim and ahead.is_floating_point()) or is_known_finite(ahead):
            return ahead
        now = self.entries.dense(key)
        if now is None or now.shape != ahead.shape:
            return ahead
        timeline = self.timeline
        absent = all_to(ahead.isnan(), self.ndim) & ~timeline.shuffled
        self.stand_ins[key] = unknown = absent & ~timeline.continues
        if (
            timeline.new_ids is not None and timeline.new_ids.ndim == self.ndim
        ):  # Its writer took each new id for a cut.
            skipped = absent & timeline.continues & timeline.new_ids
            ahead = torch.where(over(skipped, ahead), timeline.following(now), ahead)
        return torch.where(over(unknown, ahead), now, ahead)

    def bootstraps(self, steps: Tensor) -> Tensor:
        """Keep the real ones of some steps that did not terminate for everyone."""
        steps = steps & ~all_to(self.flags.terminated, self.ndim)
        return steps if self.masks.real is None else steps & self.masks.real

    def _prepared(self, key: Key, value: Tensor, ahead: bool) -> Tensor:
        if value.dtype in _HALF:
            self.half_precision = value.dtype
        if value.requires_grad and any(is_under(key, action) for action in self.entries.declared.actions()):
            value = self.entries.result(value)
        return self.cleaned(key, value, ahead).contiguous()  # Some modules call view on it.

    def cleaned(self, key: Key, value: Tensor, ahead: bool) -> Tensor:
        """Return an entry that is blank at padding, and safe to evaluate wherever else its result is not needed."""
        masks = self.masks
        if ahead or masks.doubtful is not None:
            if value.dtype is torch.bool:
                value = self._with_some_action(key, value, ahead)
            elif value.is_floating_point() and not is_known_finite(value):
                unneeded = self._unneeded(key, value, ahead)
                value = value if unneeded is None else torch.where(unneeded, value.nan_to_num(0.0, 0.0, 0.0), value)
        if masks.real is None:
            return value
        if value.ndim not in self._padding:
            self._padding[value.ndim] = over(~masks.real, value)
        return blank(value, self._padding[value.ndim])

    def spread(self, flag: Tensor, group: Key, key: Key, entry: Tensor) -> Tensor:
        """Line a flag up with an entry. An entry that is not for each agent is flagged where all agents are."""
        if flag.ndim > self.ndim and not self.layout.for_agents(flag, group, key, entry):
            flag = all_to(flag, self.ndim)
        return over(flag, entry)

    def terminal(self, key: Key, entry: Tensor) -> Tensor:
        """Flag the parts of a next entry that belong to a terminal state."""
        terminated = self.flags.terminated
        return self.spread(terminated, (terminated.ndim > self.ndim and self.flags.group) or (), key, entry)

    def _unneeded(self, key: Key, entry: Tensor, ahead: bool) -> Tensor | None:
        doubtful = self.masks.doubtful_next if ahead else self.masks.doubtful
        unneeded = None if doubtful is None else self.spread(doubtful, self.masks.group, key, entry)
        if not ahead:
            return unneeded
        return self.terminal(key, entry) if unneeded is None else unneeded | self.terminal(key, entry)

    def _with_some_action(self, key: Key, mask: Tensor, ahead: bool) -> Tensor:
        """Allow every action where none is legal and none is taken, since a distribution needs one."""
        if mask.ndim <= self.ndim:
            return mask
        if key in self.entries.declared.action_masks():
            unneeded = self._unneeded(key, mask, ahead)
        else:  # It may mean anything, so it changes only where no result at all is needed.
            unneeded = over(all_to(self.flags.terminated, self.ndim), mask) if ahead else None
        return mask if unneeded is None else mask | (unneeded & ~mask.any(-1, keepdim=True))
