"""Standardizing observations by all those seen so far."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.parts.transition import Spec


class Moments(struct.PyTreeNode):
    """The mean and variance of each array of an observation; None for one that is left as it is."""

    mean: tuple[jax.Array | None, ...]
    variance: tuple[jax.Array | None, ...]
    # What an observation that never changes becomes. From zeros, ReLU layers with zero biases learn nothing.
    constant: float = struct.field(pytree_node=False, default=0.0)

    @classmethod
    def start(cls, spec: Spec, integers: bool) -> "Moments":
        """For the floats of an observation, and with `integers` for all of its numbers but a state's index."""
        kind = jnp.number if integers and not spec.legacy_inputs and spec.num_states is None else jnp.floating

        def zeros() -> tuple[jax.Array | None, ...]:
            return tuple(
                jnp.zeros(x.shape, jnp.float32) if jnp.issubdtype(x.dtype, kind) else None for x in spec.leaves
            )

        return cls(zeros(), zeros(), float(not spec.legacy_inputs))

    def observe(self, obs: PyTree, share: jax.Array) -> "Moments":
        """Take in a batch that makes up `share` of all observations so far."""

        def merge(x: jax.Array, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
            gap = jnp.asarray(x, jnp.float32) - mean
            shift = share * gap.mean(0)
            return mean + shift, (1 - share) * (variance + shift**2) + share * jnp.square(gap - shift).mean(0)

        parts = zip(jax.tree.leaves(obs), self.mean, self.variance, strict=True)
        mean, variance = zip(
            *((None, None) if m is None or v is None else merge(x, m, v) for x, m, v in parts), strict=True
        )
        return self.replace(mean=mean, variance=variance)

    def standardize(self, obs: PyTree) -> PyTree:
        """In standard deviations from the mean, at most ten."""

        def scaled(x: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
            x = (x - mean) * jax.lax.rsqrt(variance + 1e-10 * mean**2 + 1e-20)
            return jnp.clip(x + self.constant * unchanging if self.constant else x, -10, 10)

        moments = zip(*map(jax.tree.leaves, (self.mean, self.variance)), strict=True)
        unchanging = jnp.array([(v <= 1e-12 * m**2).all() for m, v in moments], bool).all()
        leaves, structure = jax.tree.flatten(obs)
        parts = zip(leaves, self.mean, self.variance, strict=True)
        return jax.tree.unflatten(structure, [x if m is None or v is None else scaled(x, m, v) for x, m, v in parts])
