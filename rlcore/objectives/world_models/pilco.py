"""PILCO's cost of an uncertain state (Deisenroth and Rasmussen, 2011)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, cast

import torch
from tensordict import TensorDict
from torch import Tensor

from rlcore.batch.errors import show
from rlcore.batch.keys import BatchKeys, Key, team_key
from rlcore.batch.transitions import Transitions
from rlcore.core.key_lists import Returned
from rlcore.core.terms import Outputs
from rlcore.functional.moments import expected_saturating_cost
from rlcore.functional.reduction import Reduction
from rlcore.functional.shapes import InputError, widen
from rlcore.objectives.common import LossModule

__all__ = ["ExponentialQuadraticCost"]


def _check_weights(weights: Tensor) -> None:
    if weights.ndim != 2 or len(weights) != weights.shape[1]:
        raise InputError(f"weights has shape {list(weights.shape)}. Pass a square matrix; torch.diag makes one.")
    matrix = weights.detach().cpu().double()
    values = torch.linalg.eigvalsh((matrix + matrix.mT) / 2)
    rounding = len(values) * torch.finfo(weights.dtype if weights.is_floating_point() else torch.float32).eps
    if values[0] < -max(rounding, 1e-6) * values.abs().max():
        raise InputError(f"weights has the eigenvalue {float(values[0]):.3g}. Pass a positive semi-definite matrix.")


class ExponentialQuadraticCost(LossModule):
    """The expected saturating cost of a state ``x ~ N(m, S)`` (Deisenroth and Rasmussen, 2011)::

        loss_cost = E[1 - exp(-(x - target)' W (x - target) / 2)]
                  = 1 - det(I + S W)^(-1/2) exp(-(m - target)' W (I + S W)^-1 (m - target) / 2)

    Reads ``m`` from the key ``loc``, with shape ``[..., D]``, and the covariance ``S`` from ``scale``, with shape
    ``[..., D, D]``. Returns ``loss_cost``, under the key of that name. It has no parameters: the gradient goes through
    ``m`` and ``S`` to the policy that led to them.

    >>> state = {"mean": torch.zeros(1, 1), "var": torch.full((1, 1, 1), 3.0)}
    >>> ExponentialQuadraticCost()(TensorDict({"observation": state}, [1]))["loss_cost"]
    tensor(0.5000)

    Args:
        target: the state whose cost is zero, by default the origin: one number, ``[D]``, or of the rank of ``m``.
        weights: ``W``, a positive semi-definite ``[D, D]`` matrix, by default the identity.
        reduction: how a loss for each step becomes the output: "mean" (the default), "sum" or "none".
    """

    @dataclass
    class _AcceptedKeys(BatchKeys):
        loc: Key = ("observation", "mean")
        scale: Key = ("observation", "var")
        loss_cost: Key = team_key("loss_cost")

    target: Tensor | None
    weights: Tensor | None

    def __init__(
        self, target: Tensor | None = None, weights: Tensor | None = None, reduction: Reduction = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("target", None if target is None else torch.as_tensor(target))
        self.register_buffer("weights", None if weights is None else torch.as_tensor(weights))
        if self.weights is not None:
            _check_weights(self.weights)

    def compute(self, step: Transitions) -> Outputs:
        (loc, _), (scale, _) = step.find("loc"), step.find("scale")
        mean, covariance = widen(step.now[loc]), widen(step.now[scale])
        if not mean.ndim or covariance.shape != (*mean.shape, mean.shape[-1]):
            raise InputError(
                f"{show(loc)} has shape {list(mean.shape)} and {show(scale)} has shape {list(covariance.shape)}. "
                "Store a vector and its covariance matrix for each step; torch.diag_embed makes one of variances."
            )
        mean, size = mean.to(torch.promote_types(mean.dtype, covariance.dtype)), mean.shape[-1]
        weights = torch.eye(size, device=mean.device) if self.weights is None else self.weights
        if weights.shape != (size, size):
            raise InputError(
                f"weights has shape {list(weights.shape)} and the state has {size} numbers. Make them agree."
            )
        weights = weights.to(mean)
        cost = expected_saturating_cost(self._offset(mean), covariance.to(mean.dtype), (weights + weights.mT) / 2)
        return {self.tensor_keys.loss_cost: step.states.reduce(cost)}

    def _offset(self, mean: Tensor) -> Tensor:
        target = self.target
        if target is None:
            return mean
        is_placed = target.ndim == mean.ndim or target.shape[:-1].numel() == 1 and target.ndim < mean.ndim
        if not is_placed or any(
            own not in (1, size) for own, size in zip(target.shape[::-1], mean.shape[::-1], strict=False)
        ):
            raise InputError(
                f"target has shape {list(target.shape)} and the mean has shape {list(mean.shape)}. Pass one state, or "
                "a tensor with each of the mean's dimensions."
            )
        return mean - target.to(mean)

    def terms_of(self, out: Returned) -> Outputs:
        """Return the cost as one number, whatever its key is."""
        cost = out if isinstance(out, Tensor) else cast(TensorDict, out)[self.tensor_keys.loss_cost]
        return {"loss_cost": cast(Tensor, cost).mean()}

    def pack_outputs(self, outputs: Outputs, size: torch.Size) -> TensorDict:
        return TensorDict(outputs, outputs[self.tensor_keys.loss_cost].shape)

    def list_inputs(self) -> list[Key]:
        return self.batch_reader.named("loc", "scale")

    def list_outputs(self) -> list[Key]:
        return self.batch_reader.named("loss_cost")

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if self.target is None and self.weights is None:  # TorchRL then saves nothing that shows whose state it is.
            state.update({key: x for key, x in self.state_dict(prefix=prefix).items() if key not in state})
        super()._load_from_state_dict(state, prefix, *rest)
