"""Every loss and estimator traces as one graph, gives eager's numbers, and anneals without recompiling."""

import copy

import pytest
import torch
from cases import CASES
from peers import PopArtValueNorm, needs
from row import cast
from support import gradients
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

import rlcore
from rlcore import Transitions, objectives, toy
from rlcore.objectives import value

pytestmark = needs("torch 2.13", "one graph")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def run(loss, call, batch):
    torch.manual_seed(1)
    data = batch.clone()
    out = call(data)
    return out.detach().to_dict(), data.to_dict(), gradients(loss, loss.total(out)), loss.state_dict()


def anneal(loss):
    for module in loss.modules():
        for name in module.coefficient_set.names if hasattr(module, "coefficient_set") else ():
            if getattr(module, name) is not None:
                setattr(module, name, 0.9 * float(getattr(module, name)))


def assert_compiles(loss, batch):
    eager, compiled = copy.deepcopy(loss), torch.compile(loss, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert_close(run(loss, compiled, batch), run(eager, eager, batch))
        anneal(loss), anneal(eager)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_loss(case):
    batch = case.batch().set(("collector", "mask"), torch.arange(8) < 6)
    assert_compiles(case.build(), batch.set(("collector", "traj_ids"), torch.zeros(8, dtype=torch.long)))


def test_a_combined_loss_with_a_value_normaliser():
    actor = toy.gaussian_actor("agents")
    mappo = objectives.MAPPOLoss(actor, toy.state_critic("agents"), value_norm=PopArtValueNorm(), clip_value=0.1)
    loss = rlcore.CombinedLoss({"mappo": mappo, "bc": objectives.BCLoss(actor)})
    loss.set_group("agents")
    batch = toy.batch("agents").set(("agents", "state_value"), torch.zeros(8, 2, 1))
    assert_compiles(loss, batch.set(("agents", "mask"), torch.rand(8, 2) < 0.8))


@pytest.mark.parametrize("name", [member.name for member in objectives.ValueEstimators])
def test_each_estimator(name):
    options = {"value_network": toy.action_critic() if name == "Retrace" else toy.state_critic()}
    options.update({"actor_network": toy.gaussian_actor()} if "race" in name else {})
    estimator = value.registry.build(name, options)
    compiled = torch.compile(estimator, fullgraph=True, backend="aot_eager")
    batch = cast(CASES[0].batch((2, 6)), torch.float32)
    reward = batch["next", "reward"].requires_grad_()
    for estimator.gamma in (0.9, 0.8):
        results = []
        for call in (estimator, compiled):
            torch.manual_seed(1)
            out = call(batch.copy())
            results.append(
                (
                    out["advantage"],
                    out["value_target"],
                    torch.autograd.grad(out["advantage"].square().sum(), reward),
                )
            )
        assert_close(*results)


class OwnCritic(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    def forward(self, observation, action):
        return self.layers(torch.cat([observation, action], -1))


@pytest.mark.parametrize("name", ["SACLoss", "CrossQLoss"])
@pytest.mark.parametrize("direct", [True, False])
def test_a_module_of_the_users_own(name, direct):
    critic = TensorDictModule(OwnCritic(), ["observation", "action"], ["state_action_value"])
    loss = getattr(objectives, name)(toy.gaussian_actor(), critic)
    rlcore.Learner(loss)
    with rlcore.set_direct_calls(direct):
        assert_compiles(loss, toy.batch())


def test_a_gamma_for_each_step_at_sizes_that_vary():
    def discount(batch):
        return value.Trace(Transitions(batch, keys, keys), gamma, torch.zeros(5, 4)).gamma

    keys, gamma = value.TD0Estimator(gamma=0.5, value_network=None).batch_reader.keys, torch.rand(5, 4)
    compiled = torch.compile(discount, backend="eager", fullgraph=True, dynamic=True)
    torch._dynamo.mark_static(gamma)  # Only the batch's sizes are symbols.
    assert_close(compiled(toy.batch(size=(5, 4))), gamma)
