"""Randomised ensembled double Q-learning (Chen et al., 2021)."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized, default_log_prob_key
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    all_to,
    expand,
)
from rlcore.functional.value import Distance, ensemble_distance
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance, stored_q, trained_q
from rlcore.objectives.parts.draws import draw, drawing, per_value, value_of_draw
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["REDQLoss"]


class REDQLoss(LossModule):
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
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        num_qvalue_nets: how many critics there are.
        sub_sample_len: the size of the subset. As in TorchRL, it is at most ``num_qvalue_nets - 1``.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        action_spec: the spec of the action; by default the actor's.
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
        delay_qvalue: bootstrap from targets of the critics.
        gSDE: the actor uses state-dependent exploration, whose stored noise is then drawn anew.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_value"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)
        state_action_value: Key = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    log_alpha: Tensor
    alpha, target_entropy = alpha_attribute(), target_entropy_attribute()

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        num_qvalue_nets: int = 10,
        sub_sample_len: int = 2,
        loss_function: Distance = "smooth_l1",
        alpha_init: float = 1.0,
        min_alpha: float | None = 0.1,
        max_alpha: float | None = 10.0,
        action_spec: Spec | None = None,
        fixed_alpha: bool = False,
        target_entropy: TargetEntropy = "auto",
        delay_qvalue: bool = True,
        gSDE: bool = False,
        separate_losses: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        deactivate_vmap: bool = False,
        scalar_output_mode: ScalarOutputMode | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.critic = self.add_network(
            "qvalue_network", qvalue_network, "state_action_value", copies=num_qvalue_nets, target=delay_qvalue
        )
        self.network_set.choose_trainers(separate_losses, encoder_trained_by)
        self.entropy_temperature = Temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.adopt_keys(**policy_keys(actor_network, "sample_log_prob"))
        self.sub_sample_len = max(1, min(sub_sample_len, num_qvalue_nets - 1))
        self.gSDE = gSDE
        if self.sub_sample_len != sub_sample_len:
            said = f"REDQLoss: of {num_qvalue_nets} critics it samples {self.sub_sample_len}, and not {sub_sample_len}."
            warnings.warn(f"{said} Pass a sub_sample_len below num_qvalue_nets.", stacklevel=3)
        self.action_spec = action_spec
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)
        self.num_qvalue_nets = num_qvalue_nets
        self.delay_actor = False
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("num_qvalue_nets", "delay_actor", "delay_qvalue")

    def compute(self, step: Transitions) -> Outputs:
        alpha, shortfall = self.alpha, self.entropy_temperature.shortfall
        subset = step.permutation(self.num_qvalue_nets, alpha.device)[: self.sub_sample_len]
        noise: dict[Key, Tensor] = {"_eps_gSDE": alpha.new_zeros(step.batch_size)} if self.gSDE else {}
        now = step.now.with_entries(noise)
        actor_values, log_prob = value_of_draw(self.actor, self.critic, now, self.critic.frozen.value, alpha, lead=1)
        with torch.no_grad():
            acted, next_log_prob = draw(self.actor, step.next.with_entries(noise))
            lowest = self.critic.target.value(acted, members=subset).amin(0)
            next_log_prob = per_value(step.next, next_log_prob, lowest)
            next_value = lowest - alpha * next_log_prob
        values = trained_q(self.critic, step.now, drawing(self.actor))
        target = self.value_estimator.target(step, next_value, stored_q(self.critic, step))
        self.write_priority(step, (values.detach() - target).abs().amax(0))

        # Where an agent has no next state to act in, the entropy in its own stands in.
        drawn = log_prob.detach()
        ended = expand(all_to(step.terminated, drawn.ndim), drawn.shape, "terminated")
        if step.masks.acting is not None:
            ended = ended | ~step.acting_next.live(drawn)
        both = torch.stack([drawn, torch.where(ended, drawn, next_log_prob)])
        gap, next_gap = shortfall(drawn, step), shortfall(next_log_prob, step, step.acting_next)
        gap = torch.stack([gap, torch.where(ended, gap, next_gap)])
        bounded_alpha = alpha * (self.log_alpha - self.log_alpha.detach()).exp()  # Learns at its bounds too.
        return {
            "loss_actor": step.reduce_each(alpha * log_prob - actor_values),
            "loss_qvalue": step.states.reduce_each(ensemble_distance(values, target, self.loss_function)),
            "loss_alpha": step.reduce_each(-gap * bounded_alpha),
            "alpha": alpha,
            "entropy": -step.mean(both.mean(0)),
            "state_action_value_actor": actor_values.detach(),
            "action_log_prob_actor": drawn,
            "next.state_value": next_value,
            "target_value": target.detach(),
        }

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, torch.Size())

    def list_inputs(self) -> list[Key]:
        return super().list_inputs() + self.batch_reader.named("sample_log_prob")

    def list_outputs(self) -> list[Key]:
        losses: list[Key] = ["loss_actor", "loss_qvalue", "loss_alpha", "alpha", "entropy"]
        return [*losses, "state_action_value_actor", "action_log_prob_actor", "next.state_value", "target_value"]
