"""Finds out whether a replica reads a tensor of its original, as code that holds the module or a weight does."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.utils import checkpoint

from rlcore.functional.host import note_one_off
from rlcore.functional.shapes import InputError
from rlcore.internals import DispatchMode, base_of, memory_of, pytree
from rlcore.networks.kept_graphs import trained_by
from rlcore.networks.side_effects import same_noise
from rlcore.networks.weights.replicas import Replica

T = TypeVar("T")
Use: TypeAlias = Callable[..., T]  # Takes a replica and some arguments, and calls a part of it.
# For each module, and each use and state of its code that was tried, whether the replica must be put in its place.
_IN_PLACE: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, bool]] = weakref.WeakKeyDictionary()


class StrayWeightError(InputError):
    """A copy of a network, such as its target, would read a tensor of the network itself."""


def _checkpoints() -> int:
    return sum(frame.f_globals is vars(checkpoint) for frame, _ in traceback.walk_stack(None))


class _Watch(DispatchMode):
    """Notes the operators that get one of some tensors, or a view of one, and gives them a copy instead."""

    supports_higher_order_operators = True

    def __init__(self, replica: Replica) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        replaced = [x for x, _ in replica.replaced.values()]
        # A frozen weight is the same memory, and differs only in that it gets no gradient.
        in_use = {memory_of(replica.of(x)) for x in (*replica.module.parameters(), *replica.module.buffers())}
        self._memory = {memory_of(x): x for x in replaced if memory_of(x) not in in_use}
        self._tensors = {id(x): x for x in replaced if x.requires_grad}
        for x in replica.loose:
            self._tensors.update({id(x): one for one in trained_by([x]) or () if id(one) in replica.replaced})
        self._outside = _checkpoints()
        self.found: Tensor | None = None
        self.in_checkpoint = False

    def _checked(self, x: Tensor) -> Tensor:
        source = self._tensors.get(id(x), self._tensors.get(id(base_of(x))) if x.requires_grad else None)
        source = self._memory.get(memory_of(x)) if source is None else source
        if source is None:
            return x
        self.found = source
        self.in_checkpoint = self.in_checkpoint or _checkpoints() > self._outside
        return x if x.requires_grad else x.clone()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, self._checked, (args, kwargs or {}))
        return operator(*args, **kwargs)


def _tried(replica: Replica, use: Use[object], args: Sequence[Any], in_place: bool) -> _Watch:
    """Do it on a replica that leaves no trace. Once that is in place, only what ``replica`` replaces is watched."""
    apart = Replica(replica.module, replace(replica.changes, forwards={}, is_apart=True))
    given = pytree.tree_map_only((Tensor, TensorDictBase), lambda x: x.clone(), list(args), _is_tensordict)
    watch = _Watch(replica if in_place else apart)
    torch.clear_autocast_cache()  # A weight that was cast before is not read again.
    with contextlib.ExitStack() as stack:
        stack.enter_context(same_noise([*replica.module.parameters(), *replica.module.buffers()]))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(apart.in_place() if in_place else contextlib.nullcontext())
        stack.callback(torch.clear_autocast_cache)
        with watch:
            use(apart, *given)
    return watch


def _is_tensordict(value: object) -> bool:
    return isinstance(value, TensorDictBase)


def stray_in_place(replica: Replica, use: Use[object], args: Sequence[Any]) -> Tensor | None:
    """Return a tensor of the original that is read even while the replica is in its place."""
    return _tried(replica, use, args, True).found


def needs_place(replica: Replica, name: Hashable, use: Use[object], args: Sequence[Any]) -> bool:
    """Say whether the replica must be put in its module's place for this use. Refuse it if that is too little."""
    if not replica.code:
        return False
    changes, tried = replica.changes, _IN_PLACE.setdefault(replica.module, {})
    terms = (
        len(replica.replaced),
        changes.store is None,
        changes.is_apart,
        len(changes.evaluates),
        len(changes.forwards),
    )
    name = (name, terms, torch.is_grad_enabled(), *replica.code)
    if name not in tried:
        note_one_off()
        first = _tried(replica, use, args, False)
        if first.found is not None and not changes.is_apart:
            repeats = first.in_checkpoint and torch.is_grad_enabled() and id(first.found) in replica.replaced
            stray = first.found if repeats else stray_in_place(replica, use, args)
            if stray is not None:
                raise _refusal(replica.module, stray, repeats)
        tried[name] = first.found is not None
    return tried[name]


def run(replica: Replica, name: Hashable, use: Use[T], *args: Any) -> T:
    """Return ``use(replica, *args)``, having made sure that it computes with the replica's tensors alone."""
    if needs_place(replica, name, use, args):
        with replica.in_place():
            result = use(replica, *args)
    else:
        result = use(replica, *args)
    replica.hand_back()
    return result


def _refusal(module: nn.Module, tensor: Tensor, in_checkpoint: bool) -> StrayWeightError:
    name = next((name for name, x in (*module.named_parameters(), *module.named_buffers()) if x is tensor), "a weight")
    way = (
        "inside an activation checkpoint, through a closure, a global or an object that holds the module"
        if in_checkpoint
        else "through a closure, a default argument, a global, an object that is no module, or a tensor that it made "
        "of it earlier"
    )
    return StrayWeightError(
        f"the network reads {name!r} {way}. Its target, its twins and its frozen calls would then compute with the "
        "online weight. Read the weight from its module at each call, as in self.layer.weight."
    )
