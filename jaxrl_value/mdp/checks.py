"""What makes a finite model valid. Each error names the state and action at fault."""

from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, NoEffect
from jaxrl_value.mdp.precision import is_traced

MAX_OUTCOMES = 100_000_000  # that are stored, at 21 bytes each if padded and 25 if listed
MAX_COMPUTED = 10**11  # outcomes that a function computes in one sweep
MAX_STATES = 100_000_000
MAX_PAIRS = 1_000_000_000  # states × actions, at a byte each for `legal`
MAX_REWARD = 1e30  # leaves room for returns in float32
SUM_TOLERANCE = 1e-5  # rows this close to 1, such as ones made in float32, are rescaled

Place = Callable[..., str]


def check_size(num_states: int, num_actions: int, outcomes: int, most: int = MAX_OUTCOMES) -> None:
    """Refuse a model that is empty or too large, before anything of its size is allocated."""
    pairs = int(num_states) * int(num_actions)
    if pairs == 0 or outcomes == 0:
        raise InputError(f"The model is empty: {num_states:,} states, {num_actions:,} actions, {outcomes:,} outcomes.")
    sizes = {"states": (num_states, MAX_STATES), "states × actions": (pairs, MAX_PAIRS), "outcomes": (outcomes, most)}
    for name, (size, limit) in sizes.items():
        if size > limit:
            advice = " MDP.from_function stores none of them." * (limit == MAX_OUTCOMES and name == "outcomes")
            raise InputError(f"The model is too large: its {size:,} {name} are past the limit of {limit:,}.{advice}")


def check_padding(num_states: int, num_actions: int, width: int) -> None:
    """Refuse to make [S, A, K] arrays that would be too large."""
    if num_states * num_actions * width > MAX_OUTCOMES:
        raise InputError(
            f"This needs the model as arrays of {num_states:,} states × {num_actions:,} actions × {width:,} outcomes, "
            f"which are too large: the limit is {MAX_OUTCOMES:,} entries."
        )


def check_concrete(*inputs: Any) -> None:
    """Refuse to build a model from arrays that are under jit or vmap."""
    if is_traced(inputs):
        raise InputError(
            "A model is checked as it is built, so it cannot be built from arrays that are under jit or vmap. "
            "Build it outside, and put those in with mdp.replace(reward=...) or mdp.replace(probability=...)."
        )


