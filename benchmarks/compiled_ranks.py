"""Times one update on two ranks: a compiled and an eager ``Learner``, and a hand-written and TorchRL's loss under DDP.

torchrun --standalone --nproc-per-node 2 benchmarks/compiled_ranks.py
"""

from __future__ import annotations

import copy
import warnings
from functools import partial
from typing import Any

import plain
import torch
import torch.distributed as dist
import torchrl.objectives as peer
import workloads
from tensordict import TensorDict
from timing import Call, interleaved, processor
from torch.nn.parallel import DistributedDataParallel
from whole_updates import COLUMNS, LR, SIZE, descending, total_of

import rlcore

UPDATES = 10  # in each turn


class Total(torch.nn.Module):
    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, batch: list[TensorDict]) -> torch.Tensor:
        return total_of(self.loss, batch[0])


def contenders(algorithm: str) -> dict[str, Call]:
    theirs, ours = (workloads.build(library, algorithm, 64) for library in (peer, rlcore.objectives))
    torch.manual_seed(dist.get_rank())
    batch = workloads.batch(algorithm, SIZE, masked=False)
    hand = plain.VERSIONS[algorithm](ours, batch)
    move = (lambda: None) if algorithm == "PPO" else peer.SoftUpdate(theirs, tau=0.005).step
    calls = {
        "plain": descending(hand, DistributedDataParallel(hand), hand.update_targets),
        "TorchRL": partial(descending(theirs, DistributedDataParallel(Total(theirs)), move), [batch]),
    }
    for name in ("compiled", "eager"):
        learner = rlcore.Learner(rlcore.distribute(copy.deepcopy(ours)), lr=LR, compile=name == "compiled")
        calls[name] = partial(learner.step, batch.clone())
    return {name: lambda call=call: [call() for _ in range(UPDATES)] for name, call in calls.items()}


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", message=".*compile=True")
    dist.init_process_group("gloo")
    say = (lambda _: None) if dist.get_rank() else print
    say(f"{processor()}\n| Work | Hand-written (ms) | {' | '.join(COLUMNS[:3])} |\n{'|---' * 5}|")
    for algorithm in ("PPO", "DQN"):
        seconds = interleaved(contenders(algorithm), rounds=15, burst_seconds=0)  # All ranks then make the same calls.
        cells = [f"{seconds[name] / seconds['plain']:.2f}" for name in COLUMNS[:3]]
        say(f"| {algorithm} | {seconds['plain'] / UPDATES * 1e3:.2f} | {' | '.join(cells)} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
