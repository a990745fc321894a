"""The functions that a ``make_value_estimator`` in TorchRL's style calls, and ``cross_entropy_loss``."""

from enum import Enum

import pytest
import torch
import torchrl.objectives as peer
from cases import CASES
from peers import needs
from support import FixedNoise
from torch.testing import assert_close
from torchrl.objectives import functional as peer_functional

import rlcore
from rlcore import objectives, toy
from rlcore.objectives import ValueEstimators, utils
from rlcore.objectives.functional import cross_entropy_loss
from rlcore.objectives.value import TD0Estimator, registry

pytestmark = pytest.mark.filterwarnings("ignore")
SOME = [case for case in CASES if case.name in ("ClipPPOLoss", "DQNLoss", "DDPGLoss", "SACLoss", "IQLLoss")]


@needs("torchrl 0.15", "TorchRL's registry")
@pytest.mark.parametrize("member", peer.ValueEstimators)
def test_an_entry_is_torchrls(member):
    ours, theirs = (library.get_value_estimator_entry(member) for library in (utils, peer.utils))
    assert (ours.cls.__name__, ours.default_kwargs) == (theirs.cls.__name__, theirs.default_kwargs)
    assert ours.cls is getattr(objectives.value, ours.cls.__name__)


def test_what_names_no_estimator_is_refused():
    loss = objectives.DQNLoss(toy.q_network())
    with pytest.raises(KeyError, match="tdlambda"):
        utils.dispatch_value_estimator(loss, "tdlamda", supported=["td0"])
    with pytest.raises(TypeError, match="Pass a ValueEstimators member"):
        utils.get_value_estimator_entry(3)
    with pytest.raises(NotImplementedError, match=r"DQNLoss cannot use the estimator GAE. Pass one of \['TD0'\]"):
        utils.dispatch_value_estimator(loss, ValueEstimators.GAE, supported=[peer.ValueEstimators.TD0])
    assert loss.value_type == ValueEstimators.TD0


@pytest.mark.parametrize("case", SOME, ids=str)
@pytest.mark.parametrize("way", ["dispatch", "build"])
def test_an_override_gives_the_numbers_of_the_plain_method(case, way):
    plain, batch = case.build(), case.batch()
    plain.make_value_estimator("tdlambda", gamma=0.5, lmbda=0.25)
    for parameter in plain.parameters():  # Away from the targets.
        parameter.data += 0.1

    class Own(type(plain)):
        def make_value_estimator(self, value_type=None, **hyperparams):
            if way == "build":
                self._value_estimator = utils.build_value_estimator(self, value_type, **hyperparams)
            else:
                utils.dispatch_value_estimator(self, value_type, supported=ValueEstimators, **hyperparams)

    own = case.build()
    own.__class__ = Own
    own.make_value_estimator("tdlambda", gamma=0.5, lmbda=0.25)
    own.load_state_dict(plain.state_dict())
    with FixedNoise():
        assert_close(own(batch.clone()), plain(batch.clone()))
    assert (own.value_estimator.gamma, own.value_estimator.lmbda) == (0.5, 0.25)


@needs("torchrl 0.15", "TorchRL's registry")
@pytest.mark.parametrize("name", ["gae", "td0"])
def test_a_subclass_of_torchrls_loss_dispatches_under_the_patch(name):
    networks, batch = (toy.gaussian_actor(), toy.state_critic()), toy.batch()
    batch["next", "pay"] = batch["next", "reward"] + 1
    theirs, own = (peer.A2CLoss(*networks) for _ in range(2))
    keys = {"supported": list(peer.ValueEstimators), "tensor_keys": {"reward": "pay"}}
    theirs.gamma = own.gamma = 0.5
    peer.utils.dispatch_value_estimator(theirs, name, **keys)
    with rlcore.patch_torchrl():
        estimator = peer.utils.dispatch_value_estimator(own, name, **keys)
    assert isinstance(estimator, objectives.value.ValueEstimatorBase) and estimator is own.value_estimator
    assert own.value_type is theirs.value_type
    assert_close(own(batch.clone())["loss_critic"], theirs(batch.clone())["loss_critic"])


@pytest.mark.parametrize("library", [objectives, peer])
def test_vtrace_is_built_on_the_losss_actor(library):
    actor, critic = toy.gaussian_actor(), toy.state_critic()
    estimator = utils.build_value_estimator(library.A2CLoss(actor, critic), "vtrace")
    batch = toy.batch()
    expected = objectives.value.VTrace(gamma=0.99, actor_network=actor, value_network=critic)(batch.clone())
    assert_close(estimator(batch)["value_target"], expected["value_target"])


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_REGISTRY", dict(registry._REGISTRY))


