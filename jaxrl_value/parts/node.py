"""The base of every pytree whose subclasses differ in what they do."""

import dataclasses
import inspect
import re
from typing import TYPE_CHECKING, Any, TypeVar

import flax.linen as nn
from flax import struct

T = TypeVar("T")
_ARGS = re.compile(r"(?ms)^Args:\n(.*?)(?=\n\n|\Z)")


def static(default: T) -> T:
    """Declares a field that changes a shape or the program. Any other is traced, and sweeps without recompiling.

    Args:
        default: The field's default, which must be hashable.

    Example:
        >>> class Deep(jv.Addition):
        ...     layers: int = jv.static(2)
        >>> jax.tree.leaves(Deep())
        []
    """
    return struct.field(pytree_node=False, default=default)


class Node(struct.PyTreeNode, eq=False):
    """A `flax.struct` pytree that counts its class as a static field.

    JAX holds two dataclasses with like fields to have equal structures, and only a hash keeps them apart in its caches.
    Now and then, `jit` would run the program of `Greedy()` for `Double()`.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """A new default keeps its field static, and needs no annotation. `help` hides the class's own field."""
        for name, field in getattr(cls, "__dataclass_fields__", {}).items():
            if name in vars(cls) and not isinstance(default := vars(cls)[name], dataclasses.Field):
                cls.__annotations__ = {name: field.type} | inspect.get_annotations(cls)
                setattr(cls, name, default if field.metadata.get("pytree_node", True) else static(default))
        if not TYPE_CHECKING and "_class" not in getattr(cls, "__dataclass_fields__", {}):
            cls.__annotations__ = inspect.get_annotations(cls) | {"_class": Any}
            cls._class = struct.field(pytree_node=False, kw_only=True, repr=False, default=_OWN_CLASS)
        written = cls.__doc__
        super().__init_subclass__(**options)
        signature = inspect.signature(cls.__init__)
        shown = [parameter for name, parameter in signature.parameters.items() if name != "_class"]
        cls.__init__.__signature__ = signature.replace(parameters=shown)  # type: ignore[attr-defined]
        cls.__doc__ = written and _with_inherited_args(inspect.cleandoc(written), cls)


_OWN_CLASS = property(type, lambda *_: None)


def _with_inherited_args(doc: str, kind: type) -> str:
    entries: dict[str, str] = {}
    for text in doc, *(base.__doc__ or "" for base in kind.__mro__[1:]):
        for entry in re.split(r"\n(?=    \w)", found[1]) if (found := _ARGS.search(text)) else ():
            entries.setdefault(entry.split(":")[0].strip(), entry)
    if not entries:
        return doc
    section = "\n".join(["Args:", *entries.values()])
    if _ARGS.search(doc):
        return _ARGS.sub(lambda _: section, doc, 1)
    summary, example, rest = doc.partition("\n\nExample:")
    return f"{summary}\n\n{section}{example}{rest}"


def fields_of(thing: Any) -> dict[str, Any]:
    """A component's settings by name, or a tuple's components by their classes' names; empty for a plain value."""
    if isinstance(thing, tuple) and all(isinstance(member, Node) for member in thing):
        return {type(member).__name__: member for member in thing}
    if not dataclasses.is_dataclass(thing) or isinstance(thing, type):
        return {}
    hidden = ("parent", "name") if isinstance(thing, nn.Module) else ("_class",)
    return {f.name: getattr(thing, f.name) for f in dataclasses.fields(thing) if f.init and f.name not in hidden}
