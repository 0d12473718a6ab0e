"""From a model, and maybe a policy, to the equation that the solvers work on."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl_value.backend.sparse import CSR
from jaxrl_value.mdp import checks
from jaxrl_value.mdp.computed import Computed, Means
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import Array, Outcomes, Stored, arrange, with_columns
from jaxrl_value.mdp.precision import roundoff
from jaxrl_value.solvers.bellman import Mixture, Problem, follow
from jaxrl_value.solvers.choices import Choices, Even, Uneven
from jaxrl_value.solvers.matrix import Matrix


class Prepared(NamedTuple):
    """A concrete model's problem with no discount. If its choices are uneven, `places` has their states and actions."""

    problem: Problem
    places: tuple[np.ndarray, np.ndarray] | None


_PREPARED: "weakref.WeakKeyDictionary[Any, tuple[np.ndarray, Prepared]]" = weakref.WeakKeyDictionary()


def prepared(mdp: MDP) -> Prepared:
    """It is kept for as long as the model is, if none of that model's arrays can change."""
    legal, found = _PREPARED.get(mdp.outcomes, (None, None))
    if found is None or legal is not mdp.legal:
        found = prepare(mdp, np.float64)
        if not any(leaf.flags.writeable for leaf in jax.tree.leaves((mdp.outcomes, mdp.legal)) if leaf.ndim):
            _PREPARED[mdp.outcomes] = mdp.legal, found
    return found


def prepare(mdp: MDP, dtype: Any) -> Prepared:
    """The problem of the model's nonzeros on the host. This checks what `replace` has put in."""
    outcomes, legal = mdp.outcomes, mdp.legal
    if isinstance(outcomes, Computed):
        if outcomes.columns.reward is not None:
            checks.check_rewards(outcomes.columns.reward, mdp.place)
        return Prepared(of_outcomes(dataclasses.replace(outcomes), legal), None)  # the copy lets go of the key above
    uneven = 2 * np.count_nonzero(legal) < legal.size
    pair = np.flatnonzero(legal) if uneven else np.arange(legal.size, dtype=np.int32)
    rows = outcomes.rows()
    rows = (rows.possible(legal) if uneven else rows).over(pair)
    choices: Choices = Even()
    if uneven:
        choices, legal = Uneven(np.searchsorted(pair, np.arange(len(legal) + 1) * legal.shape[1])), legal.ravel()[pair]

    def place(index: int) -> str:
        return mdp.place(*divmod(int(pair[np.searchsorted(rows.offsets, index, "right") - 1]), mdp.num_actions))

    next_state, given, paid, terminal = rows.columns
    probability, index = given.astype(dtype, copy=False), np.arange(len(given), dtype=np.int32)
    width = int(np.diff(rows.offsets).max())

    def mean(values: np.ndarray) -> np.ndarray:
        return CSR(probability, index, rows.offsets, len(index)).times(values).reshape(legal.shape)

    def totals(values: np.ndarray) -> np.ndarray:
        return rows.spread(rows.total(values))

    total = rows.total(probability).reshape(legal.shape)
    stray = legal & ~(abs(total - 1) <= checks.SUM_TOLERANCE)
    checks.refuse(
        stray.ravel(), total.ravel(), lambda row: mdp.place(*divmod(int(pair[row]), mdp.num_actions)), checks.BAD_SUM
    )
    # In a wider type it shows that the probabilities miss 1, and every value would be off by that over 1 − γ.
    if probability is not given or probability.min() < 0 or (legal & (abs(total - 1) > _unit(width, dtype) / 2)).any():
        checks.normalize(probability := probability.copy(), place, totals)
    if not 0 <= next_state.min() <= next_state.max() < mdp.num_states or next_state.dtype != np.int32:
        next_state = checks.successors(next_state, np.array(True), next_state, mdp.num_states, place)
    gain, loss = paid.max().astype(dtype), -paid.min().astype(dtype)
    if not max(gain, loss) <= checks.MAX_REWARD:
        checks.check_rewards(paid, place)
    means = Means(mean(paid), mean(terminal) if terminal.any() else None, gain, loss)
    rows = rows._replace(columns=Outcomes(next_state, probability, None, None)).where((given != 0) > terminal)
    steps = Matrix.of(rows.matrix(mdp.num_states), choices, legal.shape)
    return Prepared(
        _problem(steps, choices, legal, means, _unit(width, dtype)),
        np.divmod(pair, mdp.num_actions) if uneven else None,
    )


def of_outcomes(outcomes: Stored | Computed, legal: Array, rescale: bool = False) -> Problem:
    """The problem of outcomes as they are stored, for JAX to sweep."""
    xp, unit = legal.__array_namespace__(), _unit(outcomes.width, np.float64)
    if isinstance(outcomes, Computed):
        means = jax.tree.map(lambda x: xp.asarray(x, np.float64), outcomes.means)
        return _problem(outcomes, Even(), legal, means, unit)
    outcomes = in_float64(outcomes, rescale)
    _, probability, paid, terminal = outcomes.columns
    ending = None if terminal is None else outcomes.expect(lambda each: each.terminal)
    means = Means(outcomes.expect(lambda each: each.reward), ending, paid.max(), -paid.min())
    going_on = probability if terminal is None else xp.where(terminal, 0, probability)
    return _problem(
        with_columns(outcomes, probability=going_on, reward=None, terminal=None), Even(), legal, means, unit
    )


