"""A user's JAX function as a program in 64 bits, and what float32 has done to its numbers before."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import ConcretizationTypeError, TracerArrayConversionError, TracerIntegerConversionError
from jax.extend.core import ClosedJaxpr

from jaxrl_value.errors import InputError, check_count
from jaxrl_value.mdp.checks import MAX_COMPUTED, check_concrete, check_size
from jaxrl_value.mdp.computed import Program, tabulate
from jaxrl_value.mdp.outcomes import Outcomes
from jaxrl_value.mdp.precision import Roundoff, float64
from jaxrl_value.mdp.widening import FLOAT32_ROUNDOFF, Widened, widen

MOST_PROBED = 10**7  # outcomes tabulated to see what the rounding of each entry of one table does
BLOCK = 2**20  # outcomes that are compared at a time


def trace(step: Callable[[jax.Array, jax.Array], Any], num_states: int, num_actions: int) -> tuple[Program, Widened]:
    """`step` as a program, and the variants of it that `measure_roundoff` needs."""
    check_count("num_states", num_states)
    check_count("num_actions", num_actions)
    pairs = int(num_states), int(num_actions)

    def outcomes(state: jax.Array, action: jax.Array) -> list[jax.Array]:
        result = step(state, action)
        parts = [jnp.atleast_1d(jnp.asarray(part)) for part in result] if isinstance(result, Sequence) else []
        if len(parts) != 4 or len({part.shape for part in parts} - {(1,)}) > 1 or any(p.ndim > 1 for p in parts):
            raise InputError(
                "The function must return (next_state, probability, reward, terminal), each [K] or scalar."
            )
        check_size(*pairs, math.prod(pairs) * max(map(len, parts)), MAX_COMPUTED)
        return jnp.broadcast_arrays(*parts)

    function, rounded = _trace(outcomes)  # refuses a bad or huge model before it is built
    check_concrete(function.consts)
    with float64():
        size = math.prod(pairs) * math.prod(function.out_avals[0].shape)
        wide = widen(function, MOST_PROBED // max(size, 5000))
    return Program(wide.program, pairs), wide._replace(narrow=wide.narrow or rounded)


def measure_roundoff(program: Program, wide: Widened) -> Roundoff:
    """The `reward_shift` is an amount, not yet a share: the largest reward depends on which actions are legal."""
    count, actions = program.pairs[0], np.arange(program.pairs[1])
    rows = min(max(BLOCK // (len(actions) * program.width), 1), count)

    def shifts(first: int) -> tuple[float, float]:
        """The most that one action's probabilities, and that one reward, move if each group does its worst."""
        states = np.minimum(first + np.arange(rows), count - 1)
        table = tabulate(program.function.jaxpr, program.function.consts, states, actions)

        def distance(varied: ClosedJaxpr) -> jax.Array:
            return _distance(table, tabulate(varied.jaxpr, varied.consts, states, actions))

        total = np.asarray(sum(functools.reduce(jnp.maximum, map(distance, group)) for group in wide.variants()))
        if not np.isfinite(total).all():
            return 1.0, 0.0
        return 2 * total[0].sum(-1).max(), total[1].max()  # rescaling may double the first

    share = FLOAT32_ROUNDOFF * wide.narrow
    with float64():
        if next(wide.variants(), None) is None:
            return Roundoff(share, share)
        return Roundoff(share, share, *np.max([shifts(first) for first in range(0, count, rows)], axis=0))


@jax.jit
def _distance(table: Outcomes, varied: Outcomes) -> jax.Array:
    usable = (table.probability > 0) & jnp.isfinite(table.reward)
    moved = usable & ((table.next_state != varied.next_state) | (table.terminal != varied.terminal))
    chance = jnp.nan_to_num(abs(table.probability.astype(float) - varied.probability)) + moved
    return jnp.stack([chance, jnp.where(usable, abs(varied.reward.astype(float) - table.reward), 0.0)])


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
