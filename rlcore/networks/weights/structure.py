"""Notices that a module was changed: a layer replaced, a parameter or a hook added, its tensors moved."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle
from torchrl.modules import MultiAgentNetBase

from rlcore.internals import TEAM_TEMPLATE, buffers_of, children, forward_hooks, parameters_of

DECLARATION = "declared_memory"  # the attribute in which a module keeps it


def note_declaration() -> None:
    """Make every structure look again, as the registration of a hook does."""
    RemovableHandle.next_id += 1


def _form(tensor: Tensor | None) -> Any:
    return None if tensor is None else "lazy" if is_lazy(tensor) else (tensor.shape, tensor.dtype, tensor.device)


class Structure:
    """What some modules consisted of at one moment. Looking again costs about a microsecond for each layer."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._roots = list(modules)
        self._layers = list({id(layer): layer for module in modules for layer in module.modules()}.values())
        self._handles = RemovableHandle.next_id
        self._everything = self._layers
        self._additions = self._look_at_additions()
        # A team's network puts its weights into a template while it runs, as it may in another thread now.
        teams = [one for one in self._layers if isinstance(one, MultiAgentNetBase) and "params" in children(one)]
        templates = {id(layer) for team in teams for layer in children(team)[TEAM_TEMPLATE].modules()}
        self._layers = [layer for layer in self._layers if id(layer) not in templates]
        self._parts = self._look()
        parameters = [part for part in self._parts if isinstance(part, Tensor)]
        self._watched = [one for one in parameters if is_lazy(one)] + parameters[:1] + parameters[-1:]
        self._forms = self._look_at_forms()

    def _look(self) -> list[Any]:
        parts: list[Any] = []
        for layer in self._layers:
            parts += children(layer).values()
            parts += parameters_of(layer).values()
        return parts

    def _look_at_additions(self) -> list[object]:
        return [(*forward_hooks(one), vars(one).get(DECLARATION)) for one in self._everything]

    def _look_at_forms(self) -> list[Any]:
        buffers = [buffer for layer in self._layers for buffer in buffers_of(layer).values()]
        return [_form(tensor) for tensor in self._watched + buffers]

    def is_current(self, modules: Sequence[nn.Module]) -> bool:
        """Say whether these are still the same modules, made of the same parts."""
        if self._handles != RemovableHandle.next_id:
            if self._look_at_additions() != self._additions:
                return False
            self._handles = RemovableHandle.next_id
        parts = self._look()
        return (
            len(modules) == len(self._roots)
            and len(parts) == len(self._parts)
            and all(map(operator.is_, modules, self._roots))
            and all(map(operator.is_, parts, self._parts))
            and self._look_at_forms() == self._forms
        )
