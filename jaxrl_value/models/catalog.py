"""Finding a model by its id or its file."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.models import generated, gridworlds, toy_text
from jaxrl_value.models.mdp import MDP
from jaxrl_value.models.text_map import read_text

MODELS: dict[str, Callable[..., MDP]] = {
    "TwoCell": gridworlds.two_cell,
    "FrozenLake-v1": gridworlds.frozen_lake,
    "FrozenLake8x8-v1": gridworlds.frozen_lake_8x8,
    "CliffWalking-v1": toy_text.cliff_walking,
    "CliffWalkingSlippery-v1": toy_text.cliff_walking_slippery,
    "Taxi-v4": toy_text.taxi,
    "Gridworld-3.5": gridworlds.gridworld_3_5,
    "Gridworld-4.1": gridworlds.gridworld_4_1,
    "Gridworld": gridworlds.gridworld,
    "Forest": generated.forest,
    "RandomMDP": generated.random_mdp,
}


def make_model(id_or_path: str | os.PathLike[str], /, **options: Any) -> MDP:
    """A model by its id in `MODELS`, from a .csv file of transitions, or from a .txt map."""
    source = str(id_or_path)
    if source in MODELS:
        return _call(MODELS[source], options)
    refuse_workbook(source)
    path = Path(source)
    if path.suffix.lower() not in _READERS:
        raise unknown("finite model", source, MODELS)
    return _call(_READERS[path.suffix.lower()](path), options).replace(name=path.stem)


def refuse_workbook(source: str) -> None:
    if Path(source).suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{source} is a workbook. Save its sheet of transitions as CSV (UTF-8), and give that file.")


def _csv_builder(path: Path) -> Callable[..., MDP]:
    def build(start: Any = None) -> MDP:
        return MDP.from_csv(path) if start is None else MDP.from_csv(path, start=str(start))

    return build


def _map_builder(path: Path) -> Callable[..., MDP]:
    return functools.partial(gridworlds.gridworld, read_text(path))


_READERS = {".csv": _csv_builder, ".tsv": _csv_builder, ".txt": _map_builder}


def _call(build: Callable[..., MDP], options: dict[str, Any]) -> MDP:
    known = inspect.signature(build).parameters
    for option in options:
        if option not in known:
            raise unknown("option", option, known)
    return build(**options)
