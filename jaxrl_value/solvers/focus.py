"""Finding the few states whose values still move differently from the rest, and a problem of those states alone.

In queues, ages and stocks, news travels between states with nearby numbers. So states are taken in blocks.
"""

import numpy as np

from jaxrl_value.solvers.bellman import Problem
from jaxrl_value.solvers.choices import Choices, Even, Uneven
from jaxrl_value.solvers.matrix import Matrix, rows_of

BLOCK = 128  # states
BLOCKS = 16
FEWEST_STATES = 20_000


def outliers(change: np.ndarray) -> np.ndarray | None:
    """The states in and beside the blocks where a sweep's `change` is least usual, if all others are much calmer."""
    first = np.arange(0, len(change), BLOCK)
    low, high = np.minimum.reduceat(change, first), np.maximum.reduceat(change, first)
    usual = np.median(low)
    unrest = np.maximum(high - usual, usual - low)
    blocks = np.sort(np.argpartition(np.convolve(unrest, 0.5 ** abs(np.arange(-4, 5)), "same"), -BLOCKS)[-BLOCKS:])
    if not 8 * np.delete(unrest, blocks).max() < unrest.max():
        return None
    states = (first[blocks, None] + np.arange(BLOCK)).ravel()
    return states[states < len(change)]


def isolate(problem: Problem, v: np.ndarray, states: np.ndarray) -> Problem | None:
    """The problem of some sorted `states`: a step to any other ends, and is paid its value in `v`.

    It is None if most steps leave them, as in a model that mixes so well that sweeps are quick anyway.
    """
    choices: Choices = problem.choices
    if isinstance(choices, Even):
        count = problem.reward.shape[1]
        index = states[:, None] * count + np.arange(count)
    else:
        counts = choices.bounds[states + 1] - (first := choices.bounds[states])
        choices = Uneven(np.append(0, np.cumsum(counts)))
        index = choices.spread(first - choices.bounds[:-1]) + np.arange(choices.bounds[-1])
    steps = problem.steps.whole.take(index.ravel())
    place = np.minimum(np.searchsorted(states, steps.indices), len(states) - 1).astype(np.int32)
    inside = states[place] == steps.indices
    if 2 * steps.data @ inside < index.size:
        return None
    rows = rows_of(steps._replace(indices=place))
    beyond = rows.total(np.where(inside, 0, steps.data * v[steps.indices])).reshape(index.shape)
    return problem._replace(
        steps=Matrix.of(rows.where(inside).matrix(len(states)), choices, index.shape),
        choices=choices,
        reward=problem.reward.ravel()[index] + problem.gamma * beyond,
        ending=None,  # only the discounts are read
        discounts=(np.float64(0), problem.discounts[1]),
    )
