"""What is particular to flow Q-learning. Its row in ``cases.py`` holds it to the common rules."""

import copy

import pytest
import torch
import torchrl.objectives as peer
from flows import flow_policy, one_step_policy
from peers import needs
from support import assert_same, evaluate
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl

from rlcore import Learner, toy
from rlcore.objectives import FQLLoss

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater", "ignore:No target network updater")
TERMS = ("loss_flow", "loss_actor", "loss_qvalue")


def plain(**options):
    return FQLLoss(flow_policy(), one_step_policy(), toy.action_critic(), **options)


def encoded(encoder=None):
    """Return the three networks, each behind an encoder of its own or behind the given one."""
    critic = TensorDictModule(rl.MLP(5, 1, num_cells=[16]), ["hidden", "action"], ["state_action_value"])
    heads = flow_policy(reads="hidden"), one_step_policy(reads="hidden"), critic
    fronts = [TensorDictModule(encoder or nn.Linear(3, 3), ["observation"], ["hidden"]) for _ in heads]
    return [TensorDictSequential(front, head) for front, head in zip(fronts, heads, strict=True)]


@needs("torchrl 0.15", "the flow policies")
@pytest.mark.parametrize(("alpha", "share"), [(100.0, 0.5), (0.1, 1.0)])
def test_the_flow_keeps_both_modes_and_alpha_says_whether_the_actor_does(alpha, share):
    """The data has -0.6 and 0.6 equally often, and the reward is the action. A Gaussian policy would fit 0."""

    def network(inputs):
        return rl.MLP(inputs, 1, num_cells=[32, 32], activation_class=nn.ReLU)

    flow, actor = rl.FlowMatchingPolicy(network(5), 1, 8), rl.OneStepPolicy(network(4), 1)
    critic = TensorDictModule(rl.MLP(4, 1, num_cells=[]), ["observation", "action"], ["state_action_value"])
    learner, batch = Learner(FQLLoss(flow, actor, critic, alpha=alpha), lr=0.005), toy.batch(size=(256,))
    batch["observation"].zero_(), batch["next", "terminated"].fill_(True)
    batch["action"] = batch["next", "reward"] = torch.tensor([[-0.6], [0.6]]).repeat(128, 1)
    for _ in range(300):
        learner.step(batch)
    batch["noise"] = torch.distributions.Normal(0, 1).icdf((torch.arange(256)[:, None] + 0.5) / 256)
    cloned, chosen = (policy(batch.clone())["action"].detach() for policy in (flow, actor))
    assert (cloned.abs() - 0.6).abs().median() < 0.1
    assert float((cloned > 0).float().mean()) == pytest.approx(0.5, abs=0.1)
    assert float((chosen > 0).float().mean()) == pytest.approx(share, abs=0.1)


@needs("torchrl 0.15", "TorchRL's FQLLoss")
@pytest.mark.parametrize("group", [None, "agents"])
def test_one_seed_gives_torchrls_draws_and_numbers(group):
    modules = [flow_policy(group), one_step_policy(group), toy.action_critic(group)] if group else encoded()
    theirs, ours = (
        peer.FQLLoss(*copy.deepcopy(modules), normalize_q_loss=True),
        FQLLoss(*modules, normalize_q_loss=True),
    )
    ours.load_state_dict(theirs.state_dict())
    batch, results = toy.batch(group), []
    if group:
        ours.set_group(group)
        batch["next", group, "done"] = batch["next", group, "terminated"] = torch.zeros(8, 2, 1, dtype=torch.bool)
        theirs.set_keys(**{role: getattr(ours.tensor_keys, role) for role in vars(theirs.tensor_keys)})
    for loss in (ours, theirs):
        torch.manual_seed(1)
        out = loss(batch.clone())
        sum(out[name] for name in TERMS).backward()
        views = [getattr(loss, f"{name}_params").flatten_keys() for name in ("flow_policy", "actor_network")]
        results.append((out.to_dict(), [{key: x.grad for key, x in view.items()} for view in views]))
    assert_close(*results)


def test_no_gradient_reaches_a_learnt_reward():
    batch = toy.batch()
    reward = batch["next", "reward"].requires_grad_()
    assert torch.autograd.grad(plain()(batch)["loss_qvalue"], reward, allow_unused=True) == (None,)


def test_noise_in_the_batch_is_not_the_losss():
    loss, batch = plain(), toy.batch()
    assert_same(evaluate(loss, batch.clone().set("noise", torch.full((8, 2), torch.nan))), evaluate(loss, batch))


def test_a_policy_that_reads_no_noise_key_gets_the_teachers_noise():
    loss, batch = plain(), toy.batch()
    torch.manual_seed(1)
    expected = loss(batch)
    loss.actor_network.in_keys = ["seen"]
    batch["seen"], batch["next", "seen"] = batch["observation"], batch["next", "observation"]
    torch.manual_seed(1)
    assert_close(loss(batch), expected)
    with pytest.raises(KeyError, match='no "seen"'):
        loss(batch.exclude("seen"))


