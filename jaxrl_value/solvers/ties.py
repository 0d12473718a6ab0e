"""Choosing among actions whose values are too close for the tolerance to tell apart.

Far from a goal, every action is worth almost the same: nothing, or the cost of stepping for ever. A greedy policy is
then as good as the tolerance asks, and yet never arrives. So values are measured from that baseline, where small ones
keep all their digits, and swept on for as long as is cheap. What is still tied goes to the action that makes most
progress.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.mdp.outcomes import Array
from jaxrl_value.solvers import graph
from jaxrl_value.solvers.bellman import Estimate, Problem, action_values, induct, onward, rounding, sweep, while_loop

MOST_SWEEPS = 10_000
MOST_WORK = 10**8  # sweeps × outcomes
LARGE = 200_000  # outcomes, above which close actions get no more sweeps, and matter only where arrival is at stake
PAIRS = 4  # of sweeps between two looks at the change
REWARD_BITS = 42
UNDERFLOW = 1e-290
MARGIN = 32  # roundings within which undiscounted actions are tied


def _resolution(problem: Problem) -> Array:
    """The relative difference below which actions are tied. Taking such ties loses about 1e-10 of the values."""
    return problem.reward.__array_namespace__().maximum(1e-10 * (1 - problem.gamma), 8 * problem.unit)


def _ends_evenly(problem: Problem) -> Array:
    """Whether a constant added to the values favours no action."""
    return problem.discounts[1] - problem.discounts[0] <= 4 * problem.unit


def close_choices(problem: Problem, q: Array, v: Array, size: Array, bound: Array) -> Array:
    """The choices that may be best, if `q` is off by `bound` and no value exceeds `size`.

    In a large model whose error favours no action, only those count whose reward for ever would be worth about `v`.
    """
    error = 2 * v.__array_namespace__().where(bound < np.inf, bound, 0)
    blur = 8 * _resolution(problem) * size + UNDERFLOW * problem.scale
    choices = problem.choices
    close = q >= choices.spread(v - error - blur)
    if problem.steps.size > LARGE and (isinstance(v, jax.Array) or np.count_nonzero(close) > len(v)):
        step, margin = (1 - problem.gamma) * v, (1 - problem.gamma) * error + blur
        idle = (problem.reward >= choices.spread(step - margin)) & (problem.reward <= choices.spread(step + margin))
        close &= idle | ~_ends_evenly(problem)
    return close


def twins(problem: Problem, close: np.ndarray, doubt: np.ndarray, policy: np.ndarray) -> bool:
    """Whether the `close` choices in the states in `doubt` are all copies of that of `policy`, as at a goal."""
    rows = np.flatnonzero(close & problem.choices.spread(doubt))
    state = np.searchsorted(problem.choices.offsets(close), rows, "right") - 1
    model = problem.choices.rows(close, policy)[state]
    if (problem.reward.ravel()[rows] != problem.reward.ravel()[model]).any():
        return False
    own, other = problem.steps.whole.take(rows), problem.steps.whole.take(model)
    return all(map(np.array_equal, own, other))


def break_ties(
    problem: Problem, estimate: Estimate, doubt: Array, iterations_left: Array, horizon: int | None
) -> Array:
    """A best action for each state. With a `horizon`, the `estimate` is of the values one step short of it."""
    size = problem.steps.size
    affordable = 0 if size > LARGE else min(MOST_WORK // max(size, 1), MOST_SWEEPS)
    reward, w, error, baseline = _subtract_baseline(problem, estimate, _median(_step_rewards(problem, doubt)))
    shifted = problem._replace(reward=reward)
    if horizon is None:
        w, baseline = _from_below(w, error), 0 * baseline
        if affordable:
            w = _settle(shifted, w, doubt, error < np.inf, iterations_left, min(affordable, 1000 + 4 * len(w)))
    elif horizon <= affordable:
        w = induct(normalize(problem), horizon - 1).v - baseline
    return graph.way_out(problem, _tied(shifted, w, abs(baseline)), reward > 0)[1]


def make_progress(problem: Problem, q: Array, idle: Array, roundings: Array = MARGIN) -> tuple[Array, Array]:
    """With no discount: whether each state's best actions lead to an end, and a policy that heads there.

    Bare ties could circle for ever and never collect the value. Being `idle` is an end only where that value is 0.
    """
    top, first = problem.choices.top(q)
    v = problem.choices.spread(top)
    margin = roundings * rounding(problem, v)
    reaches, policy = graph.way_out(problem, q >= v - margin, graph.can_end(problem) | (idle & (v <= margin)))
    return reaches, q.__array_namespace__().where(reaches, policy, first).astype(np.int32)


def progress_after_sweeps(problem: Problem, q: Array, sweeps: Array, wanted: Array, policy: Array) -> Array:
    """The policy of `make_progress` under jit, or `policy` if that is not `wanted`.

    Each sweep may lift a free loop one rounding above its way out, so states that find none widen their margin.
    """
    idle = graph.can_stay(problem, wanted & (problem.reward == 0))

    def widen(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reaches, policy = make_progress(problem, q, idle, carry[1][:, None])
        again = ~reaches & (carry[1] < MARGIN * sweeps)
        return again.any(), jnp.where(again, MARGIN, 1) * carry[1], policy

    return jax.lax.while_loop(lambda carry: carry[0], widen, (wanted, jnp.full(len(q), float(MARGIN)), policy))[2]


def _unit_of(problem: Problem) -> Array:
    return problem.scale + (problem.scale == 0)


def normalize(problem: Problem) -> Problem:
    """`problem` in units of its largest reward. Rewards lose their last bits, in which two scales would differ."""
    unit = _unit_of(problem)
    reward, noise = _round(problem.reward / unit), _round(problem.noise / unit)
    return problem._replace(reward=reward, noise=noise, scale=problem.scale / unit)


def _round(values: Array) -> Array:
    """`values` to REWARD_BITS bits."""
    dropped = 53 - REWARD_BITS
    return ((values.view(np.int64) + (1 << dropped - 1)) >> dropped << dropped).view(np.float64)


def _step_rewards(problem: Problem, doubt: Array) -> Array:
    """The best reward for moving on without an ending, in each state in doubt that can; NaN in the others."""
    xp = doubt.__array_namespace__()
    here = problem.choices.spread(xp.arange(len(doubt), dtype=np.int32))
    moves = problem.steps.expect(lambda outcomes, here: onward(outcomes, outcomes.next_state != here), here)
    reward = problem.choices.best(xp.where((moves > 0) & ~graph.can_end(problem), problem.reward, -np.inf))
    return xp.where(doubt & (reward > -np.inf), reward, np.nan)


def _median(values: Array) -> Array:
    """The middle one of the numbers among `values`, or NaN if there is none."""
    xp = values.__array_namespace__()
    return xp.sort(values)[xp.count_nonzero(values == values) // 2]


def _subtract_baseline(problem: Problem, estimate: Estimate, step_reward: Array) -> tuple[Array, Array, Array, Array]:
    """The rewards, the values and their error, normalized and measured from a baseline; and that baseline.

    It is the worth of `step_reward` for ever if some value may be near that, and otherwise 0.
    """
    xp, unit = estimate.v.__array_namespace__(), _unit_of(problem)
    problem, step_reward = normalize(problem), _round(step_reward / unit)
    v, bound = estimate.v / unit, estimate.bound / unit
    baseline = step_reward / xp.where(problem.gamma < 1, 1 - problem.gamma, np.nan)
    saturates = abs(v - baseline).min() < 1e-3 * abs(baseline) + bound
    baseline, step_reward = xp.where(saturates, baseline, 0), xp.where(saturates, step_reward, 0)
    forgone = step_reward + problem.gamma * baseline * (0 if problem.ending is None else problem.ending)
    surplus = problem.reward - forgone
    surplus = xp.where(abs(surplus) < 1e-12 * abs(forgone), 0, surplus)
    return surplus, v - baseline, bound + 2.0 ** (1 - REWARD_BITS) * (abs(v).max() + abs(baseline)), baseline


def _from_below(v: Array, error: Array) -> Array:
    """The least that the values can be, or 0 where they can be that.

    No backup lowers such values, so a greedy policy gets at least them, and arrives from wherever they are above 0.
    """
    xp = v.__array_namespace__()
    error = xp.where(error < np.inf, error, 0)
    return xp.where(abs(v) <= error, 0, v - error)


def _settle(problem: Problem, v: Array, doubt: Array, wanted: Array, iterations_left: Array, most: Array) -> Array:
    """Sweep until no value changes, or all change alike where that favours no action, or no `doubt` is left.

    Rounded backups are monotone, so from below they reach the same values whatever the first solve's tolerance was.
    """
    xp = v.__array_namespace__()
    unit, sweeps = problem.unit, wanted * xp.minimum(iterations_left, most)

    def one_round(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        before, done, _ = carry
        after = sweep(problem, before, PAIRS)
        low, high = (after - before).min(), (after - before).max()
        alike = _ends_evenly(problem) & (high - low <= unit * abs(after).min())
        spread = xp.where(_ends_evenly(problem), high - low, xp.maximum(high, 0) - xp.minimum(low, 0))
        doubt_left = _in_doubt(problem, after, spread / xp.maximum(1 - problem.discounts[1], 1e-100))
        return after, done + 2 * PAIRS, alike | ((low == 0) & (high == 0)) | ~(doubt & doubt_left).any()

    start = v, xp.int32(0), xp.asarray(False)
    return while_loop(lambda carry: (carry[1] + 2 * PAIRS <= sweeps) & ~carry[2], one_round, start)[0]


def _in_doubt(problem: Problem, v: Array, error: Array) -> Array:
    """The states whose best action could change if the values moved by `error` against each other."""
    q, choices = action_values(problem, v), problem.choices
    return choices.count(q >= choices.spread(choices.best(q) - error - rounding(problem, v))) > 1


def _tied(problem: Problem, v: Array, unresolved: Array) -> Array:
    """The best actions, each judged to the size of its own terms and of any baseline that still blurs `v`."""
    sizes = action_values(problem._replace(reward=abs(problem.reward)), abs(v))
    q = action_values(problem, v)
    slack = q.__array_namespace__().where(q > -np.inf, _resolution(problem) * (sizes + unresolved) + UNDERFLOW, 0)
    return q + slack >= problem.choices.spread(problem.choices.best(q - slack))
