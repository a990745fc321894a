"""An optimiser's state for each turn of a round, kept inside its one state.

Agents may have their weights in the same tensors. With one momentum for them all, an agent would move while it waits.
So each turn has a state of its own, of which only the part that is not zero is kept: that agent's part.
"""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim import Optimizer

TURNS = "turns"  # the entry of ``optimizer.state``, beside those of the parameters
Packed: TypeAlias = dict[int, dict[str, Any]]  # by a parameter's place in the optimiser, as in a state dict


def _packed(value: object) -> object:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        return value
    if not value.ndim:
        return {"number": value.item()}
    used = value.flatten().nonzero()
    start, stop = (int(used[0]), int(used[-1]) + 1) if len(used) else (0, 0)
    return {
        "shape": list(value.shape),
        "start": start,
        **({"values": value.flatten()[start:stop].clone()} if stop else {}),
    }


def _unpacked(name: str, value: Any, parameter: Tensor, group: Mapping[str, Any]) -> object:
    if not isinstance(value, dict):
        return value.to(parameter.device) if isinstance(value, Tensor) else value
    if "number" in value and name == "step":  # Only these kernels read the count on the device.
        is_on_device = group.get("fused") or group.get("capturable")
        return torch.tensor(value["number"], dtype=torch.float32, device=parameter.device if is_on_device else "cpu")
    if "number" in value:
        return parameter.new_tensor(value["number"])
    whole = parameter.new_zeros(value["shape"])
    if "values" in value:
        whole.view(-1)[value["start"] : value["start"] + len(value["values"])] = value["values"]
    return whole


def packed(states: Mapping[int, Mapping[str, object]], on_devices: bool = True) -> Packed:
    """Return the "state" of an optimiser's state dict, without its zeros. To find those ``on_devices``, it waits."""

    def pack(value: object) -> object:
        return _packed(value) if on_devices or getattr(value, "is_cpu", True) else value

    return {place: {name: pack(value) for name, value in state.items()} for place, state in states.items()}


def with_packed_turns(saved: dict[str, Any]) -> dict[str, Any]:
    """Return an optimiser's state dict, in which no turn has its zeros."""
    if TURNS not in saved["state"]:
        return saved
    turns = {name: packed(states) for name, states in saved["state"][TURNS].items()}
    return {**saved, "state": {**saved["state"], TURNS: turns}}


def _parameters(optimizer: Optimizer) -> list[tuple[Tensor, dict[str, Any]]]:
    return [(parameter, group) for group in optimizer.param_groups for parameter in group["params"]]


@contextlib.contextmanager
def in_turn(optimizer: Optimizer, name: str) -> Iterator[None]:
    """Within the block the optimiser has this turn's state. A first turn starts from the one that it had outside."""
    outside: Any = optimizer.state
    turns, held = dict(outside.get(TURNS, {})), _parameters(optimizer)
    own = {
        parameter: copy.deepcopy(outside[parameter])
        for parameter, _ in held
        if name not in turns and parameter in outside
    }
    for place, state in turns.get(name, {}).items():
        own[held[place][0]] = {key: _unpacked(key, value, *held[place]) for key, value in state.items()}
    optimizer.state = defaultdict(dict, own)
    try:
        yield
    finally:
        places = {id(parameter): place for place, (parameter, _) in enumerate(_parameters(optimizer))}
        states = {places[id(p)]: state for p, state in optimizer.state.items() if state and id(p) in places}
        outside[TURNS] = {**outside.get(TURNS, {}), name: packed(states, on_devices=False)}
        optimizer.state = outside


def follow_parameters(optimizer: Optimizer, before: Sequence[Tensor]) -> None:
    """Move each turn's states to where their parameters are now, and drop those of the parameters that have gone."""
    state: Any = optimizer.state
    places = {id(parameter): place for place, (parameter, _) in enumerate(_parameters(optimizer))}
    for name, turn in list(state.get(TURNS, {}).items()):
        state[TURNS][name] = {places[id(before[old])]: own for old, own in turn.items() if id(before[old]) in places}
