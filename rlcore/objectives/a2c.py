"""Advantage actor-critic (Mnih et al., 2016)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.shapes import pair
from rlcore.objectives.common import Outputs, term
from rlcore.objectives.parts.advantages import OnPolicyLoss

__all__ = ["A2CLoss"]


class A2CLoss(OnPolicyLoss):
    """The policy gradient ``-log pi(a) A``, with an entropy bonus and a critic (Mnih et al., 2016).

    Reads the networks' inputs, ``action``, and ``advantage`` with ``value_target``; without an advantage it
    estimates both from reward and flags. Returns ``loss_objective``, ``loss_entropy``, ``loss_critic`` and
    ``entropy``. The options mean what they mean in ``PPOLoss``; ``critic_coeff=None`` leaves the critic out.

    >>> from rlcore import toy
    >>> loss = A2CLoss(toy.gaussian_actor(), toy.state_critic())
    >>> loss.total(loss(toy.batch())).backward()
    """

    critic_coeff: Tensor | None

    def __init__(
        self,
        actor_network: Any = None,
        critic_network: Any = None,
        *,
        entropy_bonus: bool = True,
        samples_mc_entropy: int = 1,
        entropy_coeff: float | None = None,
        critic_coeff: float | None = 1.0,
        loss_critic_type: str = "smooth_l1",
        advantage_norm: Any = None,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        functional: bool = True,
        actor: Any = None,
        critic: Any = None,
        reduction: str | None = None,
        clip_value: float | None = None,
    ) -> None:
        super().__init__(
            actor_network if actor is None else actor,
            critic_network if critic is None else critic,
            loss_critic_type=loss_critic_type,
            separate_losses=separate_losses,
            encoder_trained_by=encoder_trained_by,
            reduction=reduction,
            clip_value=clip_value,
            advantage_norm=advantage_norm,
        )
        self._add_entropy_bonus(entropy_bonus and entropy_coeff != 0, samples_mc_entropy, entropy_coeff)
        self.add_coefficients(critic_coeff=None if self.critic is None else critic_coeff)

    def compute(self, step: Transitions) -> Outputs:
        advantage = self._advantage(step)
        policy = self.actor.policy(step.now, like=advantage)
        log_prob, advantage = pair(policy.log_prob(), advantage, "the advantage")
        out = {
            "loss_objective": step.reduce(log_prob * -advantage),
            **self._entropy_terms(step, policy, by_head=False),
        }
        if self.critic_coeff is not None:
            # The critic takes from the actor only what the batch lacks, such as a shared trunk's features.
            lacking = {key: value for key, value in policy.frame.written.items() if not step.entries.has(key)}
            error, _, _, clipped = self._critic_error(step, step.now.with_entries(lacking))
            out["loss_critic"] = step.states.reduce(error * self.critic_coeff)
            out.update({} if clipped is None else {"value_clip_fraction": clipped})
        return out

    @term
    def loss_critic(self, step: Transitions) -> tuple[Tensor, Tensor | None]:
        """Return the critic's loss for each step, and the share of clipped values."""
        error, _, _, clipped = self._critic_error(step, step.now)
        error = error if self.critic_coeff is None else error * self.critic_coeff
        return step.states.reduce(error, "none").unsqueeze(-1), clipped

    def _output_keys(self) -> list[Key]:
        critic = [] if self.critic_coeff is None else ["loss_critic"]
        return ["loss_objective", *critic, *(["entropy", "loss_entropy"] if self.entropy_bonus else [])]
