"""`SearchResult`: what `tune` found, with its table and its figure."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import Sweep
from jaxrl_value.reports.tables import as_text
from jaxrl_value.search.commands import command_for
from jaxrl_value.search.dimensions import Range
from jaxrl_value.search.halving import Halving
from jaxrl_value.search.proposals import importances
from jaxrl_value.search.space import Space
from jaxrl_value.search.trials import EARLY, FINAL, FULL, RUNGS, Trial, ranked
from jaxrl_value.sweeps.runs import Runs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class SearchResult:
    """What `tune` returns.

    Attributes:
        agent: The winner.
        env: Its environment, which is the given one unless the space has `env.` options.
        setting: The values in which the search changed the agent as given; none if that won.
        runs: The winner's runs on the held-out seeds.
        baseline: Those of the agent as given, on the same seeds.
        early: The share of `total_steps` that early runs took.
        steps: The environment steps of all trials, without the held-out runs.

    Example:
        >>> agent, env = jv.QLearning(total_steps=1_000, epsilon=0.0), jv.make_env("TwoCell")
        >>> found = jv.tune(agent, env, trials=4, space={"epsilon": (0.1, 1)}, progress=False)
        >>> found.command.split()[:4]
        ['jaxrl-value', 'train', 'q_learning', 'TwoCell']
    """

    def __init__(self, space: Space, halving: Halving, winner: Trial, best: Sweep, runs: Runs, baseline: Runs) -> None:
        self.agent, self.env, self.setting, self.runs, self.baseline = (
            best.agent,
            best.env,
            winner.values,
            runs,
            baseline,
        )
        self.early, self.steps = halving.early, halving.steps
        self._space, self._trials, self._winner, self._best = space, halving.trials, winner, best

    def __repr__(self) -> str:
        setting = {name: label(x) for name, x in self.setting.items()} or "the agent as given"
        return f"<SearchResult of {len(self._trials)} trials: {setting}>"

    @functools.cached_property
    def command(self) -> str | None:
        """A shell command that trains `runs` again. None if the winner has code of yours that no command can name."""
        return command_for(self._best)

    def command_with(self, modules: list[str]) -> str | None:
        """`command`, for a program whose own names come from these modules."""
        return command_for(self._best, modules)

    @functools.cached_property
    def importance(self) -> dict[str, float]:
        """Each field's share in what sets the better trials apart, the largest first. It needs eight trials."""
        return importances(self._space, self._trials)

    @functools.cached_property
    def trials(self) -> "pd.DataFrame":
        """A row for each trial, the best first. Its scores are means over the search's seeds, and so flatter it."""
        import pandas as pd

        order = dict.fromkeys([self._winner, *ranked(self._trials)])
        figures = pd.DataFrame([self._figures(trial) for trial in order])
        fields = pd.DataFrame([self._labels(trial) for trial in order], columns=list(self._space.dimensions))
        return figures.join(fields.rename(columns=lambda name: f"agent.{name}" if name in figures else name))

    def summary(self) -> "pd.DataFrame":
        """The held-out scores of the winner and of the agent as given; see `Report.summary`."""
        import pandas as pd

        table = pd.concat([self.runs.summary(), self.baseline.summary()], ignore_index=True)
        table.insert(0, "setting", ["winner", "as given"])
        return table

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """A matplotlib figure: what mattered, and the trials' scores in their order and against each field."""
        from jaxrl_value.reports import plots, search_plots

        dimensions = self._space.dimensions
        columns = dict(zip(dimensions, self.trials.columns[-len(dimensions) :], strict=True))
        scales = {columns[name]: own.scale if isinstance(own, Range) else None for name, own in dimensions.items()}
        shares = {columns[name]: share for name, share in self.importance.items()}
        return plots.saved(search_plots.overview(self.trials, scales, shares), path)

    def write(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Write the trials as CSV and the figure as PNG, and return their paths."""
        (folder := Path(folder).expanduser()).mkdir(parents=True, exist_ok=True)
        as_text(self.trials).to_csv(table := folder / "trials.csv", index=False)
        self.plot(figure := folder / "search.png")
        return [table, figure]

    def _figures(self, trial: Trial) -> dict[str, Any]:
        last = next(reversed(trial.rungs), None)
        status = {None: "refused", EARLY: "stopped", FULL: "completed", FINAL: "finalist"}[last]
        return {
            "trial": trial.number,
            "status": "winner" if trial is self._winner else status,
            "score": trial.score(FULL, FINAL),
            "seeds": len(trial.runs(FULL, FINAL)),
            "early_score": trial.score(EARLY),
            "diverged": int(trial.runs(*RUNGS)["diverged"].sum()),
        }

    def _labels(self, trial: Trial) -> dict[str, Any]:
        values = trial.values if trial.number else self._space.given_values()
        return {name: "None" if x is None else label(x) for name, x in values.items()}
