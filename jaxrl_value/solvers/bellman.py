"""The Bellman backup, and what one backup proves about the error. Each function takes NumPy or JAX arrays."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_value.mdp.convert import Outcomes
from jaxrl_value.mdp.precision import Roundoff, is_traced

Array = Any  # of NumPy or JAX
UNROLL = 16  # axes up to this length are reduced slice by slice, which is several times faster


class Problem(NamedTuple):
    """The equation v(s) = max over a of reward(s, a) + γ E[v(s')], where an ending has v(s') = 0."""

    next_state: Array  # [S, A, K]
    probability: Array  # [S, A, K]
    terminal: Array  # [S, A, K]; sweeps also take None, and run faster, if nothing ends
    gamma: Array
    reward: Array  # [S, A] expected reward; -inf where illegal
    noise: Array  # the most that any reward is off by, beyond its relative rounding; inf if one is not finite
    discounts: Array  # (least, most) of γ × P(the episode goes on) over states and actions
    scale: Array  # the size of the largest reward


class Estimate(NamedTuple):
    """Values [S], a bound on their largest error, and the iterations that they took."""

    v: Array
    bound: Array
    iterations: Array


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` under jit if it is given JAX arrays, and as plain NumPy, with nothing to compile, if not."""
    jitted = jax.jit(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments))
        return (jitted if on_device else function)(*arguments)

    return call


def while_loop(condition: Callable[[Any], Array], body: Callable[[Any], Any], carry: tuple[Array, ...]) -> Any:
    """JAX's loop if `carry` starts with a JAX array, and Python's if not."""
    if isinstance(carry[0], jax.Array):
        return jax.lax.while_loop(condition, body, carry)
    while condition(carry):
        carry = body(carry)
    return carry


def make_problem(outcomes: Outcomes, legal: Array, gamma: Array) -> Problem:
    """The equation of a model, in the precision and the library of its probabilities."""
    next_state, probability, paid, terminal = outcomes
    # Compiled as one, these two would copy the probabilities that they share.
    reward, noise, scale = _rewards(probability, paid, legal)
    discounts = _discounts(probability, terminal, gamma)
    return Problem(next_state, probability, terminal, gamma, reward, noise, discounts, scale)


@compiled
def _rewards(probability: Array, paid: Array, legal: Array) -> tuple[Array, Array, Array]:
    xp = probability.__array_namespace__()
    gain, loss = paid.max(), -paid.min()
    cancelled = 2 * xp.maximum(xp.minimum(gain, loss), 0)  # within one mean
    reward = xp.where(legal, expect(probability, lambda paid: paid, paid), -np.inf)
    return reward, xp.where(xp.isfinite(gain + loss), _unit(probability) * cancelled, np.inf), xp.maximum(gain, loss)


@compiled
def _discounts(probability: Array, terminal: Array, gamma: Array) -> tuple[Array, Array]:
    going_on = expect(probability, operator.invert, terminal)
    return gamma * going_on.min() * (1 - _unit(probability)), gamma * going_on.max() * (1 + _unit(probability))


def expect(probability: Array, quantity: Callable[..., Array], *tables: Array) -> Array:
    """The mean of `quantity(*tables)` over the outcomes, [S, A].

    `quantity` may get one outcome or all of them, so whatever varies by state must reach it as one of the `tables`.
    """
    tables = tuple(table.__array_namespace__().broadcast_to(table, probability.shape) for table in tables)
    if probability.shape[-1] > UNROLL:
        return (probability * quantity(*tables)).sum(-1)
    terms = (probability[..., k] * quantity(*(table[..., k] for table in tables)) for k in range(probability.shape[-1]))
    return functools.reduce(operator.add, terms)


def best(q: Array) -> Array:
    """The largest entry of each row."""
    if q.shape[-1] > UNROLL:
        return q.max(-1)
    return functools.reduce(q.__array_namespace__().maximum, (q[:, action] for action in range(q.shape[-1])))


def count(mask: Array) -> Array:
    """The true entries in each row."""
    if mask.shape[-1] > UNROLL:
        return mask.sum(-1)
    return functools.reduce(operator.add, (mask[:, action].astype(np.int8) for action in range(mask.shape[-1])))


def action_values(problem: Problem, v: Array) -> Array:
    """q(s, a) = r(s, a) + γ Σ p(s' | s, a) v(s')."""
    xp = v.__array_namespace__()

    def ahead(next_state: Array, terminal: Array = False) -> Array:
        return xp.where(terminal, 0, xp.take(v, next_state, mode="clip"))

    endings = () if problem.terminal is None else (problem.terminal,)
    return problem.reward + problem.gamma * expect(problem.probability, ahead, problem.next_state, *endings)


compiled_action_values = compiled(action_values)


def backup(problem: Problem, v: Array) -> Array:
    """The value of the best action in each state, given the values `v` of what follows."""
    return best(action_values(problem, v))


