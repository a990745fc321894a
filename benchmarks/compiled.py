"""Times ``Learner(compile=True).step`` on fresh batches, on one core, against other ways to do the same update.

python benchmarks/compiled.py [--widths 64 256] [--only SAC PPO] [--cold]

JAX takes part if it is installed. ``--cold`` turns Inductor's caches off, for the time of a first compile.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import itertools
import os
import time
import warnings
from collections.abc import Callable
from statistics import geometric_mean
from typing import Any, NamedTuple

import plain
import torch
import torchrl.objectives as peer
import workloads
from tensordict import TensorDict
from timing import interleaved, processor
from torch.utils._python_dispatch import TorchDispatchMode

import rlcore
import rlcore.objectives as ours

CHECKED_LR, TIMED_LR = 1e-4, 1e-7  # The tiny one keeps the weights, and so the work, the same throughout.
BATCHES, CHECKED_UPDATES = 8, 5
COLUMNS = ["plain", "plain compiled", "JAX", "products", "rlcore eager", "TorchRL"]


class Contender(NamedTuple):
    """An update on the batch of some index, and all trained weights in one vector."""

    step: Callable[[int], object]
    weights: Callable[[], torch.Tensor]


def flat(module: torch.nn.Module) -> Callable[[], torch.Tensor]:
    return lambda: torch.cat([p.detach().flatten() for p in module.parameters() if p.requires_grad])


def by_learner(loss: Any, batches: list[TensorDict], lr: float, compile: bool) -> Contender:
    learner, own = rlcore.Learner(loss, lr=lr, compile=compile), [batch.clone() for batch in batches]
    return Contender(lambda index: learner.step(own[index]), flat(loss))


def by_loop(
    module: Any, total: Callable[[int], torch.Tensor], move_targets: Callable[[], object], lr: float
) -> Contender:
    optimizer = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], lr=lr, fused=True)

    def step(index: int) -> None:
        total(index).backward()
        optimizer.step()
        optimizer.zero_grad()
        move_targets()

    return Contender(step, flat(module))


def tensors_by_name(hand: Any, batches: list[TensorDict]) -> list[dict[str, torch.Tensor]]:
    """Return what a hand-written update reads of each batch, so that taking it apart is not timed."""
    found = []
    for batch in batches:
        hand.read(batch)
        found.append({name: x for name, x in vars(hand).items() if isinstance(x, torch.Tensor)})
    return found


def by_hand(algorithm: str, loss: Any, batches: list[TensorDict], lr: float, compile: bool) -> Contender:
    hand = plain.VERSIONS[algorithm](loss, batches[0])
    data, call = (
        tensors_by_name(hand, batches),
        torch.compile(hand, fullgraph=True, dynamic=False, options={"fallback_random": True}) if compile else hand,
    )
    return by_loop(hand, lambda index: (vars(hand).update(data[index]), call())[1], hand.update_targets, lr)


def by_torchrl(algorithm: str, loss: Any, batches: list[TensorDict], lr: float) -> Contender:
    own = [batch.clone() for batch in batches]

    def total(index: int) -> torch.Tensor:
        first, *rest = (value for name, value in loss(own[index]).items() if name.startswith("loss"))
        return sum(rest, first)

    move = (lambda: None) if algorithm in workloads.ON_POLICY else peer.SoftUpdate(loss, tau=0.005).step
    return by_loop(loss, total, move, lr)


def by_jax(algorithm: str, loss: Any, batches: list[TensorDict], lr: float) -> Contender:
    import in_jax

    hand = plain.VERSIONS[algorithm](loss, batches[0])
    jitted = in_jax.Jitted(hand, lr)
    data = [(hand.read(batch), jitted.data_of(hand))[1] for batch in batches]
    return Contender(lambda index: jitted.step(data[index], with_torchs_noise=lr == CHECKED_LR), jitted.weights)


def contenders(algorithm: str, width: int, batches: list[TensorDict], lr: float) -> dict[str, Contender]:
    theirs, mine = (workloads.build(library, algorithm, width) for library in (peer, ours))
    mine.load_state_dict(theirs.state_dict())
    made = {
        "rlcore": by_learner(copy.deepcopy(mine), batches, lr, compile=True),
        "rlcore eager": by_learner(copy.deepcopy(mine), batches, lr, compile=False),
        "TorchRL": by_torchrl(algorithm, theirs, batches, lr),
    }
    if algorithm in plain.VERSIONS:
        made["plain"], made["plain compiled"] = (by_hand(algorithm, mine, batches, lr, one) for one in (False, True))
    if algorithm in ("PPO", "SAC") and importlib.util.find_spec("jax"):
        made["JAX"] = by_jax(algorithm, mine, batches, lr)
    return made


def check_and_compile(algorithm: str, made: dict[str, Contender]) -> float:
    """Check that all move the weights alike, and return the seconds of rlcore's first updates."""
    changes, seconds = {}, {}
    for name, contender in made.items():
        before, start = contender.weights(), time.perf_counter()
        for index in range(CHECKED_UPDATES):
            torch.manual_seed(index)
            contender.step(index)
        # Sorted, since they list the weights in different orders.
        changes[name], seconds[name] = (contender.weights() - before).sort().values, time.perf_counter() - start
    for name, change in changes.items():
        error = (change - changes["rlcore"]).norm() / change.norm()
        draws_otherwise = name == "TorchRL" and algorithm == "REDQ"
        assert error < (0.05 if draws_otherwise else 1e-3), f"{algorithm}: {name} does another update ({error:.2g})"
    return seconds["rlcore"]


