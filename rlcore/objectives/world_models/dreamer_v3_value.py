"""DreamerV3's critic, on imagined steps and on replayed ones (Hafner et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.masks import meet
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient, Number
from rlcore.core.terms import HandedOn, term
from rlcore.functional.reduction import Reduction
from rlcore.functional.returns import td_lambda
from rlcore.functional.shapes import InputError, check_unit_interval, either, expand, shift_back, widen
from rlcore.functional.two_hot import symexp_bins, symlog, two_hot_cross_entropy, two_hot_decode
from rlcore.networks.calling import reads
from rlcore.objectives.common import LossModule
from rlcore.objectives.world_models.imagination import check_one_value, discounts
from rlcore.objectives.world_models.precision import sparing

__all__ = ["DreamerV3ValueLoss"]

_DISTANCES = ("symlog_mse", "two_hot")


class DreamerV3ValueLoss(LossModule):
    """DreamerV3's critic (Hafner et al., 2023), which is also drawn towards a slow copy of itself::

        loss_value = w_t (d(V(s_t), G_t) + slow_critic_regularization d(V(s_t), V_slow(s_t)))

    Reads the critic's inputs, and "lambda_target" and ``discount_weight`` as ``DreamerV3ActorLoss`` returns them.
    With no ``discount_weight``, ``w`` is ``gamma^t`` along the last of two or more batch dimensions. Returns
    ``loss_value`` and ``value_slow_loss``, the second ``w d`` alone; and the batch. The paper has
    ``value_loss="two_hot", slow_critic_regularization=1`` and ``SoftUpdate(loss, tau=0.02)``.

    >>> from rlcore import toy
    >>> loss = DreamerV3ValueLoss(toy.dreamer_v3().critic, value_loss="two_hot")
    >>> out, _ = loss(toy.dreamer_batch().set("lambda_target", torch.ones(2, 5, 1)))

    Args:
        value_model: writes V(s) of the model's state as ``value``, and for "two_hot" also ``value_logits``.
        value_loss: ``d``: "symlog_mse", the squared error of the symlogs, or the cross-entropy "two_hot".
        discount_loss: if false, ``w`` is 1 unless the batch has a ``discount_weight``.
        gamma: the discount of those weights, where there is no ``actor_loss``.
        num_value_bins: how many logits the critic has.
        actor_loss: a loss whose gamma, as it is at each call, is this one's.
        slow_critic_regularization: the weight of the second term. With 0 there is no target network.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        value: Key = "state_value"
        value_logits: Key = "state_value_logits"
        discount_weight: Key = "discount_weight"
        reward: Key = "reward"
        done: Key = "done"
        terminated: Key = "terminated"
        bootstrap: Key = "bootstrap"

    value_model: TensorDictModuleBase
    value_bins: Tensor
    slow_critic_regularization: Coefficient

    def __init__(
        self,
        value_model: TensorDictModuleBase,
        value_loss: Literal["symlog_mse", "two_hot"] = "symlog_mse",
        discount_loss: bool = True,
        gamma: float = 0.99,
        num_value_bins: int = 255,
        actor_loss: LossModule | None = None,
        slow_critic_regularization: float = 0.0,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        check_choice("value_loss", value_loss, _DISTANCES)
        if slow_critic_regularization < 0:
            raise InputError(f"slow_critic_regularization is {slow_critic_regularization}. Pass 0 or more.")
        self.register_buffer("value_bins", symexp_bins(num_value_bins))
        self.critic = self.add_network("value_model", value_model, "value", target=slow_critic_regularization > 0)
        self.value_loss = value_loss
        self.discount_loss = discount_loss
        self.add_coefficients(gamma=gamma, slow_critic_regularization=slow_critic_regularization)
        self._followed = () if actor_loss is None else (actor_loss,)  # Not a submodule: this loss does not train it.
        self.refuse_changes("num_value_bins", "actor_loss")
        if not slow_critic_regularization:
            self.refuse_changes("slow_critic_regularization")
        if actor_loss is not None:
            self.refuse_changes("gamma", advice="Assign it on actor_loss.")

    def sync_gamma_with_actor_loss(self, actor_loss: LossModule) -> None:
        """Copy the gamma of an actor's loss. A loss that was built to follow one follows this one from now on."""
        self.coefficient_set.take("gamma", actor_loss.value_estimator.gamma)
        self._followed = (actor_loss,) if self._followed else ()

    def compute(self, step: Transitions) -> HandedOn:
        error, slow_error = self._errors(step, step.numbers("lambda_target", step.now["lambda_target"]))
        weight: Tensor | float = 1.0
        if step.find("discount_weight", required=False)[1] is not None:
            weight = expand(step.scalar("discount_weight").detach(), error.shape, "discount_weight")
        elif self.discount_loss and step.ndim > 1:
            weight = discounts(step, (self._followed[0].value_estimator if self._followed else self).gamma, error)
        outputs = {
            "loss_value": step.states.reduce(weight * error),
            "value_slow_loss": step.states.reduce(weight * slow_error),
        }
        return outputs, step.batch

    @term
    def replay_value_loss(self, step: Transitions, *, horizon: Number = 333.0, lmbda: Number = 0.95) -> TensorDict:
        """Return ``loss_replay_value``, the critic's loss on real sequences, with ``gamma = 1 - 1 / horizon``::

            G_t = r_{t+1} + gamma (1 - terminated_{t+1}) ((1 - lambda) bootstrap_{t+1} + lambda G_{t+1})

        The critic's inputs at ``t`` are the state *after* step ``t``, and ``bootstrap`` is that state's imagined
        return. The inputs get a gradient. The last step has no term. One that ends an episode, or that comes
        before an "is_init", adds zero.
        """
        if isinstance(horizon, int | float) and horizon < 1:
            raise InputError(f"horizon is {horizon}. Pass 1 or more.")
        check_unit_interval(lmbda, "lmbda")
        bootstrap, dim = step.scalar("bootstrap").detach(), step.time_dim
        ends = either(step.done, ~step.timeline.continues, "done")
        reward, ends, terminated = (
            expand(x, bootstrap.shape, "the reward or a flag") for x in (step.reward.detach(), ends, step.terminated)
        )
        is_followed = shift_back(step.flowing.live(bootstrap), dim, False)
        later = partial(shift_back, dim=dim, last=0)
        cut = later(ends | ~is_followed)
        returns = td_lambda(1 - 1 / horizon, lmbda, later(bootstrap), later(reward), cut, later(terminated), dim)
        error = self._errors(step, returns.masked_fill(ends, 0))[0]  # Those returns belong to another episode.
        steps = self.batch_reader.steps(meet(step.states.mask, is_followed), step.loss_weights)
        loss = steps.reduce(error.masked_fill(expand(ends, error.shape, "done"), 0))
        loss = loss.narrow(dim, 0, loss.shape[dim] - 1) if step.reduction == "none" else loss
        return TensorDict({"loss_replay_value": loss}, batch_size=[])

    def _errors(self, step: Transitions, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return each step's loss, and the detached distance to the slow critic that is a part of it."""
        check_choice("value_loss", self.value_loss, _DISTANCES)
        predicted = self._prediction(self.critic.run(step.now))
        if self.value_loss != "two_hot":
            check_one_value(step, predicted, target)
        error = self._distance(predicted, target.detach())
        if self.critic.targets is None:
            return error, torch.zeros_like(error)
        with torch.no_grad():
            slow = self._value(self.critic.target.run(step.now))
        slow_error = self._distance(predicted, slow)
        return error + self.slow_critic_regularization.to(error.dtype) * slow_error, slow_error.detach()

    def _prediction(self, frame: Frame) -> Tensor:
        """Return the value, or for "two_hot" its logits."""
        if self.value_loss != "two_hot":
            return self._value(frame)
        # Critics for older versions of TorchRL write their logits as the value.
        has_logits = self.tensor_keys.value_logits in frame.written or frame.step.keys.is_required("value_logits")
        logits = widen(self.critic.written(frame, "value_logits" if has_logits else "value"))
        if logits.shape[-1:] != self.value_bins.shape:
            raise InputError(
                f"the critic's output has shape {list(logits.shape)}. Write {len(self.value_bins)} logits as "
                f"{show(self.tensor_keys.value_logits)}, or change num_value_bins or value_loss."
            )
        return logits

    def _value(self, frame: Frame) -> Tensor:
        keys = self.tensor_keys
        if self.value_loss == "two_hot" and not (keys.value in frame.written and keys.value_logits in frame.written):
            return two_hot_decode(self._prediction(frame), self.value_bins)
        return frame.step.layout.numbers(keys.value, widen(self.critic.written(frame, "value")))

    def _distance(self, predicted: Tensor, target: Tensor) -> Tensor:
        if self.value_loss == "two_hot":
            return two_hot_cross_entropy(predicted, expand(target, predicted.shape[:-1], "the target"), self.value_bins)
        return (symlog(predicted) - symlog(expand(target, predicted.shape, "the target"))).square()

    def list_inputs(self) -> list[Key]:
        return [*reads(self.value_model), "lambda_target"]

    def list_outputs(self) -> list[Key]:
        return ["loss_value", "value_slow_loss"]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(sparing(fn, self.value_bins), recurse)
