"""Running statistics: of observations and rewards, and of a critic's targets."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rlcore.modules.layers import Device, check_shape


class Standardizer(nn.Module):
    """Standardises by the mean and the deviation of all that ``update`` has been given::

        y = clip((x - mean) / deviation)

    A call changes neither, and before the first ``update`` they are 0 and 1. They are buffers. So as a layer of a
    network, it is part of state dicts, checkpoints and exported policies. In on-policy learning, update it after
    the policy has learned from a batch, so that the policy starts as the one that collected it.

    >>> rewards = Standardizer(1, clip=None)
    >>> rewards.update(torch.tensor([[1.0], [5.0], [99.0]]), mask=torch.tensor([True, True, False]))
    >>> rewards(torch.tensor([7.0]))
    tensor([2.])

    Args:
        features: the size of the last dimension. Each of its entries has statistics of its own.
        clip: the largest size of a result, or ``None``.
        decay: each ``update`` multiplies the weight of all earlier data by this.
        min_variance: the variance of an entry that has been all but constant.
        device: where the statistics start.
    """

    mean: Tensor
    scale: Tensor
    moments: Tensor

    def __init__(
        self,
        features: int,
        *,
        clip: float | None = 10.0,
        decay: float = 1.0,
        min_variance: float = 1e-8,
        device: Device = None,
    ) -> None:
        super().__init__()
        if not (0 <= decay <= 1 and min_variance > 0 and (clip is None or clip > 0)):
            raise ValueError(
                f"Standardizer: decay is {decay}, min_variance {min_variance} and clip {clip}. Pass a decay from 0 to "
                "1, and positive numbers for the others."
            )
        self.clip = clip
        self.decay = decay
        self.min_variance = min_variance
        self.register_buffer("mean", torch.zeros(features, device=device))
        self.register_buffer("scale", torch.ones(features, device=device))
        # The count, the mean and the variance. In float32, a long run's new rows would round to nothing.
        self.register_buffer("moments", torch.zeros(3, features, dtype=torch.float64, device=device))

    def forward(self, x: Tensor) -> Tensor:
        """Return ``[..., features]``, standardised."""
        check_shape(self, "the input", x, self.mean.shape)
        x = (x - self.mean) / self.scale
        return x if self.clip is None else x.clamp(-self.clip, self.clip)

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Add ``[..., features]`` to the statistics. ``mask`` has its first dimensions, and is false on padding."""
        check_shape(self, "the input", x, self.mean.shape)
        if self.moments.element_size() < 4:
            raise ValueError(f"Standardizer: it cannot count in {self.moments.dtype}. Call float() on it.")
        live = _lined_up(mask, x).reshape(-1, len(self.mean))
        rows = x.reshape(live.shape).to(self.moments.dtype).where(live, 0)
        added, (count, mean, variance) = live.sum(0), self.moments
        new_mean = rows.sum(0) / added.clamp_min(1)
        new_variance = (rows - new_mean).where(live, 0).square().sum(0) / added.clamp_min(1)

        count = torch.where(added > 0, self.decay * count + added, count)
        share, shift = added / count.clamp_min(1), new_mean - mean
        variance = variance.lerp(new_variance, share) + share * (1 - share) * shift.square()
        self.moments.copy_(torch.stack([count, mean + share * shift, variance]))
        self.mean.copy_(self.moments[1])
        self.scale.copy_(variance.clamp_min(self.min_variance).sqrt().where(count > 0, 1))


def _lined_up(mask: Tensor | None, x: Tensor) -> Tensor:
    if mask is None:
        return torch.ones_like(x, dtype=torch.bool)
    if mask.ndim > x.ndim or any(size not in (1, own) for size, own in zip(mask.shape, x.shape, strict=False)):
        raise ValueError(f"Standardizer: the mask has shape {list(mask.shape)}. It must begin as {list(x.shape)} does.")
    return mask.bool().reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)).expand(x.shape)


class NormalizedValueHead(nn.Module):
    """A critic's last layer, which learns on the running scale of its targets (Yu et al., 2021)::

        V(s) = deviation (W x + b) + mean

    It gives values in the rewards' units, so the estimators need nothing more. The PPO losses, A2C, REINFORCE and
    ``ValueLoss`` take it as their ``value_norm``, also where you pass none. They update its statistics from the value
    targets, and compare value and target on that scale. In any other loss, call ``update`` yourself.

    >>> from tensordict.nn import TensorDictModule
    >>> from rlcore import toy
    >>> from rlcore.objectives import ValueLoss
    >>> head = NormalizedValueHead(16)
    >>> critic = TensorDictModule(nn.Sequential(nn.Linear(3, 16), nn.Tanh(), head), ["observation"], ["state_value"])
    >>> _ = ValueLoss(critic)(toy.batch().set("value_target", torch.full((8, 1), 1000.0)))
    >>> head.statistics.mean
    tensor([1000.])

    Args:
        features: the size of ``x``.
        outputs: how many values it gives, each with its own statistics: one for each reward stream.
        popart: when the statistics move, change ``W`` and ``b`` so that no value does (van Hasselt et al., 2016).
            Without it this is MAPPO's ValueNorm.
        decay: each update multiplies the weight of all earlier targets by this.
        min_variance: the least variance that it assumes.
        device: where the weights start.
    """

    correction: Tensor

    def __init__(
        self,
        features: int,
        outputs: int = 1,
        *,
        popart: bool = False,
        decay: float = 0.99999,
        min_variance: float = 1e-2,
        device: Device = None,
    ) -> None:
        super().__init__()
        self.shape = (outputs,)
        self.popart = popart
        self.linear = nn.Linear(features, outputs, device=device)
        self.statistics = Standardizer(outputs, clip=None, decay=decay, min_variance=min_variance, device=device)
        # What PopArt has added to W and b. As a buffer it is taken back with the statistics if an update is refused.
        self.register_buffer("correction", torch.zeros(outputs, features + 1, device=device))

    def _weights(self) -> Tensor:
        """Return ``W``, with ``b`` as one more column."""
        return torch.cat([self.linear.weight, self.linear.bias[:, None]], 1) + self.correction

    def forward(self, x: Tensor) -> Tensor:
        """Return the values, ``[..., outputs]``, in the rewards' units."""
        weights = self._weights()
        return self.denormalize(nn.functional.linear(x, weights[:, :-1], weights[:, -1]))

    def scale(self) -> Tensor:
        """Return the targets' running deviation."""
        return self.statistics.scale.clone()  # A backward pass may come after the next update.

    def normalize(self, value: Tensor) -> Tensor:
        """Turn values in the rewards' units into those of the running scale."""
        return (value - self.statistics.mean) / self.scale()

    def denormalize(self, value: Tensor) -> Tensor:
        """Undo ``normalize``."""
        return value * self.scale() + self.statistics.mean

    @torch.no_grad()
    def update(self, target: Tensor, mask: Tensor | None = None) -> None:
        """Add value targets, ``[..., outputs]``, to the statistics. ``mask`` is as in ``Standardizer.update``."""
        mean, scale = self.statistics.mean.clone(), self.scale()
        self.statistics.update(target, mask)
        if self.popart:
            before = self._weights()
            after = before * (scale / self.statistics.scale)[:, None]
            after[:, -1] += self.normalize(mean)
            self.correction += after - before