@pytest.mark.parametrize(
    ("trainers", "terms"), [("both", TERMS), ("actor", TERMS[:2]), ("critics", TERMS[2:])], ids=lambda x: str(x)[:7]
)
def test_a_shared_encoder_runs_once_and_each_term_trains_it_as_told(trainers, terms):
    encoder, calls, batch = nn.Linear(3, 3), [], toy.batch()
    loss = FQLLoss(*encoded(encoder), encoder_trained_by=trainers)
    inner = encoder.forward
    encoder.forward = lambda x: calls.append(x) or inner(x)
    loss(batch), calls.clear()
    out = loss(batch)
    assert sum(torch.equal(x, batch["observation"]) for x in calls) == 1
    grads = {name: torch.autograd.grad(out[name], encoder.weight, allow_unused=True)[0] for name in TERMS}
    assert tuple(name for name, grad in grads.items() if grad is not None and grad.any()) == terms


@pytest.mark.parametrize("place", ["encoder", "network"])
def test_padding_stays_out_of_a_policys_batch_norm(place):
    flow, actor, critic = encoded(nn.BatchNorm1d(3) if place == "encoder" else None)
    if place == "network":
        flow = flow_policy(network=nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)))
    loss, batch = (
        FQLLoss(flow, actor, critic).double(),
        toy.batch().apply(lambda x: x if x.dtype is torch.bool else x.double()),
    )
    twin = copy.deepcopy(loss)
    batch["observation"][5:] = torch.nan
    expected = evaluate(twin, batch[:5])
    assert_same(evaluate(loss, batch.set(("collector", "mask"), torch.arange(8) < 5)), expected, 1e-8)
    assert_close(loss.state_dict(), twin.state_dict())


def test_a_replaced_policy_encoder_or_layer_is_the_one_called():
    loss, batch = FQLLoss(*encoded(), num_qvalue_nets=1), toy.batch()
    loss(batch)
    loss.flow_policy = flow_policy()
    loss.actor_network[0] = TensorDictModule(nn.Linear(3, 3), ["observation"], ["hidden"])
    loss.actor_network[1].module.network = rl.MLP(5, 2, num_cells=[4])
    fresh = FQLLoss(loss.flow_policy, loss.actor_network, loss.qvalue_network, num_qvalue_nets=1)
    assert_same(evaluate(loss, batch), evaluate(fresh, batch))


def test_a_teams_critic_goes_with_each_agents_distillation():
    class Team(nn.Linear):
        def forward(self, observation, action):
            return super().forward(torch.cat([observation, action], -1).flatten(-2))

    critic = TensorDictModule(Team(10, 1), [("agents", "observation"), ("agents", "action")], ["state_action_value"])
    loss, batch = FQLLoss(flow_policy("agents"), one_step_policy("agents"), critic), toy.batch("agents", size=(2,))
    loss.set_group("agents")
    loss.reduction, batch["next", "reward"] = "none", torch.ones(2, 1)
    out = loss(batch)
    assert_close(out["loss_actor"], 10 * out["distillation_loss"] + out["q_loss"][:, None])


def test_an_override_of_policy_operator_is_used():
    class Clipped(FQLLoss):
        def policy_operator(self, policy, *, method=None, method_kwargs=None):
            return super().policy_operator(policy, method=method)

    modules = flow_policy(low=-1e-3, high=0.0), one_step_policy(low=-1e-3, high=0.0), toy.action_critic()
    free, clipped = (kind(*modules)(toy.batch())["distillation_loss"].max() for kind in (FQLLoss, Clipped))
    assert clipped < 2e-6 and free > 1e-3


def test_what_cannot_work_is_named():
    with pytest.raises(TypeError, match="flow_policy ends in a .*Pass a FlowMatchingPolicy"):
        FQLLoss(one_step_policy(), flow_policy(), toy.action_critic())
    with pytest.raises(TypeError, match="actor_network ends in a .*Pass a OneStepPolicy"):
        FQLLoss(flow_policy(), flow_policy(), toy.action_critic())
    with pytest.raises(ValueError, match="FQLLoss.*q_aggregation is 'max'"):
        plain(q_aggregation="max")
    with pytest.raises(ValueError, match=r'FQLLoss: "action" has shape \[8, 3\].*action_dim'):
        plain()(toy.batch().set("action", torch.zeros(8, 3)))
    with pytest.raises(ValueError, match='FQLLoss: "action" .*floating-point'):
        plain()(toy.batch(discrete=True, size=(2,)))
    hooked = one_step_policy()
    hooked.register_forward_pre_hook(lambda *_: None)
    with pytest.raises(TypeError, match="actor_network has a .* with hooks"):
        FQLLoss(flow_policy(), hooked, toy.action_critic())
