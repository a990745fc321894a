"""The three kinds of mask: a step did not happen, an agent does not act, or the user leaves something out."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from rlcore.batch.entries import Entries
from rlcore.batch.episodes import PADDING_MASK
from rlcore.batch.errors import missing_entry, show
from rlcore.batch.flags import Flags
from rlcore.batch.keys import Key, each, join, parts
from rlcore.batch.layout import Layout
from rlcore.batch.once import once
from rlcore.batch.timeline import Timeline
from rlcore.functional.shapes import InputError, align, all_to, any_to, as_flag, both, either, pair, per_step, widen

# The masks that a loss reads while its ``loss_mask_key`` is "auto".
AUTO_LOSS_MASK_KEYS: tuple[Key, ...] = (PADDING_MASK, "shifted_valid")


def meet(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """Return where both masks are true. ``None`` is true everywhere."""
    return first if second is None else second if first is None else both(first, second, "a mask")


class StoredMasks(NamedTuple):
    """A batch's masks, sorted by what they mean. ``None`` is true everywhere.

    Attributes:
        real: false on padding. It has the batch's shape.
        valid: false where an agent's return is cut.
        acting: false where an agent waits, is dead or has not joined.
        included: false on what the user leaves out.
        weights: the user's weights in the loss.
        group: where the agents lie that these are about; ``()`` is the root.
    """

    real: Tensor | None
    valid: Tensor | None
    acting: Tensor | None
    included: Tensor | None
    weights: Tensor | None
    group: Key

    @property
    def trusted(self) -> Tensor | None:
        """False where an agent's entries may hold anything."""
        return meet(meet(self.valid, self.included), self.acting)


def read_masks(entries: Entries, layout: Layout, named: Key | None, valid: Key | None) -> StoredMasks:
    """Find the masks. ``named`` is the reader's ``loss_mask_key``, and ``valid`` the estimator's key."""
    ndim, group = entries.ndim, entries.flow_keys.group
    group = _group_of_action(entries) if group is None and named is not None else group
    kinds: dict[str, Tensor | None] = {"real": None, "valid": None, "included": None}
    holder: Key = ()

    def add(key: Key, stored: Tensor | None, for_steps: str, for_agents: str) -> bool:
        """Sort a mask by whether it has a dimension of agents, and say whether it has."""
        nonlocal holder
        if stored is None:
            return False
        entries.note("mask", key, stored)
        mask = per_step(as_flag(stored), ndim)
        per_agent = layout.observe_mask(key, stored) or mask.ndim > ndim
        if per_agent and parts(key)[0] != "collector":
            holder = parts(key)[:-1] or holder
        kind = for_agents if per_agent else for_steps
        kinds[kind] = meet(kinds[kind], mask)
        if per_agent and key == PADDING_MASK:
            kinds["real"] = meet(kinds["real"], any_to(mask, ndim))
        return per_agent

    def required(key: Key, setting: str) -> Tensor:
        stored: Tensor | None = entries.lookup(key)
        if stored is None:
            raise missing_entry(entries.batch, key, None, f"Add it, or change {setting}.")
        return stored

    if valid is not None:
        add(valid, required(valid, "set_keys(valid=...)"), "real", "valid")
    # A mask that the user names for the steps replaces the collector's. One for agents says nothing about padding.
    if named == "auto" or (named is not None and add(named, required(named, "loss_mask_key"), "real", "included")):
        add(PADDING_MASK, entries.lookup(PADDING_MASK), "real", "valid")
    if named == "auto":
        add("shifted_valid", entries.lookup("shifted_valid"), "included", "included")
    weights = _loss_weights(entries, layout)
    return StoredMasks(
        kinds["real"],
        kinds["valid"],
        None if named is None or group is None else _acting(entries, layout, group),
        kinds["included"] if weights is None else meet(kinds["included"], weights != 0),
        weights,
        holder if group is None else group,
    )


def _group_of_action(entries: Entries) -> Key | None:
    """Return the innermost entry that holds the action and a mask, for a reader that was told no group."""
    named = getattr(entries.keys.names, "action", None)
    for key in entries.declared.actions() if named is None else each(named):
        for depth in range(len(parts(key)) - 1, 0, -1):
            group = join(parts(key)[:depth])
            if entries.dense(join(group, "mask")) is not None:
                is_an_input = (
                    entries.lookup(group).ndim == entries.ndim and join(group, "mask") in entries.declared.inputs()
                )
                return None if is_an_input else group
    return None


def _loss_weights(entries: Entries, layout: Layout) -> Tensor | None:
    """Return the product of the team's weights and the agents'."""
    product, keys = None, entries.keys.candidates("loss_weight")
    for key in keys:
        stored = entries.lookup(key)
        if stored is not None:
            entries.note("loss_weight", key, stored)
            layout.observe_mask(key, stored)
            weights = per_step(widen(entries.result(stored)), entries.ndim)
            product = weights if product is None else torch.mul(*pair(product, weights, show(key)))
    if product is None and entries.keys.is_required("loss_weight"):
        raise entries.missing(keys[0], "loss_weight")
    return product


def _acting(entries: Entries, layout: Layout, group: Key) -> Tensor | None:
    """Return ``(group, "mask")``, unless that entry lists legal actions."""
    key = join(group, "mask")
    stored = entries.lookup(key)
    if stored is None:
        return None
    mask, declared = per_step(as_flag(stored), entries.ndim), entries.lookup(group).ndim
    if declared > entries.ndim:
        if mask.ndim > declared:
            return None
    elif mask.ndim > entries.ndim:
        if mask.ndim > entries.ndim + 1 or key in entries.declared.action_masks():
            return None
        if not layout.declared_dims(key):
            raise unclear_mask(key, stored)
    entries.note("mask", key, stored)
    return mask


