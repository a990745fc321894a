"""Where a module keeps its tensors, and how to let it compute with others for the length of a call."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal, cast

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from torch.nn.utils import parametrize
from torch.utils import checkpoint

Kind = Literal["_parameters", "_buffers"]
KINDS: tuple[Kind, Kind] = ("_parameters", "_buffers")
Slot = tuple[nn.Module, Kind, str]  # unlike the tensor in it, a slot survives .to()
Choice = Callable[[Tensor], Tensor]
_LAZY = (UninitializedParameter, UninitializedBuffer)  # The compiler cannot trace is_lazy.
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_MACHINERY = frozenset(vars(nn.Module())) - frozenset(_HOOKS)
_METHODS = (types.MethodType, types.BuiltinMethodType)
_LEADS = (Tensor, list, dict, tuple, functools.partial, types.FunctionType, types.SimpleNamespace, *_METHODS)
_DEPTH = 5  # How far a reference is followed. It also ends cycles.
_RECORD = 64  # A longer list in a closure is taken for a hook's record, which grows with every call.
_STOCK = ("torch.nn.modules.", "torchrl.", "tensordict.")
_is_alias = getattr(torch._C, "_is_alias_of", Tensor.is_set_to)
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: True)


def children(module: nn.Module) -> dict[str, Any]:
    """Return a module's children by name. Unlike ``named_children``, it lists a repeated one each time."""
    return module._modules


def buffers_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own buffers."""
    return module._buffers


def parameters_of(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which a module keeps its own parameters."""
    return cast("dict[str, Tensor | None]", module._parameters)


def convert_tensors(module: nn.Module, function: Choice, recurse: bool = True, as_overridden: bool = False) -> None:
    """Do to a module's tensors what ``.to()`` does: by torch's own code, or ``as_overridden`` by its class's."""
    (type(module) if as_overridden else nn.Module)._apply(module, function, recurse)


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
    found = store._modules[name]
    return None if found is child else found


def paired(module: nn.Module, store: nn.Module | None) -> list[tuple[nn.Module, nn.Module | None]]:
    """Return each submodule with the part of the store that belongs to it."""
    pairs = [(module, store)]
    for name, child in module._modules.items():
        if child is not None:
            pairs += paired(child, child_of(store, name, child))
    return pairs


def _open_checkpoints() -> Iterator[tuple[Any, str]]:
    """For each activation checkpoint that is running, yield the object and attribute with the function to repeat."""
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is vars(checkpoint):
            names = frame.f_locals
            paused = [one.gi_frame for one in names.values() if isinstance(one, types.GeneratorType)]
            for one in [*names.values(), *[x for inner in paused if inner for x in inner.f_locals.values()]]:
                if not isinstance(one, nn.Module | TensorDictBase):
                    yield from [(one, name) for name in ("run_function", "recompute_fn") if hasattr(one, name)]
        frame = frame.f_back


