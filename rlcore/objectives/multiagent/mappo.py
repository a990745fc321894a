"""PPO for teams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Unpack

from tensordict.nn import TensorDictModuleBase

from rlcore.batch.keys import Key
from rlcore.core.arguments import with_all_arguments
from rlcore.objectives.on_policy.ppo import ClipPPOLoss
from rlcore.objectives.parts.options import TeamPPOOptions
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["IPPOLoss", "MAPPOLoss"]


@with_all_arguments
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
        actor_network: TensorDictModuleBase | None = None,
        critic_network: TensorDictModuleBase | None = None,
        *,
        entropy_coeff: float | Mapping[Key, float] | None = 0.01,
        normalize_advantage: bool = True,
        normalize_advantage_exclude_dims: Sequence[int] = (-2,),
        **options: Unpack[TeamPPOOptions],
    ) -> None:
        super().__init__(
            actor_network,
            critic_network,
            entropy_coeff=entropy_coeff,
            normalize_advantage=normalize_advantage,
            normalize_advantage_exclude_dims=normalize_advantage_exclude_dims,
            **options,
        )


@with_all_arguments
class IPPOLoss(MAPPOLoss):
    """``MAPPOLoss`` for critics that each see one agent only (de Witt et al., 2020). The maths is the same.

    >>> from rlcore import toy
    >>> loss = IPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"))
    >>> loss.set_group("agents")
    >>> loss.total(loss(toy.batch("agents"))).backward()
    """
