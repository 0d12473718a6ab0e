"""A policy turns a model into one with a single action, so that evaluating it is solving that."""

from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.models import checks
from jaxrl_value.models.bellman import Array, compiled
from jaxrl_value.models.convert import Outcomes
from jaxrl_value.models.mdp import MDP


def read_policy(mdp: MDP, policy: Any) -> Array:
    """`policy` as [S] actions or [S, A] probabilities. Its values are checked unless they are traced."""
    if isinstance(policy, str):
        if policy != "uniform":
            raise unknown("policy", policy, ["uniform"])
        return mdp.legal / mdp.legal.sum(1, keepdims=True)
    policy = checks.numbers("policy", policy)
    pairs = mdp.num_states, mdp.num_actions
    if policy.shape not in (pairs[:1], pairs):
        raise InputError(f"policy must be {pairs[:1]} actions or {pairs} probabilities, not of shape {policy.shape}.")
    if isinstance(policy, jax.core.Tracer) or isinstance(mdp.legal, jax.core.Tracer):
        return policy.astype(np.int32) if policy.ndim == 1 else policy

    if policy.ndim == 1:
        problem = f"the policy's action {{}} is not one from 0 to {mdp.num_actions - 1}"
        checks.refuse(~np.isin(policy, np.arange(mdp.num_actions)), policy, mdp.place, problem)
        policy = policy.astype(np.int32)
        used = policy[:, None] == np.arange(mdp.num_actions)
    else:
        policy = policy.astype(np.float64)
        checks.normalize(policy, lambda *where: f"{mdp.place(*where)}, in the policy")
        used = policy > 0
    checks.refuse(used & ~np.asarray(mdp.legal), used, mdp.place, "the policy takes this illegal action")
    return policy


@compiled
def under_policy(outcomes: Outcomes, policy: Array) -> Outcomes:
    """The outcomes of a step under `policy`: [S, 1, K] for actions, and [S, 1, A × K] for probabilities."""
    xp = outcomes.probability.__array_namespace__()
    if policy.ndim == 1:
        return Outcomes(*(xp.take_along_axis(table, policy[:, None, None], axis=1) for table in outcomes))
    mixed = outcomes._replace(probability=outcomes.probability * policy[..., None])
    return Outcomes(*(table.reshape(len(policy), 1, -1) for table in mixed))
