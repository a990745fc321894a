"""What besides its inputs decides a module's call: its hooks, and whatever its layers hold."""

from __future__ import annotations

import functools
import inspect
import operator
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.nn.parameter import is_lazy

from rlcore.networks.direct.slots import KINDS

_GLOBAL_HOOKS = {way: [f"_global_{way}_hooks", f"_global_{way}_pre_hooks"] for way in ("forward", "backward")}
# Torch's bookkeeping, which stand-ins and interception change too.
_IGNORED = (frozenset(vars(nn.Module())) - {"training"}) | {"_compiled_call_impl", "_flat_weights", "_flat_weight_refs"}
_SCALARS = frozenset((type(None), bool, int, float, str))
_PLAIN = _SCALARS | {type, types.FunctionType, types.MethodType, types.ModuleType}
_COLLECTIONS = (list, tuple, set)
_CLOSED = (nn.Module, TensorDictBase, type)
_DEPTH = 3  # How far containers and objects are followed. It also ends cycles.
_ABSENT, _COUNTER = object(), object()


def declines_reuse(layers: Iterable[nn.Module]) -> bool:
    """Say whether the user set ``reuse_outputs = False`` on one of the layers, or on its class."""
    return not all(one.__dict__.get("reuse_outputs", _of_class(cast(type, type(one)))) for one in layers)


@functools.lru_cache(256)
def _of_class(kind: type) -> object:
    return getattr(kind, "reuse_outputs", True)


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return ``module.modules()``, with repeats and in a fraction of the time."""
    layers = [module]
    for layer in layers:
        if layer._modules:
            layers += [child for child in layer._modules.values() if child is not None]
    return layers


def trained_weights(layers: Iterable[nn.Module]) -> list[Tensor]:
    """Return the layers' own parameters that require a gradient."""
    return [p for layer in layers for p in layer._parameters.values() if p is not None and p.requires_grad]


def must_run(layers: Iterable[nn.Module]) -> bool:
    """Say whether a call sets up a backward hook, or runs a scripted layer, whose attributes cannot be watched."""
    for one in layers:
        if one._backward_hooks or one._backward_pre_hooks or isinstance(one, torch.jit.ScriptModule):
            return True
    return any(map(vars(every_module).get, _GLOBAL_HOOKS["backward"]))


class _Variables(Mapping[str, object]):
    """The variables outside a function that it names, as they are now."""

    def __init__(self, function: types.FunctionType) -> None:
        self._function = function
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        try:
            self._names = [*self._cells, *inspect.getclosurevars(function).globals]
        except ValueError:  # A cell is empty.
            self._names = [*self._cells]

    def __getitem__(self, name: str) -> object:
        try:
            return self._cells[name].cell_contents if name in self._cells else self._function.__globals__[name]
        except (ValueError, KeyError):
            return _ABSENT

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _reached_by(hook: object) -> list[object]:
    """Return what a hook can read and write besides its arguments."""
    if isinstance(hook, functools.partial):
        return [*hook.args, *hook.keywords.values(), *_reached_by(hook.func)]
    if isinstance(hook, types.MethodType):
        return [hook.__self__, *_reached_by(hook.__func__)]
    return [_Variables(hook), *(hook.__defaults__ or ())] if isinstance(hook, types.FunctionType) else [hook]


def _are_same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _is_equal(first: Any, second: Any) -> bool:
    is_same = first is second or second is _COUNTER
    return is_same or (type(first) in _SCALARS and type(first) is type(second) and first == second)


