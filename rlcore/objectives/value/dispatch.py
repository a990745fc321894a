"""Building a named estimator for a loss, as a ``make_value_estimator`` in TorchRL's style does."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from enum import Enum

from torch import nn

from rlcore.batch.keys import Key
from rlcore.compat.types import is_in_peer_style
from rlcore.objectives.value.base import ValueEstimatorBase
from rlcore.objectives.value.registry import get_value_estimator_entry, name_of


def build_value_estimator(loss_module: nn.Module, value_type: str | Enum, **hyperparams: object) -> ValueEstimatorBase:
    """Return a registered estimator on the networks of a loss. The loss does not change.

    >>> from rlcore import objectives, toy
    >>> loss = objectives.A2CLoss(toy.gaussian_actor(), toy.state_critic())
    >>> build_value_estimator(loss, "td1", gamma=0.9).value_network is loss.critic_network
    True

    Args:
        loss_module: a loss, rlcore's or TorchRL's.
        value_type: a ``ValueEstimators`` member or a registered name.
        hyperparams: the estimator's arguments, which override the registered defaults.
    """
    cls, defaults = get_value_estimator_entry(value_type)
    return cls.for_loss(loss_module, **{**defaults, **hyperparams})


def dispatch_value_estimator(
    loss_module: nn.Module,
    value_type: str | Enum,
    *,
    supported: Iterable[str | Enum],
    tensor_keys: Mapping[str, Key] | None = None,
    **hyperparams: object,
) -> ValueEstimatorBase:
    """Give a loss a registered estimator, and return that. It is the body of a ``make_value_estimator`` of your own.

    >>> from rlcore import objectives, toy
    >>> loss = objectives.A2CLoss(toy.gaussian_actor(), toy.state_critic())
    >>> dispatch_value_estimator(loss, "td1", supported=["td0", "td1"]) is loss.value_estimator
    True

    Args:
        loss_module: a loss, rlcore's or TorchRL's. A ``gamma`` that was assigned to it is the default.
        value_type: a ``ValueEstimators`` member or a registered name.
        supported: the estimators that the loss can use. Another raises ``NotImplementedError``.
        tensor_keys: passed to the estimator's ``set_keys``.
        hyperparams: the estimator's arguments, which override the registered defaults.
    """
    get_value_estimator_entry(value_type)  # A misspelt name gets the nearest right one.
    allowed = {name_of(one): one for one in supported}
    chosen = allowed.get(name_of(value_type))
    if chosen is None:
        raise NotImplementedError(
            f"{type(loss_module).__name__} cannot use the estimator {getattr(value_type, 'name', value_type)}. "
            f"Pass one of {[getattr(one, 'name', one) for one in allowed.values()]}."
        )
    if is_in_peer_style(loss_module):
        assigned = {} if getattr(loss_module, "gamma", None) is None else {"gamma": loss_module.gamma}
        loss_module._value_estimator = build_value_estimator(loss_module, chosen, **{**assigned, **hyperparams})
        vars(loss_module)["value_type"] = chosen
    else:  # Past the subclass's own method, which may be the caller.
        ours = next(base for base in type(loss_module).__mro__ if base.__module__.startswith("rlcore."))
        inspect.getattr_static(ours, "make_value_estimator")(loss_module, chosen, **hyperparams)
    estimator = loss_module.value_estimator
    assert isinstance(estimator, ValueEstimatorBase)
    estimator.set_keys(**tensor_keys or {})
    return estimator
