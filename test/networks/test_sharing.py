"""An encoder under both actor and critics: how often it runs, and whose losses train it."""

import copy

import pytest
import torch
from networks.encoders import (
    FORMS,
    LOSSES,
    STAGED,
    TRAINERS,
    Encoder,
    Head,
    Networks,
    build,
    grads,
    move,
    runs,
    transitions,
)
from support import FixedNoise, gradients
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchrl.modules import OneHotCategorical, ProbabilisticActor, TanhNormal

from rlcore import Learner
from rlcore import objectives as O
from rlcore.objectives.utils import group_optimizers


@pytest.mark.parametrize("trainers", TRAINERS)
@pytest.mark.parametrize("form", STAGED)
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("options", [{}, {"jitter": 0.5, "reuse": True}], ids=["pure", "told to"])
def test_the_encoder_runs_once_for_each_input_and_set_of_weights(options, name, form, trainers):
    networks, batch = Networks(form, Encoder(**options)), transitions(name)
    loss = build(name, networks, encoder_trained_by=trainers)
    assert runs(networks, lambda: loss(batch)) == LOSSES[name][1]
    assert {len(features) for features in networks.encoder.seen} == {7}


@pytest.mark.parametrize("form", STAGED)
def test_twins_estimates_and_evaluation_share_the_encoder_too(form):
    networks, batch = Networks(form), transitions()
    loss = O.SACLoss(networks.gaussian(), networks.q(), num_qvalue_nets=3)
    learner = Learner(loss)
    assert runs(networks, lambda: learner.step(batch)) == 3
    assert runs(networks, torch.no_grad()(lambda: loss(batch))) == 3
    networks = Networks(form)
    loss = build("ppo", networks)
    assert runs(networks, lambda: loss(batch.exclude("advantage", "value_target"))) == 2


@pytest.mark.parametrize("form", STAGED)
@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_every_head_sees_one_draw_of_an_augmentation_that_asks_for_reuse(name, form):
    networks, batch, given = Networks(form, Encoder(jitter=0.5, reuse=True)), transitions(), []
    loss = build(name, networks)
    loss(batch)
    for head in networks.heads:
        head.body.register_forward_pre_hook(lambda _, x: given.append(x[0][:, :5]) if x[0].requires_grad else None)
    loss(batch)
    given.clear()
    loss(batch)
    assert len(given) >= 2
    assert all(torch.equal(features, given[0]) for features in given)


def formula(name, now, old, batch, trainers):
    """The actor's and the critics' loss, from ordinary calls."""
    hidden, ahead, action = now.encoder(batch["observation"]), batch["next", "observation"], batch["action"]
    for_actor = hidden.detach() if trainers == "critics" else hidden
    for_critics = hidden.detach() if trainers == "actor" else hidden
    actor, *critics = now.heads
    if name == "ppo":
        ratio = (TanhNormal(*actor(for_actor)).log_prob(action) - batch["action_log_prob"]).exp()[:, None]
        surrogate = torch.minimum(ratio * batch["advantage"], ratio.clamp(0.8, 1.2) * batch["advantage"])
        return -surrogate.mean(), (critics[0](for_critics) - batch["value_target"]).square().mean()

    def act(head, features):
        if name == "td3":
            return head(features), 0
        policy = TanhNormal(*head(features))
        drawn = policy.rsample()
        return drawn, policy.log_prob(drawn)[:, None]

    with torch.no_grad():
        follower = old if name == "td3" else now
        drawn, log_prob = act(follower.heads[0], follower.encoder(ahead))
        value = torch.minimum(*[head(old.encoder(ahead), drawn) for head in old.heads[1:]])
        target = batch["next", "reward"] + 0.99 * (value - log_prob * (name == "sac"))
    drawn, log_prob = act(actor, for_actor)
    values = [copy.deepcopy(head)(hidden.detach(), drawn) for head in critics]
    value = values[0] if name == "td3" else torch.minimum(*values)
    return (log_prob - value).mean(), sum((head(for_critics, action) - target).square().mean() for head in critics)


@pytest.mark.parametrize("trainers", TRAINERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["ppo", "sac", "td3", "cql"])
def test_values_and_gradients_are_those_of_ordinary_calls(name, form, trainers):
    networks, batch = Networks(form), transitions()
    loss, old = build(name, networks, encoder_trained_by=trainers), copy.deepcopy(networks)
    move(networks)
    with FixedNoise():
        out, expected = loss(batch), formula(name, networks, old, batch, trainers)
    modules = [networks.encoder, *networks.heads]
    names = ("loss_objective", "loss_critic") if name == "ppo" else ("loss_actor", "loss_qvalue")
    for term, wanted in zip(names, expected, strict=True):
        assert_close(out[term], wanted)
        assert_close(grads(out[term], modules), grads(wanted, modules))


