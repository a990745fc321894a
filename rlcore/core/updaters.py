"""Moves target networks towards the networks that are trained."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rlcore.compat.originals import restore_original
from rlcore.compat.types import UpdaterType, is_peer_loss, peer_target_slots
from rlcore.core.network_set import network_sets, target_networks
from rlcore.functional.shapes import check_unit_interval
from rlcore.internals import BUFFERS, UNCOMPILED, copy_all, lerp_all
from rlcore.modules import NormalizedValueHead, Standardizer
from rlcore.networks.weights.members import Member, Members
from rlcore.networks.weights.slots import Slot, tensor_at

Pace: TypeAlias = Literal["weight", "buffer", "copied"]
_HALF = (torch.float16, torch.bfloat16)


class TargetNetUpdater(UpdaterType):
    """The base of updaters. Creating one copies the networks into their targets, unless those were loaded.

    Parameters and buffers both follow. A subclass writes ``_step(source, target)`` for one tensor.

    Args:
        loss_module: the loss whose targets are moved.
    """

    def __init__(self, loss_module: nn.Module) -> None:
        super().__init__()
        name = type(self).__name__
        loss = loss_module.module if isinstance(loss_module, DistributedDataParallel) else loss_module
        loss = getattr(loss, UNCOMPILED, loss)
        is_peer = is_peer_loss(loss)
        if not (is_peer or hasattr(loss, "network_set")):
            raise TypeError(f"{name}: {type(loss).__name__} is not a loss. Pass one of rlcore's or of TorchRL's.")
        self.loss_module = loss
        self._networks = [] if is_peer else target_networks(loss)
        if not (is_peer or self._networks):
            raise ValueError(
                f"{name}: {type(loss).__name__} has no target network. Turn on one of its delay_* options."
            )
        self._sets = [] if is_peer else network_sets(loss)
        self._fitted: list[list[Member]] = []
        self._slots: list[tuple[Slot, Slot]] = peer_target_slots(loss) if is_peer else []
        for networks in self._sets:
            networks.updater = self
        if type(self).init_ is not TargetNetUpdater.init_ or not any(
            one.members.has_loaded_targets for one in self._networks
        ):
            self.init_()
        else:
            self._copy([one.members for one in self._networks if not one.members.has_loaded_targets])

    @torch.no_grad()
    def _copy(self, unloaded: list[Members]) -> None:
        for networks in self._sets:
            networks.refresh()
        for source, target in [pair for members in unloaded for pair in members.target_slots()]:
            tensor_at(target).copy_(tensor_at(source))

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the sources and the targets, parameters first. A tensor that several targets share is there once."""
        for networks in self._sets:
            networks.refresh()
        fitted = [network.members.followed for network in self._networks]
        if len(fitted) != len(self._fitted) or not all(map(operator.is_, fitted, self._fitted)):
            pairs = [pair for network in self._networks for pair in network.members.target_slots()]
            self._fitted = fitted
            self._slots = sorted(pairs, key=lambda pair: pair[1][1] == BUFFERS)
        return [tensor_at(source) for source, _ in self._slots], [tensor_at(target) for _, target in self._slots]

    @torch.no_grad()
    def init_(self) -> None:
        """Make the targets equal to the networks."""
        sources, targets = self._tensors()
        if targets:
            copy_all(targets, sources)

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

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_target_names" in state:
            restore_original(self, state)
        else:
            self.__dict__.update(state)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({type(self.loss_module).__name__})"


