"""`solve` and `evaluate_policy`: exact values, each with a bound on its error."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError, check_count, check_number, unknown
from jaxrl_value.models import checks
from jaxrl_value.models.bellman import (
    Array,
    Estimate,
    Problem,
    action_values,
    best,
    compiled,
    first_best,
    make_problem,
    rounding,
)
from jaxrl_value.models.convert import Outcomes
from jaxrl_value.models.discounted import solve_discounted
from jaxrl_value.models.episodic import Episodic
from jaxrl_value.models.iterative import induct, sweep_to
from jaxrl_value.models.mdp import MDP
from jaxrl_value.models.policies import read_policy, under_policy
from jaxrl_value.models.refinement import solve_finely

METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")
EVALUATION_METHODS = {"auto": "auto", "linear": "policy_iteration", "iterative": "value_iteration"}
DEFAULT_TOL = 1e-6
SMALL = 1000  # states up to which policy iteration ends before sweeps would have compiled

_action_values = compiled(action_values)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """Exact values. They are NumPy float64, or JAX arrays in the caller's precision under jit and vmap."""

    v: Array  # [S]
    q: Array  # [S, A]; -inf where illegal
    policy: Array  # [S] best actions, or the policy that was evaluated
    error_bound: Array  # no entry of v is further than this from the truth, rounding included
    converged: Array  # whether error_bound is within the tolerance
    iterations: Array  # sweeps over every action, or policies evaluated


def solve(
    mdp: MDP,
    gamma: Any = 0.99,
    *,
    tol: float | None = None,
    horizon: int | None = None,
    method: str = "auto",
    max_iterations: int = 1_000_000,
) -> Solution:
    """The optimal values and policy, to within `tol` (1e-6 unless given).

    With a `horizon`, they are those with that many steps to go. `method` is "auto", "value_iteration",
    "policy_iteration" or "modified_policy_iteration". All but policy iteration work under jit and vmap.
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    return _answer(_Question(_checked(mdp), None, gamma, horizon), method, tol, max_iterations)


def evaluate_policy(
    mdp: MDP,
    policy: Any,
    gamma: Any = 0.99,
    *,
    tol: float | None = None,
    horizon: int | None = None,
    method: str = "auto",
    max_iterations: int = 1_000_000,
) -> Solution:
    """The values of `policy`: [S] actions, [S, A] probabilities, or "uniform" over the legal actions.

    `method` is "auto", "linear" (the simultaneous equations) or "iterative". The rest is as in `solve`.
    """
    if method not in EVALUATION_METHODS:
        raise unknown("method", method, EVALUATION_METHODS)
    question = _Question(_checked(mdp), read_policy(mdp, policy), gamma, horizon)
    return _answer(question, EVALUATION_METHODS[method], tol, max_iterations)


def _checked(mdp: MDP) -> MDP:
    """`mdp`, with a reward that `replace` left as [S] or [S, A] stretched over the outcomes."""
    if not isinstance(mdp, MDP):
        raise InputError(f"Expected an MDP, such as the .mdp of a finite environment, not {type(mdp).__name__}.")
    return mdp.replace(reward=checks.numbers("reward", mdp.reward, mdp.next_state.shape))


class _Question(NamedTuple):
    mdp: MDP
    policy: Array | None
    gamma: Array
    horizon: int | None

    def problems(self, xp: Any, dtype: Any = np.float64) -> tuple[Problem, Problem]:
        """The model's equation, and the one to solve, in the array library `xp`."""
        mdp = self.mdp
        probability, reward = xp.asarray(mdp.probability, dtype), xp.asarray(mdp.reward, dtype)
        outcomes = Outcomes(xp.asarray(mdp.next_state), probability, reward, xp.asarray(mdp.terminal))
        gamma = xp.asarray(self.gamma, dtype)

        def equation(outcomes: Outcomes, legal: Array) -> Problem:
            if dtype is np.longdouble:  # here it shows that thirds in float64 do not sum to 1
                outcomes = outcomes._replace(probability=outcomes.probability / outcomes.probability.sum(-1)[..., None])
            return make_problem(outcomes, xp.asarray(legal), gamma)

        whole = equation(outcomes, mdp.legal)
        return whole, whole if self.policy is None else equation(under_policy(outcomes, xp.asarray(self.policy)), True)