def greedy(problem: Problem, v: Array) -> Array:
    """The best action in each state, given the values `v` of what follows."""
    return first_best(action_values(problem, v))


def first_best(q: Array) -> Array:
    """The argmax of each row."""
    xp = q.__array_namespace__()
    if q.shape[1] > UNROLL:  # JAX cannot lower a float64 argmax inside a float32 program
        return xp.where(q < best(q)[:, None], q.shape[1], xp.arange(q.shape[1], dtype=np.int32)).min(1)
    top, policy = q[:, 0], xp.zeros(len(q), np.int32)
    for action in range(1, q.shape[1]):
        top, policy = xp.maximum(top, q[:, action]), xp.where(q[:, action] > top, action, policy)
    return policy


def without_endings(problem: Problem) -> Problem:
    """The same equation with probability 0 in place of each ending, whose sweeps have one table fewer to read."""
    if is_traced(problem.terminal) or np.asarray(problem.terminal).any():
        xp = problem.probability.__array_namespace__()
        problem = problem._replace(probability=xp.where(problem.terminal, 0, problem.probability))
    return problem._replace(terminal=None)


def follow(problem: Problem, policy: Array) -> Problem:
    """The problem in which each state has only the action `policy[state]`."""
    xp = policy.__array_namespace__()
    pair = xp.arange(len(policy), dtype=np.int32) * problem.reward.shape[1] + policy

    def pick(table: Array) -> Array:
        return xp.take(table.reshape(-1, *table.shape[2:]), pair, axis=0, mode="clip")[:, None]

    tables = ("next_state", "probability", "terminal", "reward")
    return problem._replace(**{name: jax.tree.map(pick, getattr(problem, name)) for name in tables})


def _unit(probability: Array) -> Array:
    """The relative error of an expectation: of its K products and sums, and of probabilities that miss 1."""
    return (probability.shape[-1] + 4) * np.finfo(probability.dtype).eps


def relative_error(problem: Problem) -> Array:
    """The relative error of one expectation in `problem`."""
    return _unit(problem.probability)


def rounding(problem: Problem, *values: Array) -> Array:
    """The most by which rounding moves a backup whose input and output are no larger than `values`.

    A reward matters only if its action is about the best. It is then at most the input plus the output, in size.
    """
    xp = problem.reward.__array_namespace__()
    size = functools.reduce(xp.maximum, (abs(value).max() for value in values))
    return 3 * _unit(problem.probability) * size + problem.noise


def sensitivity(problem: Problem, paid: Array, v: Array, bound: Array, off: Roundoff) -> Array:
    """The most by which the solution moves if each probability and each reward in `paid` is `off`.

    Probabilities still sum to 1, so their errors count only as far as the outcomes of one action differ in worth.
    """
    xp = v.__array_namespace__()
    q = action_values(problem, v)
    worth = paid + problem.gamma * xp.where(problem.terminal, 0, xp.take(v, problem.next_state, mode="clip"))
    spread = abs(worth - (problem.probability * worth).sum(-1, keepdims=True)) + 2 * bound
    moved = (problem.probability * (off.probability * spread + off.reward * abs(paid))).sum(-1)
    moved = (moved + off.shift(problem.scale, abs(v).max() + bound)) / xp.maximum(1 - 2 * sum(off), 1e-9)
    step = best(xp.where(q + moved + 2 * bound >= best(q)[:, None], moved, 0)).max()
    contracts = (problem.discounts[1] < 1) & (bound < np.inf)
    return xp.where(contracts, step / xp.where(contracts, 1 - problem.discounts[1], 1), np.inf)


class Enclosure(NamedTuple):
    """What one backup proves: the solution is within `bound` of the backup plus `shift`."""

    shift: Array
    bound: Array
    stalled: Array  # rounding, not a lack of sweeps, now limits the bound


def enclose(problem: Problem, v: Array, backed_up: Array) -> Enclosure:
    """MacQueen's two-sided bounds, with Porteus's allowance for endings, widened for rounding.

    If a backup changes every value by `low` to `high`, the n-th next one changes it by that times a discount to the n.
    """
    xp = v.__array_namespace__()
    change = backed_up - v
    low, high = change.min(), change.max()
    largest = xp.maximum(-low, high)
    slack = rounding(problem, abs(backed_up).max() + largest)
    contracts = problem.discounts[1] < 1
    discounts = xp.where(contracts, xp.stack(problem.discounts), 0)
    tails = discounts / (1 - discounts)
    low, high = ((low - slack) * tails).min(), ((high + slack) * tails).max()
    bound = (high - low) / 2 + slack + rounding(problem, low, high)
    stalled = ~(largest > slack) | (contracts & (bound <= 2 * slack * (1 + tails[1])))
    return Enclosure((low + high) / 2, xp.where(contracts, bound, np.inf), stalled)
