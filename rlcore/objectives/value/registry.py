"""Estimators by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeAlias, TypeVar

from rlcore.batch.errors import UnknownNameError, nearest
from rlcore.compat.types import is_peer_estimator, is_peer_member
from rlcore.objectives.value import advantages
from rlcore.objectives.value.base import ValueEstimatorBase

Kind = TypeVar("Kind", bound=type[ValueEstimatorBase])


class ValueEstimators(Enum):
    """The built-in estimators. Their names, in any case, and TorchRL's members of the same name work too."""

    TD0 = "TD0"
    TD1 = "TD1"
    NStep = "NStep"
    TDLambda = "TDLambda"
    GAE = "GAE"
    MAGAE = "MAGAE"
    VTrace = "VTrace"
    Retrace = "Retrace"

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Enum) and is_peer_member(other) and other.name == self.name)

    __hash__ = Enum.__hash__


class EstimatorEntry(NamedTuple):
    """A registered estimator."""

    #: Its class.
    cls: type[ValueEstimatorBase]
    #: The arguments that a loss gives it unless told otherwise.
    default_kwargs: dict[str, object]


EstimatorChoice: TypeAlias = Enum | str | type[ValueEstimatorBase] | ValueEstimatorBase
_ONE_FACTOR: dict[str, object] = {"gamma": 0.99, "differentiable": True}
_TWO_FACTORS = {**_ONE_FACTOR, "lmbda": 0.95}
_REGISTRY = {
    "td0": EstimatorEntry(advantages.TD0Estimator, dict(_ONE_FACTOR)),
    "td1": EstimatorEntry(advantages.TD1Estimator, dict(_ONE_FACTOR)),
    "nstep": EstimatorEntry(advantages.NStepEstimator, dict(_ONE_FACTOR)),
    "tdlambda": EstimatorEntry(advantages.TDLambdaEstimator, dict(_TWO_FACTORS)),
    "gae": EstimatorEntry(advantages.GAE, dict(_TWO_FACTORS)),
    "magae": EstimatorEntry(advantages.MultiAgentGAE, dict(_TWO_FACTORS)),
    "vtrace": EstimatorEntry(advantages.VTrace, dict(_ONE_FACTOR)),
    "retrace": EstimatorEntry(advantages.Retrace, dict(_ONE_FACTOR)),
}


def name_of(value_type: object) -> str:
    """Return the name that a member or a string is registered under."""
    if not isinstance(value_type, str | Enum):
        raise TypeError(
            f"the estimator is {value_type!r}. Pass a ValueEstimators member, a name, a class or an instance."
        )
    if isinstance(value_type, str) and not isinstance(value_type, Enum):
        return value_type.lower()
    return _full_name(value_type) if _full_name(value_type) in _REGISTRY else value_type.name.lower()


def _full_name(member: Enum) -> str:
    return f"{type(member).__module__}.{type(member).__qualname__}.{member.name}"


def _is_namesake(value_type: Enum) -> bool:
    """Say whether a member of the user's own Enum only shares its name with a built-in estimator."""
    is_builtin = isinstance(value_type, ValueEstimators) or is_peer_member(value_type)
    return not is_builtin and value_type.name.lower() in [one.name.lower() for one in ValueEstimators]


def get_value_estimator_entry(value_type: object) -> EstimatorEntry:
    """Return what is registered under a ``ValueEstimators`` member or a name.

    >>> get_value_estimator_entry("gae").cls.__name__
    'GAE'
    """
    name = name_of(value_type)
    if name not in _REGISTRY:
        raise UnknownNameError(f"no estimator is named {name!r}. {nearest(name, _REGISTRY)}")
    return _REGISTRY[name]


def register_value_estimator(
    value_type: str | Enum, *, default_kwargs: Mapping[str, object] | None = None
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
        apart = _full_name(value_type) if isinstance(value_type, Enum) and _is_namesake(value_type) else None
        _REGISTRY[apart or name_of(value_type)] = EstimatorEntry(cls, dict(default_kwargs or {}))
        return cls

    return register


def default_value_kwargs(value_type: str | Enum) -> dict[str, Any]:
    """Return the arguments that a loss gives the named estimator unless told otherwise.

    >>> default_value_kwargs(ValueEstimators.TD0)
    {'gamma': 0.99, 'differentiable': True}
    """
    return dict(get_value_estimator_entry(value_type).default_kwargs)


def has_own_for_loss(value_type: object) -> bool:
    """Say whether a name or a class stands for an estimator whose ``for_loss`` the user wrote."""
    cls = get_value_estimator_entry(value_type).cls if isinstance(value_type, str | Enum) else value_type
    is_ours = isinstance(cls, type) and issubclass(cls, ValueEstimatorBase)
    return is_ours and not inspect.getattr_static(cls, "for_loss").__module__.startswith("rlcore.")


def build(value_type: EstimatorChoice | None, options: Mapping[str, object]) -> ValueEstimatorBase:
    """Return the estimator that a name, a class or an instance stands for. Its networks may still be unset.

    With the option ``loss_module``, the class's ``for_loss`` builds it.
    """
    if is_peer_estimator(value_type):
        raise TypeError("that estimator is TorchRL's. Import the one of the same name from rlcore.objectives.value.")
    if isinstance(value_type, ValueEstimatorBase):
        if options:
            raise TypeError(f"{sorted(options)} cannot change an estimator that is already built. Pass its class.")
        return value_type
    defaults: Mapping[str, object]
    if isinstance(value_type, type) and issubclass(value_type, ValueEstimatorBase):
        cls, defaults = value_type, {}
    else:
        cls, defaults = get_value_estimator_entry(value_type)
    fallback = {"gamma": 0.99, "lmbda": 0.95, "value_network": None, "actor_network": None}
    parameters = inspect.signature(inspect.getattr_static(cls, "__init__")).parameters
    needed = {name: fallback[name] for name, p in parameters.items() if name in fallback and p.default is p.empty}
    arguments: dict[str, Any] = {**needed, **defaults, **options}
    if "loss_module" in arguments:
        loss = arguments.pop("loss_module")
        return cls.for_loss(loss, **{k: v for k, v in arguments.items() if v is not None or k in {*defaults, *options}})
    return cls(**arguments)


class SupportedEstimators:
    """``SUPPORTED_VALUE_ESTIMATORS``: the built-in estimators whose targets a class of losses can learn from."""

    def __init__(self, *only: ValueEstimators) -> None:
        self._candidates = only or tuple(ValueEstimators)

    def __get__(self, owner: object, kind: type) -> tuple[ValueEstimators, ...]:
        learns, has_estimator = (
            getattr(kind, "learns", None),
            getattr(kind, "default_value_estimator", None) is not None,
        )
        suited = [one for one in self._candidates if get_value_estimator_entry(one).cls.learns in (None, learns)]
        return tuple(suited) if has_estimator else ()
