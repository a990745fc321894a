"""Memory over time comes from a declaration, from structure or from an exact test; or the network is refused."""

import copy
import gc
import pickle
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from networks import zoo
from networks.pairs import Pair, episodes
from row import cast
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl import modules as rl

import rlcore
from rlcore import objectives as O
from rlcore import toy
from rlcore.objectives.value import GAE

V, Q = "state_value", "state_action_value"


class Agent(nn.Module):
    """A GRU cell for any leading dimensions, each row of which is one step from its own state."""

    def __init__(self, outputs=4, offset=0.0, penalty=None):
        super().__init__()
        self.cell, self.head, self.offset, self.penalty = nn.GRUCell(3, 5), nn.Linear(5, outputs), offset, penalty

    def forward(self, x, h, legal=None):
        h = self.cell(x.flatten(0, -2), None if h is None else h.flatten(0, -2)).unflatten(0, x.shape[:-1])
        out = self.head(h) + self.offset
        return out if legal is None else out.masked_fill(~legal, self.penalty), h

    def along(self, observations):
        h, outputs = None, []
        for x in observations.unbind(1):
            out, h = self(x, h)
            outputs.append(out)
        return torch.stack(outputs, 1)


def masked_episodes(agents=(), stored=True, dtype=torch.float32):
    """Three episodes of five steps, in which the last action is never legal."""
    size, seen = (3, 5, *agents), torch.randn(3, 6, *agents, 3, dtype=dtype)
    legal, done = (torch.arange(4) < 3).expand(*size, 4), (torch.arange(5) == 4).expand(3, 5)[..., None]
    now = TensorDict(observation=seen[:, :-1], legal=legal, action=torch.randint(3, size), batch_size=size)
    later = TensorDict(observation=seen[:, 1:], legal=legal, batch_size=size)
    if stored:  # What an older policy remembered. Only the first is of use.
        now["memory"] = torch.randn(*size, 5, dtype=dtype) * (torch.arange(5) > 0).view(5, *[1] * (len(size) - 1))
    flow = {"reward": torch.randn(3, 5, 1, dtype=dtype), "done": done, "terminated": done & False}
    now, later = ({"agents": x} if agents else x.to_dict() for x in (now, later))
    return TensorDict({**now, "next": {**later, **flow}}, [3, 5]).clone(), seen


def assert_same_with_slopes(found, expected, module):
    assert_close(found, expected, rtol=1e-5, atol=1e-5)  # In float32, values near 1000 have steps of 6e-5.
    slopes = [torch.autograd.grad(x, list(module.parameters())) for x in (found, expected)]
    assert_close(*slopes, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("offset", "mask"), [(0, "legal"), (1000, None), (1000, "legal")])
def test_dqn_with_a_cell_under_an_action_mask_or_large_values(offset, mask, flat, stored):
    agent, (batch, seen) = Agent(offset=offset), masked_episodes(stored=stored)
    cell = Module(agent, ["observation", "memory"], ["action_value", ("next", "memory")])
    loss = O.DQNLoss(Sequence(cell, rl.QValueModule("categorical", action_mask_key=mask)), delay_value=False)
    values = agent.along(seen)
    target = batch["next", "reward"] + 0.99 * values[:, 1:, : 3 if mask else 4].amax(-1, True).detach()
    expected = (values[:, :-1].gather(-1, batch["action"][..., None]) - target).square().mean()
    assert_same_with_slopes(loss(batch.reshape(-1) if flat else batch)["loss"], expected, agent)


@pytest.mark.parametrize("stored", [False, True])
def test_qmix_with_a_cell_under_an_action_mask(stored):
    agent, (batch, seen) = Agent(), masked_episodes((3,), stored)
    names = ("observation", "memory", "legal", "action", "action_value", "chosen_action_value")
    observed, memory, legal, action, value, chosen = (("agents", name) for name in names)
    head = rl.QValueModule("categorical", value, legal, out_keys=[action, value, chosen])
    local = Sequence(Module(agent, [observed, memory], [value, ("next", *memory)]), head)
    mixer = Module(rl.VDNMixer(3, "cpu"), [chosen], ["chosen_action_value"])
    loss, values = O.QMixerLoss(local, mixer, delay_value=False, action_space="categorical"), agent.along(seen)
    target = batch["next", "reward"] + 0.99 * values[:, 1:, :, :3].amax(-1, True).sum(2).detach()
    expected = (values[:, :-1].gather(-1, batch[action][..., None]).sum(2) - target).square().mean()
    assert_same_with_slopes(loss(batch)["loss"], expected, agent)


