"""Policy iteration on the host, which evaluates each policy by solving its sparse linear equations."""

import collections
from collections.abc import Callable

import numpy as np

from jaxrl_value.solvers.bellman import Problem, action_values, follow, rounding
from jaxrl_value.solvers.equations import Equations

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
    equations, choices = Equations(), problem.choices
    for iteration in range(max_iterations):
        q = action_values(problem, v)
        (top, first), own = choices.top(q), choices.pick(q, policy)
        slack = rounding(problem, v, own)
        if iteration:  # a tie keeps its action, so that equal policies do not take turns
            policy = np.where(top > own + slack, first, policy).astype(np.int32)
        residual = choices.pick(q, policy) - v
        key = hash(policy.tobytes())
        visits[key] += 1
        if (iteration and abs(residual).max() <= 2 * slack) or visits[key] > MOST_VISITS:
            return v, iteration
        chain = follow(problem, policy)
        check(chain)
        v = v + equations.of(chain.steps.whole, chain.gamma)(residual)
    return v, max_iterations
