"""Runs an experiment, compares runs, or evaluates, renders or exports a run's policy.

python examples/runs.py sweep FOLDER [option=value ...] --algorithms qmix mappo [--seeds 0 1 2] [--jobs 2]
python examples/runs.py plot|table|json FOLDER [FOLDER ...] [--metric eval_return] [--output curves.png]
python examples/runs.py evaluate|render|export RUN [option=value ...]

An algorithm is iql, vdn, qmix, ippo or mappo, with EPyMARL's settings, or a script, such as qmix_vdn. In quotes it may
have options of its own. RUN is a run's folder or a checkpoint. Runs that differ only in the seed share a line.
"""

from __future__ import annotations

import argparse
import json
import re
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from harness import UsageError, reports
from harness.stored import find_checkpoint, origin
from harness.sweep import sweep


def use(command: str, run: Path, overrides: Sequence[str]) -> None:
    """Have the run's own script build its networks, load them and carry out the command."""
    checkpoint = find_checkpoint(run)
    name = origin(checkpoint)[0]
    script = next(Path(__file__).resolve().parent.rglob(f"{name}.py"), None)
    if script is None:
        raise UsageError(f"{checkpoint} names no example. Run its script with: resume={run} command={command}")
    sys.path[0] = str(script.parent)
    sys.argv[1:] = [f"resume={json.dumps(str(checkpoint), ensure_ascii=False)}", f"command={command}", *overrides]
    runpy.run_path(str(script), run_name="__main__")


def report(command: str, folders: Sequence[Path], metric: str, output: Path | None) -> None:
    lines = reports.find(folders)
    if command == "json":
        reports.write_json(lines, output)
    else:
        print(reports.table(lines, metric))
    if command == "plot":
        reports.plot(lines, metric, output)
    if output is not None:
        print(f"Saved {output}")


def experiment(folder: Path, algorithms: list[str], seeds: list[int], options: list[str], jobs: int) -> None:
    sweep(folder, algorithms, seeds, options, jobs)
    lines = reports.find([folder])
    evaluates = all(one.extra.get("evaluations") for runs in lines.values() for one in runs)
    metric = "eval_return" if evaluates else "train_return"
    print(reports.table(lines, metric))
    reports.plot(lines, metric, folder / "curves.png")
    if evaluates:
        reports.write_json(lines, folder / "marl_eval.json")
    print(f"Saved curves.png{' and marl_eval.json' * evaluates} in {folder}")


def _is_option(word: str) -> bool:
    return re.match(r"[+~\w.]+=", word) is not None


def _sorted_out(given: argparse.Namespace, rest: list[str]) -> tuple[list[str], list[int], list[str]]:
    """Return a sweep's algorithms, seeds and options. An option may stand anywhere, also after a list."""
    words = [*given.options, *given.algorithms, *given.seeds, *rest]
    algorithms, seeds = ([word for word in one if not _is_option(word)] for one in (given.algorithms, given.seeds))
    if not (algorithms and seeds and all(map(str.isdecimal, seeds)) and all(map(_is_option, given.options))):
        raise UsageError("Pass options as name=value, --algorithms by their names, and --seeds as numbers.")
    file = [f"--config-name={given.config_name}"] if given.config_name else []
    return algorithms, [int(seed) for seed in seeds], [*file, *filter(_is_option, words)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("evaluate", "render", "export"):
        one = commands.add_parser(name)
        one.add_argument("run", type=Path)
        one.add_argument("overrides", nargs="*")
    for name, output in {"plot": Path("curves.png"), "table": None, "json": Path("marl_eval.json")}.items():
        one = commands.add_parser(name)
        one.add_argument("folders", nargs="+", type=Path)
        one.set_defaults(metric="train_return", output=output)
        if name != "json":
            one.add_argument("--metric")
        if name != "table":
            one.add_argument("--output", type=Path)
    one = commands.add_parser("sweep", allow_abbrev=False)
    one.add_argument("folder", type=Path)
    one.add_argument("options", nargs="*")
    one.add_argument("--algorithms", nargs="+", required=True)
    one.add_argument("--seeds", nargs="+", default=["0", "1", "2"])
    one.add_argument("--jobs", type=int, default=1, help="how many runs go at once")
    one.add_argument("--config-name", "-cn", help="a file of options for all runs")
    given, rest = parser.parse_known_args()
    if rest and (given.command != "sweep" or not all(map(_is_option, rest))):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if given.command == "sweep":
            experiment(given.folder, *_sorted_out(given, rest), given.jobs)
        elif "folders" in given:
            report(given.command, given.folders, given.metric, given.output)
        else:
            use(given.command, given.run, given.overrides)
    except (UsageError, FileNotFoundError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
