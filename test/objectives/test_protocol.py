"""A user's loss, written as the manual teaches, gets all that a built-in one gets."""

import copy
import math
import re
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from rlcore import CombinedLoss, Learner, LossModule, NonFiniteGradientError, term, toy
from rlcore import objectives as O
from rlcore.objectives import (
    BCLoss,
    ClipPPOLoss,
    DDPGLoss,
    DreamerActorLoss,
    DreamerModelLoss,
    DreamerValueLoss,
    SACLoss,
    TransitionKeys,
)


class ActorCritic(LossModule):
    @dataclass
    class _AcceptedKeys(TransitionKeys):
        value: str = "state_action_value"

    def __init__(self, actor, critic, actor_term="loss_actor", name="actor_network", **role):
        super().__init__()
        self.actor = self.add_network(name, actor, **role)
        self.critic = self.add_network("value_network", critic, "value")
        self.actor_term = actor_term

    def compute(self, step):
        fit = step.reduce((self.critic.value(step.now) - step.reward).square())
        return {self.actor_term: self.loss_actor(step)[0], "loss_value": fit, "seen": step.mean(step.reward)}

    @term
    def loss_actor(self, step):
        return step.reduce(-self.critic.frozen.value(self.actor.run(step.now, acts=True))), {}


def by_hand(actor, critic, batch):
    fit = (critic(batch.clone())["state_action_value"] - batch["next", "reward"]).square().mean()
    return -critic(actor(batch.clone()))["state_action_value"].mean(), fit


def test_a_call_with_keywords_returns_every_term():
    networks, batch = (toy.deterministic_actor(), toy.action_critic()), toy.batch()
    loss = ActorCritic(*networks)
    got = loss(observation=batch["observation"], action=batch["action"], next_reward=batch["next", "reward"])
    assert_close(got, by_hand(*networks, batch))
    assert_close(loss.total(got), sum(by_hand(*networks, batch)))
    assert list(loss.select_out_keys("seen")(batch).keys()) == ["seen"]
    with pytest.raises(KeyError, match="'sean' is not an output. Did you mean 'seen'"):
        loss.select_out_keys("sean")(batch)


def test_a_term_can_be_called_alone_and_the_body_of_ddpgs_can_be_reused():
    class Pasted(DDPGLoss):
        def loss_actor(self, step):
            return 2 * step.reduce(-self.critic.frozen.value(self.actor.run(step.now, acts=True))), {}

    networks, batch = (toy.deterministic_actor(), toy.action_critic()), toy.batch()
    expected = by_hand(*networks, batch)[0]
    assert_close(ActorCritic(*networks).loss_actor(batch)[0], expected)
    pasted = Pasted(*networks, delay_value=False)
    assert_close((pasted(batch)["loss_actor"], pasted.loss_actor(batch)[0]), (2 * expected, 2 * expected))


@pytest.mark.parametrize(
    "options", [{}, {"actor_term": "loss_policy"}, {"actor_term": "loss_policy", "name": "policy", "role": "actor"}]
)
def test_actor_delay_holds_the_actor(options):
    actor, critic = toy.deterministic_actor(), toy.action_critic()
    learner, moved = Learner(ActorCritic(actor, critic, **options), actor_delay=2), []
    for _ in range(4):
        before = [next(network.parameters()).clone() for network in (actor, critic)]
        learner.step(toy.batch())
        moved.append(
            [not next(network.parameters()).equal(old) for network, old in zip((actor, critic), before, strict=True)]
        )
    assert moved == [[False, True], [True, True]] * 2


def test_actor_delay_asks_for_the_terms_where_roles_cannot_tell():
    encoder = TensorDictModule(nn.Linear(3, 3), ["observation"], ["observation"])
    networks = [TensorDictSequential(encoder, head) for head in (toy.deterministic_actor(), toy.action_critic())]
    loss = ActorCritic(*networks, actor_term="loss_policy")
    with pytest.raises(ValueError, match="List them in its actor_terms"):
        Learner(loss, actor_delay=2).step(toy.batch())
    loss.actor_terms = ["loss_policy"]
    before = next(networks[0][1].parameters()).clone()
    Learner(loss, actor_delay=2).step(toy.batch())
    assert next(networks[0][1].parameters()).equal(before)


