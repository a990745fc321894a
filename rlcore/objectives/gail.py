"""The discriminator of generative adversarial imitation learning (Ho and Ermon, 2016)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Frame, Transitions
from rlcore.core.arguments import with_all_arguments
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


def _log(probability: Tensor) -> Tensor:
    """The logarithm, which at 0 is finite and has no gradient."""
    is_zero = probability == 0
    return probability.masked_fill(is_zero, 1).log().masked_fill(is_zero, _LOWEST_LOG)


@with_all_arguments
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
            although its default key is "d_logits".
        use_grad_penalty: add ``gp_loss``.
        gp_lambda: its weight.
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

    def compute(self, step: Transitions) -> Outputs:
        expert, policy = self._inputs(step)
        if self.discriminator.behaviour(step.now.with_entries(expert)).time in ("past", "whole episode"):
            raise InputError(
                "discriminator_network remembers earlier steps, and the batch cannot say where the policy's episodes "
                "end. Make each sequence one entry of a batch that has no time dimension."
            )
        # One pass, so that batch statistics cannot tell the two apart.
        both = self.discriminator(Frame.concatenate([step.now.with_entries(one) for one in (expert, policy)]))
        of_expert, of_policy = (self._checked(step, half) for half in both.chunk(2))
        errors = -_log(of_expert) - _log(1 - of_policy)
        if not self.use_grad_penalty:
            return {"loss": step.reduce(errors)}
        penalty = self.gp_lambda.to(errors.dtype) * step.reduce(self._penalties(step, expert, policy), "mean")
        return {"loss": step.reduce(errors + penalty), "gp_loss": penalty.detach()}

    def _inputs(self, step: Transitions) -> tuple[dict[Key, Tensor], dict[Key, Tensor]]:
        """Return what the discriminator reads of the expert's steps, and the policy's under the same keys."""
        roles = {step.key(role): role for role in _COUNTERPARTS}
        expert, policy = {}, {}
        for key in reads(self.discriminator_network):
            if key not in roles:
                raise InputError(
                    f"discriminator_network reads {show(key)}, of which the batch has no version for the policy. Name "
                    "it with set_keys(expert_observation=...) or set_keys(expert_action=...), or make it part of one."
                )
            own = step.find(_COUNTERPARTS[roles[key]])[0]
            expert[key], policy[key] = step.now[step.find(roles[key])[0]].detach(), step.now[own].detach()
            if expert[key].shape != policy[key].shape:
                raise InputError(
                    f"{show(key)} has shape {list(expert[key].shape)} and {show(own)} has shape "
                    f"{list(policy[key].shape)}. Store the expert's and the policy's steps in one form."
                )
        return expert, policy

    def _checked(self, step: Transitions, output: Tensor) -> Tensor:
        step.layout.numbers(self.tensor_keys.discriminator_pred, output)  # It refuses several numbers for a step.
        probability = step.keep(output, 0.5)
        message = "discriminator_network gives a number outside [0, 1]. End it with a sigmoid."
        refuse_if(((probability < 0) | (probability > 1)).any(), message)
        return probability

    def _penalties(self, step: Transitions, expert: dict[Key, Tensor], policy: dict[Key, Tensor]) -> Tensor:
        """Return ``(|grad D| - 1)^2`` for each step."""
        mixed, is_trained = {}, torch.is_grad_enabled()
        for key in [key for key in map(step.key, _COUNTERPARTS) if key in expert]:
            if not expert[key].is_floating_point():
                raise InputError(
                    f"{show(key)} is {expert[key].dtype}, and the penalty needs its gradient. Store floats."
                )
            share = torch.rand_like(expert[key])
            mixed[key] = ((1 - share) * expert[key] + share * policy[key]).requires_grad_()
        with torch.enable_grad():
            probability = per_step(self.discriminator(step.now.with_entries(mixed)), step.ndim)
            slopes = torch.autograd.grad(
                step.keep(probability).sum(), list(mixed.values()), create_graph=is_trained, materialize_grads=True
            )
        for key, slope in zip(mixed, slopes, strict=True):
            if slope.shape[: probability.ndim] != probability.shape:
                raise InputError(
                    f"{show(key)} is not one for each agent, so no agent has a gradient penalty of its own."
                )
        flat = torch.cat([widen(slope).reshape(*probability.shape, -1) for slope in slopes], -1)
        return torch.square(torch.linalg.vector_norm(flat, dim=-1) - 1)

    def list_inputs(self) -> list[Key]:
        return [*self.batch_reader.named(*_COUNTERPARTS, *_COUNTERPARTS.values()), *reads(self.discriminator_network)]

    def list_outputs(self) -> list[Key]:
        return ["loss", "gp_loss"] if self.use_grad_penalty else ["loss"]
