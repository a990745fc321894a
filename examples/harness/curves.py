"""Sums runs up at equal frames: their interquartile mean, with a bootstrap interval (Agarwal et al., 2021)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

Rows = Sequence[Mapping[str, float]]
POINTS, RESAMPLES = 200, 2000


def interquartile_mean(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    return stats.trim_mean(scores, 0.25, axis=axis)


def summary(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the interquartile mean of ``[runs, ...]``, and the ends of its 95% interval."""
    middle = interquartile_mean(scores)
    if len(scores) == 1:
        return middle, middle, middle
    how = {"method": "percentile", "n_resamples": RESAMPLES, "rng": np.random.default_rng(0)}
    return middle, *stats.bootstrap((scores,), interquartile_mean, **how).confidence_interval


def points(rows: Rows, metric: str, across: str) -> np.ndarray:
    """Return the places at which a run has a metric, and its values there: ``[2, points]``."""
    found = [(row[across], row[metric]) for row in rows if math.isfinite(row.get(metric, math.nan))]
    return np.array(found).reshape(-1, 2).T


def aligned(runs: Sequence[Rows], metric: str, across: str) -> tuple[np.ndarray, np.ndarray]:
    """Return places that all runs with the metric cover, and each one's value there, ``[runs, places]``."""
    curves = [curve for rows in runs if (curve := points(rows, metric, across)).size]
    if not curves:
        return np.zeros(0), np.zeros((0, 0))
    last = min(x[-1] for x, _ in curves)
    first = min(max(x[0] for x, _ in curves), last)  # Runs of whole episodes evaluate a few frames apart.
    places = np.unique([first, *[x for x in curves[0][0] if first < x < last], last])
    places = places if len(places) <= POINTS else np.linspace(first, last, POINTS)
    return places, np.array([np.interp(places, *curve) for curve in curves])


def unit_of(runs: Sequence[Rows]) -> str:
    return "frames" if all(rows and rows[-1]["frames"] for rows in runs) else "iteration"


def draw_line(axis: Axes, runs: Sequence[Rows], metric: str, across: str, **style: object) -> None:
    places, scores = aligned(runs, metric, across)
    if len(places):
        middle, low, high = summary(scores)
        (line,) = axis.plot(places, middle, marker=".", **style)
        axis.fill_between(places, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axis.legend(fontsize="small")


def draw(lines: Mapping[str, tuple[str, Sequence[Rows]]], path: Path, title: str = "") -> None:
    """``lines`` maps a label to the name of a metric and the runs that share the line."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axis, across = figure.subplots(), unit_of([rows for _, runs in lines.values() for rows in runs])
    for label, (metric, runs) in lines.items():
        draw_line(axis, runs, metric, across, label=label)
    axis.set(xlabel=across, title=title)
    figure.savefig(path, dpi=100)
