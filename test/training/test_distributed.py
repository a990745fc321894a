"""Two real processes, on loopback."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from cases import CASES
from support import FixedNoise, evaluate, outputs
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close
from torchrl.modules import RunningValueNorm

import rlcore
from rlcore import objectives, toy


def compare(name, loss, batch):
    """Each rank has one row of the batch. Rank 0's has 7 real steps and rank 1's has 2."""
    batch["collector", "mask"] = torch.arange(8) < torch.tensor([[7], [2]])
    whole = copy.deepcopy(loss)
    if dist.get_rank():  # Distributing must bring this rank into step.
        for key, tensor in loss.state_dict().items():
            tensor.mul_(1.1) if "network" in key and tensor.is_floating_point() else None
    numbers, grads = evaluate(whole, batch)
    shared, mine = rlcore.distribute(loss), batch[dist.get_rank()][None].clone()
    with FixedNoise():
        out = outputs(shared(mine))
    shared.total(out).backward()
    found = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in loss.named_parameters()}
    assert_close(found, grads, rtol=1e-5, atol=1e-6, msg=lambda text: f"{name}: {text}")
    assert_close(loss.total(out).detach(), loss.total(numbers), msg=lambda text: f"{name}: {text}")
    assert_close(loss.state_dict(), whole.state_dict(), msg=lambda text: f"{name}: {text}")
    assert_ranks_stay_equal(shared, mine)


def assert_ranks_stay_equal(shared, batch, **options):
    learner = rlcore.Learner(shared, lr=0.01, **options)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        learner.step(batch)
    states = [None, None]
    dist.all_gather_object(states, shared.module.state_dict())
    assert_close(*states, rtol=0, atol=0)
    torch.manual_seed(0)


def main():
    torch.set_num_threads(1), torch.manual_seed(0)
    dist.init_process_group("gloo")
    for case in CASES:
        batch = case.batch((2, 8))
        compare(case.name, case.build(), batch.set("priority_weight", torch.rand(2, 8)))
    mappo = next(case for case in CASES if case.name == "MAPPOLoss")
    loss = mappo.build(value_norm=RunningValueNorm(), normalize_advantage=False, advantage_norm=RunningValueNorm())
    compare(
        "normalisers",
        rlcore.CombinedLoss({"only": loss.make_value_estimator(average_gae=True)}),
        mappo.batch((2, 8)),
    )
    parts = toy.dreamer()
    model = objectives.DreamerModelLoss(parts.world_model, delayed_clamp=True, free_nats=0.01)
    model.set_keys(pixels="observation", reco_pixels="reco_observation")
    actor = objectives.DreamerActorLoss(parts.actor, parts.critic, parts.env, imagination_horizon=2)
    for loss in (model, actor, objectives.DreamerValueLoss(parts.critic)):
        loss.zero_grad()
        compare(type(loss).__name__, loss, toy.dreamer_batch((2, 8)).set("lambda_target", torch.randn(2, 8, 1)))

    critic = TensorDictSequential(
        TensorDictModule(torch.nn.BatchNorm1d(3), ["observation"], ["observation"]), toy.action_critic()
    )
    shared = rlcore.distribute(objectives.TD3Loss(toy.deterministic_actor(), critic, bounds=(-1, 1)))
    shared.policy_noise = 0.125
    assert shared.module.policy_noise == 0.125
    assert_ranks_stay_equal(shared, toy.batch(size=(2, 8))[dist.get_rank()], actor_delay=2)
    if dist.get_rank() == 0:  # A collective here would wait for ever.
        shared.check(toy.batch(), verbose=False)
        objectives.ClipPPOLoss(toy.gaussian_actor(), toy.state_critic(), normalize_advantage=True)(toy.batch())
    dist.barrier()
    dist.destroy_process_group()


def test_two_ranks_get_the_whole_batchs_gradient_for_every_loss():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run([*launcher, __file__], env=environment, capture_output=True, text=True, timeout=240)
    assert run.returncode == 0, run.stderr[-6000:]


if __name__ == "__main__":
    main()
