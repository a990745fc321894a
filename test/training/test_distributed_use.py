"""Two real processes, on loopback: a user's own loss, DDP's options, and buffers."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from cases import CASES
from support import FixedNoise, gradients
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from torchrl.modules import NoisyLinear, RunningValueNorm
from training.two_ranks import (
    assert_ranks_stay_equal,
    collectives,
    compare,
    launch,
    on_both_ranks,
    own_rows,
    padded,
    run_on_this_rank,
)

import rlcore
from rlcore import objectives, toy

BY_NAME = {case.name: case for case in CASES}


class Own(rlcore.LossModule):
    """A user's loss, whose outputs are ``formula(loss, step, value)``."""

    def __init__(self, formula, network=None):
        super().__init__()
        self.model, self.formula = self.add_network("network", network or toy.state_critic()), formula
        self.add_coefficients(weight=1.0)
        self.double()

    def compute(self, step):
        return self.formula(self, step, self.model.run(step.now)["state_value"].squeeze(-1))


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def batch_of(lengths=(7, 2, 4)):
    return padded(BY_NAME["PPOLoss"].batch((3, 8)), lengths)


def squares(loss, step, x):
    return {"loss": step.reduce(x.square())}


def arithmetic(loss, step, x):
    total, shift = 0, torch.tensor(2.0)
    for power in (1, 2, 3):
        total += step.reduce(x**power) / 9 + shift
        shift -= 2  # The sum above must not see this.
    both = torch.stack([step.mean(x), step.sum(x.exp()).log()])
    both[0] *= 3
    loss.adapt(weight=loss.weight * step.max(x.abs()))
    ratio = step.mean(x.abs()) / step.max(x).abs().clamp_min(0.1)
    return {"loss": Doubled.apply(total).tanh() + both.sum() + ratio, "weight": loss.weight, "n": step.count(x)[None]}


def on_the_host(loss, step, x):
    mean = step.mean(x.detach())
    numbers = [float(mean), mean.tolist(), float(mean.numpy()), float(f"{mean:.17f}"), float(copy.deepcopy(mean))]
    loss.kept = pickle.loads(pickle.dumps(mean)).item()
    return {"loss": step.reduce(x * sum(numbers) * loss.kept) if mean < 1e9 else mean, "mean": mean.unsqueeze_(0)}


def logs_on_one_rank(loss, step, x):
    first = step.reduce(x.square())
    if dist.get_rank() == 0:
        assert "tensor(" in repr(first)
    return {"loss": first + step.reduce(x)}


def scaled_by_the_max(loss, step, x):
    return {"loss": step.reduce((x / step.max(x.abs())).square()), "mean": step.mean(x).detach()}


def centred(loss, step, x):
    return {"loss": step.reduce((x - step.mean(x)).exp() * step.now["action"][..., 0])}


def centred_by_column(loss, step, x):
    return {"loss": step.reduce((x - step.mean(x, [0])).exp() * step.now["action"][..., 0])}


def standardised(loss, step, x):
    return {"loss": step.reduce(step.standardize(x, 1e-6).exp() * step.now["action"][..., 0])}


def long_rows(loss, step, x):
    rows = step.gather(x.detach().repeat(1, 1000))
    return {"loss": step.reduce(x * rows.std())}


def contrastive(loss, step, x):
    rows = step.gather(step.keep(x - step.mean(x)))
    return {"loss": step.reduce((x[..., None] * rows.flatten()).logsumexp(-1))}


def shares_of_flags(loss, step, x):
    flag = step.now["action"][..., 0] > 0
    return {**squares(loss, step, x), "flag": step.mean(flag), "count": step.mean(flag.long())}


def centred_by_a_term(loss, step, x):
    return {"loss": step.reduce((x - step.reduce(x)).exp() * step.now["action"][..., 0])}


