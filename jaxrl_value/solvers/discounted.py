"""Solving a concrete problem whose discount is below 1. Each step is chosen by what it costs and has lately gained."""

import jax
import numpy as np

from jaxrl_value.backend.devices import tuned_for_accelerator
from jaxrl_value.mdp import precision
from jaxrl_value.solvers import focus
from jaxrl_value.solvers.bellman import (
    Estimate,
    Problem,
    backup,
    enclose,
    floor,
    greedy,
    sweep,
    zeros,
)
from jaxrl_value.solvers.evaluation import CALL, ROUND, SLOW, Evaluation, backup_cost
from jaxrl_value.solvers.iterative import iterate, sweep_to
from jaxrl_value.solvers.matrix import Matrix
from jaxrl_value.solvers.policy_iteration import policy_iteration
from jaxrl_value.solvers.problems import for_jax

MOST_CALLS = 30_000  # sweeps of a small model, after which compiling them pays
WORTH_AN_ACCELERATOR = 5_000_000  # nonzeros
TINY = 200  # states up to which exact values cost no more than close ones
MOST_PAIRS = 16  # of sweeps between two looks at the error


def solve_discounted(problem: Problem, method: str, tol: float, max_iterations: int) -> Estimate:
    """The values by `method`."""
    v = zeros(problem)
    contracts, is_stored = problem.discounts[1] < 1, isinstance(problem.steps, Matrix)  # γ may be 1 but for rounding
    if method == "policy_iteration" or (method == "auto" and is_stored and (len(v) <= TINY or not contracts)):
        v, iterations = policy_iteration(problem, v, greedy(problem, v)[1], max_iterations)
        backed_up = backup(problem, v)
        error = enclose(problem, v, backed_up)
        return Estimate(backed_up + error.shift, error.bound, iterations)
    # Past this many sweeps, γⁿ is below the precision, and only rounding can still keep the values moving.
    limit = int(min(max_iterations, 80 / max(1 - problem.discounts[1], 1e-300)))
    v, done = v if method == "value_iteration" else floor(problem), 0
    if problem.steps.size >= WORTH_AN_ACCELERATOR and uses_accelerator() and (arrays := for_jax(problem)):
        with precision.float64():
            found = jax.device_get(sweep_to(jax.device_put(arrays), method, tol, budget := min(limit, 5 * SLOW)))
        if found.bound <= tol or found.iterations < budget or budget == limit:
            return found
        v, done = found.v, budget
    if method == "value_iteration" or not contracts:
        found = by_values(problem, v, tol, limit - done)
    else:
        found = _by_policies(problem, v, tol, limit - done, freely=method == "auto")
    return found._replace(iterations=done + found.iterations)


def uses_accelerator() -> bool:
    return tuned_for_accelerator() and precision.has_float64()


def by_values(problem: Problem, v: np.ndarray, tol: float, limit: int) -> Estimate:
    """Value iteration from `v`."""
    done = 0
    while True:
        pairs = min(done // 8, MOST_PAIRS, (limit - done - 1) // 2)
        before = sweep(problem, v, pairs)
        v, done = backup(problem, before), done + 2 * pairs + 1
        error = enclose(problem, before, v)
        if error.bound <= tol or error.stalled or done >= limit:
            return Estimate(v + error.shift, error.bound, done)
        if done > MOST_CALLS and problem.steps.size < CALL and (arrays := for_jax(problem)):
            with precision.float64():
                found = jax.device_get(iterate(arrays, v, tol, limit - done))
            return found._replace(iterations=done + found.iterations)


def _by_policies(problem: Problem, v: np.ndarray, tol: float, limit: int, freely: bool, whole: bool = True) -> Estimate:
    """Modified policy iteration from `v`. If it goes `freely`, it may also solve equations, or some states alone."""
    freely &= isinstance(problem.steps, Matrix)
    evaluation, done, pairs = Evaluation(problem, tol, freely), 0, 0
    search = focus.Focus(problem, tol) if freely and whole and len(v) >= focus.FEWEST_STATES else None
    while True:
        before, (v, policy), done = v, greedy(problem, v), done + 1
        error = enclose(problem, before, v)
        if error.bound <= tol or error.stalled or done >= limit:
            return Estimate(v + error.shift, error.bound, done)
        states = search.states(v - before, error.bound, evaluation.solved) if search and done + 2 <= limit else None
        if states is not None and (part := focus.isolate(problem, v, states)):
            v[states] = _by_policies(part, v[states], tol * (1 - problem.discounts[1]) / 4, MOST_CALLS, True, False).v
            v, done = backup(problem, v), done + 1  # the other states hear the news
            continue
        swept, (v, cost) = v, evaluation.run(v, policy, error.bound)
        # Where news must cross the model one improvement at a time, as in a maze, full sweeps carry it faster.
        gained = evaluation.settling or abs(v - swept).sum() * backup_cost(problem) > abs(swept - before).sum() * cost
        # In a small model they also cost less than a round's own overhead, while the policy is far from settled.
        fewest = int(4 * ROUND / backup_cost(problem)) * evaluation.is_lost
        pairs = min(max(pairs // 4 if gained else 4 * pairs + 1, fewest), 4 * MOST_PAIRS, (limit - done - 1) // 2)
        v, done = sweep(problem, v, pairs), done + 2 * pairs
