"""Steering what XLA fuses: a CPU should not redo work, and a GPU should launch few kernels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import tuned_for_cpu, tuned_for_gpu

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


def settled(value: T) -> T:
    """`value`, which on a GPU one kernel writes out.

    Otherwise each kernel that reads it may redo it from the loop's old state, which XLA must then copy.
    """
    return jax.tree.map(jax.lax.optimization_barrier, value) if tuned_for_gpu() else value


def look_up(table: jax.Array, index: Any) -> jax.Array:
    """`table[index]`, for indices that are in range; see `apart`."""
    return apart(lambda: table.at[index].get(**VALID))


def stacked(parts: Sequence[jax.Array], axis: int = 0) -> jax.Array:
    """`jnp.stack` of a few arrays. On a GPU that takes a kernel of its own, and a choice by position takes none."""
    if not tuned_for_gpu():
        return jnp.stack(parts, axis)
    shape = list(jnp.expand_dims(parts[0], axis).shape)
    shape[axis] = len(parts)
    position = jax.lax.broadcasted_iota(jnp.int32, shape, axis % len(shape))
    result = jnp.broadcast_to(jnp.expand_dims(parts[0], axis), shape)
    for i, part in enumerate(parts[1:], 1):
        result = jnp.where(position == i, jnp.expand_dims(part, axis), result)
    return result
