"""The observations of a replay ring, each stored once and without loss.

Every env has a ring of frames with its own cursor. A step points at its observation, and its true successor is the
next frame. Within an episode that successor is the next step's observation, so it is stored once; a new episode takes
one more frame. Booleans take a bit each, and of a stack of frames only the newest is kept.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.fusion import VALID, look_up
from jaxrl_value.backend.trees import PyTree, size_in_bytes
from jaxrl_value.parts.transition import Spec, Transition

_SMALL_FRAME = 32  # bytes; such a ring has room for a new episode on every step


def _pack(x: jax.Array) -> jax.Array:
    flat = x.reshape(len(x), -1)
    return jnp.packbits(flat, axis=-1) if x.dtype == bool else flat


def _unpack(flat: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    if dtype == np.bool_:
        flat = jnp.unpackbits(flat, axis=-1, count=math.prod(shape)).astype(bool)
    return flat.reshape(flat.shape[:-1] + shape)


def _frame(spec: Spec, obs: PyTree, mask: jax.Array | None) -> PyTree:
    if (mask is not None) != spec.masked:
        raise ValueError(f"The spec says masked={spec.masked}, but a transition's mask and next_mask do not agree.")
    obs = spec.cast(obs)
    newest = jax.tree.map(lambda x: x[:, -1], obs) if spec.frame_stack > 1 else obs
    return jax.tree.map(_pack, (newest, None if mask is None else jnp.asarray(mask, bool)))


class Frames(struct.PyTreeNode):
    """Positions count modulo three times the ring's length, which tells an overwritten frame from a fresh one."""

    data: PyTree  # [length, envs, packed]
    newest: PyTree  # [envs, packed]
    head: jax.Array  # [envs]: the newest frame's position
    age: jax.Array  # [envs]: how many earlier frames of its episode the newest one's stack holds; 0 after an ending
    ongoing: jax.Array  # [envs]
    spec: Spec = struct.field(pytree_node=False)
    keeps_endings: bool = struct.field(pytree_node=False)

    @classmethod
    def init(cls, spec: Spec, rows: int, num_envs: int) -> "Frames":
        """Room for the last `rows` steps of each env."""
        blank = _frame(spec, spec.zeros(num_envs), jnp.zeros((num_envs, spec.num_actions)) if spec.masked else None)
        roomy = size_in_bytes(blank) <= _SMALL_FRAME * num_envs
        # Otherwise only time limits take a frame: after a termination, no target reads the successor.
        spare = rows if roomy else max(rows // 32, rows // (spec.max_steps or rows)) + 2
        data = jax.tree.map(lambda x: jnp.zeros((rows + spare + spec.frame_stack, *x.shape), x.dtype), blank)
        head, age = jnp.zeros(num_envs, jnp.int32), jnp.zeros(num_envs, jnp.uint8)
        return cls(data, blank, head, age, jnp.zeros(num_envs, bool), spec, roomy)

    @property
    def length(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[0]

    def add(self, step: Transition) -> tuple["Frames", jax.Array, jax.Array]:
        """Store a step's two observations. Returns the first one's position and age."""
        now, after = _frame(self.spec, step.obs, step.mask), _frame(self.spec, step.next_obs, step.next_mask)
        # A caller's own loop may reset without saying so: a step goes on only from the frame that it starts at.
        goes_on = self.ongoing
        for stored, given in zip(jax.tree.leaves(self.newest), jax.tree.leaves(now), strict=True):
            goes_on &= (stored == given).all(-1)
        at, age = jnp.where(goes_on, self.head, self.head + 1), jnp.where(goes_on, self.age, 0)
        rows, envs = (at + np.arange(2, dtype=np.int32)[:, None]) % self.length, np.arange(len(at), dtype=np.int32)

        def write(ring: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
            return ring.at[rows, envs].set(jnp.stack([first, second]), unique_indices=True, **VALID)

        kept = True if self.keeps_endings else ~step.done | jnp.logical_not(step.terminated)
        frames = self.replace(
            data=jax.tree.map(write, self.data, now, after),
            newest=after,
            head=(at + kept) % (3 * self.length),
            age=jnp.minimum(age + 1, self.spec.frame_stack - 1),
            ongoing=~step.done,
        )
        return frames, at % (3 * self.length), age

    def follows(self, at: jax.Array, later: jax.Array) -> jax.Array:
        """Whether the position `later` lies just after `at`."""
        return (later - at) % (3 * self.length) == 1

    def holds(self, at: jax.Array, env: jax.Array) -> jax.Array:
        """Whether the stack at `at` is still whole. It is unless episodes are cut far more often than the spec says."""
        if self.keeps_endings:
            return jnp.ones(at.shape, bool)
        return (self.head[env] - at) % (3 * self.length) + self.spec.frame_stack < self.length

    def read(self, at: jax.Array, age: jax.Array, env: jax.Array) -> tuple[PyTree, jax.Array | None]:
        """The observations and masks at these positions."""

        def take(ring: jax.Array, rows: jax.Array, envs: jax.Array) -> jax.Array:
            return look_up(ring, (rows % self.length, envs))

        def observation(ring: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
            if self.spec.frame_stack == 1:
                return _unpack(take(ring, at, env), like.shape, like.dtype)
            back = np.arange(self.spec.frame_stack, dtype=np.int32)[::-1]
            stack = take(ring, at[..., None] - jnp.minimum(back, age[..., None]), env[..., None])
            if self.spec.zero_padded:
                stack = select(age[..., None] >= back, stack, jnp.zeros_like(stack))
            return _unpack(stack, like.shape[1:], like.dtype)

        obs, masks = self.data
        mask = None if masks is None else _unpack(take(masks, at, env), (self.spec.num_actions,), np.dtype(bool))
        return jax.tree.map(observation, obs, self.spec.obs), mask
