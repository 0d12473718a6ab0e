"""Choosing among actions whose values are too close for the tolerance to tell apart.

Far from a goal, every action is worth almost the same: nothing, or the cost of stepping for ever. A greedy policy is
then as good as the tolerance asks, and yet never arrives. So values are measured from that baseline, where small ones
keep all their digits, and swept until they stop changing. What is still tied goes to the action that makes most
progress.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.models import graph
from jaxrl_value.models.bellman import (
    Array,
    Problem,
    backup,
    best,
    compiled,
    compiled_action_values,
    count,
    expect,
    relative_error,
    while_loop,
    without_endings,
)
from jaxrl_value.models.iterative import induct, sweep
from jaxrl_value.models.precision import is_traced

MOST_SWEEPS = 10_000
MOST_WORK = 10**10  # sweeps × outcomes
LARGE = 2_000_000  # outcomes, above which a loose tolerance is taken as a wish for speed
PAIRS = 4  # of sweeps between two looks at the change
REWARD_BITS = 42
UNDERFLOW = 1e-290


def allowance(problem: Problem, bound: Array, loose: Array, iterations_left: Array) -> Array:
    """The sweeps that may go into telling actions apart, after values with this error bound."""
    size = problem.next_state.size
    most = min(MOST_SWEEPS, MOST_WORK // size, 1000 + 4 * len(problem.reward))
    wanted = (bound < np.inf) * (1 - loose * (size > LARGE))
    xp = jnp if is_traced(iterations_left) else np
    return wanted * xp.clip(iterations_left, 0, most) // (2 * PAIRS) * (2 * PAIRS)


def _resolution(problem: Problem) -> Array:
    """The relative difference below which actions are tied. Taking such ties loses about 1e-10 of the values."""
    return problem.reward.__array_namespace__().maximum(1e-10 * (1 - problem.gamma), 8 * relative_error(problem))


def in_doubt(problem: Problem, q: Array, v: Array, size: Array, bound: Array) -> Array:
    """The states that may have more than one best action, if `q` is off by `bound` and no value exceeds `size`."""
    least = v - 2 * bound - 8 * _resolution(problem) * size - UNDERFLOW * problem.scale
    return count(q >= least[:, None]) > 1


def break_ties(problem: Problem, v: Array, doubt: Array, bound: Array, sweeps: Array, horizon: int | None) -> Array:
    """A best action for each state, which depends on the rewards only through their ratios."""
    problem, v, bound = normalize(problem), v / _unit_of(problem), bound / _unit_of(problem)
    step_reward = _median(_step_rewards(problem, doubt))
    shifted, baseline = _subtract_baseline(problem, v, step_reward)
    shifted = without_endings(shifted)
    if horizon is None:
        w, unresolved = _settle(shifted, v - baseline, bound, sweeps), abs(baseline) * (sweeps == 0)
    else:
        earlier = induct(problem, horizon - 1).v
        w, unresolved = (earlier if isinstance(v, jax.Array) else np.asarray(earlier)) - baseline, abs(baseline)
    return graph.way_out(problem, _tied(shifted, w, unresolved), shifted.reward > 0)[1]


def _unit_of(problem: Problem) -> Array:
    return problem.scale + (problem.scale == 0)


def normalize(problem: Problem) -> Problem:
    """`problem` in units of its largest reward. Rewards lose their last bits, in which two scales would differ."""
    unit = _unit_of(problem)
    reward, noise = _round(problem.reward / unit), _round(problem.noise / unit)
    return problem._replace(reward=reward, noise=noise, scale=problem.scale / unit)


@compiled
def _round(values: Array) -> Array:
    xp = values.__array_namespace__()
    mantissa, exponent = xp.frexp(values)
    return xp.ldexp(xp.round(mantissa * 2.0**REWARD_BITS), exponent - REWARD_BITS)


@compiled
def _step_rewards(problem: Problem, doubt: Array) -> Array:
    """The best reward for moving on without an ending, in each state in doubt that can; NaN in the others."""
    xp = doubt.__array_namespace__()
    here = xp.arange(len(doubt), dtype=np.int32)[:, None, None]
    moves = expect(problem.probability, xp.not_equal, problem.next_state, here)
    reward = best(xp.where((moves > 0) & ~graph.can_end(problem), problem.reward, -np.inf))
    return xp.where(doubt & (reward > -np.inf), reward, np.nan)


def _median(values: Array) -> Array:
    """The middle one of the numbers among `values`, or NaN if there is none."""
    values = values if is_traced(values) else np.asarray(values)  # NumPy sorts many times faster
    xp = values.__array_namespace__()
    return xp.sort(values)[xp.count_nonzero(values == values) // 2]


@compiled
def _subtract_baseline(problem: Problem, v: Array, step_reward: Array) -> tuple[Problem, Array]:
    """The problem whose values are `v` less a baseline: that of `step_reward` for ever if `v` comes near it, or 0."""
    xp = v.__array_namespace__()
    baseline = step_reward / xp.where(problem.gamma < 1, 1 - problem.gamma, np.nan)
    saturates = abs(v - baseline).min() < 1e-3 * abs(baseline)
    baseline, step_reward = xp.where(saturates, baseline, 0), xp.where(saturates, step_reward, 0)
    forgone = step_reward + problem.gamma * baseline * expect(problem.probability, lambda ends: ends, problem.terminal)
    surplus = problem.reward - forgone
    return problem._replace(reward=xp.where(abs(surplus) < 1e-12 * abs(forgone), 0, surplus)), baseline


@compiled
def _settle(problem: Problem, v: Array, bound: Array, sweeps: Array) -> Array:
    """Sweep until no value changes, or all change alike where that favours no action.

    Rounded backups are monotone, so from below they reach the same values whatever the first solve's tolerance was.
    """
    xp = v.__array_namespace__()
    unit = relative_error(problem)
    ends_evenly = problem.discounts[1] - problem.discounts[0] <= 4 * unit
    error = xp.where(sweeps > 0, bound + 2.0 ** (1 - REWARD_BITS) * abs(v).max(), 0)

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        before, done, _ = carry
        after = _sweep(problem, before)
        low, high = (after - before).min(), (after - before).max()
        alike = ends_evenly & (high - low <= unit * abs(after).min())
        return after, done + 2 * PAIRS, alike | ((low == 0) & (high == 0))

    start = xp.where(abs(v) <= 2 * error, 0, v - error), xp.int32(0), xp.asarray(False)
    return while_loop(lambda carry: (carry[1] < sweeps) & ~carry[2], one_round, start)[0]


def _sweep(problem: Problem, v: Array) -> Array:
    if isinstance(v, jax.Array):
        return sweep(problem, v, PAIRS)
    for _ in range(2 * PAIRS):
        v = backup(problem, v)
    return v


def _tied(problem: Problem, v: Array, unresolved: Array) -> Array:
    """The best actions, each judged to the size of its own terms and of any baseline that still blurs `v`."""
    sizes = compiled_action_values(problem._replace(reward=abs(problem.reward)), abs(v))
    return _near_best(compiled_action_values(problem, v), sizes, unresolved, _resolution(problem))


@compiled
def _near_best(q: Array, sizes: Array, unresolved: Array, resolution: Array) -> Array:
    slack = q.__array_namespace__().where(q > -np.inf, resolution * (sizes + unresolved) + UNDERFLOW, 0)
    return q + slack >= best(q - slack)[:, None]
