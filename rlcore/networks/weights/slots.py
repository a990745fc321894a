"""Where a module keeps its tensors."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlcore.internals import BUFFERS, PARAMETERS, PARAMS_ENTRIES, Kind, children

KINDS: tuple[Kind, Kind] = (PARAMETERS, BUFFERS)
Slot = tuple[nn.Module, Kind, str]  # unlike the tensor in it, a slot survives .to()
Choice = Callable[[Tensor], Tensor]
_LIBRARIES = ("torch", "tensordict", "torchrl", "rlcore")


def slots(module: nn.Module) -> list[Slot]:
    """Return the place of every parameter and buffer."""
    return [
        (owner, kind, name)
        for owner in module.modules()
        for kind in KINDS
        for name, tensor in getattr(owner, kind).items()
        if tensor is not None
    ]


def tensor_at(slot: Slot) -> Tensor:
    """Return what a slot holds now."""
    tensor: Tensor = getattr(slot[0], slot[1])[slot[2]]
    return tensor


def put(slot: Slot, tensor: Tensor) -> None:
    """Fill a slot."""
    getattr(slot[0], slot[1])[slot[2]] = tensor


def is_unbuilt(module: nn.Module) -> bool:
    """Say whether the module has a lazy layer that has not seen data yet."""
    return any(is_lazy(tensor_at(slot)) for slot in slots(module))


def child_of(store: nn.Module | None, name: str, child: nn.Module) -> nn.Module | None:
    """Return the part of a store that holds a child's tensors; ``None`` if they are the child's own."""
    if store is None:
        return None
    found = children(store)[name]
    return None if found is child else found


def paired(module: nn.Module, store: nn.Module | None) -> list[tuple[nn.Module, nn.Module | None]]:
    """Return each submodule with the part of the store that belongs to it."""
    pairs = [(module, store)]
    for name, child in children(module).items():
        if child is not None:
            pairs += paired(child, child_of(store, name, child))
    return pairs


@functools.lru_cache(1024)
def is_library(module_name: str) -> bool:
    """Say whether a Python module belongs to torch, tensordict, torchrl or rlcore."""
    return module_name.partition(".")[0] in _LIBRARIES


@contextlib.contextmanager
def swapped_while_tracing(
    module: nn.Module,
    store: nn.Module | None,
    weight: Choice | None = None,
    buffer: Choice | None = None,
    evaluates: Collection[int] = (),
) -> Iterator[None]:
    """Let ``torch.compile`` trace the module with the tensors of ``store``, each passed through a choice.

    It cannot trace a replica. The graph only reads the other tensors, so no thread sees them in the module.
    """
    undo: list[tuple[dict[str, Any], str, Any]] = []
    shadows: list[tuple[dict[str, Any], str]] = []
    chosen: list[tuple[Tensor, Tensor]] = []
    done: list[nn.Module] = []

    def other(x: Any) -> Any:
        return next((new for own, new in chosen if own is x), x)

    for layer, part in paired(module, store):
        if not any(layer is one for one in done):
            done.append(layer)
            for kind, choose in zip(KINDS, (weight, buffer), strict=True):
                holder = getattr(layer, kind)
                for name, own in list(holder.items()) if part is not None or choose is not None else ():
                    if own is not None:
                        held = own if part is None else getattr(part, kind)[name]
                        undo.append((holder, name, own))
                        holder[name] = held if choose is None else choose(held)
                        chosen.append((own, holder[name]))
    for layer in done:
        state = layer.__dict__
        for name, value in [*state.items(), *children(layer).items()]:
            if isinstance(value, Tensor):  # A hook may derive it from the other tensors, so it is restored either way.
                undo.append((state, name, value))
                state[name] = other(value)
            elif isinstance(value, TensorDictBase) and name != PARAMS_ENTRIES:
                undo += [(state, name, value)] if name in state else []
                shadows += [] if name in state else [(state, name)]
                state[name] = TensorDict({key: other(x) for key, x in value.items(True, True)}, value.batch_size)
    evaluated = [layer for layer in done if layer.training and id(layer) in evaluates] if evaluates else []
    for layer in evaluated:
        layer.training = False
    try:
        yield
    finally:
        for layer in evaluated:
            layer.training = True
        for holder, name, value in undo[::-1]:
            holder[name] = value
        for state, name in shadows:
            del state[name]
