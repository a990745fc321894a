"""Gives the targets the weights that are loaded between the making of a learner and its first step."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rlcore.core.network_set import target_networks
from rlcore.internals import version_of
from rlcore.networks.weights.slots import Slot, tensor_at


class UnstartedTargets:
    """The targets that equal their networks, and so have no values of their own to lose."""

    def __init__(self, loss: nn.Module) -> None:
        pairs = [pair for network in target_networks(loss) for pair in network.members.target_slots()]
        self._pairs: list[tuple[Slot, Tensor, int]] = []
        for source, slot in pairs:
            target = tensor_at(slot)
            if target.layout is torch.strided and torch.equal(tensor_at(source), target):
                self._pairs.append((source, target, version_of(target)))

    def catch_up(self) -> None:
        """Copy the networks into those that nothing has written since. Later calls do nothing."""
        while self._pairs:
            (owner, kind, name), target, version = self._pairs.pop()
            source = dict(getattr(owner, kind).items()).get(name)  # A scripted module's holder is no dict.
            if source is not None and source.shape == target.shape and version_of(target) == version:
                target.detach().copy_(source.detach())

    def __getstate__(self) -> dict[str, object]:
        self.catch_up()  # A copy's tensors count their changes anew.
        return {"_pairs": []}
