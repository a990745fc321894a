"""Runs MAPPO and QMIX beside EPyMARL's own code, on Level-Based Foraging.

python benchmarks/epymarl.py CHECKOUT speed [--rounds 3]
python benchmarks/epymarl.py CHECKOUT curves [--seeds 3] [--jobs 2] [--folder runs/epymarl] [--chart epymarl.png]

CHECKOUT is a clone of github.com/uoe-agents/epymarl. Its code also imports smaclite, and this script needs psutil.
A finished run of ``curves`` stays in ``--folder`` and is not repeated.
"""

from __future__ import annotations

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from timing import processor

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "examples"))

from harness import curves  # noqa: E402


class Setting(NamedTuple):
    """An algorithm's options in both libraries, and the task and length of its curves."""

    script: str
    ours: list[str]
    theirs: dict[str, object]
    task: str
    frames: int
    every: int


TUNED = {"lr": 3e-4, "target_update_interval_or_tau": 0.01, "epsilon_anneal_time": 200_000, "evaluation_epsilon": 0.05}
SETTINGS = {
    "mappo": Setting(
        "episodic_ppo", ["model.recurrent=false"], {"use_rnn": False}, "Foraging-8x8-2p-2f-v3", 135_000, 15_000
    ),
    "qmix": Setting(
        "episodic_q",
        ["--config-name=epymarl_lbf"],
        {"use_rnn": True, **TUNED},
        "Foraging-2s-8x8-2p-2f-coop-v3",
        400_000,
        50_000,
    ),
}
LIBRARIES = ("EPyMARL", "rlcore")
SPEED_TASK, SPEED_FRAMES, WARM_FRAMES = "Foraging-8x8-2p-2f-coop-v3", 30_000, 10_000


def train(checkout: Path, library: str, name: str, setting: Setting, seed: int, folder: Path, tests: bool) -> None:
    if library == "rlcore":
        options = {"env.scenario_name": setting.task, "collector.frames": setting.frames, "seed": seed}
        options |= {"eval.frames": setting.every * tests, "eval.absolute_metric": False, "hydra.run.dir": "."}
        script = HERE.parent / "examples" / "multiagent" / f"{setting.script}.py"
        command = [script, *setting.ours, *[f"{key}={value}" for key, value in options.items()]]
    else:
        # It counts each interval from its last evaluation, so they drift. Its clock stands still during them.
        options = {"seed": seed, "t_max": setting.frames + 500 * (setting.frames // setting.every + 1)}
        options |= {"test_interval": setting.every, "test_nepisode": 100 if tests else 1, **setting.theirs}
        options["env_args"] = {"key": f"lbforaging:{setting.task}", "time_limit": 50}
        command = [HERE / "epymarl_run.py", checkout, name, json.dumps(options), "."]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "log.txt", "wb") as log:
        subprocess.run([sys.executable, *command], cwd=folder, stdout=log, stderr=log, check=True)
    (folder / "finished").touch()


def rows_of(folder: Path) -> curves.Rows:
    with open(folder / "metrics.csv", encoding="utf-8") as file:
        return [{name: float(x) for name, x in row.items() if x} for row in csv.DictReader(file)]


def speed(checkout: Path, rounds: int) -> None:
    """Print the frames per CPU-second after a warm-up, in which the buffer fills and the update compiles."""
    print(f"{processor()}\n\n| Algorithm | EPyMARL | rlcore | Ratio | Each round's |\n|---|---|---|---|---|")
    for name, setting in SETTINGS.items():
        setting, rates = setting._replace(task=SPEED_TASK, frames=SPEED_FRAMES, every=WARM_FRAMES), []
        for seed in range(rounds):
            for library in LIBRARIES:
                with tempfile.TemporaryDirectory() as folder:
                    train(checkout, library, name, setting, seed, Path(folder), tests=False)
                    first, *_, last = (row for row in rows_of(Path(folder)) if row["frames"] >= WARM_FRAMES)
                rates.append((last["frames"] - first["frames"]) / (last["cpu_seconds"] - first["cpu_seconds"]))
        theirs, ours = rates[::2], rates[1::2]
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        middles = "{:,.0f} | {:,.0f} | {:.1f}".format(*map(statistics.median, (theirs, ours, ratios)))
        print(f"| {name.upper()} | {middles} | {', '.join(f'{x:.1f}' for x in ratios)} |", flush=True)


def compare(checkout: Path, root: Path, seeds: int, jobs: int, chart: Path | None) -> None:
    folders = {
        (library, name, seed): root / library.lower() / name / str(seed)
        for seed in range(seeds)
        for name in SETTINGS
        for library in LIBRARIES
    }
    with ThreadPoolExecutor(jobs) as pool:
        started = [
            pool.submit(train, checkout, library, name, SETTINGS[name], seed, folder, True)
            for (library, name, seed), folder in folders.items()
            if not (folder / "finished").exists()
        ]
        for one in started:
            one.result()

    figure = Figure(figsize=(9, 5.5), layout="constrained")
    print(f"{processor()}\n\n| Algorithm | Library | Mean over the curve | At the end | CPU-seconds |\n{'|---' * 5}|")
    for (name, setting), axes in zip(SETTINGS.items(), figure.subplots(2, 2, sharey="row"), strict=True):
        places = np.arange(setting.every, setting.frames + 1, setting.every)
        for library in LIBRARIES:
            runs = []
            for seed in range(seeds):
                rows = rows_of(folders[library, name, seed])
                values = [np.interp(places, *curves.points(rows, x, "frames")) for x in ("eval_return", "cpu_seconds")]
                runs.append(values)
            returns, seconds = np.moveaxis(runs, 1, 0)
            middle, low, high = curves.summary(returns)
            for axis, across in zip(axes, (places / 1000, seconds.mean(0) / 60), strict=True):
                (line,) = axis.plot(across, middle, marker=".", label=library)
                axis.fill_between(across, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
            cells = [", ".join(f"{x:.2f}" for x in each) for each in (returns.mean(1), returns[:, -1])]
            print(f"| {name.upper()} | {library} | {' | '.join(cells)} | {seconds[:, -1].mean():,.0f} |")
        axes[0].set(title=f"{name.upper()} on {setting.task}", xlabel="thousands of frames", ylabel="evaluation return")
        axes[1].set(title="The same runs against time", xlabel="CPU-minutes", xlim=0)
        axes[0].legend()
    if chart:
        figure.savefig(chart, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("measure", choices=("speed", "curves"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    parser.add_argument("--folder", type=Path, default=Path("runs/epymarl"))
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    if not (args.checkout / "src" / "run.py").exists():
        parser.error(f"{args.checkout} has no src/run.py. Pass a clone of EPyMARL.")
    if args.measure == "speed":
        speed(args.checkout.resolve(), args.rounds)
    else:
        compare(args.checkout.resolve(), args.folder.resolve(), args.seeds, args.jobs, args.chart)


if __name__ == "__main__":
    main()
