"""Stepping gymnax environments: the present six-value kind, wrapped or not, and the older five-value kind."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.backend.control_flow import select
from jaxrl_value.backend.dataflow import depends
from jaxrl_value.backend.trees import PyTree, is_key
from jaxrl_value.envs.functions import Dynamics
from jaxrl_value.errors import InputError
from jaxrl_value.parts.spaces import Discrete, is_traced

_LIMITS = "max_steps_in_episode", "max_timesteps", "max_episode_steps", "max_steps"
_NO_LIMIT = 2**31 - 1
_PROBE_ENVS, _PROBE_STEPS = 8, 32


def limit_field(params: PyTree) -> str | None:
    """The parameter that holds the time limit."""
    return next((name for name in _LIMITS if getattr(params, name, None) is not None), None)


def _with_limit(params: PyTree, limit: Any = _NO_LIMIT) -> PyTree:
    return dataclasses.replace(params, **{str(limit_field(params)): limit})


@dataclasses.dataclass(frozen=True)
class Unwrapped(Dynamics):
    """Steps by `step_env`, which computes no reset."""

    env: Any

    def _obs(self, obs: PyTree) -> PyTree:
        """MinAtar's screens hold only 0 and 1; as booleans they take a bit each in replay."""
        return obs != 0 if type(self.env).__module__.startswith("gymnax.environments.minatar.") else obs

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset_env(key, params)
        return self._obs(obs), state

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        obs, after, reward, done, _ = self.env.step_env(key, state, action, params)
        return self._obs(obs), after, reward, *self._endings(done, after, key, state, action, params)

    def _endings(self, done: Any, after: PyTree, *arguments: Any) -> tuple[Any, Any]:
        """(terminated, truncated), after a step with these `arguments`."""
        return done, self.env.is_truncated(after, arguments[-1])


@dataclasses.dataclass(frozen=True)
class AlwaysTerminal(Unwrapped):
    """Its one `done` is a termination."""

    def _endings(self, done: Any, after: PyTree, *arguments: Any) -> tuple[Any, Any]:
        return done, done


@dataclasses.dataclass(frozen=True)
class FoldedLimit(Unwrapped):
    """Its one `done` includes the time limit: that of its parameters, or else a `hard_coded` one."""

    hard_coded: int | None = None

    def _endings(self, done: Any, after: PyTree, *arguments: Any) -> tuple[Any, Any]:
        if self.hard_coded is not None:
            return jnp.logical_and(done, after.time < self.hard_coded), done
        return self.env.step_env(*arguments[:-1], _with_limit(arguments[-1]))[3], done


@dataclasses.dataclass(frozen=True)
class Wrapped(Dynamics):
    """An environment whose own six-value `step` must run, and resets within it.

    A wrapper may forget info["final_observation"], and the state after a reset gives the wrong mask. So where it
    can, this `lifts` the time limit for a second step, whose successor has passed through every wrapper. The compiler
    shares the work of the two.
    """

    env: Any
    lifts: bool
    keeps_final: bool  # whether info["final_observation"] is like the observations
    folded: bool  # whether `terminated` includes the time limit
    stateful: bool  # whether a wrapper adds state, which may outlast an episode

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, params)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        obs, after, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        ended, cut, following = terminated, truncated, (obs, after)
        if self.stateful and (time := _time(state)) is not None:  # a wrapper may end an episode and not start the next
            runs_on = jnp.logical_or(terminated, truncated) & (_time(after) > time)
            fresh = self.reset(jax.random.fold_in(key, 1), params)
            following = select(runs_on, jax.tree.map(_like, fresh, following), following)
        if self.lifts:
            obs, after, _, ended, cut, info = self.env.step(key, state, action, _with_limit(params))
        if self.keeps_final:
            obs = select(jnp.logical_or(ended, cut), _final(info, obs), obs)
        else:  # a wrapper's own truncation has lost its successor: flag the run
            reward = jnp.where(jnp.logical_and(cut, jnp.logical_not(ended)), jnp.nan, reward)
        endings = (ended, terminated | truncated) if self.folded else (terminated, truncated)
        return obs, after, reward, *endings, *[following] * self.stateful


def _time(state: PyTree) -> Any:
    """The step count in the state of the innermost environment, or None."""
    from gymnax.environments.environment import EnvState

    parts = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, EnvState))
    return next((part.time for part in parts if isinstance(part, EnvState)), None)


def _like(x: Any, other: Any) -> jax.Array:
    return x if is_key(x) else jnp.asarray(x, jnp.result_type(other))


def _final(info: dict[str, Any], obs: PyTree) -> PyTree:
    """The successor in `info`, shaped like `obs`; None if it cannot be."""
    final = info.get("final_observation")
    if jax.tree.map(jnp.size, final) != jax.tree.map(jnp.size, obs):
        return None
    return jax.tree.map(lambda last, like: jnp.reshape(last, jnp.shape(like)), final, obs)


