"""Runs plain layers without ``nn.Module``'s call overhead, and ensembles of them as batched products.

Only exactly known types without hooks are run here. Nothing is cached, so a module may change at any time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from tensordict.nn import NormalParamExtractor
from tensordict.nn.utils import biased_softplus
from torch import Tensor, nn
from torchrl.modules import MLP, MultiAgentMLP

from rlcore.internals import is_untouched
from rlcore.networks.call import Call
from rlcore.networks.weights.slots import child_of

# From this many members on, one batched product beats a loop over them.
_BATCHED_FROM = 3
# What may follow a linear layer. Each overwrites that layer's fresh output.
_IN_PLACE: dict[type, Any] = {nn.ReLU: torch.relu_, nn.Tanh: torch.tanh_}
Stack = tuple[list[Any], list[Tensor]]  # what follows each linear layer, or None; their weights and biases in turn


def _stack(module: Any, store: Any, call: Call, weights: Any = None) -> Stack | None:
    """Return a sequence of linear layers and known activations as data, or ``None`` if it is anything else.

    ``weights`` holds the tensors by their dotted names, where the layers themselves do not.
    """
    kind = type(module)
    if not (kind is nn.Sequential or (kind is MLP and not module._reshape_out)) or not is_untouched(module):
        return None
    activations: list[Any] = []
    params: list[Tensor] = []
    for name, child in module._modules.items():
        kind = type(child)
        if kind is nn.Linear:
            own = (child if store is None else store._modules[name])._parameters
            weight = own.get("weight") if weights is None else weights.get(name + ".weight")
            bias = own.get("bias") if weights is None else weights.get(name + ".bias")
            if weight is None or bias is None:
                return None
            params += (weight, bias)
            activations.append(None)
        elif kind in _IN_PLACE and activations and activations[-1] is None:
            activations[-1] = _IN_PLACE[kind]
        else:
            return None
        if not is_untouched(child):
            return None
    if not params:
        return None
    return activations, [call.weight(param) for param in params] if call.holds else params


def _run_rows(stack: Stack, x: Tensor) -> Tensor:
    params = iter(stack[1])
    for activation in stack[0]:
        x = F.linear(x, next(params), next(params))
        if activation is not None:
            x = activation(x)
    return x


def _run_stack(stack: Stack, x: Tensor) -> Tensor:
    if x.ndim == 2:
        return _run_rows(stack, x)
    out = _run_rows(stack, x.reshape(-1, x.shape[-1]))
    return out.view(*x.shape[:-1], out.shape[-1])


def _run_stacked(stack: Stack, x: Tensor) -> Tensor:
    """Run ``[members, rows, features]`` through weights and biases that are stacked by member."""
    x = x.mT  # With the rows last, each weight's gradient comes out in that weight's own layout.
    for activation, weight, bias in zip(stack[0], stack[1][::2], stack[1][1::2], strict=True):
        x = torch.baddbmm(bias.unsqueeze(-1), weight, x)
        if activation is not None:
            x = activation(x)
    return x.mT


def _run_agents(module: Any, store: Any, x: Tensor, call: Call) -> Tensor | None:
    agents, holder = module.n_agents, (module if store is None else store)._modules.get("params")
    if holder is None or module.agent_dim != -2 or x.ndim < 2 or x.shape[-2] != agents:
        return None
    stack, batch = _stack(module._modules["_empty_net"], None, call, holder._parameters), x.shape[:-2]
    if stack is None:
        return None
    if module.share_params:
        if not module.centralized:
            return _run_stack(stack, x)
        return _run_stack(stack, x.flatten(-2)).unsqueeze(-2).expand(*batch, agents, -1)
    if module.centralized:
        x = x.reshape(1, -1, agents * x.shape[-1]).expand(agents, -1, -1)
    else:
        x = x.reshape(-1, agents, x.shape[-1]).transpose(0, 1)
    out = _run_stacked(stack, x)
    return out.transpose(0, 1).contiguous().view(*batch, agents, out.shape[-1])


def _is_default_extractor(module: Any) -> bool:
    """Say whether the scale is a shifted softplus that never reaches the lower bound."""
    mapping = module._modules.get("scale_mapping")
    return (
        type(mapping) is biased_softplus
        and mapping.min_val >= module.scale_lb
        and is_untouched(module)
        and is_untouched(mapping)
    )


def run(module: Any, store: nn.Module | None, inputs: Sequence[Any], call: Call) -> Any:
    """Return ``module(*inputs)``, with the tensors of ``store`` and on the terms of ``call``."""
    kind = type(module)
    if (kind is MLP or kind is MultiAgentMLP) and len(inputs) > 1 and is_untouched(module):
        inputs = (torch.cat(tuple(inputs), -1),)
    if len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim and inputs[0].layout is torch.strided:
        if kind is MultiAgentMLP and is_untouched(module):
            out = _run_agents(module, store, inputs[0], call)
            if out is not None:
                return out
        elif kind is MLP or kind is nn.Sequential:
            stack = _stack(module, store, call)
            if stack is not None:
                return _run_stack(stack, inputs[0])
            if kind is nn.Sequential and is_untouched(module):
                x = inputs[0]
                for name, child in module._modules.items():
                    x = run(child, child_of(store, name, child), (x,), call)
                return x
        elif kind is nn.Linear and is_untouched(module):
            own = (module if store is None else store)._parameters
            weight, bias = own.get("weight"), own.get("bias")
            if weight is not None and bias is not None:
                return F.linear(inputs[0], call.weight(weight), call.weight(bias))
        elif kind is NormalParamExtractor and _is_default_extractor(module):
            (loc, raw), mapping = inputs[0].chunk(2, -1), module._modules["scale_mapping"]
            return loc, F.softplus(raw + mapping.bias) + mapping.min_val
    return call.ordinary(module, *inputs)


def run_ensemble(members: Sequence[tuple[Any, Any]], inputs: Sequence[Any], call: Call) -> Tensor | None:
    """Return the stacked outputs of plain MLPs, or ``None`` if they are anything else."""
    stacks = []
    for module, store in members:
        fits = len(inputs) == 1 or type(module) is MLP
        stack = _stack(module, store, call) if fits else None
        if stack is None:
            return None
        stacks.append(stack)
    x = inputs[0] if len(inputs) == 1 else torch.cat(tuple(inputs), -1)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    activations, first = stacks[0]
    if len(stacks) >= _BATCHED_FROM and all(
        kinds == activations and [p.shape for p in own] == [p.shape for p in first] for kinds, own in stacks
    ):
        params = [torch.stack([own[i] for _, own in stacks]) for i in range(len(first))]
        out = _run_stacked((activations, params), rows.expand(len(stacks), -1, -1)).contiguous()
    else:
        outs = [_run_rows(stack, rows) for stack in stacks]
        out = torch.stack(outs) if len(outs) > 1 else outs[0].unsqueeze(0)
    return out if x.ndim == 2 else out.view(len(stacks), *x.shape[:-1], out.shape[-1])
