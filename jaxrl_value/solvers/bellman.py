"""The Bellman backup, and what one backup proves about the error. Each function takes NumPy or JAX arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.fusion import apart
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.outcomes import Array, Outcomes
from jaxrl_value.solvers.choices import Choices, Even
from jaxrl_value.solvers.matrix import Block, Matrix


class Problem(NamedTuple):
    """The equation v(s) = max over a of reward(s, a) + γ E[v(s')], where an ending has v(s') = 0."""

    steps: Any  # the transitions: a `Matrix`, a `Mixture`, or outcomes in one of a model's forms
    choices: Choices  # how the next two are laid out
    reward: Array  # the expected reward of each choice; -inf where illegal
    ending: Array  # the chance that it ends the episode, or None if none can
    gamma: Array
    unit: Array  # the relative error of one expectation
    noise: Array  # the most that any reward is off by, beyond its relative rounding
    discounts: Array  # (least, most) of γ × P(the episode goes on) over the legal choices
    scale: Array  # the size of the largest reward


class Mixture(NamedTuple):
    """The transitions of a policy that takes each action with its `weight`, [S, A]."""

    steps: Any
    weight: Array

    @property
    def size(self) -> int:
        return self.steps.size


class Estimate(NamedTuple):
    """Values [S], a bound on their largest error, and the iterations that they took."""

    v: Array
    bound: Array
    iterations: Array


def while_loop(condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: tuple[Array, ...]) -> Any:
    """JAX's loop if `carry` starts with a JAX array, and Python's if not."""
    if isinstance(carry[0], jax.Array):
        return jax.lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def repeat(times: Array, body: Callable[[Any], Any], carry: Any) -> Any:
    """Likewise, `body` a number of times."""
    if isinstance(jax.tree.leaves(carry)[0], jax.Array):
        return jax.lax.fori_loop(0, times, lambda _, carry: body(carry), carry)
    for _ in range(times):
        carry = body(carry)
    return carry


def onward(outcomes: Outcomes, values: Array) -> Array:
    """`values`, or 0 for the outcomes that end. Stored steps have no endings: they have given them probability 0."""
    return values if outcomes.terminal is None else values.__array_namespace__().where(outcomes.terminal, 0, values)


def at_successor(v: Array, outcomes: Outcomes) -> Array:
    xp = outcomes.next_state.__array_namespace__()
    return onward(outcomes, xp.take(xp.asarray(v), outcomes.next_state, mode="clip"))


def ahead(steps: Any, v: Array) -> Array:
    """Σ p(s' | s, a) v(s') for each choice."""
    if isinstance(steps, Matrix):
        return steps.ahead(v)
    if isinstance(steps, Mixture):
        return (steps.weight * ahead(steps.steps, v)).sum(1, keepdims=True)
    if isinstance(steps, Computed):
        return steps.expect(at_successor, shared=(v,))
    return steps.expect(lambda outcomes: at_successor(v, outcomes))


def _look(problem: Problem, v: Array, read: Callable[[Choices, Array], Any]) -> Any:
    """`read` of q(s, a) = r(s, a) + γ Σ p(s' | s, a) v(s'), which a matrix works out block by block."""

    def one(block: Block) -> Any:
        block.matrix.add_product(discounted, (q := problem.reward[block.part].copy()).ravel())
        return read(block.choices, q)

    def whole() -> Any:
        q = problem.gamma * ahead(problem.steps, v)
        q += problem.reward
        return read(problem.choices, q)

    if isinstance(problem.steps, Matrix):
        discounted = problem.gamma * v
        return problem.steps.gather(one)
    # XLA would fuse a sweep with its neighbours in ways that repeat or store its gathers, at up to ten times the cost.
    return apart(whole) if isinstance(v, jax.Array) else whole()


def action_values(problem: Problem, v: Array) -> Array:
    """The value of each choice, given the values `v` of what follows."""
    return _look(problem, v, lambda _, q: q)


def backup(problem: Problem, v: Array) -> Array:
    """The value of the best choice in each state."""
    return _look(problem, v, lambda choices, q: choices.best(q))


def greedy(problem: Problem, v: Array) -> tuple[Array, Array]:
    """The backup, and the choices that attain it."""
    return _look(problem, v, lambda choices, q: choices.top(q))


def sweep(problem: Problem, v: Array, pairs: Array) -> Array:
    """Twice `pairs` backups. In XLA, two at a time swap their buffers, where one alone would be copied back."""
    if isinstance(problem.steps, Matrix) and len(problem.steps.blocks) == 1 and pairs > 1:
        return _sweep_in_place(problem, v, 2 * pairs)
    return repeat(pairs, lambda v: backup(problem, backup(problem, v)), v)


def _sweep_in_place(problem: Problem, v: np.ndarray, times: int) -> np.ndarray:
    """The same numbers with fewer calls and new arrays, which take half of a small model's time."""
    add, q = problem.steps.whole.adder(), np.empty_like(problem.reward, order="C")
    flat, best = q.ravel(), problem.choices.best
    for _ in range(times):
        discounted = problem.gamma * v  # with one action, `v` is a view of `q`
        q[...] = problem.reward
        add(discounted, flat)
        v = best(q)
    return v


def induct(problem: Problem, steps: Array) -> Estimate:
    """Backward induction: the values with `steps` to go. Rounding is their only error."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        v, size, bound = carry
        earlier = backup(problem, v)
        later, size = size, abs(earlier).max()
        return earlier, size, problem.discounts[1] * bound + rounding(problem, later, size)

    zero = zeros(problem)
    v, _, bound = repeat(steps, step, (zero, zero[0], zero[0]))
    return Estimate(v, bound, steps)


def zeros(problem: Problem) -> Array:
    """A zero for each state."""
    count = len(problem.reward) if isinstance(problem.choices, Even) else len(problem.choices.bounds) - 1
    return problem.reward.__array_namespace__().zeros(count, problem.reward.dtype)


def floor(problem: Problem) -> Array:
    """Values below the solution, from which those of modified policy iteration only rise; zeros with no discount."""
    xp, best = problem.reward.__array_namespace__(), problem.choices.best(problem.reward)
    contracts = problem.discounts[1] < 1
    discount = xp.where(contracts, problem.discounts[1], 0)
    return xp.where(contracts, best + discount * xp.minimum(best.min(), 0) / (1 - discount), 0)


def has_choice(problem: Problem) -> bool:
    return problem.reward.shape[1:] != (1,)


def follow(problem: Problem, policy: Array) -> Problem:
    """The problem in which each state has only the choice `policy[state]`."""

    def pick(table: Array) -> Array:
        return None if table is None else problem.choices.pick(table, policy)[:, None]

    steps = problem.steps.follow(policy)
    return problem._replace(steps=steps, choices=Even(), reward=pick(problem.reward), ending=pick(problem.ending))


def rounding(problem: Problem, *values: Array) -> Array:
    """The most by which rounding moves a backup whose input and output are no larger than `values`.

    A reward matters only if its action is about the best. It is then at most the input plus the output, in size.
    """
    xp, size = problem.reward.__array_namespace__(), 0.0
    for value in values:
        size = xp.maximum(size, abs(value).max() if value.ndim else abs(value))
    return 3 * problem.unit * size + problem.noise


class Enclosure(NamedTuple):
    """What one backup proves: the solution is within `bound` of the backup plus `shift`."""

    shift: Array
    bound: Array
    stalled: Array  # rounding, not a lack of sweeps, now limits the bound


def enclose(problem: Problem, v: Array, backed_up: Array) -> Enclosure:
    """MacQueen's two-sided bounds, with Porteus's allowance for endings, widened for rounding.

    If a backup changes every value by `low` to `high`, the n-th next one changes it by that times a discount to the n.
    """
    change, on_host = backed_up - v, isinstance(v, np.ndarray)
    numbers = change.min(), change.max(), abs(backed_up).max(), 3 * problem.unit, problem.noise, *problem.discounts
    low, high, size, unit, noise, least, most = map(float, numbers) if on_host else numbers
    larger, smaller = (max, min) if on_host else (jnp.maximum, jnp.minimum)  # Python's own are many times quicker
    largest, contracts = larger(-low, high), most < 1
    slack = unit * (size + largest) + noise
    short, long = contracts * least / (1 - contracts * least), contracts * most / (1 - contracts * most)
    low, high = low - slack, high + slack
    low, high = smaller(low * short, low * long), larger(high * short, high * long)
    bound = (high - low) / 2 + slack + unit * larger(-low, high) + noise
    stalled = (largest <= slack) | (largest != largest) | (contracts & (bound <= 2 * slack * (1 + long)))
    bound = (bound if contracts else np.inf) if on_host else jnp.where(contracts, bound, np.inf)
    return Enclosure((low + high) / 2, bound, stalled)
