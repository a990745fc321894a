"""Subclasses that are written for TorchRL: no override is silently ignored."""

import copy
import inspect
import re
import warnings

import pytest
import torch
import torchrl.objectives as peer
import torchrl.objectives.multiagent as peer_multiagent
from cases import CASES
from row import cast
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModule, TensorDictModuleBase
from tensordict.nn.probabilistic import interaction_type
from torch import nn
from torch.testing import assert_close
from torchrl.modules import ActorValueOperator

from rlcore import objectives, toy
from rlcore.objectives import A2CLoss, ClipPPOLoss, CrossQLoss, DQNLoss, value

TWINS = [case for case in CASES if hasattr(peer, case.name) or hasattr(peer_multiagent, case.name)]
ALL_TERMS = {"CQLLoss": {"with_lagrange": True}, "CrossQLoss": {"target_entropy": "auto"}}


def public_methods_called_by(loss, *batch):
    """Call a TorchRL loss, and return the public methods of its own that ran."""
    kind, called = type(loss), set()
    names = {
        name for name in set(dir(kind)) - set(dir(TensorDictModuleBase)) - set(dir(peer.LossModule)) if name[0] != "_"
    }
    loss.__class__ = recording(kind, [name for name in names if inspect.isfunction(getattr(kind, name))], called)
    with warnings.catch_warnings(action="ignore"):
        loss(*batch)
    return called


def recording(kind, names, called):
    """Return a subclass that overrides methods as a user would, with the parameters of TorchRL's."""

    def override(name):
        twin = getattr(peer, kind.__name__, None) or getattr(peer_multiagent, kind.__name__)
        parameters = inspect.signature(getattr(twin, name)).parameters
        keywords = {one.name: one.default for one in parameters.values() if one.kind is one.KEYWORD_ONLY}
        defaults = getattr(twin, name).__defaults__ or ()
        positional = [one for one in parameters if one != "self" and one not in keywords]
        listed = ", ".join([*positional, *(["*", *keywords] if keywords else [])])
        passed = ", ".join([*positional, *[f"{one}={one}" for one in keywords]])
        scope = {"called": called, "kind": kind, "inspect": inspect}
        is_static = isinstance(inspect.getattr_static(kind, name), staticmethod)
        exec(
            f"def {name}(self, {listed}):\n    called.add({name!r})\n"
            f"    return kind.{name}({'' if is_static else 'self, '}{passed})",
            scope,
        )
        scope[name].__defaults__, scope[name].__kwdefaults__ = defaults, keywords
        return scope[name]

    return type(kind.__name__, (kind,), {name: override(name) for name in names})


@pytest.mark.parametrize("case", TWINS, ids=repr)
def test_every_public_method_that_torchrl_calls_is_called_and_changes_nothing(case):
    options, modules = ALL_TERMS.get(case.name, {}), case.modules()
    batch = cast(case.batch(), torch.float32)
    loss = case.build(modules=copy.deepcopy(modules), **options).float()
    twin = case.peer(peer if hasattr(peer, case.name) else peer_multiagent, modules, **{**options, **case.options})
    theirs = batch.clone()
    if case.group and case.on_policy:
        grouped = {role: key for role, key in vars(loss.tensor_keys).items() if hasattr(twin.tensor_keys, role)}
        twin.set_keys(**{role: key for role, key in grouped.items() if role not in ("reward", "done", "terminated")})
        loss.value_estimator(theirs)
    expected, called = public_methods_called_by(twin, theirs) if case.name != "QMixerLoss" else set(), set()
    subclassed = copy.deepcopy(loss)
    subclassed.__class__ = recording(type(loss), expected, called)
    outputs = []
    for one in (loss, subclassed):
        torch.manual_seed(0)
        outputs.append(one(batch.clone()))
    assert called == expected
    for key in set(outputs[0].keys()) - {"loss_alpha_prime"}:  # Alone, that one draws its own actions.
        if case.name != "CQLLoss" or key in ("loss_qvalue", "loss_cql"):
            assert_close(outputs[1][key], outputs[0][key])


def test_what_torchrl_calls_is_found():
    case = next(case for case in CASES if case.name == "CrossQLoss")
    twin = case.peer(peer, [module.double() for module in case.modules()])
    assert {"alpha_loss", "actor_loss", "qvalue_loss"} <= public_methods_called_by(twin, case.batch())


