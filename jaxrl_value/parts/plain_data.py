"""Plain data, of which the library keeps its own copy so that a caller may go on changing theirs."""

import copy
from typing import Any

import jax
import numpy as np

_FIXED = bool | int | float | str | bytes | np.generic | jax.Array | None


def copied(value: Any) -> Any:
    """`value` with its own arrays and containers, also inside a pytree. Any other object stays itself."""
    if isinstance(value, _FIXED):
        return value
    if isinstance(value, np.ndarray):
        is_sealed = value.base is None and not value.flags.writeable
        return value if is_sealed or isinstance(value, np.memmap) else value.copy(order="K")  # a map may not fit
    if type(value) in (set, bytearray):
        return copy.copy(value)
    if type(value) is dict:
        return {name: copied(x) for name, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    try:
        leaves, structure = jax.tree.flatten(value)
    except (TypeError, ValueError):  # keys that cannot be sorted
        return value
    if not (isinstance(value, dict) or any(isinstance(x, np.ndarray) for x in leaves)):
        return value
    return jax.tree.unflatten(structure, [x if x is value else copied(x) for x in leaves])


def is_plain(value: Any) -> bool:
    """Whether `value` is data through and through, so that its copy shares nothing that can change."""
    if type(value) in (dict, list, tuple, set):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _FIXED) or (type(value) is np.ndarray and value.dtype != object)
