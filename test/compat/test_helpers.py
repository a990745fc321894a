"""The small functions of ``torchrl.objectives.utils``."""

import pytest
import torch
import torchrl.objectives as peer
from peers import needs
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule, TensorDictSequential, set_interaction_type
from torch.testing import assert_close
from torchrl.modules import MultiAgentMLP

import rlcore
from rlcore import objectives, toy


def optimizer():
    return torch.optim.SGD([{"params": [torch.zeros(1)], "lr": lr} for lr in (2e-5, 8e-3)])


@needs("torchrl 0.15", "TorchRL's KLAdaptiveLR")
def test_the_rates_are_torchrls_and_either_state_loads():
    ours, theirs = (library.KLAdaptiveLR(optimizer(), 0.01, factor=1.7) for library in (objectives, peer))
    for kl in (0.0, 0.004, 0.005, 0.02, -0.001, 0.021, 0.5, torch.tensor(0.5), 1e-9):
        ours.step(kl), theirs.step(kl)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr())
    fresh = objectives.KLAdaptiveLR(optimizer(), 1.0)
    fresh.load_state_dict(theirs.state_dict())
    assert fresh.state_dict() == ours.state_dict() == theirs.state_dict()


def test_a_schedule_that_needs_a_number_is_refused_by_the_learner():
    loss = objectives.BCLoss(toy.gaussian_actor())
    with pytest.raises(TypeError, match="cannot step this KLAdaptiveLR"):
        rlcore.Learner(loss, scheduler=lambda optimizer: objectives.KLAdaptiveLR(optimizer, 0.01))


@pytest.mark.parametrize("shared", [False, True])
def test_a_held_out_network_passes_gradients_on_and_keeps_what_is_frozen(shared):
    network, x = MultiAgentMLP(3, 1, 2, centralized=True, share_params=shared), torch.randn(5, 2, 3).requires_grad_()
    next(network.parameters()).requires_grad_(False)
    before, (expected,) = [p.requires_grad for p in network.parameters()], torch.autograd.grad(network(x).sum(), x)
    with objectives.hold_out_net(network):
        value = network(x)
    value.sum().backward()
    assert_close(x.grad, expected)
    assert all(p.grad is None for p in network.parameters())
    assert [p.requires_grad for p in network.parameters()] == before


def test_held_out_parameters_keep_their_layout():
    params = TensorDict.from_module(torch.nn.Linear(2, 1))
    with objectives.hold_out_params(params) as held:
        assert held["bias"].data_ptr() == params["bias"].data_ptr() and not held["bias"].requires_grad


def test_the_next_states_value_bootstraps_at_a_time_limit_and_not_at_an_end():
    class Scaled(TensorDictModule):
        def forward(self, data, by=1):
            return data.set("state_action_value", by * data["observation"])

    flags = {"done": torch.tensor([0, 1, 1]).bool(), "terminated": torch.tensor([0, 0, 1]).bool()}
    ahead = {"observation": torch.tensor([[10.0], [20.0], [torch.nan]]), "reward": torch.tensor([1.0, 2, 3]), **flags}
    batch = TensorDict(
        observation=torch.zeros(3, 1), next=ahead, steps_to_next_obs=torch.tensor([2, 1, 1]), batch_size=[3]
    )
    operator = Scaled(torch.nn.Identity(), ["observation"], ["state_action_value"])
    assert objectives.next_state_value(batch, operator, gamma=0.5).tolist() == [3.5, 12, 3]
    assert objectives.next_state_value(batch, operator, gamma=0.5, by=2).tolist() == [6, 22, 3]
    assert objectives.next_state_value(batch, gamma=0.5, pred_next_val=torch.full((3,), 4.0)).tolist() == [2, 4, 3]


def test_a_rate_that_is_a_tensor_stays_that_tensor():
    rate = torch.tensor(3e-3)
    shared = torch.optim.Adam([{"params": [torch.zeros(1)]} for _ in range(2)], lr=rate)
    objectives.KLAdaptiveLR(shared, 0.01).step(1.0)
    assert all(group["lr"] is rate for group in shared.param_groups) and rate.item() == pytest.approx(2e-3)


def test_holding_out_can_be_repeated_covers_tied_weights_and_keeps_what_the_block_assigns():
    network, tied = (torch.nn.Linear(2, 1, bias=False) for _ in range(2))
    tied.weight, network.calls = network.weight, torch.zeros(())
    held, views = objectives.hold_out_net(network), objectives.hold_out_params(network.parameters())
    for _ in range(2):
        with held, held, views as (weight,):
            assert not tied(weight).requires_grad
            network.calls = network.calls + 1
    assert network.calls == 2 and network.weight.requires_grad


def test_the_next_states_value_explores_as_its_caller_does():
    policy, batch = toy.gaussian_actor(), toy.batch()[0]
    operator = TensorDictSequential(policy, toy.action_critic())
    for mode in (InteractionType.RANDOM, InteractionType.DETERMINISTIC):
        with set_interaction_type(mode):
            torch.manual_seed(0)
            found = objectives.next_state_value(batch, operator)
            torch.manual_seed(0)
            ahead = operator(batch["next"].clone())
        assert_close(found, (ahead["reward"] + 0.99 * ahead["state_action_value"])[0])
