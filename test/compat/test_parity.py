"""On clean data, each loss gives TorchRL's values and gradients. The weights travel by TorchRL's state dict."""

import copy

import pytest
import torch
import torchrl.objectives as peer
from cases import CASES
from peers import require
from row import key
from support import FixedNoise, outputs
from tensordict import TensorDictBase
from torch.testing import assert_close
from torchrl.modules import MultiAgentMLP

from rlcore import objectives

pytestmark = pytest.mark.filterwarnings("ignore")
SHARED = [case for case in CASES if hasattr(peer, case.name)]
# These read a terminal state beyond the bootstrap, which the contract forbids; docs/migrating.md lists them.
READ_TERMINAL_STATES = ("REDQLoss", "CQLLoss")
# rlcore follows TorchRL 0.15 beside any version, and older ones give other numbers or outputs for these.
CHANGED_LOSSES = ("ReinforceLoss", "CQLLoss", "ClipPPOLoss")


def both(case, modules=None, **options):
    if case.name in CHANGED_LOSSES or "max_importance_ratio" in options:
        require("torchrl 0.15", "this comparison")
    modules = [module.double() for module in modules or case.modules()]
    theirs = case.peer(peer, copy.deepcopy(modules), **options).double()
    for name, tensor in theirs.state_dict().items():
        # TorchRL's DiscreteCQLLoss bootstraps from the trained network, so there the target stays equal to it.
        is_target = name.startswith("target_") and "_params" in name and torch.is_tensor(tensor)
        if is_target and "support" not in name and case.name != "DiscreteCQLLoss":
            tensor.add_(0.1 * torch.randn_like(tensor))
    ours = case.build(modules=modules, **options)
    ours.load_state_dict(theirs.state_dict())
    if case.group and case.name != "QMixerLoss":
        roles = {
            "advantage": "advantage",
            "value_target": "value_target",
            "value": "state_value",
            "reward": "reward",
        }
        theirs.set_keys(**{role: key(case.group, name) for role, name in roles.items()})
    return ours, theirs


def clean_batch(case, size=(8,)):
    batch = case.batch(size)
    if case.name in READ_TERMINAL_STATES:
        batch["next", "terminated"].zero_()
    if case.name == "QMixerLoss":
        batch["next", "reward"] = batch["next", "agents", "reward"].mean(-2)
    if case.on_policy:
        batch[key(case.group, "state_value")] = torch.randn_like(batch["next", key(case.group, "reward")]) * 0.1
        batch["next", key(case.group, "state_value")] = batch[key(case.group, "state_value")]
    return batch


def stacked_gradients(loss, total):
    """Return each network's gradient by parameter, with an ensemble's stacked as TorchRL has them."""
    loss.zero_grad()
    total.backward()
    found = {name: p.grad for name, p in loss.named_parameters() if name.startswith("log_alpha")}
    for name in ("actor", "critic", "value", "qvalue", "local_value", "mixer"):
        view = getattr(loss, f"{name}_network_params", None)
        for path, leaf in [] if view is None else view.flatten_keys(".").items():
            if leaf.requires_grad:
                path = path.split(".", 1)[1] if path[0].isdigit() else path
                grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                found[name, path] = torch.cat([found.get((name, path), grad.new_zeros(0)), grad.flatten()])
    return found


def has_absolute_priority(loss):
    names = ("SACLoss", "DiscreteSACLoss", "CrossQLoss", "TQCLoss", "DistributionalDQNLoss")
    return type(loss).__name__ in names and not (type(loss) is peer.SACLoss and loss._version == 1)


def assert_parity(ours, theirs, batch):
    results = []
    for loss in (ours, theirs):
        data = batch.clone()
        with FixedNoise():
            out = outputs(loss(data))
        terms = [value.sum() for name, value in out.items() if name.startswith("loss")]
        leaves = {name: value.detach() for name, value in out.items(True, True)}
        results.append((out, leaves, data.get("td_error", None), stacked_gradients(loss, sum(terms))))
    mine, expected = results
    if mine[2] is not None and not has_absolute_priority(theirs):
        mine = (*mine[:2], mine[2].square(), mine[3])  # Most of TorchRL's priorities are squared errors.
    assert mine[0].batch_size == expected[0].batch_size
    assert [name for name in mine[0].keys() if name.startswith("loss")] == [
        name for name in expected[0].keys() if name.startswith("loss")
    ]
    assert all(isinstance(value, TensorDictBase) or value.dtype is torch.float64 for value in mine[0].values())
    assert_close(mine[1:], expected[1:], rtol=2e-5, atol=2e-6, check_dtype=False)