@pytest.mark.parametrize("trainers", TRAINERS)
@pytest.mark.parametrize("form", ["sequence", "inside"])
@pytest.mark.parametrize("name", LOSSES)
def test_each_term_backpropagates_alone_as_with_copies_of_the_encoder(name, form, trainers):
    batch, shared = transitions(name), Networks(form)
    loss = build(name, shared, encoder_trained_by=trainers)
    apart = Networks("apart")
    losses = loss, build(name, apart)
    move(shared), move(apart)
    with FixedNoise():
        out, expected = (loss(batch.clone()) for loss in losses)
    teachers = {"actor": apart.copies[:1], "critics": apart.copies[1:], "both": apart.copies}[trainers]
    for term in [term for term in out.keys() if term.startswith("loss_")]:
        assert_close(out[term], expected[term])
        losses[0].zero_grad()
        out[term].backward(retain_graph=term == "loss_objective" or name == "cql")  # These share the heads' graph.
        wanted = [sum(parts) for parts in zip(*[grads(expected[term], [one]) for one in teachers], strict=True)]
        weights = [p for module in (shared.encoder, *shared.heads) for p in module.parameters()]
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in weights]
        assert_close(found, [*wanted, *grads(expected[term], apart.heads)])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("trainers", ["actor", "critics"])
@pytest.mark.parametrize("name", ["sac", "td3"])
def test_each_term_can_be_stepped_before_the_next_is_backpropagated(name, trainers, form):
    networks = Networks(form)
    loss = build(name, networks, encoder_trained_by=trainers)
    out, before = loss(transitions()), copy.deepcopy(networks.encoder)
    for term, params in (("loss_actor", loss.actor_network_params), ("loss_qvalue", loss.qvalue_network_params)):
        optimizer = torch.optim.SGD(list(params.values(True, True)), lr=0.1)
        out[term].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not torch.equal(before.body[0].weight, networks.encoder.body[0].weight)


@pytest.mark.parametrize("trainers", TRAINERS)
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
def test_a_learner_steps_along_the_formula(name, form, trainers):
    networks, batch = Networks(form), transitions()
    loss = build(name, networks, encoder_trained_by=trainers)
    old, learner = copy.deepcopy(networks), Learner(loss, torch.optim.SGD(loss.parameters(), lr=0.1))
    with FixedNoise():
        slopes = grads(sum(formula(name, old, old, batch, trainers)), [old.encoder])
        learner.step(batch)
    expected = [p - 0.1 * slope for p, slope in zip(old.encoder.parameters(), slopes, strict=True)]
    assert_close(list(networks.encoder.parameters()), expected)


@pytest.mark.parametrize("form", FORMS)
def test_a_learner_that_delays_the_actor_still_trains_the_encoder_by_the_critics(form):
    networks, batch = Networks(form), transitions()
    loss = build("td3", networks)
    old, learner = copy.deepcopy(networks), Learner(loss, torch.optim.SGD(loss.parameters(), lr=0.1), actor_delay=2)
    slopes = grads(formula("td3", old, old, batch, "both")[1], [old.encoder])
    learner.step(batch)
    expected = [p - 0.1 * slope for p, slope in zip(old.encoder.parameters(), slopes, strict=True)]
    assert_close(list(networks.encoder.parameters()), expected)


@pytest.mark.parametrize("form", STAGED)
def test_batch_statistics_that_ask_for_reuse_move_once(form):
    networks, batch = Networks(form, Encoder(norm=nn.BatchNorm1d, reuse=True)), transitions()
    loss, by_hand = build("ppo", networks), copy.deepcopy(networks.encoder)
    loss(batch), by_hand(batch["observation"])
    assert_close(networks.encoder.state_dict(), by_hand.state_dict())


@pytest.mark.parametrize("form", FORMS)
def test_a_hook_on_a_shared_weight_is_applied_once(form):
    networks, batch = Networks(form), transitions()
    loss, weight = build("ppo", networks), networks.encoder.body[0].weight
    expected = grads(sum(formula("ppo", networks, None, batch, "both")), [networks.encoder])[0]
    weight.register_hook(lambda grad: grad * 0.5)
    loss.total(loss(batch)).backward()
    assert_close(weight.grad, expected * 0.5)


@pytest.mark.parametrize("form", STAGED)
def test_a_frozen_encoder_runs_once_and_stays_frozen(form):
    networks, batch = Networks(form, Encoder().requires_grad_(False)), transitions()
    loss = build("sac", networks)
    assert runs(networks, lambda: gradients(loss, loss.total(loss(batch)))) == 3
    assert not any(p.requires_grad for p in networks.encoder.parameters())


@pytest.mark.parametrize("form", STAGED)
def test_an_augmentation_with_no_weights_can_ask_for_reuse(form):
    encoder = Encoder(jitter=0.5, reuse=True)
    encoder.body = nn.ZeroPad1d(1)
    networks, batch = Networks(form, encoder), transitions()
    loss = build("ppo", networks)
    assert runs(networks, lambda: loss(batch)) == 1


