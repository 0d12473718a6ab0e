"""`Runs`: the trained runs of one sweep, fresh from `train` or read by `load`."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.envs.base import Env
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.experiments import changes
from jaxrl_value.experiments.identity import Identity, has_own_parts, is_own_env, traces
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import Setting, Sweep
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.plain_data import copied
from jaxrl_value.reports.cells import Catalogue
from jaxrl_value.reports.tables import Tables
from jaxrl_value.storage.results import GREEDY, Result
from jaxrl_value.sweeps import scoring
from jaxrl_value.sweeps.greedy import row

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Run:
    """One seed in one setting.

    Attributes:
        seed: Its seed.
        setting: Its values from the grid.
        policy: A pure function from observations to greedy actions.
        diverged: Whether its values diverged.

    Example:
        >>> run = jv.train(jv.QLearning(total_steps=1_000), jv.make_env("TwoCell"))[0]
        >>> run.seed, run.diverged
        (0, False)
    """

    seed: int
    setting: dict[str, Any]
    policy: Policy
    diverged: bool
    _runs: "Runs"
    _index: int

    @property
    def metrics(self) -> dict[str, np.ndarray]:
        """Each metric at each log point."""
        logged = ~np.isnan(self._runs.metrics["steps"][self._index])
        return {name: values[self._index, logged] for name, values in self._runs.metrics.items()}

    @property
    def score(self) -> float:
        return float(self._runs.scores["score"][self._index])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the policy alone to a file, for `jv.load_policy`."""
        self.policy.save(path)

    def __repr__(self) -> str:
        return f"<Run seed={self.seed} setting={self.setting}>"


