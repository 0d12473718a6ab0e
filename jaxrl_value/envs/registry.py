"""`make_env`: from an id or a user's object to an `Env`."""

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxrl_value.envs import atari, gymnasium_envs, gymnax_envs, jumanji_envs
from jaxrl_value.envs.base import Env, Origin
from jaxrl_value.envs.binned import USUAL_BOUNDS, BinnedEnv
from jaxrl_value.envs.functions import FunctionEnv, Plain
from jaxrl_value.envs.table import TableEnv
from jaxrl_value.envs.wrappers import StackedEnv
from jaxrl_value.errors import InputError, NoEffect, check_count, check_flag, unknown
from jaxrl_value.mdp.catalog import FILE_TYPES, MODELS, make_model, refuse_other_file
from jaxrl_value.mdp.checks import sealed
from jaxrl_value.mdp.computed import Computed
from jaxrl_value.mdp.model import MDP
from jaxrl_value.parts.images import channel_axes
from jaxrl_value.parts.plain_data import copied
from jaxrl_value.parts.spaces import Discrete, few_enough

HOST_PREFIX = "gymnasium:"
COMMON_OPTIONS = "max_steps", "terminal_limit", "channel_axis", "bins", "bounds", "frame_stack"


def make_env(source: Any, /, **options: Any) -> Env:
    """Make an environment.

    Args:
        source: An id (textbook, gymnax, Gymnasium or "ALE/..."), a model's .csv or .txt file, an `MDP`, a gymnax or
            Jumanji environment, a pair of JAX functions `(reset, step)`, or a function that makes a Gymnasium
            environment. Where an id exists in several places the JAX one wins; "gymnasium:ID" asks for the other.
        **options: The environment's own options, such as a gymnax parameter or a Gymnasium keyword, and these.

            max_steps: The time limit. Targets bootstrap there.
            terminal_limit: Whether the task ends at its limit instead.
            frame_stack: How many frames an observation holds, on a new first axis with the newest last.
            channel_axis: 0 or -1: where an image with three axes has its channels.
            bins: Into how many cells to cut each axis of a JAX environment's vector, to make it a state's index.
            bounds: The (low, high) that `bins` divides.
            num_actions: For plain functions, the number of actions, or a tuple with that of each choice.
            num_states: For plain functions, says that an observation is the index of one of this many states.
            params: For plain functions, a pytree that both take last. For gymnax, its parameters.
            mask: For plain functions and gymnax, `mask(obs, state)`: True for the legal actions.
            done: For older gymnax environments, what their one flag means: "time_limit" or "terminal".
            start: For a finite model, the state in which episodes begin.
            processes: For Gymnasium, whether each copy steps in a process of its own.

    Example:
        >>> jv.make_env("FrozenLake-v1", is_slippery=False).spec.num_states
        16
        >>> def reset(key):
        ...     return jnp.zeros(2), 0
        >>> def step(key, place, action):
        ...     return jnp.full(2, place + action), place + action, -1.0, place + action == 9
        >>> env = jv.make_env((reset, step), num_actions=2, max_steps=50, frame_stack=3)
        >>> env.spec.obs.shape
        (3, 2)
    """
    if isinstance(source, Env):
        return with_options(source, **options) if options else source
    return _made(source, copied(options))


