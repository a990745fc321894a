"""``Learner``, checkpoints, ``check`` and export, with the networks on a device."""

import pytest
import torch
from cases import CASES
from devices.pretend import CPU, DEVICE, on_both, pretend, put
from devices.scenes import build, data
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl.data import Bounded

import rlcore
from rlcore import objectives, toy

every = pytest.mark.parametrize("case", CASES, ids=str)
NAMED = {case.name: case for case in reversed(CASES)}


@every
def test_learner(case):
    def scenario(device):
        loss, batch = build(case, device), data(case, device)
        # Adam would blow the rounding error of a zero gradient up to a whole step.
        learner = rlcore.Learner(loss, torch.optim.SGD(loss.parameters(), 0.01), max_grad_norm=0.5)
        return [learner.step(batch) for _ in range(2)], loss.state_dict()

    on_both(scenario)


@pytest.mark.parametrize("name", ["TD3Loss", "SACLoss"])
def test_a_checkpoint_goes_from_the_cpu_to_the_device(name, tmp_path):
    case = NAMED[name]

    def scenario(device):
        first, second = (rlcore.Learner(build(case, place), actor_delay=2) for place in (CPU, device))
        first.step(data(case, CPU))
        first.save(tmp_path / "checkpoint.pt")
        second.load(tmp_path / "checkpoint.pt")
        return [second.step(data(case, device)) for _ in range(2)]

    on_both(scenario)


def test_a_refused_update():
    def scenario(device):
        case = NAMED["SACLoss"]
        learner, batch = rlcore.Learner(build(case, device)), data(case, device)
        with pytest.raises(rlcore.NonFiniteGradientError, match="loss_qvalue"):
            learner.step(batch.set(("next", "reward"), batch["next", "reward"] * torch.nan))
        return learner.loss.state_dict()

    on_both(scenario)


def findings(case, spoil, device):
    """Return the kinds of finding. No rule of the device may be broken, and the loss must be left as it was."""
    torch.manual_seed(0)
    loss, batch = build(case, device), data(case, CPU)
    spoil(batch, *[case.group] * bool(case.group))
    before = {name: x.clone() for name, x in loss.state_dict().items()}
    found = loss.check(put(batch, device), verbose=False)
    assert all(torch.equal(x, before[name]) for name, x in loss.state_dict().items())
    return {finding.kind for finding in found}


def check_on_the_device(case, spoil):
    with pretend() as faults:
        found = findings(case, spoil, DEVICE)
    assert not {fault for fault in faults if fault.kind != "read"}
    return found


@every
def test_check_finds_what_it_finds_on_the_cpu(case):
    assert check_on_the_device(case, lambda *_: None) == findings(case, lambda *_: None, CPU)


@pytest.mark.parametrize("case", [case for case in CASES if case.discrete], ids=str)
@pytest.mark.parametrize("index", [4, -1])
def test_check_reports_an_illegal_action_with_no_assertion(case, index):
    def spoil(batch, *group):
        batch[(*group, "action")][2] = index

    assert "illegal_action" in check_on_the_device(case, spoil)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "DiscreteSACLoss", "MPOLoss", "DistributionalDQNLoss"])
def test_check_reports_nan_with_no_assertion(name):
    def spoil(batch):
        batch["observation"][2] = batch["next", "reward"][5] = torch.nan

    assert "non_finite" in check_on_the_device({case.name: case for case in CASES}[name], spoil)


def test_check_reports_a_shuffled_batch_with_no_assertion():
    def spoil(batch):
        batch.update(batch[torch.tensor([5, 2, 7, 0, 4, 6, 1, 3])])

    found = check_on_the_device(NAMED["ClipPPOLoss"], spoil)
    assert "shuffled" in found


