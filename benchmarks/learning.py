"""Trains with rlcore's loss and with TorchRL's, on the same networks, budget and seeds, and plots both.

python benchmarks/learning.py [--tasks MAPPO QMIX PPO SAC] [--seeds 3] [--chart learning.png]

The networks, environments and settings are the examples'. The loop is the same for both libraries.
"""

from __future__ import annotations

import argparse
import itertools
import logging
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import torch
import torchrl.objectives
from omegaconf import OmegaConf
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import MLP, ValueOperator

import rlcore.objectives

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples" / "multiagent"))

import mappo_ippo
import qmix_vdn
import team
from harness import episode_return, parts
from harness.command_line import read_yaml
from harness.options import layered

LIBRARIES = {"rlcore": rlcore.objectives, "TorchRL": torchrl.objectives}
Minibatches = Callable[[TensorDictBase, int], Iterator[TensorDictBase]]


@dataclass
class Setup:
    loss: Any
    collector: Any
    minibatches: Minibatches
    iterations: int
    return_key: Any = "episode_reward"
    updater: Any = None
    max_grad_norm: float = 10.0


def per_agent_flags(batch: TensorDictBase) -> None:
    """TorchRL needs them. Both libraries get the same batch."""
    for name in ("done", "terminated"):
        batch["next", "agents", name] = batch["next", name].unsqueeze(-2).expand_as(batch["next", "agents", "reward"])


def epochs(loss: Any, size: int, kept: tuple[Any, ...]) -> Minibatches:
    def minibatches(batch: TensorDictBase, _: int) -> Iterator[TensorDictBase]:
        if "agents" in kept:
            per_agent_flags(batch)
        with torch.no_grad():
            steps = loss.value_estimator(batch).select(*kept).reshape(-1)
        for _ in range(8):
            yield from (steps[rows] for rows in torch.randperm(len(steps)).split(size))

    return minibatches


def defaults(script: ModuleType, seed: int) -> team.Config:
    shipped = read_yaml(Path(script.__file__).with_suffix(".yaml"))
    return OmegaConf.to_object(layered(script.Config, shipped, {"seed": seed}))


def mappo(library: Any, seed: int) -> Setup:
    task = team.Task(config := defaults(mappo_ippo, seed))
    networks = mappo_ippo.make_loss(config, *task.groups)
    actor = networks.actor_network
    loss = library.MAPPOLoss(actor, networks.critic_network, entropy_coeff=1e-3)
    names = {role: role for role in ("advantage", "value_target", "reward", "done", "terminated")}
    loss.set_keys(**{role: ("agents", name) for role, name in {**names, "value": "state_value"}.items()})
    loss.make_value_estimator(gamma=0.99, lmbda=0.9)
    return Setup(
        loss,
        parts.collect(task.env, actor, 6000),
        epochs(loss, 500, ("agents",)),
        25,
        ("agents", "episode_reward"),
        None,
        1.0,
    )


def qmix(library: Any, seed: int) -> Setup:
    task = team.Task(config := defaults(qmix_vdn, seed), continuous=False)
    networks = qmix_vdn.make_loss(config, *task.groups)
    policy, explorer, buffer = networks.local_value_network, task.groups[0].epsilon_greedy(), task.replay()
    loss = library.QMixerLoss(policy, networks.mixer_network, action_space="categorical")
    loss.make_value_estimator(gamma=0.9)
    explorer.eps.fill_(0.8)

    def minibatches(batch: TensorDictBase, frames: int) -> Iterator[TensorDictBase]:
        steps = task.transitions(batch).set(("next", "reward"), batch["next", "agents", "reward"].mean(-2))
        buffer.extend(steps.reshape(-1))
        explorer.eps.fill_(parts.annealed(0.8, 0.05, frames, 30_000))
        return (buffer.sample() for _ in range(192))

    collector = parts.collect(task.env, TensorDictSequential(policy, explorer), 3000)
    return Setup(loss, collector, minibatches, 20, ("agents", "episode_reward"), library.SoftUpdate(loss, tau=0.01))


