"""The members of a network: the user's modules, twins of the first, and their targets."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from torch.nn.utils.parametrize import ParametrizationList
from torchrl.modules import MultiAgentNetBase

from rlcore.batch.keys import Key
from rlcore.functional.shapes import InputError
from rlcore.internals import children
from rlcore.modules import NormalizedValueHead, Standardizer
from rlcore.networks.weights.mirrors import Mirroring, is_mirror, mend_copy, singular_vectors
from rlcore.networks.weights.slots import KINDS, Slot, is_unbuilt, paired, slots, tensor_at
from rlcore.networks.weights.structure import Structure

# A module to call, and the mirror whose tensors it computes with; ``None`` stands for its own.
Member = tuple[Any, nn.Module | None]
# For each recurrent layer, its state keys that another one writes. An estimator beside the loss must know them too.
NOT_ITS_OWN: weakref.WeakKeyDictionary[nn.Module, set[Key]] = weakref.WeakKeyDictionary()
_GATES: dict[type, int] = {nn.LSTM: 4, nn.LSTMCell: 4, nn.GRU: 3, nn.GRUCell: 3}
_FROZEN_APART = (
    "requires_grad of an ensemble's further member was set back to that of the critic which it copies. To freeze "
    "members one by one, pass a list of critics."
)


class UnlistedModules(nn.ModuleList):
    """Modules that are saved, moved and put in train mode with their owner, but are not among its parameters."""

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, self


@dataclass
class _Copy:
    """A twin's parameter, the user's that it stands for, and whether both learnt at the last look."""

    own: Tensor
    original: Tensor
    learns: bool


class _Others(nn.ModuleList):
    """The members after the first. Whoever looks at them finds the twins frozen just where the first module is."""

    def __init__(self, modules: Sequence[nn.Module] = ()) -> None:
        self.copies: list[_Copy] = []
        super().__init__(modules)

    def freeze_alike(self) -> None:
        if torch.compiler.is_compiling():
            return
        if not [one for one in self.copies if not one.own.requires_grad == one.original.requires_grad == one.learns]:
            return
        was_frozen = not any(one.learns for one in self.copies)
        for one in self.copies:
            learns = one.original.requires_grad
            if one.own.requires_grad != learns:
                if one.learns == learns:
                    warnings.warn(_FROZEN_APART, stacklevel=2)
                one.own.requires_grad = learns
            one.learns = learns
        # Twins of a critic that was frozen whole are equal to it, and would stay so.
        if was_frozen and not any(is_lazy(one.own) or not torch.equal(one.own, one.original) for one in self.copies):
            for twin in super().__iter__():
                _shuffle(twin, {id(one.own) for one in self.copies})

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        self.freeze_alike()
        yield from super().named_modules(*args, **kwargs)

    def __getitem__(self, index: Any) -> Any:
        self.freeze_alike()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[nn.Module]:
        self.freeze_alike()
        return super().__iter__()


class Members:
    """Keeps twins and targets in step with the user's modules, whatever is done to those.

    Args:
        given: the user's modules.
        count: how many members there are. Twins of the first module make up the number.
        earlier: the networks with which twins go on sharing whatever the first module shares.

    Attributes:
        others: the members after the first.
        targets: a target for each member, or ``None``.
        trained, followed: each member, and each member with its target's tensors.
        mode: the mode that the loss last gave the targets. One that differs from it was set on its own.
        has_loaded_targets: whether the user gave the targets values, which a new updater must leave.
        own_targets: the names of the module's child that is trained and of the one that follows it, if it has such.
    """

    own_targets: tuple[str, str] | None = None
    has_loaded_targets = False

    def __init__(self, given: Sequence[nn.Module], count: int, target: bool, earlier: Sequence[Members] = ()) -> None:
        if len(set(given)) < len(given):
            raise InputError("the ensemble has the same module twice. Pass it once, and the loss makes its twins.")
        self.first = given[0]
        self.count = count
        self.earlier = list(earlier)
        self.others = _Others(given[1:])
        self.targets = UnlistedModules() if target else None
        self.trained: list[Member] = []
        self.followed: list[Member] = []
        self.mode = self.first.training
        self.unbuilt = False
        self._structure: Structure | None = None
        self._tied: list[Tensor] = []
        self._sources: list[tuple[Tensor, Tensor]] = []  # Each parameter of a target, and the one that it follows.
        self.renew()

    def __getstate__(self) -> dict[str, Any]:
        noted = [(one, NOT_ITS_OWN[one]) for module in self.modules for one in module.modules() if one in NOT_ITS_OWN]
        return {**self.__dict__, "_structure": None, "_not_their_own": noted}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        NOT_ITS_OWN.update(self.__dict__.pop("_not_their_own", ()))
        with contextlib.suppress(AttributeError):  # A module that refers to its loss may not be restored yet.
            for module in self.modules:
                mend_copy(module)

    @property
    def modules(self) -> list[Any]:
        """The user's modules."""
        return [module for module, store in self.trained if store is None]

    @property
    def holders(self) -> list[Any]:
        """The module that holds each member's tensors."""
        return [self.first, *self.others]

    def is_current(self) -> bool:
        """Say whether twins and targets still fit the user's modules. Freezing needs no renewal, and is passed on."""
        if self.count == 1:
            return self._structure is not None and self._structure.is_current([self.first])
        self.others.freeze_alike()
        return self._structure is not None and self._structure.is_current(self._watched())

    def _watched(self) -> list[nn.Module]:
        return [self.first, *[other for other in children(self.others).values() if not is_mirror(other)]]

    @torch.no_grad()
    def renew(self) -> None:
        """Fit twins and targets to the user's modules. A tensor whose place and shape remain keeps its values."""
        first = self.first
        stacks = [layer for layer in first.modules() if isinstance(layer, MultiAgentNetBase) and not layer.share_params]
        if (self.targets is not None or len(self.others) < self.count - 1) and any(map(is_unbuilt, stacks)):
            raise InputError("a lazy network with weights for each agent cannot be copied. Call it on one batch first.")
        tied = [p for other in self.earlier for module in other.modules for p in module.parameters()]
        self.others.freeze_alike()
        self.others.copies = []
        for index in range(self.count - 1):
            old = self.others[index] if index < len(self.others) else None
            if old is None:
                self.others.append(self._twin(tied, None))
            elif is_mirror(old):
                self.others[index] = self._twin(tied, old)
        self._tied = tied
        self.trained = [(first, None), *[(first, one) if is_mirror(one) else (one, None) for one in self.others]]
        if self.targets is not None:
            sources = {id(kept): source for kept, source in self._sources}
            self._sources = []
            mirror, olds = (
                Mirroring(partial(self._for_target, sources), forgets_replaced=True),
                [*self.targets, *[None] * self.count],
            )
            made = [
                mirror(module, module if store is None else store, old)
                for (module, store), old in zip(self.trained, olds, strict=False)
            ]
            for target in made:
                target.register_load_state_dict_pre_hook(self._note_loading)
            del self.targets[:]
            self.targets.extend(made)
            self.followed = [(module, target) for (module, _), target in zip(self.trained, made, strict=True)]
        elif self.own_targets is not None:
            self.followed = list(self.trained)
        self.unbuilt = any(map(is_unbuilt, self.modules))
        self._structure = Structure(self._watched())

    def _for_target(self, sources: dict[int, Tensor], tensor: Tensor, kept: Tensor | None) -> Tensor:
        """Return a target's tensor. It starts anew where the user has put in another parameter."""
        made = _following(tensor, kept if sources.get(id(kept), tensor) is tensor else None, False)
        self._sources += [(made, tensor)] if isinstance(tensor, nn.Parameter) else []
        return made

    def _note_loading(self, _: nn.Module, state: dict[str, Tensor], prefix: str, *__: object) -> None:
        self.has_loaded_targets = self.has_loaded_targets or any(key.startswith(prefix) for key in state)

    @torch.no_grad()
    def warm_start(self) -> None:
        """Copy the first module into its twins, and each member into its target."""
        for _, twin in self.trained:
            for source, copy in [pair for pair in paired(self.first, twin) if pair[1] is not None]:
                for kind in KINDS:
                    for name, tensor in getattr(copy, kind).items():
                        if tensor is not None and not is_lazy(tensor):
                            tensor.copy_(tensor_at((source, kind, name)))
        for source_slot, target_slot in self.target_slots() if self.followed else ():
            tensor_at(target_slot).copy_(tensor_at(source_slot))

    def _twin(self, tied: list[Tensor], old: nn.Module | None) -> nn.Module:
        shared, was_shared = {id(p) for p in tied}, {id(p) for p in self._tied}
        fresh: set[int] = set()

        def make(tensor: Tensor, kept: Tensor | None) -> Tensor:
            if id(tensor) in shared:
                return tensor
            kept = None if id(kept) in was_shared else kept
            is_new = kept is None or is_lazy(kept) or is_lazy(tensor) or kept.shape != tensor.shape
            made = _following(tensor, kept, tensor.requires_grad)
            if isinstance(made, nn.Parameter):
                made.requires_grad = tensor.requires_grad
                self.others.copies.append(_Copy(made, tensor, tensor.requires_grad))
            fresh.update([id(made)] if is_new else [])
            return made

        def is_tied(layer: nn.Module) -> bool:  # A shared layer keeps its buffers shared too.
            return layer is not self.first and any(layer is part for part in shared_layers)

        shared_layers = [part for other in self.earlier for module in other.modules for part in module.modules()]
        # The statistics of the inputs are the user's to update, and so the same in all twins. A head's are its own.
        of_heads = [layer.statistics for layer in self.first.modules() if isinstance(layer, NormalizedValueHead)]
        shared_layers += [x for x in self.first.modules() if isinstance(x, Standardizer) and x not in of_heads]
        twin = Mirroring(make, is_tied)(self.first, self.first, old)
        _shuffle(twin, fresh)
        return twin

    def holds_targets(self, source: str, target: str) -> None:
        """Name two ``TensorDictParams`` of the module, of which updaters are to move the second towards the first."""
        self.own_targets = source, target
        self.renew()

    def target_slots(self) -> list[tuple[Slot, Slot]]:
        """Return the slot of each trained tensor and of its target. One that several targets share is there once."""
        if self.own_targets is not None:
            trained, following = (getattr(self.first, name) for name in self.own_targets)
            sources = {slot[2]: slot for slot in slots(trained)}
            return [(sources[slot[2]], slot) for slot in slots(following)]
        found = {}
        for holder, (_, target) in zip(self.holders, self.followed, strict=True):
            for source, follower in paired(holder, target):
                for kind in KINDS if follower is not None else ():
                    for name, tensor in getattr(follower, kind).items():
                        if follower is not None and tensor is not None and not is_lazy(tensor):
                            found[id(tensor)] = ((source, kind, name), (follower, kind, name))
        return list(found.values())


