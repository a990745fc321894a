"""REINFORCE with a learnt baseline (Williams, 1992)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.shapes import pair
from rlcore.objectives.common import Outputs, term
from rlcore.objectives.parts.advantages import OnPolicyLoss

__all__ = ["ReinforceLoss"]


class ReinforceLoss(OnPolicyLoss):
    """The policy gradient ``-log pi(a) A`` (Williams, 1992). The paper's return is the TD1 estimator's.

    Reads the networks' inputs, ``action``, and ``advantage`` with ``value_target``; without an advantage it
    estimates both from reward and flags. Returns ``loss_actor`` and ``loss_value``. ``delay_value`` bootstraps
    from a target critic; the other options mean what they mean in ``PPOLoss``.

    >>> from rlcore import toy
    >>> loss = ReinforceLoss(toy.gaussian_actor(), toy.state_critic()).make_value_estimator("td1")
    >>> loss.total(loss(toy.batch())).backward()
    """

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        delay_value: bool = False,
        loss_critic_type: str = "smooth_l1",
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: Any = None,
        critic: Any = None,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        if critic_network is None and critic is None:
            raise TypeError("ReinforceLoss: there is no baseline. Pass critic_network.")
        super().__init__(
            actor_network if actor is None else actor,
            critic_network if critic is None else critic,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            encoder_trained_by=encoder_trained_by,
            reduction=reduction,
            clip_value=clip_value,
            delay_value=delay_value,
        )

    def compute(self, step: Transitions) -> Outputs:
        advantage = self._advantage(step).detach()
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, advantage = pair(policy.log_prob(), advantage, "the advantage")
        error, _, _, clipped = self._critic_error(step, policy.frame)
        out = {"loss_actor": step.reduce(log_prob * -advantage), "loss_value": step.states.reduce(error)}
        return out if clipped is None else {**out, "value_clip_fraction": clipped}

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None]:
        """Return the critic's loss for each step, and the share of clipped values."""
        error, _, _, clipped = self._critic_error(step, step.now)
        return step.states.reduce(error, "none").unsqueeze(-1), clipped

    def _output_keys(self) -> list[Key]:
        return ["loss_actor", "loss_value"]
