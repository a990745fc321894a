"""All in Python that a step can depend on, as a key for its graph and as a quick check that nothing has changed."""

from __future__ import annotations

import collections
import contextlib
import dis
import enum
import functools
import gc
import itertools
import logging
import operator
import random
import sys
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards
from torch.nn.modules import module as every_module
from torch.nn.parameter import is_lazy

from rlcore.core.coefficients import CoefficientSet
from rlcore.core.reader import BatchReader
from rlcore.core.updaters import TargetNetUpdater
from rlcore.networks.network import Network
from rlcore.objectives.value.link import EstimatorLink

Generator: TypeAlias = random.Random | np.random.Generator | np.random.RandomState
_VALUES = (
    type(None),
    int,
    float,
    complex,
    str,
    bytes,
    enum.Enum,
    np.generic,
    torch.dtype,
    torch.device,
    torch.Size,
    range,
)
_LIBRARIES = frozenset({"torch", "torchrl", "tensordict", "rlcore", "numpy", *sys.stdlib_module_names})
# What these hold is derived from what is looked at anyway, or has no part in a loss.
_CLOSED = (Network, EstimatorLink, TargetNetUpdater, logging.Logger)
_MACHINERY = frozenset(vars(nn.Module()))
_DERIVED = frozenset(name for name in _MACHINERY if "state_dict" in name or "hooks_" in name or "persistent" in name)
_CACHES = {
    nn.RNNBase: {"_flat_weights", "_flat_weight_refs"},
    TensorDictParams: {"_cache"},
    BatchReader: {"real_steps"},
}
_REGISTRIES = ("_modules", "_parameters", "_buffers")  # Their entries are attributes to a user.
_GLOBAL_HOOKS = [f"_global_{way}_{kind}" for way in ("forward", "backward") for kind in ("hooks", "pre_hooks")]
_MOST_ITEMS, _LARGEST_ARRAY = 50_000, 1 << 16
_IN_C = frozenset((types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType))
_CODE = (*_IN_C, types.GetSetDescriptorType, types.MemberDescriptorType, np.ufunc)  # They hold no setting.
_ABSENT = object()
_hooks_of = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _has_hidden_state(kind: type) -> bool:
    """Say whether an instance may change in memory that only compiled code knows about.

    What is hashed and compared by its value, as a dtype or a pattern is, does not change.
    """
    compiled = [base for base in kind.__mro__ if _IN_C & set(map(type, vars(base).values()))]
    return not issubclass(kind, _CODE) and not all(
        base in (object, types.SimpleNamespace) or (base.__eq__ is not object.__eq__ and base.__hash__ is not None)
        for base in compiled
    )


def _machinery_of(kind: type) -> list[str]:
    """Name what Python itself has put into a class: its annotations, its fields' descriptors and the like."""
    return [
        name
        for name, member in vars(kind).items()
        if not isinstance(member, types.FunctionType | property | staticmethod | classmethod)
        and _is_library(type(member).__module__)
        and (name.startswith(("__", "_abc_")) or hasattr(type(member), "__get__"))
    ]


class _Names(NamedTuple):
    """What some code names: the globals that it loads, the modules that it imports, and any possible attribute."""

    loaded: frozenset[str]
    imported: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> _Names:
    steps = list(dis.get_instructions(code))
    own = [frozenset(one.argval for one in steps if one.opname == kind) for kind in ("LOAD_GLOBAL", "IMPORT_NAME")]
    own.append(frozenset([*code.co_names, *[one for one in code.co_consts if isinstance(one, str)]]))
    inner = [_names_in(one) for one in code.co_consts if isinstance(one, types.CodeType)]
    return _Names(*[names.union(*[one[index] for one in inner]) for index, names in enumerate(own)])


def generator_states(generators: Iterable[Generator]) -> str:
    """Return the state of Python's and NumPy's random numbers, and of these generators."""
    states: list[object] = [random.getstate(), np.random.get_state(legacy=False)]
    for one in generators:
        is_numpy = not isinstance(one, random.Random)
        states.append(getattr(one, "bit_generator", one).__getstate__() if is_numpy else one.getstate())  # type: ignore[union-attr]
    return repr(states)


