"""The classes and optimisers that a file may name, and how settings are written in folders and tables."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxrl_value.agents.components import COMPONENTS
from jaxrl_value.agents.optimizers import OPTIMIZERS, Configured, named_optimizer
from jaxrl_value.agents.recipes import RECIPES
from jaxrl_value.experiments import fingerprints
from jaxrl_value.mdp.layout import Grid
from jaxrl_value.mdp.model import MDP
from jaxrl_value.networks.heads import QNetwork
from jaxrl_value.networks.policies import NetworkPolicy, OwnPolicy, TablePolicy
from jaxrl_value.networks.scaling import Moments
from jaxrl_value.parts import archive
from jaxrl_value.parts.archive import decode, encode
from jaxrl_value.parts.node import fields_of
from jaxrl_value.parts.spaces import Bins, Discrete, Spaces


def _write_optimizer(value: Any) -> dict[str, Any] | None:
    if isinstance(value, Configured):
        return {"optimizer": value.name, "keywords": {name: encode(x) for name, x in value.keywords.items()}}
    return next(({"optimizer": name} for name, optimizer in OPTIMIZERS.items() if optimizer is value), None)


def _read_optimizer(data: dict[str, Any]) -> Any:
    return named_optimizer(data["optimizer"], **{name: decode(x) for name, x in data.get("keywords", {}).items()})


_OF_POLICIES = QNetwork, NetworkPolicy, TablePolicy, OwnPolicy, Moments, Spaces, Discrete, Bins
archive.CLASSES.update(COMPONENTS)
archive.CLASSES.update({kind.__name__: kind for kind in (*_OF_POLICIES, MDP, Grid, *(k for k, _ in RECIPES.values()))})
archive.FORMS["optimizer"] = archive.Form(_write_optimizer, _read_optimizer)


def label(value: Any) -> Any:
    """A grid value for a table: a plain value as it is, and a component by the fields that are not its defaults.

    A user's own object gets its name and a few digits that stand for its code and data.
    """
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return f"({', '.join(str(label(part)) for part in value)})"
    if archive.CLASSES.get(type(value).__name__) is type(value):
        usual = {field.name: field.default for field in dataclasses.fields(archive.CLASSES[type(value).__name__])}
        changed = [f"{name}={label(x)}" for name, x in fields_of(value).items() if encode(x) != encode(usual[name])]
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, dict):
        return ", ".join(f"{name}={label(part)}" for name, part in value.items())
    if isinstance(value, Configured):
        return repr(value)
    data = encode(value)
    if not isinstance(data, dict):
        return data
    return (
        data.get("optimizer")
        or f"{data['own']}#{fingerprints.digest([json.dumps(data), fingerprints.source(value)])[:4]}"
    )


def write_whole(path: Path, content: bytes) -> None:
    """Replace `path` by `content`, or leave it as it was."""
    with archive.replacing(path) as file:
        file.write(content)
