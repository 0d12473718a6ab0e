"""What makes a finite model valid. Each error names the state and action at fault."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError

MAX_OUTCOMES = 100_000_000  # states × actions × outcomes, at 21 bytes each
MAX_REWARD = 1e30  # leaves room for returns in float32
SUM_TOLERANCE = 1e-5  # rows this close to 1, such as ones made in float32, are rescaled

Place = Callable[..., str]


def check_size(num_states: int, num_actions: int, num_outcomes: int) -> None:
    """Refuse a model that is empty or too large, before anything of its size is allocated."""
    shape = f"{num_states:,} states × {num_actions:,} actions × {num_outcomes:,} outcomes"
    size = int(num_states) * int(num_actions) * int(num_outcomes)
    if size == 0:
        raise InputError(f"The model is empty: {shape}.")
    if size > MAX_OUTCOMES:
        raise InputError(
            f"The model is too large: {shape} is past the limit of {MAX_OUTCOMES:,}. "
            "Every action counts as many outcomes as the one with the most."
        )


def numbers(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Any:
    """`value` as a real array. With `shape`, it must have that shape or its leading axes, and is stretched."""
    try:
        array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    except ValueError:
        raise InputError(f"{name} must be an array of numbers whose rows have one length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of real numbers, not of {array.dtype.name}.")
    if shape is None or array.shape == shape:
        return array
    try:
        return array.__array_namespace__().broadcast_to(
            array.reshape(array.shape + (1,) * (len(shape) - array.ndim)), shape
        )
    except ValueError:
        raise InputError(f"{name} has shape {array.shape}, which does not fit {shape}.") from None


def own(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy of `array` that starts on a 64-byte boundary, which JAX on a CPU uses without copying it again."""
    size = array.size * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def flags(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """`value` as a new boolean array of `shape`."""
    array = numbers(name, value, shape)
    if array.dtype != bool and not ((array == 0) | (array == 1)).all():
        raise InputError(f"{name} must hold only true and false.")
    return own(array, bool)


def names(kind: str, given: Sequence[str] | None, count: int) -> tuple[str, ...] | None:
    """One distinct name for each of `count` states or actions."""
    if given is None:
        return None
    labels = tuple(map(str, given))
    if len(labels) != count or len(set(labels)) != count:
        raise InputError(f"{kind} must hold {count:,} different names, not {len(set(labels)):,} in {len(labels):,}.")
    return labels


def refuse(bad: Any, values: np.ndarray, place: Place, problem: str) -> None:
    """Raise for the first true entry of `bad`. `problem` is a template for that entry of `values`."""
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(f"{place(*index[:2])}: {problem.format(values[index])}.")


def normalize(probability: np.ndarray, place: Place) -> None:
    """Check that the last axis holds distributions, and take the rounding out of their sums in place."""
    refuse(~((probability >= 0) & (probability <= 1 + SUM_TOLERANCE)), probability, place, _NOT_A_PROBABILITY)
    total = np.einsum("...k->...", probability)
    refuse(abs(total - 1) > SUM_TOLERANCE, total, place, "the probabilities sum to {:.9g}, not 1")
    probability /= total[..., None]


_NOT_A_PROBABILITY = "the probability {:g} is not between 0 and 1"


def check_rewards(reward: np.ndarray, place: Place) -> None:
    """Require finite rewards."""
    problem = f"the reward {{:g}} is not a number within ±{MAX_REWARD:g}"
    refuse(~((reward >= -MAX_REWARD) & (reward <= MAX_REWARD)), reward, place, problem)


def successors(next_state: np.ndarray, possible: np.ndarray, place: Place) -> np.ndarray:
    """`next_state` as int32. Padding, which is not `possible`, may hold anything and becomes the state itself."""
    count = len(next_state)
    known = (next_state >= 0) & (next_state < count)
    if next_state.dtype.kind == "f":
        known &= next_state == np.floor(next_state)
    refuse(possible & ~known, next_state, place, f"the successor {{}} is not a state from 0 to {count - 1}")
    return own(np.where(known, next_state, np.arange(count, dtype=np.int32)[:, None, None]), np.int32)
