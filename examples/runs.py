"""Evaluates, renders or exports a run's policy, or draws the curves of several runs.

python examples/runs.py evaluate|render|export RUN [option=value ...]
python examples/runs.py plot FOLDER [FOLDER ...] [--metric eval_return] [--output curves.png]

RUN is a run's folder or its checkpoint. plot finds every run under its folders, and those that differ only in the seed
share a line.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import json
import runpy
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from harness import UsageError, curves
from harness.options import choose_from
from harness.stored import CHECKPOINT, EARLIER, find_checkpoint, origin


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


def flattened(options: Mapping[str, object], prefix: str = "") -> set[str]:
    each = [
        flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}={value}"}
        for name, value in options.items()
    ]
    return set().union(*each)


def read(path: Path) -> curves.Rows:
    with open(path, newline="", encoding="utf-8") as file, contextlib.suppress(ValueError, TypeError):
        rows = [{name: float(x) for name, x in row.items() if x} for row in csv.DictReader(file)]
        if all("frames" in row and "iteration" in row for row in rows):
            return rows
    raise UsageError(f"{path} is not from one of these examples. Pass only the folders that hold their runs.")


def plot(folders: Sequence[Path], metric: str, output: Path) -> None:
    alike: dict[tuple[str, frozenset[str]], list[curves.Rows]] = {}
    found = [[x for x in one.rglob("metrics.csv") if EARLIER not in x.relative_to(one).parts] for one in folders]
    if not all(found):
        raise UsageError(f"There is no metrics.csv under {folders[found.index([])]}. Pass folders that hold runs.")
    for path in sorted({x.resolve() for paths in found for x in paths}):
        rows = read(path)
        names = {name: None for row in rows for name in row}
        if rows and metric not in names:
            raise UsageError(f"{path} has no {metric}. Pass --metric. {choose_from(metric, names)}")
        script, options = origin(path.with_name(CHECKPOINT))
        settings = frozenset(flattened({**options, "seed": None, "logger": None}))
        alike.setdefault((script or str(path.parent), settings), []).extend([rows] if rows else [])
    lines = {}
    for (script, settings), every in alike.items():
        # A resumed run repeats the rows of the interrupted one, which is then no run of its own.
        runs = [one for one in every if not any(other != one and other[: len(one)] == one for other in every)]
        common = frozenset.intersection(*[other for name, other in alike if name == script])
        label = f"{' '.join([script, *sorted(settings - common)])} ({len(runs)} run{'s' * (len(runs) != 1)})"
        lines[label] = (metric, runs)
        if last := [[row[metric] for row in rows if metric in row][-1] for rows in runs]:
            print(f"{label}: last {metric} {sum(last) / len(last):.2f}, from {min(last):.2f} to {max(last):.2f}")
    try:
        curves.draw(lines, output, metric)
    except (ValueError, OSError) as error:
        raise UsageError(f"{output} cannot be drawn: {error}") from None
    print(f"Saved {output}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in ("evaluate", "render", "export"):
        one = commands.add_parser(name)
        one.add_argument("run", type=Path)
        one.add_argument("overrides", nargs="*")
    one = commands.add_parser("plot")
    one.add_argument("folders", nargs="+", type=Path)
    one.add_argument("--metric", default="train_return")
    one.add_argument("--output", type=Path, default=Path("curves.png"))
    given = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        if given.command == "plot":
            plot(given.folders, given.metric, given.output)
        else:
            use(given.command, given.run, given.overrides)
    except (UsageError, FileNotFoundError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
