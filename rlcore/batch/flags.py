"""Where episodes end."""

from __future__ import annotations

import torch
from torch import Tensor

from rlcore.batch.entries import Entries
from rlcore.batch.keys import FLAGS, Key, is_under, join, parts
from rlcore.batch.layout import Layout
from rlcore.batch.once import once
from rlcore.functional.host import is_readable
from rlcore.functional.shapes import all_to, as_flag, both, either, per_step


def _without_a_buffers_marks(truncated: Tensor, done: Tensor | None) -> Tensor:
    """torchrl's trainers store every step as truncated, and leave ``done`` as it was. That flag then says nothing."""
    if done is None or (is_readable(truncated) and not truncated.all()):
        return truncated
    return truncated & ~(truncated.all() & ~done.all()) if truncated.numel() > 1 else truncated


class Flags:
    """The flags of a batch, each for the team or for each agent."""

    def __init__(self, entries: Entries, layout: Layout) -> None:
        self.entries = entries
        self.layout = layout
        self.ndim = entries.ndim
        self._stored: dict[str, tuple[Key, Tensor | None]] = {}

    def stored(self, role: str) -> Tensor | None:
        """Return "done", "terminated" or "truncated" as the batch has it, or ``None``."""
        if role not in self._stored:
            accepted = role in self.entries.flow_keys.defaults
            self._stored[role] = self.entries.find(role, ahead=True, required=False) if accepted else (role, None)
        flag = self._stored[role][1]
        if flag is None:
            return None
        flag = per_step(as_flag(flag), self.ndim)
        return _without_a_buffers_marks(flag, self.stored("done")) if role == "truncated" else flag

    @once
    def group(self) -> tuple[str, ...] | None:
        """Where the agents' own flags lie, ``()`` being the root; ``None`` if the flags are the team's."""
        for role in FLAGS:
            found = self.entries.peek(role, ahead=True)
            if found is not None:
                key, flag = found
                is_wide = per_step(flag, self.ndim).ndim > self.ndim and not self.layout.streams
                group = self.entries.flow_keys.group
                if is_wide or (group is not None and is_under(key, group)) or self.layout.dims_of(key, flag):
                    return parts(key)[:-1]
        return None

    def _any_under(self, prefix: tuple[str, ...], ahead: bool) -> Tensor | None:
        found = None
        for name in FLAGS:
            flag = self.entries.lookup((*prefix, name), ahead)
            if isinstance(flag, Tensor):
                flag = per_step(as_flag(flag), self.ndim)
                if name == "truncated":
                    done = self.entries.lookup((*prefix, "done"), ahead)
                    flag = _without_a_buffers_marks(flag, as_flag(done) if isinstance(done, Tensor) else None)
                found = flag if found is None else either(found, flag, name)
        return found

    @once
    def terminated(self) -> Tensor:
        """The steps that do not bootstrap. Without that flag: done and not truncated."""
        keys, terminated = self.entries.flow_keys, self.stored("terminated")
        if terminated is not None:
            if keys.is_required("done") or keys.is_required("truncated"):
                self.stored("done"), self.stored("truncated")  # A wrong key is an error even where it is not needed.
            return terminated
        done, truncated = self.stored("done"), self.stored("truncated")
        if "done" not in keys:  # A loss that needs no flags knows a terminal state only by the usual name.
            found = [self.entries.dense(join(place, "terminated"), ahead=True) for place in (keys.group or (), ())]
            return next((per_step(as_flag(x), self.ndim) for x in found if x is not None), self.entries.never())
        if keys.is_off("terminated") or (done is None and (truncated is not None or keys.is_off("done"))):
            return self.entries.never()
        if done is None:
            done = self.entries.find("done", ahead=True)[1]
        return done if truncated is None else both(done, ~truncated, "truncated")

    @once
    def own(self) -> Tensor:
        """The steps that are done, terminated or truncated."""
        flagged = self.terminated
        for role in ("done", "truncated"):
            flag = self.stored(role)
            if flag is not None:
                flagged = either(flagged, flag, role)
        return flagged

    @once
    def reset(self) -> Tensor | None:
        """The steps after which the environment resets everyone, if it has flags of its own."""
        flag = self._any_under((), ahead=True)
        return None if flag is None else all_to(flag, self.ndim)

    @once
    def flagged(self) -> Tensor:
        """``own``, and for agents also the environment's reset, which ends their episode like a time limit."""
        keys = self.entries.flow_keys
        renamed = keys.is_off("done") or parts(keys.names.done)[-1] != "done"
        crosses_episodes = renamed and keys.is_off("traj_ids")
        if not self.group or crosses_episodes or self.reset is None:
            return self.own
        return either(self.own, self.reset, "done")

    @once
    def ends(self) -> Tensor:
        """The steps that end an episode for everyone, whatever the returns are told to cross."""
        found = [] if self.reset is None else [self.reset]
        for role in FLAGS:
            stored = self.entries.peek(role, ahead=True)
            if stored is not None and (self.reset is None or parts(stored[0])[:-1] != self.group):
                flag, done = as_flag(stored[1]), self.entries.peek("done", ahead=True)
                flag = _without_a_buffers_marks(flag, as_flag(done[1])) if role == "truncated" and done else flag
                found.append(all_to(flag, self.ndim))
        if not found and self.groups:  # Only groups have flags, and all of them must be done.
            found = [torch.stack([all_to(flag, self.ndim) for flag in self.groups.values()]).all(0)]
        ends = found[0] if found else self.entries.never()
        for flag in found[1:]:
            ends = ends | flag
        return ends

    @once
    def groups(self) -> dict[tuple[str, ...], Tensor]:
        """For every group of the batch that has flags, where any of them is raised."""
        keys = [parts(key) for key in self.entries.names(ahead=True)]
        found = {key[:-1]: self._any_under(key[:-1], ahead=True) for key in keys if len(key) > 1 and key[-1] in FLAGS}
        return {group: flag for group, flag in found.items() if flag is not None}

    @once
    def carried_over(self) -> tuple[Tensor, Tensor] | None:
        """All groups' flags after each step and before it, side by side; ``None`` unless the batch has both."""
        pairs = [(flag, self._any_under(group, ahead=False)) for group, flag in self.groups.items()]
        pairs = [(after, before) for after, before in pairs if before is not None and before.shape == after.shape]
        if not pairs:
            return None
        shape = (*self.entries.batch.batch_size, -1)
        after, before = (torch.cat([flag.reshape(shape) for flag in side], -1) for side in zip(*pairs, strict=True))
        return after, before

    @once
    def before(self) -> Tensor | None:
        """The agents' own flags before the step, which torchrl's environments store too."""
        return None if self.group is None else self._any_under(self.group, ahead=False)
