"""Statistics of scores, after Agarwal et al. (2021). Each takes one array of seeds' scores for each environment."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

RESAMPLES = 2_000


def iqm(scores: np.ndarray, axis: int = -1) -> Any:
    """The interquartile mean: the mean of the middle half."""
    count, ordered = scores.shape[axis], np.sort(scores.swapaxes(axis, -1))
    return ordered[..., count // 4 : count - count // 4].mean(-1)


def _interval(statistic: Any, samples: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The statistic and its 95% percentile interval. Each sample is resampled on its own; one seed gives none."""
    value = float(statistic(*samples, axis=-1))
    if min(map(len, samples)) < 2 or np.isnan(value):
        return value, np.nan, np.nan
    rng, batch, found = np.random.default_rng(0), max(2**20 // sum(map(len, samples)), 1), []
    for done in range(0, RESAMPLES, batch):  # as SciPy's bootstrap draws them, which takes a second to import
        drawn = (x[rng.integers(len(x), size=(min(batch, RESAMPLES - done), len(x)))] for x in samples)
        found.append(statistic(*drawn, axis=-1))
    low, high = np.percentile(np.concatenate(found), [2.5, 97.5])
    return value, float(low), float(high)


def iqm_interval(*scores: np.ndarray) -> tuple[float, float, float]:
    """The IQM of all the scores, with its stratified bootstrap interval."""
    return _interval(lambda *samples, axis: iqm(np.concatenate(samples, axis), axis), scores)


def improvement(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> tuple[float, float, float]:
    """The chance that our run beats theirs in a random environment (ties count half), with an interval."""
    pairs = list(zip(ours, theirs, strict=True))
    value = float(np.mean([_wins(x, y, np.ones((1, len(x))), np.ones((1, len(y)))) for x, y in pairs]))
    if min(map(len, (*ours, *theirs))) < 2 or np.isnan(value):
        return value, np.nan, np.nan
    draws = [_wins(x, y, _resampled(len(x), 2 * i), _resampled(len(y), 2 * i + 1)) for i, (x, y) in enumerate(pairs)]
    low, high = np.percentile(np.mean(draws, 0), [2.5, 97.5])
    return value, float(low), float(high)


def _wins(x: np.ndarray, y: np.ndarray, x_counts: np.ndarray, y_counts: np.ndarray) -> np.ndarray:
    """The share of pairs that x wins, for each row of counts of how often each score is drawn."""
    if np.isnan(x).any() or np.isnan(y).any():
        return np.full(len(x_counts), np.nan)
    below, not_above = (np.searchsorted(np.sort(y), x, side) for side in ("left", "right"))
    wins = []
    for rows in np.array_split(np.arange(len(x_counts)), 1 + (x_counts.size + y_counts.size) // 2**22):
        drawn = np.zeros((len(rows), len(y) + 1))  # of the smallest 0, 1, 2, ... scores
        np.cumsum(y_counts[rows], 1, out=drawn[:, 1:])
        wins.append((x_counts[rows] * (drawn[:, below] + drawn[:, not_above])).sum(1))
    return np.concatenate(wins) / (2 * len(x) * len(y))


@functools.lru_cache(maxsize=32)
def _resampled(size: int, stream: int) -> np.ndarray:
    """How often each of `size` scores is drawn, [resamples, size]."""
    rng = np.random.default_rng(stream)
    return np.stack(
        [np.bincount(rng.integers(size, size=size), minlength=size).astype(np.uint8) for _ in range(RESAMPLES)]
    )


def carried_forward(curves: np.ndarray) -> np.ndarray:
    """Curves [seeds, points] in which a point with no finished episode takes the value before it."""
    latest = np.maximum.accumulate(np.where(np.isnan(curves), 0, np.arange(curves.shape[1])), axis=1)
    return np.take_along_axis(curves, latest, 1)


def middle(curves: np.ndarray) -> np.ndarray:
    """The IQM of curves [seeds, points] at each point; NaN until every seed has a value."""
    curves = carried_forward(curves)
    return np.where(np.isnan(curves).any(0), np.nan, iqm(curves, 0))


def band(curves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`middle`, with its 95% interval."""
    centre, curves, rng = (
        middle(curves),
        np.ascontiguousarray(carried_forward(curves).T, np.float32),
        np.random.default_rng(0),
    )
    draws = [iqm(curves.take(rng.integers(curves.shape[1], size=curves.shape[1]), 1)) for _ in range(RESAMPLES // 4)]
    low, high = np.where(np.isnan(centre), np.nan, np.percentile(draws, [2.5, 97.5], 0))
    return centre, low, high


def first_reached(curves: np.ndarray, clock: np.ndarray, threshold: float) -> np.ndarray:
    """For each seed, `clock` at the first point where its curve is at least `threshold`; infinite if never."""
    return np.where(curves >= threshold, clock, np.inf).min(1)
