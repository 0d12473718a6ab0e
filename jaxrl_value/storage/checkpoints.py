"""Checkpoints of a group of runs in training. The last two are kept, and one that cannot be read is never deleted."""

import contextlib
import itertools
import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import is_key
from jaxrl_value.errors import InputError
from jaxrl_value.parts.archive import Damaged, checksum, read_file, sync_folder, write_file

_RECORD, _STATE, _DRAFT = "record.npz", "state.npz", "partial"
# How the arrays of a state have changed since format 1.
_RENAMED = {
    ".view": ".timestep",
    ".gained": ".episode_return",
    ".tally": ".sums",
    ".agent.plan": ".agent.carry['plan']",
    ".agent.seed": ".agent.carry['noise']",
}
_ADDED = ".stray", ".sums.info", ".agent.given", ".agent.rollout.rest"


class Position(NamedTuple):
    """How far a group has come: steps of all envs, the metrics logged so far, and the seconds spent."""

    steps: int
    history: list[dict[str, Any]]
    seconds: float
    best: Any = None  # under keep="best", the arrays of each run's best policy so far


def _saved(folder: Path) -> list[Path]:
    """The finished checkpoints, newest first. Unlike `glob`, this fails if the folder cannot be listed."""
    paths = folder.iterdir() if folder.exists() else ()
    return sorted((path for path in paths if path.name.isdigit()), key=lambda path: -int(path.name))


def _layout(state: Any) -> str:
    leaves = jax.tree.leaves_with_path(state)
    return json.dumps([(jax.tree_util.keystr(path), x.shape[1:], str(x.dtype)) for path, x in leaves])


def save(folder: Path, state: Any, runs: int, position: Position) -> None:
    """Write the first `runs` rows of `state`. The checkpoint appears whole, by one rename, or not at all."""
    leaves = [np.asarray(jax.random.key_data(x) if is_key(x) else x)[:runs] for x in jax.tree.leaves(state)]
    draft, final = folder / _DRAFT, folder / str(position.steps)
    if final.exists():
        return
    logs = {name: np.stack([point[name] for point in position.history]) for name in next(iter(position.history), ())}
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        write_file(draft / _STATE, leaves)
        write_file(draft / _RECORD, {"position": tuple(position._replace(history=logs)), "layout": _layout(state)})  # type: ignore[arg-type]
        draft.rename(final)
        for made in folder, folder.parent, folder.parent.parent:
            sync_folder(made)
    except OSError as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise OSError(
            f"Could not write a checkpoint in {folder} ({error}). Is the disk full? Earlier checkpoints are kept: make "
            "room and run the same command again."
        ) from error
    for old in _saved(folder)[2:]:
        _remove(old)


def remove_all(folder: Path) -> None:
    """For a group whose result is safely written. Checkpoints that were set aside stay."""
    with contextlib.suppress(OSError):
        for path in _saved(folder):
            _remove(path)
        shutil.rmtree(folder / _DRAFT, ignore_errors=True)
        folder.rmdir()


def _remove(path: Path) -> None:
    """By way of the draft's name, so that half of a checkpoint never passes for a damaged one."""
    shutil.rmtree(draft := path.with_name(_DRAFT), ignore_errors=True)
    shutil.rmtree(path.rename(draft))


def restore(folder: Path, shapes: Any, runs: int) -> tuple[Any, Position] | None:
    """The newest sound checkpoint, if there is any. A damaged one is set aside; any other error changes nothing."""
    for path in _saved(folder):
        try:
            record = read_file(path / _RECORD)
            stored = _read_format_1(path, record) if "crc32" in record else read_file(path / _STATE)
            break
        except (Damaged, FileNotFoundError):
            names = (folder / f"damaged-{path.name}{f'-{i}' * (i > 1)}" for i in itertools.count(1))
            aside = path.rename(next(name for name in names if not name.exists()))
            warnings.warn(
                f"The checkpoint {path} is damaged, and is kept as {aside.name}. Going back to the one before it, or "
                "to the start.",
                stacklevel=2,
            )
    else:
        return None
    there, here = (_by_path(json.loads(layout)) for layout in (record["layout"], _layout(shapes)))
    arrays = dict(zip(there, stored, strict=True))
    if "crc32" in record:
        there, arrays = _migrated(there, arrays, here, runs)
    if there != here:
        raise InputError(f"{path} was written for other code. Finish it with that version, or choose another folder.")
    stored = [arrays[name] for name in here]

    def leaf(x: np.ndarray, like: Any) -> Any:
        x = x[np.minimum(np.arange(len(like)), runs - 1)] if len(like) > runs else x
        return jax.random.wrap_key_data(jnp.asarray(x), dtype=like.dtype) if is_key(like) else x

    likes, structure = jax.tree.flatten(shapes)
    position = Position(*record["position"])
    history = position.history
    if isinstance(history, dict):
        history = [dict(zip(history, point, strict=True)) for point in zip(*history.values(), strict=True)]
    history = [{name: values[:runs] for name, values in point.items()} for point in history]
    return jax.tree.unflatten(structure, list(map(leaf, stored, likes))), position._replace(history=history)


def _by_path(layout: list[Any]) -> dict[str, Any]:
    return {name: (tuple(shape), dtype) for name, shape, dtype in layout}


def _migrated(there: dict[str, Any], arrays: dict[str, Any], here: dict[str, Any], runs: int) -> tuple[Any, Any]:
    """A state of format 1 under today's names."""
    names = {old: old for old in there}
    for old in there.keys() - here.keys():
        names[old] = next((new + old.removeprefix(x) for x, new in _RENAMED.items() if old.startswith(x)), old)
    if _RENAMED[".agent.seed"] not in here:  # only held noise needs it
        names = {old: new for old, new in names.items() if new != _RENAMED[".agent.seed"]}
    added = {name: like for name, like in here.items() if name.startswith(_ADDED)}
    zeros = {name: np.zeros((runs, *shape), dtype) for name, (shape, dtype) in added.items()}
    return tuple(
        extra | {new: known[old] for old, new in names.items()} for extra, known in ((added, there), (zeros, arrays))
    )  # type: ignore[return-value]


def _read_format_1(path: Path, record: dict[str, Any]) -> list[np.ndarray]:
    """The arrays of a checkpoint that orbax wrote."""
    import orbax.checkpoint as ocp

    me = jax.process_index()  # each host reads its own groups, without waiting for the others
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    with tempfile.TemporaryDirectory() as scratch:
        state = path / "state"
        if set(str(state)) & set("[]\\*?"):  # orbax takes these for a pattern
            state = Path(shutil.copytree(state, Path(scratch) / "state"))
        try:
            with ocp.Checkpointer(
                ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
            ) as reader:
                stored = reader.restore(state)
        except Exception as error:  # orbax raises the same for damage and for an error that will pass
            raise OSError(
                f"Could not read the checkpoint {path} ({str(error)[:200]}). Nothing was changed. If this happens "
                "again, move it out of its folder to go on from the one before."
            ) from error
    if checksum([np.asarray(stored[name]) for name in sorted(stored, key=int)]) != record["crc32"]:
        raise Damaged(path)
    runs, layout = len(next(iter(stored.values()))), json.loads(record["layout"])
    return [
        np.asarray(stored[str(i)]) if str(i) in stored else np.zeros((runs, *shape), dtype)
        for i, (_, shape, dtype) in enumerate(layout)
    ]