def a_users_loss():
    outputs_only = (squares, arithmetic, on_the_host, logs_on_one_rank, scaled_by_the_max, shares_of_flags)
    for formula in (*outputs_only, centred, centred_by_column, centred_by_a_term, standardised, contrastive):
        compare(formula.__name__, Own(formula), batch_of())
    compare("long rows", Own(long_rows), batch_of((8, 8, 8)))


def other_ways_to_call():
    case, batch = BY_NAME["ClipPPOLoss"], batch_of()
    loss = case.build(normalize_advantage=True, entropy_bonus=False)
    whole, shared = copy.deepcopy(loss), rlcore.distribute(loss)
    expected = whole(batch.clone()).detach()
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        for called in (shared, loss):
            with mode():
                assert_close(called(own_rows(batch)).detach().to_dict(), expected.to_dict())
    estimated = whole.value_estimator(batch.clone())
    explained = shared.loss_critic(own_rows(estimated))[2]
    assert type(explained) is torch.Tensor
    assert_close(explained, whole.loss_critic(estimated)[2])
    out = shared(own_rows(batch))
    if dist.get_rank() == 0:
        with collectives(0):
            gradients(loss, out["loss_critic"])
    shared.clip_epsilon = 0.125
    assert shared.module.clip_epsilon == 0.125


def compiled():
    batch = padded(BY_NAME["MAPPOLoss"].batch((3, 8)))
    loss = BY_NAME["MAPPOLoss"].build(value_norm=RunningValueNorm(), entropy_bonus=False)
    whole, shared = copy.deepcopy(loss), torch.compile(rlcore.distribute(loss), backend="aot_eager")
    for _ in range(2):
        expected = whole(batch.clone())
        loss.zero_grad()
        out = shared(own_rows(batch))
        loss.total(out).backward()
        assert_close(out.detach().to_dict(), expected.detach().to_dict())
        assert_close({key: p.grad for key, p in loss.named_parameters()}, gradients(whole, whole.total(expected)))


def ddps_options():
    same = {"find_unused_parameters": False, "forward_sync_buffers": False, "process_group": dist.group.WORLD}
    compare("no buckets", Own(squares), batch_of(), **same)
    for options in ({"bucket_cap_mb": 1}, {"gradient_as_bucket_view": True}, {"static_graph": True}):
        shared = compare(str(options), Own(squares), batch_of(), **options)
        assert_ranks_stay_equal(shared, own_rows(batch_of()))
    shared, calls = rlcore.distribute(Own(squares)), []
    shared.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket))
    assert_ranks_stay_equal(shared, own_rows(batch_of()))
    assert calls


def accumulating():
    def formula(loss, step, x):
        return {"loss": step.reduce(x.square()) + (loss.rare.sum() if loss.is_rare else 0)}

    loss, batches = Own(formula), [batch_of(), batch_of((1, 8, 8))]
    loss.is_rare = False
    loss.idle, loss.rare = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    whole, shared = copy.deepcopy(loss), rlcore.distribute(loss)
    with shared.no_sync(), collectives(1):
        shared(own_rows(batches[0]))["loss"].backward()
    loss.is_rare = bool(dist.get_rank())
    shared(own_rows(batches[1]))["loss"].backward()
    (whole(batches[0])["loss"] + whole(batches[1])["loss"] + whole.rare.sum() / 2).backward()
    assert loss.idle.grad is None
    assert_close(*[{key: p.grad for key, p in one.named_parameters()} for one in (loss, whole)])


def learners_options():
    case = BY_NAME["MAPPOLoss"]
    batch = own_rows(toy.batch("agents", size=(3, 8)))
    for options in ({"autocast": torch.bfloat16}, {"accumulate": 3}, {"skip_non_finite": True}):
        shared = rlcore.distribute(case.build(value_norm=RunningValueNorm()).float())
        assert_ranks_stay_equal(shared, batch, **options)


