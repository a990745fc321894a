"""Soft actor-critic, for continuous and for discrete actions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Trainers
from rlcore.core.reader import default_log_prob_key
from rlcore.functional.shapes import align, any_to
from rlcore.functional.value import distance_loss
from rlcore.networks.network import Network
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.discrete_sac import DiscreteSACLoss
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.temperature import EntropyLoss

__all__ = ["DiscreteSACLoss", "SACLoss"]


class SACLoss(EntropyLoss):
    """Soft actor-critic (Haarnoja et al., 2018b)::

        loss_qvalue = sum_i d(Q_i(s, a), r + gamma (min_j Q'_j(s', a') - alpha log pi(a' | s')))
        loss_actor  = alpha log pi(a~ | s) - min_i Q_i(s, a~)
        loss_alpha  = -log alpha (log pi(a~ | s) + target entropy)

    With a ``value_network`` it is the first version (Haarnoja et al., 2018a): Q bootstraps from V's target, and
    ``loss_value`` fits V to the soft value. Reads the networks' inputs, ``action``, reward and flags. Writes
    ``td_error``. Also returns ``alpha`` and ``entropy``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = SACLoss(toy.gaussian_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        qvalue_network: one critic, which leads ``num_qvalue_nets - 1`` copies, or a list of them all.
        loss_function: the paper uses "l2".
        target_entropy: "auto" is minus the size of one agent's action.
        encoder_trained_by: whose losses train what actor and critics share: "actor", "critics" or "both" (the default).
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        skip_done_states: never show the networks a terminal state. A time limit still bootstraps.
        deactivate_vmap: accepted for TorchRL's sake.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        state_action_value: Key = "state_action_value"
        log_prob: Key = field(default_factory=default_log_prob_key)

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        value_network: Any = None,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_actor: bool = False,
        delay_qvalue: bool = True,
        delay_value: bool = True,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        skip_done_states: bool = False,
        deactivate_vmap: bool = False,
        use_prioritized_weights: str | bool = "auto",
        scalar_output_mode: str | None = None,
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        self.delay_actor, self.delay_value, self.skip_done_states = delay_actor, delay_value, skip_done_states
        self.actor = self.add_network("actor_network", actor_network, "action", target=delay_actor)
        self.state_critic: Network | None = None
        self._add_views("value_network")
        if value_network is not None:
            self.state_critic = self.add_network("value_network", value_network, "value", target=delay_value)
        self._add_critics(qvalue_network, num_qvalue_nets, "state_action_value", target=delay_qvalue)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self._adopt_keys(**policy_keys(actor_network, "log_prob"))

    def compute(self, step: Transitions) -> Outputs:
        self._project_alpha()
        loss_qvalue, errors = (self.qvalue_v2_loss if self.state_critic is None else self.qvalue_v1_loss)(step)
        value_terms = {} if self.state_critic is None else {"loss_value": self.value_loss(step)[0]}
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"])
        temperature_terms = self._temperature_terms(step, drawn["log_prob"])
        return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **temperature_terms, **value_terms}

    def _ahead(self, step: Transitions) -> Frame:
        return step.next_or_now(each_agent=False) if self.skip_done_states else step.next

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and the ``log_prob`` of the actions that it drew."""
        value, log_prob = self._soft_value(step.now, self.actor, self.critic.frozen)
        return step.reduce(value).neg(), {"log_prob": log_prob.detach()}

    @term
    def qvalue_v2_loss(self, step: Transitions) -> Term:
        """Return the critics' loss without a value network, and ``td_error``."""
        with torch.no_grad():
            next_value, _ = self._soft_value(self._ahead(step), self.actor, self.critic.target)
        loss, errors = self._fit(step, self.critic.value(step.now), self._target(step, next_value))
        return loss, {"td_error": errors.abs().amax(0)}

    @term
    def qvalue_v1_loss(self, step: Transitions) -> Term:
        """Return the critics' loss with a value network, and ``td_error``. Each critic learns from its own share."""
        assert self.state_critic is not None
        with torch.no_grad():
            ahead = self._ahead(step)
            if set(self.value_network.in_keys) & set(self.actor_network.out_keys):
                ahead = self.actor.target.run(ahead)
            next_value = self.state_critic.target.value(ahead)
        values, target = self.critic.value(step.now), self._target(step, next_value)
        share = step.shares(any_to(step.live(target), step.ndim), len(values))
        value = values.gather(0, align(share, target.shape, "the mask").expand_as(target)[None])[0]
        return step.reduce(distance_loss(value, target, self.loss_function)), {
            "td_error": (value - target).detach().square()
        }

    @term
    def value_loss(self, step: Transitions) -> Term:
        """Return the value network's loss."""
        if self.state_critic is None:
            raise TypeError("SACLoss has no value network. Pass value_network, or call qvalue_v2_loss.")
        with torch.no_grad():
            target, _ = self._soft_value(step.now, self.actor.target, self.critic.target)
        return step.reduce(distance_loss(self.state_critic.value(step.now), target, self.loss_function)), {}

    def _output_keys(self) -> list[Key]:
        keys: list[Key] = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        return keys if self.state_critic is None else [*keys, "loss_value"]
