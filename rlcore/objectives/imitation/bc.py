"""Behaviour cloning (Pomerleau, 1988)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import check_choice
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    as_flag,
    per_step,
    widen,
)
from rlcore.functional.value import DISTANCES, Distance, distance_loss
from rlcore.networks.policies.distributions import Discrete
from rlcore.networks.policy import policy_keys
from rlcore.objectives.common import LossModule

__all__ = ["BCLoss"]

ErrorName: TypeAlias = Literal[Distance, "mse", "cross_entropy"]


class BCLoss(LossModule):
    """Behaviour cloning (Pomerleau, 1988): ``-log pi(a | s)``, or a distance between ``mu(s)`` and ``a``.

    Reads the actor's inputs, ``action``, and ``pad_mask`` if that key is set: true on the padded parts of an action
    chunk. Returns ``loss_bc``.

    >>> from rlcore import toy
    >>> BCLoss(toy.gaussian_actor())(toy.batch())["loss_bc"].backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        loss_function: "l1", "l2", "mse", "smooth_l1", "cross_entropy" or a function of prediction and action. By
            default a probabilistic actor uses its likelihood; another uses "cross_entropy" for integer actions and "l2"
            for the rest.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        action: Key = "action"
        pad_mask: Key | None = None

    actor_network: TensorDictModuleBase

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        *,
        loss_function: ErrorName | Callable[[Tensor, Tensor], Tensor] | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        if not callable(loss_function):
            check_choice("loss_function", loss_function, (None, *DISTANCES, "mse", "cross_entropy"))
        self.loss_function = loss_function
        self.actor = self.add_network("actor_network", actor_network, "action")
        self.adopt_keys(**policy_keys(actor_network, None))

    def compute(self, step: Transitions) -> Outputs:
        if self.tensor_keys.pad_mask is not None:
            step.exclude(per_step(as_flag(step.find("pad_mask")[1]), step.ndim), self.tensor_keys.action)
        return {"loss_bc": step.reduce(self._errors(step))}

    def _errors(self, step: Transitions) -> Tensor:
        function = self.loss_function
        if self.actor.facts.samplers and function in (None, "cross_entropy"):
            return -self.actor.policy(step.now).log_prob()
        action, predicted = step.action, self.actor(step.now)
        if function is None:
            function = "l2" if action.is_floating_point() else "cross_entropy"
        if callable(function):
            return function(predicted, action)
        if function != "cross_entropy":
            action = action.unsqueeze(-1) if (*action.shape, 1) == predicted.shape else action
            return distance_loss(predicted, widen(action), "l2" if function == "mse" else function)
        head = Discrete(predicted, one_hot=True)
        soft = action.is_floating_point() and action.shape == predicted.shape
        return -torch.sum(action * head.log_probs, -1) if soft else -head.log_prob(action)

    def list_inputs(self) -> list[Key]:
        return super().list_inputs() + self.batch_reader.named("pad_mask")

    def list_outputs(self) -> list[Key]:
        return ["loss_bc"]
