"""Flow Q-learning (Park et al., 2025)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Literal, get_args

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import Key, join
from rlcore.batch.transitions import Frame, Transitions
from rlcore.compat.overrides import overridable
from rlcore.core.coefficients import Coefficient
from rlcore.core.network_set import Ensemble, Trainers
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Batch, Outputs, Term, steps_of, term
from rlcore.functional.policy import noise_like
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, pair, widen
from rlcore.functional.value import distance_loss, ensemble_distance
from rlcore.networks.calling import reads
from rlcore.objectives.common import LossModule
from rlcore.objectives.imitation.flow_policies import (
    Rearranged,
    check_policy,
    model_of,
    observations_of,
    with_other_head,
)
from rlcore.objectives.parts.bellman import TransitionKeys, trained_q
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["FQLLoss"]

Aggregation = Literal["mean", "min"]


class FQLLoss(LossModule):
    """Flow Q-learning: a flow clones the data, and a one-step policy stays near it (Park et al., 2025)::

        z ~ N(0, I),    t ~ U(0, 1),    Q = mean_i Q_i
        loss_flow   = mean (v(s, (1 - t) z + t a, t) - (a - z))^2
        loss_actor  = alpha mean (mu(s, z) - flow(s, z))^2 - Q(s, clip(mu(s, z), low, high))
        loss_qvalue = mean_i (Q_i(s, a) - r - gamma Q'(s', clip(mu(s', z), low, high)))^2

    ``flow(s, z)`` integrates the velocity ``v`` from ``z``, and ``low`` and ``high`` are the actor's. Each term draws
    its own ``z``, also where the batch stores one. Reads the networks' inputs, ``action``, reward and flags. Writes
    ``td_error``. Also returns ``distillation_loss``, ``q_loss`` and ``target_value`` for each step.

    The policies are those of torchrl 0.15.

    >>> from torchrl import modules
    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> flow = modules.FlowMatchingPolicy(modules.MLP(3 + 2 + 1, 2), action_dim=2)
    >>> actor = modules.OneStepPolicy(modules.MLP(3 + 2, 2), action_dim=2)
    >>> loss = FQLLoss(flow, actor, toy.action_critic())
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss.total(loss(toy.batch())).backward()

    Args:
        flow_policy: a ``FlowMatchingPolicy``, or a ``TensorDictSequential`` of encoders that ends in one.
        actor_network: a ``OneStepPolicy``, or such a sequence that ends in one. It is the policy to act with.
        qvalue_network: Q(s, a): one TensorDict module, which leads ``num_qvalue_nets - 1`` shuffled twins, or a list of
            them all.
        num_qvalue_nets: how many critics there are.
        alpha: the weight of the distillation against the critic.
        q_aggregation: ``Q'`` is the "mean" or the "min" of the target critics.
        normalize_q_loss: divide the actor's ``Q`` by the batch's mean ``|Q|``, which frees ``alpha`` of the rewards'
            scale.
        encoder_trained_by: whose losses train a shared encoder: "actor", "critics" or "both" (the default).
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action: Key = "action"
        value: Key = "state_action_value"

    default_value_estimator = ValueEstimators.TD0
    actor_terms = ("loss_flow", "loss_actor")
    noise_key: ClassVar[Key] = ("fql", "noise")
    time_key: ClassVar[Key] = ("fql", "time")
    output_key: ClassVar[Key] = ("fql", "output")
    flow_policy: TensorDictModuleBase
    actor_network: TensorDictModuleBase
    qvalue_network: TensorDictModuleBase
    alpha: Coefficient

    def __init__(
        self,
        flow_policy: TensorDictModuleBase,
        actor_network: TensorDictModuleBase,
        qvalue_network: Ensemble,
        *,
        num_qvalue_nets: int = 2,
        alpha: float = 10.0,
        q_aggregation: Aggregation = "mean",
        normalize_q_loss: bool = False,
        encoder_trained_by: Trainers | None = None,
        reduction: Reduction = "mean",
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        check_choice("q_aggregation", q_aggregation, get_args(Aggregation))
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.flow = self.add_network("flow_policy", flow_policy, "action", role="actor")
        self.critic = self.add_network("qvalue_network", qvalue_network, "value", copies=num_qvalue_nets, target=True)
        self.network_set.choose_trainers(False, encoder_trained_by)
        self.add_coefficients(alpha=alpha)
        self.num_qvalue_nets = num_qvalue_nets
        self.q_aggregation = q_aggregation
        self.normalize_q_loss = normalize_q_loss
        self._bind_policies()
        self.refuse_changes("num_qvalue_nets")
        self.refuse_changes(*self._operators, advice="Override policy_operator.")

    def compute(self, step: Transitions) -> Outputs:
        loss_flow = self.flow_loss(step)
        loss_actor, actor_statistics = self.actor_loss(step)
        loss_qvalue, statistics = self.qvalue_loss(step)
        self.write_priority(step, statistics.pop("td_error").sqrt())
        losses = {"loss_flow": loss_flow, "loss_actor": loss_actor, "loss_qvalue": loss_qvalue}
        return {**losses, **actor_statistics, **statistics}

    @term
    def flow_loss(self, step: Transitions) -> Tensor:
        """Return the flow-matching loss on the stored actions."""
        action = self._stored_action(step)
        noise, time = noise_like(action), torch.rand_like(action[..., :1])
        velocity = self._output("flow_velocity", step.now, (1 - time) * noise + time * action, time)
        errors = distance_loss(widen(velocity), widen(action) - widen(noise), "l2")
        return self.reduce_loss(errors.mean(-1), step)

    @term
    def actor_loss(self, step: Transitions) -> Term:
        """Return the one-step policy's loss, and its two parts for each step."""
        noise = noise_like(self._stored_action(step))
        with torch.no_grad():
            taught = self._output("flow_sample", step.now, noise)
        action, model = self._output("actor_distillation", step.now, noise), model_of(self.actor_network)
        distillation = distance_loss(widen(action), widen(taught), "l2").mean(-1)
        low, high = (getattr(model, name).to(action) for name in ("low", "high"))
        cost = -self.critic.frozen.value(step.now.with_action(action.clamp(low, high))).mean(0)
        if self.normalize_q_loss:
            cost = cost / step.reduce(cost.detach().abs(), "mean").clamp_min(torch.finfo(cost.dtype).eps)
        statistics = {"distillation_loss": step.keep(distillation.detach()), "q_loss": step.keep(cost.detach())}
        distillation, cost = pair(distillation, cost, "the critic's value")
        return self.reduce_loss(self.alpha.to(cost.dtype) * distillation + cost, step), statistics

    @term
    def qvalue_loss(self, step: Transitions) -> Term:
        """Return the critics' loss, and for each step their largest squared error and their target."""
        noise = noise_like(self._stored_action(step))

        def act(frame: Frame) -> Frame:
            return frame.with_action(self._output("actor_sample", frame, noise))

        with torch.no_grad():
            next_value = self._target_value(act(step.next))
            target = self.value_estimator.target(step, next_value, lambda: self._target_value(step.now))
        errors = ensemble_distance(trained_q(self.critic, step.now, act), target, "l2")
        statistics = {"td_error": step.states.keep(errors.detach().amax(0)), "target_value": step.keep(target)}
        valued = step.with_results()
        valued.restrict(step.states.mask)
        return self.reduce_loss(errors.mean(0), valued), statistics

    @overridable
    def reduce_loss(self, loss: Tensor, tensordict: Batch, *, reduction: Reduction | None = None) -> Tensor:
        """Mask, weigh and reduce a loss for each step of a batch."""
        return steps_of(self, tensordict).reduce(loss, reduction)

    def policy_operator(
        self, policy: TensorDictModuleBase, *, method: str | None = None, method_kwargs: dict[str, object] | None = None
    ) -> TensorDictModuleBase:
        """Return a module that runs a policy's encoders, and then its model or a method of that.

        It reads ``noise_key``, for "velocity" also ``time_key``, and writes ``output_key``.
        """
        inputs = [self.noise_key, self.time_key] if method == "velocity" else [self.noise_key]
        return with_other_head(policy, inputs, self.output_key, method, method_kwargs)

    def _bind_policies(self) -> None:
        flow, actor = self.flow, self.actor
        check_policy(flow.name, flow.module, is_flow=True)
        check_policy(actor.name, actor.module, is_flow=False)
        operators = {
            "flow_velocity": (flow, self.policy_operator(flow.module, method="velocity")),
            "flow_sample": (flow, self.policy_operator(flow.module)),
            "actor_sample": (actor, self.policy_operator(actor.module)),
            "actor_distillation": (actor, self.policy_operator(actor.module, method_kwargs={"clamp": False})),
        }
        vars(self).update({name: module for name, (_, module) in operators.items()})  # No submodules: saved once.
        self._operators = {name: Rearranged(*one) for name, one in operators.items()}
        self._bound_to = self._policies_now()

    def _policies_now(self) -> list[object]:
        return [self.flow.facts, self.actor.facts, *reads(self.flow.module, self.actor.module)]

    def sync_networks(self) -> None:
        super().sync_networks()
        if self._bound_to != self._policies_now():
            self._bind_policies()

    def _output(self, operator: str, frame: Frame, *inputs: Tensor) -> Tensor:
        entries = dict(zip((self.noise_key, self.time_key), inputs, strict=False))
        output: Tensor = self._operators[operator](frame, entries)[self.output_key]
        return output

    def _stored_action(self, step: Transitions) -> Tensor:
        key = self.tensor_keys.action
        action = step.action_at(key, step.acted)
        sizes = [model_of(policy).action_dim for policy in (self.flow_policy, self.actor_network)]
        is_vector = isinstance(action, Tensor) and action.is_floating_point() and action.ndim > step.ndim
        if not is_vector or any(size != action.shape[-1] for size in sizes):
            raise InputError(
                f"{show(key)} has shape {list(action.shape)} and dtype {action.dtype}, and the policies' action_dim "
                f"are {sizes}. Store floating-point actions whose last dimension is the action_dim of both."
            )
        detached: Tensor = action.detach()
        return detached

    def _target_value(self, frame: Frame) -> Tensor:
        check_choice("q_aggregation", self.q_aggregation, get_args(Aggregation))
        values = self.critic.target.value(frame)
        return values.mean(0) if self.q_aggregation == "mean" else values.amin(0)

    def list_inputs(self) -> list[Key]:
        action, flags = self.tensor_keys.action, self.batch_reader.named_ahead("reward", "done", "terminated")
        twice = [key for key in observations_of(self.actor_network) + reads(self.qvalue_network) if key != action]
        ahead = [join("next", key) for key in twice]
        return [action, *observations_of(self.flow_policy), *twice, *ahead, *flags]

    def list_outputs(self) -> list[Key]:
        return ["loss_flow", "loss_actor", "loss_qvalue"]