def sparse_gradients():
    network = TensorDictModule(nn.Embedding(5, 1, sparse=True), ["index"], ["state_value"])
    loss, batch = Own(squares, network), batch_of().set("index", torch.randint(5, (3, 8)))
    whole = copy.deepcopy(loss)
    whole(batch)["loss"].backward()
    shared = rlcore.distribute(loss)
    shared(own_rows(batch))["loss"].backward()
    assert network.module.weight.grad.is_sparse
    assert_close(*[one.network.module.weight.grad.to_dense() for one in (loss, whole)])


def normalising(network):
    return TensorDictSequential(TensorDictModule(nn.BatchNorm1d(3), ["observation"], ["observation"]), network)


def batch_norm():
    for lengths in ((7, 2), (7, 0), (0, 5), (1, 5), (0, 0)):
        loss, batch = Own(squares, normalising(toy.state_critic())), padded(batch_of()[:2], lengths)
        mine, whole = own_rows(batch)[0], copy.deepcopy(loss)
        whole(batch[1] if lengths[0] == 1 else batch.reshape(-1))  # One row gives no statistics.
        shared = rlcore.distribute(loss)
        shared(mine)["loss"].backward()
        found, expected = (dict(one.network[0].module.named_buffers()) for one in (loss, whole))
        if min(lengths) > 1:  # Each rank normalises its own rows, so the spread between the ranks is not in it.
            del found["running_var"], expected["running_var"]
        assert_close(found, expected)
        assert_ranks_stay_equal(shared, mine)
    loss = objectives.TD3Loss(toy.deterministic_actor(), normalising(toy.action_critic()), bounds=(-1, 1))
    assert_ranks_stay_equal(rlcore.distribute(loss), toy.batch(size=(2, 8))[dist.get_rank()], actor_delay=2)


