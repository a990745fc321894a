"""The statistics of a batch, on plain tensors."""

import pytest
import torch

from rlcore.functional.reduction import Reducer


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_the_mean_of_flags_or_counts_is_a_fraction(dtype):
    x = torch.tensor([1, 0, 0, 0], dtype=dtype)
    assert Reducer().mean(x) == 0.25
    assert Reducer(torch.arange(4) < 2).mean(x) == 0.5
