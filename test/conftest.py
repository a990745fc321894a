import gc

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks through all of torch and all collected tests.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
