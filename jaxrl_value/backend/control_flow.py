"""Control flow that still skips work under `vmap`, where `lax.cond` runs both sides and copies its results.

On an accelerator, the host waits for the device at each condition and at each turn of a loop of unknown length.
That takes as long as twenty small kernels, so there the forms below avoid both where they can.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxrl_value.backend.devices import is_plain, tuned_for_accelerator, tuned_for_gpu
from jaxrl_value.backend.packing import Packed

T = TypeVar("T")
S = TypeVar("S")

_BLOCK = 12
# While the body of a `repeat` is traced: the leaves before and after each `in_place`, and its change.
_CHANGES: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("changes", default=None)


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
        if a is b:
            return b
        return jnp.where(condition.reshape(condition.shape + (1,) * (b.ndim - condition.ndim)), a, b)

    return jax.tree.map(pick, yes, no)


def _turns(count: jax.Array, body: Callable[[jax.Array, jax.Array, T], T], carry: T, fixed: int | None = None) -> T:
    """Under `vmap` every run takes as many turns as the longest. `body(i, active, carry)` is told of spare ones."""
    count = jnp.asarray(count, jnp.int32)
    last, active = (np.int32(fixed), jnp.less) if fixed else (_largest(count), _active)
    return jax.lax.fori_loop(np.int32(0), last, lambda i, now: body(i, active(i, count), now), carry)


def repeat(count: jax.Array, body: Callable[[jax.Array, T], tuple[T, S]], carry: T, at_most: Any = None) -> tuple[T, S]:
    """`carry, numbers = body(i, carry)` for each i below `count`. Gives the last carry and the sums of the numbers.

    `count` is no more than `at_most`, rounded up. JAX's own loop under `vmap` copies all of `carry` on every turn. This
    one copies neither what the body leaves alone nor what it changes by `in_place` or `when`.
    """

    def turn(i: jax.Array, active: jax.Array, old: T) -> tuple[T, S]:
        changes: list[Any] = []
        token = _CHANGES.set(changes)
        try:
            new, numbers = body(i, old)
        finally:
            _CHANGES.reset(token)
        return (new if is_plain() else _if_active(active, new, old, changes)), numbers

    def summing(i: jax.Array, active: jax.Array, before: tuple[T, S]) -> tuple[T, S]:
        carry, numbers = traced(i, active, before[0])
        return carry, select(active, jax.tree.map(jnp.add, before[1], numbers), before[1])

    traced, zeros = _traced_once(turn, jnp.int32(0), jnp.bool_(True), carry)
    if is_plain():
        return jax.lax.fori_loop(
            np.int32(0), jnp.int32(count), lambda i, x: summing(i, jnp.bool_(True), x), (carry, zeros)
        )
    return _turns(count, summing, (carry, zeros), math.ceil(at_most) if _is_worth_fixing(at_most) else None)


def at_most_once(condition: jax.Array, body: Callable[[T], tuple[T, S]], carry: T) -> tuple[T, S]:
    """`body(carry)` if `condition`, else `carry` and zeros."""
    traced, zeros = _traced_once(body, carry)
    return when(condition, lambda old: traced(old[0]), (carry, zeros))


def _traced_once(body: Callable[..., Any], *arguments: Any) -> tuple[Callable[..., Any], Any]:
    """`body`, and zeros like its second result. Finding those does not cost a trace of its own."""
    traced = jax.jit(body, inline=True)
    return traced, jax.tree.map(jnp.zeros_like, traced.eval_shape(*arguments)[1])


def _if_active(active: jax.Array, new: T, old: T, changes: list[Any]) -> T:
    """`select(active, new, old)`, by way of the recorded `changes` where they lead from the one to the other."""
    changed = {(id(b), id(a)) for a, b in zip(*map(jax.tree.leaves, (new, old)), strict=True) if a is not b}
    guarded: dict[tuple[int, int], jax.Array] = {}
    for before, after, change in changes:
        if changed.intersection(keys := list(zip(map(id, before), map(id, after), strict=True))):
            guarded.update(zip(keys, change(active), strict=True))
    return jax.tree.map(
        lambda a, b: guarded[key] if (key := (id(b), id(a))) in guarded else select(active, a, b), new, old
    )


def in_place(change: Callable[[T, Any], T], value: T) -> T:
    """`change(value, True)`, a small change to a large value. `repeat` calls it with False for no change at all."""
    if (changes := _CHANGES.get()) is None:
        return change(value, True)
    traced, like = jax.make_jaxpr(change, return_shape=True)(value, True)  # now, as what it closes over may be rebound
    before = jax.tree.leaves(value)
    after = (redo := functools.partial(jaxpr_as_fun(traced), *before))(np.True_)
    changes.append((before, after, redo))
    return jax.tree.unflatten(jax.tree.structure(like), after)


def _is_worth_fixing(count: Any) -> bool:
    return isinstance(count, int | float) and count > 0.5 and tuned_for_accelerator()


def fixed_counts(holder: Any, names: Iterable[str]) -> tuple[tuple[str, float], ...]:
    """Of the fields that are an `at_most` of `repeat`, those that make a faster program when compiled in."""
    return tuple((name, getattr(holder, name)) for name in names if _is_worth_fixing(getattr(holder, name)))


def loop(count: jax.Array | int, body: Callable[[T], T], carry: T, unroll: int = 1) -> T:
    """Apply `body` `count` times. An accelerator takes most turns in blocks of known length, `unroll` at a launch.

    At 1, a GPU carries the small arrays `Packed`. At 0 the body has loops of its own, which would need them apart.
    """

    def turns(count: Any, body: Callable[[T], T], carry: T, unroll: int | None = None) -> T:
        return jax.lax.fori_loop(0, count, lambda _, now: body(now), carry, unroll=unroll)

    if unroll == 1 and tuned_for_gpu() and not isinstance(carry, Packed):
        return loop(count, lambda now: Packed.of(body(now.unpacked())), Packed.of(carry), unroll).unpacked()
    if not (unroll and tuned_for_accelerator()):
        return turns(count, body, carry)
    if isinstance(count, int):
        return turns(count, body, carry, unroll)
    body, block = jax.jit(body), _BLOCK * unroll  # traced once for both loops
    return turns(count % block, body, turns(count // block, lambda now: turns(block, body, now, unroll), carry))


def when(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`change(value)` if `condition`, else `value`. Unlike `lax.cond`, it still skips the work under `vmap`.

    Args:
        condition: A boolean scalar.
        change: A function that keeps the shapes and dtypes of `value`.
        value: Any pytree.

    Example:
        >>> int(jv.when(jnp.bool_(True), lambda x: x + 1, jnp.int32(1)))
        2
    """
    if is_plain():
        return jax.lax.cond(condition, change, lambda same: same, value)

    # A conditional alone would copy `value` when it does nothing, and out of a loop alone XLA would hoist the work.
    def once(i: jax.Array, active: jax.Array, old: T) -> T:
        return jax.lax.cond(i == 0, lambda: select(active, change(old), old), lambda: old)

    return in_place(lambda old, active: _turns(jnp.logical_and(condition, active), once, old), value)


def refresh(condition: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`when`, for a change so light that an accelerator makes it in any case."""
    if tuned_for_accelerator():
        return in_place(lambda old, active: select(jnp.logical_and(condition, active), change(old), old), value)
    return when(condition, change, value)


def unless_idle(is_needed: jax.Array, change: Callable[[T], T], value: T) -> T:
    """`refresh`, for a change that does nothing where it is not needed. An accelerator does not even ask."""
    return change(value) if tuned_for_accelerator() else when(is_needed, change, value)
