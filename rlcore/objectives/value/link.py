"""Ties an estimator to the loss that holds it: keys, masks, device, networks and discount."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import nn

from rlcore.compat.types import is_in_peer_style
from rlcore.core.coefficients import FACTORS
from rlcore.core.protocol import Loss, as_module
from rlcore.functional.shapes import InputError
from rlcore.internals import buffers_of, children, parameters_of
from rlcore.networks.policy import policy_keys
from rlcore.objectives.value import registry
from rlcore.objectives.value.base import ValueEstimatorBase

_LEARNT = {"state": "V(s)", "action": "Q(s, a)"}


class EstimatorLink:
    """Keeps a loss's estimator in step with it.

    Args:
        critic: returns the module that gives the estimator its values.

    Attributes:
        estimator: the estimator, or ``None``.
        is_default: whether nobody has chosen it.
        is_provisional: whether the loss must still be asked for its default one, as TorchRL does on first use.
    """

    def __init__(self, loss: Loss, critic: Callable[[], nn.Module | None]) -> None:
        self._loss = loss
        self._critic = critic
        self.estimator: ValueEstimatorBase | None = None
        self.is_default = True
        self.is_provisional = False
        self._supplied: list[str] = []  # The estimator's networks that come from the loss.
        self._assigned: list[str] = []  # The factors that were assigned on the loss, and so outlast an estimator.

    def attach(
        self, choice: registry.EstimatorChoice | None, options: Mapping[str, object], supplies: bool = True
    ) -> ValueEstimatorBase:
        """Build an estimator, and put it in the place of the present one. It ``supplies`` networks that are unset."""
        loss, module = self._loss, as_module(self._loss)
        estimator = registry.build(choice, options)
        self.is_default = False
        self.is_provisional = False
        if estimator.learns not in (None, loss.learns):
            raise InputError(
                f"{type(loss).__name__}: {type(estimator).__name__} makes targets for "
                f"{_LEARNT[str(estimator.learns)]}, and this loss learns {_LEARNT[loss.learns]}. "
                "Use TD0, TD1, TDLambda or GAE."
                + (
                    f' If it learns those, give its class learns = "{estimator.learns}".'
                    if is_in_peer_style(loss)
                    else ""
                )
            )
        self._carry_factors(estimator, given=FACTORS if estimator is choice else list(options))
        children(module)["_value_estimator"] = self.estimator = estimator
        unset = [name for name in ("value_network", "actor_network") if getattr(estimator, name, 0) is None]
        self._supplied = unset if supplies else []
        estimator.training = module.training
        loss.batch_reader.lead([estimator.batch_reader])
        self.supply_networks()
        loss.tensor_placement.lead(estimator.tensor_placement)
        self.share_keys()
        return estimator

    def _carry_factors(self, estimator: ValueEstimatorBase, given: Sequence[str]) -> None:
        loss = self._loss
        if self.estimator is None and getattr(loss, "gamma", None) is not None:
            self._assigned.append("gamma")
        for name in self._assigned:
            value = getattr(loss, name, None)
            if value is not None and name not in given and name in estimator.coefficient_set.names:
                streams = self.estimator is not None and name in self.estimator.coefficient_set.for_each_stream
                setattr(estimator, name, value.tolist() if streams else value)
        vars(loss).pop("gamma", None)

    def settled(self) -> ValueEstimatorBase | None:
        """Return the estimator, after letting a subclass's ``make_value_estimator`` make the default one."""
        if self.is_provisional:
            self.is_provisional = False
            loss = as_module(self._loss)
            cast(Callable[[object], object], loss.make_value_estimator)(loss.default_value_estimator)
        return self.estimator

    def has_factor(self, name: str) -> bool:
        """Say whether the estimator has a ``gamma`` or an ``lmbda`` of this name."""
        estimator = self.settled() if name in FACTORS else None
        return estimator is not None and name in estimator.coefficient_set.names

    def keeps(self, name: str) -> bool:
        """Say whether an attribute of the loss is the estimator's alone. A loss may have one for other ends."""
        if not self.has_factor(name):
            return False
        loss = as_module(self._loss)
        is_shown = name == "gamma" and name in self._loss.coefficient_set.names
        return is_shown or not any(name in held for held in (vars(loss), buffers_of(loss), parameters_of(loss)))

    def assign(self, name: str, value: object) -> None:
        """Assign a factor that the estimator has. ``None`` leaves it as it is, as in TorchRL."""
        if value is not None:
            setattr(self.estimator, name, value)
            self._assigned += [] if name in self._assigned else [name]

    def share_keys(self, insist: Sequence[str] | None = None) -> None:
        """Give the estimator the loss's keys. Its own choices stay, except for the roles in ``insist``."""
        if self.estimator is not None:
            ours, theirs, value = self._loss.batch_reader.keys, self.estimator.batch_reader.keys, self._loss.value_role
            roles = list(ours) if insist is None else insist
            shared = {role: role for role in roles if role in theirs and role != "value"}
            theirs.follow(ours, {**shared, **({value: "value"} if value in roles else {})}, insist is not None)

    def supply_networks(self) -> None:
        """Give the estimator the networks that it was built without."""
        actor, role = self._loss.network_set.actor, "sample_log_prob"
        for name in self._supplied:
            assert self.estimator is not None
            module = self._critic() if name == "value_network" else None if actor is None else actor.module
            setattr(self.estimator, name, module)
            for own in [one for one in self._loss.network_set.by_name.values() if one.module is module]:
                self.estimator.held_networks[name].facts.suppliers = own.facts.suppliers
                if name == "value_network" and own.targets and self._loss.learns == "state":
                    self.estimator.delayed_critic = own
            keys = self.estimator.batch_reader.keys
            if name == "actor_network" and role not in self._loss.batch_reader.keys and role not in keys.chosen:
                keys.adopt(**{role: policy_keys(module, role).get(role, keys.defaults[role])})

    def sync_networks(self) -> None:
        """Let the estimator follow changes to the networks that it calls itself."""
        estimator = self.settled()
        if estimator is not None and (
            "value_network" not in self._supplied or "actor_network" in estimator.held_networks
        ):
            estimator.sync_networks()
