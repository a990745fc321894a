"""PPO for teams."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.networks.normalizers import in_columns, update_normalizer
from rlcore.objectives.ppo import ClipPPOLoss
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["IPPOLoss", "MAPPOLoss"]


class MAPPOLoss(ClipPPOLoss):
    """Clipped PPO for each agent, with a critic that sees the whole team (Yu et al., 2021).

    Has ``ClipPPOLoss``'s equation, keys and options. By default each agent's advantage is standardised on its
    own. With ``value_norm``, a torchrl ``ValueNorm``, value and target are compared on its running scale.

    >>> from rlcore import toy
    >>> loss = MAPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"))
    >>> loss.set_group("agents")
    >>> loss.total(loss(toy.batch("agents"))).backward()
    """

    default_value_estimator = ValueEstimators.MAGAE

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        value_norm: Any = None,
        entropy_coeff: float | Mapping[Key, float] | None = 0.01,
        normalize_advantage: bool = True,
        normalize_advantage_exclude_dims: tuple[int, ...] = (-2,),
        **kwargs: Any,
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            entropy_coeff=entropy_coeff,
            normalize_advantage=normalize_advantage,
            normalize_advantage_exclude_dims=normalize_advantage_exclude_dims,
            **kwargs,
        )
        self.value_norm = value_norm

    def _critic_scale(
        self, step: Transitions, value: Tensor, target: Tensor, old: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        norm = self.value_norm
        if norm is None:
            return value, target, old
        if self._adapts():
            update_normalizer(norm, target, step.states)
        value, target = (
            in_columns(norm.normalize, value, norm),
            in_columns(norm.normalize, target.detach(), norm),
        )
        return value, target, None if old is None else in_columns(norm.normalize, old, norm)


class IPPOLoss(MAPPOLoss):
    """``MAPPOLoss`` for critics that each see one agent only (de Witt et al., 2020). The maths is the same.

    >>> from rlcore import toy
    >>> loss = IPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"))
    >>> loss.set_group("agents")
    >>> loss.total(loss(toy.batch("agents"))).backward()
    """
