"""Times a whole update (loss, backward, fused Adam, target update) in rlcore, TorchRL and plain PyTorch.

python benchmarks/updates.py [--threads 1 2] [--widths 64 256] [--only SAC PPO] [--chart updates.png]
"""

from __future__ import annotations

import argparse
import itertools
import warnings
from collections.abc import Callable
from statistics import geometric_mean
from types import ModuleType
from typing import Any

import plain
import torch
import torchrl.objectives as peer
import torchrl.objectives.value as peer_value
import workloads
from tensordict import TensorDict
from timing import Call, interleaved, peak_tensor_bytes, processor
from torchrl.modules import MLP, ValueOperator

import rlcore.objectives as ours

Total = Callable[[], torch.Tensor]


def update(total: Total, module: torch.nn.Module, move_targets: Call) -> Call:
    """Return one update. The tiny learning rate keeps the weights, and so the work, the same throughout."""
    optimizer = torch.optim.Adam([p for p in module.parameters() if p.requires_grad], lr=1e-7, fused=True)

    def step() -> None:
        total().backward()
        optimizer.step()
        optimizer.zero_grad()
        move_targets()

    return step


def library_contender(library: ModuleType, loss: Any, data: TensorDict, algorithm: str) -> tuple[Total, Call]:
    def total() -> torch.Tensor:
        first, *rest = (value for name, value in loss(data).items() if name.startswith("loss"))
        return sum(rest, first)

    move = (lambda: None) if algorithm in workloads.ON_POLICY else library.SoftUpdate(loss, tau=0.005).step
    return total, update(total, loss, move)


def contenders(algorithm: str, width: int, masked: bool) -> dict[str, Call]:
    """Return each contender's update, after checking that all compute the same loss."""
    theirs, mine = (workloads.build(library, algorithm, width) for library in (peer, ours))
    mine.load_state_dict(theirs.state_dict())
    data = workloads.batch(algorithm, width, masked)
    made = {
        "rlcore": library_contender(ours, mine, data.clone(), algorithm),
        "TorchRL": library_contender(peer, theirs, data.clone(), algorithm),
    }
    if algorithm in plain.VERSIONS:
        hand = plain.VERSIONS[algorithm](mine, data)
        made["plain"] = hand, update(hand, hand, hand.update_targets)
    totals = {}
    for name, (total, _) in made.items():
        if masked and name == "TorchRL" and algorithm in workloads.TEAMS:
            total = lambda: theirs(data[: width * 3 // 4].clone())  # noqa: E731
            totals[name] = mean_total(lambda total=total: mine.total(total()))
        else:
            totals[name] = mean_total(total)
    for name, (mean, spread) in totals.items():
        # The contenders draw their noise in different orders, so a random loss is compared by its mean.
        allowed = 1e-4 + 4 * (spread + totals["rlcore"][1])
        assert abs(mean - totals["rlcore"][0]) < allowed, f"{algorithm}: {name} computes another loss: {totals}"
    return {name: step for name, (_, step) in made.items()}


def mean_total(total: Total, draws: int = 16) -> tuple[float, float]:
    """Return the loss's mean over seeds, and that mean's standard error."""
    values = []
    for seed in range(draws):
        torch.manual_seed(seed)
        values.append(total().detach())
    return float(torch.stack(values).mean()), float(torch.stack(values).std()) / draws**0.5


def gae_module() -> str:
    """Time the GAE module with a 256-wide critic on 32 rollouts of 128 steps, with 1% of steps done."""
    visited, done = torch.randn(32, 129, workloads.OBSERVATIONS), torch.rand(32, 128, 1) < 0.01
    ahead = torch.where(done, torch.randn_like(visited[:, 1:]), visited[:, 1:])
    steps = {"observation": ahead, "reward": torch.randn(32, 128, 1), "done": done, "terminated": done}
    data = TensorDict({"observation": visited[:, :-1].clone(), "next": steps}, [32, 128])
    critic = ValueOperator(MLP(workloads.OBSERVATIONS, 1, num_cells=[256, 256]))
    made = {
        name: module.GAE(gamma=0.99, lmbda=0.95, value_network=critic)
        for name, module in (("rlcore", ours.value), ("TorchRL", peer_value))
    }
    calls = {name: lambda gae=gae: gae(data.copy())["advantage"] for name, gae in made.items()}
    torch.testing.assert_close(calls["rlcore"](), calls["TorchRL"](), rtol=1e-4, atol=1e-4)
    seconds = interleaved(calls, burst_seconds=0.1)
    return (
        f"GAE module: {seconds['rlcore'] * 1e3:.1f} ms, {seconds['TorchRL'] / seconds['rlcore']:.2f} times "
        "TorchRL's speed"
    )


def draw(results: dict[tuple[int, int], dict[str, dict[str, float]]], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(len(results), figsize=(10, 2.8 * len(results)), squeeze=False, layout="constrained")
    for axis, ((threads, width), rows) in zip(axes[:, 0], results.items(), strict=True):
        for offset, name in enumerate(("TorchRL", "rlcore", "plain")):
            heights = [seconds.get(name, 0) / seconds["TorchRL"] for seconds in rows.values()]
            axis.bar([x + 0.27 * (offset - 1) for x in range(len(rows))], heights, 0.27, label=name)
        axis.set_xticks(range(len(rows)), [name.replace(" ", "\n") for name in rows], fontsize=8)
        axis.set(title=f"Batch and width {width}, {threads} thread(s)", ylabel="time / TorchRL's")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--only", nargs="+", default=workloads.ALGORITHMS, choices=workloads.ALGORITHMS)
    parser.add_argument("--chart", default="updates.png")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for threads, width in itertools.product(args.threads, args.widths):
        torch.set_num_threads(threads)
        print(f"\n{processor()}, batch and width {width}, {threads} thread(s)")
        print("| loss | rlcore (ms) | speed / TorchRL | time / plain | peak memory / TorchRL |")
        rows = results[threads, width] = {}
        for algorithm, masked in itertools.product(args.only, (False, True)):
            calls = contenders(algorithm, width, masked)
            seconds = rows[algorithm + " masked" * masked] = interleaved(calls, rounds=25, burst_seconds=0.015)
            memory = peak_tensor_bytes(calls["rlcore"]) / peak_tensor_bytes(calls["TorchRL"])
            by_hand = f"{seconds['rlcore'] / seconds['plain']:.2f}" if "plain" in seconds else "-"
            print(
                f"| {list(rows)[-1]} | {seconds['rlcore'] * 1e3:.2f} | "
                f"{seconds['TorchRL'] / seconds['rlcore']:.2f} | {by_hand} | {memory:.2f} |"
            )
        speeds = [seconds["TorchRL"] / seconds["rlcore"] for seconds in rows.values()]
        costs = [seconds["rlcore"] / seconds["plain"] for seconds in rows.values() if "plain" in seconds]
        print(
            f"| geometric mean | | {geometric_mean(speeds):.2f} | "
            f"{f'{geometric_mean(costs):.2f}' if costs else '-'} | |"
        )
        if width == 256:
            print(gae_module())
    draw(results, args.chart)


if __name__ == "__main__":
    main()
