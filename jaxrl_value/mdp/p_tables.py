"""Gymnasium's tables of transitions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.outcomes import Outcomes, Stored, arrange, listed_pairs


def from_table(table: Any) -> tuple[Stored, np.ndarray]:
    """Gymnasium's `P[state][action] = [(probability, next_state, reward, terminated), ...]`, and what it lists."""
    try:
        rows = [
            (state, action, successor, probability, reward, ends)
            for state, actions in _items(table)
            for action, outcomes in _items(actions)
            for probability, successor, reward, ends in outcomes
        ]
        state, action, *columns = np.array(rows, np.float64).T
    except (TypeError, ValueError):
        raise InputError(
            "Expected a table P[state][action] = [(probability, next_state, reward, terminated), ...], "
            "or a Gymnasium environment that has one."
        ) from None
    if not np.isin(state, np.arange(len(table))).all() or not ((action >= 0) & (action == np.floor(action))).all():
        raise InputError("The states and actions of a P table must be numbered 0, 1, 2, ...")
    shape = len(table), int(min(action.max(), 2**31)) + 1
    pair = (state * shape[1] + action).astype(np.int64)
    return arrange(shape, pair, Outcomes(*columns)), listed_pairs(shape, pair)


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, Mapping) else enumerate(container)
