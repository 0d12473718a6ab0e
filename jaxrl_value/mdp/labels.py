"""Finding states and actions by their labels, in a model's arrays and in policies."""

import sys
from collections.abc import Iterable, Sequence, Set
from typing import Any

import numpy as np

from jaxrl_value.errors import InputError, unknown

Names = tuple[str, ...] | None
Axis = tuple[str, Names]  # "state" or "action", and their names


def aligned(owner: str, value: Any, *axes: Axis) -> Any:
    """A pandas Series or DataFrame, or a list of them, in the order of `axes`. Anything else is left as it is."""
    pandas = sys.modules.get("pandas")
    labelled = (pandas.Series, pandas.DataFrame) if pandas else ()
    if isinstance(value, list | tuple) and value and isinstance(value[0], labelled):
        return [aligned(owner, part, *axes[1:]) for part in value]
    if not pandas or not isinstance(value, labelled):
        return value
    own = [{str(_plain(label)) for label in index} for index in value.axes]
    due = [set(names or ()) for _, names in axes[:2]]
    if own == due[::-1] != due and not any(isinstance(index, pandas.RangeIndex) for index in value.axes):
        value, own = value.T, due
    for dimension, (index, labels, (kind, names)) in enumerate(zip(value.axes, own, axes, strict=False)):
        count = len(index)
        if index.equals(pandas.RangeIndex(count)) or (names and len(names) != count):
            continue
        are_numbers = all(map(str.isdecimal, labels))
        named = labels == set(names or ()) if are_numbers else not labels.isdisjoint(names or ())
        if named or labels == set(map(str, range(count))):
            value = value.take(axis(owner, kind, index, names, count).argsort(), axis=dimension)
    return value


def terminal_states(terminal: Any, names: Names) -> Any:
    """States that are given by name or number as a mask. A mask, or an array of positions, is left as it is."""
    if not names or terminal is None:
        return terminal
    if isinstance(terminal, str) or (type(terminal) is int and terminal not in (0, 1)):
        terminal = [terminal]
    is_text = hasattr(terminal, "dtype") and np.asarray(terminal).dtype.kind in "OU"
    is_column = hasattr(terminal, "to_numpy") and terminal.ndim == 1
    if not (is_text or is_column or isinstance(terminal, Sequence | Set)) or any(np.ndim(label) for label in terminal):
        return terminal
    spelled_out = len(terminal) == len(names) and not isinstance(terminal, Set)
    if all(isinstance(x, bool | np.bool_) or (spelled_out and x in (0, 1)) for x in terminal):
        return terminal
    return np.isin(np.arange(len(names)), axis("terminal", "state", terminal, names, len(names)))


def axis(owner: str, kind: str, labels: Iterable[Any], names: Names, count: int) -> np.ndarray:
    """The positions of labels that must each mean a different state or action."""
    labels = list(labels)
    found = positions(owner, kind, labels, names, count)
    if (stray := (found < 0) | (found >= count)).any():
        raise InputError(f"In {owner}, the {kind} {labels[stray.argmax()]} is not one from 0 to {count - 1}.")
    if (repeated := np.bincount(found)[found] > 1).any():
        raise InputError(f"{owner} lists the {kind} {labels[repeated.argmax()]} twice.")
    return found


def positions(owner: str, kind: str, given: Iterable[Any], names: Names, count: int) -> np.ndarray:
    """Where each label stands, or -1 for a blank. Numbers are names or positions, whichever fits them all."""
    labels = [_plain(label) for label in given]
    known = {name: index for index, name in enumerate(names or map(str, range(count)))}
    found: dict[Any, Any] = {label: known.get(str(label)) for label in dict.fromkeys(labels) if label is not None}
    numbers = [label for label in found if isinstance(label, int)]
    for label, position in found.items():
        if position is None and not isinstance(label, int):
            raise unknown(f"{kind} in {owner}:", str(label), known)
    if any(found[number] is None and number != -1 for number in numbers):
        found |= {number: max(min(number, 2**31), -(2**31)) for number in numbers}
    elif all(-1 <= number < count for number in numbers):
        for number in numbers:
            if names and found[number] not in (number, None):
                raise InputError(
                    f"In {owner}, the {kind} {number} is ambiguous: the {kind} of that name is at position "
                    f"{found[number]}. Write names as text, such as '{number}', or give positions in a NumPy array."
                )
    return np.array([-1 if found.get(label) is None else found[label] for label in labels], int)


def _plain(label: Any) -> int | str | None:
    """A label as a whole number or as text, or None if it is blank."""
    label = label.item() if getattr(label, "ndim", None) == 0 else label
    if label is None or (isinstance(label, float) and np.isnan(label)):
        return None
    return int(label) if isinstance(label, int | float) and label % 1 == 0 else str(label)
