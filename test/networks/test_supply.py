"""An entry that one network computes is computed anew for its readers, and a stored memory goes to its writer."""

import copy

import pytest
import torch
from networks import zoo
from networks.encoders import FORMS, STAGED, Networks, build, grads, transitions
from networks.pairs import Pair, episodes
from support import FixedNoise
from tensordict import TensorDict, tensorclass
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from tensordict.nn import TensorDictSequential as Sequence
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl

from rlcore import objectives as O
from rlcore import toy
from rlcore.objectives.value import GAE

V, Q = "state_value", "state_action_value"


def lstm(width=zoo.WIDTH):
    memory = rl.LSTMModule(3, width, in_key="observation", out_key="features")
    return Sequence(memory, Module(zoo.linear(width), ["features"], ["features"]))


def mid_episode(keys, *shape):
    batch = episodes(3, 4).update({key: torch.randn(3, 4, *shape).double() for key in keys})
    return batch.set("is_init", batch["is_init"] & False)


@pytest.mark.parametrize("kind", ["LSTMModule", "another size", "cell"])
def test_a_critic_does_not_start_from_the_actors_memory(kind):
    if kind == "cell":
        trunks, batch = [zoo.cell_with_state(3, "observation") for _ in range(2)], mid_episode(["h"], zoo.WIDTH)
    else:
        trunks = lstm(), lstm(4 if kind == "another size" else zoo.WIDTH)
        batch = mid_episode(["recurrent_state_h", "recurrent_state_c"], 1, zoo.WIDTH)
    pair = Pair(*trunks)
    out, (from_zeros, fit) = pair.loss(batch), pair.formula(batch)
    assert_close(out["loss_critic"], fit)
    assert not torch.allclose(out["loss_objective"], from_zeros)
    assert_close(
        GAE(gamma=0.9, lmbda=0.8, value_network=pair.critic)(batch.clone())[V], zoo.call(pair.critic, batch)[V]
    )


def test_a_shared_memory_starts_from_the_stored_state_in_both():
    trunk, batch = lstm(), mid_episode(["recurrent_state_h", "recurrent_state_c"], 1, zoo.WIDTH)
    Pair(trunk, trunk).assert_ordinary(batch, rl.set_recurrent_mode(True)(lambda network, data: network(data)))


def test_a_twin_does_not_start_from_the_first_critics_memory():
    critic = zoo.KINDS["cell with a state"].network(["observation", "action"], 1, [Q])
    loss = O.TD3Loss(toy.deterministic_actor().double(), critic, bounds=(-1, 1))
    O.SoftUpdate(loss, tau=0.1)
    batch = zoo.episodes().set("is_init", torch.zeros(2, 4, 1, dtype=torch.bool))
    bare, stored = (loss(one)["pred_value"] for one in (batch.clone(), batch.set("h", torch.randn(2, 4, 6).double())))
    assert not torch.allclose(bare[0], stored[0])
    assert_close(bare[1], stored[1])


def heads():
    trunk = Module(zoo.around(3), ["observation"], ["hidden"])
    moments = Module(nn.Sequential(nn.Linear(6, 4), NormalParamExtractor()), ["hidden"], ["loc", "scale"])
    gaussian = rl.ProbabilisticActor(Sequence(trunk, moments), ["loc", "scale"], distribution_class=rl.TanhNormal)
    deterministic = Sequence(trunk, Module(nn.Linear(6, 2), ["hidden"], ["action"]))
    q, v = Module(rl.MLP(8, 1, num_cells=[4]), ["hidden", "action"], [Q]), Module(nn.Linear(6, 1), ["hidden"], [V])
    remembering = Sequence(
        rl.GRUModule(6, 6, in_key="hidden", out_key="memory"), Module(nn.Linear(6, 1), ["memory"], [V])
    )
    return nn.ModuleDict(
        {"gaussian": gaussian, "deterministic": deterministic, "q": q, "v": v, "gru": remembering}
    ).double()