@pytest.mark.parametrize("penalty", [-1e4, -1e10, -torch.inf])
def test_ppo_with_a_cell_whose_logits_are_masked(penalty):
    agent, (batch, seen) = Agent(penalty=penalty), masked_episodes()
    cell = Module(agent, ["observation", "memory", "legal"], ["logits", ("next", "memory")])
    actor = rl.ProbabilisticActor(cell, ["logits"], distribution_class=Categorical, return_log_prob=True)
    log_prob = Categorical(logits=agent.along(seen)[:, :-1, :3]).log_prob(batch["action"])
    batch.update({"action_log_prob": log_prob.detach(), "advantage": batch["next", "reward"]})
    out = O.ClipPPOLoss(actor, toy.state_critic(), entropy_bonus=False)(batch.set("value_target", batch["advantage"]))
    expected = -((log_prob - log_prob.detach()).exp() * batch["advantage"][..., 0]).mean()
    assert_same_with_slopes(out["loss_objective"], expected, agent)


def test_a_state_that_is_a_tensordict():
    class Cell(nn.Module):
        in_keys, out_keys = ["observation", "memory"], [V, ("next", "memory")]

        def __init__(self):
            super().__init__()
            self.agent = Agent(1)

        def forward(self, data):
            data[V], data["next", "memory", "h"] = self.agent(data["observation"], data["memory", "h"])
            return data

    critic, (batch, seen) = Cell(), masked_episodes()
    batch["memory"] = {"h": batch.pop("memory")}
    GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch)
    assert_close((batch[V], batch["next", V]), (critic.agent.along(seen)[:, :-1], critic.agent.along(seen)[:, 1:]))


def ppo_on(trunk):
    loss = Pair(trunk, Module(zoo.linear(3), ["observation"], ["features"]))
    return O.ClipPPOLoss(loss.actor, loss.critic), loss.policy


@pytest.mark.parametrize("kind", ["lstm over time", "transformer over time", "GRUModule", "cell with a state"])
@pytest.mark.parametrize("called_before", [False, True])
def test_fit_refuses_to_shuffle_the_steps_of_any_network_with_a_memory(kind, called_before):
    kind, batch = zoo.KINDS[kind], episodes(4, 6)
    loss, policy = ppo_on(
        kind.make(3, "observation") if kind.keyed else Module(kind.make(3), ["observation"], ["features"])
    )
    batch["action_log_prob"] = Categorical(logits=zoo.call(policy, batch)["logits"].detach()).log_prob(batch["action"])
    learner = rlcore.Learner(loss, torch.optim.SGD(loss.parameters(), lr=0))
    if called_before:
        assert_close(learner.fit(batch, minibatch_size=2)["kl_approx"], torch.zeros(()).double())
    with pytest.raises(ValueError, match=r"through time.*\[sequences, steps\]"):
        learner.fit(batch.reshape(-1), minibatch_size=12)


def two_episodes_in_each_row(steps, cut):
    batch = zoo.episodes(2, steps)
    batch["next", "done"][0, cut - 1] = batch["is_init"][0, cut] = True
    return batch, [batch[0, :cut], batch[0, cut:], batch[1]]


def values_of(critic, batch):
    return GAE(gamma=0.9, lmbda=0.8, value_network=critic)(batch.clone())


