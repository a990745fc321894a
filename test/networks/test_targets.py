"""Targets and twins are the user's network as it is now, with tensors of their own."""

import copy
import pickle
import warnings

import pytest
import torch
from networks import zoo
from support import assert_same, evaluate
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torchrl.modules import QValueActor, ValueOperator

from rlcore import toy
from rlcore.objectives import DQNLoss, HardUpdate, SoftUpdate, TD3Loss

Q = "state_action_value"
STATELESS = [name for name, kind in zoo.KINDS.items() if not kind.over_time and "noisy" not in name]


def dqn(body):
    return DQNLoss(QValueActor(body.double(), action_space="categorical"), action_space="categorical")


def td3(make):
    return TD3Loss(toy.deterministic_actor().double(), make(), bounds=(-1, 1), loss_function="l2")


def critic_of(name):
    return lambda: zoo.KINDS[name].network(["observation", "action"], 1, [Q])


@torch.no_grad()
def disturb(module):
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter) * 0.3)


def assert_bootstraps_from(loss, online, target):
    batch = zoo.episodes(discrete=True)
    ahead = target(batch["next", "observation"]).amax(-1, keepdim=True) * ~batch["next", "terminated"]
    error = online(batch["observation"]).gather(-1, batch["action"][..., None]) - batch["next", "reward"] - 0.99 * ahead
    assert_close(loss(batch)["loss"], error.square().mean())


def weights(module):
    return {name: x.clone() for name, x in module.state_dict().items() if isinstance(x, torch.Tensor)}


@pytest.mark.parametrize("name", ["closure", "compiled forward", "weight norm by hook", "pruned", "agents"])
def test_a_target_keeps_its_weights_while_the_network_learns(name):
    body, old = (zoo.KINDS[name].make(3).double() for _ in range(2))
    old.load_state_dict(body.state_dict())
    loss = dqn(body)
    updater = HardUpdate(loss, value_network_update_interval=1)
    disturb(body)
    assert_bootstraps_from(loss, body, old)
    updater.step()
    assert_bootstraps_from(loss, body, body)


@pytest.mark.parametrize("name", STATELESS)
def test_twins_differ_and_learn_and_every_target_follows(name):
    loss, batch = td3(critic_of(name)), zoo.episodes()
    updater = SoftUpdate(loss, tau=0.25)
    out = loss(batch)
    assert not torch.allclose(*out["pred_value"])
    out["loss_qvalue"].backward()
    members = [loss.qvalue_network, *loss.qvalue_network_others]
    assert all(parameter.grad is not None for member in members for parameter in member.parameters())
    assert {p for member in members for p in member.parameters()} <= set(loss.parameters())
    before = [weights(target) for target in loss.target_qvalue_network]
    disturb(loss)
    updater.step()
    for member, target, old in zip(members, loss.target_qvalue_network, before, strict=True):
        expected = {
            key: new if new.dtype is torch.int64 else 0.75 * old[key] + 0.25 * new
            for key, new in weights(member).items()
        }
        assert_close(weights(target), expected)


@pytest.mark.parametrize("change", ["attribute", "hook", "removed hook", "activation"])
def test_a_later_change_reaches_the_target(change):
    body = zoo.Net(lambda m, x: m.layers(x) * m.gain, layers=zoo.around(3), gain=1.0)
    old = copy.deepcopy(body).double()
    handles = [one.layers.register_forward_hook(lambda *call: call[2] + 1) for one in (body, old)]
    loss = dqn(body)
    SoftUpdate(loss, tau=0.1)
    disturb(body)
    assert_bootstraps_from(loss, body, old)
    for one, handle in zip((body, old), handles, strict=True):
        if change == "attribute":
            one.gain = 3.0
        elif change == "hook":
            zoo.hook(one.layers[0])
        elif change == "removed hook":
            handle.remove()
        else:
            one.layers[1] = nn.Softplus()
    assert_bootstraps_from(loss, body, old)


@pytest.mark.parametrize("change", ["layer", "wider", "parameter", "network", "pruned"])
def test_the_updater_follows_what_is_replaced_later(change):
    body = zoo.around(3, zoo.linear())
    loss = dqn(body)
    updater = SoftUpdate(loss, tau=0.5)
    updater.step()
    if change == "layer":
        body[0] = zoo.linear(3).double()
    elif change == "wider":
        body[0], body[1] = nn.Linear(3, 9).double(), zoo.linear(9).double()
    elif change == "parameter":
        body[1].weight = nn.Parameter(torch.randn(6, 6, dtype=torch.float64))
    elif change == "pruned":
        prune.l1_unstructured(body[0], "weight", 0.5)
    else:
        body = zoo.around(3).double()
        loss.value_network = QValueActor(body, action_space="categorical")
    updater.step()
    disturb(body)
    for _ in range(60):
        updater.step()
    assert_bootstraps_from(loss, body, body)


