"""Inside a loss, a network gets the inputs and gives the outputs of an ordinary call."""

import copy
import threading
import warnings

import pytest
import torch
import torch.distributions as D
from peers import has, needs, require
from tensordict import NonTensorStack, TensorDict, lazy_stack
from tensordict.nn import InteractionType, NormalParamExtractor, set_interaction_type
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from tensordict.nn.probabilistic import interaction_type
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl

from rlcore import objectives as O
from rlcore import toy

RANDOM = InteractionType.RANDOM


def assert_term(found, expected, module):
    assert_close(found, expected)
    weights = list(module.parameters())
    assert_close(
        *[torch.autograd.grad(x, weights, retain_graph=True, materialize_grads=True) for x in (found, expected)]
    )


def categorical(network, key="action", logits="logits"):
    return rl.ProbabilisticActor(
        network, {"logits": logits}, [key], distribution_class=D.Categorical, return_log_prob=True
    )


def transitions(now, ahead):
    shape = (*now.batch_size, 1)
    ahead = ahead.update({"reward": torch.randn(shape), "done": torch.zeros(shape).bool()})
    return now.update({"action": torch.randint(3, now.batch_size), "next": ahead})


class Graph:
    def __init__(self, nodes):
        self.nodes = torch.randn(nodes, 2)


def describe(item):
    if isinstance(item, str):
        return torch.tensor([len(item), item.count("a")]) / 3
    if isinstance(item, list):
        return torch.stack([describe(part) for part in item])
    return (item.nodes if isinstance(item, Graph) else item).sum(0)


class Reader(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.layer = nn.Linear(2, outputs)

    def forward(self, items):
        return self.layer(describe(items.tolist() if hasattr(items, "tolist") else items))


ITEMS = {"strings": lambda n: "a" * (n % 3) + "b" * n, "graphs": Graph}


def items(kind, shape):
    made = [ITEMS[kind](n) for n in torch.randint(1, 9, shape).flatten().tolist()]
    rows = [TensorDict(batch_size=[]).set_non_tensor("item", item) for item in made]
    return torch.stack(rows).reshape(shape), describe(made).view(*shape, 2)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
@pytest.mark.parametrize("kind", ITEMS)
def test_a_string_or_a_graph_for_each_step_reaches_every_network(kind, shape):
    (now, seen), (ahead, seen_ahead) = items(kind, shape), items(kind, shape)
    batch, actor, table, value = transitions(now, ahead), Reader(3), Reader(3), Reader(1)
    policy, reward = categorical(Module(actor, ["item"], ["logits"])), batch["next", "reward"]

    loss = O.A2CLoss(policy, Module(value, ["item"], ["state_value"]), loss_critic_type="l2")
    out = loss.make_value_estimator("td0", gamma=0.5)(batch)
    error = reward + 0.5 * value.layer(seen_ahead).detach() - value.layer(seen)
    log_prob = D.Categorical(logits=actor.layer(seen)).log_prob(batch["action"])
    assert_term(out["loss_objective"], -(log_prob * error.detach().squeeze(-1)).mean(), actor)
    assert_term(out["loss_critic"], error.square().mean(), value)

    loss = O.DQNLoss(Module(table, ["item"], ["action_value"]), action_space="categorical", double_dqn=True)
    O.SoftUpdate(loss, tau=0.1)
    target = reward + 0.99 * table.layer(seen_ahead).detach().amax(-1, keepdim=True)
    taken = table.layer(seen).gather(-1, batch["action"].unsqueeze(-1))
    assert_term(loss(batch)["loss"], (taken - target).square().mean(), table)


@pytest.mark.parametrize("kind", ITEMS)
def test_a_shared_reader_of_strings_or_graphs_runs_once(kind):
    (batch, seen), reader, calls = items(kind, (7,)), Reader(4), []
    trunk, actor, value = Module(reader, ["item"], ["hidden"]), nn.Linear(4, 3), nn.Linear(4, 1)
    batch.update({"action": torch.randint(3, (7,)), "advantage": torch.randn(7, 1), "value_target": torch.randn(7, 1)})
    reader.layer.register_forward_hook(lambda _, x, y: calls.append(len(y)))
    policy = categorical(Sequence(trunk, Module(actor, ["hidden"], ["logits"])))
    loss = O.A2CLoss(policy, Sequence(trunk, Module(value, ["hidden"], ["state_value"])), loss_critic_type="l2")
    loss(batch), calls.clear()
    out = loss(batch)
    assert calls == [7]
    assert_term(out["loss_critic"], (value(reader.layer(seen)) - batch["value_target"]).square().mean(), reader)


class Box:
    def __init__(self, content):
        self.content = content


BETWEEN = {
    "object": (lambda x: Box(x), lambda x: x.content),
    "distribution": (lambda x: D.Normal(x, 1), lambda x: x.mean),
    "dict": (lambda x: {"content": x}, lambda x: x["content"]),
    "tensordict": (lambda x: TensorDict(content=x, batch_size=x.shape[:-1]), lambda x: x["content"]),
    "strings": (lambda x: NonTensorStack(*["ab"] * len(x)), lambda x: torch.ones(len(x), 3)),
    "string": (lambda x: "ab", lambda x: torch.ones(6, 3) * len(x)),
    "array": (lambda x: x.detach().numpy(), lambda x: x * 2),
}


@pytest.mark.parametrize("kind", BETWEEN)
def test_anything_may_pass_between_modules(kind):
    pack, unpack = BETWEEN[kind]
    network = Sequence(
        Module(nn.Linear(4, 3), ["observation"], ["hidden"]),
        Module(pack, ["hidden"], ["packed"]),
        Module(lambda packed, hidden: unpack(packed) * hidden, ["packed", "hidden"], ["logits"]),
    )
    batch = TensorDict(
        observation=torch.randn(6, 4), action=torch.randint(3, (6,)), advantage=torch.randn(6, 1), batch_size=[6]
    )
    log_prob = D.Categorical(logits=network(batch.clone())["logits"]).log_prob(batch["action"])
    found = O.A2CLoss(categorical(network))(batch)["loss_objective"]
    assert_term(found, -(log_prob[:, None] * batch["advantage"]).mean(), network)


class EachAgent(nn.Module):
    def __init__(self, widths, outputs, key):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, outputs) for width in widths)
        self.in_keys, self.out_keys = [("agents", "observation")], [("agents", key)]

    def forward(self, data):
        agents = data["agents"].unbind(-1)
        outputs = [layer(agent["observation"]) for layer, agent in zip(self.layers, agents, strict=True)]
        return data.set(self.out_keys[0], torch.stack(outputs, -2))


