"""A tree of sums, for drawing in proportion to weights in logarithmic time.

A tree is a tuple of levels, leaves first. Each level is [nodes, 16]: few, wide levels suit array hardware. A parent
is always summed afresh from its children, so rounding cannot build up and repeated indices do no harm.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.fusion import VALID, look_up, stored
from jaxrl_value.backend.reductions import choose, thresholds

Tree = tuple[jax.Array, ...]
WIDTH = 16


def init(size: int) -> Tree:
    """A tree of `size` zero weights."""
    nodes = -(-size // WIDTH)
    return (jnp.zeros((nodes, WIDTH), jnp.float32), *(init(nodes) if nodes > 1 else ()))


def total(tree: Tree) -> jax.Array:
    return tree[-1].sum()


def get(tree: Tree, index: jax.Array) -> jax.Array:
    return look_up(tree[0], jnp.divmod(index, WIDTH))


def put(tree: Tree, index: jax.Array, weight: jax.Array) -> Tree:
    """Set the weights at `index`."""
    levels: list[jax.Array] = []
    for level in tree:
        index, child = index >> 4, index & (WIDTH - 1)
        if levels and len(levels[-1]) <= len(index):  # so few nodes below that summing them all is quicker
            levels.append(jnp.pad(levels[-1].sum(-1), (0, -len(levels[-1]) % WIDTH)).reshape(level.shape))
        else:
            levels.append(level.at[index, child].set(weight, **VALID))
            weight = look_up(levels[-1], index).sum(-1)
    return tuple(levels)


def find(tree: Tree, share: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The leaf at each `share`, in [0, 1], of the total, and its weight. That is never 0, unless all are."""
    index, point = jnp.zeros(share.shape, jnp.int32), share * total(tree)
    for level in reversed(tree):
        weights = look_up(level, index)
        limits = look_up(stored(thresholds(level)), index) if len(level) < len(share) else thresholds(weights)
        child = stored(choose(limits, point))
        index, picked = index * WIDTH + child, (np.arange(len(share)), child)
        point = stored(jnp.maximum(point - limits.at[picked].get(**VALID), 0))  # a fused multiply-add can dip below
    return index, weights.at[picked].get(**VALID)
