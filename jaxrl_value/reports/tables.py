"""Tables and figures over one or more sweeps."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_value.errors import InputError, check_number, unknown
from jaxrl_value.reports import statistics
from jaxrl_value.reports.cells import NOTES, Cell, Sweep, by_task, cells_of
from jaxrl_value.storage.results import GREEDY

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_EXACT = "exact_return", "optimal_return", "q_error", "overestimation"
Pathlike = str | os.PathLike[str]


class Tables:
    """The tables and figures of some sweeps. `Report` is the same, and also opens folders."""

    def __init__(self, *sweeps: Sweep) -> None:
        self.cells = cells_of(sweeps)
        self._finished = [cell for cell in self.cells if cell.seeds]

    def summary(self, threshold: float | None = None) -> "pd.DataFrame":
        """A row for each agent, environment and setting: the scores' IQM with its 95% interval, and diverged seeds.

        With a `threshold`: how many seeds' training returns reached it, and the median steps and seconds that took
        over all seeds, which is infinite unless more than half did.
        """
        if threshold is not None:
            check_number("threshold", threshold)
        unfinished = any(cell.unfinished for cell in self.cells)
        names, figures = (
            _frame([cell.names for cell in self.cells]),
            [_figures(cell, threshold, unfinished) for cell in self.cells],
        )
        return names.join(_frame(figures).rename(columns=lambda name: f"{name}_now" if name in names else name))

    def aggregate(self) -> "pd.DataFrame":
        """A row for each agent and setting: the IQM over all environments, with its stratified interval.

        With several environments, each one's scores are first scaled to [0, 1] by its worst and best run here.
        """
        every = {
            task: np.concatenate([cell.score for cell in cells]) for task, cells in by_task(self._finished).items()
        }

        ranges = {task: (scores.min(), np.ptp(scores) or 1) for task, scores in every.items()}

        def interval(cells: dict[str, Cell]) -> tuple[float, float, float]:
            if len(every) == 1:
                return next(iter(cells.values())).interval
            return statistics.iqm_interval(
                *((c.score - ranges[task][0]) / ranges[task][1] for task, c in cells.items())
            )

        rows = [
            (label, len(cells), *interval(cells), _diverged(*cells.values()))
            for label, cells in self._by_label().items()
        ]
        return _frame(rows, columns=["agent", "envs", "iqm", "ci_low", "ci_high", "diverged"])

    def improvement(self, over: str | None = None) -> "pd.DataFrame":
        """The probability that a run of each agent beats one of `over`, in the environments that they share.

        `over` is a name in `aggregate`'s first column; by default the first.
        """
        groups = self._by_label()
        over = next(iter(groups), None) if over is None else over
        if over not in groups and over is not None:
            raise InputError(f"No agent is called {over!r} here. Choices: {', '.join(groups)}.")
        rows = []
        for label, cells in groups.items():
            if label != over and (shared := [env for env in cells if env in groups[str(over)]]):
                ours, theirs = ([side[env].score for env in shared] for side in (cells, groups[str(over)]))
                rows.append((label, over, *statistics.improvement(ours, theirs)))
        return _frame(rows, columns=["agent", "over", "probability", "ci_low", "ci_high"])

    def to_frame(self) -> "pd.DataFrame":
        """The metrics, with a row for each run and log point."""
        import pandas as pd

        cells = self._finished
        sizes = [cell.metrics["steps"].size for cell in cells]
        names = _frame([cell.names for cell in cells])

        def column(values: Callable[[Cell], Any]) -> np.ndarray:
            return np.concatenate(
                [np.broadcast_to(values(c), c.metrics["steps"].shape).ravel() for c in cells] or [np.zeros(0)]
            )

        logs = {"seed": column(lambda c: np.array(c.seeds)[:, None]), "diverged": column(lambda c: c.diverged[:, None])}
        for name in dict.fromkeys(name for cell in cells for name in cell.metrics):
            logs[f"{name}_now" if name in names else name] = column(lambda c, name=name: c.metrics.get(name, np.nan))  # type: ignore[misc]
        return pd.concat([names.loc[names.index.repeat(sizes)].reset_index(drop=True), pd.DataFrame(logs)], axis=1)

    def plot(self, path: Pathlike | None = None, metric: str | None = None) -> "Figure":
        """A matplotlib figure of a metric: the IQM over seeds with its 95% band, a panel per environment.

        By default it is "greedy_return" if every setting has three points of it, and else "episode_return".
        """
        from jaxrl_value.reports import plots

        cells = self._to_draw()
        known = dict.fromkeys(name for cell in cells for name in cell.metrics)
        if metric is not None and metric not in known:
            raise unknown("metric", metric, known)
        metric = metric or (GREEDY if plots.has_greedy_curves(cells) else "episode_return")
        return plots.saved(plots.curves(cells, metric), path)

    def plot_sensitivity(self, field: str | None = None, path: Pathlike | None = None) -> "Figure":
        """Final scores against a field of the grid; by default the first."""
        from jaxrl_value.reports import plots

        fields = self.fields()
        if not fields or (field is not None and field not in fields):
            raise InputError(f"A sensitivity plot needs a field of the grid. Choices: {', '.join(fields) or 'none'}.")
        return plots.saved(plots.sensitivity(self._finished, field or fields[0]), path)

    def plot_comparison(self, path: Pathlike | None = None) -> "Figure":
        """Final scores of every agent and setting, in each environment and over all of them."""
        from jaxrl_value.reports import plots

        return plots.saved(
            plots.comparison(self._to_draw(), self.aggregate() if len(by_task(self._finished)) > 1 else None), path
        )

    def fields(self) -> list[str]:
        """The fields that some sweep varies."""
        return list(dict.fromkeys(name for cell in self._finished for name in cell.setting if name not in NOTES))

    def write(self, folder: Pathlike, threshold: float | None = None) -> list[Path]:
        """Write the tables as CSV and the figures as PNG, and return their paths."""
        from jaxrl_value.reports import plots

        folder = Path(folder)
        tables = {"summary": self.summary(threshold), "metrics": self.to_frame()}
        figures = {"curves": self.plot(), "comparison": self.plot_comparison()} if self._finished else {}
        if figures and plots.has_greedy_curves(self._finished):
            figures["training"] = self.plot(metric="episode_return")
        if len(self._by_label()) > 1:
            tables |= {"aggregate": self.aggregate(), "improvement": self.improvement()}
        figures |= {f"sensitivity-{i + 1}": self.plot_sensitivity(field) for i, field in enumerate(self.fields())}
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            as_text(table).to_csv(folder / f"{name}.csv", index=False)
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png")
        return [*(folder / f"{name}.csv" for name in tables), *(folder / f"{name}.png" for name in figures)]

    def _by_label(self) -> dict[str, dict[str, Cell]]:
        groups: dict[str, dict[str, Cell]] = {}
        for cell in self._finished:
            groups.setdefault(cell.label(), {})[cell.task()] = cell
        return groups

    def _to_draw(self) -> list[Cell]:
        if not self._finished:
            raise InputError("No run has finished yet, so there is nothing to draw.")
        return self._finished


def _frame(rows: list[Any], columns: list[str] | None = None) -> "pd.DataFrame":
    import pandas as pd  # late: it takes a third of a second

    return pd.DataFrame(rows, columns=columns)


def _diverged(*cells: Cell) -> int:
    return sum(int(cell.diverged.sum()) for cell in cells)


def _figures(cell: Cell, threshold: float | None, unfinished: bool) -> dict[str, Any]:
    row: dict[str, Any] = {"seeds": len(cell.seeds)} | ({"unfinished": cell.unfinished} if unfinished else {})
    row |= dict(zip(("iqm", "ci_low", "ci_high"), cell.interval, strict=True)) | {"diverged": _diverged(cell)}
    if not cell.seeds:
        return row
    row |= {"steps": int(cell.metrics["steps"][0, -1]), "final_epsilon": float(cell.metrics["epsilon"][:, -1].mean())}
    row |= {name: float(np.median(cell.scores[name])) for name in _EXACT if name in cell.scores}
    if cell.clipped.any():
        row["clipped"] = float(cell.clipped.max())
    if threshold is not None:
        for clock in "steps", "seconds":
            taken = statistics.first_reached(cell.metrics["episode_return"], cell.metrics[clock], threshold)
            row |= {"reached": int(np.isfinite(taken).sum()), f"{clock}_to_threshold": float(np.median(taken))}
    return row


def as_text(table: "pd.DataFrame") -> "pd.DataFrame":
    """With a quote before any text that a spreadsheet would run as a formula."""

    def guard(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    texts = (name for name in table if table[name].dtype.kind == "O")
    words = {name: table[name].map(guard) for name in texts if any(guard(x) is not x for x in table[name].unique())}
    return table.assign(**words).rename(columns=guard)
