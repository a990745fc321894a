"""On clean data, each loss in ``rows`` gives TorchRL's keys, values and gradients."""

import copy
import inspect

import pytest
import torch
from peers import needs
from row import cast
from rows import ROWS, each_row
from support import FixedNoise, outputs
from tensordict import unravel_key
from torch.testing import assert_close

pytestmark = [pytest.mark.filterwarnings("ignore"), needs("torchrl 0.15", "this comparison")]


def stepped(loss, batch):
    """Return the outputs, and the state after a step of plain gradient descent, which shows the gradients."""
    torch.manual_seed(1)
    out = outputs(loss(batch.clone()))
    total = sum(value.sum() for name, value in out.items() if name.startswith("loss"))
    if total.requires_grad:
        total.backward()
        torch.optim.SGD(loss.parameters(), lr=1.0).step()
    return out.detach().to_dict(), out.batch_size, copy.deepcopy(loss.state_dict())


@pytest.mark.parametrize(
    ("row", "options"), [(row, one) for row in ROWS if "peer" not in row.apart for one in ({}, *row.variants)], ids=str
)
def test_values_and_gradients(row, options):
    networks, batch = row.modules(), cast(row.batch(), torch.float32)
    theirs = row.make(copy.deepcopy(networks), "torchrl", **options)
    ours, translated = (row.make(copy.deepcopy(networks), **options) for _ in range(2))
    if options.get("continues") is False:  # TorchRL's default return then has one step.
        ours.lmbda = 0.0
    ours.load_state_dict(theirs.state_dict())
    mine, expected = stepped(ours, batch), stepped(theirs, batch)
    translated.load_state_dict(expected[2])
    if options.get("continues") is False:
        translated.lmbda = 0.0
    assert mine[1] == expected[1]
    assert_close((mine[0], mine[2]), (expected[0], translated.state_dict()), rtol=1e-4, atol=1e-5)


@each_row("peer", ROWS)
def test_in_keys_and_out_keys(row):
    ours, theirs = row.make(), row.make(library="torchrl")
    for name in ("in_keys", "out_keys"):
        if name not in row.apart and hasattr(theirs, name):
            assert set(getattr(ours, name)) == set(map(unravel_key, getattr(theirs, name))), name


@each_row("peer", ROWS)
def test_every_public_member_of_torchrls_class_exists(row):
    ours, theirs = row.make(), type(row.make(library="torchrl"))
    assert [
        name for name in dir(theirs) if name[0] != "_" and not hasattr(type(ours), name) and not hasattr(ours, name)
    ] == []


@each_row("peer", ROWS)
def test_the_batch_may_be_passed_by_torchrls_name_for_it(row):
    loss, batch = row.build().eval(), row.batch()
    name = list(inspect.signature(type(row.make(library="torchrl")).forward).parameters)[1]
    with FixedNoise():
        assert_close(outputs(loss(**{name: batch})), outputs(loss(batch)))
