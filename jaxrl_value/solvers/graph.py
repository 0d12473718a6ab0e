"""Which states can lead to which. This decides whether undiscounted values are finite, and breaks ties."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.mdp.precision import is_traced
from jaxrl_value.solvers.bellman import Array, Problem, best, compiled, expect, first_best


def continuation(problem: Problem) -> Any:
    """P(s' | s, a) for the outcomes that do not end, as a CSR matrix with a row for each state × A + action."""
    from scipy import sparse

    num_states, num_actions, width = problem.next_state.shape
    weight = np.where(problem.terminal, 0, problem.probability).ravel()
    rows = np.arange(0, weight.size + 1, width, dtype=np.int32)
    matrix = sparse.csr_array((weight, problem.next_state.flatten(), rows), (num_states * num_actions, num_states))
    matrix.eliminate_zeros()
    return matrix


def can_end(problem: Problem) -> Array:
    """Which actions may end the episode, [S, A]."""
    return expect(problem.probability, lambda ends: ends, problem.terminal) > 0


@compiled
def _links(problem: Problem, allowed: Array) -> Array:
    """The outcomes by which `allowed` actions may go on, [S, A, K]."""
    return allowed[..., None] & ~problem.terminal & (problem.probability > 0)


def _state_graph(problem: Problem, allowed: Array) -> Any:
    """The [S, S] matrix of where the `allowed` actions may lead."""
    from scipy import sparse

    links, size = np.asarray(_links(problem, allowed)), len(allowed)
    rows = np.arange(0, links.size + 1, links.size // size, dtype=np.int32)
    matrix = sparse.csr_array((links.flatten(), np.asarray(problem.next_state).flatten(), rows), (size, size))
    matrix.eliminate_zeros()
    matrix.sum_duplicates()
    return matrix


def way_out(problem: Problem, allowed: Array, ends: Array) -> tuple[Array, Array]:
    """For each state, whether `allowed` actions can lead to one that `ends`, and the one that gets nearest on average.

    A state that has no way out gets its first allowed action.
    """
    ends = ends & allowed
    distance = (_distance_by_sweeps if is_traced(allowed) else _distance_by_search)(problem, allowed, ends)
    return distance < np.inf, _approach(problem, allowed, ends, distance)


def _distance_by_search(problem: Problem, allowed: Array, ends: Array) -> np.ndarray:
    """The fewest steps from each state to one that has an action in `ends`."""
    from scipy.sparse import csgraph

    backward, last = _state_graph(problem, allowed).T.tocsr(), np.flatnonzero(np.asarray(ends).any(1))
    return csgraph.dijkstra(backward, indices=last, unweighted=True, min_only=True)


def _distance_by_sweeps(problem: Problem, allowed: Array, ends: Array) -> Array:
    """The same under jit, at one sweep for each step of the longest distance."""
    links = _links(problem, allowed)

    def relax(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        before = carry[0]
        after = jnp.minimum(before, 1 + jnp.where(links, before[problem.next_state], np.inf).min((1, 2)))
        return after, (after < before).any()

    return jax.lax.while_loop(lambda carry: carry[1], relax, (jnp.where(ends.any(1), 0.0, np.inf), True))[0]


@compiled
def _approach(problem: Problem, allowed: Array, ends: Array, distance: Array) -> Array:
    """Of the actions that may get nearer, the one with the least expected distance. A dead end counts as furthest."""
    xp = distance.__array_namespace__()
    furthest = 2 * xp.where(distance < np.inf, distance, 0).max() + 2

    def ahead(next_state: Array, terminal: Array) -> Array:
        return xp.where(terminal, furthest, xp.minimum(xp.take(distance, next_state, mode="clip"), furthest))

    def mean(quantity: Any, *tables: Array) -> Array:
        return expect(problem.probability, quantity, *tables, problem.next_state, problem.terminal)

    nearer = mean(lambda here, *outcome: ahead(*outcome) < here, distance[:, None, None]) > 0
    arrival = xp.where(ends, (furthest + 1) * mean(lambda _, terminal: terminal), 0)
    merit = xp.where(allowed & (ends | nearer), arrival - mean(ahead), -np.inf)
    return first_best(xp.where(distance[:, None] < np.inf, merit >= best(merit)[:, None] - 1e-9 * furthest, allowed))


def can_stay(problem: Problem, allowed: Array) -> Array:
    """The `allowed` actions after which there is always another, [S, A], under jit."""

    def prune(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        before = carry[0]
        after = before & ~(_links(problem, before) & ~before.any(1)[problem.next_state]).any(2)
        return after, (after != before).any()

    return jax.lax.while_loop(lambda carry: carry[1], prune, (allowed, allowed.any()))[0]


def endless(problem: Problem, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The maximal end components: sets of states among which `allowed` actions can circle for ever.

    Returns the actions that do so, [S, A], and a label for each state that is shared within a set.
    """
    from scipy.sparse import csgraph

    steps = continuation(problem)
    pair, successor = steps.tocoo().coords
    inbound = steps.T.tocsr()
    circling = allowed & ~can_end(problem)
    while True:
        _, label = csgraph.connected_components(_state_graph(problem, circling), connection="strong")
        leaving = pair[circling.ravel()[pair] & (label[pair // allowed.shape[1]] != label[successor])]
        if not len(leaving):
            return circling, label
        while len(leaving):  # a state that loses its last action takes with it the actions that lead there
            circling.flat[leaving] = False
            touched = np.unique(leaving // allowed.shape[1])
            leaving = inbound[touched[~circling[touched].any(1)]].indices
            leaving = leaving[circling.flat[leaving]]
