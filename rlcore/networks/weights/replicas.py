"""A replica is a module as it is now, holding other tensors. Calling it writes nothing into the original.

It has the same classes and attributes, as the replicas of ``nn.DataParallel`` have. Where an attribute or a container
holds one of the module's tensors or layers, the replica's holds its own.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torchrl.modules import MultiAgentNetBase

from rlcore.functional.host import is_traced
from rlcore.internals import (
    BUFFERS,
    CALL_HOOKS,
    CHILDREN,
    COMPILED_CALL,
    PARAMETERS,
    PARAMS_ENTRIES,
    RNN_REFERENCES,
    TEAM_TEMPLATE,
    UNCOMPILED,
    buffers_of,
    caches_weights,
    children,
    memory_of,
    parameters_of,
    relist_rnn_weights,
    shallow_script_copy,
)
from rlcore.networks.weights.slots import Choice, is_library

T = TypeVar("T")
Forward: TypeAlias = Callable[..., Any]  # Takes the place of a layer's ``forward``, and gets the layer first.
_MACHINERY = frozenset(vars(nn.Module())) | {COMPILED_CALL, PARAMS_ENTRIES, RNN_REFERENCES}
_PLAIN = frozenset((type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device, type))
_BARE = (nn.Linear(1, 1, device="meta"), nn.ReLU(), nn.Tanh(), nn.ELU())
_BARE_SIZES: dict[type, int] = {type(one): len(vars(one)) for one in _BARE}
_hooks_in = operator.itemgetter(*CALL_HOOKS)
_SWAPPING = threading.RLock()


@dataclass(slots=True)
class Changes:
    """How a replica differs from its module.

    Attributes:
        store: a mirror whose tensors it holds; ``None`` for the module's own.
        weight, buffer: what to make of each of those.
        evaluates: the ids of the layers that are in eval mode.
        forwards: what some layers run in place of their own ``forward``.
        is_apart: it shares nothing that a call can change, so that it can be tried out.
        has_own_objects: it has copies of the objects that are no modules, as one that is apart has.
        in_containers: whether lists and dicts get its tensors too.
    """

    store: nn.Module | None = None
    weight: Choice | None = None
    buffer: Choice | None = None
    evaluates: Collection[int] = ()
    forwards: Mapping[nn.Module, Forward] = field(default_factory=dict)
    is_apart: bool = False
    has_own_objects: bool = False
    in_containers: bool = True


class _Traits(NamedTuple):
    """What a layer's class means for its copy. Asking an abstract class is slow, so it is asked once."""

    is_foreign: bool
    is_script: bool
    is_tensordict: bool
    is_team: bool
    copied_as: type


@functools.lru_cache(1024)
def _traits(kind: Any) -> _Traits:
    # What the class's ``__del__`` releases is the original's.
    members = {"__del__": lambda _: None, "__module__": kind.__module__}
    copied_as = type(kind)(kind.__name__, (kind,), members) if hasattr(kind, "__del__") else kind
    special = [issubclass(kind, one) for one in (torch.jit.ScriptModule, TensorDictParams, MultiAgentNetBase)]
    return _Traits(not is_library(kind.__module__), special[0], special[1], special[2], copied_as)


def _is_bare(layer: nn.Module) -> bool:
    """Say whether it is one of the commonest layers, with no attribute or hook that could lead to a tensor."""
    state = layer.__dict__
    return _BARE_SIZES.get(type(layer)) == len(state) and not any(_hooks_in(state))


