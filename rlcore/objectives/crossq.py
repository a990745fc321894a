"""CrossQ (Bhatt et al., 2024)."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Trainers
from rlcore.networks.policy import policy_keys
from rlcore.networks.sharing import sharing_of
from rlcore.objectives.common import Outputs, Term, term
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.temperature import EntropyLoss

__all__ = ["CrossQLoss"]


class CrossQLoss(EntropyLoss):
    """SAC with no target network: one pass normalises current and next pairs together (Bhatt et al., 2024)::

        Q(s, a), Q(s', a') = critic([s; s'], [a; a'])
        loss_qvalue = sum_i d(Q_i(s, a), r + gamma stop_gradient(min_j Q_j(s', a') - alpha log pi(a' | s')))

    The critic should have BatchNorm or ``BatchRenorm1d``. The actor's loss reads it in eval mode, but for the
    layers that the actor has too. Keys and options are ``SACLoss``'s. Also returns ``log_prob`` and ``td_error``.

    >>> from rlcore import toy
    >>> loss = CrossQLoss(toy.gaussian_actor(), toy.action_critic())
    >>> loss.total(loss(toy.batch())).backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        state_action_value: Key = "state_action_value"
        log_prob: Key = "_log_prob"

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        num_qvalue_nets: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self._add_critics(qvalue_network, num_qvalue_nets, "state_action_value", target=False)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self._adopt_keys(**policy_keys(actor_network, None))

    def compute(self, step: Transitions) -> Outputs:
        self._project_alpha()
        loss_qvalue, errors = self.qvalue_loss(step)
        loss_actor, drawn = self.actor_loss(step)
        self.write_priority(step, errors["td_error"])
        temperature_terms = self._temperature_terms(step, drawn["log_prob"])
        return {"loss_actor": loss_actor, "loss_qvalue": loss_qvalue, **temperature_terms, **drawn, **errors}

    @contextmanager
    def _critics_in_eval_mode(self) -> Iterator[None]:
        """The actor's layers keep their mode: it is being trained, and a collector may be acting with it."""
        spared = list(self.actor.module.modules())
        layers = [layer for critic in self.critic.members.modules for layer in critic.modules() if layer.training]
        layers = [layer for layer in layers if not any(layer is other for other in spared)]
        for layer in layers:
            layer.training = False
        try:
            yield
        finally:
            for layer in layers:
                layer.training = True

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and the ``log_prob`` of the actions that it drew."""
        with self._critics_in_eval_mode():
            value, log_prob = self._soft_value(step.now, self.actor, self.critic.frozen)
        return step.reduce(-value), {"log_prob": log_prob.detach()}

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and ``td_error``."""
        behaviour, shared = self.critic.behaviour(step.now), self.critic.facts.shared
        sharing = None if torch.compiler.is_compiling() else sharing_of(step, shared)
        if sharing is not None:  # The joint pass reuses what the actor made of next states.
            sharing.trains_on_next = True
        with torch.no_grad():  # A terminal state would reach the other steps through the batch statistics.
            ahead, log_prob = self._explore(step.next_or_now() if behaviour.batch_statistics else step.next)
        if behaviour.time != "none":
            values, next_values = self.critic.value(step.now), self.critic.value(ahead)
        else:
            values, next_values = self.critic.value(Frame.concatenate([step.now, ahead])).chunk(2, 1)
        lowest = next_values.detach().amin(0)
        next_value = lowest - self.alpha * self._per_value(step.next, log_prob, lowest)
        loss, errors = self._fit(step, values, self._target(step, next_value, lambda: values.detach().amin(0)))
        return loss, {"td_error": step.keep(errors.abs().amax(0))}

    def alpha_loss(self, log_prob: Tensor, tensordict: Any = None) -> Tensor:
        """Return the temperature's loss, reduced with the masks and weights of ``tensordict`` if it is given."""
        loss = super().alpha_loss(log_prob)
        return self._reducer(tensordict).reduce(loss)

    def _output_keys(self) -> list[Key]:
        return ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
