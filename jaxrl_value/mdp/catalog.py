"""Finding a model by its id or its file."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxrl_value.errors import InputError, unknown
from jaxrl_value.mdp import generated, gridworlds, toy_text
from jaxrl_value.mdp.csv_header import is_table
from jaxrl_value.mdp.model import MDP
from jaxrl_value.mdp.text_map import read_text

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
FILE_TYPES = (".csv", ".tsv", ".txt")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_READ = "A model is read from a table of transitions (.csv, .tsv or .txt) or from a map (.txt)."


def make_model(id_or_path: str | os.PathLike[str], /, **options: Any) -> MDP:
    """A model by its id in `MODELS`, from a table of transitions (.csv, .tsv or .txt), or from a map (.txt)."""
    source = str(id_or_path)
    if source in MODELS:
        return _call(MODELS[source], options)
    path = Path(source)
    if path.suffix.lower() in FILE_TYPES:
        return _call(_reader(path), options).replace(name=path.stem)
    refuse_other_file(source)
    if os.path.isfile(source):
        raise InputError(f"The name of {source} does not tell its type. {_READ}")
    raise unknown("finite model", source, MODELS)


def refuse_other_file(source: str) -> None:
    """Refuse what is named like a file of a type that holds no model. An id such as Gridworld-3.5 is not."""
    suffix = Path(source).suffix.lower()
    if suffix in _WORKBOOKS:
        raise InputError(f"{source} is a workbook. Save its sheet of transitions as CSV (UTF-8). {_READ}")
    if re.fullmatch(r"\.[a-z][a-z0-9]*", suffix) and suffix not in FILE_TYPES:
        raise InputError(f"{source} is a {suffix} file. {_READ} Give arrays to MDP.from_arrays or MDP.from_sparse.")


def _reader(path: Path) -> Callable[..., MDP]:
    """What builds the model in a file. A .txt file holds a table if a row names several of its columns."""
    if path.suffix.lower() == ".txt":
        text = read_text(path)
        if not is_table(text):
            return functools.partial(gridworlds.gridworld, text)

    def build(start: Any = None) -> MDP:
        return MDP.from_csv(path, start=None if start is None else str(start))

    return build


def _call(build: Callable[..., MDP], options: dict[str, Any]) -> MDP:
    known = inspect.signature(build).parameters
    for option in options:
        if option not in known:
            raise unknown("option", option, known)
    return build(**options)
