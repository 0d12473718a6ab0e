"""Run folders: settings.json, a result file for each finished group of runs, and checkpoints for the others."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from jaxrl_value import __version__
from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import COMMON_OPTIONS, HOST_PREFIX, leniently
from jaxrl_value.errors import InputError
from jaxrl_value.experiments import format_1
from jaxrl_value.experiments.identity import of_model
from jaxrl_value.experiments.plan import ENV_PREFIX, Evaluation, Grid, Sweep
from jaxrl_value.loop.core import check_pair
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.archive import (
    FORMAT,
    Damaged,
    check_format,
    decode,
    has_foreign,
    pack,
    read_file,
    sync_folder,
    unpack,
    write_whole,
)
from jaxrl_value.storage import checkpoints
from jaxrl_value.storage.descriptions import describe_env, is_stored_model
from jaxrl_value.storage.ledger import Foreigner, Ledger
from jaxrl_value.storage.models import read_model, write_model
from jaxrl_value.storage.results import Result

SETTINGS, SEARCH, _LOCK, _MODEL = "settings.json", "search.json", ".lock", "model.npz"
_OURS_TO_BE = re.compile(
    rf"({SETTINGS}|{SEARCH}|{_MODEL})(\.\w+)?\.partial|{_MODEL}"
)  # what a first call leaves if it is killed
_LOGS = re.compile(r"\..*|.*\.(log|out|err|txt|jsonl|[oe]\d+)|.*tfevents.*|logs?|std(out|err)", re.IGNORECASE)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()

    def ledger(self) -> Ledger | None:
        """None if nothing has been started here."""
        file = self.path / SETTINGS
        try:
            stored = json.loads(file.read_bytes())
            check_format(stored["format"], self.path)
            return Ledger.of(stored)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(file) from error

    def sweep_of(self, agent: Agent, env: Env, seeds: Any, grid: Grid, **options: Any) -> Sweep:
        """A request for this folder, checked."""
        check_pair("train", agent, env)
        if (ledger := self.ledger()) and ledger.rules == 1:
            return Sweep.of(format_1.agent_of_format_1(agent, env, ledger.agent), env, seeds, grid, rules=1, **options)
        return Sweep.of(agent, env, seeds, grid, **options)

    def has_begun(self, sweep: Sweep) -> bool:
        """Whether the ledger lists one of the request's points of the grid."""
        if (ledger := self.ledger()) is None:
            return False
        listed = [entry["labels"] for entry in ledger.settings]
        return any(setting.labels in listed for setting in sweep.settings)

    def admit(self, sweep: Sweep) -> tuple[Ledger, list[int]]:
        """The ledger with the request's settings, and their numbers. Nothing is written."""
        if (ledger := self.ledger()) is None:
            self.check_unused()
        ledger = ledger or Ledger.empty(sweep)
        try:
            if ledger.identity is None and is_stored_model(ledger.env) and sweep.env.origin and sweep.env.origin.mdp:
                there, here = read_model(self.path / _MODEL), sweep.env.origin.mdp
                if there.max_steps != here.max_steps:
                    raise Foreigner(f"the model's max_steps is {there.max_steps} there and {here.max_steps} here")
                if of_model(there) == of_model(here):  # format 1 described every model by its padded arrays
                    ledger.env["source"] = describe_env(sweep.env)["source"]
            return ledger, ledger.admit(sweep)
        except Foreigner as other:
            longer = ", and to go on from these runs pass this one as start_from" * ("total_steps" in str(other))
            raise InputError(
                f"{self.path} holds runs with other settings: {other}. Choose another folder{longer}."
            ) from None

    def check_unused(self) -> None:
        """Refuse a file, or a folder that holds more than logs."""
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        names = {path.name for path in self.path.iterdir()}
        others = [n for n in names if not _LOGS.fullmatch(n) and not (_LOCK in names and _OURS_TO_BE.fullmatch(n))]
        if others:
            raise InputError(f"{self.path} holds other files, such as {max(others)}. Choose a new or empty folder.")

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder for writing. The system frees the lock when the process ends, however it ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Wait for it, or choose another folder."
            ) from None
        with lock:
            yield

    def write_ledger(self, ledger: Ledger, env: Env) -> None:
        if is_stored_model(ledger.env) and env.model and not (self.path / SETTINGS).exists():
            write_model(self.path / _MODEL, env.model)
        names = "jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy"
        versions = {"jaxrl_value": __version__, "python": platform.python_version()}
        versions |= {name: importlib.metadata.version(name) for name in names}
        fields = {"format": FORMAT, "versions": versions, **vars(ledger)}
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
        write_whole(self.path / SETTINGS, ("{\n" + ",\n".join(lines) + "\n}\n").encode())
        sync_folder(self.path.parent)

    def checkpoints(self, group: int) -> Path:
        return self.path / "checkpoints" / f"{group:05d}"

    def _file(self, kind: str, group: int) -> Path:
        return self.path / f"{kind}/{group:05d}.npz"

    def read(self, group: int, asked: Evaluation | None = None) -> Result | None:
        """A finished group. Its scores are left out if others are `asked` for."""
        file = self._file("results", group)
        try:
            content = file.read_bytes()
        except FileNotFoundError:
            return None

        def whole() -> Result:
            try:
                return Result.of(**unpack(content, file))
            except Damaged as error:
                raise InputError(f"{error} Move it away and run the same command again to redo its runs.") from error

        try:
            short = read_file(self._file("scores", group))
        except (FileNotFoundError, Damaged):  # it can be made again
            short = None
        if short is None or short["crc32"] != zlib.crc32(content):
            return whole() if asked is None or asked.episodes is None else dataclasses.replace(whole(), scores=None)
        table = short["table"]
        metrics, scores = (
            {name: table[kind][name] for name in table.dtype[kind].names} for kind in ("metrics", "scores")
        )
        fit = asked is None or asked.episodes == short["episodes"]
        return Result(table["runs"], lambda: whole().policy, table["diverged"], metrics, scores if fit else None)

    def write(self, group: int, result: Result) -> None:
        self._write(self._file("results", group), result.stored())
        checkpoints.remove_all(self.checkpoints(group))

    def write_scores(self, group: int, result: Result, episodes: int | None) -> None:
        """With all else that a report needs, in one array, so that thousands of groups open quickly."""
        assert result.scores
        columns = {"runs": result.runs, "diverged": result.diverged}
        table = _table(columns | {"metrics": _table(result.metrics), "scores": _table(result.scores)})
        crc32 = zlib.crc32(self._file("results", group).read_bytes())
        self._write(self._file("scores", group), {"table": table, "episodes": episodes, "crc32": crc32})

    def _write(self, file: Path, value: Any) -> None:
        try:
            if not file.parent.exists():
                file.parent.mkdir(exist_ok=True)
                sync_folder(self.path)
            write_whole(file, pack(value))
        except OSError as error:
            raise OSError(
                f"Could not write {file}: {error.strerror}. Make room and run the same command again."
            ) from error

    def make_env(self, ledger: Ledger) -> Env:
        """The stored environment, if making it runs none of a user's code."""
        stored = ledger.env
        source, options = stored["source"], {name: decode(value) for name, value in stored["options"].items()}
        if is_stored_model(stored):
            source = model = read_model(self.path / _MODEL)
            swept = {name for entry in ledger.settings for name in entry["values"] if name.startswith(ENV_PREFIX)}
            given = {*options, *(name.removeprefix(ENV_PREFIX) for name in swept)}
            if model.grid and given - {*COMMON_OPTIONS, "start"}:  # those of a text map
                source, options = "Gridworld", options | {"desc": model.grid.rows}
        # Gymnasium imports the module of an id such as "module:Env-v0".
        known = isinstance(source, MDP) or (isinstance(source, str) and ":" not in source.removeprefix(HOST_PREFIX))
        if not known or has_foreign(options):
            raise InputError(
                f"{stored['name']} is your own environment, and files hold no code. Pass jv.load(..., env=)."
            )
        env = format_1.env_of_format_1(source, options) if ledger.rules == 1 else leniently(source, options)[0]
        return env.replace(origin=env.origin and dataclasses.replace(env.origin, name=stored["name"]))


def _table(columns: dict[str, np.ndarray]) -> np.ndarray:
    """A structured array with a row for each run."""
    table = np.empty(len(next(iter(columns.values()))), [(name, x.dtype, x.shape[1:]) for name, x in columns.items()])
    for name, x in columns.items():
        table[name] = x
    return table
