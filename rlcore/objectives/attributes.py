"""Where each attribute of a loss is kept, so that an assignment takes effect or is refused."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable
from typing import cast

from torch import Tensor, nn

from rlcore.compat import members, views
from rlcore.compat.own_code import is_named_in_code, own_classes
from rlcore.compat.types import is_in_peer_style
from rlcore.core.coefficients import FACTORS
from rlcore.core.protocol import Loss, as_module
from rlcore.internals import CHILDREN
from rlcore.objectives.value.base import ValueEstimatorBase
from rlcore.objectives.value.link import EstimatorLink
from rlcore.objectives.value.registry import EstimatorChoice

_NOTHING = object()


class Attributes:
    """Reads and assigns coefficients, the estimator's factors, networks, and TorchRL's views of those.

    Attributes:
        fixed: the attributes that must keep their value, each with the advice for who tries another.
        unused: the same for arguments that are no attributes. A subclass whose own code has one may store it.
    """

    def __init__(self, loss: Loss, link: EstimatorLink) -> None:
        self._loss = loss
        self._link = link
        self.fixed: dict[str, str] = {}
        self.unused: dict[str, str] = {}
        self._is_choosing = False

    def get(self, name: str) -> object:
        """Return an attribute that the loss does not have as a plain one."""
        loss = self._loss
        if self._link.keeps(name):
            return getattr(self._link.estimator, name)
        if name in loss.coefficient_set.names:
            return loss.coefficient_set.get(name)
        networks = loss.network_set
        if name in networks.absent:
            return None
        viewed = views.viewed(name, [*networks.by_name, *networks.absent]) if name.endswith("_params") else None
        if viewed is None:
            return members.member(as_module(loss), name)
        loss.sync_networks()
        return views.view_of(networks.by_name[viewed[0]], viewed[1]) if viewed[0] in networks.by_name else None

    def set(self, name: str, value: object) -> None:
        """Assign any attribute."""
        loss, networks, link = self._loss, self._loss.network_set, self._link
        newer = members.OLDER_SPELLINGS.get(name, name)
        name = newer if newer != name and hasattr(loss, newer) else name
        viewed = views.viewed(name, networks.by_name)
        if self._is_fixed(name, value):
            return
        if viewed is not None:
            loss.sync_networks()
            views.assign_to_view(networks.by_name[viewed[0]], viewed[1], name, value)
        elif name in networks.by_name or (name in networks.absent and value is not None):
            networks.replace(name, value)
            link.supply_networks()
        elif name == "value_estimator" and not (self._is_choosing or isinstance(value, nn.Module)):
            self._is_choosing = True  # A subclass's own method may assign it again.
            try:
                cast(Callable[[object], object], as_module(loss).make_value_estimator)(value)
            finally:
                self._is_choosing = False
        elif name == "value_estimator" or (name == "_value_estimator" and not self._is_foreign(value)):
            # In TorchRL's idiom, an estimator with no network reads the values that the loss stores in the batch.
            is_whole = name == "_value_estimator" and value is not None and is_in_peer_style(loss)
            choice = cast(EstimatorChoice, value or getattr(loss, "default_value_estimator", None))
            link.attach(choice, {}, supplies=not is_whole)
            vars(loss)["value_type"] = type(value) if value is link.estimator else value
        else:
            is_kept = link.keeps(name)
            if link.has_factor(name):
                link.assign(name, value)
            if not loss.coefficient_set.take(name, value) and not is_kept:
                self._refuse_misspelling(name, value)
                nn.Module.__setattr__(as_module(loss), name, value)  # type: ignore[arg-type]
                loss.tensor_placement.welcome(value)
            if name in loss.coefficient_set.switches:
                setattr(loss, loss.coefficient_set.switches.pop(name), True)
            link.is_provisional = link.is_provisional or (name == "default_value_estimator" and link.is_default)

    def _refuse_misspelling(self, name: str, value: object) -> None:
        """Refuse a new attribute that is nearly a coefficient's name, and that nothing would read."""
        loss = self._loss
        if not isinstance(value, int | float | Tensor) or name.startswith("_") or name in vars(loss):
            return
        estimator = self._link.estimator
        factors = [] if estimator is None else [one for one in FACTORS if one in estimator.coefficient_set.names]
        known = [*loss.coefficient_set.names, *factors]
        # A longer name, such as clip_epsilon_start, is the user's own.
        close = difflib.get_close_matches(
            name, [one for one in known if f"{one}_" not in name and f"_{one}" not in name], 1, 0.75
        )
        if close and name not in dir(loss) and not is_named_in_code(type(loss).__mro__, name):
            raise AttributeError(
                f"{type(loss).__name__} has no {name}, so assigning it would have no effect. Did you mean {close[0]!r}?"
            )

    def _is_foreign(self, estimator: object) -> bool:
        """A loss that computes its targets in TorchRL's way may hold one of TorchRL's estimators, or none."""
        return self._link.estimator is None and not isinstance(estimator, ValueEstimatorBase)

    def _is_fixed(self, name: str, value: object) -> bool:
        """Refuse an assignment that would have no effect. Say whether this one only repeats the present value."""
        if name in self.unused:
            said = f"{type(self._loss).__name__} does not read {name}. {self.unused[name]}"
            if not is_named_in_code(own_classes(type(self._loss)), name):
                raise AttributeError(said)
            warnings.warn(said, stacklevel=4)
        if name not in self.fixed:
            return False
        present = getattr(self._loss, name, _NOTHING)
        if present is value or (isinstance(value, str | int | float) and present == value):
            return True
        raise AttributeError(f"{type(self._loss).__name__}: assigning {name} would have no effect. {self.fixed[name]}")


class ClassGamma:
    """Stands for a ``gamma`` that a class gives as a plain number, which would hide the one in use."""

    def __init__(self, default: float) -> None:
        self._default = default

    def __get__(self, owner: nn.Module | None, kind: type | None = None) -> object:
        estimator = None if owner is None else vars(owner).get(CHILDREN, {}).get("_value_estimator")
        return getattr(estimator, "gamma", self._default)
