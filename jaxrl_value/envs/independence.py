"""Checking that the environments from a factory do not share their state."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.envs.episodes import MASK
from jaxrl_value.errors import InputError

_STEPS = 4
_ROUNDS = 10  # an environment that ignores its seed passes for a shared one at most once in 4¹⁰ times
_WAY_OUT = "The function must make a new environment, with a simulator of its own, each time it is called."


def check_distinct(envs: Sequence[Any]) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise InputError(f"The environment's function returned the same instance twice. {_WAY_OUT}")


def check_independent(first: Any, second: Any) -> None:
    """Refuse two adapted environments if using one changes what the other does."""
    for _ in range(_ROUNDS):
        alone = _trace(first, None)
        if _same(alone, _trace(first, second)) or not _same(alone, _trace(first, None)):
            return
    raise InputError(f"Two environments from this function share their state: stepping one moves the other. {_WAY_OUT}")


def _same(first: Any, second: Any) -> bool:
    a, b = jax.tree.leaves(first), jax.tree.leaves(second)
    return len(a) == len(b) and all(np.array_equal(x, y, equal_nan=True) for x, y in zip(a, b, strict=True))


def _trace(env: Any, other: Any) -> list[Any]:
    """The first steps of a seeded episode, with those of `other` in between."""
    with global_draws_undone():
        seen, disturbance = [], iter(()) if other is None else _episode(other, 1)
        for step in _episode(env, 0):
            seen.append(step)
            with global_draws_undone():
                next(disturbance, None)
        return seen


def _episode(env: Any, seed: int) -> Iterator[Any]:
    obs, info = env.reset(seed=seed)
    yield obs
    for _ in range(_STEPS):
        legal = np.flatnonzero(info.get(MASK, np.ones(env.action_space.n)))
        obs, reward, terminated, truncated, info = env.step(legal[-1] if legal.size else np.int64(0))
        yield obs, reward, terminated, truncated
        if terminated or truncated:
            return


@contextlib.contextmanager
def global_draws_undone() -> Iterator[None]:
    """To draw from NumPy's or Python's global generator is not to share a state."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
