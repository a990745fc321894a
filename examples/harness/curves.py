"""Draws returns against frames: the mean of several runs, in the band from their lowest to their highest."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

Rows = Sequence[Mapping[str, float]]


def draw(lines: Mapping[str, tuple[str, Sequence[Rows]]], path: Path, title: str = "") -> None:
    """``lines`` maps a label to the name of a metric and the runs that share the line."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axis = figure.subplots()
    across = (
        "frames" if all(rows and rows[-1]["frames"] for _, runs in lines.values() for rows in runs) else "iteration"
    )
    for label, (metric, runs) in lines.items():
        points = [
            [(row[across], row[metric]) for row in rows if math.isfinite(row.get(metric, math.nan))] for rows in runs
        ]
        if curves := [np.array(one).T for one in points if one]:
            x = np.unique(np.concatenate([own for own, _ in curves]))
            y = np.array([np.interp(x, *curve, left=np.nan, right=np.nan) for curve in curves])
            (line,) = axis.plot(x, np.nanmean(y, 0), marker=".", label=label)
            axis.fill_between(x, np.nanmin(y, 0), np.nanmax(y, 0), color=line.get_color(), alpha=0.2, linewidth=0)
            axis.legend(fontsize="small")
    axis.set(xlabel=across, ylabel="mean return", title=title)
    figure.savefig(path, dpi=100)
