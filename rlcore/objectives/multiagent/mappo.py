"""PPO for teams."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Unpack

from tensordict.nn import TensorDictModuleBase

from rlcore.batch.keys import Key
from rlcore.objectives.on_policy.ppo import ClipPPOLoss
from rlcore.objectives.parts.options import TeamPPOOptions
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["IPPOLoss", "MAPPOLoss"]


class MAPPOLoss(ClipPPOLoss):
    """Clipped PPO for each agent, with a critic that sees the whole team (Yu et al., 2021).

    Has ``ClipPPOLoss``'s equation, keys and options. By default each agent's advantage is standardised on its
    own. For the paper's value normalisation, end the critic with ``rlcore.modules.NormalizedValueHead``.

    >>> from rlcore import toy
    >>> loss = MAPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"))
    >>> loss.set_group("agents")
    >>> loss.total(loss(toy.batch("agents"))).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        normalize_advantage: standardise the advantage in each batch.
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        clip_epsilon: ``eps``: one number, or a pair that becomes ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: keep the value this close to the stored one; ``True`` means ``clip_epsilon``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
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


class IPPOLoss(MAPPOLoss):
    """``MAPPOLoss`` for critics that each see one agent only (de Witt et al., 2020). The maths is the same.

    >>> from rlcore import toy
    >>> loss = IPPOLoss(toy.gaussian_actor("agents"), toy.state_critic("agents"))
    >>> loss.set_group("agents")
    >>> loss.total(loss(toy.batch("agents"))).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        critic_network: V(s): a TensorDict module that writes the key ``value``.
        entropy_coeff: 0.01 by default; for composite actions also a mapping from each head to its own.
        normalize_advantage: standardise the advantage in each batch.
        normalize_advantage_exclude_dims: the dimensions that have statistics of their own; -2 is the agents'.
        clip_epsilon: ``eps``: one number, or a pair that becomes ``clip_epsilon_low`` and ``clip_epsilon_high``.
        clip_value: keep the value this close to the stored one; ``True`` means ``clip_epsilon``.
        entropy_bonus: reward the policy's entropy, as ``loss_entropy``.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        log_explained_variance: also return ``explained_variance``.
        critic_coeff: the weight of the critic's loss, 1 by default; 0 leaves it out.
        loss_critic_type: the distance ``d``: "l1", "l2" (the paper's) or "smooth_l1".
        advantage_norm: a torchrl ``ValueNorm`` of the returns, whose scale divides the advantage.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        functional: accepted for TorchRL's sake; it changes nothing.
        actor: an older name of ``actor_network``.
        critic: an older name of ``critic_network``.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        delay_actor: measure ``r`` against a target actor, and weigh by its ratio to the behaviour policy (Hilton et
            al., 2021).
        delay_value: bootstrap from a target of the critic, as EPyMARL does.
        max_importance_ratio: a cap on the ratio of the policy to the behaviour policy.
        device: where the coefficients start. They follow the networks.
    """