@pytest.mark.parametrize("trainers", TRAINERS)
def test_an_encoder_of_two_shared_stages_with_a_private_step_between(trainers):
    class Stages(nn.Module):
        def __init__(self, first, second, head):
            super().__init__()
            self.first, self.second, self.head = first, second, head

        def forward(self, observation):
            return self.head(self.second(self.first(observation / 2).relu_() * 2))

    first, second, batch = nn.Linear(3, 3), Encoder(), transitions()
    policy, value = Stages(first, second, Head(5, 4, NormalParamExtractor)), Stages(first, second, Head(5, 1))
    actor = ProbabilisticActor(
        Module(policy, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    critic = Module(value, ["observation"], ["state_value"])
    loss = O.A2CLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2", encoder_trained_by=trainers)
    log_prob = TanhNormal(*policy(batch["observation"])).log_prob(batch["action"])
    fit = (value(batch["observation"]) - batch["value_target"]).square().mean()
    total = -(log_prob[:, None] * batch["advantage"]).mean() * (trainers != "critics") + fit * (trainers != "actor")
    assert_close(grads(loss.total(loss(batch)), [first, second]), grads(total, [first, second]))


class Odd(nn.Module):
    """Two stages that both networks have, and ways to call them that a cache of results could get wrong."""

    def __init__(self):
        super().__init__()
        self.layer, self.other = nn.Linear(3, 5), nn.Linear(5, 5)

    def forward(self, x, double=1, shift=0, box=False, reentrant=None):
        if reentrant is not None:
            return checkpoint(self.other, self.layer(x), use_reentrant=reentrant)
        features = self.other(self.layer(x)) * double + shift
        return torch.distributions.Normal(features, 1) if box else features


def in_low_precision(stages, x):
    with torch.autocast("cpu"):
        return stages[0](x).float()


def changed_in_place(stages, x):
    hidden = stages[0](x)
    return stages[1](hidden) + hidden


# How the actor and the critic get their features.
USES = {
    "keywords": (lambda s, x: s[0](x, double=2), lambda s, x: s[0](x, shift=2)),
    "object": (lambda s, x: s[0](x, box=True).mean,) * 2,
    "autocast": (in_low_precision, lambda s, x: s[0](x)),
    "in place": (changed_in_place, lambda s, x: s[0](x)),
    "activation in place": (lambda s, x: s[2](s[0](x)), lambda s, x: s[0](x) + s[2](s[0](-x))),
    "no gradient": (lambda s, x: torch.no_grad()(s[0])(x), lambda s, x: s[0](x)),
    "checkpoint": (lambda s, x: s[0](x, reentrant=False),) * 2,
    "reentrant checkpoint": (lambda s, x: s[0](x, reentrant=True),) * 2,
}


@pytest.mark.parametrize("trainers", TRAINERS)
@pytest.mark.parametrize("use", USES)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_any_way_to_call_a_shared_encoder_gives_what_it_gives_outside_a_loss(use, trainers):
    class Network(nn.Module):
        def __init__(self, features, head):
            super().__init__()
            self.stages, self.features, self.head = stages, features, head

        def forward(self, observation):
            return self.head(self.features(self.stages, observation))

    stages = nn.ModuleList([Odd(), nn.Sequential(nn.ReLU(True), nn.Linear(5, 5)), nn.ReLU(True)])
    policy, value, batch = Network(USES[use][0], Head(5, 2)), Network(USES[use][1], Head(5, 1)), transitions("discrete")
    logits, critic = Module(policy, ["observation"], ["logits"]), Module(value, ["observation"], ["state_value"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical)
    loss = O.A2CLoss(actor, critic, entropy_bonus=False, loss_critic_type="l2", encoder_trained_by=trainers)
    log_prob = OneHotCategorical(policy(batch["observation"])).log_prob(batch["action"])
    gain = -(log_prob[:, None] * batch["advantage"]).mean()
    fit = (value(batch["observation"]) - batch["value_target"]).square().mean()
    (gain * (trainers != "critics") + fit * (trainers != "actor")).backward()

    def slopes():
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in stages.parameters()]

    expected, out = slopes(), loss(batch)
    stages.zero_grad()
    out["loss_objective"].backward(), out["loss_critic"].backward()
    assert_close([out["loss_objective"], out["loss_critic"], *slopes()], [gain, fit, *expected])


def test_grouped_optimizers_step_a_tied_parameter_once_with_the_first_settings():
    encoder, actor, critic = (nn.Parameter(torch.zeros(1)) for _ in range(3))
    optimizer = group_optimizers(
        torch.optim.SGD([("encoder", encoder), ("actor", actor)], lr=0.1),
        torch.optim.SGD([("encoder", encoder), ("critic", critic)], lr=0.2),
        torch.optim.SGD([("encoder", encoder)], lr=0.3),
    )
    (encoder + actor + critic).backward()
    optimizer.step()
    assert_close(torch.cat([encoder, actor, critic]), torch.tensor([-0.1, -0.1, -0.2]))
    optimizer.load_state_dict(optimizer.state_dict())
