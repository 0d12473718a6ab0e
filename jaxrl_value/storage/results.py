"""What is left of a group of runs when it has finished."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.networks.policies import Policy, storable

GREEDY = "greedy_return"


@dataclasses.dataclass(frozen=True)
class Result:
    """Every array has a row for each of `runs`. The policies are read only when they are needed."""

    runs: np.ndarray
    read_policy: Callable[[], Policy]
    diverged: np.ndarray
    metrics: dict[str, np.ndarray]  # [runs, log points]
    scores: dict[str, np.ndarray] | None = None

    @classmethod
    def of(cls, runs: Any, policy: Policy, diverged: Any, metrics: Any, scores: Any = None) -> "Result":
        return cls(np.asarray(runs), lambda: policy, diverged, metrics, scores)

    @functools.cached_property
    def policy(self) -> Policy:
        return self.read_policy()

    def stored(self) -> dict[str, Any]:
        """The arguments of `of`, as a file can hold them."""
        own = {name: getattr(self, name) for name in ("runs", "diverged", "metrics", "scores")}
        return own | {"policy": storable(self.policy)}

    def with_policy(self, change: Callable[[Policy], Policy]) -> "Result":
        return dataclasses.replace(self, read_policy=lambda: change(self.policy))

    def take(self, rows: Sequence[int], runs: Sequence[int]) -> "Result":
        """These rows, as the runs with these numbers."""
        if list(rows) == list(range(len(self.runs))):
            return dataclasses.replace(self.with_policy(lambda policy: policy), runs=np.array(runs))

        def pick(tree: Any) -> Any:
            return jax.tree.map(lambda x: x[np.array(rows)], tree)

        metrics = {name: pick(x) for name, x in self.metrics.items()}
        scores = self.scores and {name: pick(x) for name, x in self.scores.items()}
        return Result(np.array(runs), lambda: pick(self.policy), pick(self.diverged), metrics, scores)


def places_in(order: Sequence[int]) -> dict[int, list[int]]:
    places: dict[int, list[int]] = {}
    for place, run in enumerate(order):
        places.setdefault(run, []).append(place)
    return places


def renumbered(results: Sequence[Result], order: Sequence[int]) -> list[Result]:
    """The rows of the runs in `order`, each numbered by its place there."""
    places = places_in(order)
    wanted = (
        [(row, place) for row, run in enumerate(r.runs.tolist()) for place in places.get(run, ())] for r in results
    )
    return [result.take(*zip(*rows, strict=True)) for result, rows in zip(results, wanted, strict=True) if rows]
