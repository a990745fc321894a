"""Calls TensorDict modules on a plain dict of tensors.

Exactly known types have their inner module called directly. A subclass, a hook, a safe spec or anything
unknown is called the ordinary way, on a TensorDict. Both ways give the same values and gradients.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import (
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
    skip_existing,
)
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torchrl import modules as rl
from torchrl.modules.tensordict_module.probabilistic import (
    SafeProbabilisticModule,
    SafeProbabilisticTensorDictSequential,
)

from rlcore.batch.entries import leaves
from rlcore.batch.keys import Key, parts
from rlcore.networks import layers

_WRAPPERS = (TensorDictModule, rl.SafeModule, rl.ValueOperator, rl.Actor)
_SEQUENCES = (TensorDictSequential, rl.SafeSequential, rl.QValueActor, rl.DistributionalQValueActor)
_Q_HEADS = (rl.QValueModule, rl.DistributionalQValueModule)
_POLICIES = (ProbabilisticTensorDictSequential, SafeProbabilisticTensorDictSequential, rl.ProbabilisticActor)
SAMPLERS = (ProbabilisticTensorDictModule, SafeProbabilisticModule)


class _Switch:
    direct = True


_switch = _Switch()


class set_direct_calls:
    """Turn the direct way of calling networks on or off, for good or within a ``with`` block.

    Off, every module is called on a TensorDict and every distribution through its own methods.

    >>> with set_direct_calls(False):
    ...     pass
    """

    def __init__(self, enabled: bool) -> None:
        self._before, _switch.direct = _switch.direct, enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        _switch.direct = self._before


def direct_calls() -> bool:
    """Say whether modules may be called directly: the switch is on and no global hook would be missed."""
    return _switch.direct and not (
        every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or skip_existing()
    )


class Scope:
    """The flat entries that one call of a network reads and writes.

    Attributes:
        values: every entry so far.
        written: the entries that modules wrote.
        batch_size: their leading dimensions.
        groups: the dimensions that nested TensorDicts have beyond those, such as the number of agents.
    """

    def __init__(self, values: dict[Key, Any], batch_size: torch.Size, groups: Any = None) -> None:
        self.values = values
        self.written: dict[Key, Any] = {}
        self.batch_size = batch_size
        self.groups = groups
        self.direct = direct_calls()

    def write(self, key: Key, value: Any) -> None:
        """Record an output."""
        if isinstance(value, Tensor):
            self.values[key] = self.written[key] = value
        elif isinstance(value, dict | TensorDictBase):
            for full, leaf in leaves(key, TensorDict(value) if isinstance(value, dict) else value):
                self.write(full, leaf)

    def tensordict(self) -> TensorDict:
        """Return the entries as a TensorDict."""
        data = TensorDict(self.values, batch_size=self.batch_size)
        if self.groups is not None:
            for name, group in data.items():
                stored = self.groups.get(name, None) if isinstance(group, TensorDictBase) else None
                if isinstance(stored, TensorDictBase) and stored.ndim > self.groups.ndim:
                    group.batch_size = self.batch_size + stored.batch_size[self.groups.ndim :]
        return data

    def absorb(self, data: TensorDictBase) -> None:
        """Record what a module wrote into a TensorDict."""
        for key, value in data.items(True, True):
            if self.values.get(key) is not value:
                self.write(key, value)


def _is_simple_wrapper(module: Any) -> bool:
    return (
        type(module) in _WRAPPERS
        and layers.is_untouched(module)
        and module.inplace is True
        and module._kwargs is None
        and module.method is None
        and not module.method_kwargs
    )


def _members(module: Any) -> list[Any] | None:
    """Return the modules of a sequence that does no more than run them in turn."""
    if module.partial_tolerant or module._select_before_return or module.inplace not in (None, True):
        return None
    members = module._modules["module"]
    return list(members._modules.values())


def inner(module: Any) -> Any:
    """Return what a wrapper wraps."""
    return module._modules.get("module", module.module)


def call(module: Any, scope: Scope, frozen: bool = False, wanted: Key | None = None) -> None:
    """Run a module on the scope. ``wanted`` is the only output that will be read, if there is one."""
    if not (scope.direct and _call_directly(module, scope, frozen, wanted)):
        data = scope.tensordict()
        result = layers.call_frozen(module, data) if frozen else module(data)
        scope.absorb(result if isinstance(result, TensorDictBase) else data)


def _call_directly(module: Any, scope: Scope, frozen: bool, wanted: Key | None) -> bool:
    kind, values = type(module), scope.values
    if kind in _WRAPPERS:
        inputs = [values.get(key) for key in module._in_keys]
        if not _is_simple_wrapper(module) or not all(isinstance(value, Tensor) for value in inputs):
            return False
        record(layers.run(inner(module), inputs, frozen), module._out_keys, scope)
        return True
    if kind in _SEQUENCES and layers.is_untouched(module):
        members = _members(module)
        if members is None:
            return False
        for member in members:
            call(member, scope, frozen, wanted if member is members[-1] else None)
        return True
    if kind in _Q_HEADS and wanted == module.in_keys[0] and layers.is_untouched(module):
        # The loss picks actions itself, so only the action mask is left to apply.
        if not all(key in values for key in module.in_keys):
            return False
        q = values[module.in_keys[0]]
        if module.action_mask_key is not None:
            legal = values[module.in_keys[1]]
            legal = legal.unsqueeze(-2) if kind is _Q_HEADS[1] and legal.ndim < q.ndim else legal
            q = torch.where(legal, q, torch.finfo(q.dtype).min)
        scope.write(module.in_keys[0], q)
        return True
    return False


def record(outputs: Any, keys: Sequence[Key], scope: Scope) -> None:
    """Write what a wrapped module returned under its wrapper's keys."""
    if isinstance(outputs, dict | TensorDictBase) and all(key in outputs for key in keys):
        outputs = tuple(outputs[key] for key in keys)
    elif not isinstance(outputs, tuple):
        outputs = () if outputs is None else (outputs,)
    if len(outputs) != len(keys):
        raise RuntimeError(f"a module gave {len(outputs)} output(s) for the out_keys {list(keys)}")
    for key, value in zip(keys, outputs, strict=True):
        if key != "_":
            scope.write(key, value)


