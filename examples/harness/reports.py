"""Finds the runs under some folders, and compares them: as curves, as a table, and as marl-eval's JSON."""

from __future__ import annotations

import contextlib
import csv
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from harness import curves
from harness.options import UsageError, choose_from
from harness.stored import CHECKPOINT, EARLIER, ENTRY, extra_of, origin

MARL_EVAL_NAMES = {"battle_won": "win_rate"}


@dataclass
class Result:
    """One run's folder. ``settings`` are its options but the seed and the logger, and ``entry`` its name in a sweep."""

    folder: Path
    rows: curves.Rows
    script: str
    settings: frozenset[str]
    entry: str | None
    extra: dict[str, Any]

    @property
    def is_finished(self) -> bool:
        return self.extra.get("finished", True) and len(self.rows) >= len(self.extra.get("rows", ()))


Lines = dict[str, list[Result]]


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


def _result(path: Path) -> Result:
    checkpoint, entry = path.with_name(CHECKPOINT), path.parent.parent / ENTRY
    script, options = origin(checkpoint)
    settings = frozenset(flattened({**options, "seed": None, "logger": None}))
    name = path.parent.parent.name if entry.exists() else None
    return Result(path.parent, read(path), script or str(path.parent), settings, name, extra_of(checkpoint))


def find(folders: Sequence[Path]) -> Lines:
    """Return the runs that differ only in the seed, by a label. An unfinished one is left out if others are whole."""
    found = [[x for x in one.rglob("metrics.csv") if EARLIER not in x.relative_to(one).parts] for one in folders]
    if not all(found):
        raise UsageError(f"There is no metrics.csv under {folders[found.index([])]}. Pass folders that hold runs.")
    alike: dict[tuple[str, frozenset[str]], list[Result]] = {}
    for one in map(_result, sorted({x.resolve() for paths in found for x in paths})):
        alike.setdefault((one.script, one.settings), []).append(one)
    lines: Lines = {}
    for (script, settings), every in alike.items():
        # A resumed run repeats the rows of the interrupted one, which is then no run of its own.
        runs = [a for a in every if not any(b.rows != a.rows == b.rows[: len(a.rows)] for b in every)]
        kept = [one for one in runs if one.is_finished] or [one for one in runs if one.rows]
        for one in [one for one in runs if not any(one is other for other in kept)]:
            print(f"Left out, since it is unfinished: {one.folder}")
        own = sorted(settings - frozenset.intersection(*[other for name, other in alike if name == script]))
        entry = every[0].entry
        is_named = entry and not any(others[0].entry == entry for others in alike.values() if others is not every)
        if kept:
            lines[(entry if is_named else " ".join([script, *own])) + " unfinished" * (not kept[0].is_finished)] = kept
    return lines


def _with_metric(lines: Lines, metric: str) -> dict[str, list[curves.Rows]]:
    """Return each line's rows, by a label that counts its runs."""
    for one in [one for runs in lines.values() for one in runs]:
        names = {name: None for row in one.rows for name in row}
        if metric not in names and (one.is_finished or not metric.startswith("eval_")):
            raise UsageError(
                f"{one.folder / 'metrics.csv'} has no {metric}. Pass --metric. {choose_from(metric, names)}"
            )
    kept = {name: [one.rows for one in runs if any(metric in row for row in one.rows)] for name, runs in lines.items()}
    return {f"{name} ({len(runs)} run{'s' * (len(runs) != 1)})": runs for name, runs in kept.items() if runs}


def _shown(scores: np.ndarray) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*curves.summary(scores))


def table(lines: Lines, metric: str) -> str:
    """Return each line's value at the last frame that all have reached, and at its best point up to there."""
    runs = _with_metric(lines, metric)
    if not runs:
        return f"No run has {metric} yet."
    across = curves.unit_of([rows for each in runs.values() for rows in each])
    aligned = {label: curves.aligned(each, metric, across) for label, each in runs.items()}
    last = min(places[-1] for places, _ in aligned.values())
    text = [f"| Runs | {metric} at {across} = {last:,.0f} | At its best |", "|---|---|---|"]
    for label, (places, scores) in aligned.items():
        there = np.array([np.interp(last, places, own) for own in scores])
        until = np.column_stack([scores[:, places < last], there])
        text.append(f"| {label} | {_shown(there)} | {_shown(until[:, curves.interquartile_mean(until).argmax()])} |")
    return "\n".join([*text, "", "Each is the runs' interquartile mean, with its 95% bootstrap interval."])


def plot(lines: Lines, metric: str, output: Path) -> None:
    drawn = {label: (metric, runs) for label, runs in _with_metric(lines, metric).items()}
    try:
        curves.draw(drawn, output, metric)
    except (ValueError, OSError) as error:
        raise UsageError(f"{output} cannot be drawn: {error}") from None


def _for_marl_eval(outcomes: Mapping[str, list[float]]) -> dict[str, list[float]]:
    names = {name: name.removeprefix("eval_") for name in outcomes}
    return {MARL_EVAL_NAMES.get(short, short): outcomes[name] for name, short in names.items()}


def write_json(lines: Lines, output: Path) -> None:
    """Write each evaluation episode's numbers as marl-eval reads them (Gorsane et al., 2022).

    It needs as many evaluations in every run, so each is cut to the shortest's.
    """
    runs = [(label, one) for label, each in lines.items() for one in each]
    if lacking := [one.folder for _, one in runs if not one.extra.get("evaluations")]:
        raise UsageError(f"{lacking[0]} has stored no evaluation's episodes. Pass only runs that evaluate.")
    counts, content = {len(one.extra["evaluations"]) for _, one in runs}, {}
    if len(counts) > 1:
        print(f"The runs have {min(counts)} to {max(counts)} evaluations. The JSON has each one's first {min(counts)}.")
    if not all(one.extra["absolute"] for _, one in runs):
        print("marl-eval's aggregates need absolute_metrics, which some runs lack. Set eval.absolute_metric=true.")
    for label, one in runs:
        options, evaluations = one.extra["options"], one.extra["evaluations"][: min(counts)]
        task = (
            options["env"]["scenario_name"] if isinstance(options.get("env"), dict) else options.get("env", one.script)
        )
        steps = {
            f"step_{number}": {"step_count": evaluation["frames"], **_for_marl_eval(evaluation["outcomes"])}
            for number, evaluation in enumerate(evaluations, 1)
        }
        steps |= {"absolute_metrics": _for_marl_eval(one.extra["absolute"])} if one.extra["absolute"] else {}
        name = " ".join(word for word in label.split() if not word.startswith(("env=", "env.scenario_name=")))
        own = content.setdefault("tasks", {}).setdefault(task, {}).setdefault(one.entry or name.replace(",", ";"), {})
        own[f"run_{len(own) + 1}"] = steps
    output.write_text(json.dumps(content), encoding="utf-8")