class Products(TorchDispatchMode):
    """Collects the matrix products of an update, to do them alone."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.calls.append((args[-2].detach(), args[-1].detach(), torch.empty_like(result)))
        return result

    def __call__(self) -> None:
        for first, second, out in self.calls:
            torch.mm(first, second, out=out)


def measure(algorithm: str, width: int) -> tuple[dict[str, float], float]:
    torch.compiler.reset()
    batches = [workloads.batch(algorithm, max(width, 96), masked=False) for _ in range(BATCHES)]
    first_updates = check_and_compile(algorithm, contenders(algorithm, width, batches, CHECKED_LR))
    torch.compiler.reset()
    calls: dict[str, Callable[[], object]] = {}
    for name, contender in contenders(algorithm, width, batches, TIMED_LR).items():
        calls[name] = lambda step=contender.step, turn=itertools.cycle(range(BATCHES)): step(next(turn))  # noqa: B008
        for _ in range(CHECKED_UPDATES):
            calls[name]()
    if "plain" in calls:
        with Products() as calls["products"]:
            calls["plain"]()
    return interleaved(calls, rounds=21), first_updates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--only", nargs="+", default=workloads.ALGORITHMS)
    parser.add_argument("--cold", action="store_true")
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX would use another core for its own work.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    torch.compiler.config.force_disable_caches = options.cold
    warnings.filterwarnings("ignore", module="torch|tensordict")
    print(f"{processor()}. Each ratio is the compiled Learner's time over that column's.")
    print("| " + " | ".join(["Loss", "Width", "Time (µs)", *COLUMNS, "First updates (s)"]) + " |")
    for width in options.widths:
        ratios: dict[str, list[float]] = {name: [] for name in COLUMNS}
        for algorithm in options.only:
            seconds, first_updates = measure(algorithm, width)
            for name in ratios.keys() & seconds.keys():
                ratios[name].append(seconds["rlcore"] / seconds[name])
            cells = [f"{ratios[name][-1]:.2f}" if name in seconds else "-" for name in COLUMNS]
            row = [algorithm, str(width), f"{seconds['rlcore'] * 1e6:.0f}", *cells, f"{first_updates:.0f}"]
            print(f"| {' | '.join(row)} |", flush=True)
        cells = [f"{geometric_mean(found):.3f}" if found else "-" for found in ratios.values()]
        print(f"| Geometric mean | {width} | | {' | '.join(cells)} | |", flush=True)


if __name__ == "__main__":
    main()
