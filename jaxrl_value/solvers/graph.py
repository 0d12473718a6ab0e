"""Which states can lead to which. This decides whether undiscounted values are finite, and breaks ties."""

from typing import Any

import numpy as np

from jaxrl_value.mdp.outcomes import Array, Outcomes
from jaxrl_value.solvers.bellman import Problem, ahead, at_successor, onward, while_loop
from jaxrl_value.solvers.choices import states_of
from jaxrl_value.solvers.matrix import Matrix


def can_end(problem: Problem) -> Array:
    """Which choices may end the episode."""
    xp = problem.reward.__array_namespace__()
    return xp.zeros(problem.reward.shape, bool) if problem.ending is None else problem.ending > 0


def state_graph(problem: Problem, allowed: np.ndarray) -> Any:
    """The [S, S] matrix of where the `allowed` choices may lead. An entry may be repeated."""
    rows = np.flatnonzero(allowed)
    links, first = problem.steps.whole.take(rows), np.searchsorted(rows, problem.choices.offsets(allowed))
    return links._replace(indptr=links.indptr[first]).scipy()


def components(problem: Problem, allowed: np.ndarray) -> np.ndarray:
    """A label for each state, shared by those that can reach each other by `allowed` choices."""
    from scipy.sparse import csgraph

    links = state_graph(problem, allowed)
    links.sum_duplicates()
    return csgraph.connected_components(links, connection="strong")[1]


def way_out(problem: Problem, allowed: Array, ends: Array) -> tuple[Array, Array]:
    """For each state, whether `allowed` actions can lead to one that `ends`, and the one that gets nearest on average.

    A state that has no way out gets its first allowed action.
    """
    ends = ends & allowed
    search = _distance_by_search if isinstance(problem.steps, Matrix) else _distance_by_sweeps
    distance = search(problem, allowed, problem.choices.count(ends) > 0)
    return distance < np.inf, _approach(problem, allowed, ends, distance)


def _distance_by_search(problem: Problem, allowed: Array, last: Array) -> np.ndarray:
    """The fewest steps from each state to one of the `last`."""
    from scipy.sparse import csgraph

    if not last.any():
        return np.full(len(last), np.inf)
    backward = state_graph(problem, allowed).T.tocsr()
    return csgraph.dijkstra(backward, indices=np.flatnonzero(last), unweighted=True, min_only=True)


def _distance_by_sweeps(problem: Problem, allowed: Array, last: Array) -> Array:
    """The same with no matrix, at one sweep for each step of the longest distance."""
    xp = last.__array_namespace__()

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        distance, steps, _ = carry
        found = (distance == np.inf) & (allowed & (ahead(problem.steps, 1.0 * (distance < np.inf)) > 0)).any(1)
        return xp.where(found, steps, distance), steps + 1, found.any()

    return while_loop(lambda carry: carry[2], widen, (xp.where(last, 0.0, np.inf), xp.float64(1), last.any()))[0]


def _approach(problem: Problem, allowed: Array, ends: Array, distance: Array) -> Array:
    """Of the choices that may get nearer, the one with the least expected distance. A dead end counts as furthest."""
    xp, choices = distance.__array_namespace__(), problem.choices
    if xp is np and (choices.count(allowed) == 1).all():
        return choices.top(allowed)[1]
    furthest = 2 * xp.where(distance < np.inf, distance, 0).max() + 2
    capped, ending = xp.minimum(distance, furthest), 0 if problem.ending is None else problem.ending

    def gets_nearer(outcomes: Outcomes, here: Array) -> Array:
        return onward(outcomes, at_successor(capped, outcomes) < here)

    nearer = problem.steps.expect(gets_nearer, choices.spread(distance)) > 0
    merit = xp.where(ends, ending, -furthest * ending) - ahead(problem.steps, capped)
    merit = xp.where(allowed & (ends | nearer), merit, -np.inf)
    near_best = merit >= choices.spread(choices.best(merit)) - 1e-9 * furthest
    return choices.top(xp.where(choices.spread(distance < np.inf), near_best, allowed))[1]


def can_stay(problem: Problem, allowed: Array) -> Array:
    """The `allowed` actions after which there is always another, [S, A], by sweeps."""

    def prune(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        before = carry[0]
        after = before & ~(ahead(problem.steps, 1.0 * ~before.any(1)) > 0)
        return after, (after != before).any()

    return while_loop(lambda carry: carry[1], prune, (allowed, allowed.any()))[0]


def endless(problem: Problem, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximal end components: sets of states among which `allowed` choices can circle for ever.

    Returns the choices that do so, and a label for each state that is shared within a set.
    """
    steps, state = problem.steps.whole.scipy(), states_of(problem.choices, allowed)
    row, successor = steps.tocoo().coords
    inbound = steps.T.tocsr()
    circling = allowed & ~can_end(problem)
    left = problem.choices.count(circling).astype(np.int32)
    while True:
        label = components(problem, circling)
        leaving = row[circling.ravel()[row] & (label[state[row]] != label[successor])]
        if not len(leaving):
            return circling, label
        while len(leaving := np.unique(leaving)):  # a state that loses its last choice takes those that lead there
            circling.flat[leaving] = False
            touched, lost = np.unique(state[leaving], return_counts=True)
            left[touched] -= lost
            leaving = inbound[touched[left[touched] == 0]].indices
            leaving = leaving[circling.flat[leaving]]
