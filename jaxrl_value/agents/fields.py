"""Changing an agent's fields by name, nested ones too: "learning_rate", "replay.capacity", "network.hidden"."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from jaxrl_value.agents.components import parse
from jaxrl_value.agents.optimizers import named_optimizer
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


def as_traced(agent: T) -> T:
    """`agent` with its numbers as a sweep's program takes them: in float32, so that 1 and 1.0 share a compilation.

    Flags, arrays of integers, and integers that float32 would round keep their kind.
    """

    def number(x: Any) -> Any:
        array = np.asarray(x)
        if array.dtype == bool or (array.ndim and np.issubdtype(array.dtype, np.integer)):
            return array
        if not isinstance(x, int | np.integer) or int(np.float32(x)) == x:
            return np.float32(x)
        if not -(2**31) <= x < 2**31:
            raise InputError(f"The agent holds the integer {x:,}, which neither int32 nor float32 can. Give a float.")
        return np.int32(x)

    return jax.tree.map(number, agent)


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
    return dataclasses.replace(thing, **{name: _replace(getattr(thing, name), rest, value) if rest else value})
