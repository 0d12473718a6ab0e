"""Which states can lead to which. Without a discount, this decides whether values are finite."""

from typing import Any

import numpy as np

from jaxrl_value.models.bellman import Problem


def continuation(problem: Problem) -> Any:
    """P(s' | s, a) for the outcomes that do not end, as a CSR matrix with a row for each state × A + action."""
    from scipy import sparse

    num_states, num_actions, width = problem.next_state.shape
    weight = np.where(problem.terminal, 0, problem.probability).ravel()
    rows = np.arange(0, weight.size + 1, width, dtype=np.int32)
    matrix = sparse.csr_array((weight, problem.next_state.flatten(), rows), (num_states * num_actions, num_states))
    matrix.eliminate_zeros()
    return matrix


def can_end(problem: Problem) -> np.ndarray:
    """Which actions may end the episode, [S, A]."""
    return (problem.terminal & (problem.probability > 0)).any(-1)


def _state_graph(steps: Any, allowed: np.ndarray) -> Any:
    """The [S, S] matrix of where the `allowed` actions may lead."""
    from scipy import sparse

    pair = np.flatnonzero(allowed)
    shape = len(allowed), allowed.size
    return sparse.csr_array((np.ones(len(pair)), (pair // allowed.shape[1], pair)), shape) @ steps


def way_out(problem: Problem, allowed: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each state, whether `allowed` actions can lead to one that `ends`, and the one likeliest to get nearer."""
    from scipy.sparse import csgraph

    ends = ends & allowed
    backward = _state_graph(continuation(problem), allowed).T.tocsr()
    distance = csgraph.dijkstra(backward, indices=np.flatnonzero(ends.any(1)), unweighted=True, min_only=True)
    nearer = problem.terminal | (distance[problem.next_state] < distance[:, None, None])
    progress = (problem.probability * nearer).sum(-1) + ends
    return np.isfinite(distance), np.where(allowed, progress, -1).argmax(1).astype(np.int32)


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
        _, label = csgraph.connected_components(_state_graph(steps, circling), connection="strong")
        leaving = pair[circling.ravel()[pair] & (label[pair // allowed.shape[1]] != label[successor])]
        if not len(leaving):
            return circling, label
        while len(leaving):  # a state that loses its last action takes with it the actions that lead there
            circling.flat[leaving] = False
            touched = np.unique(leaving // allowed.shape[1])
            leaving = inbound[touched[~circling[touched].any(1)]].indices
            leaving = leaving[circling.flat[leaving]]
