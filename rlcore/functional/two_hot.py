"""Regression as classification: a number is a mixture of the two bins around it (Hafner et al., 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from rlcore.functional.shapes import InputError, widen


def symlog(value: Tensor) -> Tensor:
    """Return ``sign(x) log(1 + |x|)``, which has slope 1 at zero.

    >>> symlog(torch.tensor([-9.0, 0.0, 99.0]))
    tensor([-2.3026,  0.0000,  4.6052])
    """
    sign = _sign(value)
    return sign * (sign * value).log1p()


def symexp(value: Tensor) -> Tensor:
    """Return ``sign(x) (exp(|x|) - 1)``, the inverse of ``symlog``.

    >>> symexp(symlog(torch.tensor([-9.0, 0.0, 99.0])))
    tensor([-9.0000,  0.0000, 99.0000])
    """
    sign = _sign(value)
    return sign * (sign * value).expm1()


def _sign(value: Tensor) -> Tensor:
    """1 at zero, where ``sign`` and ``abs`` would leave no gradient."""
    return torch.ones_like(value).masked_fill(value < 0, -1)


def _check_bins(bins: Tensor, logits: Tensor | None = None) -> None:
    if bins.ndim != 1 or len(bins) < 2:
        raise InputError(f"bins has shape {list(bins.shape)}. Pass one dimension of at least 2 ascending values.")
    if logits is not None and logits.shape[-1:] != bins.shape:
        raise InputError(
            f"the logits have shape {list(logits.shape)}, and there are {len(bins)} bins. Give a logit for each bin."
        )


def _neighbours(x: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the two bins around each number and their weights, along a new last dimension."""
    x = widen(x)
    bins = bins.to(x)
    x = x.clamp(bins[0], bins[-1]).contiguous()
    upper = torch.bucketize(x.detach(), bins, right=True).clamp(1, len(bins) - 1)
    index = torch.stack([upper - 1, upper], -1)
    low, high = bins[index].unbind(-1)
    share = (x - low) / (high - low)
    return index, torch.stack([1 - share, share], -1)


def two_hot_encode(x: Tensor, bins: Tensor) -> Tensor:
    """Return weights on the two bins around each number, whose mean is that number.

    >>> two_hot_encode(torch.tensor([0.5, 7.0]), torch.tensor([-1.0, 0.0, 2.0]))
    tensor([[0.0000, 0.7500, 0.2500],
            [0.0000, 0.0000, 1.0000]])

    Args:
        x: the numbers. One beyond the bins goes to the nearest end.
        bins: the support, strictly ascending.

    Returns:
        A tensor of shape ``[*x.shape, len(bins)]``.
    """
    _check_bins(bins)
    index, weights = _neighbours(x, bins)
    encoded = weights.new_zeros(*x.shape, len(bins)).scatter(-1, index, weights)
    return encoded.to(x.dtype) if x.is_floating_point() else encoded


def two_hot_decode(logits: Tensor, bins: Tensor) -> Tensor:
    """Return the mean of the bins under ``softmax(logits)``.

    Equal logits on a support that is symmetric about zero give exactly zero, however wide it is.

    >>> two_hot_decode(torch.tensor([0.0, 0.75, 0.25]).log(), torch.tensor([-1.0, 0.0, 2.0]))
    tensor(0.5000)

    Args:
        logits: one for each bin, along the last dimension, which the result lacks.
        bins: the support.
    """
    _check_bins(bins, logits)
    wide = widen(logits)
    bins = bins.to(wide)
    weights = (wide - wide.detach().amax(-1, keepdim=True)).exp()
    # The weight that mirrored bins have in common sits at their midpoint, so that large terms never have to cancel.
    common = torch.minimum(weights, weights.flip(-1)).detach()
    total = (weights - common) * bins + common * ((bins + bins.flip(0)) / 2)
    mean = total.sum(-1) / weights.sum(-1)
    return mean.to(logits.dtype) if logits.is_floating_point() else mean


