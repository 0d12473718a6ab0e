"""Jumanji environments with discrete actions."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.backend.trees import PyTree
from jaxrl_value.envs.functions import Dynamics, FunctionEnv, ObservedMask
from jaxrl_value.errors import InputError, NoEffect
from jaxrl_value.parts.spaces import MASK, Discrete, few_enough


@dataclasses.dataclass(frozen=True)
class Jumanji(Dynamics):
    env: Any

    def reset(self, key: jax.Array, params: None) -> tuple[PyTree, PyTree]:
        state, step = self.env.reset(jax.random.key_data(key))  # its states hold keys of the old kind
        return step.observation, state

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: None) -> tuple[Any, ...]:
        state, step = self.env.step(state, action)
        ended = jnp.all(step.discount == 0)
        return step.observation, state, step.reward, step.last() & ended, step.last() & ~ended


def from_object(env: Any, max_steps: int | None) -> FunctionEnv:
    """Jumanji's own `time_limit` is part of its puzzles: the step count is observed, and reaching it is an ending."""
    layer = env
    while layer is not None:
        if any("AutoReset" in base.__name__ for base in type(layer).__mro__):
            raise InputError(
                f"Leave out {type(layer).__name__}: it hides the true successor, and the library resets itself."
            )
        layer = vars(layer).get("_env")
    if not hasattr(env.action_spec, "num_values"):
        raise InputError(f"{type(env).__name__} does not take discrete actions, which value-based agents need.")
    if max_steps is not None and max_steps >= (limit := getattr(env, "time_limit", None) or math.inf):
        raise NoEffect("max_steps", f"after the environment's own time_limit of {limit}. Raise that in jumanji.make")
    mask = ObservedMask((MASK,)) if hasattr(env.observation_spec, MASK) else None
    return FunctionEnv.of(Jumanji(env), None, few_enough(Discrete.of(env.action_spec.num_values)), max_steps, mask=mask)
