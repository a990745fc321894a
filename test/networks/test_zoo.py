"""Each kind of network in each family of losses, against the formula written with ordinary calls."""

import pytest
import torch
from networks import zoo
from support import FixedNoise, loop_estimate
from tensordict import TensorDict
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictSequential,
)
from tensordict.nn import set_interaction_type as exploring
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close
from torchrl.modules import MLP, ProbabilisticActor, QMixer, QValueModule, TanhNormal

from rlcore import objectives
from rlcore.core.network_set import target_networks
from rlcore.objectives.multiagent import QMixerLoss
from rlcore.objectives.value import GAE

GAMMA, Q, V = 0.99, "state_action_value", "state_value"


class Study:
    """Builds networks for a loss, and for the formula separate ones that share nothing with them."""

    def __init__(self, kind):
        self.kind, self.batch, self.pairs = kind, zoo.episodes(), []

    def actor(self):
        return self.kind.network(["observation"], 2, ["action"], nn.Tanh())

    def gaussian(self):
        return self.kind.network(["observation"], 4, ["loc", "scale"], NormalParamExtractor())

    def policy(self):
        return ProbabilisticActor(self.gaussian(), ["loc", "scale"], distribution_class=TanhNormal)

    def critic(self):
        return self.kind.network(["observation", "action"], 1, [Q])

    def state_critic(self):
        return self.kind.network(["observation"], 1, [V])

    def fill(self, holder, make):
        """Return a new network, whose weights and buffers are loaded into ``holder``."""
        network = make()
        with torch.no_grad():
            if any(map(nn.parameter.is_lazy, network.parameters())):
                zoo.call(network, self.batch)
            for name, buffer in network.named_buffers():
                if "running" in name:
                    buffer.uniform_(0.5, 1.5)
        holder.load_state_dict(network.state_dict())
        self.pairs += zip(holder.parameters(), network.parameters(), strict=True)
        return network

    def critics(self, loss):
        holders = loss.qvalue_network, *loss.qvalue_network_others, *loss.target_qvalue_network
        made = [self.fill(holder, self.critic) for holder in holders]
        return made[:2], made[2:]

    def now(self, network, action=None):
        with FixedNoise():
            if action is None:
                return zoo.call(network, self.batch)
            return self._branch(network, self.batch.copy().set("action", action), 0)

    def next(self, network, action=None):
        entries = self.batch["next"].copy()
        with FixedNoise(), torch.no_grad():
            return self._branch(network, entries if action is None else entries.set("action", action), 1)

    def _branch(self, network, entries, ahead):
        return zoo.after(network, self.batch, entries, ahead) if self.kind.over_time else zoo.call(network, entries)

    def target(self, next_value):
        return (self.batch["next", "reward"] + GAMMA * next_value * ~self.batch["next", "terminated"]).detach()

    def errors(self, critics, next_value):
        return sum((self.now(critic)[Q] - self.target(next_value)).square().mean() for critic in critics)

    def compare(self, loss, /, **terms):
        """Each term is its expected value, and then the networks that it trains."""
        if self.kind in zoo.STRAYS.values() and target_networks(loss):
            with pytest.raises(ValueError, match=r"weight' through.*Read the weight from its module"):
                loss(self.batch.clone())
            return
        with FixedNoise(), exploring(InteractionType.DETERMINISTIC):
            out = loss(self.batch.clone())
        theirs, ours = zip(*[pair for pair in self.pairs if pair[0].requires_grad], strict=True)
        for name, (expected, *trained) in terms.items():
            assert_close(out[name], expected, rtol=1e-9, atol=1e-10, msg=lambda text, name=name: f"{name}: {text}")
            learners = {parameter for network in trained for parameter in network.parameters()}
            assert learners <= set(ours)
            found, wanted = (
                torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
                for value, parameters in ((out[name], theirs), (expected, ours))
            )
            wanted = [grad * (parameter in learners) for grad, parameter in zip(wanted, ours, strict=True)]
            assert any(grad.any() for grad in wanted)
            assert_close(*[torch.cat([x.flatten() for x in side]) for side in (found, wanted)], rtol=1e-8, atol=1e-9)


