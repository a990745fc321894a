"""A target or a twin is a replica. Nothing of the user's module is written, whoever looks and whenever."""

import sys
import threading

import pytest
import torch
from networks import zoo
from networks.test_targets import assert_bootstraps_from, disturb, dqn
from tensordict.nn import TensorDictModule as Module
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchrl import modules as rl

from rlcore import Learner, toy
from rlcore import objectives as O

Q = "state_action_value"


def td3(body, **options):
    joined = zoo.Net(lambda m, *xs: m.body(torch.cat(xs, -1)), body=body)
    loss = O.TD3Loss(
        toy.deterministic_actor(), Module(joined, ["observation", "action"], [Q]), bounds=(-1, 1), **options
    )
    O.SoftUpdate(loss, tau=0.1)
    return loss


@pytest.mark.parametrize("kept", ["attribute", "dict", "list"])
def test_what_a_target_caches_does_not_reach_the_network(kept):
    def cached(m, x):
        made = m.layer.weight.detach() * 2
        {
            "attribute": lambda: setattr(m, "made", made),
            "dict": lambda: m.table.update(made=made),
            "list": lambda: m.log.append(made),
        }[kept]()
        return m.layer(x)

    body = zoo.Net(cached, layer=nn.Linear(3, 4), table={}, log=[])
    loss = dqn(body)
    O.HardUpdate(loss), disturb(body), loss(zoo.episodes(discrete=True))
    left = [*body.table.values(), *body.log, *([body.made] if kept == "attribute" else [])]
    assert_close(left, [body.layer.weight * 2])


def test_a_result_with_a_graph_that_the_network_keeps_between_calls_is_refused():
    def cached(m, x):
        m.made = m.layer.weight * 2 if m.made is None else m.made
        return x @ m.made.T

    body = zoo.Net(cached, layer=nn.Linear(3, 4), made=None)
    loss = dqn(body)
    O.HardUpdate(loss)
    with pytest.raises(ValueError, match="layer.weight' through"):
        loss(zoo.episodes(discrete=True))


def test_a_weight_that_a_hook_holds_is_refused_when_the_hook_comes_later():
    body = zoo.Net(lambda m, x: m.layer(x), layer=nn.Linear(3, 4))
    loss, bias = dqn(body), body.layer.bias
    O.HardUpdate(loss), loss(zoo.episodes(discrete=True))
    body.register_forward_hook(lambda *call: call[2] + bias)
    with pytest.raises(ValueError, match="layer.bias' through"):
        loss(zoo.episodes(discrete=True))


def test_a_stage_that_holds_a_layer_of_another_stage():
    def make():
        first = nn.Linear(3, 3)
        second = zoo.Net(lambda m, x: m.head(m.borrowed[0](x)), head=nn.Linear(3, 4), borrowed=[first])
        return nn.Sequential(first, second).double()

    body, old = make(), make()
    old.load_state_dict(body.state_dict())
    loss = dqn(body)
    O.HardUpdate(loss), disturb(body)
    assert_bootstraps_from(loss, body, old)


def test_a_closure_over_the_module_inside_a_checkpoint_is_refused():
    body = zoo.Net(lambda m, x: checkpoint(m.f, x, use_reentrant=False), layer=nn.Linear(5, 1))
    body.f = lambda x: body.layer(x).tanh()
    with pytest.raises(ValueError, match="activation checkpoint"):
        td3(body)(toy.batch())


@pytest.fixture
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def beside(work, other, rounds=40):
    """Do the work several times, while another thread does ``other`` again and again."""
    stop, errors = threading.Event(), []

    def loop():
        try:
            while not stop.is_set():
                other()
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        for _ in range(rounds):
            work()
    finally:
        stop.set(), thread.join()
    assert not errors, errors


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.usefixtures("switching_often")
def test_a_thread_that_acts_with_a_teams_network_while_the_loss_runs(shared):
    team = rl.MultiAgentMLP(3, 4, 2, centralized=False, share_params=shared, num_cells=[8], activation_class=nn.ELU)
    values, batch = ("agents", "action_value"), toy.batch("agents", discrete=True)
    loss = O.DQNLoss(Module(team, [("agents", "observation")], [values]), action_space="categorical")
    loss.set_group("agents"), O.HardUpdate(loss), disturb(team)
    observed = batch["agents", "observation"]
    acted, expected = team(observed), loss(batch)["loss"]
    beside(lambda: assert_close(loss(batch)["loss"], expected), lambda: assert_close(team(observed), acted))
    assert_close(team(observed), acted)


