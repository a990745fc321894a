"""Two real processes, on loopback: a compiled learner gives what an eager one gives, and the ranks stay equal."""

import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from cases import CASES
from peers import needs
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.testing import assert_close
from torchrl.modules import RunningValueNorm
from training.test_compiled import cloning
from training.test_loops import graph_of, sizes
from training.test_resets import LOSSES, collected
from training.test_varying_masks import BY_MASKS, masked
from training.twins import Twins
from training.two_ranks import collectives, launch, on_both_ranks, run_on_this_rank

import rlcore
from rlcore import toy
from rlcore.training.compiled import capture, inductor

BY_NAME = {case.name: case for case in CASES}
COMPILERS = inductor.compile_graph, inductor.compile_body


def twins_of(make, **options):
    return Twins(lambda: rlcore.distribute(make()), **options)


def run(twins, batch, steps=7):
    """Each rank draws batches of its own."""
    said = []
    for _ in range(steps):
        torch.manual_seed(1000 * dist.get_rank() + twins.turn + 500)
        said += twins.run(batch, steps=1)
    assert_close(*on_both_ranks(twins.compiled.loss.state_dict()), rtol=0, atol=0)
    return said


def check(make, batch, steps=7, **options):
    twins = twins_of(make, **options)
    assert not (said := run(twins, batch, steps)), said
    assert twins.counts["compiled"] >= 3, twins.counts
    return twins


def uneven(case):
    size = 6 + 2 * dist.get_rank()
    return lambda: case.batch((size,)).set(("collector", "mask"), torch.arange(size) < torch.randint(0, 7, ()))


def families():
    for name in ("ClipPPOLoss", "KLPENPPOLoss", "HAPPOLoss", "QMixerLoss", "SACLoss", "IQLLoss", "COMALoss"):
        check(BY_NAME[name].build, uneven(BY_NAME[name]), max_grad_norm=0.5)


def options():
    td3, mappo = BY_NAME["TD3Loss"], BY_NAME["MAPPOLoss"]
    check(td3.build, uneven(td3), 12, actor_delay=2)
    check(td3.build, uneven(td3), 12, accumulate=2)
    check(td3.build, uneven(td3), options=lambda loss: {"optimizer": torch.optim.SGD(loss.parameters(), 0.1)})
    check(lambda: mappo.build(value_norm=RunningValueNorm()), uneven(mappo))
    check(lambda: BY_MASKS["twins and targets"]().double(), masked)
    short, long = (
        sizes(graph_of(check(lambda: LOSSES["QMIX"]("cell").double(), partial(collected, "QMIX", "cell", (3, steps)))))
        for steps in (16, 20)
    )
    assert short == long, (short, long)


def few_collectives():
    """One to agree, one for the statistics and one for the gradient. MAPPO standardises its advantage before."""
    for name, most in (("QMixerLoss", 3), ("SACLoss", 4), ("ClipPPOLoss", 3), ("MAPPOLoss", 4)):
        case = BY_NAME[name]
        learner = check(case.build, uneven(case)).compiled
        with collectives(most):
            learner.step(uneven(case)())


def one_rank_takes_another_branch():
    def branching(m, x):
        return m.layer(x) if x.sum() > 0 else m.other(x)  # So a layer may be used on one rank alone.

    twins = twins_of(lambda: cloning(branching, other=nn.Linear(3, 2)), tolerance=1e-5)
    run(twins, toy.batch, 30)
    assert twins.counts["compiled"] >= 3 and twins.counts["recorded"] > 1


def one_rank_changes_its_batch_size():
    case = BY_NAME["DQNLoss"]
    twins = check(case.build, case.batch)
    before = twins.counts["compiled"]
    assert run(twins, lambda: case.batch((8 - 3 * dist.get_rank(),)), 5) == [] and run(twins, case.batch, 2) == []
    assert twins.counts["compiled"] >= before + 4


def one_rank_cannot_be_recorded():
    def by_numpy(m, x):
        return m.layer(torch.from_numpy(x.numpy()) if m.rank else x)

    twins = twins_of(lambda: cloning(by_numpy, rank=dist.get_rank()), tolerance=1e-5)
    (said,) = run(twins, toy.batch)
    assert ("Tensor.numpy" if dist.get_rank() else "another rank") in said and not twins.counts["compiled"]


def one_ranks_graph_fails():
    case = BY_NAME["SACLoss"]
    twins = check(case.build, case.batch)
    for situation in twins.compiled._compiled._situations.present.values() if dist.get_rank() else ():
        for graph in [graph for found in situation.graphs.values() for graph in found.values()]:
            graph.compiled = lambda *_: 1 / 0
    assert run(twins, case.batch) == [] and twins.counts["recorded"] == 2


def one_rank_has_a_bad_gradient():
    case = BY_NAME["DQNLoss"]

    def bad():
        batch = case.batch()
        batch["next", "reward"][0] = torch.nan if dist.get_rank() else 0
        return batch

    twins = check(case.build, case.batch, skip_non_finite=True)
    assert twins.step(bad())["skipped"]
    run(twins, case.batch, 2)
    with pytest.raises(rlcore.NonFiniteGradientError):
        check(case.build, case.batch).compiled.step(bad())


def a_hook_of_ddps_keeps_it_eager():
    twins = twins_of(BY_NAME["DQNLoss"].build)
    twins.compiled._update.call.register_comm_hook(None, allreduce_hook)
    (said,) = run(twins, BY_NAME["DQNLoss"].batch)
    assert "DDP has an option or a hook" in said


def with_inductor():
    inductor.compile_graph, inductor.compile_body = COMPILERS
    if not inductor.lacks_compiler():
        check(lambda: cloning(lambda m, x: m.layer(x)), toy.batch, tolerance=1e-5)


@needs("torch 2.13", "the compiled step")
def test_compiled_ranks():
    launch(__file__)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    capture._LONG = 10**6  # So that a longer batch's graph has the optimiser too.
    inductor.compile_graph = lambda graph, _: inductor.rewritten(graph)
    inductor.compile_body = lambda graph, _: lambda given: graph(*given)
    run_on_this_rank(
        families,
        options,
        few_collectives,
        one_rank_takes_another_branch,
        one_rank_changes_its_batch_size,
        one_rank_cannot_be_recorded,
        one_ranks_graph_fails,
        one_rank_has_a_bad_gradient,
        a_hook_of_ddps_keeps_it_eager,
        with_inductor,
    )
