"""Every row of ``CASES`` against its paper's formula."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
from cases import CASES
from formulas import beyond, deterministic, mpo, offline, on_policy, q_learning, soft, teams
from formulas.harness import Batch, Formula, Model, RepeatedNoise, assert_agree, assert_follows
from torch import nn
from torchrl.modules import MLP

from rlcore import objectives, toy

FAMILIES = (on_policy, q_learning, deterministic, soft, offline, mpo, teams, beyond)
FORMULAS = [x for family in FAMILIES for x in vars(family).values() if isinstance(x, Formula)]


def formulas_of(case):
    return [one for one in FORMULAS if case.name in one.names and one.when(case)]


def settings_of(case):
    found = [{}, *case.variants, *[setting for one in formulas_of(case) for setting in one.settings]]
    return {label(setting): setting for setting in found}


def label(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={label(x)}" for name, x in value.items()) or "defaults"
    if isinstance(value, tuple | list):
        return "+".join(map(label, value))
    return str(value) if isinstance(value, str | float | int | None) else getattr(value, "__name__", "given")


def tie(modules):
    """Give the modules a layer in common, and return it."""
    layer = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    for mlp in [part for module in modules for part in module.modules() if isinstance(part, MLP)]:
        mlp[1] = layer
    return layer


def check(
    case,
    edit=None,
    networks=None,
    estimator=None,
    without=(),
    state=None,
    shared=False,
    size=(24,),
    group=None,
    training=True,
    **options,
):
    (formula,) = formulas_of(case)
    options = {name: x() if x is on_policy.used_norm else x for name, x in options.items()}
    if networks:
        case = replace(case, networks=networks, discrete=case.discrete or networks[0] is toy.categorical_actor)
    case = replace(case, options={name: x for name, x in case.options.items() if name not in without})
    group, state = group or case.group, state or {}
    modules = case.modules(group)
    layer = tie(modules) if shared else None
    loss = case.build(group, modules, **copy.deepcopy(options)).train(training)
    if estimator:
        loss.make_value_estimator(**estimator)
    for name, value in state.items():
        loss.state_dict()[name].copy_(torch.tensor(value))
    data = case.batch(size, group)
    if edit:
        edit(data, data if group is None else data[group])

    options = {**case.options, **case.own_options, **options}
    by_actor = options.pop("separate_losses", case.name == "CQLLoss")
    model = Model(loss, state, options.pop("encoder_trained_by", "actor" if by_actor else "both"), layer)
    reduction, weighted = options.pop("reduction", "mean"), options.pop("use_prioritized_weights", True)
    with RepeatedNoise():
        expected = formula(model, Batch(data.clone(), group, reduction, weighted, estimator), **options)
        out = loss(data)
    written = [x for key, x in data.flatten_keys().items() if key.endswith("td_error")]
    priority = [expected.pop("priority")] if "priority" in expected else []
    assert_agree(dict(enumerate(written)), dict(enumerate(priority)), "the priority")
    assert not any(x.requires_grad for x in written)
    assert_follows(loss, model, out, expected)
    assert options.get("delay_actor") or not model.unread, "the loss keeps a target that it has no use for"
    if "action_space" in options:
        assert loss.action_space == options["action_space"]


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        pytest.param(case, setting, id=f"{case.name}-{one.function.__name__}-{name}")
        for case in CASES
        for one in formulas_of(case)
        for name, setting in settings_of(case).items()
    ],
)
def test_a_loss_is_its_formula(case, setting):
    check(case, **setting)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_a_row_has_one_formula(case):
    assert len(formulas_of(case)) == 1, f"Write {case.name}'s formula in test/formulas."


NO_NUMBER = {"actor", "critic", "functional", "device", "deactivate_vmap", "scalar_output_mode"}
# These are in test_options.py.
ELSEWHERE = {
    "KLPENPPOLoss": {"samples_mc_kl"},
    "REDQLoss": {"gSDE", "action_spec"},
    "SACLoss": {"action_spec"},
    "CrossQLoss": {"action_spec"},
    "TQCLoss": {"action_spec"},
}


@pytest.mark.parametrize("name", sorted({case.name for case in CASES}))
def test_every_option_is_tried(name):
    tried = set()
    for case in [case for case in CASES if case.name == name]:
        tried.update(case.options, case.own_options, *settings_of(case).values())
    parameters = inspect.signature(getattr(objectives, name).__init__).parameters.values()
    options = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert not options - tried - NO_NUMBER - ELSEWHERE.get(name, set())
