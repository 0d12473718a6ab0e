"""Solving a problem whose discount is below 1, on concrete arrays."""

import jax
import numpy as np

from jaxrl_value.solvers.bellman import Estimate, Problem, backup, enclose, greedy, without_endings
from jaxrl_value.solvers.iterative import patience, sweep_to
from jaxrl_value.solvers.policy_iteration import policy_iteration


def solve_discounted(problem: Problem, method: str, tol: float, max_iterations: int) -> Estimate:
    """The values by `method`. "auto" sweeps, and goes over to policy iteration if that is slow."""
    if method == "policy_iteration":
        return _by_policy_iteration(problem, np.zeros(len(problem.reward)), max_iterations)
    budget = patience(problem, method, max_iterations)
    swept = jax.device_get(sweep_to(without_endings(problem), method, tol, budget))
    if swept.bound <= tol or swept.iterations < budget or budget == max_iterations:
        return swept
    finished = _by_policy_iteration(problem, swept.v, max_iterations - budget)
    return finished._replace(iterations=budget + finished.iterations)


def _by_policy_iteration(problem: Problem, v: np.ndarray, max_iterations: int) -> Estimate:
    problem = jax.device_get(problem)
    v, iterations = policy_iteration(problem, v, greedy(problem, v), max_iterations)
    backed_up = backup(problem, v)
    error = enclose(problem, v, backed_up)
    return Estimate(backed_up + error.shift, error.bound, iterations)
