"""The kernel's fused forms against plain loops, and when they are taken."""

import math
import tracemalloc
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.profiler import profile
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from rlcore import toy
from rlcore.functional import kernel, returns
from rlcore.objectives.value import functional as F
from rlcore.objectives.value.registry import build

KINDS = ["td1", "tdlambda", "gae", "vtrace"]
EXACT = {"rtol": 1e-10, "atol": 1e-10, "equal_nan": True}
REALS = ("value", "next_value", "reward", "log_pi", "log_mu")
NUMBERS = {"gamma": 0.97, "lmbda": 0.8, "rho_thresh": 1.3, "c_thresh": 0.9}
# Rows that end inside a tile and span several, narrow and wide steps, and a step that is wider than a tile.
SHAPES = [(1, 1, 1), (300, 1, 1), (5, 1, 3), (90, 7, 1), (2, 701, 1), (3, 130, 3), (4, 50, 7), (3, 41, 13), (2, 3, 700)]


def inputs(shape, density=0.1, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    reals = torch.randn(5, *shape, dtype=torch.float64, generator=generator).to(dtype)
    done, terminated = torch.rand(2, *shape, generator=generator) < density
    return {**dict(zip(REALS, reals, strict=True)), "done": done, "terminated": terminated, **NUMBERS}


def estimate(kind, data):
    gamma, lmbda, value = data["gamma"], data["lmbda"], data["value"]
    steps = [data[name] for name in ("next_value", "reward", "done", "terminated")]
    if kind == "td1":
        return (F.td1_return_estimate(gamma, *steps, time_dim=1),)
    if kind == "tdlambda":
        return (F.td_lambda_return_estimate(gamma, lmbda, *steps, time_dim=1),)
    if kind == "gae":
        return F.generalized_advantage_estimate(gamma, lmbda, value, *steps, time_dim=1)
    caps = data["rho_thresh"], data["c_thresh"]
    return F.vtrace_advantage_estimate(gamma, data["log_pi"], data["log_mu"], value, *steps, *caps, time_dim=1)


def loop(kind, data):
    value, next_value, reward, log_pi, log_mu = (data[name].double() for name in REALS)
    gamma, lmbda = data["gamma"], 1 if kind == "td1" else data["lmbda"]
    next_value, cut = next_value.masked_fill(data["terminated"], 0), data["done"] | data["terminated"]
    cut[:, -1] = True
    ratio, delta = (log_pi - log_mu).exp(), reward + gamma * next_value - value
    rho, c = ratio.clamp_max(data["rho_thresh"]), ratio.clamp_max(data["c_thresh"])
    advantage, target, y = torch.zeros_like(value), torch.zeros_like(value), torch.zeros_like(value[:, 0])
    for t in reversed(range(value.shape[1])):
        now = slice(None), t
        if kind == "gae":
            y = delta[now] + torch.where(cut[now], 0, gamma * lmbda * y)
            advantage[now], target[now] = y, y + value[now]
        elif kind == "vtrace":
            ahead = torch.where(cut[now], next_value[now], target[:, (t + 1) % value.shape[1]])
            y = rho[now] * delta[now] + torch.where(cut[now], 0, gamma * c[now] * y)
            advantage[now], target[now] = rho[now] * (reward[now] + gamma * ahead - value[now]), value[now] + y
        else:
            ahead = torch.where(cut[now], next_value[now], (1 - lmbda) * next_value[now] + lmbda * y)
            target[now] = y = reward[now] + gamma * ahead
    return (advantage, target) if kind in ("gae", "vtrace") else (target,)


@pytest.fixture
def general():
    """Count the scans that are not part of a fused form."""
    with mock.patch.object(returns, "scan", wraps=returns.scan) as spy:
        yield spy


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equals_a_loop(kind, shape, general):
    for density in (0.0, 0.02, 0.5):
        data = inputs(shape, density)
        assert_close(estimate(kind, data), loop(kind, data), **EXACT)
    data = inputs(shape, dtype=torch.float32)
    assert_close(estimate(kind, data), tuple(x.float() for x in loop(kind, data)))
    assert not general.called


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", REALS)
@pytest.mark.parametrize("shape", [(3, 301, 1), (3, 130, 3), (3, 41, 13), (2, 3, 700)], ids=str)
def test_a_nan_shows_where_it_is_needed_and_nowhere_else(kind, name, shape):
    data = inputs(shape)
    data[name].view(-1)[::37] = data[name][-1, 0] = torch.nan
    data["next_value"][data["terminated"]] = torch.inf
    assert_close(estimate(kind, data), loop(kind, data), **EXACT)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "numbers",
    [{"gamma": 0}, {"gamma": 1, "lmbda": 1}, {"lmbda": 0, "c_thresh": 0}, {"rho_thresh": math.inf, "c_thresh": 2}],
    ids=str,
)
def test_extreme_numbers_also_as_tensors(kind, numbers, general):
    data = {**inputs((3, 100, 2)), **numbers}
    held = {name: torch.tensor(data[name], dtype=torch.float64) for name in NUMBERS}
    for given in (data, {**data, **held}):
        assert_close(estimate(kind, given), loop(kind, data), **EXACT)
    assert not general.called


