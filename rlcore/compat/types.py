"""Makes rlcore's classes pass the type checks of TorchRL's trainers."""

from __future__ import annotations

import dis
from types import FrameType
from typing import Any

import torchrl.objectives as peer
import torchrl.objectives.value as peer_value


def register_loss(cls: type) -> None:
    """Make ``isinstance(loss, torchrl.objectives.LossModule)`` true, with no inheritance."""
    peer.LossModule.register(cls)


class UpdaterType(peer.TargetNetUpdater):  # type: ignore[misc]
    """TorchRL's updater type, which has no registration. rlcore's updater overrides all that it does."""

    def __init__(self) -> None:
        pass


def is_peer_estimator(value: Any) -> bool:
    """Say whether ``value`` is one of TorchRL's estimators, or such a class."""
    return issubclass(value if isinstance(value, type) else type(value), peer_value.ValueEstimatorBase)


def missing_name(module: str, name: str, asker: FrameType) -> Exception:
    """Return the error for a name that ``module`` lacks, which says so if TorchRL has it."""
    if name not in peer.__all__:
        return AttributeError(f"module {module!r} has no attribute {name!r}")
    # hasattr needs an AttributeError, and `from ... import` would replace that error's message with its own.
    importing = asker.f_code.co_code[asker.f_lasti] == dis.opmap["IMPORT_FROM"]
    message = f"rlcore has no {name}. Import it from torchrl.objectives: the two libraries can be used side by side."
    return ImportError(message) if importing else AttributeError(message)
