"""A critic alone."""

from __future__ import annotations

from dataclasses import dataclass

from tensordict.nn import TensorDictModuleBase
from torch import nn

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import OptionalCoefficient
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import (
    InputError,
)
from rlcore.functional.value import Distance
from rlcore.networks.calling import writes
from rlcore.objectives.common import LossModule
from rlcore.objectives.on_policy.advantages import with_estimates
from rlcore.objectives.on_policy.critic_fit import explained_variance, fit_critic
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.value.registry import ValueEstimators

__all__ = ["ValueLoss"]


class ValueLoss(LossModule):
    """Fits a critic of V(s) with no actor, such as a head for costs or for intrinsic rewards (Sutton, 1988)::

        loss_value = d(V(s), value_target)

    Reads the critic's inputs and ``value_target``. Without that entry it estimates the target from reward and flags,
    by default with GAE. Also returns ``explained_variance``. Beside another critic, give it keys of its own.

    >>> from rlcore import toy
    >>> batch = toy.batch()
    >>> batch["next", "cost"] = batch["next", "reward"].abs()
    >>> loss = ValueLoss(toy.state_critic())
    >>> loss.set_keys(reward="cost", advantage="cost_advantage", value_target="cost_target")
    >>> loss(batch)["loss_value"].backward()

    Args:
        value_network: V(s): a TensorDict module that writes the key ``value``; by default its only output.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        delay_value: bootstrap from a target of the value network.
        clip_value: keep the value this close to the stored one, which the batch then needs.
        value_norm: value and target are compared on its running scale. By default it is the critic's
            ``NormalizedValueHead``, if it has one. A torchrl ``ValueNorm`` only scales the loss.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        advantage: Key = "advantage"
        value_target: Key = "value_target"
        value: Key = "state_value"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"

    default_value_estimator = ValueEstimators.GAE
    learns = "state"
    value_network: TensorDictModuleBase
    clip_value: OptionalCoefficient

    def __init__(
        self,
        value_network: TensorDictModuleBase,
        *,
        loss_function: Distance = "l2",
        delay_value: bool = False,
        clip_value: float | None = None,
        value_norm: nn.Module | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.critic = self.add_network("value_network", value_network, "value", target=delay_value)
        if len(writes(value_network)) == 1:
            self.adopt_keys(value=writes(value_network)[0])
        self.loss_function = checked_distance("loss_function", loss_function)
        self.value_norm = value_norm
        self.delay_value = delay_value
        self.refuse_changes("delay_value")
        self.add_coefficients(clip_value=clip_value or None)

    def compute(self, step: Transitions) -> Outputs:
        keys = self.batch_reader.keys
        if step.lookup(keys.names.value_target) is None:
            step = with_estimates(step, self.value_estimator, self.critic)
        elif step.flow_keys.is_required("reward") and "value_target" not in keys.chosen:
            raise InputError(
                f"the reward is {show(step.flow_keys.names.reward)}, and the stored {show(keys.names.value_target)} "
                "may be another critic's. Name this critic's with set_keys(value_target=...)."
            )
        fit = fit_critic(self, step, self.critic, self.loss_function, self.clip_value, self.value_norm)
        out = {"loss_value": step.states.reduce(fit.error), "explained_variance": explained_variance(step, fit)}
        return out if fit.clip_fraction is None else {**out, "value_clip_fraction": fit.clip_fraction}

    def list_outputs(self) -> list[Key]:
        return ["loss_value", "explained_variance"]
