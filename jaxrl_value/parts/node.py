"""The base of every pytree whose subclasses differ in what they do."""

import dataclasses
from typing import Any

import flax.linen as nn
from flax import struct


class Node(struct.PyTreeNode, eq=False):
    """A `flax.struct` pytree that counts its class as a static field.

    JAX holds two dataclasses with like fields to have equal structures, and only a hash keeps them apart in its caches.
    Now and then, `jit` would run the program of `Greedy()` for `Double()`.
    """

    _class: Any = struct.field(pytree_node=False, kw_only=True, repr=False, default=property(type, lambda *_: None))


def fields_of(thing: Any) -> dict[str, Any]:
    """A component's settings by name; empty for a plain value."""
    if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
        return {}
    hidden = ("parent", "name") if isinstance(thing, nn.Module) else ("_class",)
    return {f.name: getattr(thing, f.name) for f in dataclasses.fields(thing) if f.init and f.name not in hidden}
