"""Soft actor-critic for discrete actions (Christodoulou, 2019)."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Trainers
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError
from rlcore.networks.actions import ActionSpace
from rlcore.networks.network import Network
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.temperature import EntropyLoss

__all__ = ["DiscreteSACLoss"]


class DiscreteSACLoss(EntropyLoss):
    """``SACLoss`` with exact expectations over a categorical policy (Christodoulou, 2019)::

        V(s)        = sum_a pi(a | s) (min_i Q_i(s, a) - alpha log pi(a | s))
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma V'(s'))
        loss_actor  = -V(s)

    The critic writes ``action_value``, one for each action. Keys, outputs and options are ``SACLoss``'s. The
    automatic target entropy is ``target_entropy_weight * log(num_actions)``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DiscreteSACLoss(toy.categorical_actor(), toy.q_network(), action_space="categorical", num_actions=4)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch(discrete=True))).backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        action_value: Key = "action_value"
        log_prob: Key = "log_prob"

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        action_space: Any = None,
        num_actions: int | None = None,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy_weight: float = 0.98,
        target_entropy: str | float = "auto",
        delay_qvalue: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        if target_entropy == "auto":
            if num_actions is None:
                raise InputError("target_entropy is 'auto' and num_actions is None. Pass either as a number.")
            target_entropy = target_entropy_weight * math.log(num_actions)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self._add_critics(qvalue_network, num_qvalue_nets, "action_value", target=delay_qvalue)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, None)
        self._space = ActionSpace(action_space, self.qvalue_network)
        self.action_space, self.skip_done_states = self._space.name, skip_done_states
        self._adopt_keys(**policy_keys(actor_network, None))

    def compute(self, step: Transitions) -> Outputs:
        self._project_alpha()
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_actor, policy = self.actor_loss(step)
        self.write_priority(step, errors["td_error"])
        return {
            "loss_actor": loss_actor,
            "loss_qvalue": loss_qvalue,
            **self._temperature_terms(step, policy["log_prob"]),
        }

    def _expected_value(self, frame: Frame, critic: Network) -> tuple[Tensor, Tensor]:
        """Return V(s) and the policy's entropy."""
        policy = self.actor.policy(frame)
        # A critic that reads the actor's logits gets new ones for the next state, as in TorchRL.
        head, values = policy.discrete, critic(policy.frame if frame.is_next else frame)
        entropy, values = head.entropy(1), frame.step.finite(values.min(0).values, frame.is_next)
        frame.step.layout.observe(values)
        return torch.addcmul(head.expectation(values), entropy, self.alpha), entropy

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and its mean ``log_prob``."""
        value, entropy = self._expected_value(step.now, self.critic.frozen)
        return step.reduce(-value), {"log_prob": -entropy.detach()}

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and ``td_error``."""

        def taken(critic: Network, steps: Reducer) -> Tensor:
            return self._space.chosen(critic(step.now), step, steps, members=True)

        with torch.no_grad():
            next_value, _ = self._expected_value(
                step.next_or_now(each_agent=False) if self.skip_done_states else step.next, self.critic.target
            )
        target = self._target(step, next_value, lambda: taken(self.critic.target, step.acted).amin(0))
        loss, errors = self._fit(step, taken(self.critic, step), target)
        return loss, {"td_error": errors.abs().amax(0)}

    def _output_keys(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
