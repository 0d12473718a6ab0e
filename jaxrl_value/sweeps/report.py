"""Tables and figures over one or more sweeps."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl_value.errors import InputError, check_number
from jaxrl_value.sweeps import statistics
from jaxrl_value.sweeps.cells import Cell, by_task, cells_of
from jaxrl_value.sweeps.runs import Runs

if TYPE_CHECKING:
    import pandas as pd

_EXACT = "exact_return", "optimal_return", "q_error", "overestimation"
Pathlike = str | os.PathLike[str]


class Report:
    """Compares the agents, settings and environments of the given sweeps.

    Every figure rests on `Runs.scores`. A diverged seed is counted, and scored as its policy plays: never dropped.
    """

    def __init__(self, *sweeps: Runs) -> None:
        if not sweeps or not all(isinstance(runs, Runs) for runs in sweeps):
            raise InputError("A report takes one or more results of jv.train or jv.load: Report(*sweeps).")
        self.cells = cells_of(sweeps)

    def summary(self, threshold: float | None = None) -> "pd.DataFrame":
        """A row for each agent, environment and setting: the scores' IQM with its 95% interval, and diverged seeds.

        With a `threshold`: how many seeds' training returns reached it, and the median steps and seconds that took
        over all seeds, which is infinite unless more than half did.
        """
        if threshold is not None:
            check_number("threshold", threshold)
        return _frame([cell.names | _figures(cell, threshold) for cell in self.cells])

    def aggregate(self) -> "pd.DataFrame":
        """A row for each agent and setting: the IQM over all environments, with its stratified interval.

        With several environments, each one's scores are first scaled to [0, 1] by its worst and best run here.
        """
        every = {task: np.concatenate([cell.score for cell in cells]) for task, cells in by_task(self.cells).items()}

        def scaled(cell: Cell) -> np.ndarray:
            scores = every[cell.task()]
            return cell.score if len(every) == 1 else (cell.score - scores.min()) / (np.ptp(scores) or 1)

        rows = [
            (label, len(cells), *statistics.iqm_interval(*map(scaled, cells.values())), _diverged(*cells.values()))
            for label, cells in self._by_label().items()
        ]
        return _frame(rows, columns=["agent", "envs", "iqm", "ci_low", "ci_high", "diverged"])

    def improvement(self, over: str | None = None) -> "pd.DataFrame":
        """The probability that a run of each agent beats one of `over`, in the environments that they share.

        `over` is a name in `aggregate`'s first column; by default the first.
        """
        groups = self._by_label()
        over = next(iter(groups)) if over is None else over
        if over not in groups:
            raise InputError(f"No agent is called {over!r} here. Choices: {', '.join(groups)}.")
        rows = []
        for label, cells in groups.items():
            if label != over and (shared := [env for env in cells if env in groups[over]]):
                ours, theirs = ([side[env].score for env in shared] for side in (cells, groups[over]))
                rows.append((label, over, *statistics.improvement(ours, theirs)))
        return _frame(rows, columns=["agent", "over", "probability", "ci_low", "ci_high"])

    def to_frame(self) -> "pd.DataFrame":
        """The metrics, with a row for each run and log point."""
        import pandas as pd

        frames = []
        for cell in self.cells:
            points = cell.metrics["steps"].shape[1]
            runs = {"seed": np.repeat(cell.seeds, points), "diverged": np.repeat(cell.diverged, points)}
            logs = {name: values.ravel() for name, values in cell.metrics.items()}
            logs = {f"{name}_now" if name in cell.names else name: values for name, values in logs.items()}
            frames.append(pd.DataFrame(cell.names | runs | logs))
        return pd.concat(frames, ignore_index=True)

    def plot(self, path: Pathlike | None = None) -> Any:
        """A matplotlib figure of training returns: the IQM over seeds with its 95% band, a panel per environment."""
        from jaxrl_value.sweeps import plots

        return plots.saved(plots.curves(self.cells), path)

    def plot_sensitivity(self, field: str | None = None, path: Pathlike | None = None) -> Any:
        """Final scores against a field of the grid; by default the first."""
        from jaxrl_value.sweeps import plots

        fields = self.fields()
        if not fields or (field is not None and field not in fields):
            raise InputError(f"A sensitivity plot needs a field of the grid. Choices: {', '.join(fields) or 'none'}.")
        return plots.saved(plots.sensitivity(self.cells, field or fields[0]), path)

    def plot_comparison(self, path: Pathlike | None = None) -> Any:
        """Final scores of every agent and setting, in each environment and over all of them."""
        from jaxrl_value.sweeps import plots

        return plots.saved(plots.comparison(self.cells, self.aggregate()), path)

    def fields(self) -> list[str]:
        """The fields that some sweep varies."""
        return list(dict.fromkeys(name for cell in self.cells for name in cell.setting))

    def write(self, folder: Pathlike, threshold: float | None = None) -> list[Path]:
        """Write the tables as CSV and the figures as PNG, and return their paths."""
        folder = Path(folder)
        tables = {"summary": self.summary(threshold), "metrics": self.to_frame()}
        figures = {"curves": self.plot(), "comparison": self.plot_comparison()}
        if len(self._by_label()) > 1:
            tables |= {"aggregate": self.aggregate(), "improvement": self.improvement()}
        figures |= {f"sensitivity-{i + 1}": self.plot_sensitivity(field) for i, field in enumerate(self.fields())}
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in tables.items():
            _as_text(table).to_csv(folder / f"{name}.csv", index=False)
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.png")
        return [*(folder / f"{name}.csv" for name in tables), *(folder / f"{name}.png" for name in figures)]

    def _by_label(self) -> dict[str, dict[str, Cell]]:
        groups: dict[str, dict[str, Cell]] = {}
        for cell in self.cells:
            groups.setdefault(cell.label(), {})[cell.task()] = cell
        return groups


def _frame(rows: list[Any], columns: list[str] | None = None) -> "pd.DataFrame":
    import pandas as pd  # late: it takes a third of a second

    return pd.DataFrame(rows, columns=columns)


def _diverged(*cells: Cell) -> int:
    return sum(int(cell.diverged.sum()) for cell in cells)


def _figures(cell: Cell, threshold: float | None) -> dict[str, Any]:
    iqm, low, high = statistics.iqm_interval(cell.score)
    row = {"seeds": len(cell.seeds), "iqm": iqm, "ci_low": low, "ci_high": high, "diverged": _diverged(cell)}
    row |= {"steps": int(cell.metrics["steps"][0, -1]), "final_epsilon": float(cell.metrics["epsilon"][:, -1].mean())}
    row |= {name: float(np.median(cell.scores[name])) for name in _EXACT if name in cell.scores}
    if cell.clipped.any():
        row["clipped"] = float(cell.clipped.max())
    if threshold is not None:
        for clock in "steps", "seconds":
            taken = statistics.first_reached(cell.metrics["episode_return"], cell.metrics[clock], threshold)
            row |= {"reached": int(np.isfinite(taken).sum()), f"{clock}_to_threshold": float(np.median(taken))}
    return row


def _as_text(table: "pd.DataFrame") -> "pd.DataFrame":
    """With a quote before any text that a spreadsheet would run as a formula."""

    def guard(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value

    words = {name: table[name].map(guard) for name in table if table[name].dtype.kind == "O"}
    return table.assign(**words).rename(columns=guard)