class _Repeats:
    """A checkpoint calls its function again in the backward pass, which then needs the same stand-ins."""

    def __init__(self, again: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self.again = again
        self.seen = [holder for holder, _ in _open_checkpoints()] if _saving_hooks(True) else []

    def notice(self) -> None:
        if torch.is_grad_enabled() and not _saving_hooks(True):  # Each kind of checkpoint changes one of these.
            return
        for holder, name in _open_checkpoints():
            if not any(holder is other for other in self.seen):
                self.seen.append(holder)
                setattr(holder, name, functools.partial(_within, self.again, getattr(holder, name)))


def _within(block: Callable[[], Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with block():
        return function(*args, **kwargs)


class _ForOneThread(dict[str, Any]):
    """A module's tensors, in which only the thread that made it sees the stand-ins."""

    def __init__(self, own: dict[str, Any], repeats: _Repeats | None) -> None:
        super().__init__(own)
        self.own, self.thread = own, threading.get_ident()
        self.repeats: list[_Repeats] = [*([repeats] if repeats else []), *getattr(own, "repeats", ())]

    def _seen(self) -> Any:
        return super() if threading.get_ident() == self.thread else self.own

    def __getitem__(self, name: str) -> Any:
        if self.repeats and not torch.compiler.is_compiling() and threading.get_ident() == self.thread:
            for one in self.repeats:
                one.notice()
        return self._seen().__getitem__(name)

    def __setitem__(self, name: str, value: Any) -> None:
        self._seen().__setitem__(name, value)

    def items(self) -> Any:
        return self._seen().items()

    def values(self) -> Any:
        return self._seen().values()


def _is_dense(x: Tensor) -> bool:
    return not isinstance(x, _LAZY) and x.layout is torch.strided and not x.is_nested


def _lies_within(view: Tensor, own: Tensor) -> bool:
    """Say whether a tensor uses only memory of another. An RNN's weights may lie side by side in one storage."""
    if not (_is_alias(view, own) and view.numel()):
        return False
    first = view.storage_offset() - own.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    return first >= 0 and last < own.numel()


class _Swap:
    """The changes of one ``standing_in``, and how to take them back."""

    def __init__(self) -> None:
        self.stand_ins: list[tuple[Tensor, Tensor]] = []
        self.undo: list[tuple[Any, Any, Any]] = []
        self.shadows: list[tuple[dict[str, Any], str]] = []
        self.buffers: list[tuple[Any, nn.Module, str]] = []
        self.repeats: _Repeats | None = None

    def set(self, holder: Any, name: Any, value: Any) -> None:
        self.undo.append((holder, name, holder[name]))
        holder[name] = value

    def stand_in_for(self, tensor: Any) -> Any:
        for own, stand_in in self.stand_ins:
            if own is tensor:
                return stand_in
        return tensor

    def fill(self, owner: nn.Module, store: nn.Module | None, kind: Kind, choose: Choice | None, isolate: bool) -> None:
        holder = getattr(owner, kind)
        if (isolate or (self.repeats is not None and kind == "_parameters")) and len(holder):
            holder = _ForOneThread(holder, self.repeats)
            self.set(owner.__dict__, kind, holder)
        source = holder if store is None else getattr(store, kind)
        for name, own in list(holder.items()):
            if own is None:
                continue
            tensor = source[name]
            stand_in = tensor if choose is None or isinstance(tensor, _LAZY) else choose(tensor)
            if stand_in is not own:
                self.stand_ins.append((own, stand_in))
                self.set(holder, name, stand_in)
                if kind == "_buffers" and store is not None:
                    self.buffers.append((holder, store, name))

    def follow_references(self, owner: nn.Module) -> None:
        """Redirect what reaches the tensors by another way: an attribute, a container, a closure, a TensorDict."""
        state, compiling = owner.__dict__, torch.compiler.is_compiling()
        for name, value in [*state.items(), *owner._modules.items()]:
            if name in _MACHINERY or name == "_param_td" or (name in _HOOKS and (compiling or not value)):
                continue
            if isinstance(value, TensorDictBase):
                entries = {key: self.stand_in_for(leaf) for key, leaf in value.items(True, True)}
                if any(entries[key] is not leaf for key, leaf in value.items(True, True)):
                    if name in state:
                        self.undo.append((state, name, value))
                    else:
                        self.shadows.append((state, name))
                    state[name] = TensorDict(entries, batch_size=value.batch_size)
            elif isinstance(value, Tensor):  # A hook may derive it from the stand-ins, so it is restored either way.
                self.set(state, name, self.stand_in_for(value) if compiling else self._followed(value, 0))
            # An RNN renews its list of weights itself.
            elif not compiling and name != "_flat_weights" and isinstance(value, _LEADS):
                self._follow(state, name, value, _DEPTH)

    def _follow(self, holder: Any, name: Any, value: Any, depth: int, enclosed: bool = False) -> None:
        followed = self._followed(value, depth, enclosed)
        if followed is not value:
            self.set(holder, name, followed)

    def _followed(self, value: Any, depth: int, enclosed: bool = False) -> Any:
        """Return what takes the place of a value. One that can be changed is changed, and stays the same object."""
        if isinstance(value, Tensor):
            stand_in = self.stand_in_for(value)
            return self._same_view(value) if stand_in is value and _is_dense(value) else stand_in
        if not depth or not isinstance(value, _LEADS):
            return value
        if enclosed and isinstance(value, list) and len(value) > max(_RECORD, len(self.stand_ins)):
            return value
        if isinstance(value, list | dict | types.SimpleNamespace):
            holder: Any = vars(value) if isinstance(value, types.SimpleNamespace) else value
            for key, item in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(item, _LEADS):
                    self._follow(holder, key, item, depth - 1, enclosed)
        elif isinstance(value, tuple):
            items = [self._followed(item, depth - 1, enclosed) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return getattr(value, "_make", type(value))(items)
        elif isinstance(value, functools.partial):
            self._followed(value.keywords, depth)
            function, args = self._followed(value.func, depth - 1), self._followed(value.args, depth)
            if function is not value.func or args is not value.args:
                return functools.partial(function, *args, **value.keywords)
        elif isinstance(value, _METHODS):
            owner = self._followed(value.__self__, depth - 1, True)
            if owner is not value.__self__:
                function = getattr(value, "__func__", None)
                return getattr(owner, value.__name__) if function is None else types.MethodType(function, owner)
        elif isinstance(value, types.FunctionType):
            self._follow(_Attributes(value), "__defaults__", value.__defaults__, depth)
            self._followed(value.__kwdefaults__, depth)
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell is empty.
                    self._follow(_Attributes(cell), "cell_contents", cell.cell_contents, depth - 1, True)
        return value

    def _same_view(self, value: Tensor) -> Tensor:
        """Return the view of a stand-in that ``value`` is of its tensor, be it only by ``.data`` or ``.detach()``."""
        for own, stand_in in self.stand_ins:
            if own is value._base or (_is_dense(own) and own.dtype is value.dtype and _lies_within(value, own)):
                whole = stand_in if value.requires_grad else stand_in.detach()
                offset = value.storage_offset() - own.storage_offset() + whole.storage_offset()
                return whole.as_strided(value.shape, value.stride(), offset)
        return value

    def take_back(self) -> None:
        for holder, store, name in self.buffers:  # The call may have assigned a buffer anew.
            if holder[name] is not store._buffers[name]:
                store._buffers[name] = holder[name]
        for holder, name, value in self.undo[::-1]:
            holder[name] = value
        for state, name in self.shadows:
            del state[name]


class _Attributes:
    """An object's attributes, with the interface of a container."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


def caches_weights() -> bool:
    """Say whether ``parametrize.cached()`` is in force."""
    return bool(parametrize._cache_enabled)


def _is_interpreted(module: nn.Module) -> bool:
    state = module.__dict__
    return isinstance(state.get("_parameters"), dict) and not (state.get("_compiled_call_impl") or state.get("forward"))


@contextlib.contextmanager
def standing_in(
    module: nn.Module, store: nn.Module | None, parameter: Choice | None = None, buffer: Choice | None = None
) -> Iterator[None]:
    """Within the block, the module computes with the tensors of ``store``, each passed through a choice.

    It is the user's own module that runs, so its closures, hooks and attributes are those of now.
    """
    pairs, swap = paired(module, store), _Swap()
    # A collector's thread may be acting with this module. Compiled code cannot read tensors that differ by thread.
    isolate = store is not None and not torch.compiler.is_compiling() and threading.active_count() > 1
    isolate = isolate and all(_is_interpreted(owner) for owner, _ in pairs)
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        is_stock = all(type(owner).__module__.startswith(_STOCK) for owner, _ in pairs)
        if not is_stock and all(_is_interpreted(owner) for owner, _ in pairs):
            swap.repeats = _Repeats(functools.partial(standing_in, module, store, parameter, buffer))
    try:
        done: list[nn.Module] = []
        for owner, part in pairs:
            if not (owner._parameters or owner._buffers) or any(owner is other for other in done):
                continue
            done.append(owner)
            for kind, choose in zip(KINDS, (parameter, buffer), strict=True):
                if part is not None or choose is not None:
                    swap.fill(owner, part, kind, choose, isolate)
        if swap.stand_ins:
            for owner, _ in pairs:
                swap.follow_references(owner)
        if caches_weights():  # That cache knows a weight by its module alone, and keeps one that has no graph too.
            swap.set(vars(parametrize), "_cache", {})
        yield
    finally:
        swap.take_back()


def holding(module: nn.Module, params: TensorDictBase) -> contextlib.AbstractContextManager[None]:
    """Within the block, the module computes with ``params``, which has the layout of ``TensorDict.from_module``."""
    own, given = TensorDict.from_module(module), params.data
    pairs = [(own.get(key), given.get(key)) for key in given.keys(True, True)]

    def choose(tensor: Tensor) -> Tensor:
        return next((stand_in for original, stand_in in pairs if original is tensor), tensor)

    return standing_in(module, None, choose, choose)


@contextlib.contextmanager
def untraced(module: nn.Module, *parts: object) -> Iterator[None]:
    """Take back what the block assigns to the attributes of the modules, such as a counter, and of ``parts``."""
    saved = [(owner.__dict__, dict(owner.__dict__)) for owner in (*module.modules(), *parts)]
    try:
        yield
    finally:
        for state, before in saved:
            for name in [name for name in state if name not in before]:
                del state[name]
            state.update(before)


@contextlib.contextmanager
def intercepting(module: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Within the block, this thread's calls of the module go to ``replacement(call, *args, **kwargs)``."""
    state, thread = module.__dict__, threading.get_ident()
    before = state.get("_compiled_call_impl")
    call = before or module._call_impl

    def route(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread or torch.compiler.is_compiling():
            return call(*args, **kwargs)
        return replacement(call, *args, **kwargs)

    state["_compiled_call_impl"] = route
    try:
        yield
    finally:
        if before is None:
            del state["_compiled_call_impl"]
        else:
            state["_compiled_call_impl"] = before
