"""Moves target networks towards the networks that are trained."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from rlcore.compat.types import UpdaterType
from rlcore.networks.copies import Slot, slots, tensor_at
from rlcore.objectives.owner import NetworkOwner


def _place(slot: Slot) -> tuple[Any, str]:
    owner, name = slot
    return owner._parameters if name in owner._parameters else owner._buffers, name


class TargetNetUpdater(UpdaterType):
    """The base of updaters. Creating one copies the networks into their targets.

    Parameters and buffers both follow. A subclass writes ``_step(source, target)`` for one tensor.
    """

    def __init__(self, loss_module: Any) -> None:
        super().__init__()
        name = type(self).__name__
        loss = loss_module.module if isinstance(loss_module, DistributedDataParallel) else loss_module
        loss = getattr(loss, "_orig_mod", loss)
        if not isinstance(loss, NetworkOwner):
            raise TypeError(f"{name}: {type(loss).__name__} is not an rlcore loss. Use its own library's updater.")
        self.loss_module = loss
        self._networks = loss._target_networks()
        if not self._networks:
            raise ValueError(
                f"{name}: {type(loss).__name__} has no target network. Turn on one of its delay_* options."
            )
        self._places: list[tuple[Any, ...]] | None = None
        for owner in loss.modules():
            if isinstance(owner, NetworkOwner):
                owner._updater = self
        self.init_()

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the sources and the targets. A tensor that several targets share is there once."""
        places = self._places
        if places is None:
            found = {}
            for network in self._networks:
                network.build()
                for member, copy in zip(network.members, network.targets or (), strict=True):
                    for source, target in zip(slots(member), slots(copy), strict=True):
                        if not torch.nn.parameter.is_lazy(tensor_at(source)):
                            found[id(tensor_at(target))] = (*_place(source), *_place(target))
            places = list(found.values())
            self._places = None if any(network.unbuilt for network in self._networks) else places
        return [place[0][place[1]] for place in places], [place[2][place[3]] for place in places]

    @torch.no_grad()
    def init_(self) -> None:
        """Make the targets equal to the networks."""
        sources, targets = self._tensors()
        if targets:
            torch._foreach_copy_(targets, sources)

    @torch.no_grad()
    def step(self) -> None:
        """Move the targets; call it after each optimiser step."""
        for source, target in zip(*self._tensors(), strict=True):
            self._step(source, target)

    def _step(self, p_source: Tensor, p_target: Tensor) -> None:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Return the updater's own state. The targets are in the loss's."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what ``state_dict`` returned."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.loss_module).__name__})"


class SoftUpdate(TargetNetUpdater):
    """Polyak averaging: ``target += tau (network - target)`` (Lillicrap et al., 2015). ``eps`` is ``1 - tau``.

    Integer buffers are copied.

    >>> from rlcore import toy
    >>> from rlcore.objectives import DQNLoss
    >>> SoftUpdate(DQNLoss(toy.q_network()), tau=0.005).step()
    """

    def __init__(self, loss_module: Any, *, eps: float | None = None, tau: float | None = None) -> None:
        given = [value for value in (eps, tau) if value is not None]
        if len(given) != 1 or not 0 <= given[0] <= 1:
            raise ValueError(f"SoftUpdate: eps is {eps} and tau is {tau}. Pass one of them, in [0, 1].")
        self.eps = given[0] if tau is None else 1 - tau
        super().__init__(loss_module)

    def step(self) -> None:
        """Move the targets; call it after each optimiser step."""
        sources, targets = self._tensors()
        with torch.no_grad():
            real = [target.is_floating_point() for target in targets]
            if not all(real):
                for source, target, averaged in zip(sources, targets, real, strict=True):
                    if not averaged:
                        target.copy_(source)
                sources, targets = ([x for x, keep in zip(xs, real, strict=True) if keep] for xs in (sources, targets))
            if targets:
                torch._foreach_lerp_(targets, sources, 1 - self.eps)

    def state_dict(self) -> dict[str, Any]:
        return {"eps": float(self.eps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.eps = state_dict.get("eps", self.eps)


class HardUpdate(TargetNetUpdater):
    """Copies the networks into their targets once in ``value_network_update_interval`` steps (Mnih et al., 2015).

    >>> from rlcore import toy
    >>> from rlcore.objectives import DQNLoss
    >>> HardUpdate(DQNLoss(toy.q_network()), value_network_update_interval=500).step()
    """

    def __init__(self, loss_module: Any, *, value_network_update_interval: float = 1000) -> None:
        super().__init__(loss_module)
        self.value_network_update_interval = value_network_update_interval
        self.counter = 0

    def step(self) -> None:
        """Count a step, and copy if one is due."""
        self.counter += 1
        if self.counter >= self.value_network_update_interval:
            self.counter = 0
            self.init_()

    def state_dict(self) -> dict[str, Any]:
        return {"counter": self.counter, "interval": self.value_network_update_interval}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.counter = state_dict["counter"]
        self.value_network_update_interval = state_dict.get("interval", self.value_network_update_interval)


class UpdaterGroup(TargetNetUpdater):
    """The updaters of a combined loss's parts, as one."""

    def __init__(self, updaters: list[TargetNetUpdater]) -> None:
        self.updaters, self.loss_module = updaters, updaters[0].loss_module

    def step(self) -> None:
        """Step each updater."""
        for updater in self.updaters:
            updater.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [updater.state_dict() for updater in self.updaters]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for updater, state in zip(self.updaters, state_dict["parts"], strict=True):
            updater.load_state_dict(state)
