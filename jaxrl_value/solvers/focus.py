"""Finding the few states whose values still move differently from the rest, and a problem of those states alone.

In queues, ages and stocks, news travels between states with nearby numbers, so a few blocks of them hold it. In a maze
it spreads as a front, which only the model's own links can follow.
"""

import functools

import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.solvers import graph
from jaxrl_value.solvers.bellman import Problem
from jaxrl_value.solvers.choices import Choices, Even, Uneven
from jaxrl_value.solvers.matrix import Matrix, rows_of

BLOCK = 128  # states
BLOCKS = 16
FEWEST_STATES = 20_000
DEPTH = 32  # steps that a front may advance


class Focus:
    """Looks for such states after each sweep, for as long as that pays."""

    def __init__(self, problem: Problem, tol: float) -> None:
        self.problem, self.calm = problem, tol * (1 - problem.discounts[1]) / 2
        self.seen = np.zeros(problem.steps.whole.width, bool)  # a front must reach new states
        self.looks, self.bound, self.blocks, self.misses = 0, np.inf, True, 0

    def states(self, change: np.ndarray, bound: float, has_equations: bool) -> np.ndarray | None:
        """If the model `has_equations` that are worth solving, those carry a front all the way at once."""
        self.looks += 1
        self.blocks &= self.looks <= 2 or bound < self.bound / 2
        self.bound = bound
        if self.blocks and (found := outliers(change)) is not None:
            return found
        self.blocks &= self.looks == 1
        if has_equations or self.looks < 4 or self.misses > 2:
            return None
        if 16 * np.count_nonzero(moving := abs(change) > self.calm) > len(change):
            return None
        found = front(self.backward, moving)
        if found is None or 10 * np.count_nonzero(self.seen[found]) > 9 * len(found):
            self.misses += 1
            return None
        self.seen[found], self.misses = True, 0
        return found

    @functools.cached_property
    def backward(self) -> CSR:
        return CSR.of(graph.state_graph(self.problem, self.problem.reward > -np.inf).T.tocsr())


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


def front(backward: CSR, moving: np.ndarray) -> np.ndarray | None:
    """The states from which those that are `moving` can soon be reached, by the `backward` links, if they are few."""
    inside, newest, room = moving.copy(), np.flatnonzero(moving), len(moving) // 4
    for _ in range(DEPTH):
        if (room := room - len(newest)) < 0:
            return None
        found = backward.take(newest).indices
        newest = np.unique(found[~inside[found]])
        inside[newest] = True
    return np.flatnonzero(inside)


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
    places = np.zeros(len(v), np.int32)
    places[states] = np.arange(1, len(states) + 1)
    rows = rows_of(steps._replace(indices=places.take(steps.indices) - 1))
    inside = rows.columns.next_state >= 0
    if 2 * steps.data.sum(where=inside) < steps.data.sum():
        return None
    beyond = steps.times(np.where(places, 0, v)).reshape(index.shape)
    return problem._replace(
        steps=Matrix.of(rows.where(inside).matrix(len(states)), choices, index.shape),
        choices=choices,
        reward=problem.reward.ravel()[index] + problem.gamma * beyond,
        ending=None,  # only the discounts are read
        discounts=(np.float64(0), problem.discounts[1]),
    )
