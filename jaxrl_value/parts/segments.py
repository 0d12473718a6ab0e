"""Sums by segment, in the form that is fast on each platform."""

import jax
import jax.numpy as jnp

from jaxrl_value.parts.control import VALID, stored
from jaxrl_value.parts.devices import on_cpu

_SLOTS = 2**16


def sum_and_count(values: jax.Array, segment: jax.Array, segments: int) -> tuple[jax.Array, jax.Array]:
    """For each of the `segments`, the sum of its values and how many they are."""
    if on_cpu():  # one pass adds both
        pairs = jax.lax.complex(stored(values), jnp.ones_like(values))
        sums = jnp.zeros(segments, jnp.complex64).at[segment].add(pairs, **VALID)
        return sums.real, sums.imag
    # Additions to one address wait for each other, so they are spread over copies of it.
    lanes = max(1, min(_SLOTS // segments, len(values) // 64))
    lane = jnp.arange(len(values), dtype=jnp.int32) % lanes
    pairs = jnp.stack([values, jnp.ones_like(values)], -1)
    sums = jnp.zeros((lanes, segments, 2), values.dtype).at[lane, segment].add(pairs, **VALID).sum(0)
    return sums[:, 0], sums[:, 1]
