"""Deep Q-learning, and its distributional form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from rlcore.batch.keys import Key
from rlcore.batch.transitions import Transitions
from rlcore.functional.distributional import project
from rlcore.functional.shapes import InputError, expand, widen
from rlcore.functional.value import distance_loss
from rlcore.networks.actions import ActionSpace, action_index
from rlcore.objectives.common import LossModule, Outputs
from rlcore.objectives.parts.bellman import TransitionKeys
from rlcore.objectives.parts.greedy import GreedyLoss
from rlcore.objectives.value import TD0Estimator, registry

__all__ = ["DQNLoss", "DistributionalDQNLoss"]


class DQNLoss(GreedyLoss):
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
        loss_function: the paper uses "smooth_l1".
        double_dqn: the trained network picks the next action (van Hasselt et al., 2015).
        action_space: "categorical", "one_hot", "mult_one_hot", "binary", or a spec; by default the network's.
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "chosen_action_value"
        action_value: Key = "action_value"
        action: Key = "action"

    def __init__(
        self,
        value_network: Any,
        *,
        loss_function: str = "l2",
        delay_value: bool = True,
        double_dqn: bool = False,
        action_space: Any = None,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(loss_function, reduction, use_prioritized_weights)
        self._add_q_network("value_network", value_network, action_space, delay_value, double_dqn)

    def compute(self, step: Transitions) -> Outputs:
        value, target = self._space.chosen(self.critic(step.now), step, step), self._greedy_target(step)
        error = distance_loss(value, target, self.loss_function)
        squared = error if self.loss_function == "l2" else (value.detach() - target).square()
        self.write_priority(step, squared.detach().unsqueeze(-1))
        return {"loss": step.reduce(error)}


class DistributionalDQNLoss(LossModule):
    """C51: the cross-entropy of ``Z(s, a)`` and the projection of ``r + gamma Z'(s', a*)`` (Bellemare et al., 2017).

    The network is a ``DistributionalQValueActor``: it has a ``support``, and writes log-probabilities of shape
    ``[..., atoms, actions]``. The trained network picks ``a*``. Reads the network's inputs, ``action``, reward and
    flags. Writes ``td_error``. Returns ``loss``.

    >>> from rlcore import toy
    >>> from rlcore.objectives import SoftUpdate
    >>> loss = DistributionalDQNLoss(toy.q_network(support=torch.linspace(-5, 5, 11)), gamma=0.99)
    >>> updater = SoftUpdate(loss, tau=0.005)
    >>> loss(toy.batch(discrete=True))["loss"].backward()
    """

    @dataclass
    class _AcceptedKeys(TransitionKeys):
        action_value: Key = "action_value"
        action: Key = "action"
        steps_to_next_obs: Key = "steps_to_next_obs"

    default_value_estimator = registry.ValueEstimators.TD0

    def __init__(
        self,
        value_network: Any,
        *,
        gamma: float | Tensor,
        delay_value: bool = True,
        reduction: str | None = None,
        use_prioritized_weights: str | bool = "auto",
    ) -> None:
        super().__init__(reduction=reduction, use_prioritized_weights=use_prioritized_weights)
        support = getattr(value_network, "support", None)
        if not isinstance(support, Tensor):
            raise InputError("value_network has no support. Build it with DistributionalQValueActor.")
        self.critic = self.add_network("value_network", value_network, "action_value", target=delay_value)
        self.action_space, self.delay_value = ActionSpace(None, value_network).name, delay_value
        if self.action_space not in ("categorical", "one_hot") or (support.cpu().diff() <= 0).any():
            raise InputError("the network must have a rising support, and categorical or one-hot actions.")
        self.value_estimator.gamma = gamma  # type: ignore[assignment]

    @property
    def gamma(self) -> Tensor:
        """The discount."""
        return self.value_estimator.gamma

    @gamma.setter
    def gamma(self, value: Tensor) -> None:
        self.value_estimator.gamma = value

    def make_value_estimator(self, value_type: Any = None, **hyperparams: Any) -> Self:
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
        def of_action(log_probs: Tensor, index: Tensor) -> Tensor:
            return log_probs.gather(-1, index.unsqueeze(-2).expand(*log_probs.shape[:-1], 1)).squeeze(-1)

        log_probs = self.critic(step.now)
        support = self.value_network.support.to(log_probs.dtype)
        taken = action_index(step.action, log_probs[..., 0, :].shape, self.action_space == "one_hot")
        with torch.no_grad():
            probs = self.critic(step.next).exp()
            # An illegal action has no mass, and so a mean of zero that could beat the legal ones.
            means = (probs * support.unsqueeze(-1)).sum(-2).where(probs.sum(-2) > 0.5, -torch.inf)
            next_probs = of_action(self.critic.target(step.next), means.argmax(-1, keepdim=True)).exp()
            atoms = self.value_estimator.target(step, widen(support).expand_as(next_probs), outcomes=True)
            # After a termination all mass moves to the reward, wherever it was.
            ended = expand(step.terminated, next_probs.shape, "terminated")
            target = step.keep(project(atoms, next_probs.masked_fill(ended, 1 / len(support)), support))
        loss = -(target * of_action(log_probs, taken).masked_fill(target == 0, 0)).sum(-1)
        self.write_priority(step, loss.unsqueeze(-1))
        return {"loss": step.reduce(loss)}
