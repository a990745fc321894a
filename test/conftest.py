import gc

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("training", "examples"))


def pytest_collection_finish():
    gc.freeze()  # Else each full collection walks through all of torch and all collected tests.
    gc.set_threshold(20_000)  # Tracing makes many objects that live on.


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