def test_any_adaptive_state_is_rolled_back():
    class Adaptive(ActorCritic):
        def __init__(self, *networks):
            super().__init__(*networks)
            self.add_coefficients(price=1.0, written=1.0)
            self.register_buffer("seen", torch.zeros(3))
            self.dual, self.calls = nn.Parameter(torch.ones(())), 0
            self.baseline, self.sums, self.history = torch.zeros(2), {"reward": torch.zeros(())}, []

        def compute(self, step):
            self.adapt(price=self.price * 2)
            self.written, self.calls = self.written + 1, self.calls + 1
            self.seen += 1
            self.dual.data += 1
            self.baseline.add_(step.reward[2]), self.sums["reward"].add_(step.reward[2]), self.history.append(0)
            return super().compute(step)

    loss, bad = Adaptive(toy.deterministic_actor(), toy.action_critic()), toy.batch()
    learner = Learner(loss)
    learner.step(toy.batch())
    bad["next", "reward"][2] = torch.nan
    with pytest.raises(NonFiniteGradientError, match="loss_value"):
        learner.step(bad)
    assert [float(loss.price), float(loss.written), loss.calls, loss.dual.item(), loss.seen.tolist()] == [
        2,
        2,
        1,
        2,
        [1] * 3,
    ]
    assert loss.baseline.isfinite().all() and loss.sums["reward"].isfinite() and loss.history == [0]
    loss.eval()(toy.batch())
    assert loss.price == 2


@pytest.mark.parametrize("stored", [lambda a: a, lambda a: a[:, None], lambda a: nn.functional.one_hot(a, 4).bool()])
def test_probabilities_and_the_index_however_the_action_is_stored(stored):
    class Likelihood(LossModule):
        @dataclass
        class _AcceptedKeys:
            action: str = "action"

        def __init__(self, actor):
            super().__init__()
            self.actor = self.add_network("actor_network", actor)

        def compute(self, step):
            policy = self.actor.policy(step.now)
            loss = step.reduce(-step.chosen(policy.log_probs))
            return {"loss": loss, "probs": policy.probs, "index": step.action_index(policy.probs)}

    actor, batch = toy.categorical_actor(), toy.batch(discrete=True)
    action, distribution = batch["action"], actor.get_dist(batch.clone())
    out = Likelihood(actor)(batch.set("action", stored(action)))
    assert_close(
        (out["loss"], out["probs"], out["index"]), (-distribution.log_prob(action).mean(), distribution.probs, action)
    )


def test_check_reads_a_users_loss():
    batch = toy.batch()
    loss = ActorCritic(toy.deterministic_actor(), toy.action_critic(), name="policy", role="actor")
    assert loss.check(batch, verbose=False) == []
    batch["observation"][1] = torch.nan
    assert [finding.kind for finding in loss.check(batch, verbose=False)] == ["non_finite"]


def test_dreamers_losses_hand_data_on_in_a_combined_loss_and_a_learner():
    parts, batch = toy.dreamer(), toy.dreamer_batch()
    model = DreamerModelLoss(parts.world_model)
    model.set_keys(pixels="observation", reco_pixels="reco_observation")
    losses = {
        "model": model,
        "actor": DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=3),
        "value": DreamerValueLoss(parts.critic),
    }
    torch.manual_seed(0)
    data, expected = batch, 0
    for loss in losses.values():
        out, data = loss(data)
        expected = expected + loss.total(out)
    combined = CombinedLoss(losses, inputs={"actor": "model", "value": "actor"})
    torch.manual_seed(0)
    assert_close(combined.total(combined(batch)), expected)
    assert "error" not in [finding.kind for finding in combined.check(batch, verbose=False)]
    learner = Learner(model)
    learner.step(batch)
    assert ("next", "posterior_mean") in learner.handed_on.keys(True)
    with pytest.raises(ValueError, match="the one that hands on first"):
        CombinedLoss(losses, inputs={"model": "actor"})
    with pytest.raises(ValueError, match="'a' hands no data on"):
        CombinedLoss({name: BCLoss(toy.gaussian_actor()) for name in "ab"}, inputs={"b": "a"})(toy.batch())


