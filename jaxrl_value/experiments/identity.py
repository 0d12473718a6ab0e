"""What makes two experiments the same. Folders and reports both ask here.

An identity is flat JSON data: a value for each dotted name, such as "agent.gamma" or "env.max_steps". Built-in parts
count by their fields and a finite model by its numbers. A user's JAX code counts by the program that it traces, and a
host environment by its spaces, its settings and a seeded probe.
"""

import dataclasses
import functools
import importlib.metadata
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.effects import life
from jaxrl_value.agents.fields import as_traced
from jaxrl_value.backend.devices import Mode, on_cpu
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.binned import BinnedEnv
from jaxrl_value.envs.functions import FunctionEnv
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.envs.registry import own_entry
from jaxrl_value.experiments import fingerprints, probes
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.archive import encode, is_listed
from jaxrl_value.parts.node import fields_of
from jaxrl_value.parts.plain_data import is_plain
from jaxrl_value.parts.transition import Spec

Identity = dict[str, Any]
FROM_SPEC = "agent.code", "agent.raw_integers", "agent.channel_axes"  # what an agent's fields alone do not give


def of_fields(agent: Agent) -> Identity:
    return dict(_fields("agent", agent))


def has_own_parts(agent: Any) -> bool:
    return any(True for _ in _own_parts(agent))


def is_own_jax(env: Env) -> bool:
    """Whether this is a JAX environment that is no finite model, and that no id alone describes."""
    by_id = env.origin and isinstance(env.origin.source, str) and getattr(env.unwrapped, "mask", None) is None
    return not (env.on_host or by_id or env.model)


def is_own_env(env: Env) -> bool:
    """Whether a user's own code or objects take part in it."""
    if not env.on_host:
        return is_own_jax(env)
    if env.origin is None or not isinstance(name := env.origin.source, str):
        return True
    return bool(own_entry(name.rpartition(":")[2])) or not is_plain(env.origin.options)


def of_agent(agent: Agent, spec: Spec, code: Identity | None) -> Identity:
    """`code` is from `agent_code`. The spec's share is how the agent is told to read observations."""
    found = of_fields(agent) | ({"agent.code": code} if code else {})
    if getattr(agent, "normalize_observations", False) and spec.legacy_inputs and spec.num_states is None:
        found |= {"agent.raw_integers": True} if any(x.dtype.kind in "iu" for x in spec.leaves) else {}
    if spec.channels and hasattr(getattr(agent, "network", None), "convolutions"):
        found["agent.channel_axes"] = list(spec.channels)
    return found


def of_env(env: Env, code: Identity | None) -> Identity:
    """`code` is from `env_code`."""
    found: Identity = {"env.max_steps": env.spec.max_steps, "env.terminal_limit": _entry(env.terminal_limit, False)}
    inner = env.unwrapped
    if isinstance(env, BinnedEnv):
        found |= {"env.bins": list(env.bins), "env.bounds": [np.asarray(x).tolist() for x in (env.low, env.high)]}
    if not env.on_host:
        found["env.frame_stack"] = _entry(env.spec.frame_stack, 1)
    if mdp := env.model:
        return found | {"env.source": {"model": of_model(mdp)}}
    if isinstance(env, HostEnv):
        return found | {f"env.{name}": value for name, value in probes.describe(env).items()}
    if code or not isinstance(inner, FunctionEnv):
        numbers = inner.params if isinstance(inner, FunctionEnv) else inner.replace(origin=None)
        leaves = jax.tree.leaves_with_path(numbers)
        named = {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}
        return found | {"env.code": code} | {f"env.params.{name}".rstrip("."): _plain(x) for name, x in named.items()}
    assert env.origin is not None
    task: Any = inner.dynamics
    usual = {name: _plain(x) for name, x in fields_of(task.env.default_params).items()}
    found |= {f"env.{name}": _entry(_plain(x), usual[name]) for name, x in fields_of(inner.params).items()}
    for name, (value, default) in probes.constructor_options(env.origin).items():
        found[f"env.{name}"] = _entry(_plain(value), _plain(default))
    return found | {"env.source": env.origin.source}


def of_model(mdp: MDP) -> str:
    """A digest of what an environment draws from, which is the same however the model is stored."""
    rows = mdp.outcomes.rows().possible(mdp.legal)
    columns = (rows.spread(rows.pair), *rows.columns)
    typed = map(np.asarray, columns, (np.int32, np.int32, np.float32, np.float32, bool))
    return fingerprints.digest([*typed, np.array(mdp.legal.shape), np.asarray(mdp.start, np.float32)])


def agent_code(agent: Agent, spec: Spec) -> Identity | None:
    """What an agent with parts of a user's own computes, whatever its numbers; None if all are built in."""
    if not has_own_parts(agent):
        return None
    return _evidence(_own_code(agent), functools.partial(life, spec), as_traced(agent))


def agent_source(agent: Agent) -> str:
    """The "source" of `agent_code`, which needs no tracing."""
    return fingerprints.source(_own_code(agent))


def traces(*codes: Identity | None) -> str:
    """What `Env.traces` is for a setting with this code."""
    return "".join(code["trace"] for code in codes if code)


def env_code(env: Env) -> Identity | None:
    """What a user's JAX environment computes, whatever its parameters; None for any other."""
    if not is_own_jax(env):
        return None

    def episode(env: Env, key: jax.Array, action: jax.Array) -> Any:
        timestep = env.reset(key, 1)
        return timestep, env.step(key, timestep, action)

    inner = env.unwrapped.replace(origin=None)
    code = (inner.dynamics, inner.mask) if isinstance(inner, FunctionEnv) else type(inner)
    return _evidence(code, episode, inner, jax.random.key(0), np.zeros(1, np.int32))


