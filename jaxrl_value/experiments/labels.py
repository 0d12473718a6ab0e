"""The classes and optimisers that a file may name, and how settings are written in folders and tables."""

import dataclasses
import json
from typing import Any

from jaxrl_value.agents.optimizers import OPTIMIZERS, Configured, named_optimizer
from jaxrl_value.experiments import fingerprints
from jaxrl_value.mdp.layout import Grid
from jaxrl_value.networks.heads import QNetwork
from jaxrl_value.networks.network_policies import EnsemblePolicy, NetworkPolicy
from jaxrl_value.networks.policies import OwnPolicy, TablePolicy
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.parts import archive
from jaxrl_value.parts.archive import decode, encode
from jaxrl_value.parts.node import Node, fields_of
from jaxrl_value.parts.schedules import FromFunction
from jaxrl_value.parts.spaces import Bins, Discrete, Spaces


def _write_optimizer(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Configured):
        return {"optimizer": value.name, "keywords": {name: encode(x) for name, x in value.keywords.items()}}
    return next(({"optimizer": name} for name, optimizer in OPTIMIZERS.items() if optimizer is value), None)


def _read_optimizer(data: dict[str, Any]) -> Any:
    return named_optimizer(data["optimizer"], **{name: decode(x) for name, x in data.get("keywords", {}).items()})


_OF_POLICIES = QNetwork, NetworkPolicy, EnsemblePolicy, TablePolicy, OwnPolicy, Moments, Spaces, Discrete, Bins
archive.CLASSES.update({kind.__name__: kind for kind in (*_OF_POLICIES, Grid)})
archive.CLASSES["MDP"] = dict  # as format 1 has it; `storage.models` makes the model
archive.FORMS["optimizer"] = archive.Form(_write_optimizer, _read_optimizer)


def label(value: Any) -> Any:
    """A grid value for a table: a plain value as it is, and a component by the fields that are not its defaults.

    A user's own object gets its name and a few digits that stand for its code and data.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return f"({', '.join(str(label(part)) for part in value)})"
    if isinstance(value, FromFunction):
        return label(value.function)
    if archive.is_built_in(value):
        return _as_call(value)
    if isinstance(value, dict):
        return ", ".join(f"{name}={label(part)}" for name, part in value.items())
    if isinstance(value, Configured):
        return repr(value)
    data = encode(value)
    if not isinstance(data, dict):
        return data
    if "optimizer" in data:
        return data["optimizer"]
    digits = fingerprints.digest([json.dumps(data), fingerprints.source(value)])[:4]
    return f"{_as_call(value) if isinstance(value, Node) else data['own']}#{digits}"


def _as_call(value: Any) -> str:
    usual = {field.name: field.default for field in dataclasses.fields(value)}
    changed = [f"{name}={label(x)}" for name, x in fields_of(value).items() if encode(x) != encode(usual[name])]
    return f"{type(value).__name__}({', '.join(changed)})"
