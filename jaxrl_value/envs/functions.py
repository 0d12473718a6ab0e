"""An environment given as JAX functions of one episode. Every JAX adapter ends here."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxrl_value.backend.dataflow import computation, depends
from jaxrl_value.backend.random import split
from jaxrl_value.backend.trees import PyTree, is_key, shapes
from jaxrl_value.envs.base import Env, Outcome, TimeStep, check_order
from jaxrl_value.envs.independence import without_frozen_draws
from jaxrl_value.envs.python_state import PythonState, frozen
from jaxrl_value.errors import InputError, NoEffect, check_count
from jaxrl_value.parts.spaces import MASKS, Discrete, Path, is_traced, mask_paths, part_at, paths_of, place
from jaxrl_value.parts.transition import Spec


class Dynamics:
    """One episode's functions. Two equal ones must behave alike, as they share compiled programs."""

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        """(obs, state)"""
        raise NotImplementedError

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        """(obs, state, reward, terminated, truncated) without a reset. An env that resets itself adds that pair."""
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


@dataclasses.dataclass(frozen=True)
class ObservedMask:
    """The mask function of an environment whose observation holds its mask."""

    path: Path
    starts_from_keys: ClassVar[bool] = True

    @classmethod
    def of(cls, obs: PyTree) -> "ObservedMask | None":
        paths = mask_paths(paths_of(obs))
        if len(paths) > 1:
            raise InputError(f"Both {place(paths[0])} and {place(paths[1])} are action masks. Choose with mask=.")
        return cls(paths[0]) if paths else None

    def __call__(self, obs: PyTree, state: PyTree) -> jax.Array:
        return part_at(obs, self.path)


def _is_joined(mask: Any) -> bool:
    return isinstance(mask, ObservedMask) and mask.path[-1] == MASKS


