"""Recurrence is found from behaviour, and short cuts give way to code that has changed."""

import copy

import pytest
import torch
import torch.nn.functional as F
from networks import zoo
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.modules import module as every_module
from torch.testing import assert_close
from torchrl.modules import MLP, GRUModule, ValueOperator

import rlcore
from rlcore.networks.direct import trust
from rlcore.objectives import BCLoss
from rlcore.objectives.value import GAE

V = "state_value"
layouts = pytest.mark.parametrize("layout", ["flat", "padded"])


def critic_of(make, **options):
    return zoo.Kind(make, **options).network(["observation"], 1, [V])


def uneven():
    return [zoo.episodes(1, steps)[0] for steps in (5, 2, 7)]


def estimated(critic, made, layout):
    """Return the values that GAE finds at the real steps, and at their next ones."""
    batch = rlcore.pad_episodes(made) if layout == "padded" else torch.cat(made)
    real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch)
    return batch[V][real], batch["next", V][real]


def assert_remembers(critic, made, layout):
    now = [zoo.call(critic, one[None])[V][0] for one in made]
    ahead = [zoo.after(critic, one[None], one["next"][None], 1)[V][0] for one in made]
    assert_close(estimated(critic, made, layout), (torch.cat(now), torch.cat(ahead)))


@pytest.mark.parametrize("size", [(2, 20), (40,)])
def test_a_gru_over_tokens_is_not_unrolled_over_time(size):
    critic, batch, calls = critic_of(zoo.reader, reads=("instruction",)), zoo.episodes(2, 20).reshape(size), []
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    estimator(batch.clone())
    critic[0].module.gru.register_forward_hook(lambda _, inputs, __: calls.append(len(inputs[0])))
    estimator(batch.clone())
    calls.clear()
    found = estimator(batch.clone())[V]
    assert len(calls) <= 2 and sum(calls) <= 80
    assert_close(found, critic(batch)[V])


@layouts
@pytest.mark.parametrize("memory", ["cell", "GRUModule", "bare"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("constant", [False, True])
def test_a_memory_beside_a_gru_over_tokens_is_kept(layout, memory, packed, constant):
    def make(n, key):
        if memory == "cell":
            return zoo.reader_and_cell(n, key, packed)
        bare = TensorDictModule(zoo.outputs_of(nn.GRU(6, 6, batch_first=True)), ["read"], ["features"])
        rnn = bare if memory == "bare" else GRUModule(6, 6, in_key="read", out_key="features")
        return TensorDictSequential(TensorDictModule(zoo.reader(n, packed), [key, "instruction"], ["read"]), rnn)

    made = uneven()
    for one in made if constant else ():
        one["instruction"][:] = one["next", "instruction"][:] = torch.tensor([3, 2, 0])
    assert_remembers(critic_of(make, keyed=True), made, layout)


@layouts
@pytest.mark.parametrize(
    ("first", "values"),
    [
        (torch.sqrt, lambda x: x.relu()),
        (torch.sqrt, torch.zeros_like),
        (torch.log, lambda x: x.abs() * 1e-3),
        (torch.acos, lambda x: x.sign()),
        (lambda x: F.one_hot(x.long(), 3).to(x.dtype).mean(-2), lambda x: x.sign() + 1),
    ],
    ids=["zeros and more", "zeros", "small", "bounded", "indices"],
)
def test_a_memory_behind_a_layer_that_takes_only_some_numbers(layout, first, values):
    rnn, made = nn.GRU(3, 6, batch_first=True), uneven()
    for one in made:
        one["observation"], one["next", "observation"] = values(one["observation"]), values(one["next", "observation"])
    assert_remembers(critic_of(lambda _: zoo.Net(lambda m, x: m.rnn(first(x))[0], rnn=rnn)), made, layout)


@layouts
@pytest.mark.parametrize("lag", [1, 4, 6])
def test_a_memory_that_skips_steps(layout, lag):
    def make(n):
        return zoo.Net(lambda m, x: m.conv(F.pad(x.mT, (lag, 0))).mT, conv=nn.Conv1d(n, 6, 2, dilation=lag))

    assert_remembers(critic_of(make), uneven(), layout)


@layouts
def test_a_memory_behind_a_gate_that_is_still_shut(layout):
    rnn, gate = nn.GRU(6, 6, batch_first=True), nn.Parameter(torch.zeros(()))
    critic = critic_of(lambda n: zoo.around(n, zoo.Net(lambda m, x: x + m.gate * m.rnn(x)[0], rnn=rnn, gate=gate)))
    estimator, made = GAE(gamma=0.9, lmbda=0.8, value_network=critic), uneven()
    batch = rlcore.pad_episodes(made) if layout == "padded" else torch.cat(made)
    estimator(batch.clone())
    nn.init.ones_(gate)
    real = batch.get(("collector", "mask"), torch.ones(batch.shape, dtype=torch.bool))
    assert_close(estimator(batch)[V][real], torch.cat([zoo.call(critic, one[None])[V][0] for one in made]))


def assert_clones(actor, made, layout, predicted, parameters):
    batch = rlcore.pad_episodes(made) if layout == "padded" else torch.cat(made)
    found = BCLoss(actor)(batch)["loss_bc"]
    expected = (predicted - torch.cat(made)["action"]).square().mean()
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, list(actor.parameters())), torch.autograd.grad(expected, list(parameters)))