READERS = {
    "a2c": lambda n: O.A2CLoss(n.gaussian, n.v),
    "a2c, recurrent head": lambda n: O.A2CLoss(n.gaussian, n.gru),
    "reinforce": lambda n: O.ReinforceLoss(n.gaussian, n.v, delay_value=True),
    "sac": lambda n: O.SACLoss(n.gaussian, n.q),
    "sac with a value": lambda n: O.SACLoss(n.gaussian, n.q, n.v),
    "ddpg": lambda n: O.DDPGLoss(n.deterministic, n.q),
    "td3": lambda n: O.TD3Loss(n.deterministic, n.q, bounds=(-1, 1)),
    "iql": lambda n: O.IQLLoss(n.gaussian, n.q, n.v),
    "cql": lambda n: O.CQLLoss(n.gaussian, n.q),
    "crossq": lambda n: O.CrossQLoss(n.gaussian, n.q),
    "redq": lambda n: O.REDQLoss(n.gaussian, n.q, num_qvalue_nets=2),
    "awac": lambda n: O.AWACLoss(n.gaussian, n.q),
    "mpo": lambda n: O.MPOLoss(n.gaussian, n.q),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.filterwarnings("ignore:.*updater")
def test_a_stored_entry_that_the_actor_computes_is_never_read(name):
    loss, batch = READERS[name](heads()), zoo.episodes()
    stale = batch.clone().update(
        {"hidden": torch.randn(2, 4, 6).double(), ("next", "hidden"): torch.randn(2, 4, 6).double()}
    )
    results = []
    for one in (batch, stale):
        torch.manual_seed(0)
        total = copy.deepcopy(loss).total(out := (twin := copy.deepcopy(loss))(one))
        results.append((dict(out), grads(total, [twin.critic_network if "a2c" in name else twin])))
    assert_close(*results)


@pytest.mark.parametrize("head", ["v", "gru"])
def test_the_losss_estimator_computes_the_entry_for_the_next_state_too(head):
    networks, batch = heads(), zoo.episodes().set("hidden", torch.randn(2, 4, 6).double())
    whole = Sequence(networks.deterministic[0], networks[head])
    out = O.A2CLoss(networks.gaussian, networks[head]).value_estimator(batch.clone())
    assert_close((out[V], out["next", V]), (zoo.call(whole, batch)[V], zoo.after(whole, batch, batch["next"], 1)[V]))


def test_a_mixer_reads_the_agents_features_anew_and_trains_them():
    names = ("observation", "hidden", "action", "action_value", "chosen_action_value")
    observed, hidden, action, value, chosen = (("agents", name) for name in names)
    head = rl.QValueModule("categorical", value, out_keys=[action, value, chosen])
    local = Sequence(Module(zoo.around(3), [observed], [hidden]), Module(nn.Linear(6, 4), [hidden], [value]), head)
    mixer = Module(rl.QMixer((2, 6), 4, 2, "cpu"), [chosen, hidden], ["chosen_action_value"])
    loss, old = O.QMixerLoss(local, mixer, action_space="categorical"), copy.deepcopy(Sequence(local, mixer))
    O.SoftUpdate(loss, tau=0.1), nn.init.normal_(local[0].module[0].weight)
    batch = toy.batch("agents", discrete=True)
    batch[hidden], batch["next", hidden] = torch.randn(2, *batch[action].shape, 6)
    batch["next", "reward"] = batch.pop(("next", "agents", "reward"))[..., 0, :]
    now = local(batch.clone())
    taken = mixer.module(now[value].gather(-1, batch[action][..., None]), now[hidden])
    target = (
        batch["next", "reward"]
        + 0.99 * old(batch["next"].clone())["chosen_action_value"] * ~batch["next", "terminated"]
    )
    results = loss(batch)["loss"], (taken - target.detach()).square().mean()
    assert_close(*[(x, grads(x, [local, mixer])) for x in results])


@pytest.mark.parametrize("form", ["stage", "inside"])
def test_cqls_critics_train_an_encoder_that_the_actor_detaches(form):
    def make(**options):
        networks = Networks("sequence" if form == "stage" else form)
        actor, critics = networks.gaussian(), networks.qs()
        networks.heads[0].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
        loss = O.CQLLoss(actor, critics, **options)
        O.SoftUpdate(loss, tau=0.1)
        with FixedNoise():
            return grads(loss.total(loss(transitions())), [networks.encoder])

    torch.manual_seed(0)
    found = make()
    torch.manual_seed(0)
    assert_close(found, make(encoder_trained_by="critics"))
    assert all(slope.any() for slope in found)


@pytest.mark.parametrize("form", FORMS)
def test_check_says_how_to_lift_an_encoder_into_a_stage(form):
    findings = build("sac", Networks(form)).check(transitions(), verbose=False)
    found = [one for one in findings if one.kind == "hidden_encoder"]
    assert ["TensorDictSequential(trunk, head)" in one.fix for one in found] == [True] * (form not in STAGED)


@tensorclass
class Moves:
    force: torch.Tensor


@tensorclass
class Estimate:
    value: torch.Tensor


@pytest.mark.parametrize("wrapped", [True, False])
def test_an_action_and_an_output_inside_tensorclasses(wrapped):
    actor, critic, batch = nn.Linear(3, 2), rl.MLP(5, 1, num_cells=[4]), toy.batch()
    plain = O.DDPGLoss(
        Module(actor, ["observation"], ["action"]), Module(critic, ["observation", "action"], [Q]), delay_value=False
    )
    acting = zoo.Net(lambda m, x: Moves(force=m.body(x), batch_size=x.shape[:-1]), body=actor)
    valuing = zoo.Net(lambda m, x, a: Estimate(value=m.body(x, a), batch_size=x.shape[:-1]), body=critic)
    modules = (
        Module(acting, ["observation"], ["moves"]),
        Module(valuing, ["observation", ("moves", "force")], ["estimate"]),
    )
    for module in () if wrapped else modules:
        module.register_forward_hook(lambda *_: None)
    loss, boxed = O.DDPGLoss(*modules, delay_value=False), batch.exclude("action")
    loss.set_keys(state_action_value=("estimate", "value"))
    boxed["moves"] = Moves(force=batch["action"], batch_size=batch.shape)
    assert_close(*[{key: out[key] for key in ("loss_actor", "loss_value")} for out in (loss(boxed), plain(batch))])
    cloning = O.BCLoss(modules[0])
    cloning.set_keys(action=("moves", "force"))
    assert_close(cloning(boxed)["loss_bc"], (actor(batch["observation"]) - batch["action"]).square().mean())


def test_a_later_stage_gets_the_tensorclass_itself():
    body, batch = nn.Linear(3, 2), toy.batch()
    boxing = Module(
        zoo.Net(lambda m, x: Moves(force=m.body(x), batch_size=x.shape[:-1]), body=body), ["observation"], ["moves"]
    )
    actor = Sequence(boxing, Module(lambda moves: moves.force, ["moves"], ["action"]))
    assert_close(
        O.BCLoss(actor)(TensorDict(batch))["loss_bc"], (body(batch["observation"]) - batch["action"]).square().mean()
    )


def test_two_wrappers_of_one_recurrent_layer_have_one_memory():
    first, batch = zoo.cell_with_state(3, "observation"), mid_episode(["h"], zoo.WIDTH)
    second = Module(zoo.Net(first.module.function, cell=first.module.cell), first.in_keys, first.out_keys)
    pair = Pair(first, second)
    together = Pair(first, first)
    together.critic[1].load_state_dict(pair.critic[1].state_dict())
    assert_close(pair.loss(batch)["loss_critic"], together.loss(batch)["loss_critic"])


def test_a_copy_of_an_estimator_knows_whose_memory_the_batch_holds():
    pair, batch = Pair(lstm(), lstm()), mid_episode(["recurrent_state_h", "recurrent_state_c"], 1, zoo.WIDTH)
    estimator = copy.deepcopy(GAE(gamma=0.9, lmbda=0.8, value_network=pair.critic))
    assert_close(estimator(batch.clone())[V], zoo.call(pair.critic, batch)[V])
