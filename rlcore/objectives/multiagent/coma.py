"""Counterfactual multi-agent policy gradients (Foerster et al., 2018)."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import show
from rlcore.batch.keys import Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Trainers
from rlcore.core.reader import Prioritized, default_log_prob_key
from rlcore.core.terms import Outputs
from rlcore.functional.policy import hard_gumbel
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, expand
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import reads
from rlcore.networks.policies.distributions import Discrete
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule
from rlcore.objectives.multiagent.utilities import of_action
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance, or_idle
from rlcore.objectives.parts.entropy_bonus import entropy_terms
from rlcore.objectives.parts.joint_actions import enter_group, stored_one_hot, team_inputs
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["COMALoss"]


class COMALoss(LossModule):
    """Each agent's advantage is over its own other actions, with its teammates' held fixed (Foerster et al., 2018)::

        A_i            = Q_i(s, a_-i, a_i) - sum_b pi_i(b | s) Q_i(s, a_-i, b)
        loss_objective = -A_i log pi_i(a_i | s)
        loss_critic    = d(Q_i(s, a_-i, a_i), y),    y from r and sum_b pi_i(b | s') Q'_i(s', a'_-i, b)

    The teammates' next actions ``a'_-i`` are drawn from the policy, so that any step can bootstrap. The default
    estimator is TD(lambda), and the paper's ``lmbda`` is 0.8. Retrace weighs the joint action. Reads the networks'
    inputs, ``action``, reward and flags. Writes ``td_error``. Also returns ``entropy`` and ``loss_entropy``.

    >>> from tensordict.nn import TensorDictModule
    >>> from rlcore import modules, toy
    >>> from rlcore.objectives import SoftUpdate
    >>> inputs = [("agents", "observation"), ("agents", "other_actions")]
    >>> critic = TensorDictModule(modules.COMACritic(3, 2, 4), inputs, [("agents", "action_value")])
    >>> loss = COMALoss(toy.categorical_actor("agents"), critic).make_value_estimator(lmbda=0.8)
    >>> updater = SoftUpdate(loss, tau=0.01)
    >>> loss.total(loss(toy.batch("agents", discrete=True))).backward()

    Args:
        actor_network: a categorical policy.
        qvalue_network: writes each agent's ``action_value``. It must not read ``action``. The loss gives it
            ``other_actions``, ``[..., agents, agents * actions]``: for each agent all actions, one-hot, with zeros for
            its own.
        entropy_coeff: the weight of the entropy. The paper has none.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_qvalue: bootstrap from a target of the critic.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        other_actions: Key = "other_actions"
        action_value: Key = "action_value"
        sample_log_prob: Key = field(default_factory=default_log_prob_key)

    default_value_estimator = ValueEstimators.TDLambda
    value_role = "action_value"
    actor_terms = ("loss_objective", "loss_entropy")
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    entropy_coeff: Coefficient

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        qvalue_network: TensorDictModuleBase,
        *,
        entropy_coeff: float = 0.0,
        loss_function: Distance = "l2",
        delay_qvalue: bool = True,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.critic = self.add_network("qvalue_network", qvalue_network, "action_value", target=delay_qvalue)
        self.network_set.choose_trainers(False, encoder_trained_by)
        self.adopt_keys(**policy_keys(actor_network, "sample_log_prob"))
        self.add_coefficients(entropy_coeff=entropy_coeff)
        self.delay_qvalue = delay_qvalue
        self.refuse_changes("delay_qvalue")
        enter_group(self, qvalue_network, "action_value")

    def compute(self, step: Transitions) -> Outputs:
        policy = self.actor.policy(step.now)
        action = stored_one_hot(step, policy.log_probs)
        now = self.with_teammates(step.now, action)
        values = self.critic(now)
        value = step.keep(of_action(values, action))
        advantage = step.keep(value - policy.discrete.expectation(values)).detach()
        value = or_idle(step, value, lambda: Discrete(policy.log_probs.detach(), False).expectation(values))

        with torch.no_grad():
            ahead = self.actor.policy(step.next)
            drawn = hard_gumbel(ahead.log_probs, values.new_ones(()))
            next_value = ahead.discrete.expectation(self.critic.target(self.with_teammates(step.next, drawn)))
        target = self.value_estimator.target(
            step,
            next_value,
            lambda: step.acted.keep(of_action(self.critic.target(now), action)),
            lambda: expand(policy.log_ratio(step.ndim).detach(), value.shape, "the ratio"),
        )
        self.write_priority(step, (value - target).abs())
        return {
            "loss_objective": step.reduce(-advantage * policy.log_prob()),
            **entropy_terms(step, policy.entropy(), self.entropy_coeff),
            "loss_critic": step.states.reduce(distance_loss(value, target, self.loss_function)),
        }

    def with_teammates(self, frame: Frame, action: Tensor) -> Frame:
        """Return the frame with ``other_actions``, from a one-hot joint action."""
        step, inputs = frame.step, reads(self.qvalue_network)
        if step.key("action") in inputs or action.ndim != step.ndim + 2:
            raise InputError(
                f"qvalue_network reads {show(inputs)}, and the policy has shape {list(action.shape)}. A critic must "
                f"not see its agent's action: read {show(step.key('other_actions'))}. Give the policy the shape "
                "[..., agents, actions]."
            )
        is_own = torch.eye(action.shape[-2], dtype=torch.bool, device=action.device).unsqueeze(-1)
        others = torch.where(is_own, 0, action.unsqueeze(-3)).flatten(-2)
        key, others = step.key("other_actions"), others.to(step.inputs.half_precision or others.dtype)
        return frame.with_entries({key: others}, (key,)) if frame.is_next else frame.with_taken(key, others)

    def list_inputs(self) -> list[Key]:
        return team_inputs(self, "other_actions")

    def list_outputs(self) -> list[Key]:
        return ["loss_objective", "entropy", "loss_entropy", "loss_critic"]
