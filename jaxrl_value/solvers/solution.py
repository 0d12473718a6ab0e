"""`solve` and `evaluate_policy`: exact values, each with a bound on its error."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError, check_count, check_number, unknown
from jaxrl_value.mdp import checks, precision
from jaxrl_value.mdp.convert import Outcomes
from jaxrl_value.mdp.model import MDP, bar_actions
from jaxrl_value.mdp.precision import Roundoff, is_traced, roundoff
from jaxrl_value.solvers import ties
from jaxrl_value.solvers.bellman import (
    Array,
    Estimate,
    Problem,
    best,
    compiled,
    compiled_action_values,
    first_best,
    make_problem,
    relative_error,
    rounding,
    sensitivity,
)
from jaxrl_value.solvers.discounted import solve_discounted
from jaxrl_value.solvers.episodic import Episodic
from jaxrl_value.solvers.iterative import induct, sweep_from_losses, sweep_to
from jaxrl_value.solvers.policies import read_policy, under_policy
from jaxrl_value.solvers.refinement import solve_finely

METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")
EVALUATION_METHODS = {"auto": "auto", "linear": "policy_iteration", "iterative": "value_iteration"}
DEFAULT_TOL = 1e-6
MAX_ITERATIONS = 1_000_000
SMALL = 1000  # states up to which policy iteration ends before sweeps would have compiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """Exact values. Under jit and vmap, each attribute is a JAX array in the caller's precision.

    Attributes:
        v: The value of each state, float64 [S].
        q: The value of each action, float64 [S, A]; -inf where illegal.
        policy: The best actions, [S], or the policy that was evaluated.
        error_bound: No entry of `v` is further than this from the truth, rounding included.
        converged: Whether `error_bound` is within the tolerance.
        iterations: Sweeps over every action, or policies evaluated, to find `v`.

    Example:
        >>> best = jv.solve(jv.make_env("TwoCell").mdp, gamma=0.9)
        >>> best.q.shape, best.converged, best.error_bound < 1e-6
        ((2, 2), True, True)
    """

    v: np.ndarray
    q: np.ndarray
    policy: np.ndarray
    error_bound: float
    converged: bool
    iterations: int


def solve(
    mdp: MDP,
    gamma: Any = 0.99,
    *,
    tol: float | None = None,
    horizon: int | None = None,
    method: str = "auto",
    max_iterations: int | None = None,
) -> Solution:
    """The optimal values and policy of a finite model.

    Args:
        mdp: The model, such as the `.mdp` of a finite environment.
        gamma: The discount, from 0 to 1.
        tol: The largest error allowed in any value; 1e-6 unless given.
        horizon: Count only this many steps. The results are those with that many to go.
        method: "auto", "value_iteration", "policy_iteration" or "modified_policy_iteration". All but policy iteration
            work under jit and vmap.
        max_iterations: Stop after this many sweeps or policies; a million unless given.

    Example:
        >>> best = jv.solve(jv.make_env("TwoCell").mdp, gamma=0.9)
        >>> best.v.round(3), best.policy.tolist()
        (array([5.263, 4.737]), [1, 0])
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
    max_iterations: int | None = None,
) -> Solution:
    """The values of a policy in a finite model.

    Args:
        mdp: The model, such as the `.mdp` of a finite environment.
        policy: [S] actions, [S, A] probabilities, or "uniform" over the legal actions. Actions may be given by name,
            and a dict, Series or DataFrame is read by its labels.
        gamma: The discount, from 0 to 1.
        tol: The largest error allowed in any value; 1e-6 unless given.
        horizon: Count only this many steps. The results are those with that many to go.
        method: "auto", "linear" (the simultaneous equations) or "iterative".
        max_iterations: Stop after this many sweeps or policies; a million unless given.

    Example:
        >>> mdp = jv.make_env("TwoCell").mdp
        >>> jv.evaluate_policy(mdp, "uniform", gamma=0.9).v.round(3)
        array([-2.25, -2.75])
        >>> jv.evaluate_policy(mdp, {"L1": "right", "L2": "left"}, gamma=0.9).v.round(3)
        array([5.263, 4.737])
    """
    if method not in EVALUATION_METHODS:
        raise unknown("method", method, EVALUATION_METHODS)
    mdp = _checked(mdp)
    read = read_policy(_barred(mdp) if isinstance(policy, str) else mdp, policy)
    if read.ndim == 2 and not is_traced(read) and (off := roundoff(policy) - roundoff(read)) > 0:
        mdp = mdp.replace(roundoff=Roundoff(off).plus(mdp.roundoff))
    question = _Question(mdp, read, gamma, horizon)
    return _answer(question, EVALUATION_METHODS[method], tol, max_iterations)


