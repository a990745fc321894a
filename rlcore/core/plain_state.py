"""Remembers what a network keeps outside its parameters and buffers, such as a running normaliser in an attribute."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rlcore.networks.weights.slots import is_library

_MACHINERY = frozenset(vars(nn.Module()))
_CLOSED = (nn.Module, TensorDictBase, type, types.ModuleType, types.FunctionType)
_SYSTEM = sys.stdlib_module_names - {"types", "argparse"}  # A logger or a queue is not the network's to take back.


def remember_attributes(layers: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that gives the user's own layers their attributes back, and the objects in those theirs."""
    contents: list[tuple[Any, Any]] = []
    states = [vars(layer) for layer in layers if not is_library(type(layer).__module__)]
    contents += [(state, dict(state)) for state in states]
    pending, seen = [x for state in states for name, x in state.items() if name not in _MACHINERY], set()
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _CLOSED):
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            contents += [] if is_lazy(value) or value.requires_grad else [(value, value.clone())]
        elif isinstance(value, np.ndarray):
            contents += [(value, value.copy())] if value.flags.writeable else []
        elif isinstance(value, dict | list):
            contents.append((value, dict(value) if isinstance(value, dict) else list(value)))
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            pending += value
        elif (
            isinstance(getattr(value, "__dict__", None), dict)
            and type(value).__module__.partition(".")[0] not in _SYSTEM
        ):
            pending.append(vars(value))

    def restore() -> None:
        for held, before in contents:
            if isinstance(held, Tensor):
                with torch.inference_mode(held.is_inference()):
                    held.data.copy_(before) if 0 not in held.stride() else None
            elif isinstance(held, dict):
                for name in held.keys() - before.keys():
                    del held[name]
                held.update(before)
            else:
                held[... if isinstance(held, np.ndarray) else slice(None)] = before

    return restore
