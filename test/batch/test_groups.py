"""The name of a group changes no number."""

import pytest
import torch
from cases import CASES
from torch.testing import assert_close

SOME = [case for case in CASES if case.name in ("ClipPPOLoss", "DQNLoss", "QPLEXLoss", "FACMACLoss")]


def result(case, *groups):
    """Return the outputs for networks and data in the last of these groups, after setting each in turn."""
    torch.manual_seed(0)
    loss = case.build(groups[-1])
    for group in groups:
        loss.set_group(group)
    return loss(case.batch((3, 6), groups[-1]))


@pytest.mark.parametrize("case", SOME, ids=str)
@pytest.mark.parametrize("groups", [["blue", "red"], ["team", ("team", "red")], [("team", "red"), "team"]], ids=str)
def test_only_the_last_group_counts(case, groups):
    assert_close(result(case, *groups), result(case, "agents"))
