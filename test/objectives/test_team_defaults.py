"""Teams of any size, agents that die, and rivals."""

import copy
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from networks import zoo
from stored import read_batch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl

import rlcore
from rlcore import Learner, toy
from rlcore import objectives as O

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")
OBSERVATION, ACTION, MASK, Q = (("agents", name) for name in ("observation", "action", "mask", "state_action_value"))


def team_batch(agents, size, discrete=True):
    flat = toy.batch(discrete=discrete, size=(agents, *size))
    members = flat.permute(*range(1, len(size) + 1), 0).clone()
    flags = {name: torch.zeros(*size, 1, dtype=torch.bool) for name in ("done", "terminated")}
    ahead = {"agents": members["next"].select("observation", "reward"), **flags}
    return TensorDict(agents=members.exclude("next"), next=ahead, batch_size=size)


def happo(agents, width=0, **options):
    team = rl.MultiAgentMLP(3, 4, agents, centralized=False, share_params=False, num_cells=[width] * 2 * bool(width))
    logits, kind = ("agents", "logits"), torch.distributions.Categorical
    actor = rl.ProbabilisticActor(
        Module(team, [OBSERVATION], [logits]), [logits], [ACTION], distribution_class=kind, return_log_prob=True
    )
    return O.HAPPOLoss(actor, toy.state_critic("agents"), **options)


@pytest.mark.parametrize("size", [(4, 6), (3, 3), (20_000,)])
@pytest.mark.parametrize("agents", [1, 2, 3, 5])
def test_a_round_of_happo(agents, size):
    loss, batch = happo(agents), team_batch(agents, size)
    with torch.no_grad(), set_interaction_type(InteractionType.RANDOM):
        batch = loss.actor_network(batch)
    metrics = Learner(loss, lr=0.0).step(batch)
    assert_close([metrics[name] for name in ("ESS", "mean_ratio", "max_ratio")], [torch.ones(())] * 3)


def test_happo_refuses_an_ordinary_training_loop():
    loss, batch = happo(3), team_batch(3, (8,))
    with pytest.raises(ValueError, match="take_turns"):
        loss(batch)
    with torch.no_grad():
        assert loss(batch)["loss_objective"].isfinite()


def test_happos_checkpoint_grows_as_its_weights_do(tmp_path):
    sizes = []
    for agents in (2, 16):
        learner = Learner(happo(agents, 64))
        learner.step(team_batch(agents, (8,))), learner.save(tmp_path / "run.pt")
        sizes.append((tmp_path / "run.pt").stat().st_size)
    assert sizes[1] <= 8 * sizes[0]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam])
def test_happo_resumes_through_the_optimisers_state_dict_as_one_optimiser_for_each_turn(kind):
    losses, batch = [happo(3, fixed_order=True) for _ in range(3)], team_batch(3, (8,))
    first, resumed = (Learner(loss, kind(loss.parameters(), lr=0.01)) for loss in losses[:2])
    losses[2].load_state_dict(losses[0].state_dict())
    first.step(batch)
    resumed.loss.load_state_dict(first.loss.state_dict())
    resumed.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    resumed.step(batch)
    optimizers = defaultdict(lambda: kind(losses[2].parameters(), lr=0.01))
    for name, data in (turn for _ in range(2) for turn in rlcore.take_turns(losses[2], batch)):
        losses[2].zero_grad(), losses[2].total(losses[2](data)).backward(), optimizers[name].step()
    assert_close(resumed.loss.state_dict(), losses[2].state_dict())


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_of_happo_resumes(version):
    learner = Learner(happo(2))
    extra = learner.load(Path(__file__).parents[1] / f"data/checkpoint_v{version}_happo.pt")
    learner.step(read_batch(extra))
    assert_close(dict(learner.loss.state_dict()), extra["after"])


@pytest.mark.parametrize("name", ["ClipPPOLoss", "MAPPOLoss", "DDPGLoss"])
def test_a_groups_mask_counts_with_set_keys_alone(name):
    batch, results = team_batch(3, (4, 6), False).set(MASK, torch.rand(4, 6, 3) < 0.6), []
    makers = (
        (toy.deterministic_actor, toy.action_critic) if name == "DDPGLoss" else (toy.gaussian_actor, toy.state_critic)
    )
    networks = [make("agents") for make in makers]
    by_group, by_keys = (getattr(O, name)(*networks) for _ in range(2))
    by_group.set_group("agents")
    by_keys.set_keys(
        **{
            role: key
            for role, key in vars(by_group.tensor_keys).items()
            if role not in ("done", "terminated", "truncated", "loss_weight") and "agents" in (key or ())
        }
    )
    for loss in (by_group, by_keys):
        torch.manual_seed(0)
        results.append(loss.terms_of(loss(batch.clone())))
    assert_close(*results)