@pytest.mark.usefixtures("switching_often")
def test_two_threads_train_two_losses_on_one_critic():
    first, batch = td3(nn.Sequential(nn.Linear(5, 4), nn.ELU(), nn.Linear(4, 1)), policy_noise=0), toy.batch()
    second = O.DDPGLoss(toy.deterministic_actor(), first.qvalue_network)
    O.SoftUpdate(second, tau=0.1), disturb(first.qvalue_network)

    def checker(loss):
        def slopes():
            return torch.autograd.grad(loss.total(loss(batch.clone())), list(first.qvalue_network.parameters()))

        expected = slopes()
        return lambda: assert_close(slopes(), expected)

    beside(checker(first), checker(second))


@pytest.mark.parametrize("name", ["layer norm", "closure", "agents", "weight norm by hook"])
def test_an_interrupt_at_any_line_of_a_targets_call_leaves_the_networks_own_weights(name):
    body, batch = zoo.KINDS[name].make(3), zoo.episodes(discrete=True)
    loss = dqn(body)
    O.HardUpdate(loss), disturb(body), loss(batch)
    expected, frame = body(batch["observation"]), loss.read_batch(batch).next

    def interrupted_after(lines):
        def trace(frame, event, _):
            nonlocal lines
            lines -= event == "line" and "contextlib" not in frame.f_code.co_filename
            if lines < 0:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            loss.critic.target(frame)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)

    lines = 0
    while lines < 1500 and name != "agents" or not lines:
        if not interrupted_after(lines):
            break
        assert_close(body(batch["observation"]), expected)
        lines += 3
    assert lines


@pytest.mark.parametrize("normalise", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_the_twin_of_a_spectrally_normalised_critic_has_norm_one(normalise):
    layer = normalise(nn.Linear(5, 16), n_power_iterations=50)
    layer(torch.ones(5))
    loss = td3(nn.Sequential(layer, nn.Linear(16, 1)).eval())
    for holder in (loss.qvalue_network_others[0], loss.target_qvalue_network[1]):
        twin = holder.module.body[0]
        weight = (twin(torch.eye(5)) - twin(torch.zeros(5))).T
        assert not torch.allclose(weight, layer.weight, atol=1e-3)
        assert_close(torch.linalg.matrix_norm(weight, 2), torch.tensor(1.0), rtol=1e-3, atol=0)


def test_the_twin_of_an_orthogonal_layer_is_orthogonal():
    loss = td3(nn.Sequential(parametrizations.orthogonal(nn.Linear(5, 3)), nn.Linear(3, 1)))
    weight = loss.qvalue_network_others[0].module.body[0].weight
    assert_close(weight @ weight.T, torch.eye(3))


@pytest.mark.parametrize("look", [lambda loss: loss, lambda loss: loss.qvalue_network_others[0]])
def test_unfreezing_a_critic_reaches_its_twin_at_once_and_they_differ(look):
    loss = td3(rl.MLP(5, 1, num_cells=[4]).requires_grad_(False))
    loss.qvalue_network.requires_grad_(True)
    assert all(p.requires_grad for p in look(loss).parameters())
    assert not torch.allclose(*Learner(loss).loss(toy.batch())["pred_value"])


def test_one_module_twice_is_no_ensemble():
    critic = toy.action_critic()
    with pytest.raises(ValueError, match="same module twice"):
        O.TD3Loss(toy.deterministic_actor(), [critic, critic], bounds=(-1, 1))
