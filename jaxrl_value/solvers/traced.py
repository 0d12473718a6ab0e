"""Answering a question under jit or vmap: by compiled sweeps where the device can, and otherwise on the host."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp import precision
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import Array, with_columns
from jaxrl_value.mdp.precision import is_traced
from jaxrl_value.solvers import concrete, ties
from jaxrl_value.solvers.bellman import Estimate, Problem, action_values, induct
from jaxrl_value.solvers.iterative import sweep_from_losses, sweep_to
from jaxrl_value.solvers.problems import discounted, of_outcomes, under_policy
from jaxrl_value.solvers.questions import Question, Solution, input_error, read_off, with_input_error


def answer(mdp: MDP, question: Question) -> Solution:
    dtype = jnp.result_type(float)
    if question.average or not precision.has_float64():
        if isinstance(mdp.outcomes, Computed):
            raise InputError(
                "This is solved on the host, which under jit or vmap needs from_function(..., store=True)."
            )
        return _by_callback(mdp, question, dtype)
    if question.method == "policy_iteration":
        raise InputError("Linear equations are solved on the host, not under jit or vmap. Leave method out.")
    with jax.enable_x64(True):  # for this thread and this block only
        return _narrow(by_sweeps(mdp, question), dtype, question)


def by_sweeps(mdp: MDP, question: Question) -> Solution:
    """The caller has switched float64 on."""
    outcomes, columns = mdp.outcomes, mdp.outcomes.columns
    if columns.terminal is not None and not is_traced(columns.terminal) and not columns.terminal.any():
        outcomes = with_columns(outcomes, terminal=None)
    gamma = None if is_traced(question.gamma) else bool(question.gamma == 1)
    return _by_sweeps(outcomes, mdp.legal, question, is_traced(columns.probability), gamma)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _by_sweeps(outcomes: Any, legal: Array, question: Question, rescale: bool, undiscounted: bool | None) -> Solution:
    """`undiscounted` is None if γ is traced."""
    whole, gamma = of_outcomes(outcomes, legal, rescale), jnp.asarray(question.gamma, np.float64)
    problem = whole if question.policy is None else under_policy(whole, question.policy)
    whole, problem = discounted(whole, gamma), discounted(problem, gamma)
    if question.horizon is not None:
        estimate, undiscounted = induct(problem, question.horizon - 1)._replace(iterations=question.horizon), False
    else:
        solver = sweep_to if undiscounted is False else sweep_from_losses
        estimate = solver(problem, question.method, question.target(problem.scale) / 2, question.max_iterations)
    q = action_values(whole, estimate.v)  # one last backup, so that v, q and the policy agree with each other
    own = q if question.policy is None else action_values(problem, estimate.v)
    v, policy, size, bound = read_off(problem, own, estimate)
    if question.policy is None:
        doubt = problem.choices.count(ties.close_choices(problem, q, v, size, bound)) > 1
        policy = _without_ties(question, problem, estimate, q, doubt, policy, undiscounted)
    total = bound
    if off := question.off:
        total = with_input_error(bound, input_error(question, outcomes, problem, v, q, bound), off)
    policy = policy if question.policy is None else question.policy
    return Solution(v, q, policy, total, question.verdict(bound, total), estimate.iterations)


def _without_ties(
    question: Question, problem: Problem, estimate: Estimate, q: Array, doubt: Array, policy: Array, undiscounted: Any
) -> Array:
    if undiscounted is not False:
        episodic = problem.gamma == 1
        policy = ties.progress_after_sweeps(problem, q, estimate.iterations, episodic, policy)
        if undiscounted:
            return policy
        doubt &= ~episodic

    def resolve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left = question.max_iterations - estimate.iterations
        return jnp.zeros_like(doubt), ties.break_ties(problem, estimate, carry[0], left, question.horizon)

    # Under vmap a branch would always run. This loop runs once, and only if some member of the batch needs it.
    return jax.lax.while_loop(lambda carry: carry[0].any(), resolve, (doubt, policy))[1]


def _by_callback(mdp: MDP, question: Question, dtype: Any) -> Solution:
    def on_host(arguments: tuple[MDP, Question]) -> Solution:
        model, asked = jax.device_get(arguments)
        found = concrete.answer(model, dataclasses.replace(asked, gamma=float(asked.gamma), tol=float(asked.tol)))
        return _narrow(jax.tree.map(np.asarray, dataclasses.replace(found, _q=found.q)), dtype, arguments[1])

    pairs = mdp.legal.shape
    policy = (pairs, dtype) if np.ndim(question.policy) == 2 else (pairs[:1], np.int32)
    parts = [(pairs[:1], dtype), (pairs, dtype), policy, ((), dtype), ((), bool), ((), np.int32)]
    shapes: list[Any] = [jax.ShapeDtypeStruct(*part) for part in parts + [((), dtype)] * 2 * question.average]
    return precision.call_on_host(on_host, Solution(*shapes), (mdp, question))


def _narrow(solution: Solution, dtype: Any, question: Question) -> Solution:
    """A solution in the caller's precision."""
    found: Any = solution
    xp, eps = solution.v.__array_namespace__(), float(np.finfo(dtype).eps)

    def widened(bound: Array, values: Array) -> Array:
        return ((bound + eps / 2 * abs(values).max()) * (1 + eps)).astype(dtype)

    bound = widened(found.error_bound, found.gain if question.average else found.v)
    converged = bound <= question.tol if question.strict else found.converged
    policy = found.policy.astype(dtype if found.policy.ndim == 2 else np.int32)
    average = (found.gain.astype(dtype), widened(found.bias_bound, found.v)) if question.average else ()
    v, q = found.v.astype(dtype), found.q.astype(dtype)
    return Solution(v, q, policy, bound, converged, xp.asarray(found.iterations, np.int32), *average)
