"""Changing an agent's fields by name, nested ones too: "learning_rate", "replay.capacity", "network.hidden"."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import struct

from jaxrl_value.agents.components import parse
from jaxrl_value.agents.optimizers import named_optimizer
from jaxrl_value.backend.trees import is_key
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.node import fields_of

T = TypeVar("T")


def all_fields(thing: Any, prefix: str = "") -> dict[str, Any]:
    """Every setting by its dotted name, each component before its own fields."""
    found: dict[str, Any] = {}
    for name, value in fields_of(thing).items():
        found |= {prefix + name: value} | all_fields(value, f"{prefix}{name}.")
    return found


def with_fields(agent: T, changes: Mapping[str, Any]) -> T:
    """A copy with these fields changed. A whole component is replaced before any field inside it."""
    for path in sorted(changes, key=lambda name: name.count(".")):
        known = all_fields(agent)
        if path not in known:
            nested = [name for name in known if name.endswith(f".{path}")]
            raise unknown(f"{type(agent).__name__} field", path, known, nested[0] if nested else None)
        agent = _replace(agent, path.split("."), _fitting(path, changes[path], known[path]))
    return agent


def as_traced(thing: T) -> T:
    """An agent with its numbers as a sweep's program takes them.

    In a field that is annotated as a float they are float32, so that 1 and 1.0 share a compilation. Other integers
    stay integers, and a field that is annotated as one takes 1e5 as one.
    """

    def traced(x: Any, annotation: str) -> Any:
        return as_traced(x) if is_node(x) else x if is_key(x) else _number(np.asarray(x), annotation)

    def is_node(x: Any) -> bool:
        return isinstance(x, struct.PyTreeNode)

    changes = {
        name: jax.tree.map(functools.partial(traced, annotation=kind), getattr(thing, name), is_leaf=is_node)
        for name, kind in _traced_fields(type(thing))  # type: ignore[arg-type]
    }
    return dataclasses.replace(thing, **changes)  # type: ignore[type-var]


@functools.cache
def _traced_fields(kind: Any) -> list[tuple[str, str]]:
    def number(annotation: str) -> str:
        return (
            "float"
            if re.search(r"\bfloat\b|Scheduled", annotation)
            else "int" * bool(re.search(r"\bint\b", annotation))
        )

    return [(f.name, number(str(f.type))) for f in dataclasses.fields(kind) if f.metadata.get("pytree_node", True)]


def _number(x: np.ndarray, annotation: str) -> Any:
    if x.dtype.kind in "OSU":
        raise InputError(
            f"A field holds {x.item()!r:.80}, which is no number or array. Declare it with jv.static(...)."
        )
    is_whole = x.dtype.kind in "iu"
    if x.dtype == bool or (x.ndim and is_whole):
        return x
    if not x.ndim and abs(x) < 2**31 and (annotation != "float" if is_whole else annotation == "int" and x % 1 == 0):
        return np.int32(x)
    if is_whole and annotation != "float" and int(np.float32(x)) != x:
        raise InputError(f"The agent holds the integer {x:,}, which neither int32 nor float32 can. Give a float.")
    return np.float32(x)


def _fitting(path: str, value: Any, old: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if path == "optimizer" and isinstance(value, str):
        value = parse(value)
        return named_optimizer(value) if isinstance(value, str) else value
    if type(old) is int and isinstance(value, float) and value.is_integer():  # 1e5 for a count
        return int(value)
    return value


def _replace(thing: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    fields = fields_of(thing)
    change = {name: _replace(fields[name], rest, value) if rest else value}
    return tuple((fields | change).values()) if isinstance(thing, tuple) else dataclasses.replace(thing, **change)
