"""Reading and checking the policy that is to be evaluated."""

from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.mdp import checks
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.outcomes import Array
from jaxrl_value.mdp.precision import is_traced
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
        if (np.asarray(mdp.legal)[np.arange(len(policy)), policy] | blank).all():
            return policy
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
    if not blank.any() or is_traced((mdp.outcomes, mdp.start)):
        return blank
    rows = jax.device_get(mdp.outcomes).rows().possible(np.asarray(mdp.legal))
    next_state, _, reward, terminal = rows.columns
    states, here = np.arange(mdp.num_states), rows.spread(rows.pair // mdp.num_actions)
    absorbing = ~np.isin(states, here[(next_state != here) | (reward != 0)])
    ended = np.isin(states, next_state[terminal])
    if mdp.grid and mdp.grid.depth == 1:
        ended |= mdp.grid.where(mdp.grid.inert)
    acting = np.isin(states, next_state[~terminal & ~blank[here]]) | (mdp.start > 0)
    return blank & (absorbing | (ended & ~acting))