def _checked(mdp: MDP) -> MDP:
    """`mdp`, with any array that `replace` left as [S] or [S, A] stretched over the outcomes."""
    if not isinstance(mdp, MDP):
        raise InputError(f"Expected an MDP, such as the .mdp of a finite environment, not {type(mdp).__name__}.")
    shape = mdp.next_state.shape
    return dataclasses.replace(
        mdp,
        probability=checks.numbers("probability", mdp.probability, shape),
        reward=checks.numbers("reward", mdp.reward, shape),
        terminal=checks.mask("terminal", mdp.terminal, shape),
        legal=checks.legal_mask(mdp.legal, shape[:2]),
    )


def _barred(mdp: MDP) -> MDP:
    """`mdp` without the actions that traced rewards of -inf bar. `replace` has seen to concrete ones."""
    return bar_actions(mdp) if is_traced(mdp.reward) else mdp


class _Question(NamedTuple):
    mdp: MDP
    policy: Array  # None asks for the best one
    gamma: Array
    horizon: int | None

    def outcomes(self, xp: Any, dtype: Any = np.float64) -> tuple[Outcomes, Outcomes]:
        """The model's outcomes, and those of the problem to solve, in the array library `xp`."""
        mdp = self.mdp
        probability, reward = xp.asarray(mdp.probability, dtype), xp.asarray(mdp.reward, dtype)
        # In a wider type it shows that the probabilities miss 1, and every value would be off by that over 1 − γ.
        widened = dtype is np.longdouble or roundoff(mdp.probability) or is_traced(mdp.probability)
        probability = probability / probability.sum(-1, keepdims=True) if widened else probability
        whole = Outcomes(xp.asarray(mdp.next_state), probability, reward, xp.asarray(mdp.terminal))
        return whole, whole if self.policy is None else under_policy(whole, xp.asarray(self.policy))

    def problems(self, xp: Any, dtype: Any = np.float64) -> tuple[Problem, Problem]:
        """The model's equation, and the one to solve."""
        outcomes, followed = self.outcomes(xp, dtype)
        gamma = xp.asarray(self.gamma, dtype)
        whole = make_problem(outcomes, xp.asarray(self.mdp.legal), gamma)
        return whole, whole if self.policy is None else make_problem(followed, xp.asarray(True), gamma)

    def roundoff(self) -> Roundoff | None:
        """What narrow floats took from the numbers on their way here, if anything."""
        off = Roundoff(roundoff(self.mdp.probability) + roundoff(self.policy), roundoff(self.mdp.reward))
        return off.plus(self.mdp.roundoff) if any(off) else self.mdp.roundoff


class _Request(NamedTuple):
    method: str
    tol: Array
    strict: bool  # the caller gave `tol`, so rounding to and from float32 counts against it
    max_iterations: int

    def target(self, scale: Array) -> Array:
        """The tolerance to solve to. It shrinks with rewards whose `scale` is below 1, so that they lose no digits."""
        return self.tol * scale.__array_namespace__().minimum(scale, 1)


def _answer(question: _Question, method: str, tol: float | None, max_iterations: int | None) -> Solution:
    check_number("gamma", question.gamma, 0, 1)
    if np.ndim(question.gamma):
        raise InputError("gamma must be one number. To solve for several, use jax.vmap.")
    target, limit = DEFAULT_TOL if tol is None else tol, MAX_ITERATIONS if max_iterations is None else max_iterations
    check_number("tol", target, 0, above=True)
    if np.ndim(target):
        raise InputError("tol must be one number.")
    check_count("max_iterations", limit)
    if question.horizon is not None:
        check_count("horizon", question.horizon)
        if method not in ("auto", "value_iteration"):
            raise InputError("A horizon is solved by backward induction. Leave method out.")
        if max_iterations is not None and max_iterations < question.horizon:
            raise InputError(f"A horizon of {question.horizon:,} takes that many sweeps. Leave max_iterations out.")
    request = _Request(method, target, tol is not None, limit)
    if not is_traced((question, tol)):
        return _answer_concrete(question, request)
    if method == "policy_iteration":
        raise InputError("Linear equations are solved on the host, not under jit or vmap. Leave method out.")
    dtype = jnp.result_type(float)
    question = question._replace(mdp=_barred(question.mdp))
    if not precision.has_float64():
        return _answer_by_callback(question, request, dtype)
    with jax.enable_x64(True):  # for this thread and this block only
        return _narrow(_answer_traced(question, request), dtype, request)


