"""Describing an environment that cannot be traced, well enough to tell it from another."""

import contextlib
import inspect
import os
import random
import re
import time
from typing import Any

import jax
import numpy as np

from jaxrl_value.envs.base import Origin
from jaxrl_value.envs.episodes import Episodes
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.envs.trials import global_draws_undone
from jaxrl_value.experiments import fingerprints
from jaxrl_value.parts.registry import is_own

_BLOCK, _BLOCKS, _SECONDS = 16, 32, 0.25  # a probe stops after 512 steps, or after the block that passes this time


def describe(env: HostEnv) -> dict[str, Any]:
    """A host environment's spaces and settings, and what it does under seeded random actions."""
    spec = env.spec
    found: dict[str, Any] = {
        "observations": [f"{x.dtype}{list(x.shape)}" for x in spec.leaves],
        "spaces": {
            "of": fingerprints.digest([spec.spaces.paths, *map(_values, (*spec.spaces.discrete, spec.spaces.action))])
        },
        "episodic_life": env.lives or {"default": False},
    }
    if hasattr(env.vector, "keywords"):  # Atari, whose options say it all
        defaults = inspect.signature(env.vector.func).parameters  # type: ignore[attr-defined]
        options = [(name, x) for name, x in env.vector.keywords.items() if "thread" not in name]
        found = {name: {"default": x} if x == defaults[name].default else x for name, x in sorted(options)} | found
        return found | {"source": env.vector.args[0]}  # type: ignore[attr-defined]
    with global_draws_undone():
        (settings, steps), (again, repeated) = _examine(env), _examine(env)
    probe = {"steps": steps, "source": fingerprints.source(env.vector.factory)}  # type: ignore[attr-defined]
    if not agree(probe, {"steps": repeated, "source": None}):  # it ignores its seed
        probe["steps"] = []
    # What differs between two instances, such as a port or a serial number, is no setting.
    return found | {name: value for name, value in settings.items() if again.get(name) == value} | {"probe": probe}


def agree(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two probes are of one environment. If either could not be taken, the code itself must be the same."""
    if not (shared := min(len(first["steps"]), len(second["steps"]))):
        return bool(first["source"] == second["source"])
    return bool(np.allclose(first["steps"][:shared], second["steps"][:shared], rtol=1e-5, atol=1e-7))


def constructor_options(origin: Origin) -> dict[str, tuple[Any, Any]]:
    """The value and the default of each argument that a gymnax id's constructor was given."""
    from gymnax.registration import _registry

    taken = inspect.signature(_registry[origin.source]).parameters
    return {name: (origin.options.get(name, p.default), p.default) for name, p in taken.items()}


def _values(space: Any) -> Any:
    return space and (space.sizes, space.starts)


def _examine(env: HostEnv) -> tuple[dict[str, Any], list[list[float]]]:
    np.random.seed(0)
    random.seed(0)
    with contextlib.closing(env.vector.here(1)) as envs:  # type: ignore[attr-defined]
        settings = _settings(envs.envs[0])
        steps: list[list[float]] = []
        with contextlib.suppress(Exception):  # training reports an environment's errors, if it meets them
            running, draws, began = Episodes(envs, env.spec, 0), np.random.RandomState(0), time.monotonic()
            while len(steps) < _BLOCKS and (not steps or time.monotonic() - began < _SECONDS):
                steps.append(_block(running, draws, env.num_actions))
    return settings, steps


def _settings(env: Any) -> dict[str, Any]:
    """The id and keywords that Gymnasium made it with, what its new instances hold, and the numbers in own classes."""
    made = env.unwrapped.spec
    found = {} if made is None else {"source": made.id}
    found |= {name: _short(x) for name, x in (made.kwargs if made else {}).items() if name != "render_mode"}
    layers = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    for i, layer in enumerate(reversed(layers)):
        prefix, own = f"{type(layer).__name__}." * bool(i), is_own(type(layer))
        if own:
            found[f"{prefix}numbers_in_code"] = {"of": fingerprints.numbers_in(type(layer))}
        for name, value in vars(layer).items() if not type(layer).__module__.startswith("jaxrl_value.") else ():
            if (own or name[0] != "_") and _is_setting(name, value):  # a library may gain or lose an attribute
                found.setdefault(prefix + name, _short(value) if own else {"default": _short(value)})
    return found


def _is_setting(name: str, value: Any) -> bool:
    """Not Gymnasium's own machinery, a path, a time stamp or the like."""
    from gymnasium import Env, Space

    if isinstance(value, Env | Space) or name.strip("_").startswith(
        ("spec", "render", "metadata", "np_random", "cached", "saved_kwargs")
    ):
        return False
    if isinstance(value, str):
        return not re.search(r"[\d/\\]", value)
    return not (isinstance(value, int | float) and (value == os.getpid() > 999 or abs(value - time.time()) < 1e5))


def _short(value: Any) -> Any:
    is_short = value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and np.isfinite(value))
    return value if is_short else {"of": fingerprints.source(value)}


def _block(running: Episodes, draws: np.random.RandomState, num_actions: int) -> list[float]:
    """Weighted sums of the observations, the rewards and the endings of some steps."""
    sums = np.zeros(3)
    for weight in 1 + draws.rand(_BLOCK):
        legal = np.ones(num_actions) if running.timestep.mask is None else running.timestep.mask[0]
        action = np.argmax((1 + draws.rand(num_actions)) * legal, keepdims=True)
        timestep, reward, terminated, truncated, *_ = running.step(action)
        seen = np.concatenate([np.ravel(x) for x in jax.tree.leaves(timestep)], dtype=np.float64)
        sums += weight * np.array([seen @ np.linspace(1, 2, len(seen)), reward[0], terminated[0] + 2.0 * truncated[0]])
    return np.nan_to_num(sums).tolist()