def two_hot_cross_entropy(logits: Tensor, target: Tensor, bins: Tensor) -> Tensor:
    """Return ``-sum(two_hot_encode(target) log softmax(logits))`` for each target, in float32 or wider.

    >>> two_hot_cross_entropy(torch.zeros(2, 4), torch.tensor([0.5, 9.0]), torch.arange(4.0))
    tensor([1.3863, 1.3863])

    Args:
        logits: one for each bin, along the last dimension, which the result lacks.
        target: one number for each set of logits, with or without a last dimension of size 1.
        bins: the support, strictly ascending.
    """
    _check_bins(bins, logits)
    steps = logits.shape[:-1]
    if target.shape not in (steps, (*steps, 1)):
        raise InputError(
            f"the target has shape {list(target.shape)} and the logits have shape {list(logits.shape)}. "
            f"Give targets of shape {list(steps)} or {[*steps, 1]}; expand them for an ensemble."
        )
    log_probs = widen(logits).log_softmax(-1)
    index, weights = _neighbours(target.reshape(steps).to(torch.promote_types(target.dtype, log_probs.dtype)), bins)
    chosen = log_probs.gather(-1, index)
    return -(weights * chosen.masked_fill((weights == 0) & chosen.isneginf(), 0)).sum(-1)


def symexp_bins(count: int, limit: float = 20.0) -> Tensor:
    """Return DreamerV3's support: ``symexp`` of evenly spaced points within the limit, mirrored exactly."""
    if count < 2:
        raise InputError(f"the number of bins is {count}. Pass at least 2.")
    if count % 2:
        lower = symexp(torch.linspace(-limit, 0, count // 2 + 1))
        return torch.cat([lower, -lower[:-1].flip(0)])
    lower = symexp(torch.linspace(-limit, limit, count)[: count // 2])
    return torch.cat([lower, -lower.flip(0)])


def _even_bins(vmin: float, vmax: float, num_bins: int, like: Tensor) -> Tensor:
    if num_bins < 2 or not vmin < vmax:
        raise InputError(f"there are {num_bins} bins from {vmin} to {vmax}. Pass num_bins >= 2 and vmin < vmax.")
    return torch.linspace(vmin, vmax, num_bins, dtype=like.dtype, device=like.device)


def symlog_two_hot(value: Tensor, vmin: float, vmax: float, num_bins: int) -> Tensor:
    """Return the two-hot weights of ``symlog(value)`` on evenly spaced bins, as in TD-MPC2 (Hansen et al., 2023).

    >>> symlog_two_hot(symexp(torch.tensor([[0.25]])), -1, 1, 3)
    tensor([[0.0000, 0.7500, 0.2500]])

    Args:
        value: the numbers. The bins replace a last dimension of size 1, or else are a new one.
        vmin: the first bin, in symlog space.
        vmax: the last bin, in symlog space.
        num_bins: how many bins there are.
    """
    squashed = symlog(widen(value.squeeze(-1)))
    encoded = two_hot_encode(squashed, _even_bins(vmin, vmax, num_bins, squashed))
    return encoded.to(value.dtype) if value.is_floating_point() else encoded


def symlog_two_hot_cross_entropy(logits: Tensor, target: Tensor, vmin: float, vmax: float, num_bins: int) -> Tensor:
    """Return the cross-entropy to ``symlog_two_hot(target)``, with a last dimension of size 1, in float32 or wider.

    >>> symlog_two_hot_cross_entropy(torch.zeros(1, 4), torch.ones(1, 1), -1, 1, 4)
    tensor([[1.3863]])

    Args:
        logits: one for each bin, along the last dimension.
        target: one number for each set of logits, with or without a last dimension of size 1.
        vmin: the first bin, in symlog space.
        vmax: the last bin, in symlog space.
        num_bins: how many bins there are.
    """
    logits = widen(logits)
    squashed = symlog(target.to(torch.promote_types(target.dtype, logits.dtype)))
    return two_hot_cross_entropy(logits, squashed, _even_bins(vmin, vmax, num_bins, squashed)).unsqueeze(-1)