def test_dreamers_public_methods_are_called():
    parts, called, batch = toy.dreamer(), set(), toy.dreamer_batch()
    batch["collector", "mask"] = torch.arange(batch.shape[-1]).expand(batch.shape) < 2
    for kind, name, networks in (
        (objectives.DreamerModelLoss, "kl_loss", [parts.world_model]),
        (objectives.DreamerActorLoss, "lambda_target", [parts.actor, parts.critic, parts.env]),
    ):
        assert re.search(rf"self\.{name}\(", inspect.getsource(getattr(peer, kind.__name__).forward))
        totals = []
        for one in (kind(*networks), recording(kind, [name], called)(*networks)):
            if name == "kl_loss":
                one.set_keys(pixels="observation", reco_pixels="reco_observation")
                one.free_nats = 0
            torch.manual_seed(0)
            totals.append(one.total(one(batch)))
        assert_close(*totals)
    assert called == {"kl_loss", "lambda_target"}


@pytest.mark.parametrize("kind", [ClipPPOLoss, A2CLoss])
@pytest.mark.parametrize("estimated", [False, True])
def test_a_critics_loss_in_torchrls_style_gets_the_target_and_the_trunks_features(kind, estimated):
    class Cubic(kind):
        def loss_critic(self, tensordict):
            assert isinstance(tensordict, TensorDictBase)
            error = (head.module(tensordict["hidden"]) - tensordict["value_target"]).abs() ** 3
            return (error, None, None)[: 3 if kind is ClipPPOLoss else 2]

    trunk, head = (
        TensorDictModule(nn.Linear(3, n), [a], [b])
        for n, a, b in [(3, "observation", "hidden"), (1, "hidden", "state_value")]
    )
    both, batch = ActorValueOperator(trunk, toy.gaussian_actor(), head), toy.batch()
    loss = Cubic(both.get_policy_operator(), both.get_value_operator())
    done = peer.value.GAE(gamma=0.99, lmbda=0.95, value_network=both.get_value_operator())(batch.clone())
    expected = ((head.module(trunk.module(batch["observation"])) - done["value_target"]).abs() ** 3).mean()
    assert_close(loss(done.exclude("hidden") if estimated else batch)["loss_critic"], expected)


def test_an_entropy_bonus_and_a_temperature_loss_in_torchrls_style():
    class Spread(A2CLoss):
        def get_entropy_bonus(self, dist):
            return dist.scale.sum(-1, keepdim=True)

    class Doubled(CrossQLoss):
        def alpha_loss(self, log_prob):
            return 2 * super().alpha_loss(log_prob)

    actor, batch = toy.gaussian_actor(), toy.batch()
    assert_close(Spread(actor, toy.state_critic())(batch)["entropy"], actor(batch.clone())["scale"].sum(-1).mean())
    batch["collector", "mask"] = torch.arange(8) < 5
    out = Doubled(actor, toy.action_critic(), alpha_init=torch.e)(batch)
    assert_close(out["loss_alpha"], 2 * (out["entropy"] + 2))


def test_a_private_override_is_named_and_a_helper_of_ones_own_is_not():
    class Mixin:
        def _get_entropy(self, dist): ...

    class Private(Mixin, ClipPPOLoss):
        def _log_weight(self, tensordict): ...

    class Own(ClipPPOLoss):
        def _my_helper(self): ...

    networks = toy.gaussian_actor(), toy.state_critic()
    with pytest.raises(TypeError, match="overrides _get_entropy"):
        Private(*networks)
    Own(*networks)


def test_a_loss_method_of_ones_own_gets_the_modes():
    class Extra(ClipPPOLoss):
        def extra_loss(self, tensordict):
            return interaction_type()

    assert Extra(toy.gaussian_actor()).extra_loss(toy.batch()) is InteractionType.DETERMINISTIC


def test_an_estimators_value_estimate_and_forward_are_called():
    class Shifted(value.TD0Estimator):
        def value_estimate(self, tensordict, *args, **kwargs):
            return super().value_estimate(tensordict, *args, **kwargs) + 1

    class Negated(value.GAE):
        def forward(self, tensordict, **kwargs):
            out = super().forward(tensordict, **kwargs)
            return out.set("advantage", -out["advantage"])

    batch = toy.batch(discrete=True)
    richer = batch.clone().set(("next", "reward"), batch["next", "reward"] + 1)
    q, critic = toy.q_network(), toy.state_critic()
    assert_close(
        DQNLoss(q, delay_value=False).make_value_estimator(Shifted)(batch)["loss"],
        DQNLoss(q, delay_value=False)(richer)["loss"],
    )
    options = {"gamma": 0.9, "value_network": critic}
    assert_close(
        Shifted(**options)(batch.clone())["advantage"], peer.value.TD0Estimator(**options)(richer)["advantage"]
    )
    actor, batch = toy.gaussian_actor(), toy.batch()
    negated = A2CLoss(actor, critic).make_value_estimator(Negated)(batch)
    plain = A2CLoss(actor, critic)(batch)
    assert_close((negated["loss_objective"], negated["loss_critic"]), (-plain["loss_objective"], plain["loss_critic"]))


