"""The contract, for every estimator module."""

import copy
import pickle

import pytest
import torch
import torchrl.objectives.value as peer
from peers import require
from support import loop_estimate
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from rlcore import objectives, toy
from rlcore.objectives import value
from rlcore.objectives.value.registry import build

KINDS = ["td0", "td1", "nstep", "tdlambda", "gae", "magae", "vtrace", "retrace"]
every = pytest.mark.parametrize("kind", KINDS)
OUTPUTS = ("advantage", "value_target")


def make(kind, group=None, **options):
    options.setdefault("value_network", toy.state_critic(group))
    if kind == "retrace":
        reads = "observation" if group is None else (group, "observation")
        options["value_network"] = TensorDictModule(nn.Linear(3, 4), [reads], ["q" if group is None else (group, "q")])
    if "trace" in kind:
        options["actor_network"] = toy.categorical_actor(group)
    estimator = build(kind, {"gamma": 0.9, "differentiable": False, **options}).double()
    if group is not None:
        estimator.set_group(group)
    return estimator


def rollout(group=None, size=(2, 8)):
    batch = toy.batch(group, discrete=True, size=size)
    batch["next", "done"][..., [1, 3], :] = batch["next", "terminated"][..., 1, :] = True
    observation = batch["next", *[group] * bool(group), "observation"]
    observation[batch["next", "done"].squeeze(-1)] += 1
    return batch.apply(lambda x: x.double() if x.is_floating_point() else x)


def estimate(estimator, batch, **options):
    out = estimator(batch.clone(), **options)
    return [out[name] for name in estimator.out_keys]


@pytest.mark.parametrize(
    ("kind", "terminated", "truncated"),
    [
        ("td0", [6, 2, 18], [6, 12, 18]),
        ("td1", [2, 2, 18], [7, 12, 18]),
        ("tdlambda", [4, 2, 18], [6.5, 12, 18]),
        ("gae", [6.5, 2, 18], [9, 12, 18]),
    ],
)
def test_hand_calculation(kind, terminated, truncated):
    estimator = build(kind, {"gamma": 0.5, **({"lmbda": 0.5} if kind in ("tdlambda", "gae") else {})})
    for flag, expected in (("terminated", terminated), ("truncated", truncated)):
        ahead = {
            "reward": torch.tensor([1.0, 2, 3]),
            "state_value": torch.tensor([10.0, 20, 30]),
            flag: torch.tensor([0, 1, 0], dtype=torch.uint8),
        }
        batch = TensorDict(state_value=torch.zeros(3), next=ahead, batch_size=[3])
        assert estimator(batch)["value_target"].flatten().tolist() == expected


