"""Reading a policy that names its states or actions: a dict, a list of names, or a pandas Series or DataFrame."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.mdp import checks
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
        return _positions("action", policy, mdp.action_names, mdp.num_actions)
    return policy


def _actions(mdp: MDP, states: Iterable[Any], actions: Iterable[Any]) -> np.ndarray:
    policy = np.full(mdp.num_states, -1)
    chosen = _positions("action", actions, mdp.action_names, mdp.num_actions)
    policy[_axis("state", states, mdp.state_names, mdp.num_states)] = chosen
    return policy


def _table(mdp: MDP, states: Iterable[Any], actions: Iterable[Any] | None, chances: Any) -> np.ndarray:
    count, chances = mdp.num_actions, checks.numbers("policy", chances)
    rows = _axis("state", states, mdp.state_names, mdp.num_states)
    columns = np.arange(count) if actions is None else _axis("action", actions, mdp.action_names, count)
    if chances.shape != (len(rows), len(columns)):
        raise InputError(f"policy must give its states an action or {count} probabilities each.")
    policy = np.zeros((mdp.num_states, count))
    policy[np.ix_(rows, columns)] = chances
    return policy


def _axis(kind: str, labels: Iterable[Any], names: tuple[str, ...] | None, count: int) -> np.ndarray:
    """The positions of labels that must each mean a different state or action."""
    labels = list(labels)
    positions = _positions(kind, labels, names, count)
    if (stray := (positions < 0) | (positions >= count)).any():
        raise InputError(f"The policy's {kind} {labels[stray.argmax()]} is not one from 0 to {count - 1}.")
    if (repeated := np.bincount(positions)[positions] > 1).any():
        raise InputError(f"The policy lists the {kind} {labels[repeated.argmax()]} twice.")
    return positions


def _positions(kind: str, given: Iterable[Any], names: tuple[str, ...] | None, count: int) -> np.ndarray:
    """Where each label stands, or -1 for a blank. Numbers are names or positions, whichever fits them all."""
    labels = [_plain(label) for label in given]
    known = {name: index for index, name in enumerate(names or map(str, range(count)))}
    found: dict[Any, Any] = {label: known.get(str(label)) for label in dict.fromkeys(labels) if label is not None}
    numbers = [label for label in found if isinstance(label, int)]
    for label, position in found.items():
        if position is None and not isinstance(label, int):
            raise unknown(f"{kind} in the policy:", str(label), known)
    if any(found[number] is None and number != -1 for number in numbers):
        found |= {number: max(min(number, 2**31), -(2**31)) for number in numbers}
    elif all(-1 <= number < count for number in numbers):
        for number in numbers:
            if names and found[number] not in (number, None):
                raise InputError(
                    f"The policy's {kind} {number} is ambiguous: the {kind} of that name is at position "
                    f"{found[number]}. Write names as text, such as '{number}', or give positions in a NumPy array."
                )
    return np.array([-1 if found.get(label) is None else found[label] for label in labels], int)


def _plain(label: Any) -> int | str | None:
    """A label as a whole number or as text, or None if it is blank."""
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if label is None or (isinstance(label, float) and np.isnan(label)):
        return None
    return int(label) if isinstance(label, int | float) and label % 1 == 0 else str(label)