def _has_counted(now: object, before: object) -> bool:
    before = 0 if before is _ABSENT else before
    return type(now) is int and type(before) is int and now == before + 1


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
        self._dicts: list[tuple[Mapping[Any, Any], dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._versions: list[tuple[Tensor, int]] = []
        self._slots: list[tuple[nn.Module, str, dict[str, Any]]] = []
        layers = layers_of(module)
        values: list[Any] = []
        for layer in layers:
            state = layer.__dict__
            if "_param_td" not in state:  # A ``TensorDictParams`` holds only tensors and caches.
                self._dicts.append((state, state.copy()))
                self._dicts += [(layer._modules, dict(layer._modules))] if layer._modules else ()
                values += [x for name, x in state.items() if name not in _IGNORED and type(x) not in _PLAIN]
        for layer in layers if store is None else layers_of(store):
            self._slots += [(layer, kind, dict(layer.__dict__[kind].items())) for kind in KINDS if layer.__dict__[kind]]
            values += layer._buffers.values()
        hooks = [held for layer in layers for held in (layer._forward_hooks, layer._forward_pre_hooks) if held]
        for held in [*hooks, *filter(None, map(vars(every_module).get, _GLOBAL_HOOKS["forward"]))]:
            values += [held, *[reached for hook in held.values() for reached in _reached_by(hook)]]
        self._watch(values, _DEPTH)
        self._seen = self._look()
        learning = {id(x) for x, _ in self._versions if x.requires_grad}
        self.has_graph = bool(learning and learning - set(map(id, module.parameters())))

    def _watch(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in _PLAIN:
                continue
            if isinstance(value, _COLLECTIONS):
                if depth and not isinstance(value, tuple):
                    self._collections.append((value, list(value)))
                self._watch(value if depth else (), depth - 1)
            elif isinstance(value, Tensor):
                if not (is_lazy(value) or value.is_inference()):
                    self._versions.append((value, value._version))
            else:
                held = value if isinstance(value, dict | _Variables) else getattr(value, "__dict__", None)
                if depth and isinstance(held, dict | _Variables) and (held is value or not isinstance(value, _CLOSED)):
                    self._dicts.append((held, dict(held)))
                    self._watch(self._dicts[-1][1].values(), depth - 1)

    def _look(self) -> list[Any]:
        """Return all that is held in one list, which is quick to compare."""
        seen: list[Any] = []
        for held, _ in self._dicts:
            seen += held.values()
            seen += () if "_modules" in held else (*held, _ABSENT)  # A layer's names are many, and stay.
        for collection, _ in self._collections:
            seen += collection
            seen.append(_ABSENT)
        for layer, kind, _ in self._slots:
            seen += layer.__dict__[kind].values()
        return seen

    def are_current(self) -> bool:
        """Say whether nothing that is watched has changed."""
        if any(x._version != version for x, version in self._versions):
            return False
        return _are_same(self._look(), self._seen) or (
            not any(_changed_keys(now, before) for now, before in self._dicts)
            and all(_are_same(now, before) for now, before in self._collections)
            and not any(_changed_keys(layer.__dict__[kind], before) for layer, kind, before in self._slots)
        )

    def excuse_records(self) -> bool:
        """After the call, stop watching its statistics, counters and logs. Say whether it changed nothing else."""
        if self.are_current():
            return True
        self._versions = [(x, version) for x, version in self._versions if x._version == version or x.requires_grad]
        self._collections = [(now, before) for now, before in self._collections if not _is_log(now, before)]
        for now, before in self._dicts:
            counted = [
                key for key in _changed_keys(now, before) if _has_counted(now.get(key), before.get(key, _ABSENT))
            ]
            before.update(dict.fromkeys(counted, _COUNTER))
        self._slots = [
            (layer, kind, before)
            for layer, kind, before in self._slots
            if kind != "_buffers" or not _changed_keys(layer._buffers, before) or _has_graph(layer._buffers.values())
        ]
        if not self.are_current():
            return False
        self._seen = self._look()
        return True

    def restore(self) -> None:
        """Take back what was done to attributes and containers. Tensors keep their new values."""
        for now, before in self._dicts:
            if isinstance(now, dict):
                for key in _changed_keys(now, before):
                    now.update({key: before[key]}) if key in before else now.pop(key)
        for collection, items in self._collections:
            if not _are_same(collection, items):
                collection.clear()
                collection.update(items) if isinstance(collection, set) else collection.extend(items)


def _is_log(now: Any, before: list[Any]) -> bool:
    """Say whether a list was only appended to, with values that have no graph, or only counted in."""
    if not isinstance(now, list) or len(now) < len(before) or _are_same(now, before):
        return False
    is_kept = all(new is old or _has_counted(new, old) for new, old in zip(now, before, strict=False))
    return is_kept and not _has_graph(now[len(before) :])
