"""A mirror holds other tensors for a module, in a tree of the same shape. Calling it calls a replica with them.

A deep copy would not do: its closures point at the original, later changes never reach it, and some modules have none.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictParams
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils.spectral_norm import SpectralNorm
from torchrl.modules import MultiAgentNetBase

from rlcore.batch.entries import tensors_of
from rlcore.internals import (
    CALL_HOOKS,
    CHILDREN,
    COMPILED_CALL,
    TEAM_TEMPLATE,
    children,
    forward_hooks,
    own_lazy_loading,
    spectral_vectors,
)
from rlcore.networks.weights import strays
from rlcore.networks.weights.replicas import Changes, Replica
from rlcore.networks.weights.slots import KINDS, swapped_while_tracing

# Given a tensor to mirror and what an earlier mirror held in its place, returns the new mirror's tensor.
Make = Callable[[Tensor, Tensor | None], Tensor]


class _Redirect:
    """A mirror's ``forward``."""

    def __init__(self, module: nn.Module, mirror: nn.Module) -> None:
        self.module = module
        self.mirror = mirror

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            with swapped_while_tracing(self.module, self.mirror):
                return self.module(*args, **kwargs)
        replica = Replica(self.module, Changes(self.mirror))
        return strays.run(
            replica, "mirror", lambda one, args, kwargs: one.of(self.module)(*args, **kwargs), args, kwargs
        )


def is_mirror(module: nn.Module) -> bool:
    """Say whether ``Mirroring`` made this module."""
    return isinstance(module.__dict__.get("forward"), _Redirect) or "_is_mirror" in module.__dict__


def mend_copy(module: nn.Module) -> None:
    """A copied team network with ``use_td_params=False`` computes with clones of its parameters: undo that."""
    for layer in module.modules():
        used, holder = layer.__dict__.get("params"), children(layer).get(TEAM_TEMPLATE)
        if isinstance(layer, MultiAgentNetBase) and isinstance(used, TensorDict) and holder is not None:
            own = TensorDict.from_module(holder)
            own.batch_size = used.batch_size
            layer.__dict__["params"] = own


def singular_vectors(mirror: Any, weight: Tensor) -> list[tuple[int, Tensor, Tensor]]:
    """Return the dimension of outputs and the two vectors of each spectral norm of a mirror's weight."""
    hooks = (
        [one for one in forward_hooks(vars(mirror)["forward"].module) if isinstance(one, SpectralNorm)]
        if "forward" in vars(mirror)
        else []
    )
    by_hook = [one for one in hooks if getattr(mirror, f"{one.name}_orig") is weight]
    found = [(one.dim, getattr(mirror, f"{one.name}_u"), getattr(mirror, f"{one.name}_v")) for one in by_hook]
    return found + [(one.dim, *vectors) for one in mirror.children() if (vectors := spectral_vectors(one))]


class Mirroring:
    """Makes mirrors that share among themselves whatever their originals share.

    Args:
        make: returns each tensor of a mirror.
        is_tied: says whether a module is to be used as it is, with no mirror.
        forgets_replaced: a layer that has taken another's place gets none of the tensors of that one's mirror.
    """

    def __init__(
        self, make: Make, is_tied: Callable[[nn.Module], bool] = lambda _: False, forgets_replaced: bool = False
    ) -> None:
        self._make = make
        self._is_tied = is_tied
        self._forgets_replaced = forgets_replaced
        self._made: dict[int, Any] = {}

    def __call__(self, module: nn.Module, weights: nn.Module, old: nn.Module | None) -> nn.Module:
        """Return a mirror of ``module`` whose tensors come from ``weights``, the module itself or a mirror of it."""
        if id(weights) not in self._made:
            # A deep copy of a ``TensorDictParams`` keeps no attribute, so only its place shows that it is a mirror.
            was_mirror = old is not None and (is_mirror(old) or isinstance(old, TensorDictParams))
            old = old if was_mirror and old is not module else None
            if self._is_tied(module):
                self._made[id(weights)] = module
            elif isinstance(module, TensorDictParams):
                self._made[id(weights)] = self._collection(module, weights, old)
            else:
                self._layer(module, weights, old)
        mirror: nn.Module = self._made[id(weights)]
        return mirror

    def _tensor(self, tensor: Tensor | None, old: Tensor | None) -> Tensor | None:
        if tensor is not None and id(tensor) not in self._made:
            self._made[id(tensor)] = self._make(tensor, old)
        return None if tensor is None else self._made[id(tensor)]

    def _collection(self, module: Any, weights: Any, old: Any) -> nn.Module:
        kept = tensors_of(old) if isinstance(old, TensorDictParams) else {}
        leaves = {key: self._tensor(leaf, kept.get(key)) for key, leaf in weights.items(True, True)}
        mirror: nn.Module = TensorDictParams(TensorDict(leaves, batch_size=module.batch_size), no_convert="skip")
        mirror.__dict__["_is_mirror"] = True
        return mirror

    def _layer(self, module: nn.Module, weights: nn.Module, old: nn.Module | None) -> None:
        scripted = isinstance(module, torch.jit.ScriptModule)  # Its state is in C++, so a bare module stands for it.
        mirror = self._made[id(weights)] = nn.Module() if scripted else object.__new__(type(module))
        state = mirror.__dict__
        if not scripted:
            state.update({name: _own(value) for name, value in module.__dict__.items()})
        state.update({name: type(state[name])() for name in CALL_HOOKS}, forward=_Redirect(module, mirror))
        state.pop(COMPILED_CALL, None)
        is_replaced = (
            self._forgets_replaced
            and old is not None
            and getattr(vars(old).get("forward"), "module", None) is not module
        )
        for kind in KINDS:
            kept = {} if old is None or is_replaced else dict(getattr(old, kind).items())
            state[kind] = {name: self._tensor(x, kept.get(name)) for name, x in getattr(weights, kind).items()}
        before = {} if old is None else children(old)
        state[CHILDREN] = {
            name: None if child is None else self(child, children(weights)[name], before.get(name))
            for name, child in children(module).items()
        }
        if old is not None:
            state["training"] = old.training
        for name, value in module.__dict__.items():  # A sequence keeps some of its members here a second time.
            if isinstance(value, nn.Module) and not scripted:
                state[name] = self._view(value, dict(zip(_tree(module), _tree(mirror), strict=True)))
        if isinstance(module, LazyModuleMixin):
            own_lazy_loading(mirror)

    def _view(self, module: nn.Module, mirrors: dict[nn.Module, nn.Module]) -> nn.Module:
        """Return a module that is not registered, with the mirrors in place of the registered ones in it."""
        if module in mirrors or not any(part in mirrors for part in _tree(module)):
            return mirrors.get(module, module)
        view = object.__new__(type(module))
        view.__dict__.update(module.__dict__)
        view.__dict__[CHILDREN] = {
            name: None if part is None else self._view(part, mirrors) for name, part in children(module).items()
        }
        return view


def _tree(module: nn.Module) -> list[nn.Module]:
    below = [part for child in children(module).values() if child is not None for part in _tree(child)]
    return below if isinstance(module, TensorDictParams) else [module, *below]


def _own(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, dict | list | set) else value
