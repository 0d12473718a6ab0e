"""gymnax environments from an id or an object, with their parameters as options."""

import dataclasses
import functools
import inspect
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.envs.functions import FunctionEnv, is_index
from jaxrl_value.envs.gymnax_dynamics import AlwaysTerminal, dynamics_of, limit_field
from jaxrl_value.envs.gymnax_tasks import DERIVED, FINITE_HORIZON
from jaxrl_value.envs.late_plots import import_gymnax
from jaxrl_value.errors import InputError, NoEffect, check_flags, check_number, unknown
from jaxrl_value.parts.spaces import action_space, is_traced


def names() -> list[str]:
    return import_gymnax().registered_envs


def discrete_names() -> list[str]:
    continuous = "Pendulum", "MountainCarContinuous", "PointRobot", "Reacher", "Swimmer"
    return [name for name in names() if name.split("-")[0] not in continuous]


def from_object(
    env: Any, max_steps: int | None, params: PyTree = None, done: str | None = None, mask: Any = None, **fields: Any
) -> FunctionEnv:
    """`fields` replace fields of the environment's parameters."""
    if done not in (None, "terminal", "time_limit"):
        raise unknown("meaning of done", done, ("terminal", "time_limit"))
    params = env.default_params if params is None else params
    fields, limit = {name: _like_default(params, name, value) for name, value in fields.items()}, limit_field(params)
    if max_steps is not None and limit in fields:
        raise NoEffect(str(limit), "beside max_steps")
    settled = fields | ({limit: _like_default(params, limit, max_steps)} if limit and max_steps is not None else {})
    params, sources = _derive(env, dataclasses.replace(params, **settled) if settled else params, settled)
    if limit:
        check_number(limit, getattr(params, limit), 1, 2**31)
        max_steps = min(math.ceil(getattr(params, limit)), 2**31 - 1)
    actions = action_space(env.action_space(params))
    try:
        num_states = getattr(env.observation_space(params), "n", None)
    except (AttributeError, NotImplementedError):
        num_states = None
    dynamics = dynamics_of(env, params, actions, done, max_steps, mask is not None)
    if num_states is not None and not is_index(jax.eval_shape(dynamics.reset, jax.random.key(0), params)[0]):
        num_states = None  # declared spaces are often wrong
    made = FunctionEnv.of(dynamics, params, actions, max_steps, num_states, mask)
    for name in sorted(fields.keys() - sources - {limit}):
        made.check_is_read(name, (name,))
    if done is None:
        return made.replace(terminal_limit=getattr(env, "name", None) in FINITE_HORIZON)
    return made.replace(terminal_limit=done == "terminal" and not isinstance(dynamics, AlwaysTerminal))


def _like_default(params: PyTree, name: str, value: Any) -> Any:
    known = [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []
    if name not in known:
        raise unknown("environment option", name, [*known, "max_steps", "bins", "frame_stack"])
    old = getattr(params, name)
    if isinstance(value, str | None) or jnp.shape(jnp.asarray(value)) != jnp.shape(old):
        raise InputError(f"{name} must be like its default, {old!r}, not {value!r}.")
    if is_traced(value):
        return value
    if np.isnan(np.asarray(value, float)).any() or (isinstance(old, bool) and value not in (0, 1)):
        raise InputError(f"{name} must be like its default, {old!r}, not {value!r}.")
    if jnp.shape(old):
        return jnp.asarray(value, jnp.result_type(jnp.asarray(old), jnp.asarray(value)))
    return type(old)(value) if isinstance(old, float | bool) or (type(old) is int and value % 1 == 0) else value


def _derive(env: Any, params: PyTree, settled: dict[str, Any]) -> tuple[PyTree, set[str]]:
    """Update the parameters that follow from others, unless the user has set them. Also names those others."""
    sources: set[str] = set()
    for name, inputs, formula in DERIVED.get(getattr(env, "name", ""), ()):
        old, values, default = getattr(params, name), [getattr(params, x) for x in inputs], env.default_params
        if name in settled or is_traced(old) or old != getattr(default, name):
            continue
        sources |= set(inputs)
        if is_traced(values) or not all(map(np.array_equal, values, (getattr(default, x) for x in inputs))):
            params = dataclasses.replace(params, **{name: formula(*values)})
    return params, sources


@functools.cache
def _make(name: str, options: tuple[tuple[str, Any], ...]) -> Any:
    """One object for each id and options, so that making it again compiles nothing."""
    return import_gymnax().make(name, **dict(options))[0]


def from_id(name: str, max_steps: int | None, **options: Any) -> FunctionEnv:
    """`options` go to the environment's constructor if it takes them, else to its parameters."""
    from gymnax.registration import _registry

    taken = inspect.signature(_registry[name]).parameters
    check_flags(_registry[name], options)
    own = {key: options.pop(key) for key in sorted(options) if key in taken}
    frozen = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in own.items())
    hashable = not any(isinstance(value, jax.Array | np.ndarray) for value in own.values())
    try:
        env = (_make if hashable else _make.__wrapped__)(name, frozen)
    except (OSError, TypeError, ValueError, KeyError, AssertionError) as error:  # MNISTBandit downloads its data
        raise InputError(f"{name} could not be made: {error}") from error
    return from_object(env, max_steps, **options)
