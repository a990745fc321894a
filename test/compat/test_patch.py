"""``patch_torchrl``: what it switches, what stays TorchRL's beside that, and that it leaves nothing behind."""

import copy
import gc
import importlib
import pickle
import sys
import warnings

import pytest
import torch
import torchrl.objectives as peer
from tensordict import TensorDict
from torch.testing import assert_close

import rlcore
from rlcore import objectives, toy
from rlcore.objectives import value

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def patched():
    with rlcore.patch_torchrl():
        yield


@pytest.fixture
def library(tmp_path, monkeypatch):
    """Return a function that imports a module with the given source."""
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        (tmp_path / "a_library.py").write_text(source)
        return importlib.import_module("a_library")

    yield load
    sys.modules.pop("a_library", None)


def loss_that_rlcore_lacks():
    """It has a target and builds one of TorchRL's estimators."""
    from torchrl.objectives.deprecated import REDQLoss_deprecated

    torch.manual_seed(0)
    return REDQLoss_deprecated(toy.gaussian_actor(), toy.action_critic(), target_entropy=-2.0)


def numbers(loss):
    torch.manual_seed(1)
    return {name: x.detach() for name, x in loss(toy.batch()).items()}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from torchrl.objectives import ClipPPOLoss as found", objectives.ClipPPOLoss),
        ("from torchrl.objectives import *\nfound = SACLoss", objectives.SACLoss),
        ("import torchrl.objectives as o\nfound = o.DQNLoss", objectives.DQNLoss),
        ("import torchrl\nfound = torchrl.objectives.td3.TD3Loss", objectives.TD3Loss),
        ("from torchrl.objectives.sac import DiscreteSACLoss as found", objectives.DiscreteSACLoss),
        ("from torchrl.objectives.multiagent.qmixer import QMixerLoss as found", objectives.QMixerLoss),
        ("from torchrl.objectives.utils import SoftUpdate as found", objectives.SoftUpdate),
        ("from torchrl.objectives.value import GAE as found", value.GAE),
        ("from torchrl.objectives.value.advantages import TD0Estimator as found", value.TD0Estimator),
        ("from torchrl.objectives.value.functional import reward2go as found", value.functional.reward2go),
        ("import pkgutil\nfound = pkgutil.resolve_name('torchrl.objectives.ddpg.DDPGLoss')", objectives.DDPGLoss),
    ],
)
def test_each_way_to_import_gives_rlcores_until_it_is_undone(source, expected):
    def found():
        exec(source, names := {})
        return names["found"]

    before, patch = found(), rlcore.patch_torchrl()
    try:
        assert found() is expected
    finally:
        patch.undo()
    assert found() is before and before.__module__.startswith("torchrl.")


def test_every_loss_that_both_have_is_switched_and_no_other():
    before = {name: getattr(peer, name) for name in dir(peer) if name.endswith("Loss")}
    with rlcore.patch_torchrl():
        assert {name: getattr(peer, name) for name in before} == {
            name: getattr(objectives, name, theirs) for name, theirs in before.items()
        }
        assert not hasattr(peer, "MPOLoss")


def test_only_the_first_call_can_undo_it_and_only_once():
    with rlcore.patch_torchrl() as first:
        with rlcore.patch_torchrl():
            pass
        assert peer.SACLoss is objectives.SACLoss
    assert peer.SACLoss is not objectives.SACLoss
    with pytest.raises(ZeroDivisionError), rlcore.patch_torchrl():
        first.undo()
        assert peer.SACLoss is objectives.SACLoss
        raise ZeroDivisionError
    assert peer.SACLoss is not objectives.SACLoss and type(peer) is type(sys)


@pytest.mark.parametrize(
    "source",
    [
        "from torchrl.objectives import SACLoss as Loss",
        "import torchrl.objectives\nclass Loss(torchrl.objectives.SACLoss): pass",
    ],
)
def test_a_library_that_was_imported_before_is_named_and_keeps_torchrls(library, source):
    early = library(source)
    with pytest.warns(UserWarning, match="a_library.* before this call"), rlcore.patch_torchrl():
        assert not issubclass(early.Loss, rlcore.LossModule)


def test_a_library_that_holds_nothing_that_is_switched_is_not_named(library):
    gc.collect()  # A class of an earlier test's library may linger.
    early = library("import torchrl.objectives as o\nfrom torchrl.objectives import LossModule, ValueEstimators")
    with warnings.catch_warnings(record=True, action="always") as caught, rlcore.patch_torchrl():
        assert early.o.SACLoss is objectives.SACLoss
    assert not any("a_library" in str(one.message) for one in caught)


def test_torchrls_base_class_and_enum_serve_both_libraries(patched):
    ours, theirs = peer.DQNLoss(toy.q_network()), loss_that_rlcore_lacks()
    assert isinstance(ours, rlcore.LossModule) and not isinstance(theirs, rlcore.LossModule)
    for loss in (ours, theirs):
        assert isinstance(loss, peer.LossModule)
        assert loss.default_value_estimator == peer.ValueEstimators.TD0 != objectives.ValueEstimators.GAE
        assert {peer.ValueEstimators.TD0: True}[loss.default_value_estimator]
        loss.make_value_estimator(peer.ValueEstimators.TDLambda, gamma=0.5)
        assert type(loss.value_estimator).__name__ == "TDLambdaEstimator"