def unclear_mask(key: Key, mask: Tensor) -> InputError:
    """Return the error for a group's mask that may list agents or legal actions."""
    return InputError(
        f"{show(key)} has shape {list(mask.shape)}, and its last dimension may list agents or legal actions. For "
        f"agents, give {show(parts(key)[0])} the batch size {list(mask.shape)}. For legal actions, rename it to "
        '"action_mask".'
    )


class Masks:
    """What the masks mean for networks, returns and terms. Each attribute is a mask, or ``None`` for all true.

    Attributes:
        real: the step happened. Networks see a blank elsewhere.
        flowing: returns run through it.
        acted: it holds an action that was taken.
        counted: terms about that action count.
        doubtful: the opposite of a mask: here the networks see zeros in place of numbers that are not finite.
    """

    def __init__(self, stored: StoredMasks, entries: Entries, flags: Flags, timeline: Timeline, burn_in: int) -> None:
        self.entries = entries
        self.flags = flags
        self.timeline = timeline
        self.ndim = entries.ndim
        self.real = stored.real
        self.acting = stored.acting
        self.included = stored.included
        self.group = stored.group
        self._trusted = meet(stored.valid, stored.included)
        self.flowing = meet(stored.real, stored.valid)
        if burn_in:
            self.flowing = meet(self.flowing, ~timeline.burn_in(burn_in))
        self.acted = meet(self.real, self.acting)
        self.counted = meet(meet(self.flowing, self.acting), self.included)

    def check_agents(self, ndim: int) -> None:
        """Refuse a mask for each agent if a policy, with ``ndim`` dimensions of steps and agents, has no agents."""
        has_fewer = self.acting is not None and ndim <= self.ndim < self.acting.ndim
        if has_fewer and self.entries.lookup(self.group).ndim == self.ndim:
            raise unclear_mask(join(self.group, "mask"), self.entries.lookup(join(self.group, "mask")))

    @once
    def doubtful(self) -> Tensor | None:
        trusted = meet(self._trusted, self.acting)
        return None if trusted is None else ~trusted

    @once
    def doubtful_next(self) -> Tensor | None:
        """``doubtful`` for the next state."""
        trusted = meet(self._trusted, self.acting_next)
        if self._stored_next is None:
            trusted = meet(trusted, self.acting)
        return None if trusted is None else ~trusted

    @once
    def present(self) -> Tensor | None:
        """``flowing``, until the agent's own episode has ended."""
        if self.acting is None or self.flags.group is None:
            return self.flowing
        return meet(self.flowing, either(self.acting, ~self.has_ended(self.acting), "a mask"))

    def has_ended(self, acting: Tensor) -> Tensor:
        """Flag the agents whose own flags were raised before the step, and who have not acted since."""
        timeline, stored = self.timeline, self.flags.before
        if not self.ndim:
            return torch.zeros_like(acting) if stored is None else stored
        # A minibatch may be shuffled. Flags stored before the step hold there, so history only adds what it proves.
        linked = timeline.continues & ~timeline.shuffled
        if self._stored_next is not None:
            linked = linked & all_to(self._stored_next == timeline.following(acting), self.ndim)
        proof = None if stored is None else timeline.chained(self.entries.declared.inputs())
        acting, raised = pair(acting, self.flags.own, "done")
        linked = align(linked if proof is None else linked & proof, acting.shape, "a mask")
        time = timeline.positions(acting) + 1
        last_end = (time * timeline.preceding(raised & linked, False)).cummax(timeline.dim).values
        last_start = (time * (acting | ~timeline.preceding(linked, False))).cummax(timeline.dim).values
        return last_end > last_start if stored is None else either(last_end > last_start, stored, "done")

    @once
    def _stored_next(self) -> Tensor | None:
        stored = None if self.acting is None else self.entries.lookup(join(self.group, "mask"), ahead=True)
        if stored is None:
            return None
        self.entries.note("mask", join(self.group, "mask"), stored, ahead=True)
        return per_step(as_flag(stored), self.ndim)

    @once
    def next_mask_is_unknown(self) -> Tensor | None:
        """The steps for which the batch has no next mask, and shows no successor that has it."""
        if self.acting is None or self._stored_next is not None:
            return None
        if not self.ndim:
            return ~self.entries.never()
        chained, known = self.timeline.chained(self.entries.declared.inputs()), self.timeline.continues
        return ~(known if chained is None else known & chained)

    @once
    def acting_next(self) -> Tensor | None:
        """Who is present in the next state."""
        now, ahead, unknown = self.acting, self._stored_next, self.next_mask_is_unknown
        if now is None:
            return None
        if ahead is None:
            assert unknown is not None
            return (
                torch.where(align(unknown, now.shape, "a mask"), now, self.timeline.following(now))
                if self.ndim
                else now
            )
        # At a time limit PettingZoo empties its list of agents, although they are there to bootstrap from.
        emptied = self.flags.ends & ~any_to(ahead, self.ndim)
        if "done" not in self.entries.flow_keys.defaults:
            return ahead
        return either(ahead, both(both(now, emptied, "a mask"), ~self.flags.terminated, "terminated"), "a mask")