class Runs:
    """Runs ordered by setting, then seed. Arrays that its methods return have a row for each run.

    Attributes:
        settings: Each setting's values from the grid.
        seeds: Every seed. In a folder that has grown, a setting may lack some.
        keys: For each run, the number of its setting and its seed.
        unfinished: The same for the runs of a folder that have no result yet.

    Example:
        >>> runs = jv.train(jv.QLearning(total_steps=1_000), jv.make_env("TwoCell"))
        >>> runs.metrics["episode_return"].shape
        (1, 50)
    """

    def __init__(
        self,
        catalogue: Catalogue,
        keys: list[tuple[int, int]],
        results: list[Result],
        unfinished: Sequence[tuple[int, int]] = (),
        sources: changes.Sources | None = None,
    ) -> None:
        self._sources = sources or {}
        self.catalogue, self.keys, self.unfinished = catalogue, keys, list(unfinished)
        self.agent_name, self.env_name, self.settings = catalogue.agent_name, catalogue.env_name, catalogue.values
        self.seeds = list(dict.fromkeys(seed for _, seed in keys))
        self._results = sorted(results, key=lambda result: result.runs[0])
        self._places = {run: (result, i) for result in results for i, run in enumerate(result.runs.tolist())}

    @classmethod
    def of(
        cls, sweep: Sweep, results: list[Result], identities: dict[int, Identity], sources: changes.Sources
    ) -> "Runs":
        """The last two are from `changes.settle`."""
        settings, origin = sweep.settings, sweep.env.origin
        catalogue = Catalogue(
            str(sweep.agent.name or type(sweep.agent).__name__),
            sweep.env.name,
            {name: label(x) for name, x in (origin.options if origin else {}).items()},
            copied(sweep.points),
            [setting.labels for setting in settings],
            sweep.evaluation.keep,
            bool(sweep.start),
            settings.__getitem__,
            lambda number: identities.get(number) or settings[number].identity,
        )
        keys = [(number, seed) for number in range(len(settings)) for seed in sweep.seeds]
        return cls(catalogue, keys, results, sources=sources)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Run:
        run = range(len(self))[index]
        (setting, seed), (result, i) = self.keys[run], self._places[run]
        return Run(
            seed,
            self.settings[setting],
            jax.tree.map(jnp.asarray, self.policy(run)),
            bool(result.diverged[i]),
            self,
            run,
        )

    def __iter__(self) -> Iterator[Run]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        whole = len(self) == len(self.settings) * len(self.seeds)
        size = f"{len(self.settings)} settings × {len(self.seeds)} seeds" if whole else f"{len(self)} runs"
        size += f", {len(self.unfinished)} unfinished" * bool(self.unfinished)
        return f"<Runs of {self.agent_name} on {self.env_name}: {size}>"

    def best(self) -> Run:
        """The run with the highest score. That score is the luckiest of many, so evaluate it again to quote it."""
        return self[self.best_index()]

    def best_index(self) -> int:
        return int(np.nan_to_num(self.scores["score"], nan=-np.inf).argmax())

    def policy(self, run: int) -> Policy:
        """A run's policy, with its arrays on the host."""
        result, i = self._places[run]
        return row(result.policy, i)

    def identity(self, setting: int) -> Identity:
        return self.catalogue.identity(setting)

    def env(self, run: int = 0) -> Env:
        """The environment of a run. One of your own is refused if it has changed since the training."""
        self._check_envs([run])
        return self.catalogue.setting(self.keys[run][0]).env

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """Those of `train_step`, "greedy_return" and "seconds", as [runs, log points]. Shorter runs end in NaN."""
        metrics = self._by_name([result.metrics for result in self._results])
        greedy = metrics[GREEDY] = metrics.get(GREEDY, np.full(metrics["steps"].shape, np.nan)).astype(np.float64)
        if self.catalogue.keep == "last":
            greedy[np.arange(len(self)), (~np.isnan(metrics["steps"])).sum(1) - 1] = self.known_scores()["score"]
        return metrics

    @functools.cached_property
    def diverged(self) -> np.ndarray:
        return self._in_order([result.diverged for result in self._results])

    @functools.cached_property
    def clipped(self) -> np.ndarray:
        """The largest share of targets, in the second half of each run, that a Categorical value had to clip."""
        shares = [result.metrics.get("clipped", np.zeros((len(result.runs), 1))) for result in self._results]
        return self._in_order([np.nan_to_num(x[:, x.shape[1] // 2 :]).max(1) for x in shares])

    def evaluate(self, episodes: int = scoring.EPISODES, seed: int = 0) -> np.ndarray:
        """Undiscounted greedy returns, [runs, episodes]. Another `seed` plays other episodes."""
        check_count("episodes", episodes, high=2**24)
        check_count("seed", seed, 0)
        self._check_unchanged(self._results)
        return self._in_order([scoring.play(r.policy, *self._members(r), episodes, seed) for r in self._results])

    def q_values(self, obs: Any) -> np.ndarray:
        """Action values [runs, batch, actions] for observations [batch, ...]."""
        obs = list(obs) if isinstance(obs, range) else obs
        values = (scoring.q_values(r.policy, r.policy.read(obs)[0], self._checked_traces(r)) for r in self._results)
        return self._in_order(list(map(np.asarray, values)))

    def against_exact(self) -> dict[str, np.ndarray]:
        """How each run on a finite environment compares with the exact solution.

        exact_return, optimal_return: The expected undiscounted return within the time limit, of the greedy policy
            and of the best possible one.
        q_error: The largest |Q − Q*| over the legal actions of the states that an episode can reach.
        overestimation: The mean of maxₐ Q − V* over those states.
        """
        self._check_unchanged(self._results)
        return self._by_name([scoring.against_exact(r.policy, self._members(r)[0]) for r in self._results])

    @functools.cached_property
    def scores(self) -> dict[str, np.ndarray]:
        """Each greedy policy's mean return as "score", with its "episodes" and its "standard_error".

        In a small finite environment the score is exact, and the entries of `against_exact` come with it.
        """
        self._check_unchanged([result for result in self._results if not result.scores])
        size = max(len(result.runs) for result in self._results)
        return self._by_name([r.scores or scoring.scores(r.policy, *self._members(r), size) for r in self._results])

    def known_scores(self) -> dict[str, np.ndarray]:
        """`scores`, with NaN and a warning for runs that cannot be scored now."""
        try:
            return self.scores
        except Exception as error:  # a simulator can raise anything
            warnings.warn(
                f"Some runs of {self.agent_name} on {self.env_name} could not be scored: {error}", stacklevel=2
            )
        return self._by_name([r.scores or {"score": np.full(len(r.runs), np.nan)} for r in self._results])

    def summary(self, threshold: float | None = None) -> "pd.DataFrame":
        """A row for each setting; see `Report.summary`."""
        return Tables(self).summary(threshold)

    def to_frame(self) -> "pd.DataFrame":
        """The metrics, with a row for each run and log point."""
        return Tables(self).to_frame()

    def plot(self, path: str | os.PathLike[str] | None = None, metric: str | None = None) -> "Figure":
        """Learning curves; see `Report.plot`."""
        return Tables(self).plot(path, metric)

    def labels(self) -> list[dict[str, Any]]:
        """`settings`, with components written as text."""
        return self.catalogue.labels

    def _check_unchanged(self, results: list[Result]) -> None:
        self._check_envs([run for result in results for run in result.runs.tolist()])
        for result in results:
            self._checked_traces(result)

    def _check_envs(self, runs: list[int]) -> None:
        settings = {number: self.catalogue.setting(number) for number in {self.keys[run][0] for run in runs}}
        own = ((setting, self.identity(number)) for number, setting in settings.items() if is_own_env(setting.env))
        changes.check_envs(own, self._sources)

    def _checked_traces(self, result: Result) -> str:
        """A digest of the user's code in a group's policies, which must be as it was."""
        if not has_own_parts(result.policy):
            return ""
        then = self.identity(number := self.keys[result.runs[0]][0])
        try:
            setting = self.catalogue.setting(number)
        except InputError:  # loaded without the environment, which a tracing needs
            pass
        else:
            changes.check_agent(setting, then)
        return traces(then.get("agent.code"))

    def _members(self, result: Result) -> tuple[list[Setting], list[int]]:
        keys = [self.keys[run] for run in result.runs]
        return [self.catalogue.setting(number) for number, _ in keys], [seed for _, seed in keys]

    def _by_name(self, parts: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        def column(name: str) -> np.ndarray:
            like = next(part[name] for part in parts if name in part)
            pairs = zip(parts, self._results, strict=True)
            return self._in_order(
                [p[name] if name in p else np.full((len(r.runs), *like.shape[1:]), np.nan) for p, r in pairs]
            )

        return {name: column(name) for name in dict.fromkeys(name for part in parts for name in part)}

    def _in_order(self, parts: list[np.ndarray]) -> np.ndarray:
        """Join an array of each group into one, by run. Short last axes are filled up with NaN."""
        if len(widths := {part.shape[-1] for part in parts if part.ndim > 1}) > 1:
            gaps = ([(0, 0)] * (part.ndim - 1) + [(0, max(widths) - part.shape[-1])] for part in parts)
            parts = [
                np.pad(part.astype(float), gap, constant_values=np.nan) for part, gap in zip(parts, gaps, strict=True)
            ]
        return np.concatenate(parts)[self._order]

    @functools.cached_property
    def _order(self) -> np.ndarray:
        return np.argsort(np.concatenate([result.runs for result in self._results]))
