"""Action chunking with transformers (Zhao et al., 2023)."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key, is_under, join, parts
from rlcore.batch.transitions import Transitions
from rlcore.core.coefficients import Coefficient
from rlcore.core.terms import Outputs
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, align, widen
from rlcore.functional.value import distance_loss
from rlcore.networks.calling import reads
from rlcore.objectives.common import LossModule

__all__ = ["ACTLoss"]


class ACTLoss(LossModule):
    """A variational autoencoder of action chunks, given the observation (Zhao et al., 2023)::

        loss_act = mean |chunk - predicted chunk| + kl_weight KL(N(mu, exp(log_var)) || N(0, I))

    The mean is over a chunk's steps and action dimensions, and the divergence is summed over the latent's. Reads
    ``observation``, and ``action_chunk`` of shape ``[..., steps, action]``. A ``loss_mask_key`` of shape
    ``[..., steps]`` leaves out a chunk's padded steps, and such a ``loss_weight`` weighs its steps. Also returns
    ``loss_reconstruction`` and ``loss_kl``, which are detached and no part of ``total``.

    >>> from tensordict import TensorDict
    >>> from tensordict.nn import TensorDictModule
    >>> layer = torch.nn.Linear(3, 10)
    >>> def model(observation, chunk):
    ...     return layer(observation).unflatten(-1, (5, 2)), chunk.mean(-2), chunk.var(-2).log()
    >>> actor = TensorDictModule(model, ["observation", "action_chunk"], ["action_pred", "mu", "log_var"])
    >>> batch = TensorDict({"observation": torch.randn(8, 3), ("vla_action", "chunk"): torch.randn(8, 5, 2)}, [8])
    >>> ACTLoss(actor)(batch)["loss_act"].backward()

    Args:
        actor_network: writes ``action_pred``, ``mu`` and ``log_var``, as torchrl's ``ACTModel`` does. What it reads as
            "observation" and "action_chunk" are the entries that those two keys name.
        kl_weight: the weight of the divergence, the paper's beta.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        observation: Key = "observation"
        action_chunk: Key = ("vla_action", "chunk")
        action_pred: Key = "action_pred"
        mu: Key = "mu"
        log_var: Key = "log_var"

    actor_network: TensorDictModuleBase
    kl_weight: Coefficient
    actor_terms = ("loss_act",)
    excluded_terms = ("loss_reconstruction", "loss_kl")

    def __init__(
        self, actor_network: TensorDictModuleBase, *, kl_weight: float = 10.0, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.actor = self.add_network("actor_network", actor_network, "action_pred")
        self.add_coefficients(kl_weight=kl_weight)

    def compute(self, step: Transitions) -> Outputs:
        chunk = self._chunk(step)
        if "observation" in step.keys.chosen:
            step.find("observation")
        given = {key: step.now[join(step.find(role)[0], rest)] for key, (role, rest) in self._renamed().items()}
        result = self.actor.run(step.now.with_entries(given))
        predicted, mu, log_var = (widen(self.actor.written(result, role)) for role in ("action_pred", "mu", "log_var"))
        errors = distance_loss(step.keep(predicted), chunk, "l1")
        shares = step.live(errors).to(errors.dtype)
        if step.loss_weights is not None and step.loss_weights.ndim > errors.ndim - 2:  # ``reduce`` takes their mean.
            shares = step.keep(shares * align(step.loss_weights, errors.shape, "loss_weight").to(errors.dtype))
        total = shares.sum((-2, -1))
        reconstruction = (shares * errors).sum((-2, -1)) / torch.where(total == 0, 1, total)
        if mu.shape != log_var.shape or mu.shape[:-1] != reconstruction.shape:
            raise InputError(
                f"mu has shape {list(mu.shape)} and log_var has shape {list(log_var.shape)}. Make the actor give one "
                f"vector of each for the chunks {list(reconstruction.shape)}."
            )
        kl = (mu.square() + log_var.expm1() - log_var).sum(-1) / 2
        return {
            "loss_act": step.reduce(reconstruction + self.kl_weight.to(kl.dtype) * kl),
            "loss_reconstruction": step.reduce(reconstruction.detach()),
            "loss_kl": step.reduce(kl.detach()),
        }

    def _chunk(self, step: Transitions) -> Tensor:
        key = step.find("action_chunk")[0]
        chunk = widen(step.keep(step.now[key].detach()))
        if chunk.ndim < step.ndim + 2:
            raise InputError(
                f"{show(key)} has shape {list(chunk.shape)} in a batch of size {list(step.batch_size)}. Give it the "
                "shape [..., steps, action] after the batch's dimensions."
            )
        return chunk

    def _renamed(self) -> dict[Key, tuple[str, tuple[str, ...]]]:
        """Return the actor's inputs that stand for an accepted key, each with its role and its place in that entry."""
        inputs, found = reads(self.actor_network), {}
        for role in ("observation", "action_chunk"):
            name, stored = join(self.batch_reader.keys.group or (), role), getattr(self.tensor_keys, role)
            name = stored if any(is_under(key, stored) for key in inputs) else name
            found.update({key: (role, parts(key)[len(parts(name)) :]) for key in inputs if is_under(key, name)})
        return found

    def list_inputs(self) -> list[Key]:
        renamed = self._renamed()
        others = [key for key in reads(self.actor_network) if key not in renamed]
        return [*self.batch_reader.named(*[role for role, _ in renamed.values()], "action_chunk"), *others]

    def list_outputs(self) -> list[Key]:
        return ["loss_act", "loss_reconstruction", "loss_kl"]