@pytest.mark.parametrize("name", ["critic_network", "value_network"])
@pytest.mark.parametrize("way", ["dispatch", "build"])
def test_a_critic_that_is_a_plain_attribute_is_found(name, way):
    class Own(objectives.LossModule):
        pass

    loss, critic, batch = Own(), toy.state_critic(), toy.batch()
    setattr(loss, name, critic)
    if way == "build":
        estimator = utils.build_value_estimator(loss, "td0", gamma=0.5)
    else:
        estimator = utils.dispatch_value_estimator(loss, "td0", supported=["td0"], gamma=0.5)
    expected = batch["next", "reward"] + 0.5 * critic(batch["next"].clone())["state_value"]
    assert_close(estimator.value_estimate(batch), expected)


@pytest.mark.parametrize("way", ["dispatch", "method", "default"])
def test_an_own_for_loss_builds_the_estimator(way, own_registry):
    @utils.register_value_estimator("shrunk", default_kwargs={"gamma": 0.5})
    class Shrunk(TD0Estimator):
        @classmethod
        def for_loss(cls, loss_module, gamma, **hyperparams):
            return super().for_loss(loss_module, gamma=gamma * loss_module.shrink, **hyperparams)

    class Own(objectives.A2CLoss):
        default_value_estimator = "shrunk" if way == "default" else "td0"

        def __init__(self, *networks):
            super().__init__(*networks)
            self.shrink = 0.5

    networks, batch = (toy.gaussian_actor(), toy.state_critic()), toy.batch()
    own, plain = Own(*networks), objectives.A2CLoss(*networks).make_value_estimator("td0", gamma=0.25)
    if way == "dispatch":
        utils.dispatch_value_estimator(own, "shrunk", supported=["shrunk"])
    elif way == "method":
        own.make_value_estimator("shrunk")
    assert_close(own(batch.clone())["loss_critic"], plain(batch.clone())["loss_critic"])


def test_an_own_enum_does_not_replace_a_built_in_estimator_of_the_same_name(own_registry):
    mine = Enum("Mine", ["GAE", "OTHER"])
    for member in mine:
        utils.register_value_estimator(member)(TD0Estimator)
    for choice in (*mine, "other"):
        assert utils.get_value_estimator_entry(choice).cls is TD0Estimator
    for choice in (ValueEstimators.GAE, peer.ValueEstimators.GAE, "gae"):
        assert utils.get_value_estimator_entry(choice).cls is objectives.value.GAE


@pytest.mark.parametrize("way", ["assign", "dispatch"])
def test_an_own_loss_can_ask_for_stored_values(way):
    class Own(objectives.LossModule):
        pass

    loss, batch = Own(), toy.batch().set(("next", "state_value"), torch.full((8, 1), 100.0))
    loss.convert_to_functional(toy.state_critic(), "value_network")
    if way == "assign":
        loss._value_estimator = TD0Estimator(gamma=0.5, value_network=None)
    else:
        utils.dispatch_value_estimator(loss, "td0", supported=["td0"], gamma=0.5, value_network=None)
    assert_close(loss.value_estimator.value_estimate(batch), batch["next", "reward"] + 50)


def test_the_patch_switches_cross_entropy():
    with rlcore.patch_torchrl():
        assert peer_functional.cross_entropy_loss is cross_entropy_loss
    assert peer_functional.cross_entropy_loss is not cross_entropy_loss


@pytest.mark.parametrize("encoding", [torch.int64, torch.bool, None])
def test_cross_entropy_is_torchrls(encoding):
    log_policy, index = torch.randn(3, 3, 3).log_softmax(-1), torch.randint(3, (3, 3))
    action = index if encoding is None else torch.eye(3)[index].to(encoding)
    expected = peer_functional.cross_entropy_loss(log_policy, action)
    assert_close(cross_entropy_loss(log_policy, action), expected)
    assert_close(cross_entropy_loss(log_policy, index[..., None], inplace=True), expected)


@pytest.mark.parametrize(
    ("action", "error"),
    [([[1, 1], [0, 1]], ValueError), ([[2, -1], [0, 1]], ValueError), ([0], ValueError), ([0.0, 1.0], TypeError)],
)
def test_cross_entropy_refuses_other_actions(action, error):
    with pytest.raises(error, match="cross_entropy_loss"):
        cross_entropy_loss(torch.zeros(2, 2), torch.tensor(action))