def dynamics_of(
    env: Any, params: PyTree, actions: Discrete, done: str | None, limit: int | None, masked: bool
) -> Dynamics:
    """`done` says what the environment's one done flag means, if it has only one."""
    from gymnax.environments.environment import Environment

    if type(env).__module__.startswith("gymnax.environments."):
        return Unwrapped(env)
    key, action = jax.random.key(0), actions.value(jnp.int32(0))
    inherited = all(getattr(type(env), name, None) is getattr(Environment, name) for name in ("reset", "step"))
    six = inherited or len(jax.eval_shape(lambda: env.step(key, env.reset(key, params)[1], action, params))) == 6
    if not six and not all(hasattr(type(env), method) for method in ("reset_env", "step_env")):
        raise InputError(
            "A five-value step resets inside, which loses the true successor. Give the environment reset_env and "
            "step_env (pass the inner one, if it is wrapped), or pass plain functions: make_env((reset, step), ...)."
        )
    folded = _reads_limit(env, params, action)
    if done is None and (folded or not six):
        raise InputError(
            f"{type(env).__name__} has one done flag, which may include its time limit. Pass done='time_limit' if "
            "it does (the agent then bootstraps there), or done='terminal' if every done is a termination."
        )
    if six and not inherited:
        return _wrapped(env, params, actions, masked, folded and done == "time_limit")
    if done == "time_limit" and folded:
        return FoldedLimit(env)
    timed = hasattr(jax.eval_shape(env.reset_env, key, params)[1], "time")
    if done == "time_limit" and (limit is None or not timed) and not six:
        raise InputError(
            f"done='time_limit' needs a limit among the parameters ({', '.join(_LIMITS)}), or max_steps= and a "
            "state with `time`."
        )
    if done == "time_limit" and timed:
        return FoldedLimit(env, limit)
    return Unwrapped(env) if six else AlwaysTerminal(env)


def _reads_limit(env: Any, params: PyTree, action: Any) -> bool:
    """Whether the done of `step_env` is computed from the time limit."""

    def done(limit: jax.Array) -> jax.Array:
        key = jax.random.key(0)
        return env.step_env(key, env.reset_env(key, params)[1], action, _with_limit(params, limit))[3]

    try:
        return limit_field(params) is not None and depends(done, jnp.int32(1))
    except (AttributeError, NotImplementedError):  # it has only reset and step
        return False


def _wrapped(env: Any, params: PyTree, actions: Discrete, masked: bool, folded: bool) -> Wrapped:
    with jax.ensure_compile_time_eval():
        found = _probe(env, actions, env.default_params if is_traced(params) else params)
    keeps_final, lifts = map(bool, found)
    if not lifts and not keeps_final:
        raise InputError(
            'A six-value step must put the true successor in info["final_observation"], and this one\'s differs from '
            "its observation. A wrapper that changes the observation must change that entry in the same way."
        )
    if not lifts and (masked or folded):
        raise InputError(
            f"{type(env).__name__} resets within its step, which loses the state at the time limit. Pass the inner "
            "environment, or plain functions: make_env((reset, step), ...)."
        )
    try:
        resets = (jax.eval_shape(reset, jax.random.key(0), params)[1] for reset in (env.reset, env.reset_env))
        stateful = len(set(map(jax.tree.structure, resets))) > 1
    except (AttributeError, NotImplementedError):  # it has only reset and step
        stateful = False
    return Wrapped(env, lifts, keeps_final, folded, stateful)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probe(env: Any, actions: Discrete, params: PyTree) -> tuple[jax.Array, jax.Array]:
    """In random play, whether the final observation is the observation, and whether the limit only truncates."""

    def alike(first: PyTree, second: PyTree) -> jax.Array:
        pairs = zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True)
        return jnp.stack([jnp.allclose(a, b, equal_nan=True) for a, b in pairs]).all()

    def step(state: PyTree, key: jax.Array) -> tuple[PyTree, Any]:
        action = actions.value(jax.random.randint(jax.random.fold_in(key, 1), (), 0, actions.n))
        obs, after, _, terminated, truncated, info = env.step(key, state, action, params)
        done, final = jnp.logical_or(terminated, truncated), _final(info, obs)
        keeps_final = jnp.bool_(False) if final is None else done | alike(final, obs)
        if not can_lift:
            return after, (keeps_final, jnp.bool_(False))
        unlimited = env.step(key, state, action, _with_limit(params))[:2]
        return after, (keeps_final, done | alike(_numbers(unlimited), _numbers((obs, after))))

    def episode(key: jax.Array) -> Any:
        keys, first = jax.random.split(key, _PROBE_STEPS), env.reset(key, params)[1]
        like = jax.eval_shape(step, first, key)[0]
        return jax.lax.scan(step, jax.tree.map(_like, first, like), keys)[1]

    def truncated(limit: jax.Array) -> jax.Array:
        key = jax.random.key(0)
        return env.step(key, env.reset(key, params)[1], actions.value(jnp.int32(0)), _with_limit(params, limit))[4]

    can_lift = limit_field(params) is not None and depends(truncated, jnp.int32(1))
    keeps_final, lifts = jax.vmap(episode)(jax.random.split(jax.random.key(0), _PROBE_ENVS))
    return keeps_final.all(), lifts.all()


def _numbers(tree: PyTree) -> list[jax.Array]:
    return [x for x in jax.tree.leaves(tree) if not is_key(x)]