def numbers(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Any:
    """`value` as a real array. With `shape`, it must have that shape or its leading axes, and is stretched.

    An axis of length 1 is stretched too, unless it is the only one: a list of one is no array of every state.
    """
    try:
        array = value if isinstance(value, jax.core.Tracer) else np.asarray(value)
    except ValueError:
        raise InputError(f"{name} must be an array of numbers whose rows have one length.") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must be an array of real numbers, not of {array.dtype.name}.")
    if shape is None or array.shape == shape:
        return array
    lengths = zip(array.shape, shape, strict=False)
    if array.ndim > len(shape) or not all(own == due or (own == 1 and array.ndim > 1) for own, due in lengths):
        raise InputError(f"{name} has shape {array.shape}, which does not fit {shape}.")
    padded = array.reshape(array.shape + (1,) * (len(shape) - array.ndim))
    return array.__array_namespace__().broadcast_to(padded, shape)


def own(array: np.ndarray, dtype: Any) -> np.ndarray:
    """A copy of `array` that starts on a 64-byte boundary, which JAX on a CPU uses without copying it again."""
    size = array.size * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(array.shape)
    copy[...] = array
    return copy


def mask(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    """`value` as a boolean array of `shape`. Ones and zeros that could be numbers of states or actions are refused."""
    given = numbers(name, value)
    if given.dtype != bool:
        spelled_out = given.ndim == len(shape) > 2 or (given.ndim > 0 and given.shape == shape[: given.ndim])
        if not spelled_out or not (isinstance(given, jax.core.Tracer) or ((given == 0) | (given == 1)).all()):
            raise InputError(f"{name} must be a mask of true and false that fits {shape}, not a list of numbers.")
    return numbers(name, given if given.dtype == bool else given != 0, shape)


def legal_mask(value: Any, shape: tuple[int, ...]) -> Any:
    """The legal actions, [S, A]."""
    if numbers("legal", value).ndim == 1:
        raise InputError(f"legal must be a mask with a row for each state and a column for each action, {shape}.")
    return mask("legal", value, shape)


def names_states(value: Any) -> bool:
    """Whether `value` can only be numbers of states: a set, or what `np.where` makes of a mask."""
    return isinstance(value, Set) or (isinstance(value, tuple) and len(value) == 1 and np.ndim(value[0]) == 1)


def state_mask(name: str, value: Any, num_states: int) -> np.ndarray:
    """Some of the states, as an [S] mask, from such a mask or from their numbers."""
    value = False if value is None else value
    listed = names_states(value)
    given = numbers(name, (sorted(value) if isinstance(value, Set) else value[0]) if listed else value)
    binary = np.isin(given, (0, 1)).all()
    if given.dtype == bool or (binary and given.shape == (num_states,) and not listed):
        return mask(name, given, (num_states,))
    if binary and given.ndim == 0:
        raise InputError(f"{name}={value} is ambiguous. Write [{value}] for that state, or {bool(value)} for all.")
    if given.ndim > 1 or len(np.unique(given)) < given.size or not np.isin(given, np.arange(num_states)).all():
        raise InputError(
            f"{name} must be a mask of all {num_states:,} states, or different states from 0 to {num_states - 1}."
        )
    return np.isin(np.arange(num_states), given)


def names(kind: str, given: Sequence[str] | None, count: int | None = None) -> tuple[str, ...] | None:
    """One distinct name for each of `count` states or actions."""
    if given is None:
        return None
    labels = tuple(map(str, given))
    count = len(labels) if count is None else count
    if len(labels) != count or len(set(labels)) != count:
        raise InputError(f"{kind} must hold {count:,} different names, not {len(set(labels)):,} in {len(labels):,}.")
    return labels


def refuse_unused(option: str, value: Any, harmless: Sequence[Any], reason: str) -> None:
    """Refuse an option that can have no effect, unless its value is `harmless`, as its default is."""
    if value not in harmless:
        raise NoEffect(option, reason)


def refuse(bad: Any, values: np.ndarray, place: Place, problem: str) -> None:
    """Raise for the first true entry of `bad`. `problem` is a template for that entry of `values`."""
    if bad.any():
        index = np.unravel_index(bad.argmax(), bad.shape)
        raise InputError(f"{place(*index[:2])}: {problem.format(values[index])}.")


def check_choice(legal: np.ndarray, place: Place) -> None:
    refuse(~legal.any(axis=1), legal, place, "it has no legal action")


def normalize(probability: np.ndarray, place: Place, totals: Callable[..., Any] | None = None) -> None:
    """Check distributions, on the last axis or as `totals` sums them, and take the rounding out of them in place."""
    refuse(~((probability >= 0) & (probability <= 1 + SUM_TOLERANCE)), probability, place, _NOT_A_PROBABILITY)
    total = totals(probability) if totals else np.einsum("...k->...", probability)[..., None]
    sums = total if totals else total[..., 0]
    refuse(abs(sums - 1) > SUM_TOLERANCE, sums, place, BAD_SUM)
    probability /= total


BAD_SUM = "the probabilities sum to {:.9g}, not 1"
_NOT_A_PROBABILITY = "the probability {:g} is not between 0 and 1"


def check_rewards(reward: np.ndarray, place: Place) -> None:
    """Require finite rewards."""
    problem = f"the reward {{:g}} is not a number within ±{MAX_REWARD:g}"
    refuse(~((reward >= -MAX_REWARD) & (reward <= MAX_REWARD)), reward, place, problem)


def is_state(value: Any, count: int) -> Any:
    known = (value >= 0) & (value < count)
    return known & (value == value // 1) if value.dtype.kind == "f" else known


def successors(next_state: np.ndarray, possible: np.ndarray, here: np.ndarray, count: int, place: Place) -> np.ndarray:
    """`next_state` as int32. Padding, which is not `possible`, may hold anything and becomes the state itself."""
    with np.errstate(invalid="ignore"):
        known = is_state(next_state, count)
    refuse(possible & ~known, next_state, place, f"the successor {{}} is not a state from 0 to {count - 1}")
    return own(next_state if known.all() else np.where(known, next_state, here), np.int32)


def sealed(tree: Any) -> Any:
    """`tree`, whose NumPy arrays can no longer be written to, so that what solvers derive from them stays true."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, np.ndarray):
            leaf.flags.writeable = False
    return tree
