"""Cheap random choices among a few options: of an action, an outcome or a branch of the priority tree."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.parts.control import stored

# Up to this many options, a reduction is written out option by option. XLA then fuses it with its neighbours and
# vectorizes it across the batch, which it does not do for a reduction over a short last axis.
_WRITTEN_OUT = 8


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which each input bit flips half of the output (Wellons' lowbias32 constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random uint32 words, by hashing a counter with the key: a fraction of the cost of `jax.random.bits`."""
    data = jax.random.key_data(key)
    seed = functools.reduce(lambda state, i: _mix(state + data[i]), range(len(data)), jnp.uint32(0x9E3779B9))
    return _mix(_mix(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) ^ seed) + _mix(seed ^ data[0]))


def key_of(high: jax.Array, low: jax.Array) -> jax.Array:
    """The key of two words. Any two keys give independent draws, even if they merely count up."""
    return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl="threefry2x32")


def split(key: jax.Array, count: int = 2) -> jax.Array:
    """`count` new keys, at a fraction of the cost of `jax.random.split`, which on the CPU is a loop of its own."""
    return key_of(*stored(words(key, (2, count))))


def fold_in(key: jax.Array, number: jax.Array | int) -> jax.Array:
    """A new key for each `number`."""
    high, low = words(key, (2,))
    return key_of(high, low + jnp.asarray(number, jnp.uint32))


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random multiples of 2⁻²⁴ in [0, 1)."""
    return (words(key, shape) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array | int) -> jax.Array:
    """Random integers in [0, limit)."""
    return (words(key, shape) % jnp.asarray(limit, jnp.uint32)).astype(jnp.int32)


def _fold(pair: Callable[..., jax.Array], whole: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    if x.shape[-1] > _WRITTEN_OUT:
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
    if options <= _WRITTEN_OUT:
        before = sum(jnp.where(np.arange(options) > i, weights[..., i, None], 0) for i in range(options))
    elif options <= 64:
        before = jnp.matmul(weights, np.triu(np.ones((options, options), np.float32), 1), precision="highest")
    else:
        before = jnp.cumsum(jnp.roll(weights, 1, -1).at[..., 0].set(0), -1)
    return jnp.where(weights > 0, before, jnp.inf)


def choose(limits: jax.Array, point: jax.Array) -> jax.Array:
    """The option whose stretch holds `point`, given their `thresholds`. Rounding never picks one of no weight."""
    return largest(jnp.where(stored(limits) <= point[..., None], np.arange(limits.shape[-1], dtype=np.int32), 0))


def shuffled(key: jax.Array, size: int) -> jax.Array:
    """The numbers below `size` in a random order.

    A sort is slow on the CPU, so where they can be, they are laid out in a rectangle whose rows and columns are
    rotated in turn, each by its own random amount.
    """
    width = max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
    if width < 8:
        return jax.random.permutation(key, jnp.arange(size, dtype=jnp.int32))
    height = size // width
    row, column = np.divmod(np.arange(size, dtype=np.int32), np.int32(width))
    down, across = split(key)
    for by_column, by_row in zip(below(down, (3, width), height), below(across, (3, height), width), strict=True):
        row = stored((row + stored(by_column)[column]) % height)
        column = stored((column + stored(by_row)[row]) % width)
    return jnp.asarray(row * width + column)