class Replica:
    """The copies of a module and of all its parts.

    Attributes:
        replaced: by id, each tensor of the module that the replica has another for, and that one.
        loose: the tensors in its attributes that are neither parameters nor buffers.
        code: names the code that no library wrote, which may reach the module by other ways. Empty if there is none.
    """

    def __init__(self, module: nn.Module, changes: Changes) -> None:
        self.module = module
        self.changes = changes
        self.replaced: dict[int, tuple[Tensor, Tensor]] = {}
        self.loose: list[Tensor] = []
        self.code: list[object] = []
        self._made: dict[int, Any] = {}
        self._layers: list[tuple[nn.Module, nn.Module]] = []
        self._scripted: list[tuple[nn.Module, nn.Module]] = []
        self._layer(module, module if changes.store is None else changes.store)
        # With the module's own tensors it stands for the module, which then keeps what a call leaves behind.
        self._is_own = not (self.replaced or changes.is_apart)
        for original, layer in self._layers:  # The list grows by the modules that attributes hold.
            if not _is_bare(original):
                self._fill(original, layer)
        self._as_made = [(one, layer, dict(vars(layer))) for one, layer in self._layers] if self._is_own else []

    def of(self, part: T) -> T:
        """Return what stands for a part of the module."""
        found: T = self._made[id(part)] if id(part) in self._made else self._mapped(part)
        return found

    def hand_back(self) -> None:
        """If it stands for the module, give that the attributes that calls have assigned, such as a counter."""
        for original, layer, before in self._as_made:
            if not is_library(type(layer).__module__) or len(before) != len(vars(layer)):
                assigned = {name: x for name, x in vars(layer).items() if name not in before or before[name] is not x}
                vars(original).update(assigned)
                before.update(assigned)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the block the user's layers are the replica's, for code that holds them. Other threads see that."""
        saved = [(original, layer, original.__dict__) for original, layer in self._layers + self._scripted]
        with _SWAPPING, contextlib.ExitStack() as restoring:
            for original, layer, state in saved:
                restoring.callback(object.__setattr__, original, "__dict__", state)
                object.__setattr__(original, "__dict__", layer.__dict__)
            yield

    def _layer(self, module: Any, holder: Any, is_registered: bool = True) -> Any:
        """Copy a layer and its children, with the tensors of ``holder``."""
        if id(module) in self._made:
            return self._made[id(module)]
        changes, traits = self.changes, _traits(module.__class__)
        if traits.is_script:
            return self._script(module, holder, is_registered)
        layer: Any = object.__new__(_uncached(module) if "parametrizations" in children(module) else traits.copied_as)
        self._made[id(module)] = layer
        state = layer.__dict__
        state.update(module.__dict__)
        state.pop(COMPILED_CALL, None)  # It is bound to the original.
        weight, buffer = (changes.weight, changes.buffer) if is_registered else (self._known, self._known)
        own = state[PARAMETERS]
        state[PARAMETERS] = self._tensors(own, parameters_of(holder), weight) if own else {}
        if state[BUFFERS] or changes.is_apart:
            buffers = self._tensors(buffers_of(module), buffers_of(holder), buffer)
            # A call may assign a buffer anew, and its holder must then have it.
            state[BUFFERS] = buffers_of(holder) if buffer is None and not changes.is_apart else buffers
        if changes.evaluates and id(module) in changes.evaluates:
            state["training"] = False
        if changes.forwards and module in changes.forwards:
            state["forward"] = functools.partial(_with_layer, changes.forwards[module], weakref.ref(layer))
        self._layers.append((module, layer))
        has_template = traits.is_team and "params" in children(module)
        parts = state[CHILDREN] = {}
        for name, child in children(module).items():
            if has_template and name == TEAM_TEMPLATE:
                parts[name] = self._template(child)
            else:
                parts[name] = None if child is None else self._layer(child, children(holder)[name], is_registered)
        return layer

    def _template(self, module: Any) -> Any:
        """Copy the layers into which a team's network puts its weights. Another thread may be doing so now."""
        layer = self._made[id(module)] = object.__new__(type(module))
        state = layer.__dict__
        state.update(module.__dict__)
        for kind in (PARAMETERS, BUFFERS):
            state[kind] = {name: None for name, x in list(state[kind].items()) if x is None}
        state[CHILDREN] = {name: self._template(child) for name, child in children(module).items()}
        state["training"] = state["training"] and id(module) not in self.changes.evaluates
        if module in self.changes.forwards:
            state["forward"] = functools.partial(_with_layer, self.changes.forwards[module], weakref.ref(layer))
        self.code += () if is_library(type(module).__module__) else (type(module),)
        return layer

    def _script(self, module: Any, holder: Any, is_registered: bool) -> Any:
        changes = self.changes
        layer = self._made[id(module)] = shallow_script_copy(module)
        self._scripted.append((module, layer))
        for name, child in children(module).items():
            setattr(layer, name, self._layer(child, children(holder)[name], is_registered))
        for kind, choice in ((PARAMETERS, changes.weight), (BUFFERS, changes.buffer)):
            own, held = (dict(getattr(one, kind).items()) for one in (module, holder))
            for name, tensor in self._tensors(own, held, choice if is_registered else self._known).items():
                setattr(layer, name, tensor)
        if id(module) in changes.evaluates:
            layer.training = False
        return layer

    def _known(self, tensor: Tensor) -> Tensor:
        return self.replaced.get(id(tensor), (tensor, tensor))[1]

    def _tensors(self, own: Mapping[str, Any], held: Mapping[str, Any], choose: Choice | None) -> dict[str, Any]:
        chosen = dict(own)
        for name, tensor in chosen.items():
            if tensor is not None:
                if id(tensor) not in self.replaced:
                    other = held[name] if choose is None else choose(held[name])
                    other = _clone(other) if self.changes.is_apart else other
                    if other is tensor:
                        continue
                    self.replaced[id(tensor)] = (tensor, other)
                chosen[name] = self.replaced[id(tensor)][1]
        return chosen

    def _fill(self, module: Any, layer: Any) -> None:
        """Point a layer's attributes at the replica."""
        state, (is_foreign, _, is_tensordict, is_team, _) = layer.__dict__, _traits(module.__class__)
        if is_tensordict:
            return
        if is_foreign:
            self.code += (type(module), *[x for x in state.values() if type(x) is bool])
        for name in state.keys() - _MACHINERY:
            if type(state[name]) not in _PLAIN and not (name == "forward" and module in self.changes.forwards):
                state[name] = self._mapped(state[name], is_foreign)
        if RNN_REFERENCES in state and is_traced():
            relist_rnn_weights(layer)
        for name in CALL_HOOKS:
            if state[name]:
                state[name] = OrderedDict((key, self._mapped(hook)) for key, hook in state[name].items())
        for name, child in children(module).items():
            if _traits(child.__class__).is_tensordict:  # An attribute hides a child of its name.
                state[name] = self._entries(child)
            elif name == UNCOMPILED:  # What torch.compile made of it calls the original.
                state["forward"] = state[CHILDREN][name]
        if is_team and "params" in children(module):
            for path, tensor in state["params"].items(True, True):
                *inner, name = (path,) if isinstance(path, str) else path
                vars(children(layer)[TEAM_TEMPLATE].get_submodule(".".join(inner)))[name] = tensor

    def _entries(self, entries: TensorDictBase) -> TensorDictBase:
        before = dict(entries.items(True, True))
        after = {key: self._mapped(x) if isinstance(x, Tensor) else x for key, x in before.items()}
        is_same = all(after[key] is x for key, x in before.items())
        return entries if is_same else TensorDict(after, batch_size=entries.batch_size)

    def _mapped(self, value: Any, is_foreign: bool = True) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._known(value) if id(value) in self.replaced else self._loose(value)
        if isinstance(value, TensorDictBase):
            return self._entries(value)
        if id(value) in self._made:
            return self._made[id(value)]
        if isinstance(value, nn.Module):
            return self._layer(value, value, is_registered=False)
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            self.code.append(getattr(value.__func__, "__code__", None))
            return types.MethodType(value.__func__, self._mapped(value.__self__))
        if isinstance(value, list | tuple | dict) and self.changes.in_containers:
            return self._container(value, is_foreign)
        if is_foreign or callable(value):
            self.code.append(getattr(value, "__code__", type(value)))
            is_copied = self.changes.is_apart or (self.changes.has_own_objects and is_foreign)
            return self._set_apart(value) if is_copied else value
        return value

    def _loose(self, tensor: Tensor) -> Tensor:
        self.loose.append(tensor)
        if not self.changes.is_apart or tensor.requires_grad:
            return tensor
        is_alias = any(shares_memory(tensor, own) for own, _ in self.replaced.values())
        return tensor if is_alias else tensor.clone()

    def _container(self, value: Any, is_foreign: bool) -> Any:
        items = value.values() if isinstance(value, dict) else value
        is_plain = _PLAIN.issuperset(map(type, items))
        if isinstance(value, tuple):
            mapped = value if is_plain else [self._mapped(one, is_foreign) for one in value]
            is_same = all(new is old for new, old in zip(mapped, value, strict=True))
            return value if is_same else getattr(value, "_make", type(value))(mapped)
        made = self._made[id(value)] = copy.copy(value)  # A call may keep something in it that it made of a weight.
        is_same = True
        for key, one in () if is_plain else list(value.items() if isinstance(value, dict) else enumerate(value)):
            made[key] = self._mapped(one, is_foreign)
            is_same = is_same and made[key] is one
        made = self._made[id(value)] = value if is_same and self._is_own else made
        return made

    def _set_apart(self, value: T) -> T:
        """Copy an object of the user's. Where it holds a part of the module it goes on holding that very part."""
        kept = [one for one, _ in (*self._layers, *self._scripted, *self.replaced.values())]
        made = self._made[id(value)] = _copied(value, {id(one): one for one in kept})
        return made


