"""Times a ``Learner`` on sequences, under masks and over many updates, on one core, against other ways to do the same.

python benchmarks/whole_updates.py [--only QMIX fit] [--waits]

JAX takes part if it is installed. ``--waits`` times the first compiled updates instead, each in a new process.
"""

from __future__ import annotations

import argparse
import copy
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import plain
import sequence_workloads as sequences
import torch
import torchrl.objectives as peer
import workloads
from tensordict import TensorDict
from timing import Call, interleaved, processor
from torchrl.data import LazyTensorStorage, ReplayBuffer
from updates import mean_total

import rlcore

LR = 1e-7  # It keeps the weights, and so the work, the same throughout.
ROWS, SIZE, EPOCHS = 1536, 96, 4
UPDATES = EPOCHS * ROWS // SIZE
HAS_JAX = importlib.util.find_spec("jax") is not None
COLUMNS = ["compiled", "eager", "TorchRL", "JAX"]


def descending(module: torch.nn.Module, total: Callable[..., torch.Tensor], move_targets: Call) -> Callable[..., None]:
    optimizer = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], lr=LR, fused=True)

    def step(*data: object) -> None:
        total(*data).backward()
        optimizer.step()
        optimizer.zero_grad()
        move_targets()

    return step


def total_of(loss: Any, batch: TensorDict) -> torch.Tensor:
    return sum(value for name, value in loss(batch.copy()).items() if name.startswith("loss"))


def by_torchrl(loss: Any) -> Callable[[TensorDict], None]:
    has_targets = not isinstance(loss, peer.PPOLoss)
    return descending(
        loss, partial(total_of, loss), peer.SoftUpdate(loss, tau=0.005).step if has_targets else lambda: None
    )


def in_turn(step: Callable[[Any], object], batches: list[Any]) -> Call:
    turn = itertools.cycle(batches)
    return lambda: step(next(turn))


def check_alike(totals: dict[str, Callable[[], Any]]) -> None:
    found = {name: mean_total(total) for name, total in totals.items()}
    for name, (mean, error) in found.items():
        allowed = 1e-4 + 4 * (error + found["plain"][1])
        assert abs(mean - found["plain"][0]) < allowed, f"{name} computes another loss: {found}"


def single_updates(work: sequences.Work, in_jax: bool = False, has_peer: bool = True) -> dict[str, Call]:
    """One update a call, on eight batches in turn."""
    batches, hand = [work.batch() for _ in range(8)], work.by_hand()
    learners = {
        name: rlcore.Learner(work.loss(rlcore.objectives), lr=LR, compile=name == "compiled") for name in COLUMNS[:2]
    }
    calls = {name: in_turn(lambda batch, one=one: one.step(batch.copy()), batches) for name, one in learners.items()}
    calls["plain"] = in_turn(descending(hand, hand, hand.update_targets), [hand.read(batch) for batch in batches])
    checked = batches[0][..., :20].clone()  # TorchRL's QMixerLoss would count the padding, which comes later.
    totals = {"plain": partial(copy.deepcopy(hand), hand.read(checked))}
    totals["rlcore"] = partial(total_of, work.loss(rlcore.objectives), checked)
    if has_peer:
        calls["TorchRL"], totals["TorchRL"] = (
            in_turn(by_torchrl(work.loss(peer)), batches),
            partial(total_of, work.loss(peer), checked),
        )
    if in_jax and HAS_JAX:
        from in_jax import RecurrentQMix

        jitted = RecurrentQMix(hand, LR)
        data = [jitted.arrays(hand.read(batch)) for batch in batches]
        calls["JAX"], totals["JAX"] = (
            in_turn(jitted.step, data),
            partial(jitted.total, jitted.arrays(hand.read(checked))),
        )
    check_alike(totals)
    return calls


