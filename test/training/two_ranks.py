"""What the tests on two real processes share. Each test file is also the program that its ranks run."""

import contextlib
import copy
import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import FixedNoise, gradients, outputs
from torch.testing import assert_close

import rlcore


def launch(script):
    """Run a file on two ranks, on loopback."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    paths = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, script]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr[-6000:]


def run_on_this_rank(*checks):
    """Join the group, and call each function. A rank that is left waiting fails."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))
    for check in checks:
        torch.manual_seed(0)
        check()
        dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def collectives(most):
    """Count by the group's own sequence number, which also sees those that DDP makes in C++."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    yield
    count = dist.group.WORLD._get_sequence_number_for_group() - before
    assert count <= most, f"{count} collectives"


def own_rows(batch):
    """Rank 0 has the first row, and rank 1 the rest."""
    return (batch[1:] if dist.get_rank() else batch[:1]).clone()


def padded(batch, lengths=(7, 2, 4)):
    return batch.set(("collector", "mask"), torch.arange(batch.shape[1]) < torch.tensor(lengths)[: len(batch), None])


def on_both_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def compare(name, loss, batch, **options):
    """Hold outputs, gradients and state to one process's on the whole batch, and return the distributed loss."""
    whole = copy.deepcopy(loss)
    if dist.get_rank():  # Distributing must bring this rank into step.
        for key, tensor in loss.state_dict().items():
            tensor.mul_(1.1) if "network" in key and tensor.is_floating_point() else None
    with FixedNoise():
        expected = outputs(whole(batch.clone()))
    grads = gradients(whole, whole.total(expected))
    shared, mine = rlcore.distribute(loss, **options), own_rows(batch)
    with FixedNoise():
        out = outputs(shared(mine))
    shared.total(out).backward()

    def close(first, second, **tolerances):
        assert_close(first, second, **tolerances, msg=lambda text: f"{name}: {text}")

    found = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in loss.named_parameters()}
    close({key: found[key] for key in grads}, grads, rtol=1e-5, atol=1e-6)
    assert list(out.keys()) == list(expected.keys())
    assert all(type(x) is torch.Tensor for x in (*out.values(True, True), *loss.buffers()))
    for key, value in expected.items():
        if out[key].shape == value.shape:  # The others have a number for each step.
            close({key: out[key]}, {key: value})
    close(loss.total(out), whole.total(expected))
    close(loss.state_dict(), whole.state_dict())
    torch.manual_seed(1)  # The ranks have drawn different amounts.
    return shared


def assert_ranks_stay_equal(shared, batch, **options):
    learner = rlcore.Learner(shared, lr=0.01, **options)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        learner.step(batch)
    assert_close(*on_both_ranks(shared.module.state_dict()), rtol=0, atol=0)
    torch.manual_seed(0)