@pytest.mark.parametrize(
    ("case", "options"), [(case, options) for case in SHARED for options in ({}, *case.variants)], ids=str
)
def test_values_and_gradients(case, options):
    ours, theirs = both(case, **options)
    if ours.reduction == "none" and hasattr(ours, "scalar_output_mode") and not hasattr(theirs, "scalar_output_mode"):
        pytest.skip("the batch size of unreduced outputs needs torchrl 0.11.1")
    if case.name == "KLPENPPOLoss":  # TorchRL's backward pass sees the next beta, so beta is held still.
        for loss in (ours, theirs):
            loss.increment = loss.decrement = 1.0
    batch = clean_batch(case)
    if case.name == "DistributionalDQNLoss":  # TorchRL's projection is float32 only.
        with torch.device("cpu"):
            torch.set_default_dtype(torch.float64)
            try:
                assert_parity(ours, theirs, batch)
            finally:
                torch.set_default_dtype(torch.float32)
    else:
        assert_parity(ours, theirs, batch)


@pytest.mark.parametrize("estimator", ["TD0", "TD1", "TDLambda"])
@pytest.mark.parametrize(
    "case",
    [c for c in SHARED if c.bootstraps and not c.group and c.name not in ("DistributionalDQNLoss", "TQCLoss")],
    ids=str,
)
def test_other_estimators_on_sequences(case, estimator):
    if case.name == "FQLLoss" and estimator != "TD0":
        pytest.skip("TorchRL's FQLLoss has no other estimator")
    ours, theirs = both(case)
    for loss in (ours, theirs):
        loss.make_value_estimator(getattr(peer.ValueEstimators, estimator), gamma=0.75)
        loss.increment = loss.decrement = 1.0
    theirs.double()
    assert_parity(ours, theirs, clean_batch(case, (2, 6)))


@pytest.mark.parametrize(
    "case",
    [
        c
        for c in SHARED
        if "priority_weight" in getattr(objectives, c.name).default_keys.__dataclass_fields__
        and c.name != "DistributionalDQNLoss"
    ],
    ids=str,
)
def test_importance_weights_and_n_step_returns(case):
    if case.name in ("QMixerLoss", "IQLLoss", "DiscreteIQLLoss", "REDQLoss", "CrossQLoss", "DiscreteCQLLoss"):
        require("torchrl 0.15", "this comparison")
    ours, theirs = both(case)
    batch = clean_batch(case)
    batch["priority_weight"] = torch.rand(8, dtype=torch.float64)
    if case.name not in ("REDQLoss", "IQLLoss", "DiscreteIQLLoss"):  # In TorchRL these three ignore it.
        batch["steps_to_next_obs"] = torch.randint(1, 4, (8, 1))
    assert_parity(ours, theirs, batch)


@pytest.mark.parametrize("shared", [True, False])
def test_qmix_training_stays_in_step_with_torchrls(shared):
    """Fifty whole updates, targets included, on torchrl's multi-agent network."""
    case = next(case for case in CASES if case.name == "QMixerLoss")
    modules = case.modules()
    modules[0][0].module = MultiAgentMLP(3, 4, 2, centralized=False, share_params=shared, num_cells=[8, 8])
    losses = both(case, modules)
    trainers = [
        (loss, torch.optim.Adam(loss.parameters(), lr=0.01), library.SoftUpdate(loss, tau=0.1))
        for loss, library in zip(losses, (objectives, peer), strict=True)
    ]
    for _, _, updater in trainers:
        updater.init_()
    for _ in range(50):
        batch, values = clean_batch(case, (32,)), []
        for loss, optimizer, updater in trainers:
            values.append(loss(batch.clone())["loss"])
            values[-1].backward(), optimizer.step(), optimizer.zero_grad(), updater.step()
        assert_close(*values, rtol=1e-6, atol=1e-6)
