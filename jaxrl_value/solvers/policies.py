"""A policy turns a model into one with a single action, so that evaluating it is solving that."""

from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.mdp import checks
from jaxrl_value.mdp.convert import Outcomes
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.precision import is_traced
from jaxrl_value.solvers.bellman import Array, compiled
from jaxrl_value.solvers.labels import by_position


def read_policy(mdp: MDP, policy: Any) -> Array:
    """`policy` as [S] actions or [S, A] probabilities. Its values are checked unless they are traced.

    At a terminal state it may be blank, which comes out as the action -1 or as a row of zeros.
    """
    if isinstance(policy, str):
        if policy != "uniform":
            raise unknown("policy", policy, ["uniform"])
        return mdp.legal / mdp.legal.sum(1, keepdims=True)
    policy = checks.numbers("policy", by_position(mdp, policy))
    pairs = mdp.num_states, mdp.num_actions
    if policy.shape not in (pairs[:1], pairs):
        raise InputError(f"policy must be {pairs[:1]} actions or {pairs} probabilities, not of shape {policy.shape}.")
    if is_traced((policy, mdp.legal)):
        return policy.astype(np.int32) if policy.ndim == 1 else policy

    if policy.ndim == 1:
        missing = (policy == -1) | np.isnan(policy)
        blank = _excused(mdp, missing)
        checks.refuse(missing & ~blank, policy, mdp.place, "the policy gives no action, and the state is not terminal")
        problem = f"the policy's action {{}} is not one from 0 to {mdp.num_actions - 1}"
        checks.refuse(~np.isin(policy, np.arange(mdp.num_actions)) & ~blank, policy, mdp.place, problem)
        policy = np.where(blank, -1, policy.astype(np.float64)).astype(np.int32)
        used = policy[:, None] == np.arange(mdp.num_actions)
    else:
        blank = _excused(mdp, (policy == 0).all(1) | np.isnan(policy).all(1))
        policy = np.where(blank[:, None], 1 / mdp.num_actions, policy.astype(np.float64))
        checks.normalize(policy, lambda *where: f"{mdp.place(*where)}, in the policy")
        policy[blank] = 0
        used = policy > 0
    checks.refuse(used & ~np.asarray(mdp.legal), used, mdp.place, "the policy takes this illegal action")
    return policy


def _excused(mdp: MDP, blank: np.ndarray) -> np.ndarray:
    """Those of the `blank` states that are terminal: absorbing and worth nothing, or entered only by endings."""
    if not blank.any() or is_traced((mdp.next_state, mdp.probability, mdp.terminal, mdp.start)):
        return blank
    states = np.arange(mdp.num_states)
    possible = (mdp.probability > 0) & mdp.legal[..., None]
    unpaid = True if is_traced(mdp.reward) else mdp.reward == 0
    absorbing = (((mdp.next_state == states[:, None, None]) & unpaid) | ~possible).all((1, 2))
    ended = np.isin(states, mdp.next_state[possible & mdp.terminal])
    if mdp.grid and mdp.grid.depth == 1:
        ended |= mdp.grid.where(mdp.grid.inert)
    acting = np.isin(states, mdp.next_state[possible & ~mdp.terminal & ~blank[:, None, None]]) | (mdp.start > 0)
    return blank & (absorbing | (ended & ~acting))


@compiled
def under_policy(outcomes: Outcomes, policy: Array) -> Outcomes:
    """The outcomes of a step under `policy`: [S, 1, K] for actions, and [S, 1, A × K] for probabilities.

    Where the policy is blank, the episode ends with no reward.
    """
    xp = outcomes.probability.__array_namespace__()
    if policy.ndim == 1:
        blank = policy[:, None, None] < 0
        step = Outcomes(*(xp.take_along_axis(table, policy[:, None, None], axis=1) for table in outcomes))
    else:
        weight = policy.astype(outcomes.probability.dtype)[..., None]
        blank = ((weight == 0) | xp.isnan(weight)).all(1, keepdims=True)
        weight = xp.where(blank, 1, weight)
        mixed = outcomes._replace(probability=outcomes.probability * (weight / weight.sum(1, keepdims=True)))
        step = Outcomes(*(table.reshape(len(policy), 1, -1) for table in mixed))
    return step._replace(reward=xp.where(blank, 0, step.reward), terminal=step.terminal | blank)
