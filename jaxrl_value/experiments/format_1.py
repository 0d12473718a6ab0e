"""Run folders of format 1. Their runs keep the agent and environment as they were then, so that they resume alike."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.fields import all_fields
from jaxrl_value.agents.recipes import RECIPES, from_presets, read_presets, recipe_of
from jaxrl_value.envs import atari
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.functions import FunctionEnv
from jaxrl_value.envs.gymnasium_envs import Copies
from jaxrl_value.envs.gymnax_tasks import DERIVED
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.envs.jumanji_envs import Jumanji
from jaxrl_value.envs.registry import HOST_PREFIX, leniently, recipe
from jaxrl_value.envs.wrappers import StackedEnv
from jaxrl_value.errors import InputError
from jaxrl_value.parts.archive import encode
from jaxrl_value.parts.images import plain_channel_axes
from jaxrl_value.parts.node import fields_of
from jaxrl_value.parts.spaces import MASK
from jaxrl_value.parts.values import Categorical


def env_of_format_1(source: Any, options: dict[str, Any]) -> Env:
    """Then, no parameter was derived, no time limit was terminal, an option could be idle, and fewer masks counted."""
    if isinstance(source, str) and atari.is_id(source) and not source.startswith("ALE/"):
        source = HOST_PREFIX + source
    env, _ = leniently(source, options)
    task: Any = getattr(getattr(getattr(env, "inner", env), "dynamics", None), "env", None)
    if derived := DERIVED.get(getattr(task, "name", "")):
        params = options.get("params", source[1] if isinstance(source, tuple) else task.default_params)
        env, _ = leniently(source, {field.name: getattr(params, field.name) for field in derived} | options)
    env = _with_old_masks(env)
    channels = plain_channel_axes(env.spec.leaves[0].shape) if len(env.spec.leaves) == 1 else None
    channels = env.spec.channels if isinstance(env, StackedEnv) else channels
    spec = dataclasses.replace(env.spec.with_spaces(bins=None), channels=channels, legacy_inputs=True)
    origin = env.origin and dataclasses.replace(env.origin, options=options)
    return env.replace(spec=spec, terminal_limit=False, origin=origin)


def _with_old_masks(env: Env) -> Env:
    """Those were `mask=`, Jumanji's, and an `action_mask` at the top of a Gymnasium observation or info."""
    masked, path = env.spec.masked, env.spec.spaces.mask_path
    if isinstance(env, StackedEnv):
        env = env.replace(inner=(inner := _with_old_masks(env.inner)))
        masked, path = inner.spec.masked, inner.spec.spaces.mask_path
    elif isinstance(env, HostEnv) and isinstance(env.vector, Copies):
        env = env.replace(vector=(copies := dataclasses.replace(env.vector, legacy_masks=True)))
        masked, path = masked and HostEnv.of(copies.here).spec.masked, path if path == (MASK,) else None
    elif isinstance(env, FunctionEnv) and path and not (isinstance(env.dynamics, Jumanji) and path == (MASK,)):
        env, masked, path = env.replace(mask=None), False, None
    return env.replace(spec=dataclasses.replace(env.spec.with_spaces(masked=masked, mask_path=path), masked=masked))


def agent_of_format_1(agent: Agent, env: Env | None, stored: Any) -> Agent:
    """What the call that made `agent` made then, if that is the `stored` agent; else `agent`."""
    candidates = [agent]
    if env and isinstance(agent.name, str) and agent.name in RECIPES and type(agent) is RECIPES[agent.name].kind:
        candidates += _by_old_presets(agent, env, stored)
        if getattr(agent, "target_rate", 1) < 1 and (period := stored.get("fields", {}).get("target_period")):
            candidates += [x.replace(target_period=period) for x in candidates if x.target_period == 1]  # type: ignore[attr-defined]
    for candidate in list(candidates):
        if isinstance(value := getattr(candidate, "value", None), Categorical):
            ends = {name: end for name, end in (("low", -10.0), ("high", 10.0)) if getattr(value, name) is None}
            candidates.append(candidate.replace(value=value.replace(**ends)))
    then = next((candidate for candidate in candidates if described(candidate, stored) == stored), agent)
    if changed := [name for name, x in fields_of(then).items() if encode(x) != encode(getattr(agent, name))]:
        _warn(f"the {', '.join(changed)} that version 0.1.0 chose")
    return then


