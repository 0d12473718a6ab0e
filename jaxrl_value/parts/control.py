"""Control flow that still skips work under `vmap`, where `lax.cond` runs both sides and copies its results.

On an accelerator, the host waits for the device at each condition and at each turn of a loop of unknown length.
That takes as long as twenty small kernels, so there the forms below avoid both where they can.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.parts.devices import on_cpu

T = TypeVar("T")

# For `.at[]` with indices that are known to be in range, which then need no checks.
VALID: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_BLOCK = 12


@jax.custom_batching.custom_vmap
def _largest(count: jax.Array) -> jax.Array:
    return count


@_largest.def_vmap
def _largest_of_all_runs(size: int, batched: list[bool], count: jax.Array) -> tuple[jax.Array, bool]:
    return _largest(count.max(0) if batched[0] else count), False


@jax.custom_batching.custom_vmap
def _active(turn: jax.Array, count: jax.Array) -> jax.Array:
    """A lone run has no spare turns. Told so, XLA drops the choices between new and old, and their copies."""
    return jnp.bool_(True)


@_active.def_vmap
def _active_in_each_run(size: int, batched: list[bool], turn: jax.Array, count: jax.Array) -> tuple[jax.Array, bool]:
    return turn < count, True


def select(condition: jax.Array, yes: T, no: T) -> T:
    """`jnp.where` over two trees; `condition` spans their leading axes."""

    def pick(a: Any, b: Any) -> jax.Array:
        return jnp.where(condition.reshape(condition.shape + (1,) * (b.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, yes, no)


def repeat(count: jax.Array, body: Callable[[jax.Array, jax.Array, T], T], carry: T, turns: int | None = None) -> T:
    """Run `carry = body(i, active, carry)` for i < count.

    Under `vmap` every run takes as many turns as the longest. `active` is False on a run's spare turns, and the
    body must then change nothing. In return, a big array in `carry` is never copied. `turns`, if given, fixes the
    loop's length, and `count` must not exceed it.
    """
    count = jnp.asarray(count, jnp.int32)
    last, active = (np.int32(turns), jnp.less) if turns else (_largest(count), _active)
    return jax.lax.fori_loop(np.int32(0), last, lambda i, now: body(i, active(i, count), now), carry)


def loop(count: jax.Array | int, body: Callable[[T], T], carry: T, unroll: int = 1) -> T:
    """Apply `body` `count` times. An accelerator takes most turns in blocks of known length, `unroll` at a launch."""

    def turns(count: Any, body: Callable[[T], T], carry: T, unroll: int | None = None) -> T:
        return jax.lax.fori_loop(0, count, lambda _, now: body(now), carry, unroll=unroll)

    if on_cpu() or not unroll:
        return turns(count, body, carry)
    if isinstance(count, int):
        return turns(count, body, carry, unroll)
    body, block = jax.jit(body), _BLOCK * unroll  # traced once for both loops
    return turns(count % block, body, turns(count // block, lambda now: turns(block, body, now, unroll), carry))


def when(condition: jax.Array, change: Callable[[T], T], value: T, cheap: bool = False) -> T:
    """`change(value)` if `condition`, else `value`. Under `vmap` the work is skipped unless some run needs it.

    An accelerator does `cheap` work in any case.
    """
    if cheap and not on_cpu():
        return select(condition, change(value), value)

    # A conditional alone would copy `value` when it does nothing, and out of a loop alone XLA would hoist the work.
    def once(i: jax.Array, active: jax.Array, old: T) -> T:
        return jax.lax.cond(i == 0, lambda: select(active, change(old), old), lambda: old)

    return repeat(condition, once, value)


def apart(compute: Callable[[], T]) -> T:
    """`compute()`, which on the CPU runs once and leaves its result in memory.

    XLA's CPU backend otherwise folds a computation into each look-up that reads it, and redoes it there one element
    at a time. It drops `optimization_barrier` before it does so, but it cannot fold across a conditional.
    """
    if not on_cpu():
        return compute()
    always = jax.lax.optimization_barrier(jnp.int32(1))
    return jax.lax.switch(always, [lambda: jax.tree.map(jnp.zeros_like, jax.eval_shape(compute)), compute])


def stored(value: T) -> T:
    """`value`, computed once; see `apart`."""
    return apart(lambda: value)


def look_up(table: jax.Array, index: Any) -> jax.Array:
    """`table[index]`, for indices that are in range; see `apart`."""
    return apart(lambda: table.at[index].get(**VALID))
