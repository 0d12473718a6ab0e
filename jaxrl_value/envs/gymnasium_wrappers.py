"""What stands between a user's Gymnasium environment and the library. Importing this loads Gymnasium."""

import contextlib
import copy
import functools
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from jaxrl_value.envs.base import check_order
from jaxrl_value.envs.episodes import space_tree
from jaxrl_value.errors import InputError
from jaxrl_value.parts.observations import exactly
from jaxrl_value.parts.spaces import MASK, MASKS, Path, action_space, mask_paths, part_at, paths_of, place

_RUNNING = {"NormalizeObservation": "normalize_observations", "NormalizeReward": "normalize_returns"}
_FINAL = "final_obs", "final_observation", "terminal_observation"
_TRIES = 64  # that tell a wrapper which renumbers actions from one which replaces them by chance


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
        self.wide = [
            isinstance(space, gymnasium.spaces.Box) and not np.can_cast(space.low.dtype, np.float32) for space in spaces
        ]  # whether each array can hold what float32 cannot
        self.mask_paths = [path for path in mask_paths(paths_of(tree)) if path == (MASK,) or not legacy_masks]
        self._mask_keys = (MASK,) * ((MASK,) not in self.mask_paths) + (MASKS,) * (not legacy_masks)
        self._mask_attribute = False  # known after a reset, which may be what sets it
        self._legacy_masks = legacy_masks
        self._masked: bool | None = None
        self.joined_masks = False  # known after a reset
        self._watches: list[_MaskWatch] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise InputError("A Gymnasium environment's reset must return (obs, info).")
        return self._observation(result[0]), self._info(*result, False)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        for watch in self._watches:
            watch.chosen = action
        obs, reward, terminated, truncated, info = self.env.step(self._action(action))
        if terminated and info.get("TimeLimit.truncated"):  # Gym's way to say that `done` is only a time limit
            terminated, truncated = False, True
        if truncated and not terminated:
            obs, info = self._successor(obs, info)
        if type(reward) is not float:
            reward = _number(reward, terminated)
        return self._observation(obs), reward, terminated, truncated, self._info(obs, info, terminated)

    def _successor(self, obs: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The observation and info at a truncation, where an environment that resets itself gives a new episode's."""
        key = next((key for key in _FINAL if info.get(key) is not None), None)
        if key is None or data_equivalence(info[key], obs, exact=True):
            return obs, info
        final = info.get("final_info") or {}
        if any(
            isinstance(wrapper, gymnasium.ObservationWrapper)
            or wrapper.observation_space != wrapper.env.observation_space
            for wrapper in _wrappers(self.env)
        ):
            problem = "a wrapper changes the observations and may not change that one"
        elif self._masked and (self._mask_attribute or not any(self._masks(info[key], final))):
            problem = "its action mask is the next episode's"
        else:
            return info[key], final
        raise InputError(
            f"The environment resets itself in step and gives the last observation in info[{key!r}], but {problem}. "
            "Return that observation from step, and leave the reset to the library."
        )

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
            self._watches = list(_MaskWatch.all_of(self)) if masks else []
        if self._masked != bool(masks):
            raise InputError(f"The environment gives an {MASK} only at times. Give one on reset and on every step.")
        for source, mask in masks[1:]:
            if not np.array_equal(mask, masks[0][1]):
                raise InputError(f"The action masks of {masks[0][0]} and {source} differ. Give one, or equal ones.")
        for watch in self._watches:
            watch.shown = masks[0][1]
        return {MASK: masks[0][1]} if masks else {}

    def _masks(self, obs: Any, info: Mapping[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
        """Each mask that the environment gives, after where it does."""
        for path in self.mask_paths:
            yield place(path), self._read(part_at(obs, path), path[-1])
        for key in self._mask_keys:
            if info.get(key) is not None:
                yield f"info[{key!r}]", self._read(info[key], key)
        if self._masked is None and not self._legacy_masks and self.env.has_wrapper_attr(MASKS):
            self._mask_attribute = self.env.get_wrapper_attr(MASKS) is not None
        if self._mask_attribute:
            mask = self.env.get_wrapper_attr(MASKS)
            yield f"{MASKS}()", self._read(mask() if callable(mask) else mask, MASKS)

    def _read(self, mask: Any, name: str | int) -> np.ndarray:
        """Under sb3-contrib's name, a flat mask is the choices' masks end to end."""
        self.joined_masks |= name == MASKS
        return self.actions.mask(mask, joined=name == MASKS)


class _MaskWatch:
    """Refuses a mask that passes unchanged through an action wrapper, once that turns a legal action illegal."""

    def __init__(self, outer: Adapter, wrappers: list[Any]) -> None:
        self.outer, self.wrappers = outer, wrappers
        below = wrappers[-1].env
        self.inner, self._reset, self._step = Adapter(below, None), below.reset, below.step
        self.chosen: Any = None  # the agent's action, until it arrives
        self.shown: Any = None  # the mask that the agent was given
        self.mask: Any = None  # the mask below the wrapper
        below.reset, below.step = self.reset, self.step

    @classmethod
    def all_of(cls, outer: Adapter) -> Iterator["_MaskWatch"]:
        found = [wrapper for wrapper in _wrappers(outer.env) if isinstance(wrapper, gymnasium.ActionWrapper)]
        found = [wrapper for wrapper in found if not isinstance(wrapper, gymnasium.wrappers.StickyAction)]
        for depth in range(len(found)):
            with contextlib.suppress(InputError):  # actions that are not discrete have no mask
                yield cls(outer, found[: depth + 1])

    def reset(self, **options: Any) -> Any:
        return self._noted(self._reset(**options))

    def step(self, action: Any) -> Any:
        chosen, self.chosen = self.chosen, None
        if chosen is not None and np.array_equal(self.shown, self.mask) and self.shown[chosen]:
            barred = not self.shown[self._index(action)]
            if barred and all(self._index(self._sent(chosen)) == self._index(action) for _ in range(_TRIES)):
                raise InputError(
                    f"The action mask comes from below {type(self.wrappers[-1]).__name__}, which turns the legal "
                    f"action {self.outer._action(chosen)} into the illegal {action}. Have the wrapper give the mask "
                    "for its own actions."
                )
        return self._noted(self._step(action))

    def _noted(self, result: Any) -> Any:
        self.mask = None
        with contextlib.suppress(InputError):
            self.mask = next((mask for _, mask in self.inner._masks(result[0], result[-1])), None)
        return result

    def _sent(self, chosen: Any) -> Any:
        action = self.outer._action(chosen)
        for wrapper in self.wrappers:
            action = copy.copy(wrapper).action(action)
        return action

    def _index(self, action: Any) -> int:
        actions = self.inner.actions
        entries = [action[key] for key in actions.keys] if actions.keys else action
        return int(actions.index(actions.clip(np.asarray(entries, int).reshape(actions.shape))))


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
    try:
        x = np.array(part_at(obs, path))
        if x.dtype.kind in "OSU":
            x = np.array([number + 0 for number in x.flat]).reshape(x.shape)
    except (LookupError, AttributeError, TypeError, ValueError):
        raise InputError(
            f"The environment gave {obs!r:.200}, which has no numbers for its {place(path)}. Every observation must "
            "fit the space, also that of a step that terminates."
        ) from None
    if x.shape != space.shape:
        raise InputError(f"The environment's {place(path)} has shape {x.shape}, but its space declares {space.shape}.")
    return x if x.dtype == space.dtype else exactly(x, space.dtype, path)
