"""TorchRL's public members exist, and no assignment is silently ignored."""

import pytest
import torch
import torchrl.objectives as peer
import torchrl.objectives.multiagent as peer_multiagent
from cases import CASES, ONLY_OURS
from peers import require
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close
from torchrl.data import MultiOneHot
from torchrl.modules import DistributionalQValueActor

from rlcore import Learner, objectives, toy
from rlcore.objectives import ClipPPOLoss, DistributionalDQNLoss, DQNLoss, SACLoss, SoftUpdate, ValueEstimators, value


def missing(ours, theirs):
    return [
        name for name in dir(theirs) if name[0] != "_" and not hasattr(type(ours), name) and not hasattr(ours, name)
    ]


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in ONLY_OURS], ids=repr)
def test_a_loss_has_every_public_member_of_torchrls_class(case):
    if case.name in ("MAPPOLoss", "IPPOLoss", "TQCLoss", "BCLoss"):
        require("torchrl 0.14", f"TorchRL's {case.name}")
    if case.name == "FQLLoss":
        require("torchrl 0.15", "TorchRL's FQLLoss")
    assert missing(case.build(), getattr(peer, case.name, None) or getattr(peer_multiagent, case.name)) == []


@pytest.mark.parametrize(
    "name", ["GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace", "MultiAgentGAE"]
)
def test_an_estimator_has_them_too(name):
    if name == "MultiAgentGAE":
        require("torchrl 0.13", f"TorchRL's {name}")
    loss = ClipPPOLoss(toy.gaussian_actor(), toy.state_critic())
    factors = {"gamma": 0.9, **({"lmbda": 0.5} if "GAE" in name or "Lambda" in name else {})}
    estimator = getattr(value, name).for_loss(loss, **factors)
    assert missing(estimator, getattr(peer.value, name)) == []
    estimator.set_keys(terminated="over")
    estimator.reward_key = "gain"
    assert (estimator.terminated_key, estimator.tensor_keys.reward) == ("over", "gain")
    assert estimator.value_network is loss.critic_network


def test_supported_estimators_are_those_that_attach():
    for loss in (ClipPPOLoss(toy.gaussian_actor(), toy.state_critic()), DQNLoss(toy.q_network())):
        (refused,) = set(ValueEstimators) - set(type(loss).SUPPORTED_VALUE_ESTIMATORS)
        with pytest.raises(ValueError, match="makes targets for"):
            loss.make_value_estimator(refused)


def test_stateful_nets_and_coefficient_buffers():
    loss = SACLoss(toy.gaussian_actor(), toy.action_critic())
    copied = loss.get_stateful_net("qvalue_network")
    next(copied.parameters()).data.fill_(3)
    assert not next(loss.qvalue_network.parameters()).eq(3).any()
    loss.from_stateful_net("qvalue_network", copied)
    assert all(member["module", "0", "weight"].eq(3).all() for member in loss.qvalue_network_params.values())
    loss.register_coeff_buffer("extra", 0.5)
    loss.extra = 0.25
    assert loss.state_dict()["extra"] == 0.25
    assert set(loss.actor_network_params.parameters()) == set(loss.actor_network.parameters())


@pytest.mark.parametrize("view", ["value_network_params", "target_value_network_params"])
def test_assigning_to_a_view_reaches_the_numbers(view):
    network, batch = toy.q_network(), toy.batch(discrete=True)
    loss = DQNLoss(network)
    SoftUpdate(loss, tau=0.1)
    taken = network(batch.clone())["action_value"].gather(-1, batch["action"][:, None])
    target = batch["next", "reward"] + 0.99 * network(batch["next"].clone())["chosen_action_value"]
    setattr(loss, view, getattr(loss, view).data.apply(torch.zeros_like))
    expected = (taken - batch["next", "reward"]) ** 2 if view.startswith("target") else target**2
    assert_close(loss(batch)["loss"], expected.mean())
    with pytest.raises(ValueError, match="Assign a TensorDict with the view's entries"):
        setattr(loss, view, TensorDict(weight=torch.zeros(2)))


def test_gamma_is_the_one_in_use():
    loss = DQNLoss(toy.q_network(), delay_value=False).make_value_estimator(gamma=0.5)
    assert loss.gamma == 0.5
    loss.value_estimator.gamma = 0.25
    assert loss.gamma == 0.25
    loss.gamma = 0.0
    batch = toy.batch(discrete=True)
    taken = loss.value_network(batch.clone())["action_value"].gather(-1, batch["action"][:, None])
    assert_close(loss.make_value_estimator("td1")(batch)["loss"], (taken - batch["next", "reward"]).square().mean())
    assert loss.make_value_estimator(gamma=0.75).gamma == 0.75


