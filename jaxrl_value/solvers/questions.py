"""What a solver is asked, and how its answer is read off the values that it found."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.outcomes import Array, Outcomes
from jaxrl_value.mdp.precision import Roundoff
from jaxrl_value.solvers.bellman import Estimate, Problem, at_successor, rounding
from jaxrl_value.solvers.problems import in_float64

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scattered:
    """The values of the legal actions alone."""

    values: np.ndarray
    places: tuple[np.ndarray, np.ndarray]
    shape: tuple[int, int] = dataclasses.field(metadata=_STATIC)

    def table(self) -> np.ndarray:
        table = np.full(self.shape, -np.inf)
        table[self.places] = self.values
        return table


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """Exact values. Under jit and vmap, each attribute is a JAX array in the caller's precision.

    Attributes:
        v: The value of each state, float64 [S]. For the average reward, the bias of `policy`.
        q: The value of each action, float64 [S, A]; -inf where illegal.
        policy: The best actions, [S], or the policy that was evaluated.
        error_bound: No entry of `v`, or else the `gain`, is further than this from the truth, rounding included.
        converged: Whether `error_bound` is within the tolerance.
        iterations: Sweeps over every action, or policies evaluated, to find `v`.
        gain: The average reward per step, if that was asked for.
        bias_bound: Beside a `gain`, the bound on the error of `v`.

    Example:
        >>> best = jv.solve(jv.make_env("TwoCell").mdp, gamma=0.9)
        >>> best.q.shape, best.converged, best.error_bound < 1e-6
        ((2, 2), True, True)
    """

    v: np.ndarray
    _q: Any = dataclasses.field(repr=False)
    policy: np.ndarray
    error_bound: float
    converged: bool
    iterations: int
    gain: float | None = None
    bias_bound: float | None = None

    @functools.cached_property
    def q(self) -> np.ndarray:
        return self._q.table() if isinstance(self._q, Scattered) else self._q


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Question:
    """All but the model."""

    policy: Array  # None asks for the best one
    gamma: Array
    tol: Array
    off: Roundoff | None  # what narrow floats took from the numbers on their way here
    max_iterations: Array
    method: str = dataclasses.field(metadata=_STATIC)
    horizon: int | None = dataclasses.field(metadata=_STATIC)
    average: bool = dataclasses.field(metadata=_STATIC)
    strict: bool = dataclasses.field(metadata=_STATIC)  # the caller gave `tol`, so `off` counts against it

    def target(self, scale: Array) -> Array:
        """The tolerance to solve to. It shrinks with rewards whose `scale` is below 1, so that they lose no digits."""
        return self.tol * scale.__array_namespace__().minimum(scale, 1)

    def verdict(self, bound: Array, total: Array) -> Array:
        """Whether it has converged, given the `bound` for the model as it arrived and the `total` for it as written."""
        return total <= self.tol if self.strict else (bound <= self.tol) & (total < np.inf)


def read_off(problem: Problem, q: Array, estimate: Estimate) -> tuple[Array, Array, Array, Array]:
    """After one last backup `q`: the values, the greedy policy, the size of the values, and their bound."""
    xp = q.__array_namespace__()
    v, policy = problem.choices.top(q)
    size = xp.maximum(v.max(), -v.min())
    return (
        v,
        policy,
        size,
        xp.maximum(problem.discounts[1], 1e-300) * estimate.bound + rounding(problem, estimate.v, size),
    )


def input_error(question: Question, outcomes: Any, problem: Problem, v: Array, q: Array, bound: Array) -> Array:
    """How far the solution `v` may be from that of the model before it was rounded, with a discount or a horizon."""
    xp, off = v.__array_namespace__(), question.off
    assert off is not None
    if question.horizon is not None:  # that bound is all rounding, and grows in step with the shares
        steps = 1 / xp.maximum(1 - problem.gamma, 1 / question.horizon)
        shares = bound * 2 * (off.probability + off.reward) / problem.unit
        return shares + steps * off.shift(problem.scale, steps * problem.scale)

    # Probabilities still sum to 1, so their errors count only as far as the outcomes of one choice differ in worth.
    def moves(each: Outcomes, mean: Array) -> Array:
        spread = abs(each.reward + problem.gamma * at_successor(v, each) - mean) + 4 * bound
        return off.probability * spread + off.reward * abs(each.reward)

    policy, outcomes = question.policy, outcomes if isinstance(outcomes, Computed) else in_float64(outcomes, False)
    moved = outcomes.expect(moves, xp.where(q > -np.inf, q, 0) if policy is None else v[:, None])
    moved = (moved + off.shift(problem.scale, abs(v).max() + bound)) / xp.maximum(1 - 2 * sum(off), 1e-9)
    if policy is None:
        step = xp.where(q + moved + 2 * bound >= v[:, None], moved, 0).max()
    else:
        weight = xp.nan_to_num(policy) if policy.ndim == 2 else policy[:, None] == xp.arange(q.shape[1])
        step = (weight * moved).sum(1).max() * (1 + 1e-5)
    contracts = (problem.discounts[1] < 1) & (bound < np.inf)
    return xp.where(contracts, step / xp.where(contracts, 1 - problem.discounts[1], 1), np.inf)


def with_input_error(bound: Array, error: Array, off: Roundoff) -> Array:
    return bound + error.__array_namespace__().where(off.probability_shift < 1, error, np.inf)