def described(agent: Agent, stored: Any) -> Any:
    """`encode(agent)`, without the fields that came after the `stored` description and hold their defaults."""
    _drop_later_fields(agent, data := encode(agent), stored)
    return data


def _drop_later_fields(part: Any, data: Any, stored: Any) -> None:
    if not (dataclasses.is_dataclass(part) and isinstance(data, dict) and isinstance(stored, dict)):
        return
    now, then = (x.get("fields") or (x.get("holds") or {}).get("dict", {}) for x in (data, stored))
    for field in (field for field in dataclasses.fields(part) if field.name in now):
        if field.name in then:
            _drop_later_fields(getattr(part, field.name), now[field.name], then[field.name])
        elif encode(getattr(part, field.name)) == encode(field.default):
            del now[field.name]


def _by_old_presets(agent: Agent, env: Env, stored: Any) -> list[Agent]:
    """With the caller's overrides: the fields that differ from today's preset, and any that are as `stored`."""
    shape = env.spec.leaves[0].shape
    others = tuple(sorted(range(len(shape)), key=shape.__getitem__)[:-2])  # the two longest axes were the sides
    is_image = len(env.spec.leaves) == 1 and (len(shape) in (2, 3) or (len(shape) > 3 and sorted(shape)[-2] >= 36))
    spec = dataclasses.replace(env.spec, channels=others if is_image else None, legacy_inputs=True)
    name, mine = HOST_PREFIX + env.name, all_fields(agent)
    given: dict[str, Any] = {"name": agent.name}
    try:
        for field, value in mine.items():
            usual = all_fields(
                from_presets(
                    read_presets("jaxrl_value.agents", "presets.toml"), recipe_of(agent.name), env.name, env.spec, given
                )
            )
            if type(value) is not type(usual.get(field)) or (
                not fields_of(value) and (encode(value) != encode(usual[field]) or encode(value) == _at(stored, field))
            ):
                given[field] = value
        return [
            from_presets(
                read_presets("jaxrl_value.experiments", "presets_format_1.toml"),
                recipe_of(agent.name),
                name,
                spec,
                given,
            )
        ]
    except InputError:
        return []


def _at(stored: Any, name: str) -> Any:
    """What a stored description has for a dotted field, or Ellipsis."""
    for key in name.split("."):
        stored = stored.get("fields", {}).get(key, ...) if isinstance(stored, dict) else ...
    return stored


def is_idle(env: Env, option: str, value: Any) -> bool:
    """Whether a stored option is one that a request can no longer give."""
    try:
        return option in leniently(*recipe(env, {option: value}))[1]
    except InputError:
        return False


def warn_if_changed(then: Env) -> None:
    """Tell a user whose call now stands for another task than the folder's."""
    if then.origin is None or (then.on_host and not hasattr(then.vector, "legacy_masks")):  # type: ignore[attr-defined]
        return
    now, _ = leniently(then.origin.source, then.origin.options)
    numbers = zip(jax.tree.leaves(then), jax.tree.leaves(now), strict=True)
    if now.spec.masked != then.spec.masked:
        _warn(f"ignoring the action mask of {now.name}, as version 0.1.0 did")
    elif now.terminal_limit or not all(np.array_equal(*pair) for pair in numbers):
        _warn(f"the time limit and derived parameters that version 0.1.0 gave {now.name}")


def _warn(kept: str) -> None:
    warnings.warn(f"This folder's runs keep {kept}. Train in a new folder for today's.", stacklevel=4)
