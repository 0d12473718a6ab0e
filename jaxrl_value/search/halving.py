"""Successive halving: which trials train, for how long, and on which seeds. `train`'s machinery runs them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

from jaxrl_value.agents.dqn import DQN
from jaxrl_value.errors import InputError, check_count, check_number
from jaxrl_value.experiments.plan import Evaluation, Series, Sweep, Values, agent_in
from jaxrl_value.search.space import Params, Space
from jaxrl_value.search.trials import FINAL, FULL, SHORT, Trial, outcomes, ranked
from jaxrl_value.sweeps.runs import Runs

KEPT = 4  # one trial in so many reaches the next rung
_FIRST_SEED, _SEEDS_OF_A_SEARCH = 1_000_000, 1_000


@dataclasses.dataclass(frozen=True)
class Rules:
    """The options of `tune` that decide how a search goes."""

    seeds: int
    early: float
    seed: int
    eval_episodes: int | None

    def __post_init__(self) -> None:
        check_count("seeds", self.seeds, high=_SEEDS_OF_A_SEARCH // 4)
        check_number("early", self.early, 0, 1, above=True)
        check_count("seed", self.seed, 0, 1_000_000)
        Evaluation(self.eval_episodes)

    @functools.cached_property
    def seeds_at(self) -> dict[str, range]:
        """Each rung has its own, so that the luck that took a trial there does not count again."""
        counts = {SHORT: max(self.seeds // 2, min(self.seeds, 2)), FULL: self.seeds, FINAL: 2 * self.seeds}
        first = _FIRST_SEED + _SEEDS_OF_A_SEARCH * self.seed
        return {rung: range(start := first + i * self.seeds, start + n) for i, (rung, n) in enumerate(counts.items())}


class Halving:
    """The trials of one search. `run(sweep, title)` trains a request, or reads it from the folder."""

    def __init__(self, space: Space, rules: Rules, batch: int, run: Callable[[Sweep, str], Runs]) -> None:
        self.trials: list[Trial] = []
        self._space, self._rules, self._run = space, rules, run
        self._promoted = math.ceil(batch / KEPT)
        self._series = Series(self._promoted * rules.seeds, tuple(space.dimensions))

    def add_batch(self, proposals: list[Params], title: str) -> None:
        """Give each a short run, and the best of them full ones. The agent as given always does, with two rivals."""
        batch = [self._trial(number, params) for number, params in enumerate(proposals, len(self.trials))]
        self.trials += batch
        going = [trial for trial in batch if not trial.refusal]
        if self._rules.early < 1:
            self._train(going, SHORT, title)
            given, places = going[:1] * (batch[0].number == 0), math.ceil(len(batch) / KEPT)
            going = given + ranked(going[len(given) :])[: max(places - len(given), 2 * len(given))]
        self._train(going, FULL, title)

    def leaders(self) -> list[Trial]:
        """The trials that have had full runs, the best first."""
        return ranked(trial for trial in self.trials if FULL in trial.rungs)

    def winner(self) -> Trial:
        """The best of the leaders, after more seeds."""
        leaders = self.leaders()
        if len(finalists := leaders[: max(min(len(leaders) // KEPT, self._promoted), 2)]) > 1:
            self._train(finalists, FINAL, f"The best {len(finalists)} trials")
        return ranked(finalists)[0]

    def _trial(self, number: int, params: Params) -> Trial:
        trial = Trial(number, params, self._space.values(params) if number else {})
        try:
            self._space.made(trial.values)
        except InputError as error:
            trial.refusal = str(error)
        return trial

    def _train(self, trials: list[Trial], rung: str, title: str) -> None:
        if not trials:
            return
        space, evaluation = self._space, Evaluation(self._rules.eval_episodes, points=1)
        points = [self._shortened(trial.values) if rung == SHORT else trial.values for trial in trials]
        seeds = list(self._rules.seeds_at[rung])
        sweep = Sweep(space.agent, space.env, seeds, points, evaluation, series=self._series)
        for trial, own in zip(trials, outcomes(self._run(sweep, f"{title}, {rung} runs")), strict=True):
            trial.rungs[rung] = own

    def _shortened(self, values: Values) -> Values:
        """The same run in a share of its steps, or in more of them if the agent cannot do with so few."""
        agent, share = agent_in(self._space.agent, values), self._rules.early
        names = ("total_steps", "warmup_steps") if isinstance(agent, DQN) else ("total_steps",)
        while share < 1:
            with contextlib.suppress(InputError):
                self._space.made(short := values | {name: int(share * getattr(agent, name)) for name in names})
                return short
            share *= 2
        return values