def _answer_traced(question: _Question, request: _Request) -> Solution:
    whole, problem = question.problems(jnp)
    if question.horizon is not None:
        return _conclude(question, request, whole, problem, _induct(problem, question.horizon))
    solver = sweep_to if not is_traced(question.gamma) and question.gamma < 1 else sweep_from_losses
    estimate = solver(problem, request.method, request.target(problem.scale) / 2, request.max_iterations)
    return _conclude(question, request, whole, problem, estimate)


def _answer_by_callback(question: _Question, request: _Request, dtype: Any) -> Solution:
    """A traced question, answered on the host."""

    def answer(arguments: tuple[_Question, Array]) -> Solution:
        asked = request._replace(tol=arguments[1])
        return _narrow(jax.tree.map(np.asarray, _answer_concrete(arguments[0], asked)), dtype, asked)

    pairs = question.mdp.legal.shape
    policy = (pairs, dtype) if np.ndim(question.policy) == 2 else (pairs[:1], np.int32)
    parts = (pairs[:1], dtype), (pairs, dtype), policy, ((), dtype), ((), bool), ((), np.int32)
    shapes: list[Any] = [jax.ShapeDtypeStruct(*part) for part in parts]
    return precision.call_on_host(answer, Solution(*shapes), (question, request.tol))


def _answer_concrete(question: _Question, request: _Request) -> Solution:
    question, request = jax.device_get(question), request._replace(tol=float(request.tol))
    if request.method == "auto" and question.mdp.num_states <= SMALL:
        request = request._replace(method="policy_iteration")
    with precision.float64(), np.errstate(invalid="ignore"):
        solution = jax.device_get(_solve_concrete(question, request))
    v, q, policy = (np.array(part) for part in (solution.v, solution.q, solution.policy))
    return Solution(v, q, policy, float(solution.error_bound), bool(solution.converged), int(solution.iterations))


def _solve_concrete(question: _Question, request: _Request) -> Solution:
    episodic = _may_be_episodic(question)
    whole, problem = question.problems(np if episodic or request.method == "policy_iteration" else jnp)
    mdp = question.mdp
    if not np.isfinite(whole.noise):  # `replace` does not check them
        checks.check_rewards(mdp.reward, mdp.place)
    if not _sums_to_one(whole):
        probability = mdp.probability.astype(np.float64)
        checks.normalize(probability, mdp.place)
        return _solve_concrete(question._replace(mdp=mdp.replace(probability=probability)), request)
    if question.horizon is not None:
        return _conclude(question, request, whole, problem, _induct(problem, question.horizon))

    def precise() -> Problem:
        return question.problems(np, np.longdouble)[1]

    target = 0.9 * float(request.target(np.asarray(problem.scale)))  # leaves room for the rounding of the last backup
    if not episodic:
        solver = functools.partial(solve_discounted, method=request.method, tol=target)
        estimate = solve_finely(solver, problem, precise, target, request.max_iterations)
        return _conclude(question, request, whole, problem, estimate)

    task = Episodic(problem, mdp.place)
    solver = functools.partial(task.solve, method=request.method)
    estimate = solve_finely(solver, task.problem, lambda: task.restate(precise()), target, request.max_iterations)
    return _conclude(question, request, whole, problem, estimate._replace(v=estimate.v[task.root]), task)


def _sums_to_one(problem: Problem) -> bool:
    """Whether each action's probabilities do. Where nothing ends, the discounts tell without a look at them."""
    gamma, unit = float(problem.gamma), relative_error(problem)
    if all(abs(float(discount) - gamma) < 2 * unit * gamma for discount in problem.discounts):
        return True
    return bool(abs(np.einsum("...k->...", problem.probability) - 1).max() <= unit)


