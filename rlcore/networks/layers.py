"""Runs plain layers without ``nn.Module``'s call overhead, and ensembles of them as batched products.

Only exactly known types without hooks are run here. Nothing is cached, so a module may change at any time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.modules import MLP, MultiAgentMLP

# Each activation, and the form that may overwrite a fresh output of a linear layer.
_ACTIVATIONS: dict[type, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    nn.ReLU: (torch.relu, torch.relu_),
    nn.Tanh: (torch.tanh, torch.tanh_),
    nn.SiLU: (F.silu, F.silu),
    nn.Sigmoid: (torch.sigmoid, torch.sigmoid_),
}
Layer = tuple[Tensor, Tensor | None] | type  # a linear layer's weight and bias, or an activation's type


def is_untouched(module: nn.Module) -> bool:
    """Say whether calling the module does nothing but run its class's ``forward``."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


@contextmanager
def holding(module: nn.Module, params: Any) -> Iterator[None]:
    """Let ``module`` compute with ``params``, a TensorDict of stand-ins for its own."""
    own = params.to_module(module, preserve_module_state=False)
    try:
        yield
    finally:
        own.to_module(module, return_swap=False, preserve_module_state=False)


def frozen(module: Any) -> AbstractContextManager[None]:
    """Within the block, the module's inputs get gradients and its parameters do not."""
    if not isinstance(module, nn.Module) or not any([p.requires_grad for p in module.parameters()]):
        return nullcontext()
    own = TensorDict.from_module(module)
    return holding(module, own.apply(lambda x: x if is_lazy(x) else x.detach(), filter_empty=False))


def call_frozen(module: Any, *inputs: Any) -> Any:
    """Call any module with no gradient into its parameters."""
    with frozen(module):
        return module(*inputs)


def _layers(module: nn.Module, weights: Any = None) -> list[Layer] | None:
    """Return a stack of linear layers and activations as a list, or ``None`` if it is anything else."""
    kind = type(module)
    if not is_untouched(module):
        return None
    if kind is nn.Linear:
        own: Any = module._parameters
        return [(own["weight"], own["bias"])] if "weight" in own and "bias" in own else None
    if not (kind is nn.Sequential or (kind is MLP and not module._reshape_out)):
        return None
    layers: list[Layer] = []
    child: Any
    for name, child in module._modules.items():
        kind = type(child)
        if not is_untouched(child):
            return None
        if kind in _ACTIVATIONS:
            layers.append(kind)
        elif kind is nn.Linear and weights is not None:
            layers.append((weights[name + ".weight"], weights.get(name + ".bias")))
        elif kind is nn.Linear and "weight" in child._parameters and "bias" in child._parameters:
            layers.append((child._parameters["weight"], child._parameters["bias"]))
        else:
            return None
    return layers


def _run_layers(layers: list[Layer], x: Tensor, frozen: bool, batched: bool) -> Tensor:
    """Run ``[rows, features]``, or ``[members, rows, features]`` through weights stacked by member."""
    fresh = False
    for layer in layers:
        if not isinstance(layer, tuple):
            x, fresh = _ACTIVATIONS[layer][fresh](x), False
            continue
        weight, bias = layer
        if frozen:
            weight, bias = weight.detach(), None if bias is None else bias.detach()
        if not batched:
            x = F.linear(x, weight, bias)
        else:
            x = torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), x, weight.mT)
        fresh = True
    return x


def _run_flat(layers: list[Layer], x: Tensor, frozen: bool) -> Tensor:
    if x.ndim == 2:
        return _run_layers(layers, x, frozen, False)
    out = _run_layers(layers, x.reshape(-1, x.shape[-1]), frozen, False)
    return out.view(*x.shape[:-1], out.shape[-1])


def _run_agents(module: Any, x: Tensor, frozen: bool) -> Tensor | None:
    agents, params = module.n_agents, module._modules.get("params")
    if params is None or module.agent_dim != -2 or x.ndim < 2 or x.shape[-2] != agents:
        return None
    layers = _layers(module._modules["_empty_net"], params._parameters)
    if layers is None:
        return None
    batch = x.shape[:-2]
    if module.share_params:
        if not module.centralized:
            return _run_flat(layers, x, frozen)
        return _run_flat(layers, x.flatten(-2), frozen).unsqueeze(-2).expand(*batch, agents, -1)
    if module.centralized:
        x = x.reshape(1, -1, agents * x.shape[-1]).expand(agents, -1, -1)
    else:
        x = x.reshape(-1, agents, x.shape[-1]).transpose(0, 1)
    out = _run_layers(layers, x, frozen, True)
    return out.transpose(0, 1).contiguous().view(*batch, agents, out.shape[-1])


def run(module: Any, inputs: Sequence[Any], frozen: bool) -> Any:
    """Return ``module(*inputs)``. With ``frozen``, no gradient reaches the module's parameters."""
    kind = type(module)
    if (kind is MLP or kind is MultiAgentMLP) and len(inputs) > 1 and is_untouched(module):
        inputs = (torch.cat(tuple(inputs), -1),)
    if len(inputs) == 1 and isinstance(inputs[0], Tensor) and inputs[0].ndim:
        if kind is MultiAgentMLP and is_untouched(module):
            out = _run_agents(module, inputs[0], frozen)
            if out is not None:
                return out
        elif kind is MLP or kind is nn.Sequential or kind is nn.Linear:
            layers = _layers(module)
            if layers is not None:
                return _run_flat(layers, inputs[0], frozen)
            if kind is nn.Sequential and is_untouched(module):
                x = inputs[0]
                for child in module._modules.values():
                    x = run(child, (x,), frozen)
                return x
        elif kind is NormalParamExtractor and is_untouched(module) and not frozen:
            return module.forward(inputs[0])
    return call_frozen(module, *inputs) if frozen else module(*inputs)


def run_ensemble(modules: Sequence[Any], inputs: Sequence[Any], frozen: bool) -> Tensor | None:
    """Return the stacked outputs of alike plain MLPs, or ``None`` if they are anything else."""
    kind = type(modules[0])
    if not (kind is MLP or (kind is nn.Sequential and len(inputs) == 1)):
        return None
    members = [_layers(module) if type(module) is kind else None for module in modules]
    first = members[0]
    if first is None or any(member is None or len(member) != len(first) for member in members):
        return None
    stacked: list[Layer] = []
    with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
        for depth in zip(*members, strict=True):  # type: ignore[misc]
            head = depth[0]
            if not isinstance(head, tuple):
                if any(layer is not head for layer in depth):
                    return None
                stacked.append(head)
                continue
            for layer in depth:
                if not isinstance(layer, tuple) or layer[1] is None or layer[0].shape != head[0].shape:
                    return None
            stacked.append(
                (torch.stack([layer[0] for layer in depth]), torch.stack([layer[1] for layer in depth]))
            )
    x = inputs[0] if len(inputs) == 1 else torch.cat(tuple(inputs), -1)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    out = _run_layers(stacked, rows.expand(len(modules), -1, -1), False, True)
    return out if x.ndim == 2 else out.view(len(modules), *x.shape[:-1], out.shape[-1])
