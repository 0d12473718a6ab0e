"""Successive halving: which trials train, for how long, and on which seeds. `train`'s machinery runs them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from jaxrl_value.agents.dqn import DQN
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.experiments.plan import Evaluation, Series, Sweep, Values, agent_in
from jaxrl_value.search.space import Params, Space
from jaxrl_value.search.trials import EARLY, FEWEST, FINAL, FULL, PILOT, Trial, agreement, outcomes, ranked
from jaxrl_value.sweeps.runs import Runs

KEPT = 4  # one trial in so many reaches the next rung
_SHARES, _AGREEMENT = (0.25, 0.5), 0.6  # short runs serve if they have this rank correlation with whole ones
_FIRST_SEED, _SEEDS_OF_A_SEARCH = 1_000_000, 1_000


@dataclasses.dataclass(frozen=True)
class Rules:
    """The options of `tune` that decide how a search goes."""

    seeds: int
    early: float | None
    seed: int
    eval_episodes: int | None

    def __post_init__(self) -> None:
        check_count("seeds", self.seeds, high=_SEEDS_OF_A_SEARCH // 5)
        if self.early is not None:
            check_number("early", self.early, 0, 1, above=True)
        check_count("seed", self.seed, 0, 1_000_000)
        Evaluation(self.eval_episodes)

    @functools.cached_property
    def seeds_at(self) -> dict[str, range]:
        """Each rung has its own, so that the luck that took a trial there does not count again."""
        counts = {PILOT: 1, EARLY: max(self.seeds // 2, min(self.seeds, 2)), FULL: self.seeds, FINAL: 2 * self.seeds}
        first = _FIRST_SEED + _SEEDS_OF_A_SEARCH * self.seed
        return {rung: range(start := first + i * self.seeds, start + n) for i, (rung, n) in enumerate(counts.items())}


class Halving:
    """The trials of one search. `run(sweep, title)` trains a request, or reads it from the folder.

    Attributes:
        early: The share of a run's steps at the first rung. Unless the rules give it, the first batch finds it.
        steps: Those of all runs so far.
    """

    def __init__(self, space: Space, rules: Rules, batch: int, run: Callable[[Sweep, str], Runs]) -> None:
        self.trials: list[Trial] = []
        self.early, self.steps = rules.early or 1.0, 0
        self._space, self._rules, self._run, self._title = space, rules, run, ""
        self._promoted = math.ceil(batch / KEPT)
        self._series = Series(self._promoted * rules.seeds, tuple(space.dimensions))

    def add_batch(self, proposals: list[Params], title: str) -> None:
        """Give each early runs, and the best of them full ones. The agent as given always goes on, with two rivals."""
        batch = [self._trial(number, params) for number, params in enumerate(proposals, len(self.trials))]
        going = [trial for trial in batch if not trial.refusal]
        given = [] if self.trials else going[:1]
        self.trials, self._title = self.trials + batch, title
        if given and self._rules.early is None and len(going) >= FEWEST:
            self._find_early(going)
        else:
            self._train(going, EARLY, self.early)
        places = max(math.ceil(len(batch) / KEPT) - len(given), 2 * len(given))
        self._train(given + ranked(going[len(given) :])[:places], FULL)

    def leaders(self) -> list[Trial]:
        """The trials that have had full runs, the best first."""
        return ranked(trial for trial in self.trials if FULL in trial.rungs)

    def winner(self) -> Trial:
        """The best of the leaders, after more seeds."""
        leaders = self.leaders()
        if len(finalists := leaders[: max(min(len(leaders) // KEPT, self._promoted), 2)]) > 1:
            self._title = f"The best {len(finalists)} trials"
            self._train(finalists, FINAL)
        return ranked(finalists)[0]

    def _find_early(self, trials: list[Trial]) -> None:
        """Train the first rung at the shortest length that ranks these trials as a whole run of each does.

        Runs that end before anything is learned would favour the settings that do least.
        """
        self._train(trials, PILOT)
        for share in _SHARES:
            self._train(trials, EARLY, share)
            if agreement(trials, PILOT, EARLY) >= _AGREEMENT:
                self.early = share
                return
        for trial in trials:
            trial.rungs = {EARLY: trial.rungs[PILOT]}
        if rest := self._rules.seeds_at[EARLY][1:]:
            for trial, more in zip(trials, self._outcomes(trials, rest, 1, "early runs"), strict=True):
                trial.rungs[EARLY] = np.concatenate([trial.rungs[EARLY], more])

    def _trial(self, number: int, params: Params) -> Trial:
        trial = Trial(number, params, self._space.values(params) if number else {})
        try:
            self._space.made(trial.values)
        except InputError as error:
            trial.refusal = str(error)
        return trial

    def _train(self, trials: list[Trial], rung: str, share: float = 1) -> None:
        if trials:
            found = self._outcomes(trials, self._rules.seeds_at[rung], share, f"{rung} runs")
            for trial, own in zip(trials, found, strict=True):
                trial.rungs[rung] = own

    def _outcomes(self, trials: list[Trial], seeds: range, share: float, what: str) -> np.ndarray:
        evaluation = Evaluation(self._rules.eval_episodes, points=1, q_star=False)
        points = [self._shortened(trial.values, share) for trial in trials]
        sweep = Sweep(self._space.agent, self._space.env, list(seeds), points, evaluation, series=self._series)
        runs = self._run(sweep, f"{self._title}, {what}")
        self.steps += int(np.nanmax(runs.metrics["steps"], 1).sum())
        return outcomes(runs)

    def _shortened(self, values: Values, share: float) -> Values:
        """The same run in a share of its steps, or in more of them if the agent cannot do with so few."""
        agent = agent_in(self._space.agent, values)
        names = ("total_steps", "warmup_steps") if isinstance(agent, DQN) else ("total_steps",)
        while share < 1:
            with contextlib.suppress(InputError):
                self._space.made(short := values | {name: int(share * getattr(agent, name)) for name in names})
                return short
            share *= 2
        return values