def _following(tensor: Tensor, kept: Tensor | None, learns: bool) -> Tensor:
    """Return a tensor of the shape, dtype and device of ``tensor``: ``kept`` where it can be, else a copy."""
    is_parameter = isinstance(tensor, nn.Parameter)
    if is_lazy(tensor):
        if kept is not None:  # It may have been loaded already.
            return kept
        kind: Any = UninitializedParameter if is_parameter else UninitializedBuffer
        lazy: Tensor = kind(requires_grad=learns, device=tensor.device, dtype=tensor.dtype)
        return lazy
    if kept is not None and is_lazy(kept):  # An optimiser may hold it, so it stays the same object.
        kept.materialize(tensor.shape, tensor.device, tensor.dtype)
        return kept.copy_(tensor)
    if kept is None or kept.shape != tensor.shape:
        values = tensor.detach().clone()
    elif kept.dtype == tensor.dtype and kept.device == tensor.device:
        return kept
    else:
        values = kept.detach().to(tensor.device, tensor.dtype)
        if type(values) is type(kept.data):
            kept.data = values
            kept.grad = None
            return kept
    return nn.Parameter(values, learns) if is_parameter else values


@torch.no_grad()
def _shuffle(module: nn.Module, chosen: set[int]) -> None:
    """Permute some trainable weights along their axes, which keeps their scale, zeros and orthogonality."""
    stacked = {
        id(parameter)
        for layer in module.modules()
        if isinstance(layer, MultiAgentNetBase) and not layer.share_params
        for parameter in layer.parameters()
    }
    for layer in [one for one in module.modules() if not _is_orthogonal(one)]:
        for parameter in layer.parameters(recurse=False):
            if id(parameter) not in chosen or is_lazy(parameter) or not parameter.requires_grad:
                continue
            chosen.remove(id(parameter))
            # Each agent's weights and each gate's stay their own.
            blocks = len(parameter) if id(parameter) in stacked else _GATES.get(type(layer), 1)
            values = parameter.detach().cpu() if not parameter.is_meta or type(parameter) is not nn.Parameter else None
            for block in values.chunk(blocks) if values is not None and parameter.ndim else ():
                original = block.clone()
                for _ in range(8):  # A small tensor may come out as it was.
                    for dim, size in enumerate(block.shape):
                        block.copy_(block.index_select(dim, torch.randperm(size)))
                    if not torch.equal(block, original):
                        break
            if values is not None and not parameter.is_cpu:
                parameter.copy_(values)
            _fit_singular_vectors(layer, parameter)


def _is_orthogonal(layer: nn.Module) -> bool:
    """Say whether a layer holds the reflectors of an orthogonal weight, whose places have a meaning."""
    return isinstance(layer, ParametrizationList) and any(hasattr(one, "orthogonal_map") for one in layer)


def _fit_singular_vectors(layer: nn.Module, weight: Tensor) -> None:
    """A spectral norm estimates them for its weight. In eval mode it would go on using those of the unshuffled one."""
    for dim, left, right in singular_vectors(layer, weight):
        u, _, v = torch.linalg.svd(weight.cpu().float().movedim(dim, 0).flatten(1), full_matrices=False)
        left.copy_(u[:, 0])
        right.copy_(v[0])