@every
def test_equals_a_loop_with_per_step_gamma_and_n_step_counts(kind):
    gamma, batch = torch.rand(1, 8, 1, dtype=torch.float64), rollout(size=(1, 8))
    batch["steps_to_next_obs"] = torch.randint(1, 4, (1, 8))
    estimator = make(kind, gamma=gamma)
    critic, actor = (
        estimator.value_network,
        getattr(estimator, "actor_network", toy.categorical_actor().double()),
    )
    now, ahead = (critic.module(side["observation"]) for side in (batch, batch["next"]))
    policy, next_policy = (actor.get_dist(side.clone()) for side in (batch, batch["next"]))
    if kind == "retrace":
        now, ahead = now.gather(-1, batch["action"][..., None]), (ahead * next_policy.probs).sum(-1)
    ratio = (policy.log_prob(batch["action"]) - batch["action_log_prob"]).exp()
    lmbda = torch.full((8,), float(getattr(estimator, "lmbda", 1.0)), dtype=torch.float64)
    columns = [
        gamma[..., 0] ** batch["steps_to_next_obs"],
        lmbda,
        now,
        ahead,
        *[batch["next", name] for name in ("reward", "done", "terminated")],
        ratio,
    ]
    expected = torch.tensor(loop_estimate(kind, *[x.flatten().tolist() for x in columns]), dtype=torch.float64)
    assert_close(torch.stack(estimate(estimator, batch)).flatten(1), expected, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("TD0Estimator", {}),
        ("TD0Estimator", {"average_rewards": True, "value_chunk_size": 1}),
        ("TD1Estimator", {"time_dim": 0}),
        ("TDLambdaEstimator", {"lmbda": 0.5, "average_rewards": True, "group_key": "task"}),
        ("GAE", {"lmbda": 0.5}),
        ("GAE", {"lmbda": 0.5, "average_gae": True, "num_chunks": 3, "value_chunk_dim": 1}),
        ("GAE", {"lmbda": 0.5, "average_gae": True, "group_key": "task"}),
        ("GAE", {"lmbda": 0.5, "auto_reset_env": True}),
        ("GAE", {"lmbda": 0.5, "differentiable": True}),
        ("MultiAgentGAE", {"lmbda": 0.5, "average_gae": True}),
        ("MultiAgentGAE", {"lmbda": 0.5, "average_gae": True, "group_key": "task"}),
        ("VTrace", {"rho_thresh": 2.0, "average_adv": True}),
    ],
    ids=str,
)
def test_equals_torchrl(name, options):
    if name in ("MultiAgentGAE", "VTrace") or options.keys() & {"value_chunk_size", "num_chunks", "group_key"}:
        require("torchrl 0.15", "this comparison")
    group = "agents" if name == "MultiAgentGAE" else None
    batch, critic = rollout(group).set("task", torch.randint(2, (2, 8))), toy.state_critic(group).double()
    batch["next", "truncated"] = batch["next", "done"] & ~batch["next", "terminated"]
    batch = batch.permute(1, 0).contiguous() if options.get("time_dim") == 0 else batch
    if name == "VTrace":  # TorchRL weighs the policy's present choice, so that is made the stored action.
        options = {**options, "actor_network": toy.categorical_actor().double()}
        batch["action"] = options["actor_network"](batch.clone())["action"]
    results = []
    for library in (value, peer):
        estimator, data = getattr(library, name)(gamma=0.75, value_network=critic, **options), batch.clone()
        if group:
            estimator.set_keys(value=(group, "state_value"), reward=(group, "reward"))
        if options.get("differentiable"):
            leaves = [data["observation"].requires_grad_(), data["next", "reward"].requires_grad_()]
        out = estimator(data)
        results.append([out[key] for key in (*OUTPUTS, estimator.tensor_keys.value)])
        if options.get("differentiable"):
            results[-1].append(torch.autograd.grad(out["advantage"].square().sum(), leaves))
    assert_close(*results)


def test_vtrace_weighs_the_stored_action():
    actor, critic = toy.categorical_actor(), toy.state_critic()
    with torch.no_grad():
        for parameter in (*actor.parameters(), *critic.parameters()):
            parameter.zero_()
        actor[0].module[-1].bias.copy_(torch.tensor([0.1, 0.7, 0.1, 0.1]).log())
    batch = toy.batch(size=(1,)).update(
        {"action": [0], "action_log_prob": torch.tensor([0.5]).log(), ("next", "reward"): [[1.0]]}
    )
    assert_close(
        value.VTrace(gamma=0.9, actor_network=actor, value_network=critic)(batch)["value_target"],
        torch.tensor([[0.2]]),
    )


@every
@pytest.mark.parametrize("source", ["mask", "valid"])
def test_padding_has_no_effect(kind, source):
    normalise = {"gae": "average_gae", "magae": "average_gae", "vtrace": "average_adv"}.get(kind, "average_rewards")
    estimator, batch = make(kind, **({} if kind == "retrace" else {normalise: True})), rollout()
    expected = estimate(estimator, batch[:, :5])
    batch[:, 5:] = batch[:, 5:].apply(lambda x: torch.full_like(x, torch.nan if x.is_floating_point() else 1))
    batch["valid" if source == "valid" else ("collector", "mask")] = (torch.arange(8) < 5).expand(2, 8)
    estimator.set_keys(valid="valid" if source == "valid" else None)
    result = estimate(estimator, batch)
    assert_close([x[:, :5] for x in result], expected)
    assert not any(x[:, 5:].any() for x in result)