def _clone(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _copied(value: T, memo: dict[int, Any]) -> T:
    """Return a deep copy. What cannot be copied, such as a lock, is shared; the object around it is still copied."""
    with contextlib.suppress(Exception):
        return copy.deepcopy(value, dict(memo))
    if type(value).__module__ == "builtins" or hasattr(value, "__del__") or not hasattr(value, "__dict__"):
        return value
    try:
        made = memo[id(value)] = object.__new__(type(value))
    except TypeError:  # Its state is not in Python.
        return value
    vars(made).update({name: _copied(one, memo) for name, one in vars(value).items()})
    return made


def shares_memory(first: Tensor, second: Tensor) -> bool:
    """Say whether two tensors use one block of memory."""
    return memory_of(first) == memory_of(second)


def _with_layer(forward: Forward, layer: weakref.ref[nn.Module], *args: Any, **kwargs: Any) -> Any:
    return forward(layer(), *args, **kwargs)


def _uncached(module: Any) -> type:
    """``parametrize.cached()`` knows a weight by the original's id, so under it a replica computes its own."""
    kind = type(module)
    computed = {name: property(functools.partial(_computed, name)) for name in module.parametrizations}
    return type(kind.__name__, (kind,), computed) if caches_weights() else kind


def _computed(name: str, layer: Any) -> Any:
    return layer.parametrizations[name]()
