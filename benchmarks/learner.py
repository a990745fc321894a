"""Times an eager ``Learner`` against a hand-written update: loss, backward, fused Adam and target update.

python benchmarks/learner.py [--threads 1 2] [--only LSTM MLP]
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from functools import partial

import plain
import real_networks
import torch
import workloads
from real_networks import Workload
from timing import Call, interleaved, processor
from torch import nn
from updates import mean_total, update

import rlcore


def on_mlps(algorithm: str) -> Workload:
    loss, batch = workloads.build(rlcore.objectives, algorithm, 256), workloads.batch(algorithm, 256, False)
    hand = plain.VERSIONS[algorithm](loss, batch)
    return Workload(loss, batch, hand, hand, nn.ParameterList(hand.sources), nn.ParameterList(hand.targets))


def contenders(name: str, workload: Workload) -> dict[str, Call]:
    """Return both updates, after checking that they compute the same loss."""
    loss, batch = workload.loss, workload.batch
    learner = rlcore.Learner(loss, lr=1e-7)
    ours, theirs = mean_total(lambda: loss.total(loss(batch))), mean_total(workload.total)
    assert abs(ours[0] - theirs[0]) < 1e-4 + 4 * (ours[1] + theirs[1]), f"{name}: the losses differ: {ours}, {theirs}"
    sources, targets = (list((side or nn.Module()).parameters()) for side in (workload.sources, workload.targets))

    @torch.no_grad()
    def move_targets() -> None:
        if targets:
            torch._foreach_lerp_(targets, sources, 0.005)

    return {"rlcore": partial(learner.step, batch), "plain": update(workload.total, workload.trained, move_targets)}


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **real_networks.WORKLOADS,
    **{f"{algorithm}, MLPs": partial(on_mlps, algorithm) for algorithm in plain.VERSIONS},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--only", nargs="+", default=[""], help="words that a row's name must have, any one of them")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    for threads in args.threads:
        torch.set_num_threads(threads)
        print(f"\n{processor()}, {threads} thread(s)\n| update | rlcore (ms) | plain (ms) | time / plain |")
        for name, make in WORKLOADS.items():
            if any(word in name for word in args.only):
                torch.manual_seed(0)
                ours, theirs = interleaved(contenders(name, make()), rounds=25, burst_seconds=0.04).values()
                print(f"| {name} | {ours * 1e3:.2f} | {theirs * 1e3:.2f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
