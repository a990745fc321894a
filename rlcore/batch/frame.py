"""What the networks see: the batch at one instant, and what they have computed on it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key, each, join
from rlcore.functional.reduction import Reducer

if TYPE_CHECKING:
    from rlcore.batch.transitions import Transitions


class Frame:
    """The current or the next instant of a batch, and what networks have computed on it.

    Attributes:
        step: the transitions that this frame belongs to.
        is_next: whether this is the batch's "next".
        written: entries laid over the batch's.
        acted: the written keys that hold an action which was not the one taken.
        batch_size: the leading dimensions of every entry.
    """

    def __init__(
        self,
        step: Transitions,
        is_next: bool,
        written: dict[Key, Any] | None = None,
        acted: tuple[Key, ...] = (),
        source: Callable[[Key], Any] | None = None,
        batch_size: torch.Size | None = None,
    ) -> None:
        self.step = step
        self.is_next = is_next
        self.written = written or {}
        self.acted = acted
        self.source = source
        self.batch_size = step.batch_size if batch_size is None else batch_size

    @property
    def actors(self) -> Reducer:
        """The agents that act at this instant, and so are part of a team's joint action."""
        return self.step.acting_next if self.is_next else self.step.acted

    def get(self, key: Key) -> Any:
        """Return an entry, or ``None``."""
        if key in self.written:
            return self.written[key]
        return self.step.inputs.get(key, self.is_next) if self.source is None else self.source(key)

    def tensors(self, keys: Sequence[Key]) -> list[Tensor] | None:
        """Return the entries if all of them are tensors, else ``None``."""
        values = []
        for key in keys:
            value = self.get(key)
            if not isinstance(value, Tensor):
                return None
            values.append(value)
        return values

    def __getitem__(self, key: Key) -> Any:
        value = self.get(key)
        if value is None:
            raise self.step.missing(join("next", key) if self.is_next else key)
        return value

    def with_entries(self, entries: dict[Key, Any], acted: tuple[Key, ...] = ()) -> Frame:
        """Return this frame with ``entries`` laid over it."""
        written = {**self.written, **entries}
        return Frame(self.step, self.is_next, written, self.acted + acted, self.source, self.batch_size)

    def with_action(self, action: Tensor | dict[Key, Tensor]) -> Frame:
        """Return this frame as if ``action`` had been taken. A composite action is a dict of its heads."""
        entries = action if isinstance(action, dict) else {each(self.step.key("action"))[0]: action}
        return self.with_entries(entries, tuple(entries))

    @staticmethod
    def concatenate(frames: Sequence[Frame]) -> Frame:
        """Join frames along their first batch dimension, for one pass through a network."""

        def joined(key: Key) -> Any:
            values = [frame.get(key) for frame in frames]
            if all(value is None for value in values):
                return None
            return torch.cat([frame[key] for frame in frames])

        first = frames[0]
        batch_size = torch.Size([len(frames) * first.batch_size[0], *first.batch_size[1:]])
        return Frame(first.step, False, source=joined, batch_size=batch_size)
