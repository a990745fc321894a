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
        revised: the inputs that a network wrote over.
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
        self.revised: tuple[Key, ...] = ()
        self.source = source
        self.batch_size = step.batch_size if batch_size is None else batch_size

    @property
    def actors(self) -> Reducer:
        """The agents that act at this instant, and so are part of a team's joint action."""
        return self.step.acting_next if self.is_next else self.step.acted

    def get(self, key: Key) -> Any:
        """Return an entry, or ``None``. For one that is no dense tensor, it returns the numbers of its steps."""
        if key in self.written:
            return self.written[key]
        return self.step.inputs.get(key, self.is_next) if self.source is None else self.source(key)

    def tensors(self, keys: Sequence[Key]) -> list[Tensor] | None:
        """Return the entries if all of them are tensors, else ``None``."""
        values = []
        for key in keys:
            value = self.get(key)
            if not isinstance(value, Tensor) or key in self.step.inputs.irregular:
                return None
            values.append(value)
        return values

    def __getitem__(self, key: Key) -> Any:
        value = self.get(key)
        if value is None:
            raise self.step.missing(join("next", key) if self.is_next else key)
        irregular = None if key in self.written else self.step.inputs.irregular.get(key)
        return value if irregular is None else irregular.at(value).get(key)

    def with_entries(self, entries: dict[Key, Any], acted: tuple[Key, ...] = ()) -> Frame:
        """Return this frame with ``entries`` laid over it."""
        written = {**self.written, **entries}
        frame = Frame(self.step, self.is_next, written, self.acted + acted, self.source, self.batch_size)
        frame.revised = self.revised
        return frame

    def with_action(self, action: Tensor | dict[Key, Tensor]) -> Frame:
        """Return this frame as if ``action`` had been taken. A composite action is a dict of its heads."""
        entries = action if isinstance(action, dict) else {each(self.step.key("action"))[0]: action}
        return self.with_entries(entries, tuple(entries))

    @staticmethod
    def concatenate(frames: Sequence[Frame]) -> Frame:
        """Join frames along their first batch dimension, for one pass through a network."""

        def joined(key: Key) -> Any:
            if key not in known:
                values = [
                    frame.step.input(key, frame.is_next) if key in frame.revised else frame.get(key) for frame in frames
                ]
                lacking = [frame for frame, value in zip(frames, values, strict=True) if value is None]
                if lacking and len(lacking) < len(frames):
                    raise first.step.missing(join("next", key) if lacking[0].is_next else key)
                known[key] = None if lacking else torch.cat(values)
                if isinstance(known[key], Tensor) and not torch.compiler.is_compiling():
                    first.step.joined[id(known[key])] = (known[key], values)
            return known[key]

        known: dict[Key, Any] = {}
        first = frames[0]
        batch_size = torch.Size([len(frames) * first.batch_size[0], *first.batch_size[1:]])
        # A network may read a new action through the TensorDict that holds it, and finds it among what is written.
        actions = {key: joined(key) for key in frames[-1].acted if first.get(key) is not None}
        return Frame(first.step, False, actions, source=joined, batch_size=batch_size)