@pytest.fixture(params=[*zoo.KINDS, *zoo.STRAYS])
def study(request):
    if "compiled" in request.param:  # Past its limit of recompilations, a function would run uncompiled.
        torch.compiler.reset()
    with exploring(InteractionType.RANDOM):
        yield Study({**zoo.KINDS, **zoo.STRAYS}[request.param])


def distribution(out):
    return TanhNormal(out["loc"], out["scale"])


def lowest(values):
    return torch.stack([out[Q] for out in values]).amin(0)


def test_ppo(study):
    loss = objectives.ClipPPOLoss(study.policy(), study.state_critic(), entropy_bonus=False, loss_critic_type="l2")
    actor = study.fill(loss.actor_network.module[0], study.gaussian)
    critic, batch = study.fill(loss.critic_network, study.state_critic), study.batch
    log_prob = distribution(study.now(actor)).log_prob(batch["action"])
    batch["action_log_prob"] = log_prob.detach() + torch.linspace(-0.4, 0.4, 8).view(2, 4)
    batch["advantage"], batch["value_target"] = batch["observation"][..., :1], batch["next", "reward"]
    ratio, advantage = (log_prob - batch["action_log_prob"]).exp(), batch["advantage"].squeeze(-1)
    study.compare(
        loss,
        loss_objective=(-torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean(), actor),
        loss_critic=((study.now(critic)[V] - batch["value_target"]).square().mean(), critic),
    )


@pytest.mark.parametrize("shifted", [False, True])
def test_gae(study, shifted):
    network, batch = study.state_critic(), study.batch
    estimator = GAE(gamma=0.9, lmbda=0.8, value_network=network, shifted=shifted)
    critic = study.fill(network, study.state_critic)
    flow = [batch["next", key] for key in ("reward", "done", "terminated")]
    columns = [x.squeeze(-1).tolist() for x in (study.now(critic)[V], study.next(critic)[V], *flow)]
    rows = [loop_estimate("gae", [0.9] * 4, [0.8] * 4, *row)[0] for row in zip(*columns, strict=True)]
    with FixedNoise(), exploring(InteractionType.DETERMINISTIC):
        found = estimator(batch.clone())["advantage"].squeeze(-1)
    assert_close(found, torch.tensor(rows, dtype=torch.float64), rtol=1e-9, atol=1e-10)


def test_double_dqn(study):
    def make():
        return TensorDictSequential(
            study.kind.network(["observation"], 4, ["action_value"]), QValueModule("categorical")
        )

    study.batch["action"] = action = torch.randint(4, (2, 4))
    loss = objectives.DQNLoss(make(), double_dqn=True)
    objectives.SoftUpdate(loss, tau=0.1)
    online, target = study.fill(loss.value_network, make), study.fill(loss.target_value_network[0], make)
    best = study.next(online)["action_value"].argmax(-1, keepdim=True)
    wanted = study.target(study.next(target)["action_value"].gather(-1, best))
    taken = study.now(online)["action_value"].gather(-1, action[..., None])
    study.compare(loss, loss=((taken - wanted).square().mean(), online))


