"""Value iteration and modified policy iteration as compiled loops, for jit, vmap and accelerators."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_value.mdp.outcomes import Array
from jaxrl_value.solvers.bellman import (
    Enclosure,
    Estimate,
    Problem,
    backup,
    enclose,
    floor,
    follow,
    greedy,
    has_choice,
    sweep,
    zeros,
)

MOST_PAIRS = 16  # of sweeps between two looks at the error
MOST_MISSES = 8  # rounds in which policy sweeps gain less than full sweeps would


class Progress(NamedTuple):
    v: Array
    error: Enclosure
    iterations: Array  # sweeps over every action

    @classmethod
    def start(cls, v: Array) -> "Progress":
        return cls(v, Enclosure(jnp.zeros_like(v[0]), jnp.full_like(v[0], jnp.inf), False), jnp.int32(0))


class Goal(NamedTuple):
    tol: Array
    limit: Array  # of iterations

    def ahead(self, progress: Progress) -> Array:
        """Whether there is still a reason, and room, to go on."""
        return (progress.error.bound > self.tol) & ~progress.error.stalled & (progress.iterations < self.limit)

    def pairs(self, progress: Progress, wanted: Array) -> Array:
        """As many of the `wanted` pairs of sweeps as leave room for one more that measures."""
        return jnp.minimum(wanted, (self.limit - progress.iterations - 1) // 2)


def sweep_to(problem: Problem, method: str, tol: Array, max_iterations: int) -> Estimate:
    """The values by "value_iteration", or for any other `method` by modified policy iteration."""
    modified = _modifies(problem, method)
    return iterate(problem, floor(problem) if modified else zeros(problem), tol, max_iterations, modified)


def sweep_from_losses(problem: Problem, method: str, tol: Array, max_iterations: int) -> Estimate:
    """The same where γ may be 1. A loop that pays nothing then keeps any value that it is given, however wrong.

    So sweeps must rise from below the solution and from 0 in such loops, as the values of the losses alone are.
    """
    if not has_choice(problem):
        return sweep_to(problem, method, tol, max_iterations)
    contracts, zero, modified = problem.discounts[1] < 1, zeros(problem), _modifies(problem, method)
    losses = problem._replace(reward=jnp.minimum(problem.reward, 0))
    below = _by_values(losses, Goal(tol, jnp.where(contracts, 0, max_iterations // 2)), Progress.start(zero))
    v = jnp.where(contracts, floor(problem) if modified else zero, below.v)
    estimate = iterate(problem, v, tol, max_iterations - below.iterations, modified)
    return estimate._replace(iterations=estimate.iterations + below.iterations)


def _modifies(problem: Problem, method: str) -> bool:
    """Listed outcomes of one policy have no fixed size, so XLA could not sweep them alone."""
    return method != "value_iteration" and has_choice(problem) and hasattr(problem.steps, "follow")


@functools.partial(jax.jit, static_argnames="modified")
def iterate(problem: Problem, v: Array, tol: Array, max_iterations: Array, modified: bool = False) -> Estimate:
    """Value iteration from `v`. If `modified`, cheaper sweeps come first, for as long as they pay."""
    # Past this many sweeps, γⁿ is below the precision, and only rounding can still keep the values moving.
    enough = 80 / jnp.maximum(1 - problem.discounts[1], 0)
    goal = Goal(tol, jnp.minimum(max_iterations, enough).astype(jnp.int32))
    progress = Progress.start(v)
    if modified:  # the very first policies are too poor to be worth following
        pairs = goal.pairs(progress, 1)
        progress = _by_policies(problem, goal, progress._replace(iterations=2 * pairs), sweep(problem, v, pairs))
    progress = _by_values(problem, goal, progress)
    return Estimate(progress.v + progress.error.shift, progress.error.bound, progress.iterations)


def _by_values(problem: Problem, goal: Goal, progress: Progress) -> Progress:
    """Sweep over every state and action."""

    def one_round(before: Progress) -> Progress:
        pairs = goal.pairs(before, jnp.minimum(before.iterations // 8, MOST_PAIRS))
        return _measure(problem, sweep(problem, before.v, pairs), before.iterations + 2 * pairs)

    return jax.lax.while_loop(goal.ahead, one_round, progress)


def _by_policies(problem: Problem, goal: Goal, progress: Progress, v: Array) -> Progress:
    """Modified policy iteration from `v`: sweep over the greedy actions alone."""

    def one_round(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        before, v, misses = carry
        chain = follow(problem, greedy(problem, v)[1])
        after = _measure(chain, v, before.iterations)  # a step of the greedy policy is a full backup
        pairs = jnp.where(goal.ahead(after), jnp.minimum(1 + after.iterations, MOST_PAIRS), 0)
        # Where news must cross the model one improvement at a time, as in a maze, full sweeps carry it faster.
        paid = after.error.bound < before.error.bound * problem.gamma**pairs
        misses = jnp.where(paid, jnp.maximum(misses - 1, 0), misses + 1)
        # With few actions, several full sweeps improve the policy for the cost of setting one up to be followed.
        far = after.error.bound * (after.error.bound / before.error.bound) ** 4 > goal.tol
        full = jnp.where(far & goal.ahead(after), goal.pairs(after, MOST_PAIRS // 2 // problem.reward.shape[1]), 0)
        v = sweep(problem, sweep(chain, after.v, pairs), full)
        return after._replace(iterations=after.iterations + 2 * full), v, misses

    carry = progress, v, jnp.int32(0)
    return jax.lax.while_loop(lambda c: goal.ahead(c[0]) & (c[2] < MOST_MISSES), one_round, carry)[0]


def _measure(problem: Problem, v: Array, iterations: Array) -> Progress:
    """One more backup, with what it proves."""
    backed_up = backup(problem, v)
    return Progress(backed_up, enclose(problem, v, backed_up), iterations + 1)
