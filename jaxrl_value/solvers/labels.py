"""Reading a policy that names its states or actions: a dict, a list of names, or a pandas Series or DataFrame."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp import checks
from jaxrl_value.mdp.labels import axis, positions
from jaxrl_value.mdp.model import MDP


def by_position(mdp: MDP, policy: Any) -> Any:
    """`policy` in the model's own order. An array of numbers already is. A state that is left out is blank."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(policy, pandas.DataFrame):
        return _table(mdp, policy.index, policy.columns, policy.to_numpy(na_value=0).tolist())
    if pandas and isinstance(policy, pandas.Series):
        return _actions(mdp, policy.index, policy.astype(object).where(policy.notna(), None))
    if isinstance(policy, Mapping):
        rows = list(policy.values())
        if all(isinstance(row, Mapping) for row in rows):
            actions = list(dict.fromkeys(action for row in rows for action in row))
            return _table(mdp, policy, actions, [[row.get(action, 0) for action in actions] for row in rows])
        return _table(mdp, policy, None, rows) if np.ndim(rows[0]) else _actions(mdp, policy, rows)
    listed = isinstance(policy, Sequence) or (isinstance(policy, np.ndarray) and policy.dtype.kind in "OU")
    if listed and np.ndim(policy[:1]) == 1 and len(policy):
        return positions("policy", "action", policy, mdp.action_names, mdp.num_actions)
    return policy


def _actions(mdp: MDP, states: Iterable[Any], actions: Iterable[Any]) -> np.ndarray:
    policy = np.full(mdp.num_states, -1)
    chosen = positions("policy", "action", actions, mdp.action_names, mdp.num_actions)
    policy[axis("policy", "state", states, mdp.state_names, mdp.num_states)] = chosen
    return policy


def _table(mdp: MDP, states: Iterable[Any], actions: Iterable[Any] | None, chances: Any) -> np.ndarray:
    count, chances = mdp.num_actions, checks.numbers("policy", chances)
    rows = axis("policy", "state", states, mdp.state_names, mdp.num_states)
    columns = np.arange(count) if actions is None else axis("policy", "action", actions, mdp.action_names, count)
    if chances.shape != (len(rows), len(columns)):
        raise InputError(f"policy must give its states an action or {count} probabilities each.")
    policy = np.zeros((mdp.num_states, count))
    policy[np.ix_(rows, columns)] = chances
    return policy
