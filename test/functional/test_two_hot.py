"""Symlog, two-hot targets and the categorical divergences, on plain tensors."""

import importlib
import math

import pytest
import torch
from peers import needs
from torch.testing import assert_close

from rlcore.functional.categorical import categorical_kl_balanced, categorical_kl_terms
from rlcore.functional.two_hot import (
    symexp,
    symexp_bins,
    symlog,
    symlog_two_hot,
    symlog_two_hot_cross_entropy,
    two_hot_cross_entropy,
    two_hot_decode,
    two_hot_encode,
)

BINS = torch.tensor([-1.0, 0.0, 2.0])
INF, NAN = math.inf, math.nan


def test_symlog_and_symexp_by_hand_with_slope_one_at_zero():
    x = torch.tensor([-math.e + 1, 0.0, 1e-12, 3.0], dtype=torch.float64, requires_grad=True)
    assert symlog(x).tolist() == pytest.approx([-1, 0, 1e-12, math.log(4)], rel=1e-10, abs=0)
    assert symexp(symlog(x)).tolist() == pytest.approx(x.tolist(), rel=1e-10, abs=0)
    assert torch.autograd.grad(symlog(x).sum(), x)[0].tolist() == pytest.approx([1 / math.e, 1, 1, 0.25])
    assert torch.autograd.grad(symexp(x).sum(), x)[0][1] == 1


@pytest.mark.parametrize(
    ("x", "weights"),
    [
        (-0.25, [0.25, 0.75, 0]),
        (0.5, [0, 0.75, 0.25]),
        (1, [0, 0.5, 0.5]),
        (0.0, [0, 1, 0]),
        *((x, [1, 0, 0]) for x in (-1.0, -5.0, -INF)),
        *((x, [0, 0, 1]) for x in (2.0, 5.0, INF)),
    ],
)
def test_two_hot_by_hand_and_at_the_ends(x, weights):
    assert two_hot_encode(torch.tensor(x), BINS).tolist() == weights
    probs = [0.5, 0.3, 0.2]
    expected = -sum(weight * math.log(prob) for weight, prob in zip(weights, probs, strict=True))
    assert two_hot_cross_entropy(torch.tensor(probs).log() + 7, torch.tensor(x), BINS) == pytest.approx(expected, 1e-5)


def test_symlog_two_hot_interpolates_between_symlogs():
    value = torch.tensor([[math.expm1(0.5)], [-math.expm1(2.0)], [1e9]], dtype=torch.float64)
    expected = torch.tensor([[0, 0.75, 0.25], [1, 0, 0], [0, 0, 1]], dtype=torch.float64)
    assert_close(symlog_two_hot(value, -2, 2, 3), expected, rtol=0, atol=1e-12)
    logits = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64).log().expand(3, 3)
    by_hand = -(expected * logits).sum(-1, keepdim=True)
    assert_close(symlog_two_hot_cross_entropy(logits, value, -2, 2, 3), by_hand, rtol=0, atol=1e-12)


@pytest.mark.parametrize("count", [2, 16, 255])
def test_decoding_undoes_encoding_and_equal_logits_give_exactly_zero(count):
    bins = symexp_bins(count)
    assert len(bins) == count
    assert bins[-1] == pytest.approx(math.expm1(20))
    assert two_hot_decode(torch.full((count,), 0.3), bins) == 0
    x = torch.tensor([-1e6, -0.3, 0.0, 4.0], dtype=torch.float64)
    assert_close(two_hot_decode(two_hot_encode(x, bins).log(), bins), x, rtol=1e-9, atol=1e-6)


def test_a_far_bin_without_weight_costs_no_accuracy():
    assert two_hot_decode(torch.tensor([0.0, 0.0, -INF]), torch.tensor([1.0, 2.0, 1e9])) == 1.5


def test_a_nan_shows_in_its_own_row_only():
    x = torch.tensor([NAN, 0.5])
    assert two_hot_encode(x, BINS).isnan().any(-1).tolist() == [True, False]
    assert two_hot_cross_entropy(torch.zeros(2, 3), x, BINS).isnan().tolist() == [True, False]
    assert two_hot_decode(x[:, None].expand(2, 3), BINS).isnan().tolist() == [True, False]


