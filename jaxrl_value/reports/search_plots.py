"""The figure of a search."""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from jaxrl_value.reports.plots import as_plain, panel_grid

_RING: dict[str, Any] = {"facecolors": "none", "edgecolors": "black", "marker": "s", "s": 70}


def overview(trials: pd.DataFrame, scales: dict[str, str | None], importance: dict[str, float]) -> Figure:
    """`trials` is `SearchResult.trials`. `scales` has each field's column, with None for one of choices."""
    fields = list(importance | scales)
    figure, axes = panel_grid(["What mattered"] * bool(importance) + ["Trials in order", *fields], 3.0, 1.8)
    if importance:
        bars = axes.pop(0)
        bars.barh(range(len(importance)), list(importance.values()), tick_label=[as_plain(x, 24) for x in importance])
        bars.set(xlabel="Share of importance (PED-ANOVA)", ylim=(len(importance) - 0.5, -0.5))
    for panel, column in zip(axes, ["trial", *fields], strict=True):
        if scale := scales.get(column, "linear"):
            x = pd.to_numeric(trials[column], errors="coerce")
            x = x.where(((x > 0) | (scale == "linear")) & ((x < 1) | (scale != "logit")))  # the agent as given may not
            panel.set_xscale(scale)
            panel.xaxis.set(major_formatter=FuncFormatter(lambda x, _: f"{x:g}"), minor_formatter=NullFormatter())
        else:
            codes, choices = pd.factorize(trials[column].map(str, na_action="ignore"), sort=True)
            x = pd.Series(codes).where(codes >= 0)
            slant = {"rotation": 30, "ha": "right"} if sum(map(len, choices)) > 30 else {}
            panel.set_xticks(range(len(choices)), [as_plain(text, 28) for text in choices], fontsize="small", **slant)
        _scores(panel, x, trials)
    axes[0].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize="small")
    return figure


def _scores(panel: Any, x: pd.Series, trials: pd.DataFrame) -> None:
    last = trials["score"].fillna(trials["early_score"])
    layers: list[tuple[str, pd.Series, dict[str, Any]]] = [
        ("Early runs", trials["early_score"], {"color": "0.72", "s": 12}),
        ("Full runs", trials["score"], {"color": "tab:blue", "s": 22}),
        ("Diverged", last.where(trials["diverged"] > 0), {"color": "tab:red", "marker": "x"}),
        ("As given", last.where(trials["trial"] == 0), _RING),
        ("Winner", last.where(trials["status"] == "winner"), {"color": "tab:orange", "marker": "*", "s": 130}),
    ]
    for label, y, style in layers:
        if y.notna().any():
            panel.scatter(x, y, label=label, **style)
    panel.set_ylabel("Mean score")
