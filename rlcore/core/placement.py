"""Keeps what a loss has of its own on the device of its networks, with no ``.to()``."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import CoefficientSet
from rlcore.internals import buffers_of, convert_tensors


class Placement:
    """Moves a module's coefficients, its other tensors such as ``log_alpha``, and accessories such as a normaliser.

    Args:
        networks: returns the user's modules, which stay where the user put them.

    Attributes:
        follower: the placement of the module's estimator.
    """

    def __init__(
        self, owner: nn.Module, coefficients: CoefficientSet, networks: Callable[[], Sequence[nn.Module]]
    ) -> None:
        self._owner = owner
        self._coefficients = coefficients
        self._networks = networks
        self._has_weights = False
        self.follower: Placement | None = None

    @property
    def device(self) -> torch.device:
        """Where the module computes."""
        return self._coefficients.device

    def lead(self, follower: Placement) -> None:
        """Take another module along, from now on."""
        self.follower = follower
        follower.move_to(self.device, self._coefficients.dtype)

    def follow_weights(self) -> None:
        """Go where the networks' weights are."""
        like = next((p for module in self._networks() for p in module.parameters() if p.is_floating_point()), None)
        self._has_weights = like is not None
        if like is not None:
            self.move_to(like.device, like.dtype)

    def follow_data(self, step: Transitions) -> None:
        """Go where the batch is, if there are no weights to follow."""
        if self._has_weights or torch.compiler.is_compiling():
            return
        found = step.entries.peek("reward", ahead=True)
        like = None if found is None else found[1]
        self.move_to(*((like.device, like.dtype) if isinstance(like, Tensor) else (step.entries.device, torch.float32)))

    def move_to(self, device: torch.device, dtype: torch.dtype) -> None:
        """Go where tensors of this kind are."""
        if self.follower is not None:
            self.follower.move_to(device, dtype)
        if self._coefficients.move_to(device, dtype):
            convert_tensors(self._owner, lambda x: x if x.device == device else x.to(device), recurse=False)
            for child in filter(self._is_accessory, self._owner.children()):
                child.to(device)

    def _is_accessory(self, module: nn.Module) -> bool:
        is_placed = isinstance(module, nn.ModuleList | nn.ModuleDict) or "tensor_placement" in vars(module)
        return not is_placed and not any(module is network for network in self._networks())

    def welcome(self, value: object) -> None:
        """Bring along an accessory that was assigned after the move."""
        is_far = self.device.type != "cpu" and isinstance(value, nn.Module) and self._is_accessory(value)
        if is_far and isinstance(value, nn.Module) and any(x.is_cpu for x in (*value.parameters(), *value.buffers())):
            value.to(self.device)

    def convert(self, function: Callable[[Tensor], Tensor], recurse: bool) -> None:
        """Do the work of ``.to()``, in which the coefficients keep their precision."""
        buffers = buffers_of(self._owner)
        held = {name: buffers[name] for name in self._coefficients.names}
        buffers.update(dict.fromkeys(held))
        try:
            convert_tensors(self._owner, function, recurse)
        finally:
            buffers.update(held)
        like = function(torch.empty(0, dtype=torch.float32, device=self.device))
        self.move_to(like.device, like.dtype)