def difference(there: Identity, here: Identity) -> str | None:
    """The first thing in which two identities differ, in words."""
    for name in differing(there, here):
        a, b = (plain(side.get(name)) for side in (there, here))
        if name.endswith(".probe"):
            return f"the environment is not shown to act alike under the same seed and actions ({name})"
        if name.endswith(".code"):
            return f"your own code, or data that it uses, is different ({name})"
        return f"{name} is {json.dumps(a)[:80]} there and {json.dumps(b)[:80]} here"
    return None


def differing(first: Identity, second: Identity) -> Iterator[str]:
    """The names that differ. One that only one side has, as after an upgrade, does not if it holds its default."""
    for name in sorted(first | second, key=lambda name: name.endswith((".code", ".probe"))):
        if name in first and name in second:
            if not _same(plain(first[name]), plain(second[name])):
                yield name
        elif not _is_default((first | second)[name]):
            yield name


def bucket(identity: Identity) -> str:
    """Identities that are the same have the same bucket."""
    firm = {name: x for name, x in identity.items() if not _is_default(x) and not _is_evidence(x)}
    return json.dumps(firm, sort_keys=True)


def part(identity: Identity, of_env: bool) -> Identity:
    return {name: value for name, value in identity.items() if name.startswith("env.") == of_env}


def plain(entry: Any) -> Any:
    return entry["default"] if _is_default(entry) else entry


def is_readable(entry: Any) -> bool:
    """Whether a person could tell something from this value."""
    return not isinstance(plain(entry), dict) and len(json.dumps(plain(entry))) <= 40


def _is_default(entry: Any) -> bool:
    return isinstance(entry, dict) and "default" in entry


def _is_evidence(entry: Any) -> bool:
    return isinstance(entry, dict) and ("trace" in entry or "steps" in entry)


def _entry(value: Any, default: Any) -> Any:
    return {"default": value} if value == default else value


def _same(first: Any, second: Any) -> bool:
    if not (_is_evidence(first) and _is_evidence(second)):
        return bool(first == second)
    if "steps" in first:
        return probes.agree(first, second)
    # Other libraries trace the same code differently, so then the code itself must be the same.
    upgraded = first["libraries"] != second["libraries"] and first["source"] == second["source"]
    return bool(first["trace"] == second["trace"] or upgraded)


def _evidence(code: Any, function: Callable[..., Any], *arguments: Any) -> Identity:
    source = fingerprints.source(code)  # first, since it makes JAX forget arrays that have changed
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    libraries = fingerprints.digest([_libraries(), Mode.now(), precision, on_cpu()])
    return {"trace": fingerprints.traced(function, *arguments), "source": source, "libraries": libraries}


@functools.cache
def _libraries() -> str:
    ours = sorted(Path(__file__).parent.parent.rglob("*.py"))
    versions = map(importlib.metadata.version, ("jax", "flax", "optax", "gymnax"))
    return fingerprints.digest([*versions, *(file.read_bytes() for file in ours)])


def _fields(name: str, value: Any, usual: bool = False) -> Iterator[tuple[str, Any]]:
    """`usual` says that `value` is its field's default."""
    fields = fields_of(value)
    entry: Any
    if dataclasses.is_dataclass(value):
        entry, defaults = (
            type(value).__name__ if is_listed(value) else "own",
            {f.name: f.default for f in dataclasses.fields(value)},
        )
    else:
        entry, defaults = list(fields) or _plain(value), {}
    yield name, {"default": entry} if usual else entry
    for field, inner in fields.items():
        yield from _fields(f"{name}.{field}", inner, usual or _equal(inner, defaults.get(field, dataclasses.MISSING)))


def _equal(value: Any, default: Any) -> bool:
    if dataclasses.is_dataclass(value) and type(value) is type(default):
        return value is default or all(map(_equal, fields_of(value).values(), fields_of(default).values()))
    return value is default or (default is not dataclasses.MISSING and _plain(value) == _plain(default) != "own")


def _plain(value: Any) -> Any:
    """A value as JSON data. Numbers that are equal are written alike, and a user's object is just "own"."""
    if isinstance(value, np.ndarray | jax.Array):
        is_small = value.size <= 8 and not jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return _plain(np.asarray(value).tolist()) if is_small else {"array": fingerprints.digest([value])}
    if isinstance(value, list | tuple):
        return [_plain(x) for x in value]
    if isinstance(value, Mapping):
        return {"dict": {str(name): _plain(x) for name, x in value.items()}}
    if not is_listed(value):
        return "own"
    data = encode(value)
    if isinstance(data, dict) and "optimizer" in data:
        return repr(value) if "keywords" in data else data["optimizer"]
    if isinstance(data, float):  # runs compute in float32
        return int(data) if data.is_integer() else float(str(np.float32(data)))
    return data


def _own_parts(value: Any) -> Iterator[Any]:
    if not is_listed(value):
        yield value
    elif dataclasses.is_dataclass(value) or isinstance(value, list | tuple):
        for inner in value if isinstance(value, list | tuple) else fields_of(value).values():
            yield from _own_parts(inner)


def _own_code(agent: Agent) -> list[Any]:
    return [_without_numbers(part) for part in _own_parts(agent)]


def _without_numbers(part: Any) -> Any:
    """A part's code. The fields that are plain values count by themselves, and may vary within one program."""
    if not dataclasses.is_dataclass(part) or isinstance(part, nn.Module):
        return part
    return type(part), [_without_numbers(own) for x in fields_of(part).values() for own in _own_parts(x)]
