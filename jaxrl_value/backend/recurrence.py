"""Unrolling a gated cell through time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import is_plain

Hidden = tuple[jax.Array, ...]
Cell = Callable[[Hidden, jax.Array, jax.Array], Hidden]


def unroll(cell: Cell, kernel: jax.Array, hidden: Hidden, driven: jax.Array, first: jax.Array) -> Hidden:
    """The states [time, batch, size] after each `cell(hidden, driven[t], hidden[0] @ kernel)`, from 0 where `first`."""
    if len(driven) == 1:  # acting needs no loop
        return tuple(x[None] for x in _step(cell, kernel, hidden, (driven[0], first[0]))[0])
    return _scan(cell, kernel, hidden, driven, first)[0] if is_plain() else _unroll(cell, kernel, hidden, driven, first)


def _cleared(hidden: Hidden, first: jax.Array) -> Hidden:
    return tuple(jnp.where(first[..., None], 0, x) for x in hidden)


def _step(cell: Cell, kernel: jax.Array, hidden: Hidden, given: tuple[jax.Array, jax.Array]) -> Any:
    hidden = _cleared(hidden, given[1])
    after = cell(hidden, given[0], recurrent := hidden[0] @ kernel)
    return after, (after, recurrent)


def _scan(
    cell: Cell, kernel: jax.Array, hidden: Hidden, driven: jax.Array, first: jax.Array
) -> tuple[Hidden, jax.Array]:
    return jax.lax.scan(functools.partial(_step, cell, kernel), hidden, (driven, first))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _unroll(cell: Cell, kernel: jax.Array, hidden: Hidden, driven: jax.Array, first: jax.Array) -> Hidden:
    return _scan(cell, kernel, hidden, driven, first)[0]


@_unroll.defjvp
def _unroll_jvp(cell: Cell, primals: Any, tangents: Any) -> tuple[Hidden, Hidden]:
    """The kernel's gradient is one product after the loop, where autodiff would add to it on every step."""
    (kernel, hidden, driven, first), (d_kernel, d_hidden, d_driven, _) = primals, tangents
    after, recurrent = _scan(cell, kernel, hidden, driven, first)
    before = _cleared(tuple(jnp.concatenate([a[None], b[:-1]]) for a, b in zip(hidden, after, strict=True)), first)

    def step(d_hidden: Hidden, given: Any) -> tuple[Hidden, Hidden]:
        at, first, d_driven, by_kernel = given
        d_hidden = _cleared(d_hidden, first)
        d_after = jax.checkpoint(lambda at, *d: jax.jvp(cell, at, d)[1], prevent_cse=False)(
            at, d_hidden, d_driven, d_hidden[0] @ kernel + by_kernel
        )
        return d_after, d_after

    return after, jax.lax.scan(step, d_hidden, ((before, driven, recurrent), first, d_driven, before[0] @ d_kernel))[1]