def test_check_on_a_categorical_ppo_with_an_illegal_action():
    with pretend() as faults:
        parts = (toy.categorical_actor().to(DEVICE), toy.state_critic().to(DEVICE))
        losses = {"ppo": objectives.ClipPPOLoss(*parts), "impala": objectives.A2CLoss(*parts)}
        losses["impala"].make_value_estimator("vtrace")
        batch = put(toy.batch(discrete=True).set("action", torch.arange(8)), DEVICE)
        found = rlcore.CombinedLoss(losses).check(batch, verbose=False)
    assert "illegal_action" in {finding.kind for finding in found}
    assert not {fault for fault in faults if fault.kind != "read"}


class OwnCategorical(torch.distributions.Categorical):
    def log_prob(self, value):
        return self.logits.gather(-1, value.unsqueeze(-1)).squeeze(-1)


@pytest.mark.parametrize("kind", [OwnCategorical, torch.distributions.Categorical], ids=["own class", "ordinary call"])
def test_check_with_an_illegal_action_and_no_closed_form(kind):
    with pretend() as faults, rlcore.set_direct_calls(kind is OwnCategorical):
        trunk = TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"])
        actor = rl.ProbabilisticActor(trunk, ["logits"], distribution_class=kind, return_log_prob=True)
        loss = objectives.ClipPPOLoss(actor.to(DEVICE), toy.state_critic().to(DEVICE))
        found = loss.check(put(toy.batch(discrete=True).set("action", torch.arange(8)), DEVICE), verbose=False)
    assert not {fault for fault in faults if fault.kind != "read"}
    assert "illegal_action" in {finding.kind for finding in found}


def test_check_leaves_gradients_and_noise_alone():
    case = NAMED["SACLoss"]
    with pretend():
        loss, batch = build(case, DEVICE), data(case, DEVICE)
        noise, keys = torch.get_rng_state(), set(batch.keys(True))
        loss.check(batch, verbose=False)
    assert torch.equal(torch.get_rng_state(), noise) and set(batch.keys(True)) == keys
    assert all(p.grad is None for p in loss.parameters())


def bounded(device):
    trunk = TensorDictSequential(
        rl.GRUModule(3, 5, in_key="observation", out_key="x"),
        TensorDictModule(nn.Sequential(nn.Linear(5, 4), NormalParamExtractor()), ["x"], ["loc", "scale"]),
    )
    bounds = {"low": torch.tensor([-1.0, -2.0]).to(device), "high": torch.tensor([3.0, 4.0]).to(device)}
    return rl.ProbabilisticActor(trunk, ["loc", "scale"], distribution_class=rl.TanhNormal, distribution_kwargs=bounds)


POLICIES = {
    "bounds and memory": bounded,
    "safe": lambda device: rl.Actor(nn.Linear(3, 2), spec=Bounded(-0.1, 0.1, (2,), device=device), safe=True),
    "support": lambda device: toy.q_network(support=torch.linspace(-4, 4, 9).to(device)),
}


@pytest.mark.parametrize("name", POLICIES)
def test_an_exported_policy_is_wholly_on_the_cpu(name, tmp_path):
    path, batch = tmp_path / "policy.pt2", toy.batch()
    torch.manual_seed(0)
    expected = POLICIES[name](CPU)(batch.select("observation").set("is_init", torch.ones(8, 1).bool()))["action"]
    torch.manual_seed(0)
    with pretend():
        policy, example = POLICIES[name](DEVICE).to(DEVICE), put(batch, DEVICE)
    rlcore.export_policy(policy, example, path)  # The tracer has dispatch modes of its own.
    assert all(p.device == DEVICE for p in policy.parameters())
    program, loaded = torch.export.load(path), rlcore.load_policy(path)
    assert all(type(x) in (torch.Tensor, nn.Parameter) and x.is_cpu for x in program.state_dict.values())
    assert all(x.is_cpu for x in program.constants.values())
    assert "meta'" not in program.graph_module.code
    assert_close(loaded(batch, loaded.initial_state(8))[0]["action"], expected)