@pytest.mark.filterwarnings("ignore")
def test_agents_of_different_widths_in_one_group():
    pytest.importorskip("vmas")
    from torchrl.envs import MarlGroupMapType, VmasEnv

    env = VmasEnv(
        "simple_adversary", num_envs=2, continuous_actions=False, group_map=MarlGroupMapType.ALL_IN_ONE_GROUP, seed=0
    )
    widths = [agent["observation"].shape[-1] for agent in env.reset()["agents"].unbind(-1)]
    assert len(set(widths)) > 1
    actor = categorical(EachAgent(widths, 5, "logits"), ("agents", "action"), ("agents", "logits"))
    critic = EachAgent(widths, 1, "state_value")
    with torch.no_grad(), set_interaction_type(RANDOM):
        batch = env.rollout(4, actor)
    loss = O.ClipPPOLoss(actor, critic, loss_critic_type="l2").make_value_estimator("td0", gamma=0.5)
    loss.set_group("agents")
    value, ahead = (critic(data.clone())["agents", "state_value"] for data in (batch, batch["next"]))
    error = batch["next", "agents", "reward"] + 0.5 * ahead.detach() - value
    log_prob = actor.get_dist(batch.clone()).log_prob(batch["agents", "action"])
    ratio = (log_prob - batch["agents", "action_log_prob"]).exp()
    for data in (batch, batch.reshape(-1), lazy_stack(list(batch.unbind(0)))):
        out = loss(data)
        assert_term(out["loss_critic"], error.square().mean(), critic)
        assert_term(out["loss_objective"], -(ratio * error.detach().squeeze(-1)).mean(), actor)


@pytest.mark.parametrize("rows", [63, 64, 256])
@pytest.mark.parametrize("name", ["dqn", "td3"])
def test_a_nan_in_a_next_observation_shows_at_every_batch_size(name, rows):
    def wide(inputs, outputs):
        return rl.MLP(inputs, outputs, num_cells=[256, 256], activation_class=nn.ReLU)

    batch = transitions(*[TensorDict(observation=torch.randn(rows, 64), batch_size=[rows]) for _ in range(2)])
    batch["next", "observation"][5, 0] = torch.nan
    if name == "dqn":
        loss = O.DQNLoss(Module(wide(64, 3), ["observation"], ["action_value"]), action_space="categorical")
    else:
        batch["action"] = torch.rand(rows, 2)
        critic = Module(wide(66, 1), ["observation", "action"], ["state_action_value"])
        loss = O.TD3Loss(Module(wide(64, 2), ["observation"], ["action"]), critic, bounds=(-1, 1))
    O.SoftUpdate(loss, tau=0.1)
    assert loss.total(loss(batch)).isnan()
    assert batch["td_error"].isnan().flatten().nonzero().tolist() == [[5]]


