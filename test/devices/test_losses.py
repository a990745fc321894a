"""Every loss, with its networks on a device and no ``loss.to()``."""

import copy

import pytest
import torch
from cases import CASES
from devices.pretend import CPU, never_waiting, on_both, put
from devices.scenes import build, data, steady, update
from peers import PercentileValueNorm, PopArtValueNorm, RunningValueNorm
from row import key
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules as rl
from torchrl.data import Bounded

import rlcore
from rlcore import objectives, toy

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
every = pytest.mark.parametrize("case", CASES, ids=str)
NAMED = {case.name: case for case in reversed(CASES)}
# The options that bring tensors of their own, or other operators.
VARIANTS = [(case, options) for case in CASES for options in case.variants if not options.keys() <= {"reduction"}]
VARIANTS = [
    (case, options)
    for case, options in VARIANTS
    if case.name not in ("PPOLoss", "KLPENPPOLoss") and options.keys() != {"loss_function"}
]


def anneal(loss):
    for owner in loss.modules():
        for name in owner.coefficient_set.names if hasattr(owner, "coefficient_set") else ():
            if getattr(owner, name) is not None and getattr(owner, name).numel() == 1:
                setattr(owner, name, 0.75 * float(getattr(owner, name)))


@every
def test_as_built_and_after_later_changes(case):
    def scenario(device):
        loss, batch = build(case, device), data(case, device)
        results = [steady(loss, batch)]
        loss.load_state_dict(build(case, CPU).state_dict())
        if case.bootstraps and case.name != "DistributionalDQNLoss":
            loss.make_value_estimator("tdlambda", gamma=0.8, lmbda=0.7)
        anneal(loss)
        return [*results, steady(loss, batch), loss.state_dict()]

    on_both(scenario)


@pytest.mark.parametrize(("case", "options"), VARIANTS, ids=str)
def test_options(case, options):
    on_both(lambda device: steady(build(case, device, **options), data(case, device)))


@every
def test_networks_that_move_after_the_loss_has_run(case):
    def scenario(device):
        modules = case.modules()
        loss = build(case, CPU, modules=modules)
        with torch.no_grad():
            loss(data(case, CPU))
        for module in modules:
            module.to(device)
        return update(loss, data(case, device)), loss.state_dict()

    on_both(scenario)


@every
def test_a_team_with_padding_turns_and_weights(case):
    group = None if case.name == "DistributionalDQNLoss" else "agents"

    def scenario(device):
        batch = data(case, CPU, group, size=(2, 6))
        batch["collector", "mask"] = torch.arange(6) < torch.tensor([[6], [4]])
        batch["collector", "traj_ids"] = torch.arange(2)[:, None].expand(2, 6)
        batch["priority_weight"] = torch.rand(2, 6)
        if case.discrete:
            batch[key(group, "action")][1, 4:] = 99  # Padding may hold anything.
        if group:
            acts = torch.rand(2, 7, 2) < 0.7
            batch[group, "mask"], batch["next", group, "mask"] = acts[:, :-1], acts[:, 1:]
        return steady(build(case, device, group), put(batch, device))

    on_both(scenario)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "SACLoss", "DQNLoss"])
def test_float64_networks_keep_their_precision(name):
    case, wide = NAMED[name], {"dtype": torch.float64}
    on_both(lambda device: steady(build(case, device, **wide), data(case, device, **wide)), float64=True)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "TD3Loss", "SACLoss"])
def test_a_loss_that_is_moved_or_copied(name):
    case = NAMED[name]

    def scenario(device):
        loss = build(case, CPU).to(device)
        return steady(loss, data(case, device)), steady(copy.deepcopy(loss), data(case, device))

    on_both(scenario)


def test_a_coefficient_that_was_off_or_is_a_cpu_tensor():
    case = NAMED["ClipPPOLoss"]

    def scenario(device):
        loss = build(case, device)
        with never_waiting():
            loss.clip_value, loss.entropy_coeff = 0.1, torch.tensor(0.3, dtype=torch.float64)
            loss.gamma, loss.lmbda = torch.tensor(0.9), [0.5]
        batch = data(case, device)
        return steady(loss, batch.set("state_value", batch["next", "reward"]))

    on_both(scenario)


@pytest.mark.parametrize("name", ["TD3Loss", "SACLoss", "CQLLoss"])
def test_a_spec_that_stayed_on_the_cpu(name):
    case, options = NAMED[name], {"action_spec": Bounded(torch.tensor([-1.0, -2.0]), torch.tensor([1.0, 2.0]))}
    options.update({"bounds": None} if name == "TD3Loss" else {"target_entropy": "auto"})
    on_both(lambda device: steady(build(case, device, **options), data(case, device)))


