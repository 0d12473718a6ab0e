"""A report's figures. They use no pyplot, so they leave the caller's figures and backend alone."""

import collections
import math
import os
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxrl_value.reports import statistics
from jaxrl_value.reports.cells import Cell, by_task
from jaxrl_value.storage.results import GREEDY

_SCORE = "Greedy return (IQM, 95% interval)"
_METRICS = {GREEDY: "Greedy return", "episode_return": "Training return"}
_COLOURED, _BEST = 10, 5  # with more than that many lines, the best five are coloured and the others grey
_MOST_ROWS, _MOST_PANELS, _MOST_LINES = 100, 16, 500
_GREY: dict[str, Any] = {"color": "0.72", "linewidth": 0.6, "zorder": 1}


def saved(figure: Figure, path: str | os.PathLike[str] | None) -> Figure:
    if path is not None:
        figure.savefig(path)
    return figure


def as_plain(text: object, width: int = 200) -> str:
    """A user's name as text, not as a formula."""
    return textwrap.fill(str(text), width, max_lines=3, placeholder=" …").replace("$", r"\$")


def _ranked(cells: Sequence[Cell], without: str | None = None) -> list[str]:
    """The labels from best to worst, by the mean of their places within each task."""
    places = collections.defaultdict(list)
    for members in by_task(cells, without).values():
        ordered = sorted(members, key=lambda cell: math.inf if math.isnan(cell.iqm) else -cell.iqm)
        for place, cell in enumerate(ordered):
            places[cell.label(without)].append(place / len(ordered))
    return sorted(places, key=lambda label: sum(places[label]) / len(places[label]))


def _colours(cells: Sequence[Cell], without: str | None = None) -> dict[str, Any]:
    labels = list(dict.fromkeys(cell.label(without) for cell in cells))
    labels = labels if len(labels) <= _COLOURED else _ranked(cells, without)[:_BEST]
    return dict(zip(labels, matplotlib.color_sequences["tab10"], strict=False))


def _notes(cells: Sequence[Cell], without: str | None = None) -> dict[str, str]:
    """Each label, with its diverged and unfinished runs."""
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for cell in cells:
        counts[cell.label(without)].update(diverged=int(cell.diverged.sum()), unfinished=cell.unfinished)
    notes = {label: ", ".join(f"{n} {what}" for what, n in count.items() if n) for label, count in counts.items()}
    return {label: f"{label} ({note})" if note else label for label, note in notes.items()}


def _in_panels(cells: Sequence[Cell], without: str | None = None) -> list[Cell]:
    """`cells`, unless their tasks are too many for a panel each. Then each environment's options join the labels."""
    if len(by_task(cells, without)) <= _MOST_PANELS:
        return list(cells)
    return [cell.with_options_in_label(without) for cell in cells]


def panel_grid(titles: list[str], height: float = 3.4, margin: float = 2.8, **options: Any) -> tuple[Figure, list[Any]]:
    columns = min(len(titles), max(4, math.isqrt(len(titles))))
    rows = math.ceil(len(titles) / columns)
    figure = Figure(
        figsize=((5.2 if columns == 1 else 3.8) * columns + margin, height * rows), dpi=120, layout="constrained"
    )
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for panel, title in zip(axes, titles, strict=False):
        panel.set_title(as_plain(title, 40), fontsize="medium")
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    for spare in axes[len(titles) :]:
        spare.remove()
    return figure, axes[: len(titles)]


def _legend(figure: Figure, colours: dict[str, Any], cells: Sequence[Cell], without: str | None = None) -> Figure:
    notes = _notes(cells, without)
    entries = {notes[label]: {"color": colour} for label, colour in colours.items()}
    if rest := [cell for cell in cells if cell.label(without) not in colours]:
        counts = {
            "diverged": sum(int(cell.diverged.sum()) for cell in rest),
            "unfinished": sum(cell.unfinished for cell in rest),
        }
        note = ", ".join(f"{n} {what}" for what, n in counts.items() if n)
        entries[f"{len(notes) - len(colours):,} others" + f" ({note})" * bool(note)] = _GREY
    lines = [matplotlib.lines.Line2D([], [], **style) for style in entries.values()]
    texts = [as_plain(label, 34) for label in entries]
    title = "Best by score" if rest else None
    figure.legend(lines, texts, loc="outside right center", frameon=False, fontsize="small", title=title)
    rows = sum(text.count("\n") + 1.5 for text in texts)
    figure.set_figheight(max(figure.get_figheight(), 0.15 * rows + 0.4))
    return figure


def has_greedy_curves(cells: Sequence[Cell]) -> bool:
    return all(np.isfinite(cell.metrics[GREEDY]).any(0).sum() >= 3 for cell in cells)