def ppo(library: Any, seed: int) -> Setup:
    actor = parts.categorical_actor(TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]))
    loss = library.ClipPPOLoss(
        actor, ValueOperator(MLP(4, 1, num_cells=[64, 64])), normalize_advantage=True, entropy_coeff=1e-3
    )
    loss.make_value_estimator(gamma=0.98, lmbda=0.9)
    kept = ("observation", "action", "action_log_prob", "advantage", "value_target")
    return Setup(
        loss,
        parts.collect(parts.gym_env("CartPole-v1", seed), actor, 1000),
        epochs(loss, 100, kept),
        20,
        max_grad_norm=1.0,
    )


def sac(library: Any, seed: int) -> Setup:
    env, buffer = parts.gym_env("Pendulum-v1", seed), parts.replay(100_000, 128)
    actor = parts.squashed_gaussian_actor(env, 64)
    loss = library.SACLoss(actor, [parts.action_critic(env, 64) for _ in range(2)], loss_function="l2")
    loss.make_value_estimator(gamma=0.98)

    def minibatches(batch: TensorDictBase, _: int) -> Iterator[TensorDictBase]:
        buffer.extend(batch.select(*loss.in_keys))
        return (buffer.sample() for _ in range(200))

    return Setup(
        loss,
        parts.collect(env, actor, 200),
        minibatches,
        40,
        updater=library.SoftUpdate(loss, tau=0.01),
        max_grad_norm=math.inf,
    )


TASKS = {"MAPPO": mappo, "QMIX": qmix, "PPO": ppo, "SAC": sac}


def train(setup: Setup) -> list[tuple[float, float, float]]:
    """Return frames, seconds and mean training return after each batch."""
    parameters = [p for p in setup.loss.parameters() if p.requires_grad]
    optimizer, frames, curve = torch.optim.Adam(parameters, lr=1e-3, fused=True), 0, []
    start = time.perf_counter()
    for batch in itertools.islice(setup.collector, setup.iterations):
        frames += batch.numel()
        for minibatch in setup.minibatches(batch, frames):
            sum(value for name, value in setup.loss(minibatch).items() if name.startswith("loss")).backward()
            if math.isfinite(setup.max_grad_norm):
                torch.nn.utils.clip_grad_norm_(parameters, setup.max_grad_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            if setup.updater is not None:
                setup.updater.step()
        curve.append((frames, time.perf_counter() - start, episode_return(batch, setup.return_key)))
    setup.collector.shutdown()
    return curve


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", default="learning.png")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)
    figure, axes = plt.subplots(
        2, len(args.tasks), figsize=(3.2 * len(args.tasks), 5.6), squeeze=False, layout="constrained"
    )
    print("| task | library | return in the last fifth: mean ± deviation | seconds | each seed |")
    for task, column in zip(args.tasks, axes.T, strict=True):
        curves: dict[str, list[Any]] = {name: [] for name in LIBRARIES}
        for seed, (name, library) in itertools.product(range(args.seeds), LIBRARIES.items()):
            torch.manual_seed(seed)
            curves[name].append(train(TASKS[task](library, seed)))
        for name, runs in curves.items():
            frames, seconds, returns = np.array(runs).transpose(2, 0, 1)
            final = np.nanmean(returns[:, -(returns.shape[1] // 5) :], 1)
            print(
                f"| {task} | {name} | {final.mean():.2f} ± {final.std(ddof=len(final) > 1):.2f} | "
                f"{seconds[:, -1].mean():.0f} | {' '.join(f'{one:.2f}' for one in final)} |",
                flush=True,
            )
            for axis, x, label in zip(column, (frames[0], seconds.mean(0)), ("frames", "seconds"), strict=True):
                axis.plot(x, np.nanmean(returns, 0), label=name)
                axis.fill_between(x, np.nanmin(returns, 0), np.nanmax(returns, 0), alpha=0.2)
                axis.set(xlabel=label, title=task)
                axis.locator_params(axis="x", nbins=4)
    axes[0, 0].legend()
    figure.supylabel("mean return")
    figure.savefig(args.chart, dpi=90)


if __name__ == "__main__":
    main()
