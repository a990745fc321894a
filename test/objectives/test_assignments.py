"""An assignment takes effect or is refused, and a value that was read before keeps its number."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.data import Bounded

import rlcore
from rlcore import Learner, toy
from rlcore import objectives as O

pytestmark = pytest.mark.filterwarnings("ignore:.*no updater")


def ppo(kind=O.ClipPPOLoss, **options):
    return kind(toy.gaussian_actor(), toy.state_critic(), **options)


@pytest.mark.parametrize("name", ["clip_epsilon", "entropy_coeff", "gamma", "weight"])
def test_annealing_from_a_value_that_was_read_before(name):
    loss = ppo()
    weights = O.CombinedLoss({"ppo": loss}).weights
    read, write = lambda: getattr(loss, name), lambda value: setattr(loss, name, value)
    if name == "weight":
        read, write = lambda: weights["ppo"], lambda value: weights.__setitem__("ppo", value)
    first, number = read(), float(read())
    for t in range(51):
        write(first * (1 - t / 100))
    assert (float(first), float(read())) == (number, number / 2)


def test_a_coefficient_is_live_and_stays_in_its_memory():
    loss = ppo()
    place = loss.clip_epsilon.data_ptr()
    loss.clip_epsilon = 0.3
    loss.clip_epsilon.copy_(torch.tensor(0.5))
    assert (float(loss.state_dict()["clip_epsilon"]), loss.clip_epsilon.data_ptr()) == (0.5, place)


class Replay(TorchDispatchMode):
    """Repeats the same operators on the same memory, as a CUDA graph does."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        self.calls.append((operator, args, kwargs or {}, operator(*args, **(kwargs or {}))))
        return self.calls[-1][-1]

    @torch.no_grad()
    def __call__(self):
        for operator, args, kwargs, results in self.calls:
            for old, new in zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and not (operator.is_view or old is new):
                    old.data.copy_(new)


def test_the_kl_coefficient_goes_on_moving_under_a_replay():
    loss = ppo(O.KLPENPPOLoss)
    batch = loss.value_estimator(loss.actor_network(toy.batch())).detach()
    with Replay() as replay:
        loss.total(loss(batch))
    replay(), replay()
    assert float(loss.beta) == 0.125


def test_td_mpc2s_scale_goes_on_moving_under_a_replay():
    from rlcore.objectives.world_models.running_scale import RunningScale

    scale, values = RunningScale(ppo(), 0.5), torch.arange(101.0)
    with Replay() as replay:
        scale(values, update=True)
    replay()
    assert float(scale.value) == 0.25 * 1 + 0.75 * 90


def test_a_backward_pass_sees_the_number_from_before_adapt():
    class Shrinking(rlcore.LossModule):
        def __init__(self):
            super().__init__()
            self.x = nn.Parameter(torch.ones((), dtype=torch.float64))
            self.add_coefficients(weight=2.0)

        def compute(self, step):
            term = self.weight * self.x
            self.adapt(weight=self.weight / 2)
            return {"loss": term}

    loss = Shrinking()
    place = loss.weight.data_ptr()
    loss(toy.batch())["loss"].backward()
    assert (float(loss.x.grad), float(loss.weight), loss.weight.data_ptr()) == (2, 1, place)


@pytest.mark.parametrize(("lr", "expected"), [(0.0, 0.5), (0.1, 2.0)])
def test_one_fit_adapts_the_kl_coefficient_once_to_the_policy_that_it_ends_with(lr, expected):
    loss = ppo(O.KLPENPPOLoss)
    batch = loss.value_estimator(loss.actor_network(toy.batch())).detach()
    Learner(loss, lr=lr).fit(batch, epochs=1 if lr else 10, minibatch_size=None if lr else 2)
    assert float(loss.beta) == expected


def sac(**options):
    return O.SACLoss(toy.gaussian_actor(), toy.action_critic(), **options)


@pytest.mark.parametrize(
    ("make", "name", "advice"),
    [
        (ppo, "clip_eps", "clip_epsilon"),
        (ppo, "entropy_cof", "entropy_coeff"),
        (ppo, "gama", "gamma"),
        (sac, "min_alpha", "min_log_alpha"),
        (lambda: O.CombinedLoss({"sac": sac()}), "gamma", "loss.name"),
        (lambda: Learner(ppo()), "learning_rate", "lr"),
    ],
)
def test_an_assignment_that_would_have_no_effect_is_refused(make, name, advice):
    with pytest.raises(AttributeError, match=advice):
        setattr(make(), name, 0.05)


def test_attributes_of_the_users_own_are_kept():
    loss = ppo()
    loss.clip_epsilon_start = loss.initial_entropy_coeff = loss.updates = 1
    assert loss.clip_epsilon_start == 1


def moves(learner, module):
    before = copy.deepcopy(list(module.parameters()))
    learner.step(toy.batch())
    return not all(map(torch.equal, before, module.parameters()))


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_a_learners_rate(own_optimizer):
    loss = ppo()
    learner = Learner(loss, torch.optim.SGD(loss.parameters(), torch.tensor(0.25))) if own_optimizer else Learner(loss)
    learner.lr = 0.0
    assert learner.lr == 0 and not moves(learner, loss)
    learner.lr = 0.5
    assert learner.lr == 0.5 and moves(learner, loss)


