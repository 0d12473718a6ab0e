"""A trial, how its runs went, and the one order in which trials are compared."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxrl_value.experiments.plan import Values
from jaxrl_value.reports.statistics import carried_forward
from jaxrl_value.search.space import Params
from jaxrl_value.sweeps.runs import Runs

PILOT, EARLY, FULL, FINAL = RUNGS = "pilot", "early", "full", "final"
FEWEST = 8  # trials, before anything is inferred from them
_OUTCOME = np.dtype([("score", float), ("diverged", bool), ("training", float)])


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
        runs = self.runs(FULL, FINAL) if FULL in self.rungs else self.runs(EARLY)
        returns = np.nan_to_num([runs["score"].mean(), runs["training"].mean()], nan=-np.inf)
        reached = max(map(RUNGS.index, self.rungs))
        return -self.runs(*RUNGS)["diverged"].mean(), reached, np.float32(returns[0]), returns[1], -self.number


def ranked(trials: Iterable[Trial]) -> list[Trial]:
    """From the best to the worst."""
    return sorted(trials, key=Trial.merit, reverse=True)


def agreement(trials: list[Trial], *rungs: str) -> float:
    """Spearman's correlation of the trials' scores at two rungs; 0 if they are all equal at either."""
    from scipy.stats import spearmanr

    rows = [[-np.inf if x.runs(rung)["diverged"].any() else x.score(rung) for x in trials] for rung in rungs]
    scores = np.array(rows, np.float32)
    return float(spearmanr(*scores).statistic) if (scores != scores[:, :1]).any(1).all() else 0.0


def outcomes(runs: Runs) -> np.ndarray:
    """[settings, seeds]. A run whose score is not finite counts as diverged."""
    found, curves = np.empty(len(runs.diverged), _OUTCOME), carried_forward(runs.metrics["episode_return"])
    found["score"] = runs.scores["score"]
    found["diverged"] = runs.diverged | ~np.isfinite(found["score"])
    found["training"] = np.ma.masked_invalid(curves).mean(1, dtype=float).filled(np.nan)
    return found.reshape(len(runs.settings), -1)
