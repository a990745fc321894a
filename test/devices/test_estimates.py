"""Estimators, their functional forms, and the functions that reshape batches, on a device."""

import inspect

import pytest
import torch
from devices.pretend import CPU, never_waiting, on_both, put
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

import rlcore
from rlcore import objectives, toy
from rlcore.objectives.value import GAE, functional
from rlcore.objectives.value.registry import build

KINDS = ["td0", "td1", "nstep", "tdlambda", "gae", "magae", "vtrace", "retrace"]
FUNCTIONS = [name for name in vars(functional) if name.endswith("_estimate") and not name.startswith(("vec", "_"))]


def rollout(device, group=None):
    batch = toy.batch(group, discrete=True, size=(2, 6))
    batch["next", "done"][:, [1, 3]] = batch["next", "terminated"][:, 1] = True
    if group is not None:
        acts = torch.rand(2, 7, 2) < 0.7
        batch[group, "mask"], batch["next", group, "mask"] = acts[:, :-1], acts[:, 1:]
        batch["collector", "mask"] = torch.arange(6) < torch.tensor([[6], [4]])
    return put(batch, device)


def estimate(estimator, batch):
    with never_waiting():
        return estimator(batch.clone())


@pytest.mark.parametrize("group", [None, "agents"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("moved", ["before", "after"])
def test_estimators(kind, group, moved):
    def scenario(device):
        critic = toy.state_critic(group)
        critic = TensorDictModule(nn.Linear(3, 4), critic.in_keys, critic.out_keys) if kind == "retrace" else critic
        networks = {
            "value_network": critic,
            **({"actor_network": toy.categorical_actor(group)} if "trace" in kind else {}),
        }
        nn.ModuleDict(networks).to(device if moved == "before" else CPU)
        estimator = build(kind, {"gamma": 0.9, "differentiable": False, **networks})
        nn.ModuleDict(networks).to(device)
        if group is not None:
            estimator.set_group(group)
        return estimate(estimator, rollout(device, group))

    on_both(scenario)


@pytest.mark.parametrize(
    "options", [{"average_gae": True}, {"shifted": True}, {"value_chunk_size": 1}, {"gamma": [0.9]}], ids=str
)
def test_options(options):
    def scenario(device):
        estimator = GAE(**{"gamma": 0.9, "lmbda": 0.8, **options}, value_network=toy.state_critic().to(device))
        batch = rollout(device)
        # Sharing rows between the two passes takes a look at the batch, so it is not the default on a device.
        return estimator(batch) if "shifted" in options else estimate(estimator, batch)

    on_both(scenario)


@pytest.mark.parametrize("kind", KINDS[:5])
def test_an_estimator_with_no_network_follows_the_data(kind):
    def scenario(device):
        estimator, results = build(kind, {"gamma": 0.9}), []
        for place, run in ((device, estimate), (CPU, nn.Module.__call__), (device, estimate)):  # Going back is a read.
            batch = rollout(place)
            batch["state_value"], batch["next", "state_value"] = batch["next", "reward"] * 2, -batch["next", "reward"]
            results.append(run(estimator, batch))
        return results[::2]

    on_both(scenario)


def test_vtrace_given_to_a_loss_later():
    def scenario(device):
        loss = objectives.A2CLoss(toy.categorical_actor().to(device), toy.state_critic().to(device))
        return estimate(loss.make_value_estimator("vtrace", rho_thresh=0.8), rollout(device))

    on_both(scenario)


@pytest.mark.parametrize("name", [*FUNCTIONS, "reward2go"])
@pytest.mark.parametrize("factor", [0.9, torch.tensor(0.9, dtype=torch.float64)], ids=["number", "CPU tensor"])
def test_functional_forms(name, factor):
    function = getattr(functional, name)

    def scenario(device):
        arguments = {}
        for key, parameter in inspect.signature(function).parameters.items():
            if key in ("gamma", "lmbda", "rho_thresh", "c_thresh"):
                arguments[key] = factor
            elif key in ("done", "terminated"):
                arguments[key] = (torch.arange(6) % 3 == 1).view(6, 1).expand(2, 6, 1).to(device)
            elif parameter.default is parameter.empty:
                arguments[key] = torch.randn(2, 6, 1).to(device)
        with never_waiting():
            return function(**arguments)

    on_both(scenario)


@pytest.mark.parametrize("group", [None, "agents"])
def test_n_step(group):
    def scenario(device):
        loss = objectives.DQNLoss(toy.q_network(group).to(device), delay_value=False)
        if group is not None:
            loss.set_group(group)
        batch = rollout(device, group)
        with never_waiting():
            spanned = rlcore.n_step(batch, 3, 0.9)
        return spanned, estimate(loss, spanned)

    on_both(scenario)


def test_join_turns_and_pad_episodes():
    def scenario(device):
        player = TensorDict(mask=[[True], [False], [True], [False]], batch_size=[4, 1])
        ahead = {"player": {"reward": [[0.0], [0.0], [0.0], [-1.0]]}, "done": [False, False, False, True]}
        moves = rlcore.join_turns(put(TensorDict(player=player, next=ahead, batch_size=[4]), device), "player")
        return moves, rlcore.pad_episodes([put(toy.batch(size=(steps,)), device) for steps in (2, 4)])

    on_both(scenario)