def test_a_single_term_has_a_weight_that_is_saved(tmp_path):
    networks, batch = (toy.deterministic_actor(), toy.action_critic()), toy.batch()
    plain = CombinedLoss({"ac": ActorCritic(*copy.deepcopy(networks))})
    loss = CombinedLoss({"ac": ActorCritic(*networks)}, {"ac": 0.5, "loss_ac_value": 6.0})
    actor_term, fit = by_hand(*networks, batch)
    assert_close(loss.total(loss(batch)), 0.5 * actor_term + 3 * fit)
    Learner(plain).save(tmp_path / "plain")
    Learner(loss).save(tmp_path / "weighted")
    Learner(plain).load(tmp_path / "weighted")
    assert_close(plain.total(plain(batch)), 0.5 * actor_term + 3 * fit)
    Learner(loss).load(tmp_path / "plain")
    assert_close(loss.total(loss(batch)), actor_term + fit)


def test_the_weight_of_no_term_is_refused():
    with pytest.raises(KeyError, match="Did you mean 'loss_bc_bc'"):
        CombinedLoss({"bc": BCLoss(toy.gaussian_actor())}, {"loss_bc_cb": 2.0})
    loss = CombinedLoss({"ac": ActorCritic(toy.deterministic_actor(), toy.action_critic())}, {"loss_ac_valeu": 2.0})
    with pytest.raises(KeyError, match="Did you mean 'loss_ac_value'"):
        loss(toy.batch())


def test_ppos_advantage_and_ratio_can_be_changed():
    class Changed(ClipPPOLoss):
        def advantage_of(self, step):
            return super().advantage_of(step).sign()

        def log_ratio_of(self, step, log_prob, old_log_prob):
            return (log_prob - old_log_prob) / 2

    actor, batch = toy.gaussian_actor(), toy.batch().set("advantage", torch.randn(8, 1))
    ratio = ((actor.get_dist(batch.clone()).log_prob(batch["action"]) - batch["action_log_prob"]) / 2).exp()
    sign = batch["advantage"][:, 0].sign()
    assert_close(Changed(actor)(batch)["loss_objective"], -torch.min(ratio * sign, ratio.clamp(0.8, 1.2) * sign).mean())


def manuals_constrained_ppo():
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "class LagrangianPPO" in block]
    assert len(code.splitlines()) <= 40
    names = {"__name__": "__main__"}
    exec(code, names)
    return names["constrained_ppo"]


def test_the_manuals_lagrangian_ppo_reads_a_group():
    cost_critic = TensorDictModule(nn.Linear(3, 1), [("agents", "observation")], [("agents", "cost_value")])
    loss = manuals_constrained_ppo()(
        toy.gaussian_actor("agents"), toy.state_critic("agents"), cost_critic, 0.25, ("agents",)
    )
    batch = toy.batch("agents").set(("next", "agents", "cost"), torch.ones(8, 2, 1))
    for name in ("ppo", "costs"):
        loss[name].value_estimator(batch)
    assert float(loss(batch)["ppo_price"]) == pytest.approx(0.05 * 0.75)


def test_actor_delay_holds_the_actor_against_every_term():
    actor = toy.deterministic_actor()
    both = CombinedLoss({"ac": ActorCritic(actor, toy.action_critic()), "bc": BCLoss(actor)})
    before = next(actor.parameters()).clone()
    Learner(both, actor_delay=2).step(toy.batch())
    assert next(actor.parameters()).equal(before)


