"""The other tests here mean something only if the pretend device catches each kind of fault."""

import contextlib

import pytest
import torch
from devices.pretend import DEVICE, never_waiting, on_both, pretend

FAULTS = {
    "mixed": {
        "sum": lambda x: x + torch.ones(3),
        "clamp by one number": lambda x: x.clamp(torch.tensor(0.0), torch.tensor(1.0)),
        "cat": lambda x: torch.cat([x, torch.ones(1)]),
        "index_select": lambda x: x.index_select(0, torch.tensor([0])),
        "a CPU tensor's subscript": lambda x: torch.ones(3)[x.long()],
        "into a CPU number": lambda x: torch.tensor(1.0).add_(x.sum()),
        "foreach": lambda x: torch._foreach_add_([x], [torch.ones(3)]),
    },
    "read": {
        "item": lambda x: x.sum().item(),
        "branch": lambda x: bool(x.any()),
        "tolist": lambda x: x.tolist(),
        "cpu": lambda x: x.cpu(),
        "copy": lambda x: torch.ones(3).copy_(x),
        "nonzero": lambda x: x.nonzero(),
        "mask": lambda x: x[x > 0],
        "unique": lambda x: x.unique(),
        "repeat": lambda x: x.repeat_interleave(x.long()),
    },
    "float64": {
        "cast": lambda x: x.double(),
        "move": lambda x: torch.ones(1, dtype=torch.float64).to(x.device),
        "literal": lambda x: torch.tensor(0.5, dtype=torch.float64, device=x.device),
    },
    "assert": {
        "explicit": lambda x: torch._assert_async(x.sum() < 0, "message"),
        "gather": lambda x: x.gather(0, x.long() + 5),
        "subscript": lambda x: x[x.long() + 5],
        "multinomial": lambda x: torch.multinomial(x * torch.nan, 1),
    },
}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in FAULTS for name in FAULTS[kind]])
def test_it_catches(kind, name):
    with pretend() as faults, contextlib.suppress(*[RuntimeError, IndexError] * (kind == "assert")):
        FAULTS[kind][name](torch.ones(3, device=DEVICE))
    assert {fault.kind for fault in faults} == {kind}


def test_it_allows_what_cuda_allows():
    with pretend() as faults:
        x = torch.ones(3, device=DEVICE, requires_grad=True)
        (x * torch.tensor(2.0, dtype=torch.float64))[torch.tensor([0, 0])].sum().backward()
    assert not faults
    assert x.grad.host.tolist() == [4, 0, 0]


@pytest.mark.parametrize(
    "scenario",
    [
        lambda device: torch.ones(1, device=device) + torch.ones(1),
        lambda device: torch.ones(1, device=device) + (device == DEVICE),
        lambda device: torch.ones(1),
        never_waiting()(lambda device: torch.ones(1, device=device).item()),
    ],
    ids=["a fault", "other numbers", "a result on the CPU", "a wait"],
)
def test_a_comparison_fails_on(scenario):
    with pytest.raises(AssertionError):
        on_both(scenario)
