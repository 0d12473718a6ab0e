"""Run folders: settings.json, a result file for each finished group of runs, and checkpoints for the others."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from jaxrl_value import __version__
from jaxrl_value.agents.base import Agent
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import COMMON_OPTIONS, HOST_PREFIX, is_model_file, make_env
from jaxrl_value.errors import InputError
from jaxrl_value.loop.core import check_pair
from jaxrl_value.models import MDP
from jaxrl_value.sweeps import migrations
from jaxrl_value.sweeps.encoding import FORMAT, Foreign, check_format, decode, encode, pack, unpack, write_whole
from jaxrl_value.sweeps.plan import ENV_PREFIX, Sweep
from jaxrl_value.sweeps.results import Result

SETTINGS, _LOCK, _MODEL = "settings.json", ".lock", "model.npz"
_BEFORE_SETTINGS = {_LOCK, _MODEL, f"{_MODEL}.partial", f"{SETTINGS}.partial"}


def describe(agent: Agent, env: Env) -> dict[str, Any]:
    """What makes two requests the same, apart from their seeds and grid."""
    source, options = (env.origin.source, env.origin.options) if env.origin else (env, {})
    if is_model_file(source) or isinstance(source, MDP):  # by content, wherever the file lies
        source = {"model": [encode(x)["crc32"] for x in jax.tree.leaves(env.mdp)]}
    elif not isinstance(source, str):
        source = encode(source)
    return {"agent": encode(agent), "env": {"name": env.name, "source": source, "options": encode(options)["dict"]}}


def _request(sweep: Sweep) -> dict[str, Any]:
    grid = [[name, encode(values)] for name, values in sweep.grid.items()]
    return describe(sweep.agent, sweep.env) | {"seeds": sweep.seeds, "grid": grid}


def difference(old: Any, new: Any, path: str = "") -> str | None:
    """The first place where two descriptions differ."""
    if isinstance(old, dict) and isinstance(new, dict) and old.get("class") == new.get("class"):
        inner = (difference(old.get(k), new.get(k), path if k == "fields" else f"{path}.{k}") for k in old | new)
        return next(filter(None, inner), None)
    return None if old == new else f"{path[1:]} is {json.dumps(old)[:80]} there and {json.dumps(new)[:80]} here"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()

    def settings(self) -> dict[str, Any]:
        file = self.path / SETTINGS
        if not file.is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {SETTINGS}.")
        try:
            settings = json.loads(file.read_bytes())
            check_format(settings["format"], self.path)
            return {key: settings[key] for key in ("format", "agent", "env", "seeds", "grid", "groups")}
        except InputError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is damaged, or was not written by jaxrl_value ({error!r}).") from error

    def sweep_of(self, agent: Agent, env: Env, seeds: Any, grid: Any) -> Sweep:
        """A request for this folder, checked."""
        check_pair("train", agent, env)
        if not (self.path / SETTINGS).exists() or (stored := self.settings())["format"] > 1:
            return Sweep.of(agent, env, seeds, grid)
        return Sweep.of(migrations.agent_of_format_1(agent, env, stored["agent"]), env, seeds, grid, 1)

    def check(self, sweep: Sweep) -> None:
        """Refuse a folder that holds anything but this very sweep."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a folder.")
        if (self.path / SETTINGS).exists():
            stored = {key: value for key, value in self.settings().items() if key not in ("format", "groups")}
            request, options = _request(sweep), stored["env"]["options"]
            if sweep.format == 1:
                for name in options.keys() - request["env"]["options"].keys():
                    if migrations.is_idle(sweep.env, name, decode(options[name])):
                        del options[name]
            if found := difference(stored, request):
                raise InputError(f"{self.path} holds runs with other settings: {found}. Choose another folder.")
        elif (names := {path.name for path in self.path.glob("*")}) and not {_LOCK} <= names <= _BEFORE_SETTINGS:
            raise InputError(f"{self.path} holds other files, such as {max(names)}. Choose a new or empty folder.")

    @contextlib.contextmanager
    def claim(self, sweep: Sweep) -> Iterator[None]:
        """Hold the folder for writing. The system frees the lock when the process ends, however it ends."""
        self.check(sweep)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.path / _LOCK).acquire(timeout=0)
        except filelock.Timeout:
            raise InputError(
                f"Another process is writing {self.path}. Wait for it, or choose another folder."
            ) from None
        with lock:
            self.check(sweep)
            yield

    def groups(self, sweep: Sweep, propose: Callable[[], list[list[int]]]) -> list[list[int]]:
        """How the runs are grouped: as stored, so that a resumed run rounds alike, or else as proposed."""
        if not (self.path / SETTINGS).exists():
            request, proposal = _request(sweep), propose()
            if isinstance(request["env"]["source"], dict) and "model" in request["env"]["source"]:
                write_whole(self.path / _MODEL, pack(sweep.env.mdp))
            names = "jax", "jaxlib", "flax", "optax", "gymnax", "gymnasium", "numpy", "orbax-checkpoint"
            versions = {"jaxrl_value": __version__, "python": platform.python_version()}
            versions |= {name: importlib.metadata.version(name) for name in names}
            settings = {"format": FORMAT, "versions": versions, **request, "groups": proposal}
            write_whole(self.path / SETTINGS, json.dumps(settings, indent=1).encode())
        return self.settings()["groups"]

    def holds_model(self) -> bool:
        return (self.path / _MODEL).exists()

    def checkpoints(self, group: int) -> Path:
        return self.path / "checkpoints" / f"{group:05d}"

    def _result_file(self, group: int) -> Path:
        return self.path / "results" / f"{group:05d}.npz"

    def read(self, group: int) -> Result | None:
        file = self._result_file(group)
        if not file.exists():
            return None
        try:
            return Result(**unpack(file.read_bytes(), file))
        except InputError as error:
            raise InputError(f"{error} Delete it and run the same command again to redo its runs.") from error

    def write(self, group: int, result: Result) -> None:
        file = self._result_file(group)
        try:
            file.parent.mkdir(exist_ok=True)
            write_whole(file, pack(result._asdict()))
        except OSError as error:
            raise OSError(
                f"Could not write {file}: {error.strerror}. Make room and run the same command again."
            ) from error
        shutil.rmtree(self.checkpoints(group), ignore_errors=True)

    def make_env(self) -> Env:
        """The stored environment, if making it runs none of a user's code."""
        settings = self.settings()
        stored = settings["env"]
        source, options = stored["source"], {name: decode(value) for name, value in stored["options"].items()}
        if isinstance(source, dict) and "model" in source:
            source = model = unpack((self.path / _MODEL).read_bytes(), self.path / _MODEL)
            swept = [name.removeprefix(ENV_PREFIX) for name, _ in settings["grid"] if name.startswith(ENV_PREFIX)]
            if model.grid and {*options, *swept} - {*COMMON_OPTIONS, "start"}:  # those of a text map
                source, options = "Gridworld", options | {"desc": model.grid.rows}
        # Gymnasium imports the module of an id such as "module:Env-v0".
        known = isinstance(source, MDP) or (isinstance(source, str) and ":" not in source.removeprefix(HOST_PREFIX))
        if not known or any(isinstance(x, Foreign) for x in jax.tree.leaves(options)):
            raise InputError(
                f"{stored['name']} is your own environment, and files hold no code. Pass jv.load(..., env=)."
            )
        env = migrations.env_of_format_1(source, options) if settings["format"] == 1 else make_env(source, **options)
        return env.replace(origin=env.origin and dataclasses.replace(env.origin, name=stored["name"]))
