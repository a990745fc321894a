"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from rlcore.batch.keys import Key, each
from rlcore.batch.transitions import Transitions
from rlcore.core.network_set import Trainers
from rlcore.core.reader import default_log_prob_key
from rlcore.functional.shapes import all_to, expand
from rlcore.functional.value import ensemble_distance
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import Outputs
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.temperature import EntropyLoss

__all__ = ["REDQLoss"]


class REDQLoss(EntropyLoss):
    """SAC with many critics, of which a random few make each target (Chen et al., 2021)::

        loss_qvalue = mean_i d(Q_i(s, a), r + gamma (min_{j in subset} Q'_j(s', a') - alpha log pi(a' | s')))
        loss_actor  = alpha log pi(a~ | s) - mean_i Q_i(s, a~)
        loss_alpha  = -alpha (log pi + target entropy), over current and next states

    Keys and options are ``SACLoss``'s. Also returns ``state_action_value_actor``, ``action_log_prob_actor``,
    ``next.state_value`` and ``target_value``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = REDQLoss(toy.gaussian_actor(), toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        sub_sample_len: the size of the subset.
        gSDE: the actor uses state-dependent exploration, whose stored noise is then drawn anew.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        state_action_value: Key = "state_action_value"

    _output_has_batch_size = False

    def __init__(
        self,
        actor_network: Any,
        qvalue_network: Any,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: str = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float = 0.1,
        max_alpha: float = 10.0,
        action_spec: Any = None,
        fixed_alpha: bool = False,
        target_entropy: str | float = "auto",
        delay_qvalue: bool = True,
        gSDE: bool = False,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: str | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(scalar_output_mode, loss_function, reduction, use_prioritized_weights)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self._add_critics(qvalue_network, num_qvalue_nets, "state_action_value", target=delay_qvalue)
        self._choose_trainers(separate_losses, encoder_trained_by)
        self._add_temperature(alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy, action_spec)
        self.sub_sample_len, self.gSDE = max(1, min(sub_sample_len, num_qvalue_nets - 1)), gSDE
        self._adopt_keys(**policy_keys(actor_network, "sample_log_prob"))

    def compute(self, step: Transitions) -> Outputs:
        alpha = self.alpha
        subset = step.from_first_rank(torch.randperm(self.num_qvalue_nets, device=alpha.device)[: self.sub_sample_len])
        noise: dict[Key, Any] = {"_eps_gSDE": alpha.new_zeros(step.batch_size)} if self.gSDE else {}
        now = step.now.with_entries(noise)
        actor_values, log_prob = self._drawn_value(now, self.actor, self.critic.frozen.value, lead=1)
        with torch.no_grad():
            acted, next_log_prob = self._explore(step.next.with_entries(noise))
            lowest = self.critic.target.value(acted, members=subset).amin(0)
            next_log_prob = self._per_value(step.next, next_log_prob, lowest)
            next_value = lowest - alpha * next_log_prob
        values, target = self.critic.value(step.now), self._target(step, next_value)
        self.write_priority(step, (values.detach() - target).square().amax(0))

        # Where an agent has no next state to act in, the entropy in its own stands in.
        drawn = log_prob.detach()
        ended = expand(all_to(step.terminated, drawn.ndim), drawn.shape, "terminated")
        if step.masks.acting is not None:
            ended = ended | ~step.acting_next.live(drawn)
        both = torch.stack([drawn, torch.where(ended, drawn, next_log_prob)])
        gap, next_gap = self._entropy_gap(step, drawn), self._entropy_gap(step, next_log_prob, step.acting_next)
        gap = torch.stack([gap, torch.where(ended, gap, next_gap)])
        bounded_alpha = alpha * (self.log_alpha - self.log_alpha.detach()).exp()  # Learns at its bounds too.
        return {
            "loss_actor": step.reduce_each(alpha * log_prob - actor_values),
            "loss_qvalue": step.reduce_each(ensemble_distance(values, target, self.loss_function)),
            "loss_alpha": step.reduce_each(-gap * bounded_alpha),
            "alpha": alpha,
            "entropy": -step.mean(both.mean(0)),
            "state_action_value_actor": actor_values.detach(),
            "action_log_prob_actor": drawn,
            "next.state_value": next_value,
            "target_value": target.detach(),
        }

    def _input_keys(self) -> list[Key]:
        return super()._input_keys() + each(self.tensor_keys.sample_log_prob)

    def _output_keys(self) -> list[Key]:
        losses: list[Key] = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        return [
            *losses,
            "state_action_value_actor",
            "action_log_prob_actor",
            "next.state_value",
            "target_value",
        ]
