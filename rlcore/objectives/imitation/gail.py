"""The discriminator of generative adversarial imitation learning (Ho and Ermon, 2016)."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.entries import leaves
from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key, is_under, join, parts
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Outputs
from rlcore.functional.host import refuse_if
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, per_step, widen
from rlcore.networks.calling import reads
from rlcore.objectives.common import LossModule

__all__ = ["GAILLoss"]

_COUNTERPARTS = {"expert_observation": "collector_observation", "expert_action": "collector_action"}
_LOWEST_LOG = -100.0  # As in torch's binary cross-entropy.


def _cross_entropy(probability: Tensor, label: Tensor) -> Tensor:
    """torch's binary cross-entropy, which here also runs under autocast, and passes a NaN on."""
    message = "discriminator_network gives a number outside [0, 1]. End it with a sigmoid."
    refuse_if(((probability < 0) | (probability > 1)).any(), message)
    right = torch.where(label == 1, probability, 1 - probability)
    return -right.masked_fill(right == 0, 1).log().masked_fill(right == 0, _LOWEST_LOG)


def _leaves(key: Key, entry: Tensor | TensorDict) -> list[tuple[Key, Tensor]]:
    return [(key, entry)] if isinstance(entry, Tensor) else list(leaves(key, entry))


def _between(first: Tensor, second: Tensor) -> Tensor:
    """Draw each number between two others. Integers, such as one-hot actions and pixels, become floats."""
    share = torch.rand_like(first, dtype=torch.get_default_dtype())
    dtype = first.dtype if first.is_floating_point() else share.dtype
    return torch.lerp(first.to(dtype), second.to(dtype), share.to(dtype))


