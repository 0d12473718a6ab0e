"""Reductions and draws over a few options on the last axis: actions, outcomes or branches of the priority tree."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.devices import is_one_kernel, is_plain, tuned_for_gpu
from jaxrl_value.backend.fusion import stored

# Up to this many options, a reduction is written out option by option. XLA then fuses it with its neighbours and
# vectorizes it across the batch, which it does not do for a reduction over a short last axis.
_WRITTEN_OUT = 8


def _fold(pair: Callable[..., jax.Array], whole: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    if x.shape[-1] > _WRITTEN_OUT or is_plain():
        return whole(x, axis=-1)
    return functools.reduce(pair, [x[..., i] for i in range(x.shape[-1])])


def largest(x: jax.Array) -> jax.Array:
    """The maximum over the last axis."""
    return _fold(jnp.maximum, jnp.max, x)


def total(x: jax.Array) -> jax.Array:
    """The sum over the last axis."""
    return _fold(jnp.add, jnp.sum, x)


def thresholds(weights: jax.Array) -> jax.Array:
    """The weight that lies before each option on the last axis; infinite for an option of no weight."""
    options = weights.shape[-1]
    before: Any
    if options > (_WRITTEN_OUT if is_one_kernel() else 64) or is_plain():
        before = jnp.cumsum(jnp.roll(weights, 1, -1).at[..., 0].set(0), -1)
    elif options > _WRITTEN_OUT:
        before = jnp.matmul(weights, np.triu(np.ones((options, options), np.float32), 1), precision="highest")
    else:
        before = sum(jnp.where(np.arange(options) > i, weights[..., i, None], 0) for i in range(options))
    return jnp.where(weights > 0, before, jnp.inf)


def choose(limits: jax.Array, point: jax.Array) -> jax.Array:
    """The option whose stretch holds `point`, given their `thresholds`. Rounding never picks one of no weight."""
    return largest(jnp.where(stored(limits) <= point[..., None], np.arange(limits.shape[-1], dtype=np.int32), 0))


def draw(weights: jax.Array, point: jax.Array) -> jax.Array:
    """`choose(thresholds(weights), point)`, as a single pass over the options where that fuses into one kernel."""
    if not (is_one_kernel() or (tuned_for_gpu() and weights.shape[-1] <= _WRITTEN_OUT)):
        return choose(thresholds(weights), point)
    if weights.shape[-1] > _WRITTEN_OUT:
        weights = stored(weights)

    def one(option: Any, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        weight = jax.lax.dynamic_index_in_dim(weights, option, -1, False, allow_negative_indices=False)
        return jnp.where((weight > 0) & (carry[1] <= point), option, carry[0]), carry[1] + weight

    first, options = (jnp.zeros(point.shape, np.int32), jnp.zeros_like(weights[..., 0])), weights.shape[-1]
    if options > _WRITTEN_OUT:
        return jax.lax.fori_loop(np.int32(0), np.int32(options), one, first)[0]
    return functools.reduce(lambda carry, option: one(option, carry), np.arange(options, dtype=np.int32), first)[0]
