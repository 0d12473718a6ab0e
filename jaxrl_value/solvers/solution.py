"""`solve` and `evaluate_policy`: exact values, each with a bound on its error."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, check_count, check_number, unknown
from jaxrl_value.mdp import checks, precision
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.precision import Roundoff, is_traced, roundoff
from jaxrl_value.solvers import concrete, traced
from jaxrl_value.solvers.policies import read_policy
from jaxrl_value.solvers.questions import Question, Solution

CRITERIA = ("discounted", "average")
METHODS = ("auto", "value_iteration", "policy_iteration", "modified_policy_iteration")
EVALUATION_METHODS = {"auto": "auto", "linear": "policy_iteration", "iterative": "value_iteration"}
DEFAULT_TOL = 1e-6
MAX_ITERATIONS = 1_000_000
DEFAULT_GAMMA = 0.99


def solve(
    mdp: MDP,
    gamma: Any = None,
    *,
    criterion: str = "discounted",
    tol: float | None = None,
    horizon: int | None = None,
    method: str = "auto",
    max_iterations: int | None = None,
) -> Solution:
    """The optimal values and policy of a finite model.

    Args:
        mdp: The model, such as the `.mdp` of a finite environment.
        gamma: The discount, from 0 to 1; 0.99 unless given.
        criterion: "discounted" for the sum of rewards, or "average" for the reward per step of a task that never ends.
        tol: The largest error allowed in any value; 1e-6 unless given.
        horizon: Count only this many steps. The results are those with that many to go.
        method: "auto", "value_iteration", "policy_iteration" or "modified_policy_iteration". All but policy iteration
            work under jit and vmap.
        max_iterations: Stop after this many sweeps or policies; a million unless given.

    Example:
        >>> best = jv.solve(jv.make_env("TwoCell").mdp, gamma=0.9)
        >>> best.v.round(3), best.policy.tolist()
        (array([5.263, 4.737]), [1, 0])
        >>> jv.solve(jv.make_env("TwoCell").mdp, criterion="average").gain
        0.5
    """
    if method not in METHODS:
        raise unknown("method", method, METHODS)
    _check_model(mdp)
    return _answer(mdp, None, 0.0, gamma, criterion, horizon, method, tol, max_iterations)


def evaluate_policy(
    mdp: MDP,
    policy: Any,
    gamma: Any = None,
    *,
    criterion: str = "discounted",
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
        gamma: The discount, from 0 to 1; 0.99 unless given.
        criterion: "discounted" for the sum of rewards, or "average" for the reward per step of a task that never ends.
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
    _check_model(mdp)
    read = read_policy(mdp, policy)
    off = max(roundoff(policy), roundoff(read)) if read.ndim == 2 else 0.0
    return _answer(mdp, read, off, gamma, criterion, horizon, EVALUATION_METHODS[method], tol, max_iterations)


def _check_model(mdp: Any) -> None:
    if not isinstance(mdp, MDP):
        raise InputError(f"Expected an MDP, such as the .mdp of a finite environment, not {type(mdp).__name__}.")
    if mdp.legal.shape != mdp.outcomes.pairs or len({x.shape for x in mdp.outcomes.columns if x is not None}) > 1:
        raise InputError("The model's arrays differ in shape. To solve a batch of models, use jax.vmap.")


def _answer(
    mdp: MDP,
    policy: Any,
    policy_roundoff: float,
    gamma: Any,
    criterion: str,
    horizon: int | None,
    method: str,
    tol: float | None,
    max_iterations: int | None,
) -> Solution:
    if criterion not in CRITERIA:
        raise unknown("criterion", criterion, CRITERIA)
    average = criterion == "average"
    if average and (horizon is not None or is_traced(gamma) or np.ndim(gamma) or gamma not in (None, 1)):
        raise InputError("The average reward has no discount and no horizon. Leave gamma and horizon out.")
    gamma = 1.0 if average else DEFAULT_GAMMA if gamma is None else gamma
    check_number("gamma", gamma, 0, 1)
    if np.ndim(gamma):
        raise InputError("gamma must be one number. To solve for several, use jax.vmap.")
    target, limit = DEFAULT_TOL if tol is None else tol, MAX_ITERATIONS if max_iterations is None else max_iterations
    check_number("tol", target, 0, above=True)
    if np.ndim(target):
        raise InputError("tol must be one number.")
    check_count("max_iterations", limit)
    if horizon is not None:
        check_count("horizon", horizon)
        if method not in ("auto", "value_iteration"):
            raise InputError("A horizon is solved by backward induction. Leave method out.")
        if max_iterations is not None and max_iterations < horizon:
            raise InputError(f"A horizon of {horizon:,} takes that many sweeps. Leave max_iterations out.")
    outcomes = mdp.outcomes
    off = Roundoff(roundoff(outcomes.columns.probability) + policy_roundoff, roundoff(outcomes.columns.reward))
    if isinstance(outcomes, Computed):
        off = off.plus(Roundoff(roundoff(outcomes.totals), roundoff(outcomes.means)))
    total = off.plus(mdp.roundoff) if any(off) else mdp.roundoff
    question = Question(policy, gamma, target, total, limit, method, horizon, average, tol is not None)
    leaves = jax.tree.leaves((mdp, question))
    if is_traced(leaves):
        return traced.answer(mdp, question)
    if any(isinstance(leaf, jax.Array) for leaf in leaves):
        mdp, question = jax.device_get((mdp, question))
    question = dataclasses.replace(question, gamma=float(question.gamma), tol=float(question.tol))
    is_unstored = isinstance(outcomes, Computed) and outcomes.size > checks.MAX_OUTCOMES
    if is_unstored and concrete.is_episodic(question) and method != "policy_iteration":
        with precision.float64():
            found = jax.device_get(traced.by_sweeps(mdp, question))
        return jax.tree.map(lambda x: x if x.ndim else x.item(), found)
    return concrete.answer(mdp, question)
