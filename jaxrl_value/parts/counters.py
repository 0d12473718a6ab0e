"""Counters that stay exact past 2³² without JAX's 64-bit mode."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct


class Count(struct.PyTreeNode):
    """A 64-bit count in two words. `int(count)` is exact; `count.value` is a float32 for use in a trace."""

    low: jax.Array
    high: jax.Array

    @classmethod
    def of(cls, n: int = 0) -> "Count":
        return cls(jnp.uint32(n % 2**32), jnp.uint32(n // 2**32))

    def __add__(self, n: Any) -> "Count":
        low = self.low + jnp.asarray(n, jnp.uint32)
        return Count(low, self.high + (low < self.low))

    def __sub__(self, earlier: "Count") -> "Count":
        return Count(self.low - earlier.low, self.high - earlier.high - (self.low < earlier.low))

    def __int__(self) -> int:
        return int(self.high) * 2**32 + int(self.low)

    @property
    def value(self) -> jax.Array:
        return self.high.astype(jnp.float32) * 2.0**32 + self.low.astype(jnp.float32)


class Clock(struct.PyTreeNode):
    """A run's environment steps and finished episodes, summed over its envs.

    Args:
        steps: A count; `int(clock.steps)` is exact.
        episodes: Likewise.

    Example:
        >>> int(jv.Clock.start().tick(done=jnp.zeros(8, bool)).steps)
        8
    """

    steps: Count
    episodes: Count

    @classmethod
    def start(cls) -> "Clock":
        return cls(Count.of(), Count.of())

    def tick(self, done: jax.Array) -> "Clock":
        return Clock(self.steps + done.size, self.episodes + done.sum(dtype=jnp.uint32))
