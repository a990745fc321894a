"""Finds a batch's entries, by key or by role."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeGuard, cast

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from rlcore.batch.episodes import check_rectangular, is_ragged, ragged_error
from rlcore.batch.errors import MissingEntryError, missing_entry, show
from rlcore.batch.keys import Key, KeyMap, join, parts
from rlcore.internals import entries_of

Read = tuple[str, Key | None, Any, str]  # role, key, value, the fallback that was used


class Declarations:
    """What the networks of a loss say about its batch. This base stands for no networks."""

    has_networks = False

    def inputs(self) -> list[Key]:
        """The entries that they read."""
        return []

    def actions(self) -> list[Key]:
        """The entries that hold a policy's action."""
        return []

    def action_masks(self) -> list[Key]:
        """The entries that they take for the set of legal actions."""
        return []

    def parameters(self) -> Iterable[Tensor]:
        """What the loss trains."""
        return ()


def is_nested(value: object) -> TypeGuard[TensorDictBase]:
    """Say whether an entry is a TensorDict of other entries."""
    return type(value) is TensorDict or (isinstance(value, TensorDictBase) and not is_non_tensor(value))


def leaves(key: Key, value: TensorDictBase) -> list[tuple[tuple[str, ...], Any]]:
    """Return what a nested entry holds, with the full keys."""
    found: list[tuple[tuple[str, ...], Any]] = []
    for name in value.keys():
        full, item = (*parts(key), name), value.get(name)
        found += leaves(full, item) if is_nested(item) else [(full, item)]
    return found


def tensors_of(data: TensorDictBase) -> dict[Key, Tensor]:
    """Return every tensor in a TensorDict, with its full key."""
    return cast("dict[Key, Tensor]", dict(data.items(True, True)))


def replace_entry(batch: TensorDictBase, key: Key, value: Tensor) -> None:
    """Put a value in the place of an entry, also in a locked batch."""
    with batch.unlock_() if batch.is_locked else contextlib.nullcontext():
        batch.set(key, value)


def _is_uneven(node: Any) -> bool:
    """Say whether a lazy stack has members that differ."""
    if not isinstance(node, LazyStackedTensorDict) or is_non_tensor(node):
        return False
    names = {name for member in node.tensordicts for name in member.keys()}
    return any(is_ragged(node, name) or _is_uneven(node.get(name)) for name in names) or any(
        map(_is_uneven, node.tensordicts)
    )