class Remembers(nn.Module):
    """Scales by noise that it draws, and keeps a mean that its output does not depend on."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(3))
        self.register_buffer("noise", torch.zeros(3))
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean.copy_(x.flatten(0, -2).mean(0))
        return x * (self.weight * self.noise.normal_())


def other_buffers():
    layer, noisy, batch = Remembers(), NoisyLinear(3, 1), toy.batch(size=(3, 8)).double()
    network = TensorDictModule(nn.Sequential(layer, noisy), ["observation"], ["state_value"])
    loss = Own(lambda loss, step, x: squares(loss, step, loss.head(x.reshape(-1, 1)).view_as(x) + x), network)
    loss.head = nn.BatchNorm1d(1).double()
    alone, shared = copy.deepcopy(loss), rlcore.distribute(loss)
    for _ in range(2):  # The first call probes.
        for one in (alone, shared):
            torch.manual_seed(dist.get_rank())
            one.network.module[1].reset_noise()
            one.zero_grad()
            one(own_rows(batch))["loss"].backward()
        assert_close(layer.mean, batch["observation"].mean((0, 1)))
        assert_close(noisy.weight_epsilon, alone.network.module[1].weight_epsilon)
        assert_close(*on_both_ranks(loss.head.state_dict()), rtol=0, atol=0)
        first, second = on_both_ranks(alone.network.module[0].weight.grad)
        assert_close(layer.weight.grad, (first + 2 * second) / 3)


def a_delayed_term_with_a_parameter_of_its_own():
    def formula(loss, step, x):
        return {**squares(loss, step, x), "loss_actor": step.reduce((loss.gain * step.now["action"]).exp().sum(-1))}

    for options in ({}, {"bucket_cap_mb": 1}):
        loss, batch = Own(formula), batch_of()
        loss.gain = nn.Parameter(torch.ones(2, dtype=torch.float64))
        whole = copy.deepcopy(loss)
        for one, rows in ((whole, batch), (rlcore.distribute(loss, **options), own_rows(batch))):
            learner = rlcore.Learner(one, lr=0.01, actor_delay=2)
            for _ in range(3):
                learner.step(rows)
        assert_close(loss.state_dict(), whole.state_dict())


def accumulating_in_views_of_buckets():
    loss, batches = Own(squares), [batch_of(), batch_of((1, 8, 8))]
    whole = copy.deepcopy(loss)
    for one, rows in ((whole, copy.copy), (rlcore.distribute(loss, gradient_as_bucket_view=True), own_rows)):
        learner = rlcore.Learner(one, lr=0.01, accumulate=2)
        for batch in batches * 2:
            learner.step(rows(batch))
    assert_close(loss.state_dict(), whole.state_dict())


def a_term_alone():
    loss, batch = BY_NAME["SACLoss"].build(), batch_of()
    whole, shared = copy.deepcopy(loss), rlcore.distribute(loss)
    with FixedNoise():
        whole.actor_loss(batch)[0].backward()
        shared.actor_loss(own_rows(batch))[0].backward()
    assert_close(*[{key: p.grad for key, p in one.named_parameters()} for one in (loss, whole)])


def assert_all_raise(call, loss, message):
    before = copy.deepcopy(loss.state_dict())
    with pytest.raises(ValueError, match=message):
        call()
    assert_close(loss.state_dict(), before, rtol=0, atol=0)


def fitting():
    loss, batch, rank = BY_NAME["DDPGLoss"].build(), BY_NAME["DDPGLoss"].batch(), dist.get_rank()
    learner = rlcore.Learner(rlcore.distribute(loss))
    assert_all_raise(lambda: learner.fit(batch[4 * rank :], minibatch_size=4), loss, r"updates: \[2, 1\]")
    learner.fit(batch[4 * rank :], epochs=2, minibatch_size=4 - 2 * rank)
    assert_close(*on_both_ranks(loss.state_dict()), rtol=0, atol=0)


def what_would_not_be_averaged():
    loss = Own(squares)
    learner, shared = rlcore.Learner(loss), rlcore.distribute(loss)
    assert_all_raise(lambda: learner.step(batch_of()), loss, "what distribute returns")
    loss.late = nn.Parameter(torch.ones(1))
    assert_all_raise(lambda: shared(batch_of()), loss, "late was added or unfrozen")
    with pytest.raises(RuntimeError, match="join is not supported"):
        shared.join()
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    assert_all_raise(lambda: rlcore.distribute(loss, process_group=alone), loss, "span all ranks")


class Normaliser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("floor", torch.full((3,), -torch.inf))

    def forward(self, x):
        return x - self.mean


def a_normaliser_that_moves_during_collection():
    normaliser = Normaliser()
    critic = TensorDictSequential(TensorDictModule(normaliser, ["observation"], ["observation"]), toy.q_network())
    loss = objectives.DQNLoss(critic, action_space="categorical")
    learner = rlcore.Learner(rlcore.distribute(loss))
    normaliser.mean.fill_(10 * dist.get_rank() + 1)
    learner.step(toy.batch(discrete=True))
    assert normaliser.mean.tolist() == [6] * 3 and normaliser.floor.isneginf().all()
    assert_close(*on_both_ranks(loss.state_dict()), rtol=0, atol=0)


def a_refused_gradient():
    loss, batch = BY_NAME["MAPPOLoss"].build(value_norm=RunningValueNorm()), BY_NAME["MAPPOLoss"].batch()
    learner = rlcore.Learner(rlcore.distribute(loss))
    if dist.get_rank():
        batch["next", "agents", "reward"][2] = torch.nan
    assert_all_raise(lambda: learner.step(batch), loss, "is not finite")


def test_two_ranks_in_a_users_program():
    launch(__file__)


if __name__ == "__main__":
    run_on_this_rank(
        a_users_loss,
        other_ways_to_call,
        ddps_options,
        accumulating,
        learners_options,
        sparse_gradients,
        batch_norm,
        other_buffers,
        a_delayed_term_with_a_parameter_of_its_own,
        accumulating_in_views_of_buckets,
        a_term_alone,
        fitting,
        what_would_not_be_averaged,
        a_normaliser_that_moves_during_collection,
        a_refused_gradient,
        compiled,
    )