def test_alpha_can_be_assigned():
    loss = SACLoss(toy.gaussian_actor(), toy.action_critic(), delay_qvalue=False)
    loss.alpha = 0.25
    assert_close(loss(toy.batch())["alpha"], torch.tensor(0.25))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_an_option_that_cannot_change_refuses_another_value(case):
    loss = case.build()
    for name in [
        name for name in ("num_qvalue_nets", "delay_qvalue", "delay_value", "fixed_alpha") if hasattr(loss, name)
    ]:
        setattr(loss, name, getattr(loss, name))
        with pytest.raises(AttributeError, match=f"assigning {name} would have no effect"):
            setattr(loss, name, not getattr(loss, name))
    with pytest.raises(ValueError, match="reduction is 'average'"):
        loss.reduction = "average"


def test_ippo_is_a_mappo():
    assert issubclass(objectives.IPPOLoss, objectives.MAPPOLoss)


def test_distributional_dqn_takes_multi_one_hot_actions():
    sizes, support = [2, 3], torch.linspace(-2, 2, 5)
    inner = nn.Sequential(nn.Linear(3, 25), nn.Unflatten(-1, (5, 5)))
    network = DistributionalQValueActor(
        inner, support, spec=MultiOneHot(sizes), var_nums=sizes, action_space="mult_one_hot"
    )
    batch = toy.batch().set("action", MultiOneHot(sizes).rand((8,)))
    batch["next", "terminated"][2] = True
    now, ahead = (inner(side["observation"]).log_softmax(-2) for side in (batch, batch["next"]))
    expected = 0
    for row in range(8):
        for choices in (slice(0, 2), slice(2, 5)):
            probs = ahead[row, :, choices].exp()
            best, taken = (support @ probs).argmax(), batch["action"][row, choices].long().argmax()
            moved = (batch["next", "reward"][row] + 0.9 * (row != 2) * support).clamp(-2, 2)
            target = (1 - (moved[None] - support[:, None]).abs()).clamp_min(0) @ probs[:, best]
            expected -= (target * now[row, :, choices][:, taken]).sum() / 16
    assert_close(DistributionalDQNLoss(network, gamma=0.9, delay_value=False)(batch)["loss"], expected)


def test_an_lmbda_that_the_loss_had_first_still_reaches_the_estimator():
    loss = DQNLoss(toy.q_network())
    loss.lmbda = 0.1
    loss.make_value_estimator("tdlambda").lmbda = 0.2
    assert loss.lmbda == loss.value_estimator.lmbda == 0.2


def test_assigning_what_is_not_read_is_refused_or_named():
    loss = objectives.TD3Loss(toy.deterministic_actor(), toy.action_critic(), bounds=(-1, 1))
    with pytest.raises(AttributeError, match="target_actor_network_params"):
        loss.target_actor_network = toy.deterministic_actor()
    with pytest.raises(AttributeError, match="does not read bounds. Assign to min_action"):
        loss.bounds = (0, 1)
    with pytest.raises(AttributeError, match=r"does not read policy_noise.*loss\[name\]"):
        objectives.CombinedLoss({"td3": loss}).policy_noise = 0.1


def test_a_coefficient_that_was_turned_on_later_is_restored(tmp_path):
    used, fresh = (SACLoss(toy.gaussian_actor(), toy.action_critic()) for _ in range(2))
    used.target_entropy = -7.0
    Learner(used).save(tmp_path / "run.pt")
    Learner(fresh).load(tmp_path / "run.pt")
    assert fresh.target_entropy == -7


def test_a_term_takes_its_batch_as_a_keyword():
    loss, batch = objectives.DDPGLoss(toy.deterministic_actor(), toy.action_critic(), delay_value=False), toy.batch()
    assert_close(loss.loss_value(tensordict=batch), loss.loss_value(batch))
    with pytest.raises(TypeError, match="loss_value: there is no batch"):
        loss.loss_value()


def test_out_keys_source_outlasts_a_selection():
    loss = objectives.DDPGLoss(toy.deterministic_actor(), toy.action_critic())
    every = list(loss.out_keys)
    loss.select_out_keys("loss_actor")
    assert loss.out_keys_source == every != loss.out_keys


@pytest.mark.filterwarnings("ignore")
def test_torchrls_state_loads_with_what_it_saves_needlessly():
    def make(library, **options):
        actor = toy.gaussian_actor()
        actor[0].module.register_buffer("unsaved", torch.ones(2), persistent=False)
        return library.SACLoss(actor, toy.action_critic(), min_alpha=0.5, target_entropy=-2.0, **options)

    ours, theirs = make(objectives), make(peer)
    ours.load_state_dict(theirs.state_dict())
    assert_close(list(ours.actor_network.parameters()), list(theirs.actor_network.parameters()))
    with pytest.raises(RuntimeError, match="max_log_alpha"):
        ours.load_state_dict(make(peer, max_alpha=2.0).state_dict())