@pytest.mark.parametrize("kind", [PopArtValueNorm, RunningValueNorm, PercentileValueNorm])
def test_value_normalisers(kind):
    case = NAMED["MAPPOLoss"]

    def scenario(device):
        loss = build(case, device, value_norm=kind(), advantage_norm=RunningValueNorm(), normalize_advantage=False)
        return steady(loss, data(case, device)), loss.state_dict()

    on_both(scenario)


def test_a_normaliser_that_is_set_later_and_sees_padding():
    case = NAMED["MAPPOLoss"]

    def scenario(device):
        loss, batch = build(case, device), data(case, CPU)
        loss.value_norm = PopArtValueNorm()
        batch["collector", "mask"] = torch.arange(8) < 6
        return update(loss, put(batch, device)), loss.state_dict()  # A normaliser takes only the live rows.

    on_both(scenario)


@pytest.mark.parametrize("name", ["ClipPPOLoss", "SACLoss", "QMixerLoss"])
def test_a_batch_that_names_its_device_and_stores_no_next_observation(name):
    case = NAMED[name]

    def scenario(device):
        batch = data(case, CPU).exclude(("next", key(case.group, "observation")))
        batch["collector", "traj_ids"] = torch.tensor([0, 0, 1, 1, 2, 2, 2, 2])
        return steady(build(case, device), batch.to(device))

    on_both(scenario)


def test_action_masks():
    def scenario(device):
        batch = toy.batch(discrete=True)
        legal = (torch.rand(8, 4) < 0.5).scatter(1, batch["action"][:, None], True)
        batch = put(batch.update({"action_mask": legal, "next": {"action_mask": legal.roll(1, 0)}}), device)
        actor = rl.ProbabilisticActor(
            TensorDictModule(nn.Linear(3, 4), ["observation"], ["logits"]),
            {"logits": "logits", "mask": "action_mask"},
            distribution_class=rl.MaskedCategorical,
            return_log_prob=True,
        )
        greedy = rl.QValueActor(nn.Linear(3, 4), action_space="categorical", action_mask_key="action_mask")
        ppo = objectives.ClipPPOLoss(actor.to(device), toy.state_critic().to(device))
        return steady(ppo, batch), steady(objectives.DQNLoss(greedy.to(device), double_dqn=True), batch)

    on_both(scenario)


def test_a_combined_loss():
    def scenario(device):
        actor = toy.gaussian_actor().to(device)
        parts = {"ppo": objectives.ClipPPOLoss(actor, toy.state_critic().to(device)), "bc": objectives.BCLoss(actor)}
        parts["sac"] = objectives.SACLoss(actor, toy.action_critic().to(device))
        loss = rlcore.CombinedLoss(parts, {"bc": 0.5})
        loss.weights["ppo"] = 3
        return steady(loss, put(toy.batch(), device))

    on_both(scenario)


class Own(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def test_a_users_own_layer_is_probed_only_on_the_first_call():
    case = NAMED["ClipPPOLoss"]

    def scenario(device):
        critic = TensorDictModule(Own(3, 1), ["observation"], ["state_value"])
        loss, batch = build(case, device, modules=[toy.gaussian_actor(), critic]), data(case, device)
        return update(loss, batch), steady(loss, batch)

    on_both(scenario)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(3, 5, batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


MEMORIES = {
    "lstm": lambda: rl.LSTMModule(3, 5, in_key="observation", out_key="features"),
    "gru": lambda: rl.GRUModule(3, 5, in_key="observation", out_key="features"),
    "bare": lambda: TensorDictModule(Bare(), ["observation"], ["features"]),
}


@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("name", ["ClipPPOLoss", "DQNLoss"])
def test_recurrent_networks(name, memory):
    case = NAMED[name]

    def network(outputs, writes, *rest):
        return TensorDictSequential(
            MEMORIES[memory](), TensorDictModule(nn.Linear(5, outputs), ["features"], [writes]), *rest
        )

    def scenario(device):
        modules = [toy.gaussian_actor(), network(1, "state_value")]
        modules = [network(4, "action_value", rl.QValueModule("categorical"))] if case.discrete else modules
        batch = data(case, CPU, size=(2, 5))
        batch["is_init"] = batch["next", "done"].roll(1, 1) | (torch.arange(5) == 0)[:, None]
        batch["collector", "mask"] = torch.arange(5) < torch.tensor([[5], [3]])
        loss, batch = build(case, device, modules=modules), put(batch, device)
        whole = update(loss, batch)
        loss.burn_in = 1
        return whole, update(loss, batch)

    on_both(scenario)