def test_td3(study):
    loss = objectives.TD3Loss(study.actor(), study.critic(), bounds=(-1, 1), loss_function="l2")
    objectives.SoftUpdate(loss, tau=0.1)
    actor, slow = (study.fill(holder, study.actor) for holder in (loss.actor_network, *loss.target_actor_network))
    critics, targets = study.critics(loss)
    action = study.next(slow)["action"]
    with FixedNoise():
        action = (action + (0.2 * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1)
    study.compare(
        loss,
        loss_qvalue=(study.errors(critics, lowest(study.next(one, action) for one in targets)), *critics),
        loss_actor=(-study.now(critics[0], study.now(actor)["action"])[Q].mean(), actor),
    )


def test_sac(study):
    loss = objectives.SACLoss(study.policy(), study.critic(), loss_function="l2", target_entropy=-2.0)
    objectives.SoftUpdate(loss, tau=0.1)
    actor = study.fill(loss.actor_network.module[0], study.gaussian)
    critics, targets = study.critics(loss)

    def soft_value(at, networks):
        policy = distribution(at(actor))
        with FixedNoise():
            action = policy.rsample()
        return lowest(at(one, action) for one in networks) - policy.log_prob(action)[..., None]

    study.compare(
        loss,
        loss_qvalue=(study.errors(critics, soft_value(study.next, targets)), *critics),
        loss_actor=(-soft_value(study.now, critics).mean(), actor),
    )


def test_iql(study):
    loss = objectives.IQLLoss(study.policy(), study.critic(), study.state_critic(), loss_function="l2", expectile=0.75)
    objectives.SoftUpdate(loss, tau=0.1)
    actor = study.fill(loss.actor_network.module[0], study.gaussian)
    value, (critics, targets) = study.fill(loss.value_network, study.state_critic), study.critics(loss)
    gap = (lowest(map(study.now, targets)).detach() - study.now(value)[V]).squeeze(-1)
    log_prob = distribution(study.now(actor)).log_prob(study.batch["action"])
    study.compare(
        loss,
        loss_qvalue=(study.errors(critics, study.next(value)[V]), *critics),
        loss_value=((torch.where(gap < 0, 0.25, 0.75) * gap.square()).mean(), value),
        loss_actor=(-(gap.detach().exp().clamp_max(100) * log_prob).mean(), actor),
    )


def test_behaviour_cloning(study):
    loss = objectives.BCLoss(study.actor())
    actor = study.fill(loss.actor_network, study.actor)
    study.compare(loss, loss_bc=((study.now(actor)["action"] - study.batch["action"]).square().mean(), actor))


def test_qmix(study):
    values, chosen = ("agents", "action_value"), ("agents", "chosen_action_value")

    def local():
        return study.kind.network(["observation"], 8, [values], nn.Unflatten(-1, (2, 4)))

    def mixer():
        return TensorDictModule(QMixer((3,), 2, 2, "cpu"), [chosen, "observation"], ["chosen_action_value"]).double()

    batch, action = study.batch, torch.randint(4, (2, 4, 2))
    batch["agents"] = TensorDict(action=action, batch_size=action.shape)
    head = QValueModule("categorical", values, out_keys=[("agents", "action"), values, chosen])
    loss = QMixerLoss(TensorDictSequential(local(), head), mixer(), action_space="categorical")
    objectives.SoftUpdate(loss, tau=0.1)
    online, target = (
        study.fill(x.module[0], local) for x in (loss.local_value_network, *loss.target_local_value_network)
    )
    mix, slow_mix = (study.fill(x, mixer) for x in (loss.mixer_network, *loss.target_mixer_network))
    ahead = slow_mix.module(study.next(target)[values].amax(-1, keepdim=True), batch["next", "observation"])
    taken = mix.module(study.now(online)[values].gather(-1, action[..., None]), batch["observation"])
    study.compare(loss, loss=((taken - study.target(ahead)).square().mean(), online, mix))


@pytest.mark.parametrize("name", ["mlp", "attention", "closure", "transformer over time", "GRUModule"])
def test_an_autoregressive_policy_scores_each_head_given_the_stored_ones(name):
    trunk = zoo.KINDS[name].network(["observation"], 4, ["first_logits"])
    second, batch = MLP(8, 3, num_cells=[4]).double(), zoo.episodes().exclude("action")
    reads = zoo.Net(lambda m, x, a: m.body(x, nn.functional.one_hot(a, 4).to(x.dtype)), body=second)

    def head(key):
        return ProbabilisticTensorDictModule({"logits": f"{key}_logits"}, [key], distribution_class=Categorical)

    between = TensorDictModule(reads, ["first_logits", "first"], ["second_logits"])
    actor = ProbabilisticTensorDictSequential(trunk, head("first"), between, head("second"), return_composite=True)
    batch["first"], batch["second"] = torch.randint(4, (2, 4)), torch.randint(3, (2, 4))
    logits = zoo.call(trunk, batch)["first_logits"]
    log_prob = Categorical(logits=logits).log_prob(batch["first"])
    log_prob = log_prob + Categorical(logits=reads(logits, batch["first"])).log_prob(batch["second"])
    results = objectives.BCLoss(actor)(batch)["loss_bc"], -log_prob.mean()
    assert_close(*[(result, torch.autograd.grad(result, list(actor.parameters()))) for result in results])
