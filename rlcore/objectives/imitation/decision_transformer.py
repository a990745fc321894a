"""The decision transformer (Chen et al., 2021), and its online form (Zheng et al., 2022)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Distribution
from torchrl.data import Composite

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.compat.outputs import ScalarOutputMode, checked_output_mode, with_summaries
from rlcore.compat.overrides import overridable
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, any_to, widen
from rlcore.functional.value import Distance, distance_loss
from rlcore.networks.calling import reads, writes
from rlcore.networks.policies.actions import Spec
from rlcore.networks.policies.distributions import Discrete, wrap
from rlcore.networks.policy import Policy
from rlcore.objectives.common import LossModule
from rlcore.objectives.parts.bellman import checked_distance
from rlcore.objectives.parts.temperature import TargetEntropy, Temperature, alpha_attribute, target_entropy_attribute

__all__ = ["DTLoss", "OnlineDTLoss"]


@dataclass
class _SequenceKeys(BatchKeys):
    action_target: Key = "action"
    action_pred: Key = "action"

    @property
    def action(self) -> Key:
        """The name under which the reader, the policy and the temperature look for the stored action."""
        return self.action_target


def _stored_action(step: Transitions) -> Tensor:
    action: Tensor = step.action_at(step.find("action_target")[0], step)
    return action.detach()


def _inputs(keys: _SequenceKeys, actor: TensorDictModuleBase) -> list[Key]:
    """Return TorchRL's ``in_keys``, whose order is that of positional tensors."""
    return sorted([keys.action_target, keys.action_pred, *reads(actor)], key=str)


class DTLoss(LossModule):
    """The decision transformer (Chen et al., 2021): ``loss = d(pi(R_<=t, s_<=t, a_<t), a_t)``.

    ``R`` is the return to go, which ``reward2go`` computes. The context is either the batch's time dimension, or lies
    within each entry. Reads the actor's inputs and ``action_target``, and compares that with the actor's
    ``action_pred``. Returns ``loss``.

    >>> from rlcore import toy
    >>> DTLoss(toy.deterministic_actor())(toy.batch(size=(4, 10)))["loss"].backward()

    Args:
        actor_network: the policy: a TensorDict module that writes the action.
        loss_function: the distance ``d``: "l1", "l2" or "smooth_l1".
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        device: where to move the loss, with its actor.
    """

    @dataclass
    class _AcceptedKeys(_SequenceKeys):
        pass

    actor_network: TensorDictModuleBase
    actor_terms = ("loss",)

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        *,
        loss_function: Distance = "l2",
        reduction: Reduction | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.loss_function = checked_distance("loss_function", loss_function)
        self.actor = self.add_network("actor_network", actor_network, "action_pred")
        if device is not None:
            self.to(device)

    def compute(self, step: Transitions) -> Outputs:
        action, predicted = widen(_stored_action(step)), self.actor.written(self.actor.run(step.now), "action_pred")
        if not predicted.is_floating_point():
            raise InputError(
                f"actor_network writes {show(self.tensor_keys.action_pred)} as {predicted.dtype}, which has no "
                "gradient. For discrete actions, use BCLoss or OnlineDTLoss."
            )
        if action.shape == (*predicted.shape, 1) or predicted.shape == (*action.shape, 1):
            action = action.reshape(predicted.shape)
        return {"loss": step.reduce(distance_loss(step.keep(widen(predicted)), action, self.loss_function))}

    def list_inputs(self) -> list[Key]:
        return _inputs(self.tensor_keys, self.actor_network)

    def list_outputs(self) -> list[Key]:
        return ["loss"]


