"""Lets a network with no state keys take a step off its history without replaying that history.

Its memory may lie in torch's recurrent layers. A first call, on the history, keeps their state before each step. In a
second call, on the branch, each step starts from that state. So the time is linear in the number of steps.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rlcore.internals import pytree
from rlcore.networks.call import Call
from rlcore.networks.sequences.trials import Trial, changed

T = TypeVar("T")
_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)


class _Sequence:
    """A layer that is called once, on all steps."""

    def __init__(self) -> None:
        self.states: list[Any] = []

    def record(self, layer: Any, x: Tensor, hx: Any = None) -> Any:
        time, outputs = _time_dim(layer, x), []
        for one in x.split(1, time):
            output, hx = type(layer).forward(layer, one, hx)
            outputs.append(output)
            self.states.append(hx)
        return torch.cat(outputs, time), hx

    def branch(self, layer: Any, x: Tensor, hx: Any = None) -> Any:
        time = _time_dim(layer, x)
        first = pytree.tree_map(torch.zeros_like, self.states[0]) if hx is None else hx
        # Each step is a sequence of its own, and all are one batch.
        states = pytree.tree_map(lambda *parts: torch.stack(parts, 1).flatten(1, -2), first, *self.states[:-1])
        steps = x.movedim(time, 0)
        output, last = type(layer).forward(layer, steps.flatten(0, -2).unsqueeze(int(layer.batch_first)), states)
        last = pytree.tree_map(lambda one: one.unflatten(1, steps.shape[:-1])[:, -1], last)
        return output.reshape(*steps.shape[:-1], -1).movedim(0, time).contiguous(), last


class _Loop:
    """A layer that the network calls for each step, with the state that the call before returned."""

    def __init__(self) -> None:
        self.states: list[Any] = []
        self.returned: list[Any] = []

    def record(self, layer: Any, x: Tensor, hx: Any = None) -> Any:
        self.states.append(hx)
        return type(layer).forward(layer, x, hx)

    def branch(self, layer: Any, x: Tensor, hx: Any = None) -> Any:
        if self.returned and list(map(id, pytree.tree_leaves(hx))) != list(
            map(id, pytree.tree_leaves(self.returned[-1]))
        ):
            raise ValueError("the network changes its recurrent layer's state between two steps")
        result = type(layer).forward(layer, x, self.states[len(self.returned)] if self.returned else hx)
        self.returned.append(result[1] if isinstance(layer, nn.RNNBase) else result)
        return result


def _time_dim(layer: nn.RNNBase, x: Tensor) -> int:
    return int(layer.batch_first and x.ndim == 3)


def off_history(
    call: Call, layers: Mapping[str, bool], on_history: Callable[[Call], object], on_branch: Callable[[Call], T]
) -> T:
    """Return what ``on_branch`` gives when each of its steps follows the steps of ``on_history`` before it."""
    assert call.network is not None
    kept = {call.network.get_submodule(name): _Loop() if loops else _Sequence() for name, loops in layers.items()}
    on_history(call.but(forwards={layer: one.record for layer, one in kept.items()}))
    return on_branch(call.but(forwards={layer: one.branch for layer, one in kept.items()}))


def _lengths(module: nn.Module, trial: Trial) -> dict[str, list[int]]:
    """Return for each recurrent layer the number of steps that each of its calls gets."""
    seen: dict[str, list[int]] = defaultdict(list)

    def count(name: str, layer: Any, x: Any, hx: Any = None) -> Any:
        is_sequence = isinstance(layer, nn.RNNBase)
        seen[name].append(0 if not isinstance(x, Tensor) else x.shape[_time_dim(layer, x)] if is_sequence else 1)
        return type(layer).forward(layer, x, hx)

    layers = {layer: name for name, layer in module.named_modules() if type(layer) in _RECURRENT}
    replace(trial, call=trial.call.but(forwards={one: partial(count, name) for one, name in layers.items()})).outputs(
        trial.sample
    )
    return seen


def carriers(module: nn.Module, trial: Trial, other: Trial) -> dict[str, bool]:
    """Return the layers that run along time, if no other way leads from a step to a later one.

    For each it says whether the network calls it in a loop. The two trials differ in their number of steps.
    """
    with contextlib.suppress(Exception):  # Then the history is replayed, which needs nothing of the network.
        first, second = _lengths(module, trial), _lengths(module, other)
        layers = {
            name: loops
            for name in first
            for loops in (False, True)
            if [first[name], second[name]] == [[1] * one.length if loops else [one.length] for one in (trial, other)]
        }
        outputs = []
        for sample in (trial.sample, trial.replaced(slice(-1))) if layers else ():
            with trial.undisturbed(), torch.no_grad():
                runs = (partial(trial.run, sample=one) for one in (trial.sample, sample))
                outputs.append(off_history(trial.call, layers, *runs))
        return layers if layers and not changed(*outputs)[:, -1].any() else {}
    return {}
