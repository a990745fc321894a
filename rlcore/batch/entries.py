"""Finds a batch's entries, by key or by role."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection
from torch import Tensor

from rlcore.batch.episodes import check_rectangular, is_ragged, ragged_error
from rlcore.batch.errors import MissingEntryError, missing_entry, show
from rlcore.batch.keys import Key, KeyMap, join, parts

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


def leaves(key: Key, value: TensorDictBase) -> list[tuple[tuple[str, ...], Any]]:
    """Return the tensors of a nested entry, with their full keys."""
    return [(parts(key) + parts(name), leaf) for name, leaf in value.items(True, True)]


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
        self.batch, self.keys, self.flow_keys, self.declared, self.log = batch, keys, flow_keys, declared, log
        self.ndim = len(batch.batch_size)
        self._ahead = self.lookup("next")

    def lookup(self, key: Key, ahead: bool = False) -> Any:
        """Return an entry, or ``None``. ``ahead`` looks under "next"."""
        node: Any = self._ahead if ahead else self.batch
        for name in (key,) if type(key) is str else key:
            if type(node) is TensorDict:
                node = node._tensordict.get(name)  # Several times faster than TensorDict.get.
            elif node is None or not is_tensor_collection(node):
                return None
            elif is_ragged(node, name):
                raise ragged_error(show(key))
            else:
                node = node.get(name, None)
        if type(node) is Tensor and node.is_nested:
            raise ragged_error(show(key))
        return node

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

    def never(self) -> Tensor:
        """Return a flag for each step, set on none."""
        like = next(value for value in self.batch.values(True, True) if isinstance(value, Tensor))
        return torch.zeros(self.batch.batch_size, dtype=torch.bool, device=like.device)
