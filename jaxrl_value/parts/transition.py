"""What an agent is told about its world: the `Spec` once, then one `Transition` a step."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

PyTree = Any


class Transition(NamedTuple):
    """One step of every environment; each leaf starts with the axis [envs].

    `next_obs` is the true successor, also when the episode ended and the environment has since reset.
    `terminated` is a real ending, after which nothing is earned. `truncated` is a time limit, which is no ending.
    The masks are True for legal actions, or None where every action is legal.
    """

    obs: PyTree
    action: jax.Array
    reward: jax.Array
    next_obs: PyTree
    terminated: jax.Array
    truncated: jax.Array
    mask: jax.Array | None = None
    next_mask: jax.Array | None = None

    @property
    def done(self) -> jax.Array:
        """Whether this is the episode's last step, for either reason."""
        return jnp.logical_or(self.terminated, self.truncated)


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shapes of an environment. Make one with `Spec.of`.

    Attributes:
        num_states: Set when an observation is a state's index, so that a table fits.
        masked: Whether transitions carry legal-action masks.
        max_steps: The time limit, if there is one.
        frame_stack: Above 1, an observation's first axis holds that many frames, the newest last.
        zero_padded: Whether an episode's first stacks are filled up with zeros, not with its first frame.
    """

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    num_actions: int
    num_states: int | None = None
    masked: bool = False
    max_steps: int | None = None
    frame_stack: int = 1
    zero_padded: bool = False

    @classmethod
    def of(cls, obs: PyTree, num_actions: int, **options: Any) -> "Spec":
        """The spec of an environment that gives observations like `obs` (one, without an axis for envs)."""
        leaves, structure = jax.tree.flatten(jax.eval_shape(lambda x: x, obs))
        return cls(
            structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves), int(num_actions), **options
        )

    @property
    def obs(self) -> PyTree:
        """One observation's shapes and dtypes."""
        return jax.tree.unflatten(self.structure, self.leaves)

    def zeros(self, *batch: int) -> PyTree:
        """A batch of all-zero observations."""
        return jax.tree.map(lambda x: jnp.zeros(batch + x.shape, x.dtype), self.obs)

    def cast(self, obs: PyTree) -> PyTree:
        """`obs` in this spec's dtypes."""
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), obs, self.obs)


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def size_in_bytes(tree: PyTree) -> int:
    """The memory that a tree of arrays, or of their shapes, takes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))
