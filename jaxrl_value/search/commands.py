"""An agent and an environment as a `jaxrl-value train` command.

Each value is read back as the command line would read it, so a command is either right or absent.
"""

import contextlib
import dataclasses
import math
import shlex
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.components import parse
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.agents.optimizers import OPTIMIZERS
from jaxrl_value.agents.recipes import _BUILT_IN, RECIPES, agent_names, make_agent, recipe_of
from jaxrl_value.backend.trees import is_key
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.registry import HOST_PREFIX, is_model_file, own_entry, with_options
from jaxrl_value.errors import InputError
from jaxrl_value.experiments import identity
from jaxrl_value.experiments.labels import label
from jaxrl_value.experiments.plan import ENV_PREFIX, Sweep
from jaxrl_value.parts.archive import encode, is_listed
from jaxrl_value.parts.node import fields_of
from jaxrl_value.parts.registry import OWN

_ROUNDS = 8  # `make_agent` bends its presets to what is set, so setting one field can move another


def command_for(sweep: Sweep, modules: Sequence[str] = ()) -> str | None:
    """For a sweep without a grid. `modules` register a user's names; by default, those of its classes are taken."""
    agent, env = sweep.agent, sweep.env
    for name in _names(agent, bool(modules)):
        with contextlib.suppress(InputError):
            fields = _overrides(name, agent, env)
            words = [word for module in modules or _modules(agent) for word in ("--import", module)]
            words += "train", name, _source(env, bool(modules))
            for option, values in ("--set", fields), ("--env-set", _options(env)):
                words += [
                    word for field, x in values.items() for word in (option, f"{field}={_checked_text(field, x)}")
                ]
            count, episodes = len(sweep.seeds), sweep.evaluation.episodes
            words += "--seeds", str(count) if sweep.seeds == list(range(count)) else _listed(sweep.seeds)
            return shlex.join(["jaxrl-value", *words, *("--eval-episodes", str(episodes)) * bool(episodes)])
    return None


def _names(agent: Agent, imported: bool) -> list[str]:
    """Those that make this class of agent. Where a variant was registered is known only if it was `imported`."""
    names = [name for name in agent_names() if recipe_of(name).kind is type(agent)]
    sure = [name for name in names if imported or name not in RECIPES or name in _BUILT_IN]
    return sorted(sure, key=lambda name: name != agent.name)[:2]


def _overrides(name: str, agent: Agent, env: Env) -> dict[str, Any]:
    """The fields with which `make_agent` gives this agent."""
    fields: dict[str, Any] = {}
    wanted = agent.replace(name=agent.name or name)
    for _ in range(_ROUNDS):
        if not (found := dict(_differences(make_agent(name, env, **fields), wanted))):
            return fields
        fields |= {field: x for field, x in found.items() if "." not in field} or found
    raise InputError("No fields give this agent.")


def _differences(made: Any, wanted: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, x in fields_of(wanted).items():
        there = fields_of(made)[name]
        if type(there) is type(x) and dataclasses.is_dataclass(x):
            yield from _differences(there, x, f"{prefix}{name}.")
        elif not _same(there, x):
            yield prefix + name, x


def _same(first: Any, second: Any) -> bool:
    """A function is described only roughly, so it must be the very same."""
    if dataclasses.is_dataclass(first) or dataclasses.is_dataclass(second):
        return type(first) is type(second) and not any(_differences(first, second))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    return first is second or (is_listed(first) and encode(first) == encode(second))


def _options(env: Env) -> dict[str, Any]:
    """Those of `env`, with arrays as tuples, provided that these make the same environment."""
    options = env.origin.options if env.origin else {}
    written = {name: _unboxed(x, arrays=True) for name, x in options.items()}
    if arrays := {name: x for name, x in written.items() if not _same(x, _unboxed(options[name]))}:
        try:
            given, again = (identity.of_env(x, identity.env_code(x)) for x in (env, with_options(env, **arrays)))
        except Exception as error:  # a constructor can raise anything
            raise InputError("This environment needs arrays, which cannot be written as text.") from error
        # A host environment's keyword counts with its type, which may differ as long as nothing else does.
        if set(identity.differing(given, again)) - {ENV_PREFIX + name for name in arrays if env.on_host}:
            raise InputError("This environment takes a tuple otherwise than an array.")
    return written


def _unboxed(value: Any, arrays: bool = False) -> Any:
    """With Python's scalars for NumPy's and JAX's. With `arrays`, those become tuples too."""
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not is_key(value) and (arrays or not value.ndim):
        return _unboxed(value.tolist(), arrays)
    if type(value) is dict:
        return {name: _unboxed(x, arrays) for name, x in value.items()}
    return tuple(_unboxed(x, arrays) for x in value) if type(value) in (list, tuple) else value


def _checked_text(field: str, value: Any) -> str:
    value = _unboxed(value)
    bare = [value] if isinstance(value, str) and value.isprintable() and value else []
    for text in *bare, _text(value):
        read = parse(text)
        if _same(OPTIMIZERS.get(read) if field == "optimizer" and isinstance(read, str) else read, value):
            return text
    raise InputError(f"{field} cannot be written as text.")


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_text, value))}{',' * (len(value) == 1)})"
    if dataclasses.is_dataclass(value):
        usual = {field.name: field.default for field in dataclasses.fields(value)}
        changed = (f"{name}={_text(x)}" for name, x in fields_of(value).items() if not _same(x, usual[name]))
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, float) and math.isinf(value):  # "inf" would be read as a word
        return "1e999" if value > 0 else "-1e999"
    return repr(value) if isinstance(value, str | dict) else str(label(value))


def _modules(agent: Agent) -> list[str]:
    """What `--import` must load for the agent's own classes."""
    kinds = [type(part) for part in (agent, *all_fields(agent).values())]
    names = [
        kind.__module__ for kind in kinds if kind in OWN.values() or (kind is type(agent) and not is_listed(agent))
    ]
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names if not name.startswith("flax.")}
    if "__main__" in files or None in files.values():
        raise InputError("A command cannot import a script's own classes.")
    return [name if "." in name or str(file).endswith("__init__.py") else str(file) for name, file in files.items()]


def _source(env: Env, imported: bool) -> str:
    if not (env.origin and isinstance(source := env.origin.source, str)):
        raise InputError("This environment has no id.")
    if env.on_host and not imported and own_entry(source.removeprefix(HOST_PREFIX)):
        raise InputError("This id is registered by a user's code.")
    return f"./{source}" if is_model_file(source) and source.startswith("-") else source


def _listed(seeds: list[int]) -> str:
    is_range = seeds == list(range(seeds[0], seeds[0] + len(seeds)))
    return f"{seeds[0]}-{seeds[-1]}" if is_range else ",".join(map(str, seeds))