@pytest.mark.parametrize(
    ("make", "steps"),
    [(zoo.faint_memory, 8), (lambda n: zoo.lagged(n, 40), 60), (zoo.mixing_hook, 8), (zoo.transformer, 8)],
    ids=["faint", "lag of 40", "hook", "transformer"],
)
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("precision", ["float64", "autocast", "bfloat16"])
def test_memory_ends_with_the_episode(make, steps, flat, precision):
    critic, (batch, made) = zoo.Kind(make).network(["observation"], 1, [V]), two_episodes_in_each_row(steps, 3)
    estimator, batch = GAE(gamma=0.9, lmbda=0.8, value_network=critic), batch.reshape(-1) if flat else batch
    if precision != "float64":  # What is found in a low precision must hold when the effect can be seen.
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        critic.to(dtype)
        with torch.autocast("cpu", enabled=precision == "autocast"):
            estimator(cast(batch, dtype))
        assert all(found.time == "past" for found in estimator.held_networks["value_network"].facts.behaviours)
        critic.double()
    expected = torch.cat([zoo.call(critic, one[None])[V][0] for one in made])
    assert_close(estimator(batch.clone())[V].reshape(-1, 1), expected, rtol=1e-9, atol=1e-9)


def test_a_lag_that_only_a_longer_batch_shows():
    critic = zoo.Kind(lambda n: zoo.lagged(n, 10)).network(["observation"], 1, [V])
    estimator, (batch, made) = GAE(gamma=0.9, lmbda=0.8, value_network=critic), two_episodes_in_each_row(20, 3)
    estimator(zoo.episodes(2, 4))
    assert_close(estimator(batch)[V].reshape(-1, 1), torch.cat([zoo.call(critic, one[None])[V][0] for one in made]))


def test_a_hook_that_is_added_later_is_tested_too():
    critic, (batch, made) = zoo.Kind(zoo.around).network(["observation"], 1, [V]), two_episodes_in_each_row(6, 2)
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    estimator(batch.clone())
    critic.module[0].register_forward_hook(lambda *call: call[2].cumsum(1))
    assert_close(estimator(batch)[V].reshape(-1, 1), torch.cat([zoo.call(critic, one[None])[V][0] for one in made]))


def in_window(critic, observations, length):
    """The value after the last observation, from a network that takes just ``length`` of them."""
    window = observations[-length:]
    return critic.module(F.pad(window, (0, 0, 0, length - len(window)))[None])[0, len(window) - 1]


@pytest.mark.parametrize("table", ["one length", "a limit", "declared"])
def test_a_table_of_positions_as_long_as_a_row(table):
    steps = 6 if table != "a limit" else 5
    make = zoo.fixed_transformer if table == "a limit" else lambda n: zoo.fixed_transformer(n, steps)
    critic, (batch, made) = zoo.Kind(make).network(["observation"], 1, [V]), two_episodes_in_each_row(steps, 2)
    if table == "declared":
        batch = batch.reshape(-1)
        rlcore.declare_memory(critic, "past", context=steps)
    out, now, ahead = values_of(critic, batch).reshape(-1), [], []
    for one in made:
        seen = torch.cat([one["observation"], one["next", "observation"][-1:]])
        values = [in_window(critic, seen[: t + 1], steps) for t in range(len(seen))]
        now, ahead = now + values[:-1], ahead + values[1:]
    assert_close((out[V], out["next", V]), (torch.stack(now), torch.stack(ahead)))


class Normaliser:
    """Running moments in a plain object, which also holds something that cannot be copied."""

    def __init__(self, kind):
        self.count, self.total, self.lock = 0, np.zeros(3) if kind == "array" else torch.zeros(3), threading.Lock()

    def __call__(self, x):
        rows = x.detach().reshape(-1, 3)
        self.count += len(rows)
        self.total += rows.sum(0).numpy() if isinstance(self.total, np.ndarray) else rows.sum(0)
        return x - torch.as_tensor(self.total / self.count, dtype=x.dtype)


def normalised(kind):
    net = zoo.Net(lambda m, x: m.body(m.normaliser(x)), body=nn.Linear(3, 2), normaliser=Normaliser(kind))
    return O.BCLoss(Module(net, ["observation"], ["action"])), net.normaliser


@pytest.mark.parametrize("kind", ["tensor", "array"])
@pytest.mark.parametrize("size", [(8,), (2, 4)])
def test_a_plain_running_normaliser_sees_only_real_rows(kind, size):
    (loss, normaliser), batch = normalised(kind), toy.batch(size=size)
    loss.check(batch, verbose=False), loss(batch)
    assert normaliser.count == 8
    real = batch["collector", "mask"] = (torch.arange(8) < 7).view(size)
    loss(batch)
    assert normaliser.count == 15
    assert_close(
        torch.as_tensor(normaliser.total).float(),
        2 * batch["observation"][real].sum(0) + batch["observation"][~real][0],
    )


