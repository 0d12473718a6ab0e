"""A loop's many small arrays as a few. A GPU spends a kernel on each counter that a loop carries, and often a copy."""

import collections
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.backend.fusion import stacked
from jaxrl_value.backend.trees import PyTree

_SINGLY = 2  # the entries of a vector this short are packed as scalars
_LONGEST = 32  # each thread of a pack's kernel computes all of its rows, which only short ones can afford
_FEWEST = 4  # a pack takes a kernel and a copy itself
# Floats stay apart from integers, and so keep their derivatives.
_KEPT_AS = {"float32": "float32"} | dict.fromkeys(("bool", "uint8", "int32", "uint32"), "uint32")

Kind = tuple[str, tuple[int, ...]]  # of a pack: its dtype, and the shape of a row


def _kind(like: jax.ShapeDtypeStruct) -> Kind | None:
    if like.dtype.name not in _KEPT_AS or like.ndim > 1 or not 0 < like.size <= _LONGEST:
        return None
    return _KEPT_AS[like.dtype.name], () if like.size <= _SINGLY else like.shape


class Packed(struct.PyTreeNode):
    """A tree whose small leaves are rows of `packs`. No bit of them changes."""

    packs: dict[Kind, jax.Array]
    others: list[Any]
    structure: Any = struct.field(pytree_node=False)
    likes: tuple[jax.ShapeDtypeStruct, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: PyTree) -> "Packed":
        leaves, structure = jax.tree.flatten(tree)
        likes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in map(jax.typeof, leaves))
        counts = collections.Counter(map(_kind, likes))
        rows: dict[Kind, list[jax.Array]] = collections.defaultdict(list)
        others = []
        for x, kind in zip(leaves, map(_kind, likes), strict=True):
            if kind and counts[kind] >= _FEWEST:
                rows[kind].extend(jnp.asarray(x).astype(kind[0]).reshape(-1, *kind[1]))
            else:
                others.append(x)
        return cls({kind: stacked(parts) for kind, parts in rows.items()}, others, structure, likes)

    def unpacked(self) -> PyTree:
        taken, others = dict.fromkeys(self.packs, 0), iter(self.others)

        def leaf(like: jax.ShapeDtypeStruct) -> Any:
            if (kind := _kind(like)) not in self.packs:
                return next(others)
            first = taken[kind]
            taken[kind] += like.size // math.prod(kind[1])
            return self.packs[kind][first : taken[kind]].reshape(like.shape).astype(like.dtype)

        return self.structure.unflatten(map(leaf, self.likes))