def many_updates(algorithm: str) -> dict[str, Call]:
    """``UPDATES`` a call, each with the drawing of its rows: epochs for PPO, and else samples of a buffer."""
    theirs, ours = (workloads.build(library, algorithm, 64) for library in (peer, rlcore.objectives))
    ours.load_state_dict(theirs.state_dict())
    batch, buffer = (
        workloads.batch(algorithm, ROWS, masked=False),
        ReplayBuffer(storage=LazyTensorStorage(ROWS), batch_size=SIZE),
    )
    buffer.extend(batch)
    hand = plain.VERSIONS[algorithm](ours, batch)
    check_alike({"plain": hand, "rlcore": partial(total_of, ours, batch), "TorchRL": partial(total_of, theirs, batch)})
    columns = {name: x for name, x in vars(hand).items() if isinstance(x, torch.Tensor)}
    unread = ("next_obs", "reward", "alive") if algorithm == "PPO" else ()
    calls: dict[str, Call] = {}
    if algorithm == "PPO" and HAS_JAX:
        from in_jax import Jitted

        jitted = Jitted(hand, LR)
        calls["JAX"] = partial(jitted.fit, jitted.data_of(hand), EPOCHS, SIZE)

    def on_rows(rows: torch.Tensor) -> torch.Tensor:
        vars(hand).update({name: x[rows] for name, x in columns.items() if name not in unread})
        return hand()

    hand_step, peer_step = descending(hand, on_rows, hand.update_targets), by_torchrl(theirs)
    for name in COLUMNS[:2]:
        learner = rlcore.Learner(copy.deepcopy(ours), lr=LR, compile=name == "compiled")
        fit = partial(learner.fit, batch, epochs=EPOCHS, minibatch_size=SIZE)
        calls[name] = fit if algorithm == "PPO" else partial(learner.replay, buffer, UPDATES)
    if algorithm == "PPO":
        calls["plain"] = lambda: [hand_step(rows) for _ in range(EPOCHS) for rows in torch.randperm(ROWS).split(SIZE)]
        calls["TorchRL"] = lambda: [
            peer_step(batch[rows]) for _ in range(EPOCHS) for rows in torch.randperm(ROWS).split(SIZE)
        ]
    else:
        calls["plain"] = lambda: [hand_step(torch.randint(ROWS, (SIZE,))) for _ in range(UPDATES)]
        calls["TorchRL"] = lambda: [peer_step(buffer.sample()) for _ in range(UPDATES)]
    return calls


# For each row, its contenders and the number of updates in one of their calls.
WORK: dict[str, tuple[Callable[[], dict[str, Call]], int]] = {
    "QMIX, own GRU cell": (lambda: single_updates(sequences.recurrent_qmix(), in_jax=True), 1),
    "PPO, shared LSTM with resets": (lambda: single_updates(sequences.recurrent_ppo()), 1),
    # TorchRL's would take statistics over the padding.
    "PPO, value_norm under masks": (lambda: single_updates(sequences.masked_ppo("value_norm"), has_peer=False), 1),
    "PPO, BatchNorm under masks": (lambda: single_updates(sequences.masked_ppo("BatchNorm"), has_peer=False), 1),
    "PPO, fit": (partial(many_updates, "PPO"), UPDATES),
    "SAC, replay": (partial(many_updates, "SAC"), UPDATES),
    "DQN, replay": (partial(many_updates, "DQN"), UPDATES),
}


def print_times(words: list[str]) -> None:
    print(f"| Work | Hand-written (ms) | {' | '.join(COLUMNS)} |\n{'|---' * (len(COLUMNS) + 2)}|")
    for name, (make, updates) in WORK.items():
        if any(word in name for word in words):
            torch.manual_seed(0)
            calls = make()
            for call in [*calls.values()] * 4:
                call()
            seconds = interleaved(calls, rounds=21, burst_seconds=0.05)
            cells = [f"{seconds[one] / seconds['plain']:.2f}" if one in seconds else "-" for one in COLUMNS]
            print(f"| {name} | {seconds['plain'] / updates * 1e3:.2f} | {' | '.join(cells)} |", flush=True)


def first_updates(name: str) -> float:
    """Return the seconds until a compiled update has been done."""
    if name == "DreamerV3":
        loss, batches = sequences.dreamer_v3()
    else:
        work = sequences.recurrent_qmix(int(name.split()[1]))
        loss, batches = work.loss(rlcore.objectives), [work.batch() for _ in range(3)]
    start, learner = time.perf_counter(), rlcore.Learner(loss, compile=True)
    for batch in batches:
        learner.step(batch)
    return time.perf_counter() - start


def print_waits(words: list[str]) -> None:
    print("| Work | From an empty cache (s) | From a full one (s) |\n|---|---|---|")
    for name in [
        one for one in ("QMIX, 50 steps", "QMIX, 500 steps", "DreamerV3") if any(word in one for word in words)
    ]:
        with tempfile.TemporaryDirectory() as cache:
            command, variables = (
                [sys.executable, __file__, "--wait-of", name],
                {**os.environ, "TORCHINDUCTOR_CACHE_DIR": cache},
            )
            waits = [
                subprocess.run(command, env=variables, capture_output=True, text=True, check=True) for _ in range(2)
            ]
        print(f"| {name} | {' | '.join(one.stdout.split()[-1] for one in waits)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words that a row's name must have, any one of them")
    parser.add_argument("--waits", action="store_true")
    parser.add_argument("--wait-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # JAX and the compiler would use another core.
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", message=".*compile=True")
    if options.wait_of:
        return print(f"{first_updates(options.wait_of):.0f}")
    print(processor() + ". Each ratio is that column's time over the hand-written update's." * (not options.waits))
    print_waits(options.only) if options.waits else print_times(options.only)


if __name__ == "__main__":
    main()
