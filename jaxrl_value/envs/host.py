"""Environments that run in Python on the host. The one compiled loop steps them through a callback."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from flax import struct
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from jaxrl_value.envs.base import Env, Outcome, View
from jaxrl_value.envs.episodes import Episodes, spec_of
from jaxrl_value.errors import InputError
from jaxrl_value.parts.devices import on_cpu
from jaxrl_value.parts.spaces import Discrete
from jaxrl_value.parts.transition import shapes

_OPEN: dict[int, "Link"] = {}
_HANDLES = itertools.count()


class Link:
    """Joins running episodes to compiled code, whose `View.state` holds the link's number."""

    def __init__(self, episodes: Episodes) -> None:
        self.episodes, self.handle = episodes, np.int32(next(_HANDLES))
        self.error: BaseException | None = None

    @property
    def view(self) -> View:
        return self.episodes.view._replace(state=self.handle)

    def fill(self, outputs: list[np.ndarray], action: np.ndarray) -> None:
        """Step, and write what `HostEnv.step` expects. An error cannot cross compiled code, so `check` raises it."""
        if self.error is None:
            try:
                outcome = self.episodes.step(action)
                for output, value in zip(outputs, jax.tree.leaves((outcome, self.episodes.view)), strict=True):
                    output[...] = value
                return
            except BaseException as error:
                self.error = error
        for output in outputs:
            output[...] = 1  # every episode ends

    def check(self) -> None:
        if self.error is not None:
            raise self.error


def _step_in_place(context: Any, outputs: list[Any], handle: Any, action: Any) -> None:
    _OPEN[np.asarray(handle).item()].fill([np.asarray(output) for output in outputs], np.asarray(action))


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
        """Start `num_envs` episodes. `step` works on the link's view until the block ends."""
        with contextlib.closing(self.vector(num_envs)) as envs:
            link = Link(Episodes(envs, self.spec, seed, self.lives))
            _OPEN[int(link.handle)] = link
            try:
                yield link
            finally:
                del _OPEN[int(link.handle)]

    def reset(self, key: jax.Array, num_envs: int) -> View:
        raise InputError(
            f"{self.name} runs on the host, so its state is no pytree. Use jv.train, or your own loop over the "
            "agent's init, act and update."
        )

    def step(self, key: jax.Array, view: View, action: jax.Array) -> Outcome:
        """The host has already reset:."""
        seen = shapes(view._replace(state=None))
        reward, flag = (jax.ShapeDtypeStruct(action.shape, dtype) for dtype in (np.float32, bool))
        wanted, structure = jax.tree.flatten(((seen, reward, flag, flag, flag if self.lives else None), seen))

        def step_and_copy(handle: Any, action: Any) -> list[np.ndarray]:
            outputs = [np.empty(x.shape, x.dtype) for x in wanted]
            _step_in_place(None, outputs, handle, action)
            return outputs

        if on_cpu():  # the buffers are the host's own, so nothing need be copied
            leaves = buffer_callback(_step_in_place, wanted, has_side_effect=True)(view.state, action)
        else:
            leaves = io_callback(step_and_copy, wanted, view.state, action)
        (successor, *signals), following = jax.tree.unflatten(structure, leaves)
        return Outcome(successor, *signals)._replace(following=following._replace(state=view.state))

    def restart(self, key: jax.Array, view: View, done: jax.Array) -> View:
        return view