class FunctionEnv(Env, kw_only=True):
    params: PyTree
    dynamics: Dynamics = struct.field(pytree_node=False)
    mask: Callable[[PyTree, PyTree], jax.Array] | None = struct.field(pytree_node=False)
    state_types: tuple[Any, ...] = struct.field(pytree_node=False)
    starts_from_keys: ClassVar[bool] = True

    @classmethod
    def of(
        cls,
        dynamics: Dynamics,
        params: PyTree,
        actions: Discrete,
        max_steps: int | None,
        num_states: int | None = None,
        mask: Callable[[PyTree, PyTree], jax.Array] | None = None,
    ) -> "FunctionEnv":
        """The environment of these functions, which must draw only from their keys and keep no state in Python."""
        python = PythonState(code := [*vars(dynamics).values(), mask])
        trace = functools.partial(cls._traced, dynamics, params, actions, max_steps, num_states, mask, python.look)
        try:
            env, state = without_frozen_draws(trace, code)
            python.check(*env._tracings(state))
        except jax.errors.UnexpectedTracerError as error:
            raise frozen() from error
        return env

    def _tracings(self, state: PyTree) -> tuple[Callable[[], Any], Callable[[], Any]]:
        """Functions that tell what one reset computes, and one step from a state of these shapes."""

        def reset(params: PyTree) -> Any:
            return self._timestep(*self.dynamics.reset(jax.random.key(0), params))

        def step(state: PyTree, action: jax.Array, params: PyTree) -> Any:
            action = self.spec.spaces.action.value(action)
            obs, state, *signals = self.dynamics.step(jax.random.key(0), state, action, params)
            return self._timestep(obs, state), signals

        return lambda: computation(reset, self.params), lambda: computation(step, state, np.int32(0), self.params)

    @classmethod
    def _traced(
        cls,
        dynamics: Dynamics,
        params: PyTree,
        actions: Discrete,
        max_steps: int | None,
        num_states: int | None,
        mask: Callable[[PyTree, PyTree], jax.Array] | None,
        after_reset: Callable[[], None],
    ) -> tuple["FunctionEnv", PyTree]:
        """With its state's shapes. All come from what the functions return: declared spaces are often wrong."""
        numeric: list[Any] = []  # flags that are no booleans

        def step(state: PyTree, params: PyTree) -> Any:
            obs, state, *signals = dynamics.step(jax.random.key(0), state, actions.value(jnp.int32(0)), params)
            if any(jnp.size(x) != 1 for x in signals[:3]):
                raise InputError("The reward, terminated and truncated must each be a single number.")
            check_order(*map(jnp.result_type, signals[:2]))
            if mask is not None:
                actions.mask(legal := mask(obs, state), joined=_is_joined(mask))
            flags = jax.tree.leaves((signals[1:3], legal if mask else None))
            numeric.extend(x for x in flags if jnp.result_type(x) != np.bool_)
            return obs, state

        def common(a: Any, b: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(a.shape, a.dtype if is_key(a) else jnp.promote_types(a.dtype, b.dtype))

        known, before = shapes(jax.eval_shape(lambda p: dynamics.reset(jax.random.key(0), p), params)), None
        after_reset()
        mask = ObservedMask.of(known[0]) if mask is None else mask
        # A whole number in the first state may become a fraction only after several steps.
        while before is None or jax.tree.leaves(known[1]) != jax.tree.leaves(before[1]):
            before, after = known, jax.eval_shape(step, known[1], params)
            if jax.tree.map(lambda x: x.shape, before) != jax.tree.map(lambda x: x.shape, after):
                raise InputError(
                    f"reset and step must return the same shapes of obs and state, not {before} and {after}."
                )
            known = jax.tree.map(common, before, after)
        obs, state = known
        if numeric and not is_traced(params):
            _check_flags(dynamics, params, actions, mask)
        if num_states is not None:
            check_count("num_states", num_states)
            if not is_index(obs):
                raise InputError(f"With num_states, an observation must be one integer, not {obs}.")
            obs = jnp.int32(0)
        spec = Spec.of(obs, actions.n, num_states, mask is not None, max_steps, in_range=num_states is None)
        types = tuple(x.dtype for x in jax.tree.leaves(state))
        spec = spec.with_spaces(
            action=actions,
            mask_path=mask.path if isinstance(mask, ObservedMask) else None,
            joined_masks=actions.has_ambiguous_masks and _is_joined(mask),
        )
        return cls(spec=spec, params=params, dynamics=dynamics, mask=mask, state_types=types), state

    def _timestep(self, obs: PyTree, state: PyTree) -> TimeStep:
        leaves, structure = jax.tree.flatten(state)
        leaves = [x if is_key(x) else jnp.asarray(x, t) for x, t in zip(leaves, self.state_types, strict=True)]
        actions, joined = self.spec.spaces.action, self.spec.spaces.joined_masks
        mask = None if self.mask is None else jnp.asarray(actions.mask(self.mask(obs, state), joined=joined))
        return TimeStep(self.spec.cast(obs), mask, jax.tree.unflatten(structure, leaves))

    def reset(self, key: jax.Array, num_envs: int) -> TimeStep:
        return self.reset_each(split(key, num_envs))

    def reset_each(self, keys: jax.Array) -> TimeStep:
        return jax.vmap(lambda key: self._timestep(*self.dynamics.reset(key, self.params)))(keys)

    def step(self, key: jax.Array, timestep: TimeStep, action: jax.Array) -> Outcome:
        def one(key: jax.Array, state: PyTree, action: jax.Array) -> Outcome:
            obs, state, *signals = self.dynamics.step(key, state, self.spec.spaces.action.value(action), self.params)
            following = self._timestep(*signals.pop()) if len(signals) > 3 else None
            signals = [jnp.asarray(x, t).reshape(()) for x, t in zip(signals, (jnp.float32, bool, bool), strict=True)]
            return Outcome(self._timestep(obs, state), *signals)._replace(following=following)

        return jax.vmap(one)(split(key, len(action)), timestep.state, action)

    def check_is_read(self, option: str, path: Path) -> None:
        """Refuse an option for the part of `params` at `path`, if nothing that an agent meets is computed from it."""
        leaves, structure = jax.tree.flatten(self.replace(origin=None))
        chosen = tuple(own[: len(path) + 1] == ("params", *path) for own in paths_of(self))
        like = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
        if any(chosen) and not _is_read(structure, like, chosen):
            raise NoEffect(option, "on any observation, reward, termination or mask of this environment")


def _check_flags(dynamics: Dynamics, params: PyTree, actions: Discrete, mask: Any) -> None:
    """Look at some first steps, so that a penalty is not read as a mask, nor a discount as an ending."""

    def first_step(key: jax.Array) -> Any:
        start = dynamics.reset(key, params)
        obs, state, _, *flags = dynamics.step(key, start[1], actions.value(jnp.int32(0)), params)
        return flags[:2], mask and (mask(*start), mask(obs, state))

    with jax.ensure_compile_time_eval():
        flags, masks = jax.device_get(jax.jit(jax.vmap(first_step))(split(jax.random.key(0), 16)))
    if odd := [x for x in np.ravel(jax.tree.map(np.ravel, flags)) if x not in (0, 1)]:
        raise InputError(f"terminated and truncated must be true or false, not {odd[0]:g}.")
    legal = [actions.mask(given, (16,), _is_joined(mask)) for given in masks or ()]
    if legal and not legal[0].any(-1).all():
        raise InputError(
            "The mask must be 1 or True for the legal actions, and it has none at the start of an episode."
        )


@functools.lru_cache(maxsize=256)
def _is_read(structure: Any, like: tuple[jax.ShapeDtypeStruct, ...], chosen: tuple[bool, ...]) -> bool:
    def episode(varied: list[Any], leaves: list[Any]) -> Any:
        own = iter(varied)
        env, key = (
            structure.unflatten([next(own) if c else x for x, c in zip(leaves, chosen, strict=True)]),
            jax.random.key(0),
        )

        def step(timestep: TimeStep, _: None) -> tuple[TimeStep, Any]:
            outcome = env.step(key, timestep, jnp.zeros(1, jnp.int32))
            return outcome.following or outcome.timestep, (timestep.obs, timestep.mask, outcome[1:4])

        return jax.lax.scan(step, env.reset(key, 1), length=2)[1]  # a scan follows the state however far

    return depends(episode, [x for x, c in zip(like, chosen, strict=True) if c], list(like))


def is_index(obs: PyTree) -> bool:
    return getattr(obs, "shape", None) == () and jnp.issubdtype(obs.dtype, jnp.integer)
