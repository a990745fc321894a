"""Trains each of BenchMARL's algorithms with TorchRL's losses and, through ``patch_torchrl``, with rlcore's.

BenchMARL is not edited. Each library has a process of its own, and the two take turns. Both start from TorchRL's
weights and the same seed, so their first updates can be compared. See docs/benchmarl.md.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import math
import multiprocessing
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from tensordict import TensorDictBase
from timing import processor

if TYPE_CHECKING:  # BenchMARL is imported only after the patch.
    from benchmarl.experiment import Experiment

BOTH = ("continuous", "discrete")
ALGORITHMS = {
    "mappo": BOTH,
    "ippo": BOTH,
    "masac": BOTH,
    "isac": BOTH,
    "maddpg": ("continuous",),
    "iddpg": ("continuous",),
    "iql": ("discrete",),
    "qmix": ("discrete",),
    "vdn": ("discrete",),
}
COMPARED_UPDATES = 20
FRAMES_FOR_AN_UPDATE = 6  # BenchMARL's default for its off-policy algorithms


@dataclass
class Run:
    """``losses`` holds, for each group and term, its value at every update."""

    weights: bytes
    losses: dict[tuple[str, str], list[float]]
    seconds: float
    training_seconds: float
    mean_return: float


def start(library: str) -> None:
    torch.set_num_threads(1)
    if library == "rlcore":
        import rlcore

        rlcore.patch_torchrl()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)


def build(algorithm: str, actions: str, args: argparse.Namespace, folder: str) -> Experiment:
    """Return BenchMARL's default experiment, but with smaller rounds and no evaluation or logs."""
    from benchmarl.algorithms import algorithm_config_registry
    from benchmarl.environments import task_config_registry
    from benchmarl.experiment import Experiment, ExperimentConfig
    from benchmarl.models import model_config_registry

    config = ExperimentConfig.get_from_yaml()
    config.prefer_continuous_actions = actions == "continuous"
    config.share_policy_params = not args.unshared
    config.max_n_frames, config.max_n_iters = None, args.rounds
    config.on_policy_collected_frames_per_batch = config.off_policy_collected_frames_per_batch = args.frames
    config.off_policy_n_optimizer_steps = args.frames // FRAMES_FOR_AN_UPDATE
    config.off_policy_memory_size = args.frames * args.rounds
    config.exploration_anneal_frames = 1_000_000
    config.evaluation, config.loggers, config.create_json, config.save_folder = False, [], False, folder
    algorithm_config = algorithm_config_registry[algorithm].get_from_yaml()
    if args.unshared and hasattr(algorithm_config, "share_param_critic"):
        algorithm_config.share_param_critic = False
    return Experiment(
        task=task_config_registry[args.task].get_from_yaml(),
        algorithm_config=algorithm_config,
        model_config=model_config_registry[args.model].get_from_yaml(),
        critic_model_config=model_config_registry[args.critic].get_from_yaml(),
        seed=args.seed,
        config=config,
    )


def train(library: str, algorithm: str, actions: str, args: argparse.Namespace, weights: bytes | None) -> Run:
    from benchmarl.experiment.callback import Callback

    losses: dict[tuple[str, str], list[float]] = {}
    marks: list[float] = []
    training: list[float] = []

    class Record(Callback):
        def on_batch_collected(self, batch: TensorDictBase) -> None:
            marks.append(time.perf_counter())

        def on_train_end(self, training_td: TensorDictBase, group: str) -> None:
            marks.append(time.perf_counter())
            training.append(marks[-1] - marks[-2])
            for name in [name for name in training_td.keys() if name.startswith("loss")]:
                losses.setdefault((group, name), []).extend(training_td[name].tolist())

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        experiment = build(algorithm, actions, args, folder)
        experiment.callbacks.append(Record())
        assert experiment.continuous_actions == (actions == "continuous")
        for loss, updater in zip(experiment.losses.values(), experiment.target_updaters.values(), strict=True):
            for part in filter(None, (loss, loss.value_estimator, updater)):
                assert type(part).__module__.startswith(f"{library}."), f"{type(part)} is not {library}'s"
        if weights is None:
            torch.save({group: loss.state_dict() for group, loss in experiment.losses.items()}, saved := io.BytesIO())
            weights = saved.getvalue()
        for group, state in torch.load(io.BytesIO(weights)).items():
            experiment.losses[group].load_state_dict(state)
        began = time.perf_counter()
        experiment.run()
        seconds = time.perf_counter() - began
    assert all(math.isfinite(value) for values in losses.values() for value in values), "a loss is not finite"
    return Run(weights, losses, seconds, sum(training), experiment.mean_return)


def difference(theirs: Run, ours: Run, updates: int) -> float:
    """Return the largest difference in any term over the first updates, relative to that term's largest size."""
    assert theirs.losses.keys() == ours.losses.keys()
    pairs = [torch.tensor([run.losses[key][:updates] for run in (theirs, ours)]) for key in theirs.losses]
    return max(float((a - b).abs().max() / a.abs().max().clamp_min(1e-12)) for a, b in pairs)


def row(algorithm: str, actions: str, theirs: list[Run], ours: list[Run], shows_returns: bool) -> str:
    cells = [algorithm.upper(), actions, *[f"{difference(theirs[0], ours[0], n):.0e}" for n in (1, COMPARED_UPDATES)]]
    for clock in ("training_seconds", "seconds"):
        before, after = (statistics.median(getattr(run, clock) for run in runs) for runs in (theirs, ours))
        cells.append(f"{before:.2f}, {after:.2f} ({after / before:.2f})")
    if shows_returns:
        cells.append(f"{theirs[0].mean_return:.2f}, {ours[0].mean_return:.2f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--algorithms", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS), help="which to run")
    parser.add_argument("--task", default="vmas/balance", help="BenchMARL's name for it")
    parser.add_argument("--model", default="mlp", help="the policy's model, such as gru")
    parser.add_argument("--critic", default="mlp", help="the critic's model")
    parser.add_argument("--unshared", action="store_true", help="give each agent its own parameters")
    parser.add_argument("--frames", type=int, default=1200, help="frames in a round")
    parser.add_argument("--rounds", type=int, default=1, help="rounds of collecting and training")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each; the times are their medians")
    parser.add_argument("--seed", type=int, default=0, help="of both libraries' runs")
    args = parser.parse_args()

    print(f"{args.task} on one thread of {processor()}. Pairs are TorchRL's, then rlcore's.\n")
    shows_returns = args.rounds > 1  # The first round is collected before any update.
    columns = ["Algorithm", "Actions", "Difference, first update", f"First {COMPARED_UPDATES}", "Training (s)"]
    columns += ["Whole run (s)", *["Last round's return"] * shows_returns]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    spawn = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn, start, ("torchrl",)) as plain,
        ProcessPoolExecutor(1, spawn, start, ("rlcore",)) as patched,
    ):
        for algorithm in args.algorithms:
            for actions in ALGORITHMS[algorithm]:
                theirs, ours = [], []
                for _ in range(args.repeats):
                    theirs.append(plain.submit(train, "torchrl", algorithm, actions, args, None).result())
                    ours.append(patched.submit(train, "rlcore", algorithm, actions, args, theirs[-1].weights).result())
                print(row(algorithm, actions, theirs, ours, shows_returns), flush=True)


if __name__ == "__main__":
    main()