def dying(discrete):
    """Agent 0 takes 1 and ends the game, or dies and earns the team 5 five steps later. They see the time."""
    times, dies = torch.tensor([0, 0, 1, 2, 3, 4, 5]), torch.tensor([0, 1, 1, 1, 1, 1, 1])
    seen, later = (torch.eye(7)[t][:, None].expand(7, 2, 7) for t in (times, times + 1))
    acts, acts_next = (torch.stack([alive, torch.ones(7) > 0], 1) for alive in (times == 0, dies == 0))
    first = dies * (times == 0)
    action = torch.stack([first, torch.zeros_like(first)], 1)
    done = torch.tensor([1, 0, 0, 0, 0, 0, 1]).bool()[:, None]
    now = TensorDict(
        observation=seen, mask=acts, action=action if discrete else action[..., None].float(), batch_size=[7, 2]
    )
    ahead = {
        "agents": TensorDict(observation=later, mask=acts_next, batch_size=[7, 2]),
        "done": done,
        "terminated": done,
    }
    ahead["reward"] = torch.tensor([1.0, 0, 0, 0, 0, 0, 5])[:, None]
    return TensorDict(agents=now, next=ahead, batch_size=[7]).clone()


def table(key, outputs=2):
    return Module(rl.MultiAgentMLP(7, outputs, 2, centralized=False, share_params=False, depth=0), [OBSERVATION], [key])


def chooser():
    logits = ("agents", "logits")
    actor = rl.ProbabilisticActor(table(logits), [logits], [ACTION], distribution_class=torch.distributions.Categorical)
    return actor.requires_grad_(False)


def additive():
    net = rl.MultiAgentMLP(8, 1, 2, centralized=False, share_params=False, depth=0)
    actor = table(ACTION, 1).requires_grad_(False)
    for weight in actor.parameters():
        weight.zero_()
    return actor, Module(net, [OBSERVATION, ACTION], [Q])


VALUES, INDEX = ("agents", "action_value"), {"action_space": "categorical"}
DYING = {
    "dqn": lambda: O.DQNLoss(table(VALUES), **INDEX),
    "discrete sac": lambda: O.DiscreteSACLoss(
        chooser(),
        table(VALUES),
        num_actions=2,
        alpha_init=1e-6,
        fixed_alpha=True,
        num_qvalue_nets=1,
        loss_function="l2",
        **INDEX,
    ),
    "coma": lambda: O.COMALoss(chooser(), table(VALUES)),
    "ddpg": lambda: O.DDPGLoss(*additive()),
    "td3": lambda: O.TD3Loss(*additive(), bounds=(-1, 1), policy_noise=0, loss_function="l2"),
    "maddpg": lambda: O.MADDPGLoss(*additive()),
}


@pytest.mark.parametrize("name", DYING)
def test_an_agent_that_dies_is_credited_with_its_teams_later_reward(name):
    loss, is_discrete = DYING[name](), name in ("dqn", "discrete sac", "coma")
    loss.set_group("agents"), loss.make_value_estimator("td0", gamma=0.9)
    learner, batch = Learner(loss, lr=0.05, target_updater=O.SoftUpdate(loss, tau=0.2)), dying(is_discrete)
    batch[ACTION][2:, 0] = 1 if is_discrete else -3  # What a dead agent stores is no action of its policy.
    for update in range(500):
        learner.lr = 0.05 * (1 - update / 500)
        learner.step(batch)
    found = loss.critic.module(batch.clone())[VALUES if is_discrete else Q][1, 0, -1]
    assert_close(found.item(), 5 * 0.9**5, rtol=0, atol=0.03)


class ZeroSum(nn.Module):
    """The first agent's value is the sum of both actions, and the second's is its opposite."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, observation, action):
        return self.gain * action.sum((-2, -1), keepdim=True) * torch.tensor([[1.0], [-1.0]])


@pytest.mark.parametrize("name", ["DDPGLoss", "TD3Loss", "SACLoss", "CrossQLoss", "REDQLoss", "CQLLoss"])
@pytest.mark.parametrize("size", [(2,), (4, 6)])
def test_rivals_each_climb_their_own_value(name, size):
    is_drawn, loc, scale = name not in ("DDPGLoss", "TD3Loss"), ("agents", "loc"), ("agents", "scale")
    net = zoo.Net(
        lambda m, x: (m.mean + 0 * x[..., :2], 1e-3 + 0 * x[..., :2])[: 1 + is_drawn],
        mean=nn.Parameter(torch.zeros(2, 1)),
    )
    actor = Module(net, [OBSERVATION], [loc, scale] if is_drawn else [ACTION])
    options = {"alpha_init": 1e-9} if is_drawn else {"bounds": (-1, 1)} if name == "TD3Loss" else {}
    if is_drawn:
        actor = rl.ProbabilisticActor(actor, [loc, scale], [ACTION], distribution_class=rl.TanhNormal)
    loss = getattr(O, name)(actor, Module(ZeroSum(), [OBSERVATION, ACTION], [Q]), **options)
    loss.set_group("agents")
    loss(team_batch(2, size, False))["loss_actor"].mean().backward()
    assert_close(net.mean.grad, torch.tensor([[-1.0], [1.0]]), rtol=1e-3, atol=0)
