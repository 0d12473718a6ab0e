"""Reaching a tolerance that the rounding of float64 would hide, as with large rewards and γ close to 1."""

from collections.abc import Callable

import numpy as np

from jaxrl_value.solvers.bellman import Estimate, Problem, action_values, rounding


def solve_finely(
    solver: Callable[..., Estimate], problem: Problem, precise: Callable[[], Problem], tol: float, max_iterations: int
) -> Estimate:
    """Solve `problem`, and then if need be solve for the error of that solution.

    With the rewards q(s, a) − v(s), the same transitions have the values v* − v. Those are tiny, and so is their
    rounding. Only the new rewards need more digits: `precise` gives the problem in NumPy's long double.
    """
    rough = solver(problem, max_iterations=max_iterations)
    left = max_iterations - int(rough.iterations)
    if rough.bound <= tol or left <= 0 or not np.isfinite(rough.bound):
        return rough
    exact, v = precise(), rough.v.astype(np.longdouble)
    advantage = (action_values(exact, v) - exact.choices.spread(v)).astype(np.float64)
    noise = np.float64(rounding(exact, abs(v) + rough.bound))
    error = solver(problem._replace(reward=advantage, noise=noise), max_iterations=left)
    bound = error.bound + np.finfo(np.float64).eps * abs(rough.v + error.v).max()
    iterations = rough.iterations + error.iterations
    return Estimate(rough.v + error.v, bound, iterations) if bound < rough.bound else rough
