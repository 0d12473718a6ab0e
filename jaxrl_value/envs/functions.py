"""An environment given as JAX functions of one episode. Every JAX adapter ends here."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from jaxrl_value.envs.base import Env, Outcome, View
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.sampling import split
from jaxrl_value.parts.transition import PyTree, Spec, is_key


class Dynamics:
    """One episode's functions. Two equal ones must behave alike, as they share compiled programs."""

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """(obs, state)"""
        raise NotImplementedError

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        """(obs, state, reward, terminated, truncated), without a reset."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Plain(Dynamics):
    """A user's `reset(key)` and `step(key, state, action)`, which take `params` last if there are any."""

    reset_function: Callable[..., Any]
    step_function: Callable[..., Any]

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        result = _call(self.reset_function, "reset(key)", params, key)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError("reset must return (obs, state).")
        return result

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        result = _call(self.step_function, "step(key, state, action)", params, key, state, action)
        if not isinstance(result, tuple) or len(result) not in (4, 5) or isinstance(result[-1], dict):
            raise InputError("step must return (obs, state, reward, terminated), and may add truncated.")
        return (*result, False)[:5]


def _call(function: Callable[..., Any], form: str, params: PyTree, *arguments: Any) -> Any:
    arguments += () if params is None else (params,)
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise InputError(f"Expected {form}, with params last if make_env is given params: {error}.") from None
    return function(*arguments)


class FunctionEnv(Env, kw_only=True):
    params: PyTree
    dynamics: Dynamics = struct.field(pytree_node=False)
    mask: Callable[[PyTree, PyTree], jax.Array] | None = struct.field(pytree_node=False)
    state_types: tuple[Any, ...] = struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        dynamics: Dynamics,
        params: PyTree,
        num_actions: int,
        max_steps: int | None,
        num_states: int | None = None,
        mask: Callable[[PyTree, PyTree], jax.Array] | None = None,
    ) -> "FunctionEnv":
        """Shapes and dtypes come from what the functions return: declared spaces are often wrong."""
        check_count("num_actions", num_actions)

        def probe(params: PyTree) -> Any:
            key = jax.random.key(0)
            start = dynamics.reset(key, params)
            obs, state, *signals = dynamics.step(key, start[1], jnp.int32(0), params)
            return start, (obs, state), signals, None if mask is None else mask(obs, state)

        start, after, signals, legal = jax.eval_shape(probe, params)
        if jax.tree.map(lambda x: x.shape, start) != jax.tree.map(lambda x: x.shape, after):
            raise InputError(f"reset and step must return the same shapes of obs and state, not {start} and {after}.")
        if any(x.size != 1 for x in signals):
            raise InputError("The reward, terminated and truncated must each be a single number.")
        if legal is not None and legal.shape != (num_actions,):
            raise InputError(f"The mask must have shape ({num_actions},), not {legal.shape}.")
        obs, state = jax.tree.map(lambda a, b: jax.ShapeDtypeStruct(a.shape, _common(a, b)), start, after)
        if num_states is not None:
            check_count("num_states", num_states)
            if not is_index(obs):
                raise InputError(f"With num_states, an observation must be one integer, not {obs}.")
            obs = jnp.int32(0)
        spec = Spec.of(obs, num_actions, num_states=num_states, masked=mask is not None, max_steps=max_steps)
        types = tuple(x.dtype for x in jax.tree.leaves(state))
        return cls(spec=spec, params=params, dynamics=dynamics, mask=mask, state_types=types)

    def _view(self, obs: PyTree, state: PyTree) -> View:
        leaves, structure = jax.tree.flatten(state)
        leaves = [x if is_key(x) else jnp.asarray(x, t) for x, t in zip(leaves, self.state_types, strict=True)]
        mask = None if self.mask is None else jnp.asarray(self.mask(obs, state), bool)
        return View(self.spec.cast(obs), mask, jax.tree.unflatten(structure, leaves))

    def reset(self, key: jax.Array, num_envs: int) -> View:
        return jax.vmap(lambda k: self._view(*self.dynamics.reset(k, self.params)))(split(key, num_envs))

    def step(self, key: jax.Array, view: View, action: jax.Array) -> Outcome:
        def one(key: jax.Array, state: PyTree, action: jax.Array) -> Outcome:
            obs, state, *signals = self.dynamics.step(key, state, action, self.params)
            signals = [jnp.asarray(x, t).reshape(()) for x, t in zip(signals, (jnp.float32, bool, bool), strict=True)]
            return Outcome(self._view(obs, state), *signals)

        return jax.vmap(one)(split(key, len(action)), view.state, action)


def is_index(obs: PyTree) -> bool:
    return getattr(obs, "shape", None) == () and jnp.issubdtype(obs.dtype, jnp.integer)


def _common(first: Any, second: Any) -> Any:
    return first.dtype if is_key(first) else jnp.promote_types(first.dtype, second.dtype)
