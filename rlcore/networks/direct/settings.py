"""What besides its inputs decides a module's call: its hooks, and whatever its layers hold."""

from __future__ import annotations

import operator
import types
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules import module as every_module

_GLOBAL_HOOKS = [f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
# Torch's bookkeeping, which stand-ins and interception change too.
_IGNORED = (frozenset(vars(nn.Module())) - {"training"}) | {"_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
_SCALARS = frozenset((type(None), bool, int, float, str))
_CLOSED = (nn.Module, TensorDictBase, type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH = 3  # How far containers and objects are followed. It also ends cycles.
_ABSENT = object()


def declines_reuse(layers: Iterable[nn.Module]) -> bool:
    """Say whether the user set ``reuse_outputs = False`` on one of the layers, or on its class."""
    return not all(one.__dict__.get("reuse_outputs", getattr(type(one), "reuse_outputs", True)) for one in layers)


def must_run(module: nn.Module) -> bool:
    """Say whether a call runs a hook, or a scripted layer, whose attributes cannot be watched."""
    return any(getattr(every_module, name, True) for name in _GLOBAL_HOOKS) or any(
        one._forward_hooks
        or one._forward_pre_hooks
        or one._backward_hooks
        or one._backward_pre_hooks
        or isinstance(one, torch.jit.ScriptModule)
        for one in _layers(module)
    )


def _layers(module: nn.Module) -> list[nn.Module]:
    layers = [module]
    for layer in layers:
        layers += [child for child in layer._modules.values() if child is not None]
    return layers


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_equal(first: Any, second: Any) -> bool:
    return first is second or (type(first) in _SCALARS and type(first) is type(second) and first == second)


def _changed_keys(now: Any, before: dict[Any, Any]) -> list[Any]:
    if _are_same(now.values(), before.values()) and list(now) == list(before):
        return []
    now = dict(now.items())
    keys = (now.keys() | before.keys()) - _IGNORED
    return [key for key in keys if not _is_equal(now.get(key, _ABSENT), before.get(key, _ABSENT))]


def _has_graph(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in values)


class Settings:
    """What a module's layers held before a call. ``store`` has the tensors of that call, if they are not its own.

    Attributes:
        has_graph: whether a gradient can leave the module through something that is not one of its parameters.
    """

    def __init__(self, module: nn.Module, store: nn.Module | None) -> None:
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._slots: list[tuple[nn.Module, str, dict[str, Any]]] = []
        layers = _layers(module)
        for layer in layers:
            if not isinstance(layer, TensorDictBase):
                state = layer.__dict__
                self._dicts += [(held, dict(held)) for held in (state, layer._modules) if held]
                self._watch([state[name] for name in state.keys() - _IGNORED], _DEPTH)
        for layer in layers if store is None else _layers(store):
            for kind in ("_parameters", "_buffers"):
                if layer.__dict__[kind]:
                    self._slots.append((layer, kind, dict(layer.__dict__[kind].items())))
            self._watch(layer._buffers.values(), 0)
        learning = {id(x) for x, _ in self._versions if x.requires_grad}
        self.has_graph = bool(learning and learning - set(map(id, module.parameters())))

    def _watch(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in _SCALARS:
                continue
            if isinstance(value, Tensor):
                if not (torch.nn.parameter.is_lazy(value) or value.is_inference()):
                    self._versions.append((value, value._version))
            elif depth and isinstance(value, list | tuple | set):
                if not isinstance(value, tuple):
                    self._collections.append((value, list(value)))
                self._watch(value, depth - 1)
            elif depth and not isinstance(value, _CLOSED):
                held = value if isinstance(value, dict) else getattr(value, "__dict__", None)
                if isinstance(held, dict):
                    self._dicts.append((held, dict(held)))
                    self._watch(self._dicts[-1][1].values(), depth - 1)

    def are_current(self) -> bool:
        """Say whether nothing that is watched has changed."""
        return (
            not any(_changed_keys(now, before) for now, before in self._dicts)
            and all(_are_same(now, before) for now, before in self._collections)
            and all(x._version == version for x, version in self._versions)
            and not any(_changed_keys(layer.__dict__[kind], before) for layer, kind, before in self._slots)
        )

    def excuse_records(self) -> bool:
        """After the call, stop watching its running statistics and logs. Say whether it changed nothing else."""
        if self.are_current():
            return True
        self._versions = [(x, version) for x, version in self._versions if x._version == version or x.requires_grad]
        self._collections = [(now, before) for now, before in self._collections if not _is_log(now, before)]
        self._slots = [
            (layer, kind, before)
            for layer, kind, before in self._slots
            if kind != "_buffers" or not _changed_keys(layer._buffers, before) or _has_graph(layer._buffers.values())
        ]
        return self.are_current()

    def restore(self) -> None:
        """Take back what was done to attributes and containers. Tensors keep their new values."""
        for now, before in self._dicts:
            for key in _changed_keys(now, before):
                now.update({key: before[key]}) if key in before else now.pop(key)
        for collection, items in self._collections:
            if not _are_same(collection, items):
                collection.clear()
                collection.update(items) if isinstance(collection, set) else collection.extend(items)


def _is_log(now: Any, before: list[Any]) -> bool:
    has_grown = isinstance(now, list) and len(now) > len(before)
    return has_grown and _are_same(now[: len(before)], before) and not _has_graph(now[len(before) :])