def test_an_override_sees_no_padding_and_its_priority_arrives():
    class ByHand(objectives.DDPGLoss):
        def loss_value(self, tensordict):
            assert tensordict["observation"].isfinite().all()
            return super().loss_value(tensordict)

    networks, batch = (toy.deterministic_actor(), toy.action_critic()), toy.batch()
    real = batch[:5].clone()
    expected = objectives.DDPGLoss(*networks, delay_value=False)(real)["loss_value"]
    batch["collector", "mask"], batch["observation"][5:] = torch.arange(8) < 5, torch.nan
    assert_close(
        (ByHand(*networks, delay_value=False)(batch)["loss_value"], batch["td_error"][:5]), (expected, real["td_error"])
    )


@pytest.mark.parametrize("way", ["private attribute", "default", "class attribute", "instance's default"])
def test_a_subclasss_own_estimator_is_used(way):
    class Private(DQNLoss):
        def make_value_estimator(self, value_type=None, **hyperparams):
            self._value_estimator = value.TD0Estimator(gamma=0.0, value_network=None)

    class Default(DQNLoss):
        def make_value_estimator(self, value_type=None, **hyperparams):
            return super().make_value_estimator(value_type, **{"gamma": 0.0, **hyperparams})

    class Declared(DQNLoss):
        gamma = 0.5

    kind = {"private attribute": Private, "default": Default, "class attribute": Declared}.get(way, DQNLoss)
    loss, batch = kind(toy.q_network(), delay_value=False), toy.batch(discrete=True)
    if way == "class attribute":
        assert loss.value_estimator.gamma == Declared.gamma == 0.5
        loss.gamma = 0.0
    elif way == "instance's default":
        loss.default_value_estimator, loss.gamma = objectives.ValueEstimators.TD1, 0.0
        assert type(loss.value_estimator) is value.TD1Estimator
    taken = loss.value_network(batch.clone())["action_value"].gather(-1, batch["action"][:, None])
    assert_close(loss(batch)["loss"], (taken - batch["next", "reward"]).square().mean())
    assert loss.gamma == 0


def test_a_subclass_keeps_its_own_gamma_out_keys_and_target_entropy():
    class Own(objectives.SACLoss):
        out_keys = property(lambda self: ["loss_alpha", "entropy"])
        target_entropy = property(lambda self: torch.tensor(-100.0))

    loss, batch = Own(toy.gaussian_actor(), toy.action_critic(), alpha_init=torch.e, delay_qvalue=False), toy.batch()
    loss.register_buffer("gamma", torch.tensor(0.5))
    assert loss.gamma == loss.state_dict()["gamma"] == 0.5
    tensors = {"_".join(key) if isinstance(key, tuple) else key: batch[key] for key in loss.in_keys}
    loss_alpha, entropy = loss(**tensors)
    assert_close(loss_alpha, entropy + 100)


def test_making_a_base_class_leaves_the_key_lists_of_all_others():
    critic = toy.state_critic()
    loss, estimator = DQNLoss(toy.q_network()), value.GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    assert objectives.LossModule().out_keys == ["loss"]
    assert "observation" in value.ValueEstimatorBase(value_network=critic).in_keys
    for module in (loss, estimator):
        assert ("next", "reward") in module.in_keys
    assert loss.out_keys == ["loss"]
    assert "advantage" in estimator.out_keys


def test_a_subclass_extends_in_keys_through_its_parents_property():
    class Own(DQNLoss):
        @DQNLoss.in_keys.getter
        def in_keys(self):
            return [*DQNLoss.in_keys.fget(self), "weight"]

    assert Own(toy.q_network()).in_keys == [*DQNLoss(toy.q_network()).in_keys, "weight"]


@pytest.mark.parametrize("kind", [value.GAE, value.TDLambdaEstimator])
def test_a_value_estimate_that_passes_through_changes_nothing(kind):
    class Through(kind):
        def value_estimate(self, tensordict, target_params=None, next_value=None):
            return super().value_estimate(tensordict, target_params, next_value)

    critic, q, batch = toy.state_critic(), toy.q_network(), toy.batch(discrete=True, size=(3, 5))
    found = [
        (
            one(gamma=0.9, lmbda=0.8, value_network=critic)(batch.permute(1, 0).clone(), time_dim=0)["value_target"],
            DQNLoss(q, delay_value=False).make_value_estimator(one)(batch.clone())["loss"],
        )
        for one in (kind, Through)
    ]
    assert_close(*found)
