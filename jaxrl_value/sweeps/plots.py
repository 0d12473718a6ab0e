"""A report's figures. They use no pyplot, so they leave the caller's figures and backend alone."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl_value.sweeps import statistics
from jaxrl_value.sweeps.cells import Cell, by_task

_SCORE = "Greedy return (IQM, 95% interval)"


def saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        figure.savefig(path)
    return figure


def _plain(text: object) -> str:
    """A user's name as text, not as a formula."""
    return str(text).replace("$", r"\$")


def _styles(labels: list[str]) -> dict[str, dict[str, Any]]:
    colours, dashes = matplotlib.color_sequences["tab10"], ("-", "--", ":", "-.")
    return {
        x: {"color": colours[i % 10], "linestyle": dashes[i // 10 % 4]} for i, x in enumerate(dict.fromkeys(labels))
    }


def _grid(titles: list[str], height: float = 3.4, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), 4)
    rows = math.ceil(len(titles) / columns)
    figure = Figure(figsize=(3.8 * columns + 2.6, height * rows), dpi=120, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(_plain(title))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def _legend(figure: Figure, lines: dict[str, Any]) -> Figure:
    figure.legend(lines.values(), map(_plain, lines), loc="outside right center", frameon=False, fontsize="small")
    return figure


def _noted(label: str, cells: Sequence[Cell], without: str | None = None) -> str:
    diverged = sum(cell.diverged.sum() for cell in cells if cell.label(without) == label)
    return f"{label} ({diverged} diverged)" if diverged else label


def curves(cells: Sequence[Cell]) -> Figure:
    envs, styles, lines = by_task(cells), _styles([cell.label() for cell in cells]), {}
    figure, axes = _grid(list(envs))
    for panel, members in zip(axes, envs.values(), strict=True):
        for cell in members:
            steps, style = cell.metrics["steps"][0], styles[cell.label()]
            middle, low, high = statistics.band(cell.metrics["episode_return"])
            (lines[_noted(cell.label(), cells)],) = panel.plot(steps, middle, **style)
            panel.fill_between(steps, low, high, color=style["color"], alpha=0.15, linewidth=0)
        panel.set_xlabel("Environment steps")
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].set_ylabel("Training return (IQM, 95% band)")
    return _legend(figure, lines)


def _bars(cells: Sequence[Cell]) -> Iterator[tuple[float, float, float]]:
    return (statistics.iqm_interval(cell.score) for cell in cells)


def sensitivity(cells: Sequence[Cell], field: str) -> Figure:
    cells = [cell for cell in cells if field in cell.setting]
    envs, styles, lines = by_task(cells, field), _styles([cell.label(field) for cell in cells]), {}
    values = list(dict.fromkeys(cell.setting[field] for cell in cells))
    numeric = all(type(value) in (int, float) for value in values)
    place = {value: value if numeric else i for i, value in enumerate(values)}
    figure, axes = _grid(list(envs))
    for panel, members in zip(axes, envs.values(), strict=True):
        for label, style in styles.items():
            line = sorted(
                (cell for cell in members if cell.label(field) == label), key=lambda c: place[c.setting[field]]
            )
            if line:
                x, (middle, low, high) = [place[cell.setting[field]] for cell in line], zip(*_bars(line), strict=True)
                (lines[_noted(label, cells, field)],) = panel.plot(x, middle, marker="o", **style)
                panel.vlines(x, low, high, color=style["color"], alpha=0.6)
        if numeric and min(values) > 0 and max(values) >= 8 * min(values):
            panel.set_xscale("log")
            panel.minorticks_off()
        if len(values) <= 10 or not numeric:
            panel.set_xticks(list(place.values()), [f"{x:g}" if numeric else _plain(x) for x in values])
        panel.set_xlabel(_plain(field))
    axes[0].set_ylabel(_SCORE)
    return _legend(figure, lines)


def comparison(cells: Sequence[Cell], aggregate: pd.DataFrame) -> Figure:
    envs, styles = by_task(cells), _styles([cell.label() for cell in cells])
    panels = {
        env: dict(zip((c.label() for c in members), _bars(members), strict=True)) for env, members in envs.items()
    }
    if len(envs) > 1:
        panels["All, scaled to [0, 1]"] = {
            row.agent: (row.iqm, row.ci_low, row.ci_high) for row in aggregate.itertuples()
        }
    figure, axes = _grid(list(panels), min(1.3 + 0.3 * len(styles), 60), sharey=True)
    for panel, bars in zip(axes, panels.values(), strict=True):
        for y, (label, style) in enumerate(styles.items()):
            middle, low, high = bars.get(label, (np.nan,) * 3)
            panel.hlines(y, low, high, color=style["color"], linewidth=7, alpha=0.45)
            panel.plot(middle, y, "o", color=style["color"])
        panel.set_xlabel(_SCORE)
    axes[0].set_yticks(range(len(styles)), [_plain(_noted(label, cells)) for label in styles])
    axes[0].set_ylim(len(styles) - 0.5, -0.5)
    return figure