def _made(source: Any, options: dict[str, Any]) -> Env:
    """`options` are the library's own copy, which the variants of an environment share."""
    source = os.fspath(source) if isinstance(source, os.PathLike) else source
    own = dict(options)
    max_steps, terminal_limit, channel_axis, bins, bounds, frames = (own.pop(name, None) for name in COMMON_OPTIONS)
    if max_steps is not None:
        check_count("max_steps", max_steps)
    if frames is not None:
        check_count("frame_stack", frames, high=255)
    mdp = _model(source, own)
    env: Env = _adapt(source, max_steps, frames, own) if mdp is None else TableEnv.of(mdp, max_steps)
    if mdp is not None and (mdp.state_names or mdp.action_names):
        names = json.dumps({"state": mdp.state_names, "action": mdp.action_names})
        env = env.replace(spec=env.spec.with_spaces(names=names))
    name = _name(source) if mdp is None or (isinstance(source, str) and source in MODELS) else mdp.name
    if stacks := (frames or 1) > 1 and not env.on_host:
        if bins is not None:
            raise InputError("bins makes one state's index of an observation, so it does not go with frame_stack.")
        env = StackedEnv.of(env, int(frames))
    if terminal_limit is not None:
        check_flag("terminal_limit", terminal_limit)
        env = env.replace(terminal_limit=terminal_limit)
    if channel_axis is not None:
        shape = env.spec.leaves[0].shape if len(env.spec.leaves) == 1 else ()
        channels = channel_axes(shape, env.spec.frame_stack, channel_axis)
        env = env.replace(spec=dataclasses.replace(env.spec, channels=channels))
    if bins is not None:
        env = BinnedEnv.of(env, bins, _declared_bounds(name, env) if bounds is None else bounds)
    elif bounds is not None:
        raise InputError("bounds is the range that bins divides; give bins too.")
    return env.replace(origin=Origin(name, source, options, None if stacks else mdp, mdp if stacks else None))


def with_options(env: Env, /, **options: Any) -> Env:
    """The same environment, made again with other options. A dotted name sets one entry of an option that is a dict."""
    (made,) = variants(env, [options])
    return made


def variants(env: Env, changes: Sequence[dict[str, Any]]) -> list[Env]:
    """`env` with each of these changes to its options. An option is refused only if it has no effect in any."""
    made, idle = zip(*(leniently(*recipe(env, change)) if change else (env, {}) for change in changes), strict=True)
    for name, error in (pair for errors in idle for pair in errors.items()):
        if all(
            name in errors or name not in recipe(env, change)[1] for errors, change in zip(idle, changes, strict=True)
        ):
            raise error
    for variant, change in zip(made, changes, strict=True):
        functions = variant.unwrapped
        for name in change:
            if name.startswith("params.") and isinstance(functions, FunctionEnv):
                functions.check_is_read(name, tuple(name.split(".")[1:]))
    return list(made)


def leniently(source: Any, options: dict[str, Any]) -> tuple[Env, dict[str, NoEffect]]:
    """The environment without the options that would have no effect, and why each of those would not."""
    try:
        return _made(source, options), {}
    except NoEffect as error:
        if error.option not in options:
            raise
        env, idle = leniently(source, {name: x for name, x in options.items() if name != error.option})
        return env, {error.option: error} | idle