def test_a_loss_that_rlcore_lacks_gives_the_same_numbers():
    expected = numbers(loss_that_rlcore_lacks())
    with rlcore.patch_torchrl():
        loss = loss_that_rlcore_lacks()
        assert_close(numbers(loss), expected, rtol=0, atol=0)
    assert type(loss.value_estimator) is peer.value.TD0Estimator


def test_a_module_of_torchrls_that_is_imported_later_builds_on_torchrls_classes(monkeypatch):
    importlib.import_module("torchrl.objectives.deprecated")
    monkeypatch.delitem(sys.modules, "torchrl.objectives.deprecated")
    monkeypatch.delattr(peer, "deprecated")
    with rlcore.patch_torchrl():
        module = importlib.import_module("torchrl.objectives.deprecated")
    assert module.ValueEstimatorBase is peer.value.ValueEstimatorBase


@pytest.mark.parametrize(
    ("name", "options", "share"),
    [("SoftUpdate", {"tau": 0.25}, 0.25), ("HardUpdate", {"value_network_update_interval": 1}, 1.0)],
)
def test_the_updaters_move_the_targets_of_torchrls_losses_too(patched, name, options, share):
    loss = loss_that_rlcore_lacks()
    updater = getattr(peer, name)(loss, **options)
    before = [x.detach().clone() for x in loss.qvalue_network_params.values(True, True)]
    loss.qvalue_network_params.data.add_(1.0)
    updater.step()
    with warnings.catch_warnings(action="error"):  # TorchRL warns of a target that has no updater.
        assert_close(list(loss.target_qvalue_network_params.values(True, True)), [x + share for x in before])
    assert isinstance(updater, peer.TargetNetUpdater) and type(updater) is getattr(objectives, name)


def test_an_updater_refuses_what_is_no_loss():
    with pytest.raises(TypeError, match="Linear is not a loss"):
        objectives.SoftUpdate(torch.nn.Linear(1, 1), tau=0.1)


def test_a_loss_on_torchrls_base_class_can_use_a_switched_estimator(patched):
    class Own(peer.LossModule):
        def __init__(self, critic):
            super().__init__()
            self.convert_to_functional(critic, "critic", create_target_params=True)
            self.make_value_estimator(peer.value.TD0Estimator(gamma=0.5, value_network=self.critic))

        def forward(self, batch):
            target = self.value_estimator.value_estimate(batch, target_params=self.target_critic_params)
            return TensorDict(target=target)

    critic, batch = toy.state_critic(), toy.batch()
    expected = batch["next", "reward"] + 0.5 * critic(batch["next"].clone())["state_value"]
    loss = Own(critic)
    peer.SoftUpdate(loss, tau=0.1)
    loss.critic_params.data.add_(1.0)
    assert_close(loss(batch)["target"], expected.where(~batch["next", "terminated"], batch["next", "reward"]))


@pytest.mark.parametrize(("saved", "loaded"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("library", [objectives, peer], ids=["rlcore", "TorchRL"])
def test_a_pickle_stays_its_own_librarys_whether_or_not_it_is_patched(library, saved, loaded):
    loss = library.DDPGLoss(toy.deterministic_actor(), toy.action_critic())
    updater, expected = library.SoftUpdate(loss, tau=0.1), numbers(loss)

    def done(work, under_patch):
        with rlcore.patch_torchrl() if under_patch else warnings.catch_warnings():
            return work()

    data = done(lambda: pickle.dumps((loss, updater, copy.deepcopy(loss))), saved)
    restored, its_updater, copied = done(lambda: pickle.loads(data), loaded)
    assert [type(x) for x in (restored, copied, its_updater)] == [type(loss), type(loss), type(updater)]
    assert type(restored.value_estimator) is type(loss.value_estimator)
    its_updater.step()
    assert_close(numbers(restored), expected)


def test_a_pickled_subclass_whose_base_has_changed_is_refused(library, monkeypatch):
    source = "import torchrl.objectives\nclass Loss(torchrl.objectives.DQNLoss): pass"
    data = pickle.dumps(library(source).Loss(toy.q_network(), action_space="categorical"))
    monkeypatch.delitem(sys.modules, "a_library")
    with rlcore.patch_torchrl(), pytest.raises(TypeError, match="Load it without patch_torchrl"):
        pickle.loads(data)


def test_what_also_serves_torchrls_own_code_stays():
    before = {name: getattr(peer, name, None) for name in ("symlog", "two_hot_encode", "add_random_module")}
    with warnings.catch_warnings(record=True, action="always") as caught, rlcore.patch_torchrl():
        assert {name: getattr(peer, name, None) for name in before} == before
    assert not any("torchrl.modules" in str(one.message) for one in caught)
