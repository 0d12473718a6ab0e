"""Reading a Gymnasium vector env: its spaces, its masks, and the true successor at a reset."""

from typing import Any

import jax
import numpy as np

from jaxrl_value.envs.base import Outcome, View
from jaxrl_value.errors import InputError
from jaxrl_value.parts.transition import PyTree, Spec

_MASK = "action_mask"


def spec_of(envs: Any, **options: Any) -> Spec:
    from gymnasium import spaces

    actions, states = envs.single_action_space, envs.single_observation_space
    if not isinstance(actions, spaces.Discrete):
        raise InputError(f"Its actions are {actions}; value-based agents need discrete, not continuous, ones.")
    obs, info = envs.reset(seed=0)
    if isinstance(states, spaces.Discrete):
        example, options["num_states"] = np.int32(0), int(states.n)
    else:
        example = jax.tree.map(lambda x: x[0], _reader(states)(obs))
    return Spec.of(example, int(actions.n), masked=_MASK in _holder(obs, info), **options)


def _holder(obs: Any, info: dict[str, Any]) -> dict[str, Any]:
    """Where a mask would be."""
    return obs if isinstance(obs, dict) and _MASK in obs else info


def _reader(space: Any) -> Any:
    """A function from a batch of observations to arrays for a network. A category in a dict or tuple is one-hot."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        named = {name: _reader(part) for name, part in space.items()}
        return lambda obs: {name: read(obs[name]) for name, read in named.items()}
    if isinstance(space, spaces.Tuple):
        readers = [_reader(part) for part in space]
        return lambda obs: tuple(read(x) for read, x in zip(readers, obs, strict=True))
    if isinstance(space, spaces.Discrete):
        return lambda obs: np.asarray(obs)[..., None] == int(space.start) + np.arange(int(space.n))
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"Observations of the kind {type(space).__name__} are not arrays of a fixed size.")
    dtype = bool if isinstance(space, spaces.MultiBinary) else jax.dtypes.canonicalize_dtype(space.dtype)
    return lambda obs: np.asarray(obs, dtype)


class Episodes:
    """The running episodes of a vector env. `view` is where they stand now."""

    def __init__(self, envs: Any, spec: Spec, seed: int) -> None:
        self._envs, self._masked, space = envs, spec.masked, envs.single_observation_space
        self._read = _reader(space) if spec.num_states is None else lambda obs: np.int32(obs - space.start)
        self._first_action = int(envs.single_action_space.start)
        self.view = self._view(*envs.reset(seed=seed))

    def _view(self, obs: PyTree, info: dict[str, Any]) -> Any:
        return View(self._read(obs), np.array(_holder(obs, info)[_MASK], bool) if self._masked else None, None)  # type: ignore[arg-type]

    def step(self, action: np.ndarray) -> Outcome:
        """Step every env. The outcome holds the true successors, and `view` moves on to any new episodes."""
        obs, reward, terminated, truncated, info = self._envs.step(action + self._first_action)
        self.view = successor = self._view(obs, info)
        if "final_obs" in info:
            done, finals = terminated | truncated, jax.tree.map(np.copy, obs)
            for i in np.flatnonzero(done).tolist():
                _put(finals, i, info["final_obs"][i])
            final = self._view(finals, info | info.get("final_info", {}))
            successor = final._replace(
                mask=np.where(done[:, None], final.mask, successor.mask) if self._masked else None
            )
        return Outcome(successor, reward, terminated, truncated)


def _put(batch: Any, row: int, one: Any) -> None:
    if isinstance(batch, dict | tuple):
        for part in batch if isinstance(batch, dict) else range(len(batch)):
            _put(batch[part], row, one[part])
    else:
        batch[row] = one
