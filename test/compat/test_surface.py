"""Names, arguments, defaults, keys and habits that programs written for TorchRL rely on."""

import dataclasses
import importlib
import inspect
import pickle
import subprocess
import sys

import pytest
import torch
import torchrl.objectives as peer
from cases import CASES
from peers import needs, require
from support import FixedNoise
from tensordict import TensorDict
from torch.testing import assert_close

from rlcore import objectives, toy

pytestmark = pytest.mark.filterwarnings("ignore")
SHARED = [case for case in CASES if hasattr(peer, case.name)]
CLASSES = [
    (getattr(ours, name), getattr(theirs, name))
    for ours, theirs in ((objectives, peer), (objectives.value, peer.value))
    for name in ours.__all__
    if hasattr(theirs, name)
    and inspect.isclass(getattr(ours, name))
    and name not in ("ValueEstimators", "ValueEstimatorBase")
]
ONLY_REJECTED = {"advantage_key", "value_target_key", "value_key", "priority_key"}


def arguments(cls):
    """Return the constructor's parameters, with those that it takes through **kwargs."""
    found = {}
    for base in cls.__mro__:
        if "__init__" in vars(base):
            own = list(inspect.signature(base.__init__).parameters.values())[1:]
            found = {**{p.name: p for p in own if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}, **found}
            if not any(p.kind is p.VAR_KEYWORD for p in own):
                break
    return found


