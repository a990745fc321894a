"""The entries that one call of a network reads and writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlcore.batch.entries import is_nested, leaves
from rlcore.batch.episodes import is_ragged
from rlcore.batch.keys import Key, is_under, join, parts
from rlcore.batch.transitions import Transitions


class Scope:
    """Flat entries, which become a TensorDict only for a module that needs one.

    Attributes:
        values: every entry so far. Those of the batch that are not dense tensors are in ``fragments``.
        rows: for each fragment that is as the batch has it, the numbers of its steps.
        written: the entries that modules wrote.
        batch_size: their leading dimensions.
    """

    def __init__(self, values: dict[Key, Any], batch_size: torch.Size, step: Transitions | None = None) -> None:
        self.values = values
        self.batch_size = batch_size
        self.step = step
        self.written: dict[Key, Any] = {}
        self.fragments: dict[Key, TensorDictBase] = {}
        self.rows: dict[Key, Tensor] = {}
        if step is not None and step.inputs.irregular:
            irregular = step.inputs.irregular
            self.rows = {key: rows for key, rows in values.items() if key in irregular}
            self.fragments = {key: irregular[key].at(rows) for key, rows in self.rows.items()}
            self.values = {key: value for key, value in values.items() if key not in irregular}

    def with_values(self, values: dict[Key, Any]) -> Scope:
        """Return a scope with the same dimensions and fragments, and other values."""
        scope = Scope({}, self.batch_size, self.step)
        scope.values = values
        scope.fragments = dict(self.fragments)
        scope.rows = dict(self.rows)
        return scope

    def write(self, key: Key, value: Any) -> None:
        """Record an output."""
        if not isinstance(value, Tensor) and is_tensorclass(value) and not is_non_tensor(value):
            self.write(key, value.to_tensordict(retain_none=False))
            self.values[key] = value  # A later stage reads its attributes.
        elif isinstance(value, Tensor) or not is_nested(value):
            self.values[key] = self.written[key] = value
            if self.fragments:
                self.fragments.pop(key, None)
                self.rows.pop(key, None)
        else:
            for full, leaf in leaves(key, value):
                self.write(full, leaf)

    def record(self, outputs: Any, keys: Sequence[Key]) -> None:
        """Write what a wrapped module returned under its wrapper's keys."""
        if isinstance(outputs, dict | TensorDictBase) and all(key in outputs for key in keys):
            outputs = tuple(outputs[key] for key in keys)
        elif not isinstance(outputs, tuple):
            outputs = () if outputs is None else (outputs,)
        if len(outputs) != len(keys):
            raise RuntimeError(f"a module gave {len(outputs)} output(s) for the out_keys {list(keys)}")
        for key, value in zip(keys, outputs, strict=True):
            if key == "_":
                continue
            if not (
                isinstance(value, Tensor) or is_tensorclass(value)
            ):  # A TensorDict has its own ways with anything else.
                value = TensorDict(batch_size=self.batch_size).set("value", TensorDict.from_any(value)).get("value")
            self.write(key, value)

    def tensordict(self) -> TensorDictBase:
        """Return the entries as a TensorDict, whose groups have the dimensions that they have in the batch."""
        if not self.fragments:
            device = None if self.step is None else self.step.batch.device
            data = TensorDict(self.values, batch_size=self.batch_size, device=device)
        else:
            first, *rest = self.fragments.values()
            data = first.copy()
            for fragment in rest:
                data.update(fragment.copy())
            for key, value in self.values.items():
                data.set(key, value)
        if self.step is not None:
            self._restore_groups(data, self.step.batch)
        return data

    def _restore_groups(self, data: TensorDictBase, stored: TensorDictBase) -> None:
        assert self.step is not None
        for name, group in data.items() if type(data) is TensorDict else ():
            original = stored.get(name, None) if type(group) is TensorDict else None
            if is_nested(original) and isinstance(group, TensorDict):
                if original.ndim > self.step.ndim:
                    group.batch_size = self.batch_size + original.batch_size[self.step.ndim :]
                self._restore_groups(group, original)

    def call(self, function: Callable[[TensorDictBase], Any], out_keys: Iterable[Key]) -> Any:
        """Call a function on the entries as a TensorDict, record what it wrote, and return its result."""
        data = self.tensordict()
        result = function(data)
        self._absorb(result if isinstance(result, TensorDictBase) else data, (), list(out_keys))
        return result

    def _absorb(self, node: TensorDictBase, prefix: tuple[str, ...], out_keys: list[Key]) -> None:
        for name in node.keys():
            key = join(prefix, name)
            if key in self.fragments and not any(is_under(key, one) for one in out_keys):
                continue
            if self.fragments and is_ragged(node, name):
                self.rows.pop(key, None)
                self.fragments[key] = (
                    TensorDict(batch_size=self.batch_size).set(prefix, node.select(name))
                    if prefix
                    else node.select(name)
                )
                continue
            value = node.get(name)
            if is_nested(value):
                self._absorb(value, parts(key), out_keys)
            elif self.values.get(key) is not value and (
                not self.fragments or any(is_under(key, one) for one in out_keys)
            ):
                self.write(key, value)