def in_float64(outcomes: Stored, rescale: bool) -> Stored:
    """The outcomes, with their probabilities made to sum to 1 if they came in fewer bits or if asked to `rescale`."""
    _, given, paid, _ = outcomes.columns
    probability = given.astype(np.float64, copy=False)
    if rescale or roundoff(given):
        probability = probability / outcomes.totals(probability)
    return with_columns(outcomes, probability=probability, reward=paid.astype(np.float64, copy=False))


def _unit(width: int, dtype: Any) -> Any:
    """The relative error of an expectation: of its products and sums, and of probabilities that miss 1."""
    return (width + 4) * np.finfo(dtype).eps


def _problem(steps: Any, choices: Choices, legal: Array, means: Means, unit: Array) -> Problem:
    xp = means.reward.__array_namespace__()
    cancelled = 2 * xp.maximum(xp.minimum(means.gain, means.loss), 0)  # within one mean
    reward = means.reward if xp is np and legal.all() else xp.where(legal, means.reward, -np.inf)
    noise, scale = unit * cancelled, xp.maximum(means.gain, means.loss)
    return Problem(steps, choices, reward, means.ending, 1.0, unit, noise, _going_on(means.ending, legal, unit), scale)


def _going_on(ending: Array, legal: Array, unit: Array) -> tuple[Array, Array]:
    """The least and the most chance that an episode goes on."""
    if ending is None:
        return np.float64(1) - unit, np.float64(1) + unit
    xp = ending.__array_namespace__()
    most, least = (function(ending, where=legal, initial=x) for function, x in ((xp.max, 0), (xp.min, 1)))
    return xp.maximum(1 - most - unit, 0), 1 - least + unit


def discounted(problem: Problem, gamma: Array) -> Problem:
    """`problem`, which has no discount, with one."""
    return problem._replace(gamma=gamma, discounts=tuple(gamma * chance for chance in problem.discounts))


def under_policy(whole: Problem, policy: Array, places: Any = None) -> Problem:
    """The undiscounted problem of following [S] actions or [S, A] probabilities. A blank policy ends, unpaid."""
    xp, count = whole.reward.__array_namespace__(), len(policy)
    if policy.ndim == 2:
        weight = xp.nan_to_num(policy.astype(whole.reward.dtype))
        weight = weight / xp.maximum(weight.sum(1, keepdims=True), 1e-300)
        weight = weight if places is None else weight[places]
    elif places is not None:
        weight = 1.0 * (places[1] == policy[places[0]])
    elif hasattr(whole.steps, "follow"):
        whole, weight = follow(whole, xp.maximum(policy, 0)), 1.0 * (policy[:, None] >= 0)
    else:
        weight = 1.0 * (policy[:, None] == xp.arange(whole.reward.shape[1]))
    terms = whole.choices.count(weight > 0).max() if xp is np else weight.shape[1]
    eps, steps = np.finfo(whole.reward.dtype).eps, whole.steps
    if isinstance(steps, Matrix):
        offsets = whole.choices.offsets(weight)
        used = np.flatnonzero(weight).astype(np.int32)
        mixing = CSR(weight.ravel()[used], used, np.searchsorted(used, offsets).astype(np.int32), weight.size)
        if weight.shape != (count, 1) or not weight.all():
            steps = Matrix.of(CSR.of(mixing.scipy() @ steps.whole.scipy()), Even(), (count, 1))
            terms = terms + (terms > 1) * np.diff(steps.whole.indptr).max()

        def mean(table: Array) -> Array:
            return mixing.times(table.ravel())[:, None]
    else:
        steps = Mixture(steps, weight)

        def mean(table: Array) -> Array:
            return (weight * table).sum(1, keepdims=True)

    blank, unit = (whole.choices.count(weight > 0) == 0)[:, None], whole.unit + 2 * terms * eps
    ending = None
    if whole.ending is not None or xp is not np or blank.any():
        ending = 1.0 * blank + (0 if whole.ending is None else mean(whole.ending))
    reward, noise = mean(xp.where(whole.reward > -np.inf, whole.reward, 0)), whole.noise * unit / whole.unit
    return Problem(steps, Even(), reward, ending, 1.0, unit, noise, _going_on(ending, True, unit), whole.scale)


def for_jax(problem: Problem) -> Problem | None:
    """A host problem with arrays in place of its matrix, or None if its choices are uneven."""
    if not isinstance(problem.steps, Matrix) or isinstance(problem.choices, Uneven) or not problem.steps.size:
        return None
    entries = problem.steps.whole.scipy().tocoo()
    steps = arrange(problem.reward.shape, entries.row, Outcomes(entries.col, entries.data, entries.data, entries.row))
    return problem._replace(steps=with_columns(steps, reward=None, terminal=None))