@every
def test_each_agent_is_estimated_as_if_alone_and_valid_cuts_its_return(kind):
    estimator, batch = make(kind, "agents"), rollout("agents")
    batch["next", "reward"] = batch.pop(("next", "agents", "reward"))[:, :, 0]
    short = estimate(estimator, batch[:, :6])
    expected = estimate(estimator, batch)
    batch["agents", "mask"] = torch.arange(8)[:, None].expand(2, 8, 2) < torch.tensor([8, 6])
    batch["next", "agents", "mask"] = torch.ones(2, 8, 2, dtype=torch.bool)
    estimator.set_keys(valid=("agents", "mask"))
    batch["agents", "observation"][:, 6:, 1] = batch["next", "agents", "observation"][:, 6:, 1] = torch.nan
    for result, whole, part in zip(estimate(estimator, batch), expected, short, strict=True):
        assert_close((result[:, :, 0], result[:, :6, 1]), (whole[:, :, 0], part[:, :, 1]))
        assert not result[:, 6:, 1].any()


@every
def test_nan_stays_in_its_episode(kind):
    estimator, batch = make(kind), rollout()
    expected = estimate(estimator, batch)[1]
    batch["next", "observation"][:, 1] = torch.nan
    assert_close(estimate(estimator, batch)[1], expected)
    batch["next", "observation"][:, 3, 0] = torch.nan
    result = estimate(estimator, batch)[1]
    assert result[:, 3].isnan().all()
    assert_close(result[:, [0, 1, 4, 5, 6, 7]], expected[:, [0, 1, 4, 5, 6, 7]])


@every
def test_time_dimension_copies_keywords_and_what_is_written(kind):
    estimator, batch = make(kind), rollout()
    expected = estimate(estimator, batch)
    assert not any(x.requires_grad for x in expected)
    turned = batch.transpose(0, 1)
    for result in (
        estimate(estimator, turned.clone().refine_names("time", None)),
        estimate(estimator, turned, time_dim=0),
    ):
        assert_close([x.transpose(0, 1) for x in result], expected)
    for other in (copy.deepcopy(estimator), pickle.loads(pickle.dumps(estimator))):
        assert_close(estimate(other, batch), expected)
    tensors = {"_".join(name) if isinstance(name, tuple) else name: batch[name] for name in estimator.in_keys}
    assert_close(list(estimator(**tensors)), expected)
    assert_close(estimator.value_estimate(batch), expected[1])
    role = estimator.tensor_keys.value
    assert_close(estimator(batch.clone()).exclude(*OUTPUTS, role, ("next", role)).to_dict(), batch.to_dict())


@every
def test_bad_settings(kind):
    with pytest.raises(ValueError, match="gamma is 1.1"):
        make(kind, gamma=1.1)
    with pytest.raises(TypeError, match="Did you mean 'gamma'"):
        make(kind, gama=0.9)
    with pytest.raises(KeyError, match="Did you mean 'terminated'"):
        make(kind).set_keys(terminate="x")
    with pytest.raises(ValueError, match="time_dim is 2"):
        make(kind, time_dim=2)(rollout())


def test_gamma_is_out_of_reach_of_bfloat16():
    ones = torch.ones(1000, 1, dtype=torch.bfloat16)
    batch = TensorDict(
        state_value=ones * 0,
        next={"state_value": ones * 0, "reward": ones, "done": ones * 0},
        batch_size=[1000],
    )
    estimator = value.TD1Estimator(gamma=0.999, value_network=None).to(torch.bfloat16)
    assert round(float(estimator(batch)["value_target"][0])) == 632


