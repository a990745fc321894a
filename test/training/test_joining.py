"""How ``distribute`` starts a process group under torchrun. Accelerators are mocks."""

import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore import objectives, toy
from rlcore.distributed import wrapper


@pytest.fixture
def launch(monkeypatch):
    """Return a function that distributes a loss as one of torchrun's processes, and gives the calls that it made."""

    def run(device, accelerator="cuda", local_rank="1", visible=4, joined=False):
        calls, loss = mock.Mock(), objectives.BCLoss(toy.gaussian_actor())
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        monkeypatch.setattr(dist, "is_initialized", lambda: joined)
        monkeypatch.setattr(dist, "init_process_group", calls.join)
        monkeypatch.setattr(wrapper, "DistributedLoss", lambda loss: loss)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: accelerator and torch.device(accelerator))
        monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
        monkeypatch.setattr(torch.accelerator, "set_device_index", calls.select)
        loss.parameters, loss.to = lambda: iter([SimpleNamespace(device=torch.device(device))]), calls.move
        rlcore.distribute(loss)
        return calls.mock_calls

    return run


@pytest.mark.parametrize("accelerator", [None, "cuda"])
def test_a_loss_on_the_cpu_uses_gloo_and_stays_there(launch, accelerator):
    assert launch("cpu", accelerator) == [mock.call.join("gloo")]


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("xpu", "xccl")])
@pytest.mark.parametrize(("visible", "index"), [(4, 3), (1, 0)])
def test_a_loss_on_an_accelerator_goes_to_its_local_rank_before_it_joins(launch, kind, backend, visible, index):
    expected = [mock.call.select(index), mock.call.move(torch.device(kind, index)), mock.call.join(backend)]
    assert launch(f"{kind}:0", kind, "3", visible) == expected


def test_a_group_that_the_program_started_is_left_alone(launch):
    assert launch("cuda:0", joined=True) == []


def test_nothing_is_deprecated(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        loss = objectives.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic(), normalize_advantage=True)
        with warnings.catch_warnings(record=True, action="always") as caught:
            rlcore.Learner(rlcore.distribute(loss)).step(toy.batch())
    finally:
        dist.destroy_process_group()
    assert not [str(one.message) for one in caught]