@pytest.mark.parametrize(("budget", "held"), [(0.3, 0.3), (2.0, 1 / (1 + 3 * math.exp(-1 / 0.3)))])
def test_the_manuals_lagrangian_ppo_spends_its_budget(budget, held):
    """A bandit whose best action is the only one with a cost. Free, the policy is the softmax of reward / 0.3."""
    actor, cost_critic = toy.categorical_actor(), TensorDictModule(nn.Linear(3, 1), ["observation"], ["cost_value"])
    loss = manuals_constrained_ppo()(actor, toy.state_critic(), cost_critic, budget, rate=0.1, entropy_coeff=0.3)
    learner, costs = Learner(loss, lr=3e-3), []
    for _ in range(300):
        with torch.no_grad():
            batch = actor(TensorDict(observation=torch.ones(256, 3), batch_size=[256]))
            batch["action"] = actor.get_dist(batch).sample()
            batch["action_log_prob"] = actor.get_dist(batch).log_prob(batch["action"])
            best = (batch["action"] == 0).float()[:, None]
            batch["next"] = {"observation": batch["observation"], "reward": best, "cost": best, "done": best < 2}
            for name in ("ppo", "costs"):
                loss[name].value_estimator(batch)
        learner.step(batch)
        costs.append(best.mean())
    assert torch.stack(costs[-100:]).mean().item() == pytest.approx(held, abs=0.05)


def test_the_learner_names_what_its_optimiser_lacks():
    loss = SACLoss(toy.gaussian_actor(), toy.action_critic())
    with pytest.warns(UserWarning, match=r"lacks log_alpha, qvalue_network_others\.0\..*loss\.parameters\(\)"):
        Learner(loss, torch.optim.Adam([*loss.actor_network.parameters(), *loss.qvalue_network.parameters()]))
    loss.log_alpha.requires_grad_(False)
    with warnings.catch_warnings(action="error"):
        Learner(loss, torch.optim.Adam([p for p in loss.parameters() if p.requires_grad]))


def test_a_layer_that_is_replaced_later_learns_or_is_named():
    critic = toy.action_critic()
    loss = SACLoss(toy.gaussian_actor(), critic)
    default, given = Learner(loss), Learner(loss, torch.optim.SGD(loss.parameters(), 0.1))
    default.step(toy.batch())
    critic.module[-1] = nn.Linear(16, 1)
    default.step(toy.batch())
    before = [p.clone() for p in loss.parameters()]
    default.step(toy.batch())
    assert not any(p.equal(old) for p, old in zip(loss.parameters(), before, strict=True))
    with pytest.warns(UserWarning, match=r"lacks qvalue_network\.module\.2\.weight"):
        given.step(toy.batch())


def test_the_learner_clips_a_sparse_gradient():
    table = nn.Embedding(4, 2, sparse=True)
    loss, batch = BCLoss(TensorDictModule(table, ["token"], ["action"])), toy.batch().set("token", torch.arange(8) % 3)
    before = table.weight.detach().clone().requires_grad_()
    (gradient,) = torch.autograd.grad((before[batch["token"]] - batch["action"]).square().mean(), before)
    out = Learner(loss, torch.optim.SGD(loss.parameters(), 1.0), max_grad_norm=0.01).step(batch)
    assert_close((out["grad_norm"], table.weight), (gradient.norm(), before - 0.01 * gradient / gradient.norm()))


def test_a_call_with_keywords_drops_no_term_of_a_subclass():
    class Unlisted(O.BCLoss):
        def compute(self, step):
            return {**super().compute(step), "loss_size": step.reduce(self.actor.run(step.now)["action"].square())}

    class Listed(Unlisted):
        def list_outputs(self):
            return [*super().list_outputs(), "loss_size"]

    actor, tensors = toy.deterministic_actor(), dict(toy.batch().select("observation", "action").items())
    with pytest.raises(ValueError, match="Unlisted: loss_size is not in out_keys.*list_outputs"):
        Unlisted(actor)(**tensors)
    assert_close(Listed(actor)(**tensors)[1], actor.module(tensors["observation"]).square().mean())