def curves(cells: Sequence[Cell], metric: str) -> Figure:
    """Training returns end in a diamond for the score, which shows when greedy play is far from exploring play."""
    cells = _in_panels(cells)
    tasks, colours = by_task(cells), _colours(cells)
    figure, axes = panel_grid(list(tasks))
    for panel, members in zip(axes, tasks.values(), strict=True):
        others = []
        drawn = set(members[:: math.ceil(len(members) / _MOST_LINES)])
        for cell in (c for c in members if metric in c.metrics and (c in drawn or c.label() in colours)):
            logged = np.isfinite(cell.metrics[metric]).any(0) | (metric != GREEDY)
            steps, values = cell.metrics["steps"][0, logged], cell.metrics[metric][:, logged]
            if cell.label() not in colours:
                others.append(np.column_stack([steps, statistics.middle(values)]))
                continue
            (middle, low, high), colour = statistics.band(values), colours[cell.label()]
            panel.plot(steps, middle, color=colour, marker="." if len(steps) < 15 else None)
            panel.fill_between(steps, low, high, color=colour, alpha=0.15, linewidth=0)
            if metric == "episode_return":
                panel.scatter(steps[-1], cell.iqm, color=colour, marker="D", edgecolors="white", zorder=3)
        if others:
            panel.add_collection(LineCollection(others, **_GREY))
            panel.autoscale_view()
        panel.set_xlim(left=0)
        panel.set_xlabel("Environment steps" + " (◆ greedy score)" * (metric == "episode_return"))
        panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes[0].set_ylabel(f"{_METRICS.get(metric, as_plain(metric))} (IQM, 95% band)")
    return _legend(figure, colours, cells)


def sensitivity(cells: Sequence[Cell], field: str) -> Figure:
    cells = _in_panels([cell for cell in cells if field in cell.setting], field)
    tasks, colours = by_task(cells, field), _colours(cells, field)
    values = list(dict.fromkeys(cell.setting[field] for cell in cells))
    numeric = all(type(value) in (int, float) for value in values)
    place = {value: value if numeric else i for i, value in enumerate(values)}
    figure, axes = panel_grid(list(tasks))
    for panel, members in zip(axes, tasks.values(), strict=True):
        lines = collections.defaultdict(list)
        for cell in sorted(members, key=lambda cell: place[cell.setting[field]]):
            interval = cell.interval if cell.label(field) in colours else (cell.iqm,) * 3
            lines[cell.label(field)].append((place[cell.setting[field]], *interval))
        others = [np.array(line)[:, :2] for label, line in lines.items() if label not in colours]
        if others:
            panel.add_collection(LineCollection(others, **_GREY))
            panel.scatter(*np.concatenate(others).T, s=6, **_GREY)
        for label in (label for label in colours if label in lines):
            x, middle, low, high = zip(*lines[label], strict=True)
            panel.plot(x, middle, marker="o" if len(x) <= 20 else ".", color=colours[label])
            panel.vlines(x, low, high, color=colours[label], alpha=0.6)
        if numeric and min(values) > 0 and max(values) >= 8 * min(values):
            panel.set_xscale("log")
            panel.minorticks_off()
        if not numeric:
            shown = values[:: math.ceil(len(values) / 12)]
            slant = {"rotation": 30, "ha": "right"} if sum(len(str(x)) for x in shown) > 36 else {}
            panel.set_xticks([place[x] for x in shown], [as_plain(x, 28) for x in shown], fontsize="small", **slant)
        elif len(values) <= 6:
            panel.set_xticks(values, [f"{x:.4g}" for x in values])
        panel.set_xlabel(as_plain(field))
    axes[0].set_ylabel(_SCORE)
    return _legend(figure, colours, cells, field)


def comparison(cells: Sequence[Cell], aggregate: pd.DataFrame | None) -> Figure:
    """A row for each agent and setting. Many rows are sorted by score, and only the best hundred are drawn."""
    merged = _in_panels(cells)
    tasks, colours, notes = by_task(merged), _colours(merged), _notes(merged)
    labels = list(notes) if len(notes) <= _COLOURED else _ranked(merged)[:_MOST_ROWS]
    rows = {label: y for y, label in enumerate(labels)}
    panels = {task: {c.label(): c.interval for c in members if c.label() in rows} for task, members in tasks.items()}
    if aggregate is not None and len(tasks) == len(by_task(cells)) > 1:
        panels["All, scaled to [0, 1]"] = {
            row.agent: (row.iqm, row.ci_low, row.ci_high) for row in aggregate.itertuples() if row.agent in rows
        }
    texts = [as_plain(textwrap.shorten(notes[label], 90, placeholder=" …")) for label in labels]
    spacing = 0.3 if len(labels) <= _COLOURED else 0.16
    figure, axes = panel_grid(
        list(panels), 1.3 + spacing * len(labels), 0.4 + 0.065 * max(map(len, texts)), sharey=True
    )
    for panel, bars in zip(axes, panels.values(), strict=True):
        y, shades = [rows[label] for label in bars], [colours.get(label, "0.45") for label in bars]
        middle, low, high = np.reshape(list(bars.values()), (-1, 3)).T
        panel.hlines(y, low, high, color=shades, linewidth=23 * spacing, alpha=0.45)
        panel.scatter(middle, y, color=shades, s=110 * spacing)
        panel.set_xlabel(_SCORE + f"\nThe best {len(labels)} of {len(notes):,}" * (len(labels) < len(notes)))
        panel.tick_params(labeltop=len(labels) > 30)
    axes[0].set_yticks(range(len(labels)), texts, fontsize="small")
    axes[0].set_ylim(len(labels) - 0.5, -0.5)
    return figure