def test_the_rate_of_one_part():
    learner = Learner(ppo(), lr={"actor": 0.1, "default": 0.2})
    learner.lr = {"actor": 0.0}
    assert learner.lr == {"actor": 0.0, "default": 0.2} and not moves(learner, learner.loss.actor_network)
    with pytest.raises(ValueError, match="actor"):
        learner.lr = {"actr": 0.1}


@pytest.mark.parametrize("way", ["tau", "a later updater"])
def test_the_updater_that_a_learner_steps(way):
    loss = sac()
    learner = Learner(loss, lr=0.1)
    learner.step(toy.batch())
    setattr(learner.target_updater, "tau", 1.0) if way == "tau" else O.SoftUpdate(loss, tau=1.0)
    learner.step(toy.batch())
    assert_close(loss.target_qvalue_network[0].state_dict(), loss.qvalue_network.state_dict())


def test_an_automatic_target_entropy_that_is_changed_in_place():
    loss, batch, results = sac(action_spec=Bounded(-1, 1, (2,))), toy.batch(), []
    given, restored = copy.deepcopy(loss), copy.deepcopy(loss)
    given.target_entropy = 5.0
    loss.target_entropy.fill_(5.0)
    restored.load_state_dict(copy.deepcopy(loss).state_dict())
    for one in (given, loss, restored):
        torch.manual_seed(0)
        results.append(torch.autograd.grad(one(batch)["loss_alpha"], one.log_alpha))
    assert_close(results[1:], results[:1] * 2)


@pytest.mark.parametrize("late", [False, True])
def test_a_parameter_as_a_coefficient_is_trained(late):
    loss, weight = ppo(), nn.Parameter(torch.tensor(0.5))
    learner = Learner(loss) if late else None
    loss.entropy_coeff = weight
    (learner or Learner(loss)).step(toy.batch())
    assert loss.entropy_coeff is weight and weight.item() != 0.5


def test_a2c_takes_up_an_entropy_coefficient_that_was_zero():
    loss = ppo(O.A2CLoss, entropy_coeff=0)
    loss.entropy_coeff = 0.1
    out = loss(toy.batch())
    assert_close(out["loss_entropy"], -0.1 * out["entropy"])


@pytest.mark.parametrize("argument", ["step", "batch"])
def test_an_override_with_no_mark_runs_once(argument):
    def with_step(self, step):
        self.policy_noise = self.policy_noise / 2
        return step.reduce(self.actor.run(step.now)["action"].sum(-1)), {}

    method = with_step if argument == "step" else lambda self, batch: with_step(self, batch)
    loss = type("Own", (O.TD3Loss,), {"actor_loss": method})(
        toy.deterministic_actor(), toy.action_critic(), bounds=(-1, 1)
    )
    with contextlib.nullcontext() if argument == "step" else pytest.raises(TypeError, match="@rlcore.term"):
        loss(toy.batch())
    assert float(loss.policy_noise) == 0.1


def test_assigning_an_estimator_goes_through_a_subclasss_own_method():
    class Own(O.ClipPPOLoss):
        def make_value_estimator(self, value_type=None, **options):
            return super().make_value_estimator(value_type, gamma=0.5, **options)

    loss = ppo(Own)
    loss.value_estimator = "td0"
    assert (type(loss.value_estimator).__name__, float(loss.gamma)) == ("TD0Estimator", 0.5)


@pytest.mark.parametrize("method", ["_log_weight", "forward"])
def test_torchrls_log_weight_is_refused_with_the_new_name(method):
    kind = type("Own", (O.ClipPPOLoss,), {method: lambda self, batch: self._log_weight(batch)})
    with pytest.raises(TypeError, match="log_ratio_of"):
        ppo(kind)(toy.batch())


def with_further_output(name, make):
    class Own(O.BCLoss):
        def compute(self, step):
            return {**super().compute(step), name: make(self.actor.run(step.now)["action"].square().sum(-1))}

    return Own(toy.deterministic_actor())


def test_an_output_with_a_gradient_that_is_no_term_is_refused():
    with pytest.raises(ValueError, match="penalty has a gradient.*'loss_'"):
        Learner(with_further_output("penalty", torch.mean)).step(toy.batch())


def test_a_term_for_each_step_leaves_padding_out():
    loss, batch = with_further_output("loss_penalty", lambda x: x), toy.batch()
    padded = batch.clone().set(("collector", "mask"), torch.arange(8) < 5)
    assert_close(loss.total(loss(padded)), loss.total(loss(batch[:5])))
    with pytest.raises(ValueError, match="step.reduce"):
        with_further_output("loss_penalty", lambda x: x[:3])(padded)


def test_a_term_that_nothing_calls_is_refused():
    class Own(O.BCLoss):
        @rlcore.term
        def penalty(self, step):
            return step.reduce(self.actor.run(step.now)["action"].square().sum(-1))

    with pytest.raises(TypeError, match="nothing calls the term penalty"):
        Learner(Own(toy.deterministic_actor()))
