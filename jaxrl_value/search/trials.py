"""A trial, how its runs went, and the one order in which trials are compared."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl_value.experiments.plan import Values
from jaxrl_value.reports.statistics import carried_forward
from jaxrl_value.search.space import Params
from jaxrl_value.sweeps.runs import Runs

SHORT, FULL, FINAL = RUNGS = "short", "full", "final"
_OUTCOME = np.dtype([("score", float), ("diverged", bool), ("training", float), ("steps", float)])


@dataclasses.dataclass(eq=False)
class Trial:
    """Number 0 is the agent as given, whose `values` are empty. `rungs` has the `outcomes` of those that it reached."""

    number: int
    params: Params
    values: Values
    refusal: str = ""
    rungs: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def runs(self, *rungs: str) -> np.ndarray:
        return np.concatenate([np.empty(0, _OUTCOME), *(x for rung, x in self.rungs.items() if rung in rungs)])

    def score(self, *rungs: str) -> float:
        return float(self.runs(*rungs)["score"].mean()) if self.rungs.keys() & set(rungs) else np.nan

    def merit(self) -> tuple[Any, ...]:
        """Fewer diverged runs come first, then a later rung, a higher score, and a higher return while training."""
        if not self.rungs:
            return -np.inf, -self.number
        runs = self.runs(FULL, FINAL) if FULL in self.rungs else self.runs(SHORT)
        returns = np.nan_to_num([runs["score"].mean(), runs["training"].mean()], nan=-np.inf)
        reached = max(map(RUNGS.index, self.rungs))
        return -runs["diverged"].mean(), reached, np.float32(returns[0]), returns[1], -self.number


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """From the best to the worst."""
    return sorted(trials, key=Trial.merit, reverse=True)


def outcomes(runs: Runs) -> np.ndarray:
    """[settings, seeds]. A run whose score is not finite counts as diverged."""
    found, curves = np.empty(len(runs), _OUTCOME), carried_forward(runs.metrics["episode_return"])
    found["score"], found["steps"] = runs.scores["score"], np.nanmax(runs.metrics["steps"], 1)
    found["diverged"] = runs.diverged | ~np.isfinite(found["score"])
    found["training"] = np.ma.masked_invalid(curves).mean(1, dtype=float).filled(np.nan)
    return found.reshape(len(runs.settings), -1)
