"""Gymnasium environments, which run in Python on the host."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct

from jaxrl_value.envs.base import Env, Outcome, View
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.transition import PyTree, Spec


class HostEnv(Env, kw_only=True):
    """`vector(n)` makes a Gymnasium vector env that resets within the step and reports info["final_obs"]."""

    vector: Callable[[int], Any] = struct.field(pytree_node=False)
    on_host: ClassVar[bool] = True

    @classmethod
    def of(cls, vector: Callable[[int], Any], **options: Any) -> "HostEnv":
        from gymnasium import spaces

        envs = vector(1)
        try:
            actions, states = envs.single_action_space, envs.single_observation_space
            if not isinstance(actions, spaces.Discrete):
                raise InputError(f"Its actions are {actions}; value-based agents need discrete, not continuous, ones.")
            obs, info = envs.reset(seed=0)
        finally:
            envs.close()
        if isinstance(states, spaces.Discrete):
            example, options["num_states"] = np.int32(0), int(states.n)
        else:
            example = jax.tree.map(lambda x: x[0], _readable(states, obs))
        masked = "action_mask" in info or (isinstance(obs, dict) and "action_mask" in obs)
        return cls(spec=Spec.of(example, int(actions.n), masked=masked, **options), vector=vector)

    def reset(self, key: jax.Array, num_envs: int) -> View:
        raise InputError(
            f"{self.name} runs on the host, outside jit. Use jv.train, or your own loop over the agent's "
            "init, act and update."
        )


def _readable(space: Any, obs: Any) -> PyTree:
    """A batch of observations as arrays that a network can read: a category inside a dict or tuple is one-hot."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {name: _readable(part, obs[name]) for name, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_readable(part, x) for part, x in zip(space, obs, strict=True))
    if isinstance(space, spaces.Discrete):
        return np.asarray(obs)[..., None] == space.start + np.arange(space.n)
    if not isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        raise InputError(f"Observations of the kind {type(space).__name__} are not arrays of a fixed size.")
    return np.asarray(obs, bool if isinstance(space, spaces.MultiBinary) else None)


class Episodes:
    """Running episodes of a `HostEnv`. `view` is where they stand now."""

    def __init__(self, env: HostEnv, num_envs: int, seed: int) -> None:
        self.spec, self.envs = env.spec, env.vector(num_envs)
        self.view = self._view(*self.envs.reset(seed=seed))

    def _view(self, obs: Any, info: dict[str, Any]) -> View:
        space, mask = self.envs.single_observation_space, None
        if self.spec.masked:
            in_obs = isinstance(obs, dict) and "action_mask" in obs
            mask = np.array((obs if in_obs else info)["action_mask"], bool)
        obs = _readable(space, obs) if self.spec.num_states is None else obs - space.start
        leaves = [np.asarray(x, like.dtype) for x, like in zip(jax.tree.leaves(obs), self.spec.leaves, strict=True)]
        return View(self.spec.structure.unflatten(leaves), mask, None)  # type: ignore[arg-type]

    def step(self, action: np.ndarray) -> Outcome:
        """Step every env. The outcome holds the true successors, and `view` moves on to any new episodes."""
        first = int(self.envs.single_action_space.start)
        obs, reward, terminated, truncated, info = self.envs.step(action + first)
        self.view = successor = self._view(obs, info)
        if (done := terminated | truncated).any():
            finals = jax.tree.map(np.copy, obs)
            for i in np.flatnonzero(done):
                _put(finals, i, info["final_obs"][i])
            final = self._view(finals, info | info.get("final_info", {}))
            mask = None if final.mask is None else np.where(done[:, None], final.mask, successor.mask)  # type: ignore[arg-type]
            successor = final._replace(mask=mask)  # type: ignore[arg-type]
        return Outcome(successor, np.asarray(reward, np.float32), terminated, truncated)  # type: ignore[arg-type]

    def close(self) -> None:
        self.envs.close()


def _put(batch: Any, row: int, one: Any) -> None:
    if isinstance(batch, dict | tuple):
        for part in batch if isinstance(batch, dict) else range(len(batch)):
            _put(batch[part], row, one[part])
    else:
        batch[row] = one


@dataclasses.dataclass(frozen=True)
class Copies:
    """Makes a vector env of `factory`'s environments."""

    factory: Callable[[], Any]
    max_steps: int | None
    frame_stack: int
    processes: bool

    def one(self) -> Any:
        import gymnasium

        env = self.factory()
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"An environment factory must return one gymnasium.Env, not {type(env).__name__}.")
        if self.max_steps is not None:
            env = gymnasium.wrappers.TimeLimit(env, self.max_steps)
        return gymnasium.wrappers.FrameStackObservation(env, self.frame_stack) if self.frame_stack > 1 else env

    def __call__(self, num_envs: int) -> Any:
        from gymnasium import vector

        make = functools.partial(vector.AsyncVectorEnv, context="spawn") if self.processes else vector.SyncVectorEnv
        return make([self.one] * num_envs, autoreset_mode=vector.AutoresetMode.SAME_STEP)


def from_factory(
    factory: Callable[..., Any], max_steps: int | None, frame_stack: int = 1, processes: bool = False, **options: Any
) -> HostEnv:
    """`options` go to `factory`. With `processes`, each env of a run steps in a process of its own."""
    from gymnasium.wrappers import FrameStackObservation

    check_count("frame_stack", frame_stack, high=255)
    copies = Copies(functools.partial(factory, **options), max_steps, frame_stack, processes)
    try:
        env = copies.one()
    except TypeError as error:
        raise InputError(f"The environment could not be made with the options {options}: {error}") from error
    limit = max_steps or getattr(env.spec, "max_episode_steps", None)
    stack = {}
    if isinstance(env, FrameStackObservation) and env.padding_type in ("reset", "zero") and env.observation_space.shape:
        stack = {"frame_stack": env.stack_size, "zero_padded": env.padding_type == "zero"}
    env.close()
    return HostEnv.of(copies, max_steps=limit, **stack)


def from_id(name: str, max_steps: int | None, **options: Any) -> HostEnv:
    import gymnasium

    limit = {} if max_steps is None else {"max_episode_steps": max_steps}
    try:
        return from_factory(functools.partial(gymnasium.make, name, **limit), None, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium could not make {name}: {error}") from error