def test_an_impossible_bin_matters_only_where_the_target_needs_it():
    logits = torch.tensor([0.0, 0.0, -INF], requires_grad=True)
    loss = two_hot_cross_entropy(logits, torch.tensor(0.0), BINS)
    assert loss.item() == pytest.approx(math.log(2))
    assert torch.autograd.grad(loss, logits)[0].tolist() == [0.5, -0.5, 0]
    assert two_hot_cross_entropy(logits, torch.tensor(1.0), BINS) == INF
    assert torch.autograd.grad(two_hot_decode(logits, BINS), logits)[0].tolist() == [-0.25, 0.25, 0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    torch.manual_seed(0)
    bins, logits, x = symexp_bins(255), torch.randn(6, 255).to(dtype), (100 * torch.randn(6)).to(dtype)
    assert two_hot_encode(x, bins).equal(two_hot_encode(x.float(), bins).to(dtype))
    assert two_hot_decode(logits, bins / 1e6).equal(two_hot_decode(logits.float(), bins / 1e6).to(dtype))
    assert two_hot_cross_entropy(logits, x, bins).equal(two_hot_cross_entropy(logits.float(), x.float(), bins))
    wide = symlog_two_hot_cross_entropy(logits.float(), x.float(), -9, 9, 255)
    assert symlog_two_hot_cross_entropy(logits, x, -9, 9, 255).equal(wide)
    both = logits.view(2, 3, 5, 51)
    assert categorical_kl_terms(*both)[0].equal(categorical_kl_terms(*both.float())[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: two_hot_encode(BINS, BINS[:1]), "at least 2"),
        (lambda: two_hot_decode(torch.zeros(2, 1), BINS), "a logit for each bin"),
        (lambda: two_hot_cross_entropy(torch.zeros(5, 5, 3), torch.zeros(5), BINS), r"\[5, 5, 1\]"),
        (lambda: symlog_two_hot_cross_entropy(torch.zeros(5, 5, 3), torch.zeros(5, 1), -1, 1, 3), "expand"),
        (lambda: symlog_two_hot(BINS, 1, 1, 3), "vmin < vmax"),
        (lambda: symlog_two_hot(BINS, 0, 1, 1), "num_bins >= 2"),
        (lambda: categorical_kl_terms(torch.zeros(2, 2, 3), torch.zeros(2, 3)), "Give both"),
        (lambda: categorical_kl_terms(BINS, BINS, unimix=1), "unimix"),
        (lambda: categorical_kl_balanced(BINS, BINS, alpha=2), "alpha"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_divergences_by_hand():
    posterior = torch.tensor([[0.9, 0.1], [0.5, 0.5]]).log().requires_grad_()
    prior = torch.zeros(2, 2, requires_grad=True)
    kl = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    dynamics, representation = categorical_kl_terms(posterior, prior, free_nats=0.2, unimix=0)
    assert [dynamics.item(), representation.item()] == pytest.approx([kl, kl])
    assert torch.autograd.grad(representation, prior, allow_unused=True) == (None,)
    to_posterior, to_prior = torch.autograd.grad(dynamics, (posterior, prior), allow_unused=True)
    assert to_posterior is None
    assert_close(to_prior, torch.tensor([[-0.4, 0.4], [0, 0]]))
    mixed = categorical_kl_terms(posterior, prior, free_nats=0, unimix=0.5)[0]
    assert mixed.item() == pytest.approx(0.7 * math.log(1.4) + 0.3 * math.log(0.6), 1e-5)
    balanced = categorical_kl_balanced(posterior, prior, alpha=0.75, free_bits=0.2)
    assert balanced.item() == pytest.approx((kl + 0.2) / 2)
    assert_close(torch.autograd.grad(balanced, prior)[0], to_prior * 0.75 / 2)


@pytest.mark.parametrize("unimix", [0, 0.01])
@pytest.mark.parametrize("logit", [-120.0, -INF])
def test_a_class_that_both_rule_out_leaves_the_divergence_finite(logit, unimix):
    logits = torch.tensor([[[0.0, 1.0, logit]], [[1.0, 0.0, logit]]], requires_grad=True)
    loss = sum(categorical_kl_terms(*logits, 0, unimix))
    assert loss.item() == pytest.approx(2 * math.tanh(0.5), rel=0.03 if unimix else 1e-5)
    assert torch.autograd.grad(loss, logits)[0].isfinite().all()


CALLS = [
    (symlog, "x"),
    (symexp, "x"),
    (two_hot_encode, "x bins"),
    (two_hot_decode, "logits bins"),
    (two_hot_cross_entropy, "logits x bins"),
    (symlog_two_hot, "x vmin vmax count"),
    (symlog_two_hot_cross_entropy, "logits x vmin vmax count"),
    (categorical_kl_terms, "logits prior"),
    (categorical_kl_balanced, "logits prior"),
]


@needs("torchrl 0.15", "the peer's helpers")
@pytest.mark.parametrize(("ours", "names"), CALLS, ids=[function.__name__ for function, _ in CALLS])
def test_values_and_gradients_are_the_peers(ours, names):
    torch.manual_seed(0)
    module = "torchrl.objectives.tdmpc2" if "vmin" in names else "torchrl.objectives"
    x, logits, prior = (2 * torch.randn(4, 5, size, dtype=torch.float64).requires_grad_() for size in (1, 7, 7))
    bins = torch.tensor([-3, -1, -0.5, 0, 1, 2, 2.5], dtype=torch.float64)
    known = {"x": x, "logits": logits, "prior": prior, "bins": bins, "vmin": -1.0, "vmax": 1.5, "count": 7}

    def results(function):
        out = function(*(known[name] for name in names.split()))
        out = torch.stack(out) if isinstance(out, tuple) else out
        total = (out.flatten() * torch.arange(1, out.numel() + 1)).sum()
        return out, torch.autograd.grad(total, (x, logits, prior), materialize_grads=True)

    assert_close(results(ours), results(getattr(importlib.import_module(module), ours.__name__)))
