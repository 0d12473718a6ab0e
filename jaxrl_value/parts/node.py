"""The base of every pytree whose subclasses differ in what they do."""

from typing import Any

from flax import struct


class Node(struct.PyTreeNode, eq=False):
    """A `flax.struct` pytree that counts its class as a static field.

    JAX holds two dataclasses with like fields to have equal structures, and only a hash keeps them apart in its caches.
    Now and then, `jit` would run the program of `Greedy()` for `Double()`.
    """

    _class: Any = struct.field(pytree_node=False, kw_only=True, repr=False, default=property(type, lambda *_: None))