class Counting(nn.Linear):
    rows, centre = 0, False

    def forward(self, x):
        self.rows += x.shape[:-1].numel()
        return super().forward(x - x.mean(-2, keepdim=True) if self.centre else x)


@pytest.mark.parametrize("mixes_rows", [False, True])
def test_the_critic_sees_each_state_about_once_with_the_same_numbers(mixes_rows):
    critic, batch = Counting(3, 1).double(), rollout(size=(4, 50))
    critic.centre = mixes_rows
    out = make("gae", value_network=TensorDictModule(critic, ["observation"], ["state_value"]))(batch)
    assert mixes_rows or critic.rows < 220
    assert_close(out["next", "state_value"], critic(batch["next", "observation"]))


def test_params_and_target_params_stand_in_for_the_critics_own():
    loss = objectives.ReinforceLoss(toy.gaussian_actor(), toy.state_critic(), delay_value=True)
    other, batch = toy.state_critic(), toy.batch()
    loss.value_estimator(batch, params=loss.critic_network_params, target_params=TensorDict.from_module(other))
    assert_close(batch["state_value"], loss.critic_network.module(batch["observation"]))
    assert_close(batch["next", "state_value"], other.module(batch["next", "observation"]))


def test_skip_existing_uses_stored_values():
    batch = rollout().update({"state_value": torch.zeros(2, 8, 1), ("next", "state_value"): torch.zeros(2, 8, 1)})
    assert_close(make("td0", skip_existing=True)(batch)["value_target"].double(), batch["next", "reward"])


def test_an_estimator_in_torchrls_style_and_unsuitable_ones():
    class Myopic(value.ValueEstimatorBase):
        def value_estimate(self, tensordict, target_params=None, next_value=None, **kwargs):
            return tensordict["next", "reward"]

    loss, batch = (
        objectives.DDPGLoss(toy.deterministic_actor(), toy.action_critic(), delay_value=False),
        toy.batch(),
    )
    assert_close(loss.make_value_estimator(Myopic)(batch)["target_value"], batch["next", "reward"][:, 0])
    with pytest.raises(ValueError, match="DDPGLoss: VTrace makes targets for V"):
        loss.make_value_estimator("vtrace")
    with pytest.raises(TypeError, match="rlcore.objectives.value"):
        loss.make_value_estimator(peer.TD0Estimator)


@pytest.mark.parametrize(("n", "expected"), [(1, [6, 12, 18, 24]), (2, [7, 11, 15, 24]), (9, [5.75, 9.5, 15, 24])])
def test_n_steps_by_hand(n, expected):
    ahead = {"reward": torch.tensor([1.0, 2, 3, 4]), "state_value": torch.tensor([10.0, 20, 30, 40])}
    batch = TensorDict(state_value=torch.zeros(4), next={**ahead, "done": torch.zeros(4)}, batch_size=[4])
    assert build("nstep", {"gamma": 0.5, "n": n})(batch)["value_target"].flatten().tolist() == expected


@pytest.mark.parametrize("name", ["ReinforceLoss", "ClipPPOLoss", "ValueLoss"])
def test_a_losss_estimator_bootstraps_from_its_target_when_called_directly(name):
    critic, batch = toy.state_critic(), toy.batch()
    before = copy.deepcopy(critic)
    loss = getattr(objectives, name)(*[toy.gaussian_actor()] * (name != "ValueLoss"), critic, delay_value=True)
    objectives.SoftUpdate(loss, tau=0.1)
    critic.load_state_dict(toy.state_critic().state_dict())
    for one in (loss, copy.deepcopy(loss)):
        out = one.value_estimator(batch.clone())
        assert_close(out["state_value"], critic.module(batch["observation"]))
        assert_close(out["next", "state_value"], before.module(batch["next", "observation"]))
