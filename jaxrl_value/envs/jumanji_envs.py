"""Jumanji environments with one discrete action."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.envs.functions import Dynamics, FunctionEnv
from jaxrl_value.errors import InputError
from jaxrl_value.parts.transition import PyTree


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


def _mask(obs: PyTree, state: PyTree) -> jax.Array:
    return obs.action_mask


def from_object(env: Any, max_steps: int | None) -> FunctionEnv:
    """Jumanji's own `time_limit` is part of its puzzles: the step count is observed, and reaching it is an ending."""
    if env.action_spec.shape != () or not hasattr(env.action_spec, "num_values"):
        raise InputError(f"{type(env).__name__} does not take one discrete action, which value-based agents need.")
    mask = _mask if hasattr(env.observation_spec, "action_mask") else None
    return FunctionEnv.of(Jumanji(env), None, int(env.action_spec.num_values), max_steps, mask=mask)
