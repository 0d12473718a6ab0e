"""Policy iteration on the host, which evaluates each policy by solving its sparse linear equations."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxrl_value.solvers.bellman import Problem, action_values, best, follow, rounding
from jaxrl_value.solvers.graph import continuation

ALWAYS_FACTOR = 1000  # states up to which even dense LU factors are cheap
MOST_VISITS = 6  # to one policy; past that, only rounding is at work


def policy_iteration(
    problem: Problem,
    v: np.ndarray,
    policy: np.ndarray,
    max_iterations: int,
    check: Callable[[Problem], None] = lambda chain: None,
) -> tuple[np.ndarray, int]:
    """The values at which no action is better than `policy`'s, and the evaluations that took.

    `check` sees the problem of each policy before its equations are solved.
    """
    visits: collections.Counter[int] = collections.Counter()
    equations = _Equations()
    states = np.arange(len(v))
    for iteration in range(max_iterations):
        q = action_values(problem, v)
        top, slack = best(q), rounding(problem, v, q[states, policy])
        if iteration:  # a tie keeps its action, so that equal policies do not take turns
            policy = np.where(top > q[states, policy] + slack, q.argmax(1), policy).astype(np.int32)
        residual = q[states, policy] - v
        key = hash(policy.tobytes())
        visits[key] += 1
        if (iteration and abs(residual).max() <= 2 * slack) or visits[key] > MOST_VISITS:
            return v, iteration
        chain = follow(problem, policy)
        check(chain)
        v = v + equations.solve(chain, residual)
    return v, max_iterations


class _Equations:
    """Solves (I − γP) x = b for one policy after another.

    A model that mixes fast has dense LU factors but needs few Krylov steps, and one that mixes slowly is the
    other way round. So a large model gets Krylov steps until they first prove slow.
    """

    def __init__(self) -> None:
        self.krylov = True

    def solve(self, chain: Problem, b: np.ndarray) -> Any:
        from scipy import sparse
        from scipy.sparse import linalg

        scale = abs(b).max()
        if scale == 0:
            return b
        matrix = sparse.eye_array(len(b), format="csr") - chain.gamma * continuation(chain)
        if self.krylov and len(b) > ALWAYS_FACTOR:
            x, _ = linalg.lgmres(matrix, b / scale, rtol=1e-9, maxiter=4)
            self.krylov = abs(matrix @ x - b / scale).max() < 1e-3
            if self.krylov:
                return x * scale
        try:
            return linalg.splu(matrix.tocsc()).solve(b)
        except RuntimeError:  # singular in float64: the values stay, and their bound tells
            return np.zeros_like(b)
