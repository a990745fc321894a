"""Flags and trajectory ids that are moved or turned off, and factors for each reward stream."""

import pytest
import torch
from cases import CASES
from row import key
from support import assert_same, evaluate, loop_estimate
from tensordict import TensorDict
from torch.testing import assert_close

from rlcore.objectives.value import GAE, functional
from rlcore.objectives.value.registry import build

IDS = ("collector", "traj_ids")
multi_step = pytest.mark.parametrize(
    "case", [case for case in CASES if case.bootstraps and case.name != "DistributionalDQNLoss"], ids=str
)


@multi_step
@pytest.mark.parametrize("order", ["keys first", "estimator first"])
def test_truncated_and_the_ids_can_be_moved(case, order):
    loss, batch = case.build().eval().make_value_estimator("td1"), case.batch(ends=False)
    ids, limit = torch.tensor([0, 0, 1, 1, 1, 1, 1, 1]), (torch.arange(8) == 4)[:, None]
    expected = evaluate(loss, batch.clone().update({IDS: ids, ("next", "truncated"): limit}))
    loss.set_keys(truncated=("my", "limit"), traj_ids="episode")
    if order == "keys first":
        loss.make_value_estimator("td1")
    batch.update({"episode": ids, ("next", "my", "limit"): limit})
    assert_same(evaluate(loss, batch), expected, 1e-10)
    for name in ("episode", ("next", "my", "limit")):
        with pytest.raises(KeyError, match=f"{case.name}.*set_keys"):
            loss(batch.exclude(name))
    loss.set_keys(truncated=None, traj_ids=None)
    keys = loss.value_estimator.tensor_keys
    assert keys.traj_ids == IDS and keys.truncated == key(case.group if keys.done != "done" else None, "truncated")


@multi_step
@pytest.mark.parametrize("flags", [False, "never"])
def test_a_return_can_cross_episodes(case, flags):
    loss, batch = case.build("agents").eval().make_value_estimator("td1"), case.batch(group="agents", ends=False)
    expected = evaluate(loss, batch)
    ends = (torch.arange(8) % 3 == 2)[:, None]
    batch["next"].update(dict.fromkeys(("done", "terminated", "truncated"), ends))
    batch.update({IDS: torch.arange(8) // 3, ("next", "agents", "never"): torch.zeros(8, 2, 1)})
    flags = flags and ("agents", flags)
    loss.set_keys(done=flags, terminated=flags, truncated=False, traj_ids=False)
    assert_same(evaluate(loss, batch), expected, 1e-10)


def test_only_what_a_batch_may_lack_can_be_turned_off():
    with pytest.raises(TypeError, match="reward"):
        GAE(gamma=0.9, lmbda=0.9, value_network=None).set_keys(reward=False)


@pytest.mark.parametrize("kind", ["td0", "td1", "tdlambda", "gae", "magae"])
@pytest.mark.parametrize("size", [(2,), (5,), (2, 2)])
@pytest.mark.parametrize("agents", [(), (2,)])
@pytest.mark.parametrize("shared", [False, True])
def test_each_stream_has_its_own_gamma_and_lambda(kind, size, agents, shared):
    gamma, lmbda = (0.9, 0.5), (0.8, 0.3)
    value, ahead = torch.randn(2, *size, *agents, 2, dtype=torch.float64)
    reward = torch.randn(*size, *(() if shared else agents), 2, dtype=torch.float64)
    batch = TensorDict(
        state_value=value, next={"state_value": ahead, "reward": reward, "done": torch.zeros(*size, 1)}, batch_size=size
    )
    estimator = build(kind, {"gamma": gamma, **({} if kind in ("td0", "td1") else {"lmbda": lmbda})})
    result = estimator(batch)["value_target"]
    steps, never = size[-1], [False] * size[-1]
    reward = reward.unsqueeze(-2).expand(value.shape) if shared and agents else reward
    for stream in range(2):
        rows = [
            x[..., stream].movedim(len(size) - 1, -1).reshape(-1, steps).tolist()
            for x in (value, ahead, reward, result)
        ]
        for *inputs, found in zip(*rows, strict=True):
            expected = loop_estimate(kind, [gamma[stream]] * steps, [lmbda[stream]] * steps, *inputs, never, never)[1]
            assert found == pytest.approx(expected, abs=1e-12)


def test_a_vector_that_may_be_for_steps_or_for_streams_is_refused():
    def batch(steps):
        zeros = torch.zeros(steps, 2)
        return TensorDict(
            state_value=zeros, next={"state_value": zeros + 1, "reward": zeros, "done": zeros}, batch_size=[steps]
        )

    estimator = build("td0", {"gamma": torch.tensor([0.5, 0.25])})
    assert estimator(batch(3))["value_target"].tolist() == [[0.5, 0.25]] * 3
    with pytest.raises(ValueError, match="tuple"):
        estimator(batch(2))
    with pytest.raises(ValueError, match="3 values"):
        build("td0", {"gamma": (0.5, 0.5, 0.5)})(batch(3))
    with pytest.raises(ValueError, match="gamma is 2"):
        build("td0", {"gamma": (0.5, 2)})


def test_the_functions_take_a_factor_for_each_stream_and_refuse_to_guess():
    ones = torch.ones(2, 2)
    assert_close(functional.reward2go(ones, ones * 0, (0.5, 0.25)), torch.tensor([[1.5, 1.25], [1, 1]]))
    with pytest.raises(ValueError, match=r"\[5, 2, 1\] or as \[5, 1, 2\]"):
        functional.td1_return_estimate(0.5, torch.ones(5, 2, 2), torch.ones(5, 2), torch.zeros(5), time_dim=0)
