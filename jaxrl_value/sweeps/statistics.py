"""Statistics of scores, after Agarwal et al. (2021). Each takes one array of seeds' scores for each environment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2_000


def iqm(scores: np.ndarray, axis: int = -1) -> Any:
    """The interquartile mean: the mean of the middle half."""
    count = scores.shape[axis]
    return np.sort(scores, axis).take(range(count // 4, count - count // 4), axis).mean(axis)


def _interval(statistic: Any, samples: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The statistic and its 95% percentile interval. Each sample is resampled on its own; one seed gives none."""
    from scipy.stats import bootstrap

    value = float(statistic(*samples, axis=-1))
    if min(map(len, samples)) < 2 or np.isnan(value):
        return value, np.nan, np.nan
    options = {"n_resamples": RESAMPLES, "batch": 100, "method": "percentile", "vectorized": True, "rng": 0}
    low, high = bootstrap(samples, statistic, **options).confidence_interval
    return value, float(low), float(high)


def iqm_interval(*scores: np.ndarray) -> tuple[float, float, float]:
    """The IQM of all the scores, with its stratified bootstrap interval."""
    return _interval(lambda *samples, axis: iqm(np.concatenate(samples, axis), axis), scores)


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The chance that our run beats theirs in a random environment (ties count half), with an interval."""
    from scipy.stats import rankdata

    def chance(*samples: np.ndarray, axis: int) -> Any:
        wins = []
        for x, y in zip(samples[: len(ours)], samples[len(ours) :], strict=True):
            n, m = x.shape[-1], y.shape[-1]
            ranks = rankdata(np.concatenate([x, y], -1), axis=-1)[..., :n]
            wins.append((ranks.sum(-1) - n * (n + 1) / 2) / (n * m))
        return np.mean(wins, 0)

    return _interval(chance, [*ours, *theirs])


def carried_forward(curves: np.ndarray) -> np.ndarray:
    """Curves [seeds, points] in which a point with no finished episode takes the value before it."""
    latest = np.maximum.accumulate(np.where(np.isnan(curves), 0, np.arange(curves.shape[1])), axis=1)
    return np.take_along_axis(curves, latest, 1)


def band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The IQM of curves [seeds, points] and its 95% interval at each point; NaN until every seed has a value."""
    curves, rng = carried_forward(curves), np.random.default_rng(0)
    draws = [iqm(curves[rng.integers(len(curves), size=len(curves))], 0) for _ in range(RESAMPLES // 4)]
    middle, low, high = np.where(
        np.isnan(curves).any(0), np.nan, [iqm(curves, 0), *np.percentile(draws, [2.5, 97.5], 0)]
    )
    return middle, low, high


def first_reached(curves: np.ndarray, clock: np.ndarray, threshold: float) -> np.ndarray:
    """For each seed, `clock` at the first point where its curve is at least `threshold`; infinite if never."""
    return np.where(curves >= threshold, clock, np.inf).min(1)