class Snapshot:
    """What can be reached from some roots: modules, their attributes and hooks, and the variables of their code.

    Attributes:
        key: equal for two snapshots under which a step does the same operators, on tensors at the same positions.
        tensors: every tensor found.
        places: for a tensor that is in exactly one dict, that dict and its key there.
        generators: the sources of random numbers that are not torch's.
        problem: why no snapshot can tell when this state changes, if so.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.tensors: list[Tensor] = []
        self.places: dict[int, tuple[MutableMapping[Any, object], Hashable] | None] = {}
        self.generators: list[Generator] = []
        self.problem: str | None = None
        self._items: list[object] = []
        self._paths: list[str] = []
        self._numbered: dict[int, tuple[int, object]] = {}  # It also keeps each object, so that no other gets its id.
        self._containers: list[object] = []
        self._entries: list[tuple[Mapping[str, object], str]] = []
        self._shaped: list[Collection[object]] = []  # The collector tells neither keys nor where a container ends.
        self._python_modules: list[types.ModuleType] = []
        self._attributes: set[str] = set()
        self._arrays: list[np.ndarray[Any, Any]] = []
        for name, root in {**roots, **{name: vars(every_module).get(name) for name in _GLOBAL_HOOKS}}.items():
            self._visit(root, name)
        self._visit_python_modules()
        self.key = tuple(self._items)
        self._guarded = [x for x in self.tensors if not is_lazy(x) and x.layout is torch.strided and not x.is_nested]
        self._learning = [x for x in self._guarded if x.requires_grad and x.is_leaf]
        self._guards = TensorGuards(*self._guarded, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._hooks = list(map(_hooks_of, self._learning))
        self._bytes = [array.tobytes() for array in self._arrays]
        # Two tensors may be equal and not the same. All else is compared by ==, which takes a fraction of the time.
        has_tensors = [
            any(isinstance(x, Tensor | np.ndarray) for x in gc.get_referents(one)) for one in self._containers
        ]
        self._with_tensors = list(itertools.compress(self._containers, has_tensors))
        self._containers = list(itertools.compress(self._containers, map(operator.not_, has_tensors)))
        self._equal, self._same = self._look()

    def _look(self) -> tuple[list[object], list[object]]:
        # The collector lists the contents of all containers in one call, many times faster than a loop would.
        entries = [holder.get(name, _ABSENT) for holder, name in self._entries]
        shapes = [list(one) if isinstance(one, dict) else len(one) for one in self._shaped]
        return gc.get_referents(*self._containers) + shapes, gc.get_referents(*self._with_tensors) + entries

    def is_current(self) -> bool:
        """Say whether all is as it was, apart from the values in the tensors."""
        equal, same = self._look()
        try:
            is_equal = equal == self._equal
        except Exception:  # The == of a user's object may raise anything.
            return False
        return (
            is_equal
            and len(same) == len(self._same)
            and all(map(operator.is_, same, self._same))
            and self._guards.check(*self._guarded)
            and list(map(_hooks_of, self._learning)) == self._hooks
            and [array.tobytes() for array in self._arrays] == self._bytes
        )

    def put(self, position: int, tensor: Tensor) -> None:
        """Put another tensor in the place of one that is among the ``places``."""
        old, self.tensors[position] = self.tensors[position], tensor
        place = self.places[id(tensor)] = self.places.pop(id(old))
        assert place is not None
        place[0][place[1]] = tensor
        self._guarded = [tensor if x is old else x for x in self._guarded]
        self._same = [tensor if x is old else x for x in self._same]

    def difference(self, other: Snapshot) -> str:
        """Name the first thing that differs."""
        pairs = zip(self._paths, self.key, other.key, strict=False)
        return next((path for path, own, theirs in pairs if own != theirs), "the networks")

    def _note(self, path: str, item: object) -> None:
        self._paths.append(path)
        self._items.append(item)

    def _visit(self, value: object, path: str, is_machinery: bool = False) -> None:
        if isinstance(value, _VALUES):
            return self._note(path, (type(value), value))
        if isinstance(value, tuple | frozenset):
            self._note(path, (type(value), len(value)))
            return self._visit_each(value, path)
        if id(value) in self._numbered:
            if isinstance(value, Tensor):
                self.places[id(value)] = None
            return self._note(path, ("again", self._numbered[id(value)][0]))
        self._numbered[id(value)] = (len(self._numbered), value)
        if isinstance(value, Tensor):  # Even past the limit, as the optimiser's parameters must be known.
            self._visit_tensor(value, path)
        elif len(self._items) > _MOST_ITEMS:
            self.problem = self.problem or f"{path} leads to too many Python objects to watch"
        elif isinstance(value, nn.Module):
            self._visit_object(value, path)
        elif isinstance(value, _CLOSED) or getattr(type(value), "is_opaque_to_snapshots", False):
            self._note(path, type(value) if isinstance(value, _CLOSED) else id(value))
        elif isinstance(value, dict):
            self._shaped += [] if is_machinery else [value]
            self._visit_dict(value, path)
        elif isinstance(value, list | set | collections.deque):
            self._note(path, (type(value), len(value)))
            self._containers.append(value)
            self._shaped.append(value)
            self._visit_each(value, path)
        else:
            self._visit_other(value, path)

    def _visit_each(self, values: Iterable[object], path: str) -> None:
        for index, value in enumerate(values):
            self._visit(value, f"{path}[{index}]")

    def _visit_tensor(self, tensor: Tensor, path: str) -> None:
        self.tensors.append(tensor)
        if is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            return self._note(path, id(tensor))
        learns = tensor.is_leaf and tensor.requires_grad
        self._note(path, (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, learns))
        if learns:
            self._visit(_hooks_of(tensor), f"the hooks of {path}")

    def _visit_dict(self, held: dict[Any, object], path: str, skipped: Collection[str] = ()) -> None:
        self._containers.append(held)
        self._note(path, dict)
        # A module's networks come first, so that each is named by its usual path.
        for key, value in sorted(
            held.items(), key=lambda item: not (isinstance(item[0], str) and item[0] == "_modules")
        ):
            if not (isinstance(key, str) and key in skipped):
                inner = path if isinstance(key, str) and key in _REGISTRIES else f"{path}.{key}"
                self._note(inner, key if isinstance(key, (*_VALUES, tuple)) else id(key))
                if isinstance(value, Tensor) and id(value) not in self._numbered:
                    self.places[id(value)] = (held, key)
                self._visit(value, inner, is_machinery=bool(skipped) and key in _MACHINERY)
        self._note(path, _ABSENT)

    def _visit_entry(self, holder: Mapping[str, object], name: str, path: str) -> None:
        """Watch one entry of a dict whose others do not matter."""
        self._entries.append((holder, name))
        self._visit(holder.get(name, _ABSENT), path)

    def _visit_object(self, value: object, path: str) -> None:
        self._visit(type(value), type(value).__name__)
        held = getattr(value, "__dict__", None)
        if isinstance(value, TensorDict | CoefficientSet):
            name = "_tensordict" if isinstance(value, TensorDict) else "for_each_stream"
            self._visit(getattr(value, name), path)
        elif isinstance(held, dict):
            caches = [names for kind, names in _CACHES.items() if isinstance(value, kind)]
            self._visit_dict(held, path, (_DERIVED if isinstance(value, nn.Module) else frozenset()).union(*caches))
        else:
            self._note(path, id(value))
        if _has_hidden_state(type(value)):
            self.problem = self.problem or f"{path} is a {type(value).__name__}, whose contents cannot be watched"
        slots = [] if _is_library(type(value).__module__) else getattr(type(value), "__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            self._containers.append(value)
            self._visit(getattr(value, name, None), f"{path}.{name}")

    def _visit_other(self, value: object, path: str) -> None:
        if isinstance(value, type):
            self._note(path, id(value))
            for kind in [kind for kind in value.__mro__ if not _is_library(kind.__module__)]:
                members = gc.get_referents(vars(kind))[0]
                if id(members) not in self._numbered:
                    self._numbered[id(members)] = (len(self._numbered), members)
                    self._shaped.append(members)
                    self._visit_dict(members, kind.__name__, _machinery_of(kind))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, path)
        elif isinstance(value, types.MethodType):
            self._visit((value.__func__, value.__self__), path)
        elif isinstance(value, types.BuiltinMethodType):
            self._note(path, id(value))
            if type(value.__self__).__module__ != "pybind11_builtins":  # That is the function itself.
                self._visit(value.__self__, path)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, value.keywords), path)
        elif isinstance(value, property | staticmethod | classmethod):
            self._visit(value.fget if isinstance(value, property) else value.__func__, path)
        elif isinstance(value, weakref.ref):
            self._visit(value(), path)
        elif isinstance(value, np.ndarray) and value.nbytes > _LARGEST_ARRAY:
            self.problem = self.problem or f"{path} is a NumPy array that is too large to watch. Make it a tensor"
        elif isinstance(value, np.ndarray):
            self._arrays.append(value)
            self._note(path, (value.shape, value.dtype, value.tobytes()))
        elif isinstance(value, Generator | types.ModuleType):
            self.generators += [value] if isinstance(value, Generator) else []
            self._python_modules += [] if isinstance(value, Generator) or _is_library(value.__name__) else [value]
            self._note(path, id(value))
        elif isinstance(value, Iterator) and operator.length_hint(value, -1) >= 0:
            self._note(path, (id(value), operator.length_hint(value)))
        else:
            self._visit_object(value, path)

    def _visit_function(self, function: types.FunctionType, path: str) -> None:
        self._note(path, function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._containers.append(cell)
            with contextlib.suppress(ValueError):  # The cell is empty.
                self._visit(cell.cell_contents, f"the variable {name} of {function.__name__}")
        if _is_library(function.__globals__.get("__name__")):
            return
        self._visit((function.__defaults__, function.__kwdefaults__), path)
        names = _names_in(function.__code__)
        self._attributes |= names.attributes
        for name in sorted(names.loaded & function.__globals__.keys()):
            self._visit_entry(function.__globals__, name, f"the global {name}")
        for name in sorted(names.imported):
            for spelling in (
                name,
                name.partition(".")[0],
                f"{function.__globals__.get('__package__')}.{name}".strip("."),
            ):
                self._visit(sys.modules.get(spelling), spelling)

    def _visit_python_modules(self) -> None:
        """Visit what any of the code may read from the modules that it can reach, which leads to more of both."""
        done: set[tuple[int, str]] = set()
        while found := [
            (module, name)
            for module in self._python_modules
            for name in sorted(self._attributes & vars(module).keys())
            if (id(module), name) not in done
        ]:
            for module, name in found:
                done.add((id(module), name))
                self._visit_entry(vars(module), name, f"{module.__name__}.{name}")
