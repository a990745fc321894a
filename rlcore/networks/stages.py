"""A network as the TensorDict modules that it runs in turn."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias, cast

from tensordict.nn import TensorDictSequential
from torch import nn

from rlcore.networks import stock
from rlcore.networks.calling import samplers, state_keys
from rlcore.networks.sequences.memory import known_behaviour
from rlcore.networks.weights.members import Member

Beginning: TypeAlias = tuple[Hashable, ...]  # the names of a network's first stages


def names_of(stages: Iterable[Member]) -> Beginning:
    """Name each stage by what it does. Two plain wrappers of one module with the same keys do the same."""
    return tuple([stock.essence(module) for module, _ in stages])


def common_beginnings(networks: Iterable[nn.Module]) -> frozenset[Beginning]:
    """Return each run of first stages that several of the networks have. A stage that samples ends it."""
    counts: Counter[Beginning] = Counter()
    for network in networks:
        names = names_of(itertools.takewhile(lambda stage: not samplers(stage[0]), stock.stages(network, None)))
        counts.update(names[: stop + 1] for stop in range(len(names)))
    return frozenset(beginning for beginning, count in counts.items() if count > 1)


class Span:
    """Consecutive stages as one module.

    Attributes:
        member: the module, and the store of its tensors.
        layers, holders: its parts, and those that hold its tensors.
        identity: equal for two spans that run the same stages with the same tensors.
        known: its behaviour, if its structure shows that.
        is_pure, is_row_wise: what tests have shown, for each combination of its layers' modes.
    """

    def __init__(self, stages: Sequence[Member]) -> None:
        self.member = stages[0] if len(stages) == 1 else _joined(stages)
        self.module: Any = self.member[0]
        self.layers = [layer for module, _ in stages for layer in module.modules()]
        # The mode of a plain wrapper decides nothing.
        essences = [name[0] if isinstance(name, tuple) else name for name in names_of(stages)]
        self.active = [layer for module in essences for layer in cast(nn.Module, module).modules()]
        self.holders = [layer for module, store in stages for layer in (module if store is None else store).modules()]
        self.weights = [weight for layer in self.holders for weight in layer.parameters(recurse=False)]
        with_buffers = [layer for layer in self.holders if list(layer.buffers(recurse=False))]
        self.identity = (names_of(stages), *map(id, self.weights), *map(id, with_buffers))
        self.holders = with_buffers
        self.states = state_keys(self.module)
        self.known = known_behaviour(self.module)
        self.is_pure: dict[Hashable, bool] = {}
        self.is_row_wise: dict[Hashable, bool | None] = {}


def _joined(stages: Sequence[Member]) -> Member:
    sequence = TensorDictSequential(*[module for module, _ in stages])
    if all(store is None for _, store in stages):
        return sequence, None
    stores = nn.ModuleList([module if store is None else store for module, store in stages])
    return sequence, nn.ModuleDict({"module": stores})
