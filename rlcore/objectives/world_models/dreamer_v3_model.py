"""DreamerV3's world model (Hafner et al., 2023)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlcore.batch.errors import check_choice, show
from rlcore.batch.keys import BatchKeys, Key, each, join
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import HandedOn, Outputs
from rlcore.functional.categorical import check_unimix, one_sided_kls
from rlcore.functional.reduction import Reducer
from rlcore.functional.shapes import InputError, check_unit_interval, expand, per_step, sum_to, widen
from rlcore.functional.two_hot import symexp_bins, symlog, two_hot_cross_entropy
from rlcore.functional.value import distance_loss
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.predictions import do_without_flags, leading_dims, with_finite_end
from rlcore.objectives.world_models.imagination import run_world_model
from rlcore.objectives.world_models.precision import sparing

__all__ = ["DreamerV3ModelLoss"]


def _predicted(modelled: Transitions, role: str) -> Tensor:
    return widen(modelled.find(role, ahead=True)[1])


class DreamerV3ModelLoss(LossModule):
    """DreamerV3's world model (Hafner et al., 2023), with a posterior ``q`` and a prior ``p`` of each variable::

        loss_model_reco     = lambda_reco d(symlog(observation), symlog(its reconstruction))
        loss_model_reward   = lambda_reward cross_entropy(two_hot(reward), its logits)
        loss_model_continue = lambda_continue cross_entropy(continue_target_scale (1 - terminated), its logit)

        # kl_mode="separate", as in the paper: summed over the variables
        loss_model_dynamic        = lambda_kl lambda_dynamic max(free_bits, sum KL(sg(q) || p))
        loss_model_representation = lambda_kl lambda_representation max(free_bits, sum KL(q || sg(p)))

        # kl_mode="balanced": averaged over the variables
        loss_model_kl = lambda_kl (kl_alpha max(free_bits, KL(sg(q) || p))
                                   + (1 - kl_alpha) max(free_bits, KL(q || sg(p))))

    The paper has ``kl_mode="separate", unimix=0.01, lambda_continue=1``. Reads the model's inputs, and ``pixels``,
    ``reward`` and the flags under "next". ``pixels`` may be any observation; it and ``reco_pixels`` may be two lists
    of keys, whose losses add up. Returns the losses, and the batch with all that the model wrote. A terminal
    observation that is not finite reaches the model as zeros, and is left out of the reconstruction.

    >>> from rlcore import toy
    >>> loss = DreamerV3ModelLoss(toy.dreamer_v3().world_model, kl_mode="separate", lambda_continue=1.0)
    >>> loss.set_keys(pixels="observation", reco_pixels="reco_observation")
    >>> out, posterior = loss(toy.dreamer_batch())

    Args:
        world_model: writes under "next" ``prior_logits`` and ``posterior_logits`` of shape ``[..., variables,
            classes]``, ``reco_pixels``, ``reward_logits`` and ``continue_pred``.
        lambda_kl: the weight of all divergences.
        lambda_reco: the weight of the reconstruction.
        lambda_reward: the weight of the reward's prediction.
        lambda_continue: the weight of the prediction that the episode goes on. With 0 there is no such term.
        kl_mode: "balanced" or "separate".
        lambda_dynamic: with "separate", the weight of the term that trains the prior.
        lambda_representation: with "separate", the weight of the term that trains the posterior.
        unimix: the share of the uniform distribution that is mixed into prior and posterior.
        continue_target_scale: the target where the episode goes on, in (0, 1]. Below 1 it teaches a discount.
        kl_alpha: with "balanced", the share of the term that trains the prior.
        free_bits: the divergence, in nats, below which there is no gradient.
        reco_loss: the distance ``d``: "l1" or "l2".
        reco_symlog: whether to compare symlogs, or a list with that for each observation. Without them an observation
            of integers is divided by 255; one of bools is not.
        reward_two_hot: if false the model writes a ``reward``, and the loss is the squared error of its symlog.
        num_reward_bins: how many logits the reward has.
        global_average: average the reconstruction over features instead of summing.
        detach_output: hand the model's outputs on without their graph.
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        reward: Key = "reward"
        reward_logits: Key = "reward_logits"
        true_reward: Key = "true_reward"
        prior_logits: Key = "prior_logits"
        posterior_logits: Key = "posterior_logits"
        pixels: Key | list[Key] = "pixels"
        reco_pixels: Key | list[Key] = "reco_pixels"
        continue_pred: Key = "continue_pred"
        done: Key = "done"
        terminated: Key = "terminated"

    world_model: nn.Module
    reward_bins: Tensor
    lambda_kl: Coefficient
    lambda_reco: Coefficient
    lambda_reward: Coefficient
    lambda_continue: Coefficient
    lambda_dynamic: Coefficient
    lambda_representation: Coefficient
    continue_target_scale: Coefficient
    kl_alpha: Coefficient
    free_bits: Coefficient

    def __init__(
        self,
        world_model: nn.Module,
        *,
        lambda_kl: float = 1.0,
        lambda_reco: float = 1.0,
        lambda_reward: float = 1.0,
        lambda_continue: float = 0.0,
        kl_mode: Literal["balanced", "separate"] = "balanced",
        lambda_dynamic: float = 1.0,
        lambda_representation: float = 0.1,
        unimix: float = 0.0,
        continue_target_scale: float = 1.0,
        kl_alpha: float = 0.8,
        free_bits: float = 1.0,
        reco_loss: Literal["l1", "l2"] = "l2",
        reco_symlog: bool | list[bool] = True,
        reward_two_hot: bool = True,
        num_reward_bins: int = 255,
        global_average: bool = False,
        detach_output: bool = True,
    ) -> None:
        super().__init__()
        check_unit_interval(kl_alpha, "kl_alpha")
        if not 0 < continue_target_scale <= 1:
            raise InputError(f"continue_target_scale is {continue_target_scale}. Pass a value in (0, 1].")
        self.register_buffer("reward_bins", symexp_bins(num_reward_bins))
        if hasattr(world_model, "in_keys"):
            self.add_network("world_model", world_model, role="model")  # type: ignore[arg-type]
        else:  # It gets the whole batch, so it need not say what it reads.
            self.world_model = world_model
        self.add_coefficients(lambda_kl=lambda_kl, lambda_reco=lambda_reco, lambda_reward=lambda_reward)
        self.add_coefficients(lambda_dynamic=lambda_dynamic, lambda_representation=lambda_representation)
        self.add_coefficients(lambda_continue=lambda_continue, continue_target_scale=continue_target_scale)
        self.add_coefficients(kl_alpha=kl_alpha, free_bits=free_bits)
        self.kl_mode = kl_mode
        self.unimix = check_unimix(unimix)
        self.reco_loss = reco_loss
        self.reco_symlog = reco_symlog
        self.global_average = global_average
        self.reward_two_hot = reward_two_hot
        self.num_reward_bins = num_reward_bins
        self.detach_output = detach_output
        self._predicts_ends = bool(lambda_continue)
        self._check_choices()
        self.refuse_changes("num_reward_bins", *([] if lambda_continue else ["lambda_continue"]))

    def _check_choices(self) -> None:
        check_choice("kl_mode", self.kl_mode, ("balanced", "separate"))
        check_choice("reco_loss", self.reco_loss, ("l1", "l2"))

    def compute(self, step: Transitions) -> HandedOn:
        self._check_choices()
        if not self._predicts_ends:
            do_without_flags(step)
        steps, modelled = step.states, run_world_model(self.world_model, step)
        posterior, prior = _predicted(modelled, "posterior_logits"), _predicted(modelled, "prior_logits")
        outputs = self._divergences(steps, posterior, prior, max(step.ndim, posterior.ndim - 2))
        outputs["loss_model_reco"] = self.lambda_reco * self._reconstruction(step, modelled)
        outputs["loss_model_reward"] = self.lambda_reward * steps.reduce(self._reward_error(step, modelled))
        if self._predicts_ends:
            logit = per_step(_predicted(modelled, "continue_pred"), step.ndim)
            goes_on = ~expand(step.terminated, logit.shape, "terminated")
            target = goes_on * self.continue_target_scale.to(logit.dtype)
            surprise = F.binary_cross_entropy_with_logits(logit, target, reduction="none")
            outputs["loss_model_continue"] = self.lambda_continue * steps.reduce(surprise)
        columns = {name: loss.to(posterior.dtype)[None] for name, loss in outputs.items()}
        return columns, modelled.batch.data if self.detach_output else modelled.batch

    def _divergences(self, steps: Reducer, posterior: Tensor, prior: Tensor, ndim: int) -> Outputs:
        sides = one_sided_kls(posterior, prior, self.unimix)
        dynamic, representation = (
            (sum_to(kl, ndim) if self.kl_mode == "separate" else kl).clamp_min(self.free_bits.to(kl.dtype))
            for kl in sides
        )
        if self.kl_mode == "separate":
            return {
                "loss_model_dynamic": self.lambda_kl * self.lambda_dynamic * steps.reduce(dynamic),
                "loss_model_representation": self.lambda_kl * self.lambda_representation * steps.reduce(representation),
            }
        balanced = self.kl_alpha * dynamic + (1 - self.kl_alpha) * representation
        return {"loss_model_kl": self.lambda_kl * steps.reduce(balanced)}

    def _reconstruction(self, step: Transitions, modelled: Transitions) -> Tensor:
        stored, decoded = each(self.tensor_keys.pixels), each(self.tensor_keys.reco_pixels)
        squashed = self.reco_symlog if isinstance(self.reco_symlog, list | tuple) else [self.reco_symlog] * len(stored)
        if not 0 < len(stored) == len(decoded) == len(squashed):
            raise InputError(
                f"pixels is {show(stored)}, reco_pixels is {show(decoded)} and reco_symlog is {self.reco_symlog}. "
                "Give one of each for every observation."
            )

        def entry(key: Key, role: str) -> Tensor:
            found: Tensor | None = modelled.lookup(key, ahead=True)
            if found is None:
                raise modelled.missing(join("next", key), role)
            return per_step(found, step.ndim)

        losses = []
        for key, reco_key, is_squashed in zip(stored, decoded, squashed, strict=True):
            observation, reco = entry(key, "pixels").detach(), widen(entry(reco_key, "reco_pixels"))
            step.entries.note("pixels", key, observation, ahead=True)
            target = widen(observation) if observation.is_floating_point() else observation.to(reco.dtype)
            if is_squashed:
                target, reco = symlog(target), symlog(reco)
            elif not (observation.is_floating_point() or observation.dtype is torch.bool):
                target = target / 255
            steps, errors = with_finite_end(step, step.states, key), distance_loss(reco, target, self.reco_loss)
            errors = errors.unsqueeze(-1).flatten(min(errors.ndim, leading_dims(step, steps, key, errors)))
            losses.append(steps.reduce(errors.mean(-1) if self.global_average else errors.sum(-1)))
        return sum(losses[1:], losses[0])

    def _reward_error(self, step: Transitions, modelled: Transitions) -> Tensor:
        if not self.reward_two_hot:
            predicted = step.layout.numbers(self.tensor_keys.reward, _predicted(modelled, "reward"))
            return distance_loss(symlog(predicted), symlog(expand(step.reward, predicted.shape, "the reward")), "l2")
        # Models for older versions of TorchRL write their logits as the reward.
        has_logits = modelled.find("reward_logits", ahead=True, required=False)[1] is not None
        logits = _predicted(modelled, "reward_logits" if has_logits else "reward")
        if logits.shape[-1:] != self.reward_bins.shape:
            raise InputError(
                f"the model predicts the reward with shape {list(logits.shape)}. Write {self.num_reward_bins} logits "
                f"as {show(join('next', self.tensor_keys.reward_logits))}, or change num_reward_bins or reward_two_hot."
            )
        return two_hot_cross_entropy(logits, expand(step.reward, logits.shape[:-1], "the reward"), self.reward_bins)

    def list_inputs(self) -> list[Key]:
        flags = ["terminated"] if self._predicts_ends else []
        return [*getattr(self.world_model, "in_keys", ()), *self.batch_reader.named_ahead("pixels", "reward", *flags)]

    def list_outputs(self) -> list[Key]:
        divergences = ["dynamic", "representation"] if self.kl_mode == "separate" else ["kl"]
        ends = ["continue"] if self._predicts_ends else []
        return [f"loss_model_{name}" for name in (*divergences, "reco", "reward", *ends)]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(sparing(fn, self.reward_bins), recurse)
