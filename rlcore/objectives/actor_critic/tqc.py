"""Truncated quantile critics (Kuznetsov et al., 2020)."""

from __future__ import annotations

from typing import Unpack

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.network_set import Ensemble
from rlcore.core.terms import Term, term
from rlcore.functional.distributional import quantile_huber
from rlcore.functional.shapes import (
    InputError,
)
from rlcore.objectives.actor_critic.sac import SACLoss
from rlcore.objectives.parts.bellman import filled_in, or_idle
from rlcore.objectives.parts.draws import draw, drawing, per_value, value_of_draw
from rlcore.objectives.parts.options import SACOptions

__all__ = ["TQCLoss"]


class TQCLoss(SACLoss):
    """SAC with critics of quantiles, whose highest are left out of the target (Kuznetsov et al., 2020)::

        y_k         = r + gamma (z'_(k)(s', a') - alpha log pi(a' | s'))    for the lowest pooled quantiles
        loss_qvalue = sum_i mean_{m, k} quantile_huber_m(y_k - z_im(s, a))
        loss_actor  = alpha log pi(a~ | s) - mean z(s, a~)

    The critic writes its quantiles along the last dimension of ``state_action_value``. Keys, outputs and the
    other options are ``SACLoss``'s.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = TQCLoss(toy.gaussian_actor(), toy.action_critic(outputs=25))
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        num_qvalue_nets: how many critics there are.
        top_quantiles_to_drop_per_net: how many of the highest pooled quantiles are left out, for each critic.
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        action_spec: the spec of the action; by default the actor's.
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
        delay_qvalue: bootstrap from targets of the critics.
        separate_losses: TorchRL's name for ``encoder_trained_by="actor"``.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        skip_done_states: never show the networks a terminal state. A time limit still bootstraps.
        deactivate_vmap: accepted for TorchRL's sake; it changes nothing.
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
    """

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        num_qvalue_nets: int = 5,
        top_quantiles_to_drop_per_net: int = 2,
        **options: Unpack[SACOptions],
    ) -> None:
        if top_quantiles_to_drop_per_net < 0:
            raise InputError(f"top_quantiles_to_drop_per_net is {top_quantiles_to_drop_per_net}. Pass 0 or more.")
        super().__init__(actor_network, qvalue_network, num_qvalue_nets=num_qvalue_nets, **options)
        self.top_quantiles_to_drop_per_net = top_quantiles_to_drop_per_net
        self.refuse_changes("loss_function", advice="Quantiles are fitted with Huber's loss.")

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the actor's loss, and the ``log_prob`` of the actions that it drew."""

        def mean_value(acted: Frame) -> Tensor:
            quantiles = self.critic.frozen(acted)
            step.layout.observe(quantiles, lead=1)
            return quantiles.mean((0, -1))

        value, log_prob = value_of_draw(self.actor, self.critic, step.now, mean_value, self.alpha)
        return step.reduce(self.alpha * log_prob - value), {"log_prob": log_prob.detach()}

    def _lowest(self, quantiles: Tensor) -> Tensor:
        """Pool the critics' quantiles, sorted, without the highest."""
        kept = quantiles.shape[-1] - self.top_quantiles_to_drop_per_net
        if kept < 1:
            raise InputError(
                f"the critic gives {quantiles.shape[-1]} quantile(s) and top_quantiles_to_drop_per_net is "
                f"{self.top_quantiles_to_drop_per_net}. Drop fewer."
            )
        return quantiles.movedim(0, -2).flatten(-2).sort().values[..., : kept * len(quantiles)]

    @term
    def compute_target(self, step: Transitions) -> Tensor:
        """Return the target quantiles."""
        with torch.no_grad():
            acted, log_prob = draw(self.actor, self.next_states(step))
            quantiles = self._lowest(self.critic.target(acted))
            step.layout.observe(quantiles)
            next_value = quantiles - self.alpha * per_value(acted, log_prob, quantiles[..., 0]).unsqueeze(-1)
        stored = torch.no_grad()(lambda: self._lowest(self.critic.target(step.now)))
        return self.value_estimator.target(step, next_value, stored, outcomes=True)

    @term
    def qvalue_v2_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and ``td_error``."""
        target = self.compute_target(step)
        quantiles = or_idle(
            step, self.critic(step.now), lambda: self.critic(filled_in(step.now, drawing(self.actor))), members=True
        )
        loss, errors = quantile_huber(quantiles, target)
        return step.states.reduce(loss.sum(0)), {"td_error": errors.amax(0)}