@needs("torchrl 0.15", "the comparison of names and defaults")
@pytest.mark.parametrize(("ours", "theirs"), CLASSES, ids=lambda cls: cls.__name__)
def test_arguments_defaults_and_accepted_keys(ours, theirs):
    mine = arguments(ours)
    for name, parameter in arguments(theirs).items():
        if name in ONLY_REJECTED or (name in ("gamma", "lmbda") and parameter.default is None):
            continue
        assert mine[name].kind == parameter.kind
        assert parameter.default is parameter.empty or mine[name].default == parameter.default, name
    positional = [
        [p.name for p in inspect.signature(cls.__init__).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
        for cls in (ours, theirs)
    ]
    assert positional[0] == positional[1]
    if hasattr(theirs, "_AcceptedKeys"):
        keys, expected = (dataclasses.asdict(cls._AcceptedKeys()) for cls in (ours, theirs))
        expected.update(loss_weight="loss_weight", truncated="truncated", traj_ids=("collector", "traj_ids"))
        if ours is objectives.TdMpc2Loss:  # TorchRL's knows no episode boundary but a termination.
            expected.update(done="done", steps_to_next_obs="steps_to_next_obs")
        assert keys == expected if issubclass(ours, objectives.LossModule) else keys.items() >= expected.items()
        default = getattr(theirs, "default_value_estimator", None)
        assert default is None or ours.default_value_estimator.name == default.name


@needs("torchrl 0.15", "the comparison of names and defaults")
@pytest.mark.parametrize("case", [case for case in SHARED if case.name != "DistributionalDQNLoss"], ids=str)
def test_in_keys_and_out_keys(case):
    ours, theirs = (case.peer(library, case.modules()) for library in (objectives, peer))
    from tensordict import unravel_key

    assert set(ours.in_keys) == set(map(unravel_key, theirs.in_keys))
    assert ours.out_keys == theirs.out_keys
    assert isinstance(ours, peer.LossModule) and peer.LossModule not in type(ours).__mro__


@pytest.mark.parametrize(
    "path",
    [
        "common.LossModule",
        "utils.SoftUpdate",
        "value.GAE",
        "value.advantages.VTrace",
        "value.functional.reward2go",
        "sac.DiscreteSACLoss",
        "td3.TD3Loss",
        "td3_bc.TD3BCLoss",
        "ddpg.DDPGLoss",
        "iql.IQLLoss",
        "cql.DiscreteCQLLoss",
        "dreamer.DreamerActorLoss",
        "multiagent.qmixer.QMixerLoss",
        "multiagent.mappo.MAPPOLoss",
    ],
)
def test_module_names(path):
    if "mappo" in path:
        require("torchrl 0.13", path)
    module, name = path.rsplit(".", 1)
    assert all(
        name in dir(importlib.import_module(f"{library}.objectives.{module}")) for library in ("rlcore", "torchrl")
    )


def test_default_value_kwargs():
    assert all(
        objectives.default_value_kwargs(member) == peer.default_value_kwargs(member) for member in peer.ValueEstimators
    )


def test_older_spellings_and_live_tensors():
    loss = objectives.ClipPPOLoss(
        actor=toy.gaussian_actor(), critic=toy.state_critic(), entropy_coef=0.5, critic_coef=2.0
    )
    loss.gamma, loss.critic_coef = 0.25, 3.0
    assert (loss.value_estimator.gamma, loss.critic_coeff) == (0.25, 3.0)
    loss.critic_coeff = 2.0
    loss.clip_epsilon.copy_(torch.tensor(1e-9))
    assert (loss.entropy_coeff, loss.critic_coeff, loss(toy.batch())["clip_fraction"]) == (0.5, 2.0, 1.0)


@pytest.mark.parametrize("case", SHARED, ids=str)
def test_parts_of_a_loss_on_a_tensordict(case):
    theirs, ours = case.peer(peer, case.modules()).double(), case.build()
    ours.load_state_dict(theirs.state_dict())
    batch = case.batch(ends=False)
    if case.on_policy:
        ours.value_estimator(batch)
    if case.group:
        return
    for name in (
        "actor_loss",
        "value_loss",
        "qvalue_loss",
        "loss_actor",
        "loss_value",
        "loss_critic",
        "q_loss",
    ):
        if hasattr(theirs, name) and not (
            name == "value_loss" and case.name in ("SACLoss", "TQCLoss") and len(case.networks) == 2
        ):
            with FixedNoise():
                assert_close(
                    *[getattr(loss, name)(batch.clone()) for loss in (ours, theirs)],
                    rtol=1e-5,
                    atol=1e-6,
                    check_dtype=False,
                )


@pytest.mark.parametrize("name", ["MAPPOLoss", "QMixerLoss", "DDPGLoss", "SACLoss"])
def test_benchmarls_pattern(name):
    """An optimiser for each loss from the views, then backward and step for each in output order."""
    case = next(case for case in CASES if case.name == name)
    loss = case.build("agents")
    views = {
        "loss_objective": ["actor"],
        "loss_critic": ["critic"],
        "loss": ["local_value", "mixer"],
        "loss_actor": ["actor"],
        "loss_value": ["value"],
        "loss_qvalue": ["qvalue"],
    }
    before, out = [p.clone() for p in loss.parameters()], loss(case.batch(group="agents"))
    if "loss_entropy" in out:
        out["loss_objective"] = out["loss_objective"] + out.pop("loss_entropy")
    for term in [term for term in out.keys() if term.startswith("loss")]:
        leaves = [
            p for view in views.get(term, ()) for p in getattr(loss, f"{view}_network_params").flatten_keys().values()
        ]
        optimizer = torch.optim.Adam(leaves or [loss.log_alpha])
        out[term].backward(), optimizer.step(), optimizer.zero_grad()
    assert not any(torch.equal(old, new) for old, new in zip(before, loss.parameters(), strict=True))


def test_a_state_dict_that_does_not_fit_names_the_entry():
    modules = toy.gaussian_actor(), toy.action_critic()
    saved = peer.SACLoss(*modules, num_qvalue_nets=3, target_entropy=-1.0).state_dict()
    with pytest.raises(RuntimeError, match=r"qvalue_network_params.module.0.weight has shape \[3, 16, 5\]"):
        objectives.SACLoss(*modules).load_state_dict(saved)


def test_a_subclass_in_torchrls_style():
    class Mine(objectives.LossModule):
        def __init__(self, network):
            super().__init__()
            self.convert_to_functional(network, "network", create_target_params=True)

        def forward(self, batch):
            with self.target_network_params.to_module(self.network):
                old = self.network(batch.clone())["state_value"]
            with self.network_params.to_module(self.network):
                return TensorDict(loss=(self.network(batch.clone())["state_value"] - old).mean())

    class Halved(objectives.DDPGLoss):
        def loss_actor(self, tensordict):
            assert isinstance(tensordict, TensorDict)
            return super().loss_actor(tensordict)[0] / 2, {}

    loss = Mine(toy.state_critic())
    updater = objectives.SoftUpdate(loss, tau=0.25)
    loss.network.module[-1].bias.data += 1
    updater.step()
    assert_close(loss(toy.batch())["loss"], torch.tensor(0.75))
    modules, batch = (toy.deterministic_actor(), toy.action_critic()), toy.batch()
    assert_close(2 * Halved(*modules)(batch)["loss_actor"], objectives.DDPGLoss(*modules)(batch)["loss_actor"])


def test_a_pickled_loss_has_its_views_in_a_new_process():
    program = (
        "import pickle, sys; assert pickle.load(sys.stdin.buffer).target_value_network_params.flatten_keys().keys()"
    )
    subprocess.run([sys.executable, "-c", program], input=pickle.dumps(objectives.DQNLoss(toy.q_network())), check=True)
