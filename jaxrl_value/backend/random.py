"""Random draws from a cheap hash. The plain forms are those of `jax.random`."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.devices import is_plain
from jaxrl_value.backend.fusion import stored


def _mix(x: jax.Array) -> jax.Array:
    """A bijection of 32-bit words in which each input bit flips half of the output (Wellons' lowbias32 constants)."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random uint32 words, by hashing a counter with the key: a fraction of the cost of `jax.random.bits`."""
    if is_plain():
        return jax.random.bits(key, shape, jnp.uint32)
    data = jax.random.key_data(key)
    seed = functools.reduce(lambda state, i: _mix(state + data[i]), range(len(data)), jnp.uint32(0x9E3779B9))
    return _mix(_mix(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) ^ seed) + _mix(seed ^ data[0]))


def key_of(high: jax.Array, low: jax.Array) -> jax.Array:
    """The key of two words. Any two keys give independent draws, even if they merely count up."""
    return jax.random.wrap_key_data(jnp.stack([high, low], -1), impl="threefry2x32")


def split(key: jax.Array, count: int = 2) -> jax.Array:
    """`count` new keys, at a fraction of the cost of `jax.random.split`, which on the CPU is a loop of its own."""
    return jax.random.split(key, count) if is_plain() else key_of(*stored(words(key, (2, count))))


def fold_in(key: jax.Array, number: jax.typing.ArrayLike) -> jax.Array:
    """A new key for each `number`."""
    if is_plain():
        return jax.random.fold_in(key, number)
    high, low = words(key, (2,))
    return key_of(high, low + jnp.asarray(number, jnp.uint32))


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random multiples of 2⁻²⁴ in [0, 1)."""
    if is_plain():
        return jax.random.uniform(key, shape, jnp.float32)
    return (words(key, shape) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24


def normal(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Draws from the standard normal distribution."""
    if is_plain():
        return jax.random.normal(key, shape, jnp.float32)
    return math.sqrt(2) * jax.lax.erf_inv(2 * uniform(key, shape) - 1 + 2.0**-24)


def below(key: jax.Array, shape: tuple[int, ...], limit: jax.Array | int) -> jax.Array:
    """Random integers in [0, limit)."""
    if is_plain():
        return jax.random.randint(key, shape, 0, limit, jnp.int32)
    return (words(key, shape) % jnp.asarray(limit, jnp.uint32)).astype(jnp.int32)


def shuffled(key: jax.Array, size: int) -> jax.Array:
    """The numbers below `size` in a random order.

    A sort is slow on the CPU, so where they can be, they are laid out in a rectangle whose rows and columns are
    rotated in turn, each by its own random amount.
    """
    width = max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
    if width < 8 or is_plain():
        return jax.random.permutation(key, jnp.arange(size, dtype=jnp.int32))
    height = size // width
    row, column = np.divmod(np.arange(size, dtype=np.int32), np.int32(width))
    down, across = split(key)
    for by_column, by_row in zip(below(down, (3, width), height), below(across, (3, height), width), strict=True):
        row = stored((row + stored(by_column)[column]) % height)
        column = stored((column + stored(by_row)[row]) % width)
    return jnp.asarray(row * width + column)