@layouts
@pytest.mark.parametrize("memory", ["bare", "GRUModule"])
def test_padding_does_not_reach_batch_norm_before_an_rnn(layout, memory):
    norm, made = zoo.Rows(nn.BatchNorm1d(3)), uneven()
    bare = TensorDictModule(zoo.outputs_of(nn.GRU(3, 2, batch_first=True)), ["x"], ["action"])
    rnn = bare if memory == "bare" else GRUModule(3, 2, in_key="x", out_key="action")
    actor = TensorDictSequential(TensorDictModule(norm, ["observation"], ["x"]), rnn).double()
    plain = copy.deepcopy(actor)
    rows = plain[0].module(torch.cat(made)["observation"]).split([len(one) for one in made])
    gru = next(layer for layer in plain.modules() if isinstance(layer, nn.GRU))
    assert_clones(actor, made, layout, torch.cat([gru(x)[0] for x in rows]), plain.parameters())
    assert_close(norm.state_dict(), plain[0].module.state_dict())


@layouts
def test_padding_does_not_reach_a_bidirectional_layer(layout):
    rnn, made = nn.LSTM(3, 1, batch_first=True, bidirectional=True).double(), uneven()
    actor = TensorDictModule(zoo.outputs_of(rnn), ["observation"], ["action"])
    assert_clones(actor, made, layout, torch.cat([rnn(one["observation"])[0] for one in made]), rnn.parameters())


@layouts
def test_padding_puts_no_nan_into_the_gradient_of_a_memory(layout):
    rnn, made = nn.GRU(3, 2, batch_first=True).double(), uneven()
    body = zoo.Net(lambda m, x: m.rnn(x / x.norm(dim=-1, keepdim=True))[0], rnn=rnn)
    actor = TensorDictModule(body, ["observation"], ["action"])
    assert_clones(actor, made, layout, torch.cat([body(one["observation"]) for one in made]), rnn.parameters())


@layouts
def test_a_known_class_whose_replaced_code_has_a_memory(layout, monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.tanh().cumsum(-2))
    assert_remembers(critic_of(zoo.around), uneven(), layout)


def plain_critic():
    body = nn.Sequential(MLP(3, 4, num_cells=[4]), MLP(4, 2, num_cells=[9], activation_class=nn.ReLU))
    return TensorDictModule(nn.Sequential(body, NormalParamExtractor()), ["observation"], ["other", V]).double()


def assert_is_the_ordinary_call(critic, change):
    estimator, batch = GAE(gamma=0.9, lmbda=0.8, value_network=critic), zoo.episodes()
    before = estimator(batch.clone())[V]
    change()
    assert_close(estimator(batch.clone())[V], critic(batch.clone())[V])
    return not torch.allclose(before, critic(batch)[V])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        *[(kind, "forward") for kind in (nn.Linear, nn.ReLU, nn.Tanh, nn.Sequential, MLP)],
        *[(nn.Linear, "__call__"), (MLP, "_call_impl"), (F, "relu"), (F, "linear"), (F, "softplus")],
        *[(torch, "tanh"), (torch, "relu")],
    ],
)
def test_replaced_code_is_run(owner, name, monkeypatch):
    code = getattr(owner, name)

    def doubled(*args, **kwargs):
        result = code(*args, **kwargs)
        return 2 * result if isinstance(result, torch.Tensor) else result

    def change():
        monkeypatch.setattr(owner, name, doubled)

    assert assert_is_the_ordinary_call(plain_critic(), change)


def test_a_replaced_wrapper_is_run(monkeypatch):
    def change():
        monkeypatch.setattr(ValueOperator, "forward", lambda self, td: td.set(V, 2 * self.module(td["observation"])))

    assert assert_is_the_ordinary_call(ValueOperator(nn.Linear(3, 1)).double(), change)


@pytest.mark.parametrize("name", ["_kwargs", "_get_kwargs", "method_kwargs", "inplace"])
def test_an_option_that_has_moved_out_of_a_wrapper(name, monkeypatch):
    critic = plain_critic()

    def change():
        monkeypatch.setattr(TensorDictModule, name, vars(critic).pop(name), raising=False)

    assert_is_the_ordinary_call(critic, change)


@pytest.mark.parametrize(("owner", "name"), [(every_module, "_global_forward_hooks"), (nn.Module, "_call_impl")])
def test_a_missing_private_name_turns_the_short_cuts_off(owner, name, monkeypatch):
    assert trust.direct_calls()
    monkeypatch.delattr(owner, name)
    assert not trust.direct_calls()
