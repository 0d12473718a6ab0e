"""Reading a Gymnasium vector env: its observations, its masks, and the true successor at a reset."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.envs.base import Outcome, TimeStep
from jaxrl_value.errors import InputError
from jaxrl_value.parts.observations import exactly
from jaxrl_value.parts.spaces import MASK, discrete_space, part_at, paths_of, place
from jaxrl_value.parts.transition import Spec


def space_tree(space: Any) -> PyTree:
    """An observation space as dicts and tuples of the spaces of its arrays."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {name: space_tree(part) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(space_tree, space))
    if not isinstance(space, spaces.Discrete | spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"Observations of the kind {type(space).__name__} are not arrays of a fixed size.")
    return space


def spec_of(envs: Any, **options: Any) -> Spec:
    from gymnasium import spaces

    tree = space_tree(envs.single_observation_space)
    (parts, structure), paths = jax.tree.flatten(tree), paths_of(tree)
    discrete = tuple(map(discrete_space, parts))

    def example(space: Any) -> np.ndarray:
        if isinstance(space, spaces.Discrete):
            return np.zeros(int(space.n), bool) if paths[0] else np.zeros((), np.int32)
        return np.zeros(space.shape, bool if isinstance(space, spaces.MultiBinary) else space.dtype)

    states, masked = int(tree.n) if isinstance(tree, spaces.Discrete) else None, MASK in envs.reset(seed=0)[1]
    obs = jax.tree.unflatten(structure, list(map(example, parts)))
    spec = Spec.of(obs, envs.single_action_space.n, states, masked, in_range=True, **options)
    return spec.with_spaces(discrete=discrete)


class Episodes:
    """The running episodes of a vector env. `timestep` is where they stand now."""

    def __init__(self, envs: Any, spec: Spec, seed: int, lives: bool = False) -> None:
        self._envs, self._spec = envs, spec
        self._parts = list(zip(spec.spaces.paths, spec.spaces.discrete, (x.dtype for x in spec.leaves), strict=True))
        self._counts_lives = lives
        self.reset(seed)

    def reset(self, seed: int) -> None:
        obs, info = self._envs.reset(seed=seed)
        self.timestep = self._timestep(self._arrays(obs), info)
        self._lives = np.array(info["lives"]) if self._counts_lives else None

    def step(self, action: np.ndarray) -> Outcome:
        """Step every env. The outcome holds the true successors, and `timestep` moves on to any new episodes."""
        obs, reward, terminated, truncated, info = self._envs.step(action)
        self.timestep = successor = self._timestep(self._arrays(obs), info)
        if "final_obs" in info:
            successor = self._final(obs, info, terminated, terminated | truncated)
        life_lost = None
        if self._lives is not None:
            life_lost, self._lives = (info["lives"] < self._lives) & ~terminated & ~truncated, np.array(info["lives"])
        return Outcome(successor, reward, terminated, truncated, life_lost)

    def _arrays(self, obs: PyTree) -> list[np.ndarray]:
        """Copies, since a vector env writes over its own."""
        return [np.array(part_at(obs, path)) for path, _, _ in self._parts]

    def _final(self, obs: PyTree, info: dict[str, Any], terminated: np.ndarray, done: np.ndarray) -> TimeStep:
        arrays = self._arrays(obs)
        for x, (path, space, _) in zip(arrays, self._parts, strict=True):
            for i in np.flatnonzero(done).tolist():
                last = part_at(info["final_obs"][i], path)
                x[i] = (
                    space.clip(last) if space and terminated[i] else last
                )  # what follows a termination may be no state
        if not self._spec.masked:
            return self._timestep(arrays, {})
        return self._timestep(arrays, {MASK: np.where(done[:, None], info["final_info"][MASK], info[MASK])})

    def _timestep(self, arrays: list[np.ndarray], info: Mapping[str, Any]) -> TimeStep:
        leaves = []
        for x, (path, space, dtype) in zip(arrays, self._parts, strict=True):
            if space:
                space.check(x, f"The environment's {place(path)}")
                x = space.encode(x, one_hot=bool(path))
            leaves.append(x if x.dtype == dtype else exactly(x, dtype, path))
        return TimeStep(self._spec.structure.unflatten(leaves), info[MASK] if self._spec.masked else None, None)
