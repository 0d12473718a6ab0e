"""Padded outcome lists, and how a function or a Gymnasium table becomes one."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import ConcretizationTypeError, TracerArrayConversionError, TracerIntegerConversionError
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxrl_value.errors import InputError, check_count
from jaxrl_value.mdp.checks import check_concrete, check_size
from jaxrl_value.mdp.precision import Roundoff, float64
from jaxrl_value.mdp.widening import FLOAT32_ROUNDOFF, widen

MOST_PROBED = 10**7  # outcomes tabulated to see what the rounding of each entry of one table does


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


def from_function(
    step: Callable[[jax.Array, jax.Array], Any], num_states: int, num_actions: int
) -> tuple[Outcomes, Roundoff]:
    """A JAX function, tabulated in float64 over every state and action, and what float32 has done to it.

    The `reward_shift` is an amount, not yet a share: the largest reward depends on which actions are legal.
    """
    check_count("num_states", num_states)
    check_count("num_actions", num_actions)

    def outcomes(state: jax.Array, action: jax.Array) -> list[jax.Array]:
        result = step(state, action)
        parts = [jnp.atleast_1d(jnp.asarray(part)) for part in result] if isinstance(result, Sequence) else []
        if len(parts) != 4 or len({part.shape for part in parts} - {(1,)}) > 1 or any(p.ndim > 1 for p in parts):
            raise InputError(
                "The function must return (next_state, probability, reward, terminal), each [K] or scalar."
            )
        check_size(num_states, num_actions, max(map(len, parts)))
        return jnp.broadcast_arrays(*parts)

    program, rounded = _trace(outcomes)  # refuses a bad or huge model before it is built
    check_concrete(program.consts)

    @functools.lru_cache(1)
    def compile_table(jaxpr: Any) -> Callable[..., Any]:
        def one(tables: list[Any], state: jax.Array, action: jax.Array) -> Any:
            return jaxpr_as_fun(ClosedJaxpr(jaxpr, tables))(state, action)

        return jax.jit(jax.vmap(jax.vmap(one, (None, None, 0)), (None, 0, None)))

    def tabulate(wide: ClosedJaxpr) -> Outcomes:
        columns = compile_table(wide.jaxpr)(wide.consts, np.arange(num_states), np.arange(num_actions))
        return Outcomes(*jax.device_get(columns))

    with float64():
        size = num_states * num_actions * math.prod(program.out_avals[0].shape)
        wide = widen(program, MOST_PROBED // max(size, 5000))
        table = tabulate(wide.program)
        share = FLOAT32_ROUNDOFF * (rounded or wide.narrow)
        return table, Roundoff(share, share, *_shifts(table, (map(tabulate, group) for group in wide.variants)))


def _shifts(table: Outcomes, groups: Iterable[Iterable[Outcomes]]) -> tuple[float, float]:
    """The most that one action's probabilities, and that one reward, move in `table` if each group does its worst."""
    usable = (table.probability > 0) & np.isfinite(table.reward)
    reward = np.where(usable, table.reward, 0.0)

    def distance(varied: Outcomes) -> np.ndarray:
        moved = usable & ((table.next_state != varied.next_state) | (table.terminal != varied.terminal))
        chance = np.nan_to_num(abs(1.0 * table.probability - varied.probability)) + moved
        return np.stack([chance, abs(np.where(usable, varied.reward, 0.0) - reward)])

    total = sum(functools.reduce(np.maximum, map(distance, group)) for group in groups)
    if not isinstance(total, np.ndarray):
        return 0.0, 0.0
    if not np.isfinite(total).all():
        return 1.0, 0.0
    return 2 * total[0].sum(-1).max(), total[1].max()  # rescaling may double the first


def _trace(outcomes: Callable[..., Any]) -> tuple[ClosedJaxpr, bool]:
    """A function of a state and an action in the widest types that it accepts, and whether those round its constants.

    `lax.cond` and its like refuse a mix of widths, so one that names 32-bit types there traces only as it was written.
    """
    for index in np.int64, np.int32:
        with contextlib.suppress(TypeError), float64():
            return jax.make_jaxpr(outcomes)(index(0), index(0)), False
    try:
        return jax.make_jaxpr(outcomes)(np.int32(0), np.int32(0)), True
    except (TracerArrayConversionError, TracerIntegerConversionError, ConcretizationTypeError) as error:
        raise InputError(
            "The function gets its state and action as JAX arrays, which NumPy and Python cannot read. Index a table "
            "as jnp.asarray(table)[state], and write jnp.where for if, and jnp's functions for NumPy's and Python's."
        ) from error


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
