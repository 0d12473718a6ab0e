"""Short seeded episodes of an adapted Gymnasium environment, by which `make_env` checks it."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxrl_value.errors import InputError, NoEffect
from jaxrl_value.parts.spaces import MASK, paths_of, place

STEPS, EPISODES = 4, 16
_LONGEST = 10_000  # steps of an episode that is played to its end
_LARGE = 2**24  # from here on, float32 skips whole numbers


def episode(env: Any, seed: int, steps: int = STEPS, play: int | None = None) -> Iterator[tuple[Any, ...]]:
    """What the reset and each step give, the observation first. Actions are the last legal, or drawn from `play`."""
    obs, info = env.reset(seed=seed)
    yield (obs,)
    draws = None if play is None else random.Random(play)
    for _ in range(steps):
        legal = list(np.flatnonzero(info.get(MASK, np.ones(env.action_space.n)))) or [np.int64(0)]
        obs, reward, terminated, truncated, info = env.step(draws.choice(legal) if draws else legal[-1])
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


@global_draws_undone()
def check_limit(env: Any, max_steps: int | None) -> None:
    """Refuse a limit that is never reached because the environment's own code cuts episodes sooner, as in MiniGrid."""
    own = getattr(env.unwrapped, "max_steps", None)
    if max_steps is None or not isinstance(own, int | np.integer) or not 0 < own < min(max_steps, _LONGEST):
        return
    for seed in range(STEPS):
        steps = list(episode(env, seed, int(own), seed))
        if len(steps) > own and any(steps[-1][2:]):
            raise NoEffect("max_steps", f"above the environment's own, {own}. Make it with a higher one, in a function")


@global_draws_undone()
def check_precision(env: Any) -> None:
    """Refuse large entries, such as time stamps, of whose values float32 merges half or more."""
    if jax.dtypes.canonicalize_dtype(np.float64) == np.float64 or not any(env.wide):
        return
    first = env.reset(seed=0)[0]
    large = [wide & (np.abs(x) >= _LARGE) for wide, x in zip(env.wide, jax.tree.leaves(first), strict=True)]
    if not any(map(np.any, large)):
        return
    seen = [jax.tree.leaves(step[0]) for seed in range(EPISODES) for step in episode(env, seed, play=seed)]
    for path, chosen, arrays in zip(paths_of(first), large, zip(*seen, strict=True), strict=True):
        for entry in np.stack(arrays)[:, chosen].T:
            values = np.unique(entry.round(3))  # finer differences may be rounding errors
            if 2 * len(np.unique(values.astype(np.float32))) <= len(values):
                raise InputError(
                    f"The environment's {place(path)} takes {values.dtype} values from {values[0]} to {values[-1]}, "
                    "which agents cannot tell apart in float32. Subtract an offset, or declare float32 if they do not "
                    "matter."
                )
