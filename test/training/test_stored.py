"""What a release stored opens whole, and training goes on as it would have."""

from pathlib import Path

import pytest
import stored
import torch
from torch.testing import assert_close

import rlcore

FILES = sorted((Path(__file__).parents[1] / "data" / "release_0.1").glob("*.pt"))


def test_the_set_is_whole():
    assert len(FILES) == 33


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_checkpoint_gives_the_update_that_its_release_gave(path):
    torch.manual_seed(1)  # Other weights than the file's.
    learner = rlcore.Learner(stored.makers()[path.stem]()[0])
    extra = learner.load(path)
    tolerance = 1e-4 if "Dreamer" in path.stem else 1e-9  # Dreamer's are float32.
    result = stored.next_update(learner, stored.read_batch(extra))
    assert_close(result, (extra["outputs"], extra["state"]), rtol=tolerance, atol=tolerance)
    assert learner.steps == 3
