"""The recorded step on a device: the eager step's numbers, with one read of the host or none."""

import pytest
import torch
from cases import CASES, sample_of_cases
from devices.pretend import DEVICE, on_both, pretend
from devices.scenes import build, data
from peers import needs

import rlcore

pytestmark = [pytest.mark.filterwarnings("ignore:Learner"), needs("torch 2.13", "the compiled step")]


def learner_on(case, device, **options):
    loss = build(case, device)
    # With Adam's usual eps, the rounding error of a zero gradient is a whole step.
    optimizer = torch.optim.Adam(loss.parameters(), 0.01, eps=1e-2)
    return rlcore.Learner(loss, optimizer, max_grad_norm=0.5, compile=device == DEVICE, **options)


# Skipping allows no read at all, so that way shows every loss's own.
WAYS = [(case, True) for case in CASES] + [
    (case, False) for case in sample_of_cases("KLPENPPOLoss", "SACLoss", "HAPPOLoss")
]


@pytest.mark.parametrize(("case", "skip"), WAYS, ids=str)
def test_reads_of_the_host(case, skip):
    with pretend() as faults:
        learner, batch = learner_on(case, DEVICE, skip_non_finite=skip), data(case, DEVICE)
        for _ in range(4):
            learner.step(batch)
        assert not [fault for fault in faults if fault.kind != "read"]
        faults.clear()
        learner.optimizer.param_groups[0]["lr"] = 0.02
        learner.step(batch)
    updates = 3 if case.name == "HAPPOLoss" else 1  # for two agents and the critic
    assert [fault.kind for fault in faults] == ["read"] * (updates * (not skip))
    assert learner._compiled.counts["replayed"] >= 2


@pytest.mark.parametrize("name", ["KLPENPPOLoss", "TD3Loss", "SACLoss"])
def test_a_bad_gradient_is_skipped_with_no_read(name):
    case = next(case for case in CASES if case.name == name)

    def scenario(device):
        learner, batches = learner_on(case, device, skip_non_finite=True), [data(case, device) for _ in range(7)]
        batches[5]["next", "reward"] = batches[5]["next", "reward"] * torch.nan
        return [learner.step(batch)["skipped"] for batch in batches], learner.loss.state_dict()

    on_both(scenario)