IRREGULAR = object()  # Stands for an entry that is no dense tensor.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def without_stale_graph(x: Tensor, declared: Declarations) -> Tensor:
    """Detach a stored result if its graph reaches the loss's parameters. A graph that leads elsewhere stays."""
    trained = {id(parameter) for parameter in declared.parameters()}
    pending, seen = [x.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if id(getattr(node, "variable", None)) in trained:
                return x.detach()
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return x


class Entries:
    """A batch's entries as they are stored.

    Attributes:
        keys: the reader's accepted keys.
        flow_keys: the keys of reward, flags and n-step counts; the estimator's, where there is one.
        declared: what the networks say about the batch.
        log: a list that receives everything that is read, or ``None``.
    """

    def __init__(
        self, batch: TensorDictBase, keys: KeyMap, flow_keys: KeyMap, declared: Declarations, log: list[Read] | None
    ) -> None:
        check_rectangular(batch)
        self.batch = batch
        self.keys = keys
        self.flow_keys = flow_keys
        self.declared = declared
        self.log = log
        self.ndim = len(batch.batch_size)
        self._ahead = self.lookup("next")

    def _walk(self, key: Key, ahead: bool) -> Any:
        node: Any = self._ahead if ahead else self.batch
        for name in (key,) if type(key) is str else key:
            if type(node) is TensorDict:
                node = entries_of(node).get(name)
            elif node is None or not is_tensor_collection(node):
                return None
            elif is_ragged(node, name):
                return IRREGULAR
            else:
                node = node.get(name, None)
        return IRREGULAR if type(node) is Tensor and node.is_nested else node

    def lookup(self, key: Key, ahead: bool = False) -> Any:
        """Return an entry, or ``None``. ``ahead`` looks under "next". A ragged one is refused."""
        entry = self._walk(key, ahead)
        if entry is IRREGULAR:
            raise ragged_error(show(key))
        return entry

    def has(self, key: Key, ahead: bool = False) -> bool:
        """Say whether the batch has an entry, of whatever kind."""
        return self._walk(key, ahead) is not None

    def is_ragged(self, key: Key) -> bool:
        """Say whether the rows of an entry differ in shape."""
        return self._walk(key, False) is IRREGULAR

    def dense(self, key: Key, ahead: bool = False) -> Tensor | None:
        """Return an entry if it is a dense tensor."""
        entry = self._walk(key, ahead)
        return entry if isinstance(entry, Tensor) and entry.layout is torch.strided else None

    def for_network(self, key: Key, ahead: bool) -> Any:
        """Return a dense tensor, a TensorDict to take apart, ``IRREGULAR`` or ``None``."""
        entry = self._walk(key, ahead)
        if isinstance(entry, Tensor):
            return entry if entry.layout is torch.strided else IRREGULAR
        return entry if entry is None or (is_nested(entry) and not _is_uneven(entry)) else IRREGULAR

    def names(self, key: Key = (), ahead: bool = False) -> list[Key]:
        """Return the keys of all that lies under a key, without reading any of it."""
        node = self._walk(key, ahead)
        return (
            [full for name in node.keys() for full in self.names(join(key, name), ahead)] if is_nested(node) else [key]
        )

    def keys_of(self, role: str, ahead: bool = False) -> KeyMap:
        """Return the keys that decide where a role is."""
        flows = role in self.flow_keys.defaults and (ahead or role == "traj_ids" or role not in self.keys.defaults)
        return self.flow_keys if flows else self.keys

    def peek(self, role: str, ahead: bool = False) -> tuple[Key, Any] | None:
        """Return the key and the entry of a role if the batch has it, without counting that as a read."""
        keys = self.keys_of(role, ahead)
        for key in keys.candidates(role) if role in keys.defaults else ():
            value = self.lookup(key, ahead)
            if value is not None:
                return key, value
        return None

    def find(self, role: str, ahead: bool = False, required: bool = True) -> tuple[Key, Any]:
        """Return the key and the entry of a role; the entry is ``None`` if it is absent and may be."""
        keys = self.keys_of(role, ahead)
        candidates = keys.candidates(role)
        for key in candidates:
            value = self.lookup(key, ahead)
            if value is not None:
                if self.log is not None:
                    self.note(role, key, value, ahead, "" if key == candidates[0] else f"no {show(candidates[0])}")
                return key, value
        key = candidates[0] if candidates else role
        if required or keys.is_required(role):
            raise self.missing(join("next", key) if ahead else key, role)
        if self.log is not None:
            self.log.append((role, None, None, "absent" if candidates else "turned off"))
        return key, None

    def note(self, role: str, key: Key, value: Any, ahead: bool = False, fallback: str = "") -> None:
        """Record a read, for ``check``."""
        if self.log is not None:
            self.log.append((role, join("next", key) if ahead else key, value, fallback))

    def missing(self, key: Key, role: str | None = None, fix: str = "") -> MissingEntryError:
        """Return the error for an entry that the batch lacks."""
        return missing_entry(self.batch, key, role, fix)

    def result(self, x: Tensor) -> Tensor:
        """Return a stored action, reward, advantage, target or weight, with no graph back to the loss's networks."""
        is_suspect = x.requires_grad and self.declared.has_networks and not x.is_leaf
        return without_stale_graph(x, self.declared) if is_suspect else x

    @property
    def device(self) -> torch.device:
        """Where the batch's tensors are."""
        for key in self.names():
            entry = self.dense(key)
            if entry is not None:
                return entry.device
        return torch.device("cpu")

    def never(self) -> Tensor:
        """Return a flag for each step, set on none."""
        like = self.dense("done", ahead=True)
        return torch.zeros(self.batch.batch_size, dtype=torch.bool, device=self.device if like is None else like.device)