@pytest.mark.parametrize("kind", ["tensor", "array"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_refused_batch_does_not_spoil_a_plain_running_normaliser(kind, steps_before):
    (loss, normaliser), batch = normalised(kind), toy.batch(size=(8,))
    learner, bad = rlcore.Learner(loss), batch.clone()
    bad["observation"][3] = torch.nan
    for _ in range(steps_before):
        learner.step(batch)
    with pytest.raises(rlcore.NonFiniteGradientError):
        learner.step(bad)
    learner.step(batch)
    assert normaliser.count == 8 * (steps_before + 1)
    assert_close(torch.as_tensor(normaliser.total).float(), (steps_before + 1) * batch["observation"].sum(0))


@pytest.mark.parametrize("kind", [rl.GRUModule, rl.LSTMModule])
def test_a_bidirectional_module_gives_its_ordinary_calls_values_or_its_error(kind):
    memory = kind(3, 2, bidirectional=True, in_key="observation", out_key="features")
    critic, batch = Sequence(memory, Module(nn.Linear(4, 1), ["features"], [V])).double(), zoo.episodes(3, 5)
    for key in memory.in_keys[1:-1]:
        batch[key] = torch.zeros(3, 5, 2, 2).double()
    rnn = next(memory.children())
    assert_close(values_of(critic, batch)[V], critic[1].module(rnn(batch["observation"])[0]))


@pytest.mark.parametrize(
    "options", [{"recurrent_backend": "scan"}, {"recurrent_backend": "scan", "recurrent_recompute": "full"}]
)
@pytest.mark.parametrize("kind", [rl.GRUModule, rl.LSTMModule])
def test_a_modules_backend_and_recomputation_take_effect(kind, options):
    memory = kind(3, zoo.WIDTH, in_key="observation", out_key="features", **options)
    pair, batch = Pair(memory, memory), episodes(3, 5)

    def operators(call):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            call().backward()
        return {event.name for event in profile.events()} & {"aten::lstm", "aten::gru"}

    pair.assert_ordinary(batch)
    assert operators(lambda: pair.loss.total(pair.loss(batch))) == operators(lambda: sum(pair.formula(batch))) == set()


def stepping_rnn(n):
    def loop(m, x):
        state, outputs = None, []
        for one in x.split(1, 1):
            output, state = m.rnn(one, state)
            outputs.append(output)
        return torch.cat(outputs, 1)

    return zoo.Net(loop, rnn=nn.LSTM(n, zoo.WIDTH, batch_first=True))


def two_rnns(n):
    def both(m, x):
        first = m.first(x.transpose(0, 1), m.start.expand(2, len(x), -1).contiguous())[0].transpose(0, 1)
        return first + m.second(first.tanh())[0]

    parts = {"first": nn.GRU(n, zoo.WIDTH, 2), "second": nn.LSTM(zoo.WIDTH, zoo.WIDTH, batch_first=True)}
    return zoo.Net(both, start=nn.Parameter(torch.randn(2, 1, zoo.WIDTH)), **parts)


def gated_loop(n):
    def loop(m, x):
        states = [x.new_zeros(len(x), zoo.WIDTH)]
        for one in x.unbind(1):
            states.append(m.cell(one, states[-1] * one[:, -1:].sigmoid()))
        return torch.stack(states[1:], 1)

    return zoo.Net(loop, cell=nn.GRUCell(n, zoo.WIDTH))


CARRIED = [zoo.KINDS["lstm over time"].make, zoo.cell_loop, stepping_rnn, two_rnns, zoo.faint_memory]


@pytest.mark.parametrize("make", [*CARRIED, gated_loop, zoo.transformer, zoo.causal_convolution])
def test_a_critic_that_remembers_the_action_is_linear_or_says_that_it_is_not(make):
    critic, actor = zoo.Kind(make).network(["observation", "action"], 1, [Q]), toy.deterministic_actor().double()
    loss, batch, rows = O.DDPGLoss(actor, critic, delay_value=False), zoo.episodes(2, 10), []
    critic[0].register_forward_hook(lambda _, __, out: rows.append(out.numel()))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        loss(batch), rows.clear()
        out = loss(batch)
    assert any("quadratic" in str(one.message) for one in said) == (make not in CARRIED)
    assert (sum(rows) <= 6 * batch.numel()) == (make in CARRIED)
    now, ahead = actor(batch.clone()), actor(batch["next"].clone())
    target = (
        batch["next", "reward"] + 0.99 * zoo.after(critic, batch, ahead, 1)[Q].detach() * ~batch["next", "terminated"]
    )
    assert_same_with_slopes(out["loss_actor"], -zoo.after(critic, batch, now, 0)[Q].mean(), actor)
    assert_same_with_slopes(out["loss_value"], (zoo.call(critic, batch)[Q] - target).square().mean(), critic)


def critic_with(function, **parts):
    return Module(zoo.Net(function, body=nn.Linear(3, 1), **parts), ["observation"], [V]).double()


def untestable(m, x):
    if x.shape[1] < 5 or len(x.flatten(0, 1).unique(dim=0)) < x.shape[:2].numel():
        raise RuntimeError("these are no whole episodes")
    return m.body(x).cumsum(1)


UNTOLD = {
    "raises": lambda: critic_with(untestable),
    "ignores its inputs": lambda: critic_with(lambda m, x: torch.randn(*x.shape[:-1], 1, dtype=x.dtype)),
    "mixes all rows beside an RNN": lambda: critic_with(lambda m, x: m.body(m.rnn(x)[0]), rnn=nn.GRU(3, 3)),
}


@pytest.mark.parametrize("name", UNTOLD)
def test_where_nothing_tells_the_refusal_names_the_declaration(name):
    with pytest.raises(ValueError, match=r"GAE: nothing tells whether value_network.*rlcore.declare_memory"):
        values_of(UNTOLD[name](), zoo.episodes(2, 5))


def test_a_module_that_fails_on_the_batch_itself_shows_its_own_error():
    with pytest.raises(ZeroDivisionError):
        values_of(critic_with(lambda m, x: 1 / 0), zoo.episodes())


@pytest.mark.parametrize("place", ["network", "layer"])
@pytest.mark.parametrize("then", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_declared_network_is_not_tested(place, then):
    critic, batch = critic_with(untestable), zoo.episodes(2, 5)
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    rlcore.declare_memory(critic if place == "network" else critic.module, "past")
    values = critic.module(torch.cat([batch["observation"], batch["next", "observation"][:, -1:]], 1))
    out = then(estimator)(batch)
    assert_close((out[V], out["next", V]), (values[:, :-1], values[:, 1:]))


def test_each_declaration_decides_how_a_network_is_called():
    def shapes(memory, keys=(["observation"], [V])):
        seen, batch = [], zoo.episodes(2, 4).set(("collector", "mask"), torch.arange(4) < torch.tensor([[4], [2]]))
        net = zoo.Net(lambda m, x, *h: (seen.append(x.shape[:-1]), m.body(x), x)[1 : 2 + len(h)], body=nn.Linear(3, 1))
        critic = rlcore.declare_memory(Module(net, *keys).double(), memory)
        O.ValueLoss(critic, delay_value=False)(batch.set("value_target", batch["next", "reward"]))
        return sorted(map(tuple, seen))

    assert shapes("none") == shapes("past") == [(2, 4)]
    assert shapes("batch") == [(1, 6)]
    assert shapes("episode") == [(1, 2), (1, 4)]
    assert shapes("step", (["observation", "h"], [V, ("next", "h")])) == [(2,)] * 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((nn.Tanh(), "passt"), ValueError, "past"),
        ((torch.tanh, "past"), TypeError, "nn.Module"),
        ((nn.Tanh(), "none", 3), ValueError, "only with 'past'"),
        ((nn.Tanh(), "past", 0), ValueError, "positive"),
    ],
)
def test_a_bad_declaration(arguments, error, message):
    with pytest.raises(error, match=message):
        rlcore.declare_memory(*arguments[:2], context=arguments[2] if arguments[2:] else None)


def test_one_step_at_a_time_needs_a_state():
    with pytest.raises(ValueError, match="no state"):
        values_of(rlcore.declare_memory(critic_with(untestable), "step"), zoo.episodes())


@pytest.mark.parametrize(
    ("kind", "declared", "right"),
    [
        ("lstm over time", "none", "past"),
        ("lstm over time", "past", None),
        ("lstm over time", "episode", None),
        ("batch norm", "none", None),
        ("cell with a state", "past", "step"),
        ("cell with a state", "step", None),
        ("attention", "none", None),
        (lambda n: zoo.outputs_of(nn.GRU(n, 3, batch_first=True, bidirectional=True)), "past", "episode"),
        (lambda n: zoo.around(n, zoo.Net(lambda _, x: x - x.mean((0, 1)))), "none", "batch"),
    ],
)
def test_check_finds_a_declaration_that_the_network_contradicts(kind, declared, right):
    critic = (zoo.KINDS[kind] if isinstance(kind, str) else zoo.Kind(kind)).network(["observation"], 1, [V])
    loss = O.ValueLoss(rlcore.declare_memory(critic, declared), delay_value=False)
    found = [one for one in loss.check(zoo.episodes(), verbose=False) if one.kind == "wrong_declaration"]
    assert [f'"{right}"' in one.fix for one in found] == [True] * (right is not None)


@pytest.mark.parametrize("size", [(8, 30), (240,)])
def test_a_mixture_of_experts_has_no_memory_whatever_its_kernels_round(size):
    def route(m, x):
        chosen, out = m.gate(x).argmax(-1), x.new_zeros(*x.shape[:-1], 1)
        for index, expert in enumerate(m.experts):
            out[chosen == index] = expert(x[chosen == index])
        return out

    experts = nn.ModuleList([rl.MLP(3, 1, num_cells=[67, 33]) for _ in range(3)])
    critic = Module(zoo.Net(route, gate=nn.Linear(3, 3), experts=experts), ["observation"], [V])
    loss = O.ValueLoss(critic, delay_value=False)
    loss(toy.batch(size=size))
    assert loss.critic.facts.behaviours[0].time == "none"


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("called_before", [False, True])
def test_a_table_of_positions_that_is_shorter_than_a_row(flat, called_before):
    critic, (batch, made) = (
        zoo.Kind(zoo.fixed_transformer).network(["observation"], 1, [V]),
        two_episodes_in_each_row(12, 3),
    )
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=critic)
    if called_before:
        estimator(zoo.episodes(2, 3))
    expected = [in_window(critic, one["observation"][: t + 1], 5) for one in made for t in range(len(one))]
    assert_close(estimator(batch.reshape(-1) if flat else batch)[V].reshape(-1, 1), torch.stack(expected))


