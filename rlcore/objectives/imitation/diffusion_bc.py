"""Behaviour cloning for a diffusion policy (Chi et al., 2023)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, cast

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key
from rlcore.batch.transitions import Transitions
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, widen
from rlcore.functional.value import distance_loss
from rlcore.networks.sequences.batch_stats import output_of
from rlcore.objectives.common import LossModule

__all__ = ["DiffusionBCLoss"]


class _Diffusion(Protocol):
    score_network: nn.Module
    num_steps: int

    def add_noise(self, clean_action: Tensor, t: Tensor, /) -> tuple[Tensor, Tensor]: ...


class DiffusionBCLoss(LossModule):
    """Teaches a diffusion policy to find the noise in a demonstrated action (Ho et al., 2020; Chi et al., 2023)::

        loss_diffusion_bc = (score(sqrt(abar_k) a + sqrt(1 - abar_k) eps, s, k) - eps)^2

    Each step draws its own level ``k``, uniformly, and its own normal ``eps``. Reads ``action``, and
    ``observation``, which starts as the actor's input. Returns ``loss_diffusion_bc``.

    >>> from torchrl.modules import DiffusionActor
    >>> from rlcore import toy
    >>> actor = DiffusionActor(action_dim=2, obs_dim=3, num_steps=10)
    >>> DiffusionBCLoss(actor)(toy.batch())["loss_diffusion_bc"].backward()

    Args:
        actor_network: torchrl's ``DiffusionActor``, or a ``TensorDictModule`` whose module likewise has ``num_steps``,
            ``add_noise(action, k)`` and a ``score_network`` of the noisy action, the observation and ``k``, joined.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        action: Key = "action"
        observation: Key = "observation"

    actor_network: TensorDictModule
    actor_terms = ("loss_diffusion_bc",)

    def __init__(self, actor_network: TensorDictModule, *, reduction: Reduction = "mean") -> None:
        super().__init__(reduction=reduction)
        self.add_network("actor_network", actor_network, "action")
        for name in ("add_noise", "score_network", "num_steps"):
            if not hasattr(getattr(actor_network, "module", None), name):
                raise TypeError(f"actor_network.module has no {name}. Pass a torchrl.modules.DiffusionActor.")
        self.adopt_keys(observation=actor_network.in_keys[0])

    def compute(self, step: Transitions) -> Outputs:
        diffusion = cast(_Diffusion, self.actor_network.module)
        observation = step.now[step.find("observation")[0]]
        action, steps = step.action.detach(), observation.shape[:-1]
        action = action.unsqueeze(-1) if action.shape == steps else action
        if action.shape[:-1] != steps or len(steps) < step.ndim or not action.is_floating_point():
            raise InputError(
                f"{show(self.tensor_keys.action)} is {action.dtype} of shape {list(action.shape)}, and the observation "
                f"has shape {list(observation.shape)}. Store one vector of floats of each for every step."
            )
        level = torch.randint(0, diffusion.num_steps, steps, device=action.device)
        noisy, noise = diffusion.add_noise(action, level)
        joined = torch.cat([noisy, observation, level.unsqueeze(-1).to(noisy.dtype)], -1)
        predicted = step.keep(widen(output_of(diffusion.score_network, joined, step)))
        return {"loss_diffusion_bc": step.reduce(distance_loss(predicted, widen(noise), "l2"))}

    def list_inputs(self) -> list[Key]:
        return self.batch_reader.named("observation", "action")

    def list_outputs(self) -> list[Key]:
        return ["loss_diffusion_bc"]
