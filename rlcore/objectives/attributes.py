"""Where each attribute of a loss is kept, so that an assignment takes effect or is refused."""

from __future__ import annotations

from torch import nn

from rlcore.compat import members, views
from rlcore.core.protocol import Loss, as_module
from rlcore.objectives.value.link import EstimatorLink

_NOTHING = object()


class Attributes:
    """Reads and assigns coefficients, the estimator's factors, networks, and TorchRL's views of those.

    Attributes:
        fixed: the attributes that must keep their value, each with the advice for who tries another.
    """

    def __init__(self, loss: Loss, link: EstimatorLink) -> None:
        self._loss, self._link = loss, link
        self.fixed: dict[str, str] = {}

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
        loss, networks = self._loss, self._loss.network_set
        newer = members.OLDER_SPELLINGS.get(name, name)
        name = newer if newer in loss.coefficient_set.names else name
        viewed = views.viewed(name, networks.by_name)
        if name in self.fixed:
            self._refuse_another(name, value)
        elif viewed is not None:
            loss.sync_networks()
            views.assign_to_view(networks.by_name[viewed[0]], viewed[1], name, value)
        elif name in networks.by_name or (name in networks.absent and value is not None):
            networks.replace(name, value)
            self._link.supply_networks()
        elif self._link.keeps(name):
            self._link.assign(name, value)
        elif not loss.coefficient_set.take(name, value):
            # nn.Module would file a module away, past the property.
            assign = object.__setattr__ if name == "value_estimator" else nn.Module.__setattr__
            assign(as_module(loss), name, value)  # type: ignore[arg-type]
            loss.placement.welcome(value)

    def _refuse_another(self, name: str, value: object) -> None:
        present = getattr(self._loss, name, _NOTHING)
        if not (present is value or (isinstance(value, str | int | float) and present == value)):
            raise AttributeError(
                f"{type(self._loss).__name__}: assigning {name} would have no effect. {self.fixed[name]}"
            )
