"""Runs plain layers without ``nn.Module``'s call overhead, and ensembles of them as batched products.

Only exactly known types without hooks are run here. Nothing is cached, so a module may change at any time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictParams
from tensordict.nn.utils import biased_softplus
from torch import Tensor, nn
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torchrl.modules import MLP, MultiAgentMLP

from rlcore.networks import mlp

# From this many members on, one batched product beats a loop over them.
_BATCHED_FROM = 3
_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Tanh: "tanh"}
Stack = tuple[list[str], list[Tensor]]  # what follows each linear layer; their weights and biases in turn


def is_untouched(module: nn.Module) -> bool:
    """Say whether calling the module does nothing but run its class's ``forward``."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or "forward" in state
    )


@contextmanager
def holding(module: nn.Module, params: Any) -> Iterator[None]:
    """Let ``module`` compute with ``params``, a TensorDict of stand-ins for its own."""
    # A MultiAgentMLP with separate weights keeps them in a locked TensorDict.
    locked = [child for child in module.modules() if isinstance(child, TensorDictParams) and child.is_locked]
    for child in locked:
        child.unlock_()
    own = params.to_module(module, preserve_module_state=False)
    try:
        yield
    finally:
        own.to_module(module, return_swap=False, preserve_module_state=False)
        for child in locked:
            child.lock_()


def frozen(module: Any) -> AbstractContextManager[None]:
    """Within the block, the module's inputs get gradients and its parameters do not."""
    if not isinstance(module, nn.Module) or not any(p.requires_grad for p in module.parameters()):
        return nullcontext()
    own = TensorDict.from_module(module)
    return holding(
        module, own.apply(lambda x: x if isinstance(x, UninitializedTensorMixin) else x.detach(), filter_empty=False)
    )


def call_frozen(module: Any, *inputs: Any) -> Any:
    """Call any module with no gradient into its parameters."""
    with frozen(module):
        return module(*inputs)


def _stack(module: Any, weights: Any = None) -> Stack | None:
    """Return a sequence of linear layers and known activations as data, or ``None`` if it is anything else."""
    kind = type(module)
    if not (kind is nn.Sequential or (kind is MLP and not module._reshape_out)) or not is_untouched(module):
        return None
    activations: list[str] = []
    params: list[Tensor] = []
    for name, child in module._modules.items():
        kind = type(child)
        if kind is nn.Linear:
            own = child._parameters
            weight = own.get("weight") if weights is None else weights.get(name + ".weight")
            bias = own.get("bias") if weights is None else weights.get(name + ".bias")
            if weight is None or bias is None:
                return None
            params += (weight, bias)
            activations.append("none")
        elif kind in _ACTIVATIONS and activations and activations[-1] == "none":
            activations[-1] = _ACTIVATIONS[kind]
        else:
            return None
        if not is_untouched(child):
            return None
    return (activations, params) if params else None


def _run_stack(activations: list[str], params: list[Tensor], x: Tensor) -> Tensor:
    if x.ndim == 2:
        return mlp.run(activations, x, params)
    out = mlp.run(activations, x.reshape(-1, x.shape[-1]), params)
    return out.view(*x.shape[:-1], out.shape[-1])


def _detached(params: list[Tensor], frozen: bool) -> list[Tensor]:
    return [param.detach() for param in params] if frozen else params


def _run_agents(module: Any, x: Tensor, frozen: bool) -> Tensor | None:
    agents, holder = module.n_agents, module._modules.get("params")
    if holder is None or module.agent_dim != -2 or x.ndim < 2 or x.shape[-2] != agents:
        return None
    stack = _stack(module._modules["_empty_net"], holder._parameters)
    if stack is None:
        return None
    activations, params, batch = stack[0], _detached(stack[1], frozen), x.shape[:-2]
    if module.share_params:
        if not module.centralized:
            return _run_stack(activations, params, x)
        return _run_stack(activations, params, x.flatten(-2)).unsqueeze(-2).expand(*batch, agents, -1)
    if module.centralized:
        x = x.reshape(1, -1, agents * x.shape[-1]).expand(agents, -1, -1)
    else:
        x = x.reshape(-1, agents, x.shape[-1]).transpose(0, 1)
    out = mlp.run_stacked(activations, x, params)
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
        elif kind is MLP or kind is nn.Sequential:
            stack = _stack(module)
            if stack is not None:
                return _run_stack(stack[0], _detached(stack[1], frozen), inputs[0])
            if kind is nn.Sequential and is_untouched(module):
                x = inputs[0]
                for child in module._modules.values():
                    x = run(child, (x,), frozen)
                return x
        elif kind is NormalParamExtractor and _is_default_extractor(module):
            (loc, raw), mapping = inputs[0].chunk(2, -1), module._modules["scale_mapping"]
            return loc, F.softplus(raw + mapping.bias) + mapping.min_val
    return call_frozen(module, *inputs) if frozen else module(*inputs)


def run_ensemble(modules: Sequence[Any], inputs: Sequence[Any], frozen: bool) -> Tensor | None:
    """Return the stacked outputs of plain MLPs, or ``None`` if they are anything else."""
    stacks = []
    for module in modules:
        stack = _stack(module) if len(inputs) == 1 or type(module) is MLP else None
        if stack is None:
            return None
        stacks.append(stack)
    x = inputs[0] if len(inputs) == 1 else torch.cat(tuple(inputs), -1)
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    activations, first = stacks[0]
    batched = len(stacks) >= _BATCHED_FROM and mlp.prefers_stacking(rows, first)
    if batched and all(
        kinds == activations and [p.shape for p in own] == [p.shape for p in first] for kinds, own in stacks
    ):
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            params = [torch.stack([own[i] for _, own in stacks]) for i in range(len(first))]
        out = mlp.run_stacked(activations, rows.expand(len(stacks), -1, -1), params).contiguous()
    else:
        outs = [mlp.run(kinds, rows, _detached(own, frozen)) for kinds, own in stacks]
        out = torch.stack(outs) if len(outs) > 1 else outs[0].unsqueeze(0)
    return out if x.ndim == 2 else out.view(len(stacks), *x.shape[:-1], out.shape[-1])
