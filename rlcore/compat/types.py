"""TorchRL's own classes: passing the type checks of its trainers, and telling them from rlcore's."""

from __future__ import annotations

import inspect

import torchrl.objectives as peer
import torchrl.objectives.value as peer_value
from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlcore.compat.originals import original
from rlcore.networks.weights.slots import Slot, slots, tensor_at

_PeerEstimator, _PeerUpdater = peer_value.ValueEstimatorBase, peer.TargetNetUpdater  # As they are before any patch.


def register_loss(cls: type) -> None:
    """Make ``isinstance(loss, torchrl.objectives.LossModule)`` true, with no inheritance."""
    peer.LossModule.register(cls)


class UpdaterType(peer.TargetNetUpdater):  # type: ignore[misc]
    """TorchRL's updater type, which has no registration. rlcore's updater overrides all that it does."""

    def __init__(self) -> None:
        pass


def is_peer_estimator(value: object) -> bool:
    """Say whether ``value`` is one of TorchRL's estimators, or such a class."""
    return issubclass(value if isinstance(value, type) else type(value), _PeerEstimator)


def is_peer_member(member: object) -> bool:
    """Say whether this is a member of TorchRL's ``ValueEstimators``."""
    return isinstance(member, peer.ValueEstimators)


def is_peer_loss(value: object) -> bool:
    """Say whether ``value`` inherits TorchRL's ``LossModule``, as opposed to being registered with it."""
    return peer.LossModule in type(value).__mro__


def is_in_peer_style(loss: object) -> bool:
    """Say whether a loss is TorchRL's, or like those has a ``forward`` of its own in place of ``compute``."""
    return is_peer_loss(loss) or sum("compute" in vars(base) for base in type(loss).__mro__) < 2


def peer_target_slots(loss: nn.Module) -> list[tuple[Slot, Slot]]:
    """Return the weights of one of TorchRL's losses that its own updaters would move, each with its target."""
    _PeerUpdater(loss)  # It checks the loss, and tells it that it has an updater.
    pairs = []
    for name, holder in loss.named_children():
        if name.startswith("target_") and name.endswith("_params"):
            sources = {slot[2]: slot for slot in slots(getattr(loss, name.removeprefix("target_")))}
            pairs += [(sources[slot[2]], slot) for slot in slots(holder)]
    return [(source, target) for source, target in pairs if tensor_at(source).requires_grad]


def private_methods_of_twin(cls: type) -> set[str]:
    """Return the private methods and properties of the TorchRL classes that are named as the class's parents are."""
    twins = [original(base.__name__) for base in cls.__mro__[1:] if base.__module__.startswith("rlcore.")]
    return {
        name
        for twin in twins
        if isinstance(twin, type)
        for name in set(dir(twin)) - set(dir(TensorDictModuleBase))
        if name.startswith("_") and not name.startswith("__") and _is_code(inspect.getattr_static(twin, name))
    }


def _is_code(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | staticmethod | classmethod)
