"""The ratios as one picture."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.table import headline

COLORS = {True: "#4c9f70", False: "#d9694f", None: "#9aa0a6"}  # by whether the must is met


def plot_ratios(results: dict[str, Any], path: Path) -> None:
    """A bar from 1× to each workload's ratio, with its targets. Draws nothing where there is no ratio."""
    rows = {name: result for name, result in results["workloads"].items() if "ratio" in result}
    if not rows:
        return
    figure = Figure(figsize=(9, 1.6 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{name} against {row['fastest_other']}" for name, row in rows.items()]
    colors = [COLORS[row["met"].get("must")] for row in rows.values()]
    axes.barh(labels, [row["ratio"] - 1 for row in rows.values()], left=1, height=0.6, color=colors)
    for level, fill in [("must", "black"), ("goal", "white")]:
        bars = [row[level] or float("nan") for row in rows.values()]
        axes.plot(bars, labels, "D", color="black", markerfacecolor=fill, markersize=5, label=level)
    for label, row in zip(labels, rows.values(), strict=True):
        axes.text(1.01, label, f"{row['ratio']:.2f}×", transform=axes.get_yaxis_transform(), va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.set(xscale="log", xlabel="Our rate over the fastest other side's (green: must met, red: missed)")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}×", minor_formatter=NullFormatter())
    axes.invert_yaxis()
    figure.suptitle(headline(results), fontsize=9)
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    figure.savefig(path, dpi=130)
