"""The divergence between a posterior and a prior over several categorical variables (Hafner et al., 2020 and 2023)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from rlcore.functional.shapes import InputError, check_unit_interval, widen


def check_unimix(unimix: float) -> float:
    """Return the share of the uniform distribution in a mixture, or refuse it."""
    if not 0 <= unimix < 1:
        raise InputError(f"unimix is {unimix}. Pass a value in [0, 1).")
    return unimix


def _log_probs(logits: Tensor, unimix: float) -> Tensor:
    log_probs = widen(logits).log_softmax(-1)
    if not check_unimix(unimix):
        return log_probs
    return torch.logaddexp(log_probs + math.log1p(-unimix), log_probs.new_full((), math.log(unimix / logits.shape[-1])))


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0)).sum(-1)


def one_sided_kls(posterior_logits: Tensor, prior_logits: Tensor, unimix: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return each variable's ``KL(posterior || prior)`` twice: with a gradient to the prior, and to the posterior."""
    if posterior_logits.shape != prior_logits.shape:
        raise InputError(
            f"the posterior's logits have shape {list(posterior_logits.shape)} and the prior's have shape "
            f"{list(prior_logits.shape)}. Give both as [..., variables, classes]."
        )
    posterior, prior = _log_probs(posterior_logits, unimix), _log_probs(prior_logits, unimix)
    return _kl(posterior.detach(), prior), _kl(posterior, prior.detach())


def categorical_kl_terms(
    posterior_logits: Tensor, prior_logits: Tensor, free_nats: float = 1.0, unimix: float = 0.01
) -> tuple[Tensor, Tensor]:
    """Return DreamerV3's dynamics and representation losses (Hafner et al., 2023), averaged over the batch::

        dynamics       = max(free_nats, sum_i KL(sg(posterior_i) || prior_i))
        representation = max(free_nats, sum_i KL(posterior_i || sg(prior_i)))

    >>> categorical_kl_terms(torch.zeros(5, 2, 3), torch.zeros(5, 2, 3))
    (tensor(1.), tensor(1.))

    Args:
        posterior_logits: of shape ``[..., variables, classes]``.
        prior_logits: of the same shape.
        free_nats: the divergence, summed over the variables, below which there is no gradient.
        unimix: the share of the uniform distribution that is mixed into each variable's.
    """
    dynamics, representation = one_sided_kls(posterior_logits, prior_logits, unimix)
    return dynamics.sum(-1).clamp_min(free_nats).mean(), representation.sum(-1).clamp_min(free_nats).mean()


def categorical_kl_balanced(
    posterior_logits: Tensor, prior_logits: Tensor, alpha: float = 0.8, free_bits: float = 1.0
) -> Tensor:
    """Return the balanced divergence of DreamerV2 (Hafner et al., 2020), averaged over variables and the batch::

        alpha max(free_bits, KL(sg(posterior) || prior)) + (1 - alpha) max(free_bits, KL(posterior || sg(prior)))

    >>> categorical_kl_balanced(torch.tensor([[0.0, -torch.inf]]), torch.zeros(1, 2), free_bits=0)
    tensor(0.6931)

    Args:
        posterior_logits: of shape ``[..., variables, classes]``.
        prior_logits: of the same shape.
        alpha: the share of the gradient that moves the prior.
        free_bits: the divergence of one variable, in nats, below which there is no gradient.
    """
    check_unit_interval(alpha, "alpha")
    dynamics, representation = one_sided_kls(posterior_logits, prior_logits)
    return (alpha * dynamics.clamp_min(free_bits) + (1 - alpha) * representation.clamp_min(free_bits)).mean()