@pytest.mark.parametrize("name", ["agents", "agents with plain parameters", "tied weights"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_of_a_loss_has_targets_of_its_own_that_move(name, duplicate):
    body = zoo.KINDS[name].make(3)
    loss = dqn(body)
    twin, updater = duplicate((loss, SoftUpdate(loss, tau=1.0)))
    copied = twin.value_network.module[0].module
    disturb(copied)
    assert_bootstraps_from(twin, copied, body)
    updater.step()
    assert_bootstraps_from(twin, copied, copied)
    assert_bootstraps_from(loss, body, body)


@pytest.mark.parametrize("name", ["agents", "agents with plain parameters", "tied weights", "GRUModule", "layer norm"])
def test_a_copy_of_a_loss_keeps_its_twins_and_trains_them(name):
    loss, batch = td3(critic_of(name)), zoo.episodes()
    SoftUpdate(loss, tau=0.1)
    disturb(loss)
    expected = evaluate(loss, batch)
    assert_same(evaluate(copy.deepcopy(loss), batch), expected, 1e-10)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("resumed", [False, True])
def test_small_steps_add_up_in_half_precision(dtype, resumed):
    layer = nn.Linear(3, 4)
    loss = dqn(layer).to(dtype)
    nn.init.constant_(layer.weight, 1.0)
    updater = SoftUpdate(loss, tau=0.005)
    nn.init.constant_(layer.weight, 1.5)
    for _ in range(200):
        updater.step()
        if resumed:
            state, saved = copy.deepcopy((loss.state_dict(), updater.state_dict()))
            updater = SoftUpdate(loss, tau=0.005)
            loss.load_state_dict(state)
            updater.load_state_dict(saved)
    found = loss.target_value_network_params["module", "0", "module", "weight"]
    assert_close(found.data, torch.full((4, 3), 1.5 - 0.5 * 0.995**200, dtype=dtype), rtol=0, atol=0)


@pytest.mark.parametrize("updater", [lambda loss: SoftUpdate(loss, tau=0.5), HardUpdate], ids=["soft", "hard"])
def test_a_graph_in_a_sparse_buffer(updater):
    def spread(m, x):
        return torch.sparse.mm(m.edges, m.body(x).flatten(0, -2).T).T.unflatten(0, x.shape[:-1])

    edges = nn.Buffer(torch.eye(6).roll(1, 0).to_sparse())
    body = zoo.Net(spread, body=zoo.linear(3), edges=edges)
    loss = dqn(body)
    updater(loss).step()
    assert_bootstraps_from(loss, body, body)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_each_twin_with_its_own_weights(reentrant):
    def make(plain):
        body = zoo.checkpointed(5, reentrant)
        if plain:
            body[1].function = lambda m, x: m.body(x)
        joined = zoo.Net(lambda m, *xs: m.body(torch.cat(xs, -1)).sum(-1, keepdim=True), body=body)
        return ValueOperator(joined, ["observation", "action"]).double()

    losses, batch = [td3(lambda plain=plain: make(plain)) for plain in (False, True)], zoo.episodes()
    losses[1].load_state_dict(losses[0].state_dict())
    for loss in losses:
        SoftUpdate(loss, tau=0.1)
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):  # A reentrant one warns of each call with no gradient.
            loss.total(loss(batch.clone())).backward()
    assert_close(*[[parameter.grad for parameter in loss.parameters()] for loss in losses])


@pytest.mark.parametrize("name", ["closure", "spectral norm by hook", "agents with plain parameters", "lazy"])
def test_a_stored_state_and_the_targets_attribute(name):
    make, batch = critic_of(name), zoo.episodes()
    used, new, plain = td3(make), td3(make), make()
    updater = SoftUpdate(used, tau=0.5)
    used(batch)
    disturb(used)
    updater.step()
    new.load_state_dict(used.state_dict())
    for index in range(2):
        plain.load_state_dict(used.target_qvalue_network[index].state_dict())
        for loss in (used, new):
            assert_close(loss.target_qvalue_network[index](batch.clone())[Q], plain(batch.clone())[Q])


def test_a_targets_call_moves_its_own_buffers_only():
    norm = nn.BatchNorm1d(3, momentum=1.0)
    loss, batch = dqn(zoo.Rows(norm, nn.Linear(3, 4))), zoo.episodes(discrete=True)
    SoftUpdate(loss, tau=0.1)
    loss(batch)
    assert_close(norm.running_mean, batch["observation"].mean((0, 1)))
    stored = loss.target_value_network_params["module", "0", "module", "0", "running_mean"]
    assert_close(stored, batch["next", "observation"].mean((0, 1)))


@pytest.mark.parametrize("alias", [lambda w: w.data, lambda w: w.detach(), lambda w: w.detach()[:, :].t().t()])
def test_an_alias_of_a_weight_with_no_graph_is_refused(alias):
    class Aliased(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 4).double()
            self.fixed = alias(self.layer.weight)

        def forward(self, x):
            return self.layer(x) + x @ self.fixed.t()

    loss = dqn(Aliased())
    HardUpdate(loss)
    with pytest.raises(ValueError, match="layer.weight' through"):
        loss(zoo.episodes(discrete=True))
