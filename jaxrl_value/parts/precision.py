"""Mixed precision: a network computes with its own 16-bit parameters, and all small changes add up in float32."""

import jax
import jax.numpy as jnp

from jaxrl_value.backend.trees import PyTree


def _is_narrow(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4


def has_low_precision(tree: PyTree) -> bool:
    return any(map(_is_narrow, jax.tree.leaves(tree)))


def widened(tree: PyTree) -> PyTree:
    """`tree`, with floats of fewer than 32 bits as float32."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if _is_narrow(x) else x, tree)


def cast_like(tree: PyTree, like: PyTree) -> PyTree:
    """`tree` in the dtypes of `like`."""
    return jax.tree.map(lambda x, y: x if jax.typeof(x).dtype == y.dtype else jnp.asarray(x, y.dtype), tree, like)
