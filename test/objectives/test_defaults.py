"""Defaults that give the right number, where TorchRL's do not."""

import pytest
import torch
from cases import CASES
from torch.testing import assert_close

from rlcore import objectives as O
from rlcore import toy

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")


@pytest.mark.parametrize("case", [case for case in CASES if case.name != "DistributionalDQNLoss"], ids=str)
def test_priorities_for_errors_of_one_and_three_are_as_one_to_three(case):
    loss, found = case.build(), []
    for reward in (1e5, 3e5):
        batch = case.batch()
        for key in [key for key in batch.keys(True, True) if key[-1] == "reward"]:
            batch[key].fill_(reward)
        loss(batch)
        found += [x.mean() for key, x in batch.flatten_keys().items() if key.endswith("td_error")]
    assert bool(found) == ("priority" in loss.batch_reader.keys)
    if found:
        assert_close(float(found[1] / found[0]), 3.0, rtol=1e-3, atol=0)


@pytest.mark.parametrize("version", [1, 3])
def test_the_dreamers_default_return_is_the_lambda_return(version):
    parts, kind = (toy.dreamer(), O.DreamerActorLoss) if version == 1 else (toy.dreamer_v3(), O.DreamerV3ActorLoss)
    loss = kind(parts.actor, parts.critic, parts.env)
    found = loss.lambda_target(torch.tensor([[[0.0], [0.0], [1.0]]]), torch.zeros(1, 3, 1))
    assert_close(found.flatten(), torch.tensor([(0.99 * 0.95) ** 2, 0.99 * 0.95, 1.0]))
