"""The quantile fractions that IQN's network takes as inputs, and the cosines through which it sees them."""

from typing import Any

import numpy as np

from jaxrl_value.backend.arithmetic import cos_pi

COSINES = 64


def grid(count: int) -> np.ndarray:
    """Evenly spaced fractions for taking a mean."""
    return (np.arange(count, dtype=np.float32) + 0.5) / count


def is_grid(fractions: Any) -> bool:
    """Whether only the mean over these fractions is wanted. Levels that are drawn are JAX arrays."""
    return isinstance(fractions, np.ndarray)


def cosines(fractions: Any) -> Any:
    """cos(π i τ) for each fraction τ, [fractions, COSINES]."""
    turns = fractions[:, None] * np.arange(COSINES, dtype=np.float32)
    return np.cos(np.pi * turns) if is_grid(fractions) else cos_pi(turns)