class OnlineDTLoss(LossModule):
    """The online decision transformer (Zheng et al., 2022), which keeps its entropy ``H`` above a target::

        loss_log_likelihood = -log pi(a_t | R_<=t, s_<=t, a_<t)
        loss_entropy        = -alpha H
        loss_alpha          = alpha (H - target_entropy)

    Reads the actor's inputs and ``action_target``. The last dimension of a continuous action is one action, and any
    before it are steps or agents. Also returns ``alpha`` and ``entropy``.

    >>> from rlcore import toy
    >>> loss = OnlineDTLoss(toy.gaussian_actor())
    >>> loss.total(loss(toy.batch(size=(4, 10)))).backward()

    Args:
        actor_network: a probabilistic policy that writes ``action_pred``.
        alpha_init: the entropy's first weight, ``alpha``.
        min_alpha: the lowest ``alpha``.
        max_alpha: the highest ``alpha``.
        fixed_alpha: do not learn ``alpha``.
        target_entropy: the entropy that ``alpha`` steers to; "auto" is minus the size of one agent's action.
        samples_mc_entropy: how many draws estimate an entropy that has no closed form.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
        scalar_output_mode: with ``reduction="none"``, leave out ``alpha`` and ``entropy`` ("exclude", the default), or
            keep them as "non_tensor" data.
    """

    @dataclass
    class _AcceptedKeys(_SequenceKeys):
        pass

    actor_network: TensorDictModuleBase
    actor_terms = ("loss_log_likelihood", "loss_entropy")
    log_alpha: Tensor
    alpha = alpha_attribute()
    target_entropy = target_entropy_attribute()

    def __init__(
        self,
        actor_network: TensorDictModuleBase,
        *,
        alpha_init: float = 1.0,
        min_alpha: float | None = None,
        max_alpha: float | None = None,
        fixed_alpha: bool = False,
        target_entropy: TargetEntropy = "auto",
        samples_mc_entropy: int = 1,
        reduction: Reduction | None = None,
        scalar_output_mode: ScalarOutputMode | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.actor = self.add_network("actor_network", actor_network, "action_pred")
        self.entropy_temperature = Temperature(self, alpha_init, min_alpha, max_alpha, fixed_alpha, target_entropy)
        self.samples_mc_entropy = samples_mc_entropy
        self.scalar_output_mode = checked_output_mode(scalar_output_mode)

    def compute(self, step: Transitions) -> Outputs:
        if "action_pred" in step.keys.chosen and step.key("action_pred") not in writes(self.actor_network):
            raise InputError(
                f"actor_network does not write {show(step.key('action_pred'))}. It writes "
                f"{show(writes(self.actor_network))}: name the right one with set_keys(action_pred=...)."
            )
        self.entropy_temperature.keep_within_bounds()
        policy, action = self.actor.policy(step.now), _stored_action(step)
        head, alpha = policy.head, self.alpha
        log_prob = head.log_prob(action, None if step.mask is None else any_to(step.mask, len(head.shape)))
        entropy = self.get_entropy_bonus(policy)
        if head.elementwise and len(head.shape) > step.ndim and action.is_floating_point():
            log_prob, entropy = log_prob.sum(-1), entropy.sum(-1)
        surplus = -self.entropy_temperature.shortfall(-entropy, step)
        return {
            "loss_log_likelihood": step.reduce(-log_prob),
            "loss_entropy": step.reduce(-alpha * entropy),
            "loss_alpha": step.reduce(self.log_alpha.exp() * step.keep(surplus)),
            "alpha": alpha,
            "entropy": step.mean(entropy.detach()),
        }

    @overridable
    def get_entropy_bonus(self, dist: Distribution | Policy) -> Tensor:
        """Return the entropy of each action; of a continuous one, from ``samples_mc_entropy`` draws."""
        head, count = dist.head if isinstance(dist, Policy) else wrap(dist), self.samples_mc_entropy
        if count < 1:
            raise InputError(f"samples_mc_entropy is {count}. Pass 1 or more.")
        # The log-probability of a one-hot sample has no gradient on average, although the sample is reparameterised.
        is_drawn = head.reparameterised and not isinstance(head.closed_form(), Discrete)
        return -head.rsample(count)[1].mean(0) if is_drawn else head.entropy(count)

    def get_action_spec(self) -> Spec | None:
        """Return the actor's spec of ``action_pred``, which gives the size of ``action_target`` too."""
        spec: Spec | None = getattr(self.actor_network, "spec", None)
        return spec.get(self.tensor_keys.action_pred, None) if isinstance(spec, Composite) else spec

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return with_summaries(outputs, self.reduction, self.scalar_output_mode, size)

    def list_inputs(self) -> list[Key]:
        return _inputs(self.tensor_keys, self.actor_network)

    def list_outputs(self) -> list[Key]:
        return ["loss_log_likelihood", "loss_entropy", "loss_alpha", "alpha", "entropy"]
