import pytest
import torch


@pytest.fixture(autouse=True)
def float64():
    """Build in float64 too, so that no initial value is rounded."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