def sole_wrapper(module: Any, wanted: Key) -> Any:
    """Return the one wrapped module that makes ``wanted`` and is all there is to run, or ``None``."""
    if type(module) in _SEQUENCES:
        members = _members(module) if layers.is_untouched(module) else None
        if members is None or len(members) != 2 or type(members[1]) is not _Q_HEADS[0]:
            return None
        if members[1]._in_keys != [wanted] or not layers.is_untouched(members[1]):
            return None
        module = members[0]
    return module if _is_simple_wrapper(module) and module._out_keys == [wanted] else None


def split_policy(module: Any) -> tuple[list[Any], Any] | None:
    """Return the modules that compute a known policy's parameters, and the module that samples from them."""
    if "get_dist" in module.__dict__:
        return None
    if type(module) in SAMPLERS:
        return [], module
    members = _members(module) if type(module) in _POLICIES and not module.return_composite else None
    last = split_policy(members[-1]) if members else None
    return None if members is None or last is None else (members[:-1] + last[0], last[1])


def find_sampler(module: nn.Module) -> Any:
    """Return the last probabilistic module in a policy, or ``None``."""
    found = [child for child in module.modules() if isinstance(child, ProbabilisticTensorDictModule)]
    return found[-1] if found else None


def state_keys(module: Any) -> list[Key]:
    """Return the inputs that the module writes back under "next": its recurrent state."""
    written = [parts(key) for key in module.out_keys]
    return [key for key in module.in_keys if ("next", *parts(key)) in written]