class SoftUpdate(TargetNetUpdater):
    """Polyak averaging: ``target += tau (network - target)`` (Lillicrap et al., 2015). ``eps`` is ``1 - tau``.

    Integer and sparse buffers are copied, and so are the running statistics of ``rlcore.modules``.
    Half-precision targets are averaged in float32, or small steps would round to nothing.

    >>> from rlcore import toy
    >>> from rlcore.objectives import DQNLoss
    >>> SoftUpdate(DQNLoss(toy.q_network()), tau=0.005).step()

    Args:
        loss_module: the loss whose targets are moved.
        eps: the share of the target that stays, in [0, 1]. Pass this or ``tau``.
        tau: the share of the network that enters the target, in [0, 1].
    """

    def __init__(self, loss_module: nn.Module, *, eps: float | None = None, tau: float | None = None) -> None:
        given = [value for value in (eps, tau) if value is not None]
        if len(given) != 1 or not 0 <= given[0] <= 1:
            raise ValueError(f"SoftUpdate: eps is {eps} and tau is {tau}. Pass one of them, in [0, 1].")
        self.eps = given[0] if tau is None else 1 - tau
        self._precise: dict[int, Tensor] = {}
        super().__init__(loss_module)

    @property
    def tau(self) -> float:
        """The share of the network that enters the target. It may be assigned, as ``eps`` may."""
        return 1 - self.eps

    @tau.setter
    def tau(self, tau: float) -> None:
        check_unit_interval(tau, "SoftUpdate: tau")
        self.eps = 1 - float(tau)

    @torch.no_grad()
    def step(self) -> None:
        """Move the targets; call it after each optimiser step."""
        sources, targets = self._tensors()
        tau, plain = 1 - self.eps, []
        for index, target in enumerate(targets):
            if target.layout is not torch.strided and self._slots[index][1][1] == BUFFERS:
                target.copy_(sources[index])
            elif target.dtype in _HALF:
                self._precise[index] = _averaged(self._before_rounding(index, target), sources[index].float(), tau)
                target.copy_(self._precise[index])
            elif (pace := self._pace(index, target)) == "copied":
                target.copy_(sources[index])
            elif pace == "buffer":
                target.copy_(_averaged(target, sources[index], tau))
            else:
                plain.append(index)
        if len(plain) < len(targets):
            sources, targets = [sources[index] for index in plain], [targets[index] for index in plain]
        if targets:
            lerp_all(targets, sources, tau)

    def _pace(self, index: int, target: Tensor) -> Pace:
        (owner, kind, _), (_, target_kind, _) = self._slots[index]
        # Weights are trained for the present statistics. An average that starts from 0 and 1 would suit none.
        is_statistic = kind == BUFFERS and isinstance(owner, Standardizer | NormalizedValueHead)
        if is_statistic or not (target.is_floating_point() or target.is_complex()):
            return "copied"
        return "buffer" if target_kind == BUFFERS else "weight"

    def pairs(self) -> list[tuple[Tensor, Tensor, Pace]] | None:
        """Return each source, its target and how it follows; ``None`` if ``average`` cannot move them all."""
        sources, targets = self._tensors()
        if any(target.dtype in _HALF or target.layout is not torch.strided for target in targets):
            return None
        paces = [self._pace(index, target) for index, target in enumerate(targets)]
        return list(zip(sources, targets, paces, strict=True))

    @staticmethod
    def average(source: Tensor, target: Tensor, pace: Pace, tau: Tensor) -> Tensor:
        """Return what ``step`` makes of one of the ``pairs``."""
        if pace == "copied":
            return source
        tau = tau.to(target.dtype)
        return _averaged(target, source, tau) if pace == "buffer" else target.lerp(source, tau)

    def _before_rounding(self, index: int, target: Tensor) -> Tensor:
        """Return a half-precision target in float32: as the last step left it, wherever it is unchanged since."""
        precise = self._precise.get(index)
        if precise is None or precise.shape != target.shape:
            return target.float()
        precise = precise.to(target.device)
        return torch.where(precise.to(target.dtype) == target, precise, target)

    def state_dict(self) -> dict[str, Any]:
        return {"eps": float(self.eps), **({"precise": dict(self._precise)} if self._precise else {})}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.eps = state_dict.get("eps", self.eps)
        self._precise = dict(state_dict.get("precise", {}))


def _averaged(target: Tensor, source: Tensor, tau: float | Tensor) -> Tensor:
    """A buffer may hold infinities, as an attention mask does, and has no average there."""
    return torch.where(target.isfinite() & source.isfinite(), target.lerp(source, tau), source)


class HardUpdate(TargetNetUpdater):
    """Copies the networks into their targets once in ``value_network_update_interval`` steps (Mnih et al., 2015).

    >>> from rlcore import toy
    >>> from rlcore.objectives import DQNLoss
    >>> HardUpdate(DQNLoss(toy.q_network()), value_network_update_interval=500).step()

    Args:
        loss_module: the loss whose targets are moved.
        value_network_update_interval: how many steps pass between copies.
    """

    def __init__(self, loss_module: nn.Module, *, value_network_update_interval: float = 1000) -> None:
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
        self.updaters = updaters
        self.loss_module = updaters[0].loss_module

    def step(self) -> None:
        """Step each updater."""
        for updater in self.updaters:
            updater.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [updater.state_dict() for updater in self.updaters]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for updater, state in zip(self.updaters, state_dict["parts"], strict=True):
            updater.load_state_dict(state)
