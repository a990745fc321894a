"""TorchRL's own classes: passing the type checks of its trainers, and knowing its names."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder

import torchrl.objectives as peer
import torchrl.objectives.multiagent as peer_multiagent
import torchrl.objectives.value as peer_value
from tensordict.nn import TensorDictModuleBase


def register_loss(cls: type) -> None:
    """Make ``isinstance(loss, torchrl.objectives.LossModule)`` true, with no inheritance."""
    peer.LossModule.register(cls)


class UpdaterType(peer.TargetNetUpdater):  # type: ignore[misc]
    """TorchRL's updater type, which has no registration. rlcore's updater overrides all that it does."""

    def __init__(self) -> None:
        pass


def is_peer_estimator(value: object) -> bool:
    """Say whether ``value`` is one of TorchRL's estimators, or such a class."""
    return issubclass(value if isinstance(value, type) else type(value), peer_value.ValueEstimatorBase)


def private_methods_of_twin(cls: type) -> set[str]:
    """Return the private methods and properties of the TorchRL classes that are named as the class's parents are."""
    twins = [getattr(module, base.__name__, None) for base in cls.__mro__[1:] for module in _MODULES]
    return {
        name
        for twin in twins
        if isinstance(twin, type)
        for name in set(dir(twin)) - set(dir(TensorDictModuleBase))
        if name.startswith("_") and not name.startswith("__") and _is_code(inspect.getattr_static(twin, name))
    }


def _is_code(member: object) -> bool:
    return inspect.isfunction(member) or isinstance(member, property | staticmethod | classmethod)


_MODULES = (peer, peer_multiagent, peer_value)


def _advice(name: str) -> str:
    return f"rlcore has no {name}. Import it from torchrl.objectives: the two libraries can be used side by side."


def missing_name(module: str, name: str) -> AttributeError:
    """Return the error for a name that ``module`` lacks, which says so if TorchRL has it."""
    return AttributeError(_advice(name) if name in peer.__all__ else f"module {module!r} has no attribute {name!r}")


class _LeftOut(MetaPathFinder):
    """``from package import name`` drops that error's message, and then looks for a module of that name."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> None:
        package, _, name = fullname.rpartition(".")
        if package == self.package and name in peer.__all__:
            raise ImportError(_advice(name))


def explain_failed_imports(package: str) -> None:
    """Make importing one of TorchRL's names that ``package`` lacks say where it is."""
    sys.meta_path.append(_LeftOut(package))