def _answer(question: _Question, method: str, tol: float | None, max_iterations: int) -> Solution:
    check_number("gamma", question.gamma, 0, 1)
    if np.ndim(question.gamma):
        raise InputError("gamma must be one number. To solve for several, use jax.vmap.")
    target = DEFAULT_TOL if tol is None else tol
    check_number("tol", target, 0, above=True)
    check_count("max_iterations", max_iterations)
    if question.horizon is not None:
        check_count("horizon", question.horizon)
        if method == "policy_iteration":
            raise InputError("A horizon is solved by backward induction. Leave method out.")

    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((question, tol))):
        dtype = jnp.result_type(float)
        with jax.enable_x64(True):  # for this thread and this block only
            return _narrow(_answer_traced(question, method, target, max_iterations), dtype, tol)
    with jax.enable_x64(True), jax.core.eval_context():
        solution = jax.device_get(_answer_concrete(question, method, target, max_iterations))
    bound = float(solution.error_bound)
    v, q, policy = (np.array(part) for part in (solution.v, solution.q, solution.policy))
    return Solution(v, q, policy, bound, bool(bound <= target), int(solution.iterations))


def _answer_traced(question: _Question, method: str, tol: float, max_iterations: int) -> Solution:
    if method == "policy_iteration":
        raise InputError("Linear equations are solved on the host, not under jit or vmap. Leave method out.")
    whole, problem = question.problems(jnp)
    if question.horizon is not None:
        return _conclude(whole, problem, question.policy, _induct(problem, question.horizon), tol)
    estimate = sweep_to(problem, method, tol / 2, max_iterations)
    return _conclude(whole, problem, question.policy, estimate, tol)


def _answer_concrete(question: _Question, method: str, tol: float, max_iterations: int) -> Solution:
    if method == "auto" and question.mdp.num_states <= SMALL:
        method = "policy_iteration"
    episodic = question.horizon is None and question.gamma == 1
    with np.errstate(invalid="ignore"):
        whole, problem = question.problems(np if episodic or method == "policy_iteration" else jnp)
    if not np.isfinite(whole.noise):  # `replace` checks nothing
        checks.check_rewards(np.asarray(question.mdp.reward), question.mdp.place)
    if question.horizon is not None:
        return _conclude(whole, problem, question.policy, _induct(problem, question.horizon), tol)

    def precise() -> Problem:
        return question.problems(np, np.longdouble)[1]

    target = 0.9 * tol  # leaves room for the rounding of the last backup
    if not episodic:
        solver = functools.partial(solve_discounted, method=method, tol=target)
        estimate = solve_finely(solver, problem, precise, target, max_iterations)
        return _conclude(whole, problem, question.policy, estimate, tol)

    task = Episodic(problem, question.mdp.place)
    solver = functools.partial(task.solve, method=method)
    estimate = solve_finely(solver, task.problem, lambda: task.restate(precise()), target, max_iterations)
    solution = _conclude(whole, problem, question.policy, estimate._replace(v=estimate.v[task.root]), tol)
    if question.policy is not None:
        return solution
    return dataclasses.replace(solution, policy=task.policy(solution.q, solution.error_bound))


def _induct(problem: Problem, horizon: int) -> Estimate:
    """The values one step short of `horizon`, which `_conclude` takes. They stay where `problem` is."""
    estimate = induct(problem, horizon - 1)
    estimate = estimate if isinstance(problem.reward, jax.Array) else jax.device_get(estimate)
    return estimate._replace(iterations=horizon)


def _conclude(whole: Problem, problem: Problem, policy: Array | None, estimate: Estimate, tol: float) -> Solution:
    """One last backup, so that v, q and the policy agree with each other."""
    q = _action_values(whole, estimate.v)
    choices = q if policy is None else _action_values(problem, estimate.v)
    v, actions, bound = _read_off(problem, choices, estimate)
    return Solution(v, q, actions if policy is None else policy, bound, bound <= tol, estimate.iterations)


@compiled
def _read_off(problem: Problem, q: Array, estimate: Estimate) -> tuple[Array, Array, Array]:
    xp = q.__array_namespace__()
    v = best(q)
    bound = xp.maximum(problem.discounts[1], 1e-300) * estimate.bound + rounding(problem, estimate.v, v)
    return v, first_best(q), bound


def _narrow(solution: Solution, dtype: Any, tol: float | None) -> Solution:
    """A traced solution in the caller's precision. That rounding counts against `tol` only if the caller gave one."""
    eps = float(np.finfo(dtype).eps)
    bound = ((solution.error_bound + eps / 2 * abs(solution.v).max()) * (1 + eps)).astype(dtype)
    converged = solution.converged if tol is None else bound <= tol
    policy = solution.policy.astype(dtype if solution.policy.ndim == 2 else np.int32)
    v, q = solution.v.astype(dtype), solution.q.astype(dtype)
    return Solution(v, q, policy, bound, converged, jnp.asarray(solution.iterations, np.int32))
