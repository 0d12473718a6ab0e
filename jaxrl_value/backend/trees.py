"""The shapes and sizes of trees of arrays."""

import math
from typing import Any

import jax

PyTree = Any


def is_key(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), tree)


def size_in_bytes(tree: PyTree) -> int:
    """The memory that a tree of arrays, or of their shapes, takes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def flat(tree: PyTree) -> PyTree:
    """With the first two axes of each array as one."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def strongly_typed(tree: PyTree) -> PyTree:
    """As arrays that a loop can carry."""
    return jax.tree.map(lambda x: x if is_key(x) else jax.numpy.asarray(x, jax.typeof(x).dtype), tree)