def _induct(problem: Problem, horizon: int) -> Estimate:
    """The values one step short of `horizon`, which `_conclude` takes. They stay where `problem` is."""
    estimate = induct(problem, horizon - 1)
    estimate = estimate if isinstance(problem.reward, jax.Array) else jax.device_get(estimate)
    return estimate._replace(iterations=horizon)


def _conclude(
    question: _Question,
    request: _Request,
    whole: Problem,
    problem: Problem,
    estimate: Estimate,
    task: Episodic | None = None,
) -> Solution:
    """One last backup, so that v, q and the policy agree with each other."""
    q = compiled_action_values(whole, estimate.v)
    choices = q if question.policy is None else compiled_action_values(problem, estimate.v)
    left = request.max_iterations - estimate.iterations
    v, policy, bound, doubt = _read_off(problem, choices, estimate)
    if question.policy is not None:
        policy = question.policy
    elif task:
        policy = task.policy(q, request.method, left)
    elif is_traced(doubt) or _may_be_episodic(question):
        policy = _traced_policy(question, problem, estimate, q, doubt, policy, left)
    elif np.asarray(doubt).any():
        place = jax.device_put if len(v) > SMALL else jax.device_get
        policy = ties.break_ties(place(problem), place(estimate), place(doubt), left, question.horizon)
    total = bound + _input_error(question, request, problem, v, bound, task)
    converged = total <= request.tol if request.strict else (bound <= request.tol) & (total < np.inf)
    return Solution(v, q, policy, total, converged, estimate.iterations)


def _may_be_episodic(question: _Question) -> bool:
    return question.horizon is None and (is_traced(question.gamma) or question.gamma == 1)


def _traced_policy(
    question: _Question, problem: Problem, estimate: Estimate, q: Array, doubt: Array, policy: Array, left: Array
) -> Array:
    """The greedy `policy` with its ties broken, under jit."""
    if _may_be_episodic(question):
        episodic = problem.gamma == 1
        policy = ties.progress_after_sweeps(problem, q, estimate.iterations, episodic, policy)
        if not is_traced(question.gamma):
            return policy
        doubt &= ~episodic

    def resolve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.zeros_like(doubt), ties.break_ties(problem, estimate, carry[0], left, question.horizon)

    # Under vmap a branch would always run. This loop runs once, and only if some member of the batch needs it.
    return jax.lax.while_loop(lambda carry: carry[0].any(), resolve, (doubt, policy))[1]


@compiled
def _read_off(problem: Problem, q: Array, estimate: Estimate) -> tuple[Array, Array, Array, Array]:
    """The values, the greedy policy, the bound, and the states whose action is in doubt."""
    xp = q.__array_namespace__()
    v = best(q)
    size = abs(v).max()
    bound = xp.maximum(problem.discounts[1], 1e-300) * estimate.bound + rounding(problem, estimate.v, size)
    return v, first_best(q), bound, ties.in_doubt(problem, q, v, size, bound)


def _input_error(
    question: _Question, request: _Request, problem: Problem, v: Array, bound: Array, task: Episodic | None
) -> Array:
    """How far the solution may be from that of the model before it was rounded."""
    xp, off = v.__array_namespace__(), question.roundoff()
    if off is None:
        return 0.0
    if question.horizon is not None:  # that bound is all rounding, and grows in step with the shares
        steps = 1 / xp.maximum(1 - problem.gamma, 1 / question.horizon)
        shares = bound * 2 * (off.probability + off.reward) / relative_error(problem)
        error = shares + steps * off.shift(problem.scale, steps * problem.scale)
    elif task:
        error = task.sensitivity(np.asarray(v), off, request.method, request.max_iterations)
    else:
        error = sensitivity(problem, question.outcomes(xp)[1].reward, v, bound, off)
    return xp.where(off.probability_shift < 1, error, np.inf)


def _narrow(solution: Solution, dtype: Any, request: _Request) -> Solution:
    """A solution in the caller's precision."""
    xp, eps = solution.v.__array_namespace__(), float(np.finfo(dtype).eps)
    bound = ((solution.error_bound + eps / 2 * abs(solution.v).max()) * (1 + eps)).astype(dtype)
    converged = bound <= request.tol if request.strict else solution.converged
    policy = solution.policy.astype(dtype if solution.policy.ndim == 2 else np.int32)
    v, q = solution.v.astype(dtype), solution.q.astype(dtype)
    return Solution(v, q, policy, bound, converged, xp.asarray(solution.iterations, np.int32))
