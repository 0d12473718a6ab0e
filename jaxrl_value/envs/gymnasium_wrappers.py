"""What stands between a user's Gymnasium environment and the library. Importing this loads Gymnasium."""

import copy
import functools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np

from jaxrl_value.envs.episodes import MASK, space_tree
from jaxrl_value.errors import InputError
from jaxrl_value.parts.observations import exactly
from jaxrl_value.parts.spaces import Path, action_space, part_at, paths_of, place

_RUNNING = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_returns"}


class Adapter(gymnasium.Wrapper):
    """Numbers the actions from 0, copies each observation, and leaves only a flat action mask in the info."""

    def __init__(self, env: gymnasium.Env, max_steps: int | None) -> None:
        super().__init__(env)
        for wrapper in _wrappers(env):
            if isinstance(wrapper, gymnasium.wrappers.TimeLimit) and max_steps is not None:
                wrapper._max_episode_steps = sys.maxsize  # ours takes its place
            if isinstance(wrapper, gymnasium.wrappers.FrameStackObservation):  # it keeps the arrays that it is given
                wrapper.env = gymnasium.wrappers.TransformObservation(wrapper.env, copy.deepcopy, None)
            if isinstance(wrapper, gymnasium.wrappers.Autoreset):
                raise InputError("Leave out the Autoreset wrapper: the library resets environments itself.")
            if (instead := _RUNNING.get(type(wrapper).__name__)) and getattr(wrapper, "update_running_mean", False):
                raise InputError(
                    f"Leave out {type(wrapper).__name__}: each copy of the environment would keep statistics of its "
                    f"own, which scores and saved policies lack. The agent's {instead} does its job."
                )
        self.actions = action_space(env.action_space)
        self.action_space = gymnasium.spaces.Discrete(self.actions.n)
        self._dtype: Any = env.action_space.dtype
        tree = space_tree(env.observation_space)
        spaces, structure = jax.tree.flatten(tree)
        self._unflatten = (
            operator.itemgetter(0) if spaces[0] is tree else functools.partial(jax.tree.unflatten, structure)
        )
        self._parts = list(zip(paths_of(tree), spaces, strict=True))
        self.mask_in_obs = isinstance(tree, dict) and MASK in tree
        self._masked: bool | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise InputError("A Gymnasium environment's reset must return (obs, info).")
        return self._observation(result[0]), self._info(*result, False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self._action(action))
        return self._observation(obs), _number(reward), terminated, truncated, self._info(obs, info, terminated)

    def _action(self, index: Any) -> Any:
        if not self.actions.shape:  # the usual case, which is worth its own microsecond
            return self._dtype.type(index + self.actions.starts[0])
        own = self.actions.value(index)
        return own if self.actions.keys else own.astype(self._dtype)

    def _observation(self, obs: Any) -> Any:
        return self._unflatten([_owned(obs, path, space) for path, space in self._parts])

    def _info(self, obs: Any, info: Mapping[str, Any], terminated: bool) -> dict[str, Any]:
        mask = obs[MASK] if self.mask_in_obs else info.get(MASK)
        if self._masked is None:
            self._masked = mask is not None
        if terminated:  # no action follows
            return {MASK: np.ones(self.actions.n, bool)} if self._masked else {}
        if self._masked != (mask is not None):
            raise InputError(f"The environment gives an {MASK} only at times. Give one on reset and on every step.")
        return {MASK: self.actions.mask(mask)} if self._masked else {}


def _wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _number(reward: Any) -> float:
    try:
        return reward if type(reward) is float else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(f"The environment's reward must be one number, not {reward!r}.") from None


def _owned(obs: Any, path: Path, space: Any) -> np.ndarray:
    """A copy of one array of an observation, which must be as its space declares."""
    x = np.array(part_at(obs, path))
    if x.shape != space.shape:
        raise InputError(f"The environment's {place(path)} has shape {x.shape}, but its space declares {space.shape}.")
    return x if x.dtype == space.dtype else exactly(x, space.dtype, path)