class GAILLoss(LossModule):
    """Teaches a discriminator to tell the expert's steps from the policy's (Ho and Ermon, 2016)::

        loss    = -log D(s_expert, a_expert) - log(1 - D(s_policy, a_policy)) + gp_loss
        gp_loss = gp_lambda mean (|grad D(x)| - 1)^2,    each number of x between the expert's and the policy's

    ``D`` is the probability of the expert, so a policy's reward is ``-log(1 - D)``. The paper's ``D`` is that of the
    policy. Each row of the batch has an expert's step, in "observation" and "action", and one of the policy's, in
    "collector_observation" and "collector_action". A mask leaves out both. Returns ``loss``, and with the penalty
    (Gulrajani et al., 2017) also ``gp_loss``, detached.

    >>> from tensordict.nn import TensorDictModule
    >>> from torchrl.modules import MLP
    >>> from rlcore import toy
    >>> network = MLP(5, 1, num_cells=[8]).append(torch.nn.Sigmoid())
    >>> loss = GAILLoss(TensorDictModule(network, ["observation", "action"], ["d_logits"]), use_grad_penalty=True)
    >>> expert, own = toy.batch(), toy.batch()
    >>> expert["collector_observation"], expert["collector_action"] = own["observation"], own["action"]
    >>> loss(expert)["loss"].backward()

    Args:
        discriminator_network: reads the expert's keys, and writes ``discriminator_pred``. That is a probability,
            although its default key is "d_logits". For logits, assign another ``loss_function``.
        use_grad_penalty: add ``gp_loss``.
        gp_lambda: its weight.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        expert_action: Key = "action"
        expert_observation: Key = "observation"
        collector_action: Key = "collector_action"
        collector_observation: Key = "collector_observation"
        discriminator_pred: Key = "d_logits"

    discriminator_network: TensorDictModuleBase
    gp_lambda: Coefficient
    #: The error of each output against its label, which is 1 for the expert. For a discriminator that gives logits,
    #: assign ``torch.nn.BCEWithLogitsLoss(reduction="none")``.
    loss_function: Callable[[Tensor, Tensor], Tensor]

    def __init__(
        self,
        discriminator_network: TensorDictModuleBase,
        *,
        use_grad_penalty: bool = False,
        gp_lambda: float = 10,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(reduction=reduction)
        self.discriminator = self.add_network(
            "discriminator_network", discriminator_network, "discriminator_pred", role="model"
        )
        self.add_coefficients(gp_lambda=gp_lambda)
        self.use_grad_penalty = use_grad_penalty
        self.loss_function = _cross_entropy

    def compute(self, step: Transitions) -> Outputs:
        expert, policy = self._inputs(step)
        frames = [self._frame(step, side) for side in (expert, policy)]
        if self.discriminator.behaviour(frames[0]).time != "none":
            raise InputError(
                "discriminator_network remembers earlier steps, and the batch cannot say where the policy's episodes "
                "end. Make each sequence one entry of a batch that has no time dimension."
            )
        # One pass, so that batch statistics cannot tell the two apart.
        outputs = (
            self.discriminator(Frame.concatenate(frames)).chunk(2) if step.ndim else map(self.discriminator, frames)
        )
        of_expert, of_policy = outputs
        errors = self._errors(step, of_expert, 1) + self._errors(step, of_policy, 0)
        if not self.use_grad_penalty:
            return {"loss": step.reduce(errors)}
        penalty = self.gp_lambda.to(errors.dtype) * step.reduce(self._penalties(step, expert, policy), "mean")
        return {"loss": step.reduce(errors + penalty), "gp_loss": penalty.detach()}

    def _inputs(self, step: Transitions) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        """Return the tensors that the discriminator reads of the expert's steps, and the policy's under those keys."""
        read, expert, policy = reads(self.discriminator_network), {}, {}
        for key in read:
            if not any(is_under(key, step.key(role)) for role in _COUNTERPARTS):
                raise InputError(
                    f"discriminator_network reads {show(key)}, of which the batch has no version for the policy. Name "
                    "it with set_keys(expert_observation=...) or set_keys(expert_action=...), or make it part of one."
                )
        for roles in _COUNTERPARTS.items():
            keys = [key for key in read if is_under(key, step.key(roles[0]))]
            if not keys and step.keys.chosen.keys().isdisjoint(roles):
                continue
            root, own_root = (step.find(role)[0] for role in roles)
            for key, value in [leaf for one in keys for leaf in _leaves(one, step.now[one])]:
                own = join(own_root, parts(key)[len(parts(root)) :])
                expert[key], policy[key] = value, step.now[own]
                if roles[0] == "expert_action":  # Its graph would lead into the policy.
                    expert[key], policy[key] = value.detach(), policy[key].detach()
                if value.shape != policy[key].shape:
                    raise InputError(
                        f"{show(key)} has shape {list(value.shape)} and {show(own)} has shape "
                        f"{list(policy[key].shape)}. Store the expert's and the policy's steps in one form."
                    )
        return expert, policy

    def _frame(self, step: Transitions, side: dict[Key, Tensor]) -> Frame:
        """Lay one side's tensors over the batch, also within each TensorDict that the discriminator reads whole."""
        nested = [key for key in reads(self.discriminator_network) if key not in side]
        return step.now.with_entries({**side, **{key: TensorDict(side, step.batch_size)[key] for key in nested}})

    def _errors(self, step: Transitions, output: Tensor, label: int) -> Tensor:
        step.layout.numbers(self.tensor_keys.discriminator_pred, output)  # It refuses several numbers for a step.
        errors = self.loss_function(step.keep(output, 0.5), torch.full_like(output, label))
        if errors.shape != output.shape:
            raise InputError('loss_function does not give one error for each step. Build it with reduction="none".')
        return errors

    def _penalties(self, step: Transitions, expert: dict[Key, Tensor], policy: dict[Key, Tensor]) -> Tensor:
        """Return ``(|grad D| - 1)^2`` for each step."""
        is_trained, is_inferring = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        with torch.inference_mode(False) if is_inferring else nullcontext(), torch.enable_grad():
            mixed = {key: _between(expert[key], policy[key]).requires_grad_() for key in expert}
            output = per_step(self.discriminator(self._frame(step, mixed)), step.ndim)
            counted = step.keep(torch.ones_like(output))
            slopes = torch.autograd.grad(
                output, list(mixed.values()), counted, create_graph=is_trained, materialize_grads=True
            )
        for key, slope in zip(mixed, slopes, strict=True):
            if slope.shape[: output.ndim] != output.shape:
                raise InputError(
                    f"{show(key)} is not one for each agent, so no agent has a gradient penalty of its own."
                )
        flat = torch.cat([widen(slope).reshape(*output.shape, -1) for slope in slopes], -1)
        return torch.square(torch.linalg.vector_norm(flat, dim=-1) - 1)

    def list_inputs(self) -> list[Key]:
        named = self.batch_reader.named(*_COUNTERPARTS, *_COUNTERPARTS.values())
        return sorted([*named, *reads(self.discriminator_network)], key=str)  # The order of positional tensors.

    def list_outputs(self) -> list[Key]:
        return ["loss", "gp_loss"] if self.use_grad_penalty else ["loss"]
