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

from jaxrl_value.envs.base import check_order
from jaxrl_value.envs.episodes import space_tree
from jaxrl_value.errors import InputError
from jaxrl_value.parts.observations import exactly
from jaxrl_value.parts.spaces import MASK, MASKS, Path, action_space, mask_paths, part_at, paths_of, place

_RUNNING = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_returns"}


class Adapter(gymnasium.Wrapper):
    """Numbers the actions from 0, copies each observation, and leaves only a flat action mask in the info.

    With `legacy_masks`, only an `action_mask` at the top of the observation or the info counts, as in format 1.
    """

    def __init__(self, env: gymnasium.Env, max_steps: int | None, legacy_masks: bool = False) -> None:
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
        self.has_float64 = any(space.dtype == np.float64 for space in spaces)
        self.mask_paths = [path for path in mask_paths(paths_of(tree)) if path == (MASK,) or not legacy_masks]
        self._mask_keys = (MASK,) * ((MASK,) not in self.mask_paths) + (MASKS,) * (not legacy_masks)
        method = env.get_wrapper_attr(MASKS) if env.has_wrapper_attr(MASKS) and not legacy_masks else None
        self._mask_method = method if callable(method) else None
        self._masked: bool | None = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise InputError("A Gymnasium environment's reset must return (obs, info).")
        return self._observation(result[0]), self._info(*result, False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(self._action(action))
        if type(reward) is not float:
            reward = _number(reward, terminated)
        return self._observation(obs), reward, terminated, truncated, self._info(obs, info, terminated)

    def _action(self, index: Any) -> Any:
        if not self.actions.shape:  # the usual case, which is worth its own microsecond
            return self._dtype.type(index + self.actions.starts[0])
        own = self.actions.value(index)
        return own if self.actions.keys else own.astype(self._dtype)

    def _observation(self, obs: Any) -> Any:
        return self._unflatten([_owned(obs, path, space) for path, space in self._parts])

    def _info(self, obs: Any, info: Mapping[str, Any], terminated: bool) -> dict[str, Any]:
        if self._masked is False and MASK not in info and MASKS not in info:
            return {}
        if terminated:  # no action follows
            return {MASK: np.ones(self.actions.n, bool)} if self._masked else {}
        masks = list(self._masks(obs, info))
        if self._masked is None:
            self._masked = bool(masks)
        if self._masked != bool(masks):
            raise InputError(f"The environment gives an {MASK} only at times. Give one on reset and on every step.")
        for source, mask in masks[1:]:
            if not np.array_equal(mask, masks[0][1]):
                raise InputError(f"The action masks of {masks[0][0]} and {source} differ. Give one, or equal ones.")
        return {MASK: masks[0][1]} if masks else {}

    def _masks(self, obs: Any, info: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
        """Each mask that the environment gives, after where it does."""
        for path in self.mask_paths:
            yield place(path), self.actions.mask(part_at(obs, path))
        for key in self._mask_keys:
            if info.get(key) is not None:
                yield f"info[{key!r}]", self.actions.mask(info[key], joined=key == MASKS)
        if self._mask_method:
            yield f"{MASKS}()", self.actions.mask(self._mask_method(), joined=True)


def _wrappers(env: gymnasium.Env) -> Iterator[gymnasium.Wrapper]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env


def _number(reward: Any, terminated: Any) -> float:
    try:
        number = np.asarray(reward).item()
        value = float(number)
    except (TypeError, ValueError):
        raise InputError(f"The environment's reward must be one number, not {reward!r}.") from None
    if type(number) is bool:
        check_order(np.bool_, np.asarray(terminated).dtype)
    return value


def _owned(obs: Any, path: Path, space: Any) -> np.ndarray:
    """A copy of one array of an observation, which must be as its space declares."""
    x = np.array(part_at(obs, path))
    if x.shape != space.shape:
        raise InputError(f"The environment's {place(path)} has shape {x.shape}, but its space declares {space.shape}.")
    return x if x.dtype == space.dtype else exactly(x, space.dtype, path)
