"""Estimators by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.compat.types import is_peer_estimator
from rlcore.objectives.value import advantages
from rlcore.objectives.value.base import ValueEstimatorBase

Kind = TypeVar("Kind", bound=type[ValueEstimatorBase])


class ValueEstimators(Enum):
    """The built-in estimators. Their names, in any case, and TorchRL's members of the same name work too."""

    TD0 = "TD0"
    TD1 = "TD1"
    TDLambda = "TDLambda"
    GAE = "GAE"
    MAGAE = "MAGAE"
    VTrace = "VTrace"
    Retrace = "Retrace"


_ONE_FACTOR = {"gamma": 0.99, "differentiable": True}
_TWO_FACTORS = {**_ONE_FACTOR, "lmbda": 0.95}
_REGISTRY: dict[str, tuple[type[ValueEstimatorBase], dict[str, Any]]] = {
    "td0": (advantages.TD0Estimator, _ONE_FACTOR),
    "td1": (advantages.TD1Estimator, _ONE_FACTOR),
    "tdlambda": (advantages.TDLambdaEstimator, _TWO_FACTORS),
    "gae": (advantages.GAE, _TWO_FACTORS),
    "magae": (advantages.MultiAgentGAE, _TWO_FACTORS),
    "vtrace": (advantages.VTrace, _ONE_FACTOR),
    "retrace": (advantages.Retrace, _ONE_FACTOR),
}


def _name(value_type: Any) -> str:
    if not isinstance(value_type, str | Enum):
        raise TypeError(
            f"the estimator is {value_type!r}. Pass a ValueEstimators member, a name, a class or an instance."
        )
    return (value_type.name if isinstance(value_type, Enum) else value_type).lower()


def _entry(value_type: Any) -> tuple[type[ValueEstimatorBase], dict[str, Any]]:
    name = _name(value_type)
    if name not in _REGISTRY:
        raise UnknownNameError(f"no estimator is named {name!r}. {nearest(name, _REGISTRY)}")
    return _REGISTRY[name]


def register_value_estimator(
    value_type: str | Enum, *, default_kwargs: dict[str, Any] | None = None
) -> Callable[[Kind], Kind]:
    """Return a class decorator that makes ``loss.make_value_estimator(value_type)`` build that class.

    >>> @register_value_estimator("myopic", default_kwargs={"gamma": 0.0})
    ... class Myopic(ValueEstimatorBase):
    ...     def estimate(self, trace):
    ...         return trace.reward
    >>> default_value_kwargs("myopic")
    {'gamma': 0.0}
    """

    def register(cls: Kind) -> Kind:
        _REGISTRY[_name(value_type)] = (cls, dict(default_kwargs or {}))
        return cls

    return register


def default_value_kwargs(value_type: str | Enum) -> dict[str, Any]:
    """Return the arguments that a loss gives the named estimator unless told otherwise.

    >>> default_value_kwargs(ValueEstimators.TD0)
    {'gamma': 0.99, 'differentiable': True}
    """
    return dict(_entry(value_type)[1])


def build(value_type: Any, options: dict[str, Any]) -> ValueEstimatorBase:
    """Return the estimator that a name, a class or an instance stands for. Its networks may still be unset."""
    if is_peer_estimator(value_type):
        raise TypeError("that estimator is TorchRL's. Import the one of the same name from rlcore.objectives.value.")
    if isinstance(value_type, ValueEstimatorBase):
        if options:
            raise TypeError(f"{sorted(options)} cannot change an estimator that is already built. Pass its class.")
        return value_type
    is_class = isinstance(value_type, type) and issubclass(value_type, ValueEstimatorBase)
    cls, defaults = (value_type, {}) if is_class else _entry(value_type)
    fallback = {"gamma": 0.99, "lmbda": 0.95, "value_network": None, "actor_network": None}
    parameters = inspect.signature(cls.__init__).parameters
    needed = {name: fallback[name] for name, p in parameters.items() if name in fallback and p.default is p.empty}
    estimator: ValueEstimatorBase = cls(**{**needed, **defaults, **options})
    return estimator
