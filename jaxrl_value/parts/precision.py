"""Mixed precision: a network computes with its own 16-bit parameters, and all small changes add up in float32."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.errors import InputError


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


def kept_like(tree: PyTree, like: PyTree, what: str) -> PyTree:
    """A user's `tree` in the dtypes of the `like` that it started as. Raises InputError if it does not fit there."""
    if jax.tree.map(jnp.shape, tree) != jax.tree.map(jnp.shape, like):
        raise InputError(
            f"{what} must keep its first shapes, {jax.tree.map(jnp.shape, like)}, not {jax.tree.map(jnp.shape, tree)}."
        )
    for new, old in zip(*map(jax.tree.leaves, (tree, like)), strict=True):
        kinds = [jax.typeof(x).dtype for x in (new, old)]
        if kinds[0] != kinds[1] and _rank(kinds[0]) > _rank(kinds[1]):
            raise InputError(
                f"{what} started as {kinds[1]} and now holds {kinds[0]}. Start it in that type, as 0.0 for 0."
            )
    return cast_like(tree, like)


def _rank(dtype: Any) -> int:
    return 2 if jnp.issubdtype(dtype, jnp.floating) else int(dtype != np.bool_)
