"""Copies of the user's networks: the other members of an ensemble, and targets."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torchrl.modules import MultiAgentNetBase

from rlcore.functional.shapes import InputError

Slot = tuple[nn.Module, str]  # where a parameter or buffer lives; unlike the tensor, it survives .to()


class Hidden(nn.ModuleList):
    """Modules that are saved, moved and put in train mode with their owner, but are not among its parameters."""

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, self


def slots(module: nn.Module) -> list[Slot]:
    """Return the place of every parameter and buffer, in an order that copies share."""
    return [
        (owner, name)
        for _, owner in module.named_modules(remove_duplicate=False)
        for name, tensor in (*owner._parameters.items(), *owner._buffers.items())
        if tensor is not None
    ]


def tensor_at(slot: Slot) -> Tensor:
    """Return what a slot holds now."""
    owner, name = slot
    tensor: Any = owner._parameters[name] if name in owner._parameters else owner._buffers[name]
    return tensor  # type: ignore[no-any-return]


def is_unbuilt(module: nn.Module) -> bool:
    """Say whether the module has a lazy layer that has not seen data yet."""
    return any(is_lazy(tensor_at(slot)) for slot in slots(module))


def make_target(members: Sequence[nn.Module]) -> Hidden:
    """Return frozen copies of the members, which share among themselves what the members share."""
    copies = _copied(members, {})
    for member in copies:
        for parameter in member.parameters():
            parameter.requires_grad = False
            if not is_lazy(parameter):
                parameter.grad = None
    return Hidden(copies)


def make_member(module: nn.Module, shared: Iterable[Tensor]) -> nn.Module:
    """Return a copy that differs from ``module`` and keeps its kind of initialisation. ``shared`` stays tied."""
    tied = {id(parameter): parameter for parameter in shared}
    memo: dict[int, Any] = dict(tied)
    for layer in module.modules():  # A shared layer keeps its buffers shared too.
        own = list(layer.parameters(recurse=False))
        if own and all(id(parameter) in tied for parameter in own) and not list(layer.children()):
            memo[id(layer)] = layer
    (member,) = _copied([module], memo)
    shuffle(member, skip=tied)
    return member


def _copied(modules: Sequence[nn.Module], memo: dict[int, Any]) -> list[nn.Module]:
    """Return deep copies, in which whatever ``memo`` lists by id is used as it is."""
    kind: Any = nn.parameter.UninitializedBuffer
    for module in modules:
        if any(isinstance(x, MultiAgentNetBase) and not x.share_params and is_unbuilt(x) for x in module.modules()):
            raise InputError("a lazy network with weights for each agent cannot be copied. Call it on one batch first.")
        for buffer in filter(is_lazy, module.buffers()):  # A lazy buffer cannot copy itself.
            memo.setdefault(id(buffer), kind(device=buffer.device, dtype=buffer.dtype))
    return copy.deepcopy(list(modules), memo)


@torch.no_grad()
def shuffle(module: nn.Module, skip: Iterable[int] = ()) -> None:
    """Permute each trainable weight along its axes, which keeps its scale, its zeros and its orthogonality."""
    skipped = set(skip)
    stacked = {
        id(parameter)
        for layer in module.modules()
        if isinstance(layer, MultiAgentNetBase) and not layer.share_params
        for parameter in layer.parameters()
    }
    for layer in module.modules():
        gates = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}.get(type(layer), 1)
        for parameter in layer.parameters(recurse=False):
            if id(parameter) in skipped or is_lazy(parameter) or not parameter.requires_grad:
                continue
            skipped.add(id(parameter))
            # Each agent's weights and each gate's stay their own.
            blocks = len(parameter) if id(parameter) in stacked else gates
            for block in parameter.chunk(blocks) if parameter.ndim else ():
                original = block.clone()
                for _ in range(8):  # A small tensor may come out as it was.
                    for dim, size in enumerate(block.shape):
                        block.copy_(block.index_select(dim, torch.randperm(size, device=block.device)))
                    if not torch.equal(block, original):
                        break


@torch.no_grad()
def fill_unbuilt(source: nn.Module, follower: nn.Module) -> set[int]:
    """Give the lazy tensors of ``follower`` the values of their built sources. Return the ids of the others."""
    untouched = set()
    for mine, theirs in zip(slots(follower), slots(source), strict=True):
        tensor, original = tensor_at(mine), tensor_at(theirs)
        if is_lazy(tensor) and not is_lazy(original):
            tensor.materialize(original.shape, original.device, original.dtype)
            tensor.copy_(original)
        elif not is_lazy(original) and tensor.shape != original.shape:
            tensor.data = original.detach().clone()  # A lazy MultiAgentMLP is copied as an empty one.
        else:
            untouched.add(id(tensor))
    return untouched