@pytest.mark.parametrize("cap", ["rho_thresh", "c_thresh"])
def test_a_cap_that_is_nan_shows(cap):
    data = {**inputs((2, 9, 1)), cap: math.nan}
    assert_close(estimate("vtrace", data), loop("vtrace", data), **EXACT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_ratio_is_exact_to_rounding_over_the_whole_range(dtype):
    info = torch.finfo(dtype)
    sweeps = [torch.linspace(low, high, 50_001, dtype=dtype) for low, high in ((-760, 90), (-1, 1))]
    special = torch.tensor([info.min, info.max, -math.inf, math.inf, math.nan, 0], dtype=dtype)
    log_ratio = torch.cat([*sweeps, special])
    zero, done = torch.zeros_like(log_ratio), torch.ones_like(log_ratio, dtype=torch.bool)
    ratio, _ = returns.vtrace(0.9, log_ratio, zero, zero, zero + 1, done, done, 0, math.inf, 1.0)
    expected = log_ratio.double().clamp_max(80).exp().to(dtype)
    assert_close(ratio, expected, rtol=2 * info.eps, atol=info.tiny * info.eps, equal_nan=True)
    assert ratio[-4] == 0 and ratio[-1] == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [1, 3, 9])
def test_threads_share_the_rows(kind, width):
    data = inputs((7, 90, width))
    data["reward"][2, 0] = torch.nan
    with mock.patch.object(kernel, "ELEMENTS_PER_THREAD", 64), mock.patch("torch.get_num_threads", return_value=3):
        assert_close(estimate(kind, data), loop(kind, data), **EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_strided_and_repeated_inputs_are_read_and_left_alone(kind):
    data = inputs((4, 20, 3))
    data.update({name: data[name].mT.contiguous().mT for name in ("next_value", "log_pi", "terminated")})
    data.update({name: data[name][..., :1].expand(4, 20, 3) for name in ("reward", "done")})
    before = {name: x.clone() if torch.is_tensor(x) else x for name, x in data.items()}
    assert_close(estimate(kind, data), loop(kind, before), **EXACT)
    assert_close(data, before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_each_gradient_and_each_number_for_a_step_takes_the_general_path(kind, general):
    data = inputs((2, 9, 1))
    changes = [{name: data[name].clone().requires_grad_()} for name in REALS]
    changes += [{name: torch.tensor(x, dtype=torch.float64, requires_grad=True)} for name, x in NUMBERS.items()]
    changes += [{name: torch.full_like(data["reward"], x)} for name, x in NUMBERS.items()]
    own = {"td1": [], "tdlambda": ["lmbda"], "gae": ["lmbda", "value"]}
    own["vtrace"] = ["value", "log_pi", "log_mu", "rho_thresh", "c_thresh"]
    for change in changes:
        general.reset_mock()
        assert_close(estimate(kind, {**data, **change}), loop(kind, data), **EXACT)
        assert general.called == bool(change.keys() & {"gamma", "next_value", "reward", *own[kind]}), change


def test_a_wider_ratio_is_not_rounded_to_the_values():
    data = inputs((2, 9, 1), dtype=torch.float32)
    steps = [data[name] for name in ("value", "next_value", "reward", "done", "terminated")]
    assert returns.vtrace(0.9, data["log_pi"].double(), *steps, 1, 1.0, 1.0)[0].dtype is torch.float64


class Recorder(TorchDispatchMode):
    """Records the operators, and replays them on other inputs."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.calls.append((func, args, kwargs or {}, result))
        return result

    def replay(self, old, new, outputs):
        known = {id(x): new[name] for name, x in old.items() if torch.is_tensor(x)}

        def swap(x):
            return [swap(one) for one in x] if isinstance(x, list) else known.get(id(x), x)

        for func, args, kwargs, result in self.calls:
            known[id(result)] = func(*map(swap, args), **kwargs)
        return tuple(map(swap, outputs))


@pytest.mark.parametrize("kind", KINDS)
def test_a_dispatch_mode_sees_the_whole_computation(kind):
    data = inputs((3, 9, 2))
    other = {name: x.flip(0) if torch.is_tensor(x) else x for name, x in data.items()}
    with Recorder() as recorder:
        outputs = estimate(kind, data)
    assert_close(recorder.replay(data, other, outputs), loop(kind, other), **EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_compiles_to_one_graph(kind):
    data = inputs((3, 9, 2))
    torch.compiler.reset()
    assert_close(torch.compile(estimate, backend="aot_eager", fullgraph=True)(kind, data), loop(kind, data), **EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_the_modules_are_fused_too(kind, general):
    actor = {"actor_network": toy.gaussian_actor()} if kind == "vtrace" else {}
    options = {"gamma": 0.9, "value_network": toy.state_critic(), **actor}
    batch = toy.batch(size=(2, 6))
    fused = build(kind, {**options, "differentiable": False})(batch.clone())
    assert not general.called
    with mock.patch.object(returns, "_fusable", return_value=False):
        assert_close(dict(fused.exclude("next")), dict(build(kind, options)(batch.clone()).exclude("next")))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("shape", [(1, 4096, 1), (1, 2, 50_000)], ids=str)
def test_memory_is_within_twice_the_outputs(kind, shape):
    data = inputs(shape, dtype=torch.float32)
    size = sum(x.nbytes for x in estimate(kind, data))
    with profile(profile_memory=True) as run:
        estimate(kind, data)
    tracemalloc.start()
    estimate(kind, data)
    outside = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(max(event.self_cpu_memory_usage, 0) for event in run.events()) + outside <= 2 * size


@pytest.mark.parametrize("kind", KINDS)
def test_large_strided_inputs_are_copied_in_pieces(kind):
    data = inputs((9, 40, 200))
    data.update({name: data[name].mT.contiguous().mT for name in (*REALS, "terminated")})
    data["done"] = data["done"][..., :1].expand(9, 40, 200)
    found = estimate(kind, data)
    assert_close(found, loop(kind, data), **EXACT)
    tracemalloc.start()
    estimate(kind, data)
    copies = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert copies <= sum(x.nbytes for x in found)


def test_an_overflow_stays_in_its_episode():
    data = {**inputs((1, 9, 1), 0.0, torch.float32), "c_thresh": math.inf}
    data["done"][0, 1], data["log_mu"][0, 2], data["reward"][0, 4] = True, -math.inf, 1e6
    data["log_pi"][0, 3:] = data["log_mu"][0, 3:]
    for found, expected in zip(estimate("vtrace", data), loop("vtrace", data), strict=True):
        assert_close(found[:, :2], expected[:, :2].float())


@pytest.mark.parametrize("cap", ["rho_thresh", "c_thresh"])
def test_a_cap_for_each_step_lines_up_from_the_left(cap):
    data, caps = inputs((2, 4, 1)), torch.linspace(0.1, 2, 8, dtype=torch.float64).view(2, 4)
    assert_close(estimate("vtrace", {**data, cap: caps}), loop("vtrace", {**data, cap: caps[..., None]}), **EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_forward_mode_gets_its_tangent(kind):
    data = inputs((2, 9, 2))
    with forward_ad.dual_level():
        found = estimate(kind, {**data, "reward": forward_ad.make_dual(data["reward"], data["value"])})
        tangent = forward_ad.unpack_dual(found[0]).tangent
    moved = loop(kind, {**data, "reward": data["reward"] + data["value"]})  # It is linear in the reward.
    assert_close(tangent, moved[0] - loop(kind, data)[0], **EXACT)


@pytest.mark.parametrize("kind", KINDS)
def test_learnt_factors_that_are_narrower_than_the_data_are_not_rounded(kind):
    data, learnt = inputs((2, 9, 1)), {name: torch.tensor(x, requires_grad=True) for name, x in NUMBERS.items()}
    expected = loop(kind, {**data, **{name: x.item() for name, x in learnt.items()}})
    assert_close(estimate(kind, {**data, **learnt}), expected, **EXACT)


def test_an_advantage_in_half_precision_is_taken_before_the_target_is_rounded():
    value, reward = torch.tensor([[[512.0]], [[1.0]]], dtype=torch.bfloat16)  # The type has no 513.
    steps = (value, value, reward, torch.zeros(1, 1))
    assert_close(F.td0_advantage_estimate(1, *steps), reward)
    assert_close(F.td1_advantage_estimate(1, *steps), reward)
    assert_close(F.td_lambda_advantage_estimate(1, 0.5, *steps), reward)
