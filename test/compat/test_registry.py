"""The functions that a ``make_value_estimator`` in TorchRL's style calls, and ``cross_entropy_loss``."""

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
