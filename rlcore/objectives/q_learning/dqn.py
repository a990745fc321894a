"""Deep Q-learning, and its distributional form."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Factor
from rlcore.core.forwarded import Forwarded
from rlcore.core.reader import Prioritized
from rlcore.core.terms import Outputs
from rlcore.functional.distributional import project
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    InputError,
    action_index,
    expand,
    widen,
)
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.policies.actions import ActionSpace, SpaceChoice
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import TransitionKeys, checked_distance
from rlcore.objectives.parts.greedy import GreedyQ
from rlcore.objectives.value import TD0Estimator, registry
from rlcore.objectives.value.registry import EstimatorChoice, SupportedEstimators, ValueEstimators

__all__ = ["DQNLoss", "DistributionalDQNLoss"]


class DQNLoss(LossModule):
    """Deep Q-learning: ``loss = d(Q(s, a), r + gamma max_b Q'(s', b))`` (Mnih et al., 2015).

    Reads the network's inputs, ``action``, reward and flags. Writes ``td_error``. Returns ``loss``. With a value for
    each agent it is independent Q-learning (Tan, 1993).

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DQNLoss(toy.q_network(), double_dqn=True)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch(discrete=True))["loss"].backward()

    Args:
        value_network: writes ``action_value``; a plain module is wrapped in a ``QValueActor``.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1" (the paper's).
        delay_value: bootstrap from a target of the value network.
        double_dqn: the trained network picks the next action, and the target values it (van Hasselt et al., 2015).
        action_space: "categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network's.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "chosen_action_value"
        action_value: Key = "action_value"
        action: Key = "action"

    default_value_estimator = ValueEstimators.TD0
    value_network: TensorDictModuleBase
    double_dqn = Forwarded[bool, bool]("greedy_q", "Whether the trained network picks the next action.")

    def __init__(
        self,
        value_network: nn.Module,
        *,
        loss_function: Distance = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: SpaceChoice = None,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.greedy_q = GreedyQ(self, "value_network", value_network, action_space, delay_value, double_dqn)
        self.critic = self.greedy_q.network
        self.action_space = self.greedy_q.space.name
        self.delay_value = delay_value
        self.refuse_changes("action_space", "delay_value")

    def compute(self, step: Transitions) -> Outputs:
        q = self.greedy_q
        value = q.taken(step)
        target = self.value_estimator.target(step, q.best_next(step), partial(q.taken_by_target, step))
        error = distance_loss(value, target, self.loss_function)
        self.write_priority(step, (value.detach() - target).abs().unsqueeze(-1))
        return {"loss": step.states.reduce(error)}

    def list_outputs(self) -> list[Key]:
        return ["loss"]


class DistributionalDQNLoss(LossModule):
    """C51: the cross-entropy of ``Z(s, a)`` and the projection of ``r + gamma Z'(s', a*)`` (Bellemare et al., 2017).

    The trained network picks ``a*``. Each part of a multi-one-hot action is a branch with a distribution of its own,
    and the loss is their mean (Tavakoli et al., 2018). Reads the network's inputs, ``action``, reward and flags.
    Writes ``td_error``. Returns ``loss``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DistributionalDQNLoss(toy.q_network(support=torch.linspace(-5, 5, 11)), gamma=0.99)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch(discrete=True))["loss"].backward()

    Args:
        value_network: a ``DistributionalQValueActor``: it has a ``support``, and writes log-probabilities of shape
            ``[..., atoms, actions]``.
        gamma: the discount.
        delay_value: bootstrap from a target of the value network.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        use_prioritized_weights: weigh steps by the batch's ``priority_weight``: "auto" if it has one, or a bool.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action_value: Key = "action_value"
        action: Key = "action"
        steps_to_next_obs: Key = "steps_to_next_obs"

    default_value_estimator = ValueEstimators.TD0
    SUPPORTED_VALUE_ESTIMATORS = SupportedEstimators(ValueEstimators.TD0)
    value_network: TensorDictModuleBase

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        *,
        gamma: Factor,
        delay_value: bool = True,
        reduction: Reduction | None = None,
        use_prioritized_weights: Prioritized = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        support = getattr(value_network, "support", None)
        if not isinstance(support, Tensor):
            raise InputError("value_network has no support. Build it with DistributionalQValueActor.")
        self.critic = self.add_network("value_network", value_network, "action_value", target=delay_value)
        self._space = ActionSpace(None, value_network)
        if self._space.name == "binary" or (support.cpu().diff() <= 0).any():
            raise InputError(
                "the network must have a rising support, and categorical, one-hot or multi-one-hot actions."
            )
        self.gamma = gamma
        self.action_space = self._space.name
        self.delay_value = delay_value
        self.refuse_changes("action_space", "delay_value")

    def make_value_estimator(self, value_type: EstimatorChoice | None = None, **hyperparams: object) -> Self:
        """Replace the estimator. Atoms can only be moved by one step, so it must be TD0."""
        estimator = registry.build(value_type or "td0", hyperparams)
        if not isinstance(estimator, TD0Estimator):
            raise InputError(
                f"DistributionalDQNLoss: the estimator is {type(estimator).__name__}. Use TD0, with "
                "rlcore.n_step for more steps."
            )
        if "gamma" not in hyperparams and estimator is not value_type:
            estimator.gamma = self.gamma
        return super().make_value_estimator(estimator)

    def compute(self, step: Transitions) -> Outputs:
        log_probs = self.critic(step.now)
        with torch.no_grad():
            ranking, next_log_probs = self.critic(step.next), self.critic.target(step.next)
        branches = [self._space.branches(x) for x in (log_probs, step.action, ranking, next_log_probs)]
        losses = [self._cross_entropy(step, *branch) for branch in zip(*branches, strict=True)]
        loss = losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
        self.write_priority(step, loss.unsqueeze(-1))
        return {"loss": step.states.reduce(loss)}

    def _cross_entropy(
        self, step: Transitions, log_probs: Tensor, action: Tensor, ranking: Tensor, next_log_probs: Tensor
    ) -> Tensor:
        def of_action(of_all: Tensor, index: Tensor) -> Tensor:
            return of_all.gather(-1, index.unsqueeze(-2).expand(*of_all.shape[:-1], 1)).squeeze(-1)

        def best(of_all: Tensor) -> Tensor:
            probs = of_all.exp()
            # An illegal action has no mass, and so a mean of zero that could beat the legal ones.
            means = (probs * support.unsqueeze(-1)).sum(-2).where(probs.sum(-2) > 0.5, -torch.inf)
            return means.argmax(-1, keepdim=True)

        support = cast(Tensor, self.value_network.support).to(log_probs.dtype)
        taken = action_index(action, log_probs[..., 0, :].shape, self.action_space != "categorical")
        with torch.no_grad():
            if step.masks.acting is not None:  # A bootstrap reads the best action, also where none is taken.
                taken = torch.where(step.acted.live(taken), taken, best(log_probs))
            next_probs = of_action(next_log_probs, best(ranking)).exp()
            atoms = self.value_estimator.target(step, widen(support).expand_as(next_probs), outcomes=True)
            # After a termination all mass moves to the reward, wherever it was.
            ended = expand(step.terminated, next_probs.shape, "terminated")
            target = step.states.keep(project(atoms, next_probs.masked_fill(ended, 1 / len(support)), support))
        return -(target * of_action(log_probs, taken).masked_fill(target == 0, 0)).sum(-1)

    def list_outputs(self) -> list[Key]:
        return ["loss"]
