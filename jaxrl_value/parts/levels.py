"""The quantile levels that IQN's network takes as inputs, and the cosines through which it sees them."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

COSINES = 64


def grid(count: int) -> np.ndarray:
    """Evenly spaced levels for taking a mean."""
    return (np.arange(count, dtype=np.float32) + 0.5) / count


def is_grid(levels: Any) -> bool:
    """Whether only the mean over these levels is wanted. Levels that are drawn are JAX arrays."""
    return isinstance(levels, np.ndarray)


def cosines(levels: Any) -> Any:
    """cos(π i τ) for each level τ, [levels, COSINES]. XLA's own cosine would take a tenth of a small update's time."""
    turns = levels[:, None] * np.arange(COSINES, dtype=np.float32)
    if is_grid(levels):
        return np.cos(np.pi * turns)
    x = np.pi * (0.5 - jnp.abs(turns - 2 * jnp.round(turns / 2)))  # in ±π/2, where sin x is the cosine wanted
    series: Any = 0.0
    for power in 11, 9, 7, 5, 3, 1:
        series = 1 / math.factorial(power) - x * x * series
    return x * series
