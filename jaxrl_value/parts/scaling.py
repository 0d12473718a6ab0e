"""Standardizing observations by all those seen so far."""

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.parts.transition import PyTree, Spec


class Moments(struct.PyTreeNode):
    """The mean and variance of each array of an observation; None for one that is left as it is."""

    mean: tuple[jax.Array | None, ...]
    variance: tuple[jax.Array | None, ...]

    @classmethod
    def start(cls, spec: Spec, integers: bool) -> "Moments":
        """For the floats of an observation, and with `integers` for all of its numbers but a state's index."""
        kind = jnp.number if integers and spec.scale_integers and spec.num_states is None else jnp.floating

        def zeros() -> tuple[jax.Array | None, ...]:
            return tuple(
                jnp.zeros(x.shape, jnp.float32) if jnp.issubdtype(x.dtype, kind) else None for x in spec.leaves
            )

        return cls(zeros(), zeros())

    def observe(self, obs: PyTree, share: jax.Array) -> "Moments":
        """Take in a batch that makes up `share` of all observations so far."""

        def merge(x: jax.Array, mean: jax.Array, variance: jax.Array) -> tuple[jax.Array, jax.Array]:
            gap = jnp.asarray(x, jnp.float32) - mean
            shift = share * gap.mean(0)
            return mean + shift, (1 - share) * (variance + shift**2) + share * jnp.square(gap - shift).mean(0)

        parts = zip(jax.tree.leaves(obs), self.mean, self.variance, strict=True)
        return Moments(
            *zip(*((None, None) if m is None or v is None else merge(x, m, v) for x, m, v in parts), strict=True)
        )

    def standardize(self, obs: PyTree) -> PyTree:
        """In standard deviations from the mean, at most ten."""
        leaves, structure = jax.tree.flatten(obs)
        return jax.tree.unflatten(
            structure,
            [
                x if m is None or v is None else jnp.clip((x - m) * jax.lax.rsqrt(v + 1e-10 * m**2 + 1e-20), -10, 10)
                for x, m, v in zip(leaves, self.mean, self.variance, strict=True)
            ],
        )
