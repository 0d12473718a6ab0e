"""Environments that run in Python on the host. The one compiled loop steps them through a callback."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct

from jaxrl_value.backend.host_calls import fill_on_host
from jaxrl_value.backend.trees import shapes
from jaxrl_value.envs.base import Env, Outcome, TimeStep
from jaxrl_value.envs.episodes import Episodes, spec_of
from jaxrl_value.errors import InputError
from jaxrl_value.parts.spaces import Discrete

_OPEN: dict[int, "Link"] = {}
_HANDLES = itertools.count()


class Link:
    """Joins running episodes to compiled code, whose `TimeStep.state` holds the link's number."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes, self.handle = episodes, np.int32(next(_HANDLES))
        self.error: BaseException | None = None

    @property
    def timestep(self) -> TimeStep:
        return self.episodes.timestep._replace(state=self.handle)

    def fill(self, outputs: list[np.ndarray], action: np.ndarray) -> None:
        """Step, and write what `HostEnv.step` expects. An error cannot cross compiled code, so `check` raises it."""
        if self.error is None:
            try:
                outcome = self.episodes.step(action)
                for output, value in zip(outputs, jax.tree.leaves((outcome, self.episodes.timestep)), strict=True):
                    output[...] = value
                return
            except BaseException as error:
                self.error = error
        for output in outputs:
            output[...] = 1  # every episode ends

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def _step(outputs: list[np.ndarray], handle: np.ndarray, action: np.ndarray) -> None:
    _OPEN[handle.item()].fill(outputs, action)


class HostEnv(Env, kw_only=True):
    """`vector(n)` makes a Gymnasium vector env that resets within the step and reports info["final_obs"]."""

    vector: Callable[[int], Any] = struct.field(pytree_node=False)
    lives: bool = struct.field(pytree_node=False, default=False)  # whether a drop in info["lives"] cuts targets
    on_host: ClassVar[bool] = True

    @classmethod
    def of(cls, vector: Callable[[int], Any], actions: Discrete | None = None, **options: Any) -> "HostEnv":
        """The vector env numbers its actions from 0; `actions` are what those numbers stand for."""
        with contextlib.closing(vector(1)) as envs:
            spec = spec_of(envs, **options)
        return cls(spec=spec.with_spaces(action=actions) if actions else spec, vector=vector)

    @contextlib.contextmanager
    def open(self, num_envs: int, seed: int) -> Iterator[Link]:
        """Start `num_envs` episodes. `step` works on the link's timestep until the block ends."""
        with contextlib.closing(self.vector(num_envs)) as envs:
            link = Link(Episodes(envs, self.spec, seed, self.lives))
            _OPEN[int(link.handle)] = link
            try:
                yield link
            finally:
                del _OPEN[int(link.handle)]

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        raise InputError(
            f"{self.name} runs on the host, so its state is no pytree. Use jv.train, or your own loop over the "
            "agent's init, act and update."
        )

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        seen = shapes(timestep._replace(state=None))
        reward, flag = (jax.ShapeDtypeStruct(action.shape, dtype) for dtype in (np.float32, bool))
        wanted, structure = jax.tree.flatten(((seen, reward, flag, flag, flag if self.lives else None), seen))
        leaves = fill_on_host(_step, wanted, timestep.state, action)
        (successor, *signals), following = jax.tree.unflatten(structure, leaves)
        return Outcome(successor, *signals)._replace(following=following._replace(state=timestep.state))

    def auto_reset(self, key: jax.Array, timestep: TimeStep, done: jax.Array) -> TimeStep:
        return timestep
