"""Keeping XLA's CPU backend from redoing work. In the plain form, each function here is its argument."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import tuned_for_cpu

T = TypeVar("T")

# For `.at[]` with indices that are known to be in range, which then need no checks.
VALID: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def apart(compute: Callable[[], T]) -> T:
    """`compute()`, which on the CPU runs once and leaves its result in memory.

    XLA's CPU backend otherwise folds a computation into each look-up that reads it, and redoes it there one element
    at a time. It drops `optimization_barrier` before it does so, but it cannot fold across a conditional.
    """
    if not tuned_for_cpu():
        return compute()
    always = jax.lax.optimization_barrier(jnp.int32(1))
    return jax.lax.switch(always, [lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)), compute])


def stored(value: T) -> T:
    """`value`, computed once; see `apart`."""
    return apart(lambda: value)


def look_up(table: jax.Array, index: Any) -> jax.Array:
    """`table[index]`, for indices that are in range; see `apart`."""
    return apart(lambda: table.at[index].get(**VALID))