@pytest.mark.parametrize("stored", [True, False])
def test_a_discrete_critic_may_read_the_actors_logits(stored):
    policy, table = nn.Linear(4, 3), rl.MLP(7, 3, num_cells=[5])
    actor = categorical(Module(policy, ["observation"], ["logits"]))
    critic = Module(table, ["observation", "logits"], ["action_value"])
    loss = O.DiscreteSACLoss(
        actor, critic, num_actions=3, num_qvalue_nets=1, action_space="categorical", loss_function="l2"
    )
    O.SoftUpdate(loss, tau=0.1)
    batch = transitions(*[TensorDict(observation=torch.randn(6, 4), batch_size=[6]) for _ in range(2)])
    if stored:
        batch["logits"], batch["next", "logits"] = torch.randn(2, 6, 3)

    def soft_value(observation):
        logits = policy(observation)
        values = table(observation, logits).detach()
        return (logits.softmax(-1) * (values - logits.log_softmax(-1))).sum(-1, keepdim=True)

    out, observation = loss(batch), batch["observation"]
    target = batch["next", "reward"] + 0.99 * soft_value(batch["next", "observation"]).detach()
    taken = table(observation, policy(observation).detach()).gather(-1, batch["action"][:, None])
    assert_term(out["loss_qvalue"], (taken - target).square().mean(), loss)
    assert_term(out["loss_actor"], -soft_value(observation).mean(), loss)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("form", ["plain", "greedy", "ppo"])
def test_the_noise_of_a_noisy_layer_is_trained(form, training):
    if not training:
        require("torchrl 0.12", "noise in eval mode")
    layers = nn.Sequential(rl.NoisyLinear(4, 5, std_init=0.5), nn.Tanh(), rl.NoisyLinear(5, 3, std_init=0.5))
    batch = transitions(*[TensorDict(observation=torch.randn(6, 4), batch_size=[6]) for _ in range(2)])
    with set_interaction_type(RANDOM):
        now, ahead = (layers.train(training)(data["observation"]) for data in (batch, batch["next"]))
    if form == "ppo":
        log_prob = D.Categorical(logits=now).log_prob(batch["action"])
        batch.update({"advantage": torch.ones(6, 1), "action_log_prob": log_prob.detach()})
        found = O.PPOLoss(categorical(Module(layers, ["observation"], ["logits"])))(batch)["loss_objective"]
        expected = -(log_prob - log_prob.detach()).exp().mean()
    else:
        network = Module(layers, ["observation"], ["action_value"])
        network = network if form == "plain" else rl.QValueActor(network, action_space="categorical")
        loss = O.DQNLoss(network, action_space="categorical")
        O.SoftUpdate(loss, tau=0.1)
        target = batch["next", "reward"] + 0.99 * ahead.detach().amax(-1, keepdim=True)
        found, expected = loss(batch)["loss"], (now.gather(-1, batch["action"][:, None]) - target).square().mean()
    assert_term(found, expected, layers)
    assert torch.autograd.grad(found, layers[0].weight_sigma)[0].any()


def test_another_thread_brings_a_warning_only_where_threads_share_the_mode():
    finished = threading.Event()
    other = threading.Thread(target=finished.wait, args=(10,))
    other.start()
    with warnings.catch_warnings(record=True, action="always") as caught:
        O.PPOLoss(toy.gaussian_actor(), toy.state_critic())(toy.batch())
    finished.set()
    other.join()
    assert any("install tensordict 0.15" in str(one.message) for one in caught) != has("tensordict 0.15")


@needs("tensordict 0.15", "an exploration mode for each thread")
@pytest.mark.parametrize("kind", [O.SACLoss, O.CrossQLoss, O.MPOLoss, O.CQLLoss])
def test_a_collectors_thread_sees_its_own_mode_and_weights_throughout_a_loss(kind):
    class Pause(nn.Module):
        """Lets another thread act while the loss is in the middle of a network."""

        def forward(self, x):
            if threading.current_thread() is threading.main_thread() and asked is not None:
                asked.release()
                assert answered.acquire(timeout=10)
            return x

    def collect():
        while asked.acquire() and not over:
            with torch.no_grad():
                seen.append((interaction_type(), all(m.training for m in actor.modules()), encoder[0].weight.clone()))
            answered.release()

    asked, answered, over, seen, batch = None, threading.Semaphore(0), False, [], toy.batch()
    width, size = batch["observation"].shape[-1], batch["action"].shape[-1]
    encoder = nn.Sequential(nn.Linear(width, 4), Pause(), nn.Dropout(0.1))
    trunk = Module(encoder, ["observation"], ["hidden"])
    head = Module(nn.Sequential(nn.Linear(4, 2 * size), Pause(), NormalParamExtractor()), ["hidden"], ["loc", "scale"])
    actor = rl.ProbabilisticActor(Sequence(trunk, head), ["loc", "scale"], distribution_class=rl.TanhNormal)
    critic = Module(rl.MLP(4 + size, 1, num_cells=[4]), ["hidden", "action"], ["state_action_value"])
    loss = kind(actor, Sequence(trunk, critic))
    if kind is not O.CrossQLoss:
        O.SoftUpdate(loss, tau=0.1)
    encoder[0].weight.data.add_(1)
    asked, weight, thread = threading.Semaphore(0), copy.deepcopy(encoder[0].weight), threading.Thread(target=collect)
    with set_interaction_type(RANDOM):
        thread.start()
        try:
            loss(batch)
        finally:
            over = True
            asked.release()
            thread.join()
    assert {(mode, training, torch.equal(found, weight)) for mode, training, found in seen} == {(RANDOM, True, True)}