@pytest.mark.parametrize("lag", [0, 150])
def test_a_long_batch_is_tested_at_its_own_length_in_few_calls(lag):
    critic, rows = (
        zoo.Kind(lambda n: zoo.lagged(n, lag) if lag else zoo.experts(n)).network(["observation"], 1, [V]),
        [],
    )
    critic.module.register_forward_hook(lambda _, __, out: rows.append(out.numel()))
    batch, made = two_episodes_in_each_row(200, 3)
    found = values_of(critic, batch.reshape(-1))[V]
    assert lag or sum(count >= 400 for count in rows) <= 5
    assert_close(found, torch.cat([zoo.call(critic, one[None])[V][0] for one in made]))


def test_a_test_that_fails_in_one_layout_keeps_no_batch_alive():
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=zoo.Kind(zoo.transformer).network(["observation"], 1, [V]))
    batch = zoo.episodes(2, 4).reshape(-1)
    seen = weakref.ref(batch)
    gc.disable()
    try:
        estimator(batch)
        del batch
        assert seen() is None
    finally:
        gc.enable()


def test_a_targets_call_leaves_a_plain_running_normaliser_alone():
    net = zoo.Net(lambda m, x: m.body(m.normaliser(x)), body=nn.Linear(3, 4), normaliser=Normaliser("array"))
    loss = O.DQNLoss(Module(net, ["observation"], ["action_value"]), action_space="categorical")
    O.HardUpdate(loss), loss(toy.batch(discrete=True))
    assert net.normaliser.count == 8
