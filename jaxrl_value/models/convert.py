"""Other descriptions of a model, turned into padded outcome lists."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError, check_count
from jaxrl_value.models.checks import check_size, flags, numbers


class Outcomes(NamedTuple):
    """What can follow each state and action: four [S, A, K] arrays, not yet checked."""

    next_state: Any
    probability: Any
    reward: Any
    terminal: Any


def pad(shape: tuple[int, int], pair: np.ndarray, listed: Outcomes) -> Outcomes:
    """Spread a flat list of outcomes over [S, A, K]. Outcome i belongs to `pair[i]` = state × A + action."""
    check_size(*shape, 1)
    counts = np.bincount(pair, minlength=shape[0] * shape[1])
    width = max(int(counts.max()), 1)
    check_size(*shape, width)
    order = np.argsort(pair, kind="stable")
    slots = np.arange(width) < counts.reshape(*shape, 1)

    def spread(column: np.ndarray) -> np.ndarray:
        padded = np.zeros(slots.shape, column.dtype)
        padded[slots] = column[order]
        return padded

    return Outcomes(*(spread(np.asarray(column)) for column in listed))


def from_arrays(transitions: Any, rewards: Any, terminal: Any) -> Outcomes:
    """The nonzero entries of a dense [S, A, S'] array."""
    dense = numbers("P", transitions)
    if dense.ndim != 3 or dense.shape[0] != dense.shape[2]:
        raise InputError(f"P must have shape [states, actions, states], not {dense.shape}.")
    check_size(len(dense), dense.shape[1], np.count_nonzero(dense, axis=2).max(initial=1))
    index = state, action, successor = np.nonzero(dense)
    reward = numbers("R", rewards, dense.shape)[index]
    if numbers("terminal", terminal).ndim > 1:
        ends = flags("terminal", terminal, dense.shape)[index]
    else:
        ends = flags("terminal", terminal, dense.shape[:1])[successor]
    return pad(dense.shape[:2], state * dense.shape[1] + action, Outcomes(successor, dense[index], reward, ends))


def from_sparse(transitions: Any, rewards: Any, terminal: Any) -> Outcomes:
    """The stored entries of SciPy matrices."""
    matrix = _stack("P", transitions)
    num_states = matrix.shape[1]
    shape = num_states, matrix.shape[0] // num_states
    entries = matrix.tocoo()
    pair, successor = entries.coords
    if _is_sparse(rewards):
        paid = _stack("R", rewards)
        if paid.shape != matrix.shape:
            raise InputError(f"A sparse R must have the shape of P, {matrix.shape}, not {paid.shape}.")
        reward = paid[pair, successor] if len(pair) else np.zeros(0)
    else:
        reward = numbers("R", rewards, shape).ravel()[pair]
    return pad(
        shape, pair, Outcomes(successor, entries.data, reward, flags("terminal", terminal, shape[:1])[successor])
    )


def _is_sparse(value: Any) -> bool:
    from scipy import sparse

    listed = isinstance(value, Sequence) and len(value) > 0 and all(map(sparse.issparse, value))
    return listed or sparse.issparse(value)


def _stack(name: str, matrices: Any) -> Any:
    """One CSR matrix with a row for each state × A + action, from that or from an [S, S'] matrix per action."""
    from scipy import sparse

    blocks = matrices if isinstance(matrices, Sequence) else [matrices]
    if not _is_sparse(matrices) or blocks[0].ndim != 2 or len({block.shape for block in blocks}) != 1:
        raise InputError(f"{name} must be a SciPy sparse matrix, or a list with one of the same shape for each action.")
    height, num_states = blocks[0].shape
    if not num_states or height % num_states or (len(blocks) > 1 and height != num_states):
        raise InputError(f"{name} must be [S × A, S], or [S, S] for each action, not {blocks[0].shape}.")
    check_size(num_states, height // num_states * len(blocks), 1)
    return sparse.csr_array(sparse.hstack(blocks).reshape((-1, num_states)))


def from_function(step: Callable[[jax.Array, jax.Array], Any], num_states: int, num_actions: int) -> Outcomes:
    """A JAX function, tabulated over every state and action."""
    check_count("num_states", num_states)
    check_count("num_actions", num_actions)

    def outcomes(state: jax.Array, action: jax.Array) -> list[jax.Array]:
        result = step(state, action)
        parts = [jnp.atleast_1d(jnp.asarray(part)) for part in result] if isinstance(result, Sequence) else []
        if len(parts) != 4 or any(part.shape not in ((1,), parts[0].shape[:1]) for part in parts):
            raise InputError(
                "The function must return (next_state, probability, reward, terminal), each [K] or scalar."
            )
        check_size(num_states, num_actions, len(parts[0]))
        return parts

    jax.eval_shape(outcomes, jnp.int32(0), jnp.int32(0))  # refuses a bad or huge model before it is built
    table = jax.jit(jax.vmap(jax.vmap(outcomes, (None, 0)), (0, None)))
    return Outcomes(*table(np.arange(num_states, dtype=np.int32), np.arange(num_actions, dtype=np.int32)))


def from_table(table: Any) -> tuple[Outcomes, np.ndarray]:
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
    return pad(shape, pair, Outcomes(*columns)), listed_pairs(shape, pair)


def listed_pairs(shape: tuple[int, int], pair: np.ndarray) -> np.ndarray:
    """Which states and actions have an outcome, [S, A]."""
    return np.bincount(pair, minlength=shape[0] * shape[1]).reshape(shape) > 0


def _items(container: Any) -> Any:
    return container.items() if isinstance(container, Mapping) else enumerate(container)
