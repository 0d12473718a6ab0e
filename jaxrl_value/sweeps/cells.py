"""The unit of a report: the seeds of one agent in one setting and one environment."""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl_value.sweeps.plan import ENV_PREFIX
from jaxrl_value.sweeps.runs import Runs


@dataclasses.dataclass
class Cell:
    agent: str
    env: str
    setting: dict[str, Any]
    runs: Runs
    rows: slice

    @property
    def names(self) -> dict[str, Any]:
        return {"agent": self.agent, "env": self.env, **self.setting}

    def label(self, without: str | None = None) -> str:
        """The agent with its part of the setting."""
        return self._named(self.agent, False, without)

    def task(self, without: str | None = None) -> str:
        """The environment with its part of the setting. Agents are compared only within a task."""
        return self._named(self.env, True, without)

    def _named(self, name: str, of_env: bool, without: str | None) -> str:
        fields = [field for field in self.setting if field.startswith(ENV_PREFIX) == of_env and field != without]
        return " ".join([name, *(f"{field.removeprefix(ENV_PREFIX)}={self.setting[field]}" for field in fields)])

    @property
    def seeds(self) -> list[int]:
        return self.runs.seeds

    @property
    def diverged(self) -> np.ndarray:
        return self.runs.diverged[self.rows]

    @property
    def clipped(self) -> np.ndarray:
        return self.runs.clipped[self.rows]

    @property
    def scores(self) -> dict[str, np.ndarray]:
        return {name: values[self.rows] for name, values in self.runs.scores.items()}

    @property
    def score(self) -> np.ndarray:
        return self.scores["score"]

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        logged = ~np.isnan(self.runs.metrics["steps"][self.rows.start])
        return {name: values[self.rows][:, logged] for name, values in self.runs.metrics.items()}


def by_task(cells: Sequence[Cell], without: str | None = None) -> dict[str, list[Cell]]:
    tasks: dict[str, list[Cell]] = {}
    for cell in cells:
        tasks.setdefault(cell.task(without), []).append(cell)
    return tasks


def cells_of(sweeps: Sequence[Runs]) -> list[Cell]:
    """Sweeps of one name on one environment are told apart by a number, never pooled."""
    cells: list[Cell] = []
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    for runs in sweeps:
        seen[key := (runs.agent_name, runs.env_name)] += 1
        agent, n = runs.agent_name if seen[key] == 1 else f"{runs.agent_name} ({seen[key]})", len(runs.seeds)
        cells += [Cell(agent, key[1], label, runs, slice(i * n, (i + 1) * n)) for i, label in enumerate(runs.labels())]
    return cells
