"""Solving a concrete problem whose discount is below 1. Each step is chosen by what it costs and has lately gained."""

import functools
import math
from collections.abc import Callable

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
    follow,
    greedy,
    has_choice,
    repeat,
    sweep,
    zeros,
)
from jaxrl_value.solvers.equations import Band, Equations, Solver, factoring_cost
from jaxrl_value.solvers.iterative import iterate, sweep_to
from jaxrl_value.solvers.matrix import Matrix
from jaxrl_value.solvers.policy_iteration import policy_iteration
from jaxrl_value.solvers.problems import for_jax

# Costs are counted in the nonzeros that a sweep reads in the same time.
CALL = 12_000  # of one backup in Python, whatever its size
ROUND = 120_000  # likewise, of finding a policy and setting it up
LEAST_BAND = 100  # for each state, of the narrowest equations
MOST_CALLS = 30_000  # sweeps of a small model, after which compiling them pays
WORTH_AN_ACCELERATOR = 5_000_000  # nonzeros
TINY = 200  # states up to which exact values cost no more than close ones
PATIENCE = 0.9  # the cost of following a policy, over that of finding it
RENT = 3  # the most that equations may cost, over what has been spent since the last
SLOW = 2_000  # sweeps of one policy, past which any equations are cheaper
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
    evaluation, done, pairs = _Evaluation(problem, tol, freely), 0, 0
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
        gained = evaluation.settling or abs(v - swept).sum() * _cost(problem) > abs(swept - before).sum() * cost
        # In a small model they also cost less than a round's own overhead, while the policy is far from settled.
        fewest = int(4 * ROUND / _cost(problem)) * (10 * evaluation.changed > len(v) and not evaluation.solved)
        pairs = min(max(pairs // 4 if gained else 4 * pairs + 1, fewest), 4 * MOST_PAIRS, (limit - done - 1) // 2)
        v, done = sweep(problem, v, pairs), done + 2 * pairs


def _cost(problem: Problem) -> float:
    """That of one backup."""
    return CALL + problem.steps.size + 2 * problem.reward.size


class _Evaluation:
    """Follows one greedy policy after another, each for about as long as finding the next one takes.

    Equations give a policy's values at once, but nobody knows how many policies are to come. So they are solved only
    when a good part of their cost has been spent in other ways since the last time.
    """

    def __init__(self, problem: Problem, tol: float, freely: bool) -> None:
        self.problem, self.tol, self.freely = problem, tol, freely
        self.policy: np.ndarray | None = None
        self.chain, self.equations, self.solved = problem, Equations(), False
        self.changed, self.settling = np.inf, True  # whether fewer and fewer actions change
        self.stays, self.usual, self.spent, self.price = 0, 4, 0.0, 0.0

    def run(self, v: np.ndarray, policy: np.ndarray, bound: float) -> tuple[np.ndarray, float]:
        """Values nearer to those of `policy`, and what they cost."""
        problem, choice = self.problem, has_choice(self.problem)
        changed = len(v) if self.policy is None else int(np.count_nonzero(policy != self.policy))
        if changed:
            self.chain = follow(problem, policy) if choice else problem
            self.sweeper = _sweeper(self.chain)
        self.policy, self.stays, chain = policy, self.stays + 1 if 2000 * changed < len(v) else 0, self.chain
        cost = CALL / 4 + chain.steps.size + len(v)
        setting_up = ROUND + problem.reward.size + 3 * chain.steps.size + 20 * len(v)
        improving = setting_up + _cost(problem)
        self.spent += improving if changed < len(v) else -improving * choice  # the first policy is a poor one
        self.settling, self.changed = changed < max(0.75 * self.changed, len(v) / 100), changed
        budget = PATIENCE * improving / cost * 2 ** min(self.stays, 10)
        target = max(self.tol / 2, bound * min(0.1, 0.1 * changed / len(v)) * choice)
        done, times, last = 0, int(budget if self.usual > budget / 2 else self.usual), bound
        while True:
            before, v = self.sweeper(v, times)
            error, done = enclose(chain, before, v), done + times
            self.spent += times * cost
            if error.bound <= target or error.stalled:
                self.usual = max(done // 2, 4)
                return v, setting_up + done * cost
            rate = min(math.log(error.bound / last) / times, math.log(chain.discounts[1]) - 1e-300)
            last, self.usual = error.bound, done
            if self.freely and (solve := self._solver(math.log(self.tol / last) / rate * cost, cost)):
                self.usual = 4 if self.price < RENT * improving else done
                return before + solve(v - before), 0.0
            if done > 0.7 * budget:
                return v, setting_up + done * cost
            times = int(min(math.log(target / last) / rate, budget - done, 8 * done)) + 1

    @functools.cached_property
    def _general_price(self) -> float:
        """One policy's is taken for that of all."""
        return factoring_cost(self.chain.steps.whole)

    def _solver(self, sweeping: float, cost: float) -> Solver | None:
        """A solver of the chain's equations, if it is due and costs much less than the `sweeping` that is left."""
        steps = self.chain.steps
        affordable = min(self.spent * (RENT if self.settling else 1 / RENT), sweeping / (3 if self.stays < 2 else 1.5))
        if affordable < max(self.price, LEAST_BAND * len(self.chain.reward)):
            return None
        band = Band.of(steps.whole)
        if not band.is_cheap() and affordable < (least := 2000 * len(self.chain.reward)):  # not even worth a price
            self.price = least
            return None
        self.price = min(band.cost() if band.is_cheap() else self._general_price, SLOW * cost)
        if affordable < self.price:
            return None
        self.solved = True
        self.spent = 0.0 if band.is_cheap() else -self.price / 2  # a dear one must be earned again
        return self.equations.of(steps.whole, self.chain.gamma, band)


def _sweeper(chain: Problem) -> Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]:
    """A function that backs values up a number of times, and gives the last two."""
    if isinstance(chain.steps, Matrix):
        return chain.steps.sweeper(chain.reward[:, 0], chain.gamma)
    return lambda v, times: repeat(times, lambda last: (last[1], backup(chain, last[1])), (v, v))
