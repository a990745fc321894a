import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peers import require
from support import loop_estimate
from torch.testing import assert_close
from torchrl.objectives.value import functional as peer

from rlcore.objectives.value import functional as F

NAMES = {
    "td0": "td0_return_estimate",
    "td1": "td1_return_estimate",
    "tdlambda": "td_lambda_return_estimate",
    "gae": "generalized_advantage_estimate",
    "vtrace": "vtrace_advantage_estimate",
    "retrace": "retrace_estimate",
}


def inputs(*shape):
    names = ("state_value", "next_state_value", "reward", "log_pi", "log_mu")
    data = dict(zip(names, torch.randn(5, *shape, dtype=torch.float64), strict=True))
    done = torch.rand(shape) < 0.2
    return {**data, "done": done, "terminated": done & (torch.rand(shape) < 0.5), "gamma": 0.9, "lmbda": 0.7}


def call(function, data):
    data = {"action_value": data["state_value"], **data}
    return function(**{name: data[name] for name in inspect.signature(function).parameters if name in data})


def target(kind, data):
    result = call(getattr(F, NAMES[kind]), data)
    return result[1] if isinstance(result, tuple) else result


@pytest.mark.parametrize("kind", NAMES)
@given(
    steps=st.integers(1, 30),
    gamma=st.sampled_from([0, 1, 0.9, None]),
    lmbda=st.sampled_from([0, 1, 0.7, None]),
    time_dim=st.integers(0, 2),
)
def test_equals_a_float64_loop(kind, steps, gamma, lmbda, time_dim):
    data = inputs(2, steps, 3)
    data["terminated"] = torch.rand(2, steps, 3) < 0.1  # Also where done is false.
    factors = {"gamma": gamma, "lmbda": lmbda}
    data.update({name: torch.rand_like(data["reward"]) if x is None else x for name, x in factors.items()})
    columns = [
        data[name] + torch.zeros_like(data["reward"])
        for name in (*factors, "state_value", "next_state_value", "reward", "done", "terminated")
    ]
    rows = [x.transpose(1, 2).flatten(0, 1).tolist() for x in (*columns, (data["log_pi"] - data["log_mu"]).exp())]
    expected = torch.tensor([loop_estimate(kind, *row)[1] for row in zip(*rows, strict=True)], dtype=torch.float64)
    moved = {name: x.movedim(1, time_dim) if torch.is_tensor(x) else x for name, x in data.items()}
    result = target(kind, {**moved, "time_dim": time_dim}).movedim(time_dim, -1).flatten(0, 1)
    assert_close(result, expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", [*peer.__all__, "reward2go"])
def test_equals_torchrl(name):
    if name == "vtrace_advantage_estimate":
        require("torchrl 0.15", "this comparison")
    data = inputs(3, 12, 1)
    signature = inspect.signature(getattr(peer, name)).parameters
    assert [(p.name, p.default) for p in signature.values()] == [
        (p.name, p.default) for p in inspect.signature(getattr(F, name)).parameters.values()
    ]
    data = {name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in data.items()}
    assert_close(call(getattr(F, name), data), call(getattr(peer, name), data), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["td1_return_estimate", "td_lambda_return_estimate"])
@pytest.mark.parametrize("rolling", [True, False])
def test_per_step_gamma_with_both_settings_of_rolling_gamma(name, rolling):
    data = inputs(3, 8, 1)
    data["done"][:, -1] = True  # Without rolling, TorchRL's TD1 does not bootstrap at the end of a window.
    data.update(gamma=torch.rand_like(data["reward"]), lmbda=torch.rand_like(data["reward"]), rolling_gamma=rolling)
    assert_close(call(getattr(F, name), data), call(getattr(peer, name), data))


@pytest.mark.parametrize("kind", NAMES)
def test_gradcheck(kind):
    data = inputs(2, 5, 1)
    data.update(gamma=torch.rand_like(data["reward"]), lmbda=torch.tensor(0.7, dtype=torch.float64))
    names = ["state_value", "next_state_value", "reward", "log_pi", "gamma", "lmbda"]
    leaves = [data[name].clone().requires_grad_() for name in names]
    assert torch.autograd.gradcheck(lambda *xs: target(kind, {**data, **dict(zip(names, xs, strict=True))}), leaves)


@pytest.mark.parametrize("kind", NAMES)
def test_nan_after_a_termination_reaches_no_value_and_no_gradient(kind):
    data = inputs(4, 9, 1)
    data["gamma"] = torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    spoiled = {
        **data,
        "next_state_value": data["next_state_value"].masked_fill(data["terminated"], torch.nan),
    }
    results = [target(kind, one) for one in (data, spoiled)]
    assert_close(*[(result, torch.autograd.grad(result.sum(), data["gamma"])) for result in results])


@pytest.mark.parametrize("kind", NAMES)
def test_a_teams_signals_reach_each_agent(kind):
    data = {**inputs(3, 3, 3, 1), "time_dim": 1}
    team = {name: data[name][:, :, 0] for name in ("reward", "done", "terminated")}
    expanded = {name: x.unsqueeze(2).expand(3, 3, 3, 1) for name, x in team.items()}
    assert_close(target(kind, {**data, **team}), target(kind, {**data, **expanded}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"lmbda": torch.tensor(-0.5)}, "lmbda is -0.5"),
        ({"time_dim": 3}, "out of range"),
        ({"reward": torch.zeros(5, 1)}, "reward has shape"),
        ({"reward": torch.zeros(4, 1)}, "no steps along"),
        ({"state_value": torch.zeros(0, 5, 1)}, "empty"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        target("gae", {**inputs(4, 5, 1), **change})


def test_bfloat16_accumulates_in_float32():
    ones = torch.ones(1000, 1, dtype=torch.bfloat16)
    assert F.td1_return_estimate(0.999, ones * 0, ones, ones * 0)[0] == 632


def test_a_million_steps_of_uneven_episodes():
    done = torch.zeros(1_000_000, 1, dtype=torch.bool)
    done[500_000::2] = True
    result = F.reward2go(torch.ones(1_000_000, 1, dtype=torch.float64), done, 1)
    assert result[0] == 500_001 and result[500_001] == 2
