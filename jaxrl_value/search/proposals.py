"""All that Optuna does for a search: proposing trials, and telling which fields mattered.

A study is made anew from the trials each time, so it needs no storage. It is told their ranks, which put scores of
short and full runs, divergence and refusals on one scale.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxrl_value.search.dimensions import Choice, Range
from jaxrl_value.search.space import Params, Space
from jaxrl_value.search.trials import FEWEST, Trial, ranked

_REDRAWS = 2_000  # after this many draws that all repeat a trial, the space counts as exhausted


def propose(space: Space, trials: list[Trial], count: int, seed: tuple[int, ...]) -> list[Params]:
    """`count` settings that have not been tried, or as many as are left."""
    import optuna

    def key(params: Params) -> tuple[Any, ...]:
        return tuple((name, params[name]) for name in space.values(params))

    rng, seen = np.random.default_rng(seed), {key(space.given()), *(key(trial.params) for trial in trials)}
    found: list[Params] = []
    with _quiet():
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=FEWEST, multivariate=True, constant_liar=True, seed=int(rng.integers(2**31))
        )
        study, distributions = _study(space, trials, sampler), _distributions(space)
        for _ in range(count):
            asked = study.ask(distributions).params
            first = {
                name: own.at(asked[name]) if isinstance(own, Range) else asked[name]
                for name, own in space.dimensions.items()
            }
            candidates = itertools.chain([first], (space.draw(rng) for _ in range(_REDRAWS)))
            if (params := next((x for x in candidates if key(x) not in seen), None)) is None:
                break
            seen.add(key(params))
            found.append(params)
    return found


def importances(space: Space, trials: list[Trial]) -> dict[str, float]:
    """Each field's share in what sets the better half of the trials apart, by PED-ANOVA. Empty for too few trials."""
    import optuna

    with _quiet():
        study = _study(space, trials, None)
        if len(study.trials) < FEWEST:
            return {}
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.5)  # the best tenth is too few
        return {
            name: float(x) for name, x in optuna.importance.get_param_importances(study, evaluator=evaluator).items()
        }


def _study(space: Space, trials: list[Trial], sampler: Any) -> Any:
    """The agent as given is left out if it lies outside the space."""
    import optuna

    study, distributions = optuna.create_study(sampler=sampler), _distributions(space)
    ranks = {trial: rank for rank, trial in enumerate(ranked(trials))}
    for trial in (trial for trial in trials if trial.params.keys() == distributions.keys()):
        params = {
            name: own.share(trial.params[name]) if isinstance(own, Range) else trial.params[name]
            for name, own in space.dimensions.items()
        }
        study.add_trial(optuna.trial.create_trial(params=params, distributions=distributions, value=ranks[trial]))
    return study


def _distributions(space: Space) -> dict[str, Any]:
    from optuna.distributions import CategoricalDistribution, FloatDistribution

    return {
        name: CategoricalDistribution(own.extremes) if isinstance(own, Choice) else FloatDistribution(0, 1)
        for name, own in space.dimensions.items()
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Without Optuna's log lines. The caller's own level is put back."""
    import optuna

    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
