"""Checkpoints of a group of runs in training, through orbax. The last two are kept."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.errors import InputError
from jaxrl_value.parts.transition import is_key
from jaxrl_value.sweeps.encoding import checksum, pack, unpack, write_whole

_RECORD = "record.npz"


class Position(NamedTuple):
    """How far a group has come: steps of all envs, the metrics logged so far, and the seconds spent."""

    steps: int
    history: list[dict[str, Any]]
    seconds: float


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    me = jax.process_index()  # each host saves its own groups, without waiting for the others
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _saved(folder: Path) -> list[Path]:
    """The finished checkpoints, newest first."""
    return sorted((path for path in folder.glob("*") if path.name.isdigit()), key=lambda path: -int(path.name))


def _layout(state: Any) -> str:
    leaves = jax.tree.leaves_with_path(state)
    return json.dumps([(jax.tree_util.keystr(path), x.shape[1:], str(x.dtype)) for path, x in leaves])


def save(folder: Path, state: Any, runs: int, position: Position) -> None:
    """Write the first `runs` rows of `state`. The checkpoint appears whole, by one rename, or not at all."""
    leaves = [np.asarray(jax.random.key_data(x) if is_key(x) else x)[:runs] for x in jax.tree.leaves(state)]
    draft, final = folder / "partial", folder / str(position.steps)
    if final.exists():
        return
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        with _checkpointer() as checkpointer:
            checkpointer.save(draft / "state", {str(i): x for i, x in enumerate(leaves) if x.size})
        record = {"position": jax.device_get(tuple(position)), "crc32": checksum(leaves), "layout": _layout(state)}
        write_whole(draft / _RECORD, pack(record))
        draft.rename(final)
    except (OSError, ValueError) as error:  # orbax's storage layer reports a full disk as a ValueError
        shutil.rmtree(draft, ignore_errors=True)
        raise OSError(
            f"Could not write a checkpoint in {folder}. Is the disk full? Earlier checkpoints are kept: make room and "
            f"run the same command again. ({str(error)[:200]})"
        ) from error
    for old in _saved(folder)[2:]:
        shutil.rmtree(old)


def restore(folder: Path, shapes: Any, runs: int) -> tuple[Any, Position] | None:
    """The newest sound checkpoint, if there is any. A damaged one is set aside."""
    for path in _saved(folder):
        try:
            record = unpack((path / _RECORD).read_bytes(), path)
            with _checkpointer() as checkpointer:
                stored = checkpointer.restore(path / "state")
            if checksum([np.asarray(stored[name]) for name in sorted(stored, key=int)]) == record["crc32"]:
                break
        except Exception:  # a damaged file can make orbax raise nearly anything
            pass
        warnings.warn(
            f"The checkpoint {path} is damaged. Going back to the one before it, or to the start.", stacklevel=2
        )
        shutil.rmtree(folder / "damaged", ignore_errors=True)
        path.rename(folder / "damaged")
    else:
        return None
    if shapes.stray is not None and record["layout"] == _layout(shapes.replace(stray=None)):  # format 1 lacks it
        stored[str(len(jax.tree.leaves(shapes)) - 1)] = np.zeros((runs, *shapes.stray.shape[1:]), shapes.stray.dtype)
    elif record["layout"] != _layout(shapes):
        raise InputError(f"{path} was written for other code. Finish it with that version, or delete it to start anew.")

    def leaf(i: int, like: Any) -> Any:
        x = np.asarray(stored[str(i)]) if like.size else np.zeros((runs, *like.shape[1:]), like.dtype)
        x = x[np.minimum(np.arange(len(like)), runs - 1)] if len(like) > runs else x
        return jax.random.wrap_key_data(jnp.asarray(x), dtype=like.dtype) if is_key(like) else x

    likes, structure = jax.tree.flatten(shapes)
    steps, history, seconds = record["position"]
    history = [{name: values[:runs] for name, values in metrics.items()} for metrics in history]
    return jax.tree.unflatten(structure, [leaf(i, x) for i, x in enumerate(likes)]), Position(steps, history, seconds)
