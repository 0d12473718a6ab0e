"""Solvers made of Bellman sweeps. They are pure JAX, so they run under jit and vmap and on any device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_value.solvers import focus
from jaxrl_value.solvers.bellman import (
    Array,
    Enclosure,
    Estimate,
    Problem,
    backup,
    best,
    enclose,
    follow,
    greedy,
    rounding,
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


def patience(problem: Problem, method: str, max_iterations: int) -> int:
    """The sweeps allowed before "auto" goes over to linear equations. With one action, it must solve them only once."""
    if method != "auto":
        return max_iterations
    return min(max_iterations, 10_000 if problem.reward.shape[1] > 1 else 2_000)


def sweep_to(problem: Problem, method: str, tol: Array, max_iterations: int) -> Estimate:
    """The values by "value_iteration", or for any other `method` by modified policy iteration."""
    return iterate(problem, None, tol, max_iterations, method != "value_iteration")


def sweep_from_losses(problem: Problem, method: str, tol: Array, max_iterations: int) -> Estimate:
    """The same where γ may be 1. A loop that pays nothing then keeps any value that it is given, however wrong.

    So sweeps must rise from below the solution and from 0 in such loops, as the values of the losses alone are.
    """
    modified, choices = method != "value_iteration", problem.reward.shape[1] > 1
    if not choices:
        return sweep_to(problem, method, tol, max_iterations)
    contracts, zero = problem.discounts[1] < 1, _first_guess(problem, False)
    losses = problem._replace(reward=jnp.minimum(problem.reward, 0))
    floor = _by_values(losses, Goal(tol, jnp.where(contracts, 0, max_iterations // 2)), Progress.start(zero))
    v = jnp.where(contracts, _first_guess(problem, modified), floor.v)
    estimate = iterate(problem, v, tol, max_iterations - floor.iterations, modified)
    return estimate._replace(iterations=estimate.iterations + floor.iterations)


def _first_guess(problem: Problem, from_below: bool) -> Array:
    """Zero, or a constant below the solution, from which the values of modified policy iteration only rise."""
    v = jnp.zeros_like(problem.reward[:, 0])
    if not from_below:
        return v
    worst = jnp.minimum(best(problem.reward).min(), 0)
    return v + jnp.where(problem.discounts[1] < 1, worst / (1 - problem.discounts[1]), 0)


@functools.partial(jax.jit, static_argnames="modified")
def iterate(problem: Problem, v: Array | None, tol: Array, max_iterations: Array, modified: bool = False) -> Estimate:
    """Value iteration from `v`. If `modified`, cheaper sweeps come first, for as long as they pay."""
    choices = modified and problem.reward.shape[1] > 1
    v = _first_guess(problem, choices) if v is None else v
    # Past this many sweeps, γⁿ is below the precision, and only rounding can still keep the values moving.
    enough = 80 / jnp.maximum(1 - problem.discounts[1], 0)
    goal = Goal(tol, jnp.minimum(max_iterations, enough).astype(jnp.int32))
    progress = Progress.start(v)
    if modified and len(v) >= focus.FEWEST_STATES:
        progress, v = _by_blocks(problem, goal, progress)
    elif choices:  # the very first policies are too poor to be worth following
        pairs = goal.pairs(progress, 1)
        progress, v = progress._replace(iterations=2 * pairs), sweep(problem, v, pairs)
    if choices:
        progress = _by_policies(problem, goal, progress, v)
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
        chain = follow(problem, _apart(greedy, problem, v))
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


def _by_blocks(problem: Problem, goal: Goal, progress: Progress) -> tuple[Progress, Array]:
    """While a few blocks of states hold most of the error, solve those alone. Also gives the values to go on from."""
    work = 8 * len(progress.v) // (focus.BLOCKS * focus.BLOCK)  # as much as in eight full sweeps

    def one_round(carry: tuple[Progress, Array, Array]) -> tuple[Progress, Array, Array]:
        before, v, _ = carry
        v = _apart(backup, problem, v)  # the other states hear the news
        after = _measure(problem, v, before.iterations + 1)
        blocks, few = focus.outliers(after.v - v)
        pays = few & goal.ahead(after) & (after.error.bound < before.error.bound / 2)
        states, part = focus.isolate(problem, after.v, blocks)
        solved = _by_values(part, Goal(goal.tol / 4, jnp.where(pays, work, 0)), Progress.start(after.v[states]))
        return after, after.v.at[states].set(solved.v), pays

    carry = progress, progress.v, jnp.bool_(True)
    return jax.lax.while_loop(lambda c: c[2] & (c[0].iterations + 2 <= goal.limit), one_round, carry)[:2]


def _apart(step: Callable[[Problem, Array], Array], problem: Problem, v: Array) -> Array:
    """`step(problem, v)` as a kernel of its own.

    XLA fuses a sweep with its neighbours in ways that repeat or store its gathers, at up to ten times the cost.
    It drops optimization barriers before it fuses, but it cannot look through a branch that is always taken.
    """
    result = jax.eval_shape(step, problem, v)
    return jax.lax.cond(problem.next_state[0, 0, 0] >= 0, step, lambda *_: jnp.zeros_like(result), problem, v)


def sweep(problem: Problem, v: Array, pairs: Array) -> Array:
    """Twice `pairs` backups. Two at a time swap their buffers, where one alone would be copied back."""
    return jax.lax.fori_loop(0, pairs, lambda _, v: _apart(backup, problem, _apart(backup, problem, v)), v)


def _measure(problem: Problem, v: Array, iterations: Array) -> Progress:
    """One more backup, with what it proves."""
    backed_up = _apart(backup, problem, v)
    return Progress(backed_up, enclose(problem, v, backed_up), iterations + 1)


@jax.jit
def induct(problem: Problem, steps: Array) -> Estimate:
    """Backward induction: the values with `steps` to go. Rounding is their only error."""

    def step(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        v, bound = carry
        earlier = _apart(backup, problem, v)
        return earlier, problem.discounts[1] * bound + rounding(problem, v, earlier)

    zero = jnp.zeros_like(problem.reward[:, 0])
    v, bound = jax.lax.fori_loop(0, steps, step, (zero, zero[0]))
    return Estimate(v, bound, steps)