def recipe(env: Env, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What `make_env` takes to make `env` with these options changed."""
    if env.origin is None:
        raise InputError("Only an environment from make_env can be made again with other options.")
    merged = env.origin.options
    for name, value in copied(options).items():
        merged = _with_entry(merged, name, value) if "." in name else merged | {name: value}
    return env.origin.source, merged


def _with_entry(options: Any, path: str, value: Any) -> dict[str, Any]:
    name, _, rest = path.partition(".")
    if not isinstance(options, dict) or name not in options:
        raise unknown("entry of an environment option", name, map(str, options) if isinstance(options, dict) else ())
    return options | {name: _with_entry(options[name], rest, value) if rest else value}


def is_model_file(source: Any) -> bool:
    return isinstance(source, str) and Path(source).suffix.lower() in FILE_TYPES


def own_entry(name: str) -> tuple[Any, dict[str, Any]] | None:
    """What makes the environments of a Gymnasium id, and its keywords, unless that is Gymnasium's own or Atari's."""
    import gymnasium

    spec = gymnasium.registry.get(name)
    if spec is None or str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
        return None
    made = spec.entry_point
    return gymnasium.envs.registration.load_env_creator(made) if isinstance(made, str) else made, spec.kwargs


def _model(source: Any, options: dict[str, Any]) -> MDP | None:
    if isinstance(source, MDP):
        _accept(lambda start: None, options)
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(source)):
            source = jax.device_get(source)
        if isinstance(source.outcomes, Computed):  # an environment steps by look-up
            source = source.replace(outcomes=sealed(source.outcomes.padded()))
        return source if options.get("start") is None else source.starting_at(options["start"])
    return (
        make_model(source, **options)
        if isinstance(source, str) and (source in MODELS or is_model_file(source))
        else None
    )


def _adapt(source: Any, max_steps: int | None, frames: int | None, options: dict[str, Any]) -> Env:
    """Of these, only a host environment stacks its `frames` itself."""
    on_host = options if frames is None else options | {"frame_stack": frames}
    if isinstance(source, str):
        return _from_id(source, max_steps, options, on_host)
    if isinstance(source, tuple) and len(source) == 2:
        if all(map(callable, source)):
            _accept(_from_functions, options)
            return _from_functions(source, max_steps, **options)
        return gymnax_envs.from_object(source[0], max_steps, **{"params": source[1]} | options)  # from gymnax.make
    if not isinstance(source, type) and hasattr(source, "default_params"):
        return gymnax_envs.from_object(source, max_steps, **options)
    if not isinstance(source, type) and hasattr(source, "action_spec"):
        _accept(lambda: None, options)
        return jumanji_envs.from_object(source, max_steps)
    if callable(source):
        return gymnasium_envs.from_factory(source, max_steps, **on_host)
    raise InputError(
        f"make_env cannot use a {type(source).__name__}. For a Gymnasium environment, pass a function that makes one."
    )


def _from_id(name: str, max_steps: int | None, options: dict[str, Any], on_host: dict[str, Any]) -> Env:
    import gymnasium

    if atari.is_id(name):
        return atari.from_id(name, max_steps, **on_host)
    if not name.startswith(HOST_PREFIX) and name in gymnax_envs.names():
        return gymnax_envs.from_id(name, max_steps, **options)
    plain = name.removeprefix(HOST_PREFIX)
    if plain not in gymnasium.registry:
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")  # which registers its ids
    if plain in gymnasium.registry or ":" in plain:
        return gymnasium_envs.from_id(plain, max_steps, **on_host)
    refuse_other_file(name)
    raise unknown("environment", name, [*MODELS, *gymnax_envs.names(), *gymnasium.registry])


def _from_functions(
    pair: Any,
    max_steps: int | None,
    /,
    num_actions: int | Sequence[int] | None = None,
    num_states: int | None = None,
    params: Any = None,
    mask: Any = None,
) -> Env:
    if num_actions is None:
        raise InputError("With plain functions, make_env needs num_actions.")
    for count in np.ravel(np.array(num_actions, object)).tolist() or [num_actions]:
        check_count("num_actions", count)
    return FunctionEnv.of(Plain(*pair), params, few_enough(Discrete.of(num_actions)), max_steps, num_states, mask)


def _accept(function: Any, options: dict[str, Any]) -> None:
    known = [name for name, p in inspect.signature(function).parameters.items() if p.kind != p.POSITIONAL_ONLY]
    for name in options.keys() - set(known):
        raise unknown("environment option", name, [*known, *COMMON_OPTIONS])


def _name(source: Any) -> str:
    if isinstance(source, str):
        return source
    if isinstance(source, tuple):
        return "custom" if callable(source[0]) else _name(source[0])
    return getattr(source, "__name__", type(source).__name__).replace("<lambda>", "custom")


def _declared_bounds(name: str, env: Any) -> Any:
    if name in USUAL_BOUNDS:
        return USUAL_BOUNDS[name]
    try:
        space = env.dynamics.env.observation_space(env.params)
        return space.low, space.high
    except (AttributeError, NotImplementedError):
        return None
