"""Takes back what a forward pass has moved, when its update is refused."""

from __future__ import annotations

import operator
from collections.abc import Callable

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlcore.core.network_set import network_sets
from rlcore.core.plain_state import remember_attributes
from rlcore.internals import buffers_of, children, parameters_of
from rlcore.networks.network import Network
from rlcore.networks.weights.slots import paired

_MACHINERY = frozenset(vars(nn.Module()))
_FIXED = frozenset((bool, int, float, str, tuple, type(None)))


def _values(x: Tensor) -> Tensor | float:
    is_number = x.is_cpu and x.numel() == 1 and x.layout is torch.strided
    return x.item() if is_number else x.detach().clone()  # A number is several times cheaper.


def _may_keep_statistics(network: Network) -> bool:
    found = network.facts.behaviours
    return not found or any(one.batch_statistics for one in found)


class AdaptiveState:
    """All that a call of a loss may move, with no declaration.

    That is every buffer, such as BatchNorm's statistics, a value normaliser or a coefficient, and the parameters and
    plain attributes of the loss itself, with what its own lists and dicts hold, and those of a network that takes
    statistics.
    """

    def __init__(self, loss: nn.Module) -> None:
        self._loss = loss
        self._look()

    def _look(self) -> None:
        modules = dict.fromkeys([module for module, _ in paired(self._loss, None)])
        self._losses = [module for module in modules if "coefficient_set" in vars(module)]
        layers = [module for module in modules if not isinstance(module, TensorDictBase)]
        self._holders = [buffers_of(module) for module in layers if buffers_of(module) or module in self._losses]
        self._holders += [parameters_of(loss) for loss in self._losses]
        self._sets = network_sets(self._loss)
        self._own_networks = [one for held in self._sets for one in held.by_name.values() if not one.facts.is_stock]
        self._parts = self._present_parts()

    def _present_parts(self) -> list[object]:
        parts: list[object] = [child for loss in self._losses for child in children(loss).values()]
        return parts + [network.facts for one in self._sets for network in one.by_name.values()]

    def remember(self) -> Callable[[], None]:
        """Return a function that restores the present state."""
        parts = self._present_parts()
        if len(parts) != len(self._parts) or not all(map(operator.is_, parts, self._parts)):
            self._look()
        own = [
            x
            for loss in self._losses
            for name, x in vars(loss).items()
            if name not in _MACHINERY and type(x) not in _FIXED
        ]
        attributes = [(held, dict(held)) for held in (*map(vars, self._losses), *own) if isinstance(held, dict)]
        lists = [(held, list(held)) for held in own if isinstance(held, list)]
        inner = [
            x
            for held in own
            if isinstance(held, dict | list)
            for x in (held.values() if isinstance(held, dict) else held)
        ]
        loose = [(x, _values(x)) for x in own + inner if isinstance(x, Tensor)]
        tensors = [
            (holder, name, x, _values(x))
            for holder in self._holders
            for name, x in holder.items()
            if x is not None and not is_lazy(x)
        ]

        moving = [one for one in self._own_networks if _may_keep_statistics(one)]
        layers = [layer for one in moving for module in one.members.modules for layer in module.modules()]
        restore_networks = remember_attributes(layers) if layers else lambda: None

        def restore() -> None:
            restore_networks()
            for state, before in attributes:
                state.clear()
                state.update(before)
            for held, items in lists:
                held[:] = items
            for holder, name, x, _ in tensors:
                holder[name] = x
            for x, values in [*loose, *[(x, values) for _, _, x, values in tensors]]:
                x.data.copy_(values) if isinstance(values, Tensor) else x.data.fill_(values)

        return restore
