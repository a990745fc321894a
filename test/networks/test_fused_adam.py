"""The learner's fused Adam moves weights of any layout and dtype as plain Adam does."""

import copy

import pytest
import torch
from networks import zoo
from row import cast
from torch import nn
from torch.testing import assert_close
from torchrl.modules import QValueActor

import rlcore
from rlcore.objectives import DQNLoss

FLOAT32 = {"rtol": 1.3e-6, "atol": 1e-5}  # Every case takes its first steps in float32.


def dqn(body):
    return DQNLoss(QValueActor(body, action_space="categorical"), action_space="categorical", delay_value=False)


def convolution():
    return zoo.Rows(nn.Linear(3, 12), nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 4, 2), nn.Flatten())


def with_weight(weight):
    return zoo.Net(lambda m, x: (x.to(m.weight.dtype) @ m.weight).abs(), weight=nn.Parameter(weight))


def transposed_gradient(body):
    body.weight.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", p.grad.T.contiguous().T))


# A network, what is done to it at once, and what is done to its loss after the first step.
CASES = {
    "channels last later": (convolution, None, lambda loss: loss.to(memory_format=torch.channels_last)),
    "float64 later": (convolution, None, lambda loss: loss.double()),
    "gaps": (lambda: with_weight(torch.randn(3, 8)[:, ::2]), None, None),
    "transposed": (lambda: with_weight(torch.randn(4, 3).T), None, None),
    "transposed gradient": (lambda: with_weight(torch.randn(3, 4)), transposed_gradient, None),
    "complex": (lambda: with_weight(torch.randn(3, 4, dtype=torch.complex64)), None, None),
}


def batch_for(loss):
    dtype = torch.float64 if next(loss.parameters()).dtype is torch.float64 else torch.float32
    return cast(zoo.episodes(discrete=True), dtype)


def assert_steps_alike(learner, reference, optimizer):
    for _ in range(3):
        batch = batch_for(reference)
        learner.step(batch)
        optimizer.zero_grad(), reference(batch)["loss"].backward(), optimizer.step()
    assert_close(list(learner.loss.parameters()), list(reference.parameters()), **FLOAT32)


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_any_layout_and_dtype(case, direct):
    make, prepare, change = CASES[case]
    body = make()
    loss, reference = dqn(body), dqn(copy.deepcopy(body))
    prepare and prepare(body)
    learner, optimizer = rlcore.Learner(loss, lr=0.01), torch.optim.Adam(reference.parameters(), lr=0.01)
    with rlcore.set_direct_calls(direct):
        assert_steps_alike(learner, reference, optimizer)
        if change:
            change(loss), change(reference)
            optimizer.load_state_dict(optimizer.state_dict())  # Loading gives the state its weight's dtype.
            assert_steps_alike(learner, reference, optimizer)
    assert learner.optimizer.param_groups[0]["fused"] or case == "complex"


def test_a_channels_last_network_resumes_from_a_contiguous_one(tmp_path):
    reference = dqn(convolution())
    first, optimizer = rlcore.Learner(copy.deepcopy(reference), lr=0.01), torch.optim.Adam(reference.parameters(), 0.01)
    assert_steps_alike(first, reference, optimizer)
    first.save(tmp_path / "run.pt")
    second = rlcore.Learner(dqn(convolution().to(memory_format=torch.channels_last)), lr=0.01)
    second.load(tmp_path / "run.pt")
    assert_steps_alike(second, reference, optimizer)
