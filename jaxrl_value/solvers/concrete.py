"""Answering a question about a concrete model, on the host."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp import checks, precision
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers import graph, ties
from jaxrl_value.solvers.average import solve_average
from jaxrl_value.solvers.bellman import Estimate, Problem, action_values, induct
from jaxrl_value.solvers.choices import states_of
from jaxrl_value.solvers.discounted import MOST_CALLS, WORTH_AN_ACCELERATOR, solve_discounted, uses_accelerator
from jaxrl_value.solvers.episodic import Episodic
from jaxrl_value.solvers.evaluation import CALL
from jaxrl_value.solvers.matrix import Matrix
from jaxrl_value.solvers.problems import Prepared, discounted, for_jax, prepare, prepared, under_policy
from jaxrl_value.solvers.questions import Question, Scattered, Solution, input_error, read_off, with_input_error
from jaxrl_value.solvers.refinement import solve_finely

_compiled_induction = jax.jit(induct)


def is_episodic(question: Question) -> bool:
    return question.gamma == 1 and question.horizon is None and not question.average


def answer(mdp: MDP, question: Question) -> Solution:
    if isinstance(mdp.outcomes, Computed):
        wants_equations = question.average or is_episodic(question)
        if question.method == "policy_iteration" or (wants_equations and mdp.outcomes.size <= checks.MAX_OUTCOMES):
            mdp = dataclasses.replace(mdp, outcomes=mdp.outcomes.padded())
    with np.errstate(invalid="ignore"):
        return _Answer(mdp, question).solution()


class _Answer:
    def __init__(self, mdp: MDP, question: Question) -> None:
        self.mdp, self.question, found = mdp, question, prepared(mdp)
        self.whole, self.places = discounted(found.problem, np.float64(question.gamma)), found.places
        self.problem = self._asked(found)
        # This leaves room for the rounding of the last backup.
        self.target = 0.9 * float(question.target(np.asarray(self.problem.scale)))

    def _asked(self, found: Prepared) -> Problem:
        policy = self.question.policy
        problem = found.problem if policy is None else under_policy(found.problem, policy, found.places)
        return discounted(problem, problem.reward.dtype.type(self.question.gamma))

    def _precise(self) -> Problem:
        return self._asked(prepare(self.mdp, np.longdouble))

    def solution(self) -> Solution:
        question, problem = self.question, self.problem
        if question.average:
            return self._average()
        if question.horizon is not None:
            return self._conclude(_induct(problem, question.horizon - 1)._replace(iterations=question.horizon))
        limit = question.max_iterations
        if is_episodic(question):
            task = Episodic(problem, self.mdp.place)
            solver = functools.partial(task.solve, method=question.method)
            estimate = solve_finely(solver, task.problem, lambda: task.restate(self._precise()), self.target, limit)
            return self._conclude(estimate._replace(v=estimate.v[task.root]), task)
        solver = functools.partial(solve_discounted, method=question.method, tol=self.target)
        if not isinstance(problem.steps, Matrix):
            return self._conclude(solver(problem, max_iterations=limit))
        return self._conclude(solve_finely(solver, problem, self._precise, self.target, limit))

    def _conclude(self, estimate: Estimate, task: Episodic | None = None) -> Solution:
        """One last backup, so that v, q and the policy agree with each other."""
        question, problem = self.question, self.problem
        q, left = action_values(self.whole, estimate.v), question.max_iterations - int(estimate.iterations)
        own = q if question.policy is None else action_values(problem, estimate.v)
        v, policy, size, bound = read_off(problem, own, estimate)
        if question.policy is None:
            if task:
                policy = task.policy(q, question.method, left)
            else:
                close = ties.close_choices(problem, q, v, size, bound)
                doubt = problem.choices.count(close) > 1
                if doubt.any() and not (
                    isinstance(problem.steps, Matrix) and ties.twins(problem, close, doubt, policy)
                ):
                    policy = ties.break_ties(problem, estimate, doubt, left, question.horizon)
        total, values = bound, self._table(q)
        if off := question.off:
            if task:
                error = task.sensitivity(v, off, question.method, question.max_iterations)
            else:
                error = input_error(
                    question, self.mdp.outcomes, problem, v, q if values is q else values.table(), bound
                )
            total = with_input_error(bound, np.asarray(error), off)
        converged = bool(question.verdict(bound, total))
        return Solution(v.copy(), values, self._actions(policy), float(total), converged, int(estimate.iterations))

    def _average(self) -> Solution:
        question, problem, off = self.question, self.problem, self.question.off
        ends = graph.can_end(problem) & (problem.reward > -np.inf)
        if ends.any():
            raise InputError(
                f"{self.mdp.place(states_of(problem.choices, ends)[ends.argmax()])}: an episode can end here, and an "
                "average reward needs a task that goes on. Lead each ending back to a start, or use gamma=1."
            )

        def moved(size: float, paid: float = 1) -> float:
            return 0.0 if off is None else float(off.total(paid * problem.scale, size))

        method, limit = question.method, question.max_iterations
        found = solve_average(problem, self._precise, method, self.target, limit, moved, self.mdp.place)
        own = found.bound - moved(abs(found.bias).max())
        total, bias_bound = (np.inf, np.inf) if off and off.probability_shift >= 1 else (found.bound, found.bias_bound)
        q, converged = self._table(action_values(self.whole, found.bias) - found.gain), question.verdict(own, total)
        policy = self._actions(found.policy)
        return Solution(found.bias, q, policy, total, bool(converged), found.iterations, found.gain, bias_bound)

    def _table(self, q: np.ndarray) -> Any:
        return q if self.places is None else Scattered(q, self.places, self.mdp.legal.shape)

    def _actions(self, policy: np.ndarray) -> np.ndarray:
        if self.question.policy is not None:
            return np.array(self.question.policy)
        return (policy if self.places is None else self.whole.choices.pick(self.places[1], policy)).astype(np.int32)


def _induct(problem: Problem, steps: int) -> Estimate:
    size = problem.steps.size
    pays = (size < CALL and steps > MOST_CALLS) or (size * steps > 100 * WORTH_AN_ACCELERATOR and uses_accelerator())
    if pays and (arrays := for_jax(problem)):
        with precision.float64():
            return jax.device_get(_compiled_induction(arrays, steps))
    return induct(problem, steps)
