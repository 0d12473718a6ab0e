"""Run folders of format 1. Their runs keep the environment as it was then, so that they resume and score alike."""

import dataclasses
import warnings
from typing import Any

import jax
import numpy as np

from jaxrl_value.envs import atari
from jaxrl_value.envs.base import Env
from jaxrl_value.envs.gymnax_tasks import DERIVED
from jaxrl_value.envs.registry import HOST_PREFIX, make_env, with_options
from jaxrl_value.errors import NoEffect


def env_of_format_1(source: Any, options: dict[str, Any]) -> Env:
    """Then, no parameter was derived, no time limit was terminal, and an option could have no effect."""
    if isinstance(source, str) and atari.is_id(source) and not source.startswith("ALE/"):
        source = HOST_PREFIX + source
    env = _without_idle_options(source, options)
    inner: Any = getattr(env, "inner", env)
    task: Any = getattr(getattr(inner, "dynamics", None), "env", None)
    if derived := DERIVED.get(getattr(task, "name", "")):
        params = options.get("params", source[1] if isinstance(source, tuple) else task.default_params)
        env = _without_idle_options(source, {field.name: getattr(params, field.name) for field in derived} | options)
    spec = dataclasses.replace(env.spec.with_spaces(bins=None), channels=None, scale_integers=False)
    origin = env.origin and dataclasses.replace(env.origin, options=options)
    return env.replace(spec=spec, terminal_limit=False, origin=origin)


def _without_idle_options(source: Any, options: dict[str, Any]) -> Env:
    try:
        return make_env(source, **options)
    except NoEffect as error:
        if error.option not in options:
            raise
        return _without_idle_options(source, {name: x for name, x in options.items() if name != error.option})


def is_idle(env: Env, option: str, value: Any) -> bool:
    """Whether a stored option is one that a request can no longer give."""
    try:
        with_options(env, **{option: value})
    except NoEffect as error:
        return error.option == option
    except ValueError:
        pass
    return False


def warn_if_changed(then: Env) -> None:
    """Tell a user whose call now stands for another task than the folder's."""
    if then.origin is None or then.on_host:
        return
    now = _without_idle_options(then.origin.source, then.origin.options)
    numbers = zip(jax.tree.leaves(then), jax.tree.leaves(now), strict=True)
    if now.terminal_limit or not all(np.array_equal(*pair) for pair in numbers):
        warnings.warn(
            f"This folder's runs keep {now.name} as version 0.1.0 made it, which differs in its time limit or derived "
            "parameters. Train in a new folder for the corrected task.",
            stacklevel=2,
        )
