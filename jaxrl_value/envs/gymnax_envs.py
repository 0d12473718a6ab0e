"""gymnax environments, of the present six-value kind and the older five-value kind."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.envs.functions import Dynamics, FunctionEnv, is_index
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.transition import PyTree

_LIMIT = "max_steps_in_episode"
_NO_LIMIT = 2**31 - 1


def names() -> list[str]:
    import gymnax  # late: this starts the JAX backend and loads pyplot

    return gymnax.registered_envs


def discrete_names() -> list[str]:
    continuous = "Pendulum", "MountainCarContinuous", "PointRobot", "Reacher", "Swimmer"
    return [name for name in names() if name.split("-")[0] not in continuous]


@dataclasses.dataclass(frozen=True)
class Gymnax(Dynamics):
    """Steps by `step_env`, which computes no reset. `done` says what an older environment's done means."""

    env: Any
    done: str | None = None
    limit: int | None = None

    def _obs(self, obs: PyTree) -> PyTree:
        """MinAtar's screens hold only 0 and 1; as booleans they take a bit each in replay."""
        return obs != 0 if type(self.env).__module__.startswith("gymnax.environments.minatar.") else obs

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        obs, state = self.env.reset_env(key, params)
        return self._obs(obs), state

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        obs, after, reward, done, _ = self.env.step_env(key, state, action, params)
        if self.done is None:
            return self._obs(obs), after, reward, done, self.env.is_truncated(after, params)
        terminated = done
        if self.done == "time_limit" and _reads_limit(self.env, params):  # ask again with the limit lifted
            terminated = self.env.step_env(key, state, action, params.replace(**{_LIMIT: _NO_LIMIT}))[3]
        elif self.done == "time_limit":
            terminated = jnp.logical_and(done, after.time < self.limit)
        return obs, after, reward, terminated, done


@dataclasses.dataclass(frozen=True)
class Wrapped(Dynamics):
    """An environment whose own six-value `step` must run, such as one inside gymnax's wrappers."""

    env: Any

    def reset(self, key: jax.Array, params: PyTree) -> tuple[PyTree, PyTree]:
        return self.env.reset(key, params)

    def step(self, key: jax.Array, state: PyTree, action: jax.Array, params: PyTree) -> tuple[Any, ...]:
        obs, state, reward, terminated, truncated, info = self.env.step(key, state, action, params)
        if "final_observation" not in info:
            raise InputError('A six-value step must put the true successor in info["final_observation"].')
        final = jax.tree.map(lambda last, like: last.reshape(like.shape), info["final_observation"], obs)
        return final, state, reward, terminated, truncated


def _reads_limit(env: Any, params: PyTree) -> bool:
    """Whether the done of `step_env` is computed from the time limit."""
    if not hasattr(params, _LIMIT):
        return False

    def done(limit: jax.Array, params: PyTree) -> jax.Array:
        key = jax.random.key(0)
        return env.step_env(key, env.reset_env(key, params)[1], jnp.int32(0), params.replace(**{_LIMIT: limit}))[3]

    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def watch(x: jax.Array) -> jax.Array:
        return x

    @watch.def_vmap
    def _(size: int, batched: list[bool], x: jax.Array) -> tuple[jax.Array, bool]:  # runs only if x varies with it
        found.append(batched[0])
        return x, batched[0]

    jax.eval_shape(jax.vmap(lambda limit: watch(jnp.asarray(done(limit, params)))), jnp.arange(2))
    return any(found)


def _dynamics(env: Any, params: PyTree, done: str | None, limit: int | None) -> Dynamics:
    from gymnax.environments.environment import Environment

    if type(env).__module__.startswith("gymnax.environments.") and done is None:
        return Gymnax(env)

    def probe(key: jax.Array) -> Any:
        return env.step(key, env.reset(key, params)[1], jnp.int32(0), params)

    inherited = getattr(type(env), "step", None) is Environment.step
    if not inherited and len(jax.eval_shape(probe, jax.random.key(0))) == 6:
        if done is not None:
            raise InputError("done= is for five-value environments; this one tells terminated from truncated itself.")
        return Wrapped(env)
    if not all(hasattr(type(env), method) for method in ("reset_env", "step_env")):
        raise InputError(
            "A five-value step resets inside, which loses the true successor. Give the environment reset_env and "
            "step_env (pass the inner one, if it is wrapped), or pass plain functions: make_env((reset, step), ...)."
        )
    if done is None and (not inherited or _reads_limit(env, params)):
        raise InputError(
            f"{type(env).__name__} has one done flag, which may include its time limit. Pass done='time_limit' if "
            "it does (the agent then bootstraps there), or done='terminal' if every done is a real ending."
        )
    if done not in (None, "terminal", "time_limit"):
        raise unknown("meaning of done", done, ("terminal", "time_limit"))
    if done == "time_limit" and not _reads_limit(env, params):
        timed = hasattr(jax.eval_shape(lambda: env.reset_env(jax.random.key(0), params))[1], "time")
        if limit is None or not timed:
            raise InputError(f"done='time_limit' needs params.{_LIMIT}, or max_steps= and a state with `time`.")
    return Gymnax(env, done, limit)


def from_object(
    env: Any, max_steps: int | None, params: PyTree = None, done: str | None = None, mask: Any = None, **fields: Any
) -> FunctionEnv:
    """`fields` replace fields of the environment's parameters."""
    params = env.default_params if params is None else params
    known = [field.name for field in dataclasses.fields(params)] if dataclasses.is_dataclass(params) else []
    for name, value in fields.items():
        if name not in known:
            raise unknown("environment option", name, [*known, "max_steps", "bins"])
        if isinstance(value, str | None) or jnp.shape(jnp.asarray(value)) != jnp.shape(getattr(params, name)):
            raise InputError(f"{name} must be like its default, {getattr(params, name)!r}, not {value!r}.")
        fields[name] = type(old)(value) if isinstance(old := getattr(params, name), float) else value
    if max_steps is not None and _LIMIT in known:
        fields[_LIMIT] = max_steps
    params = dataclasses.replace(params, **fields) if fields else params  # type: ignore[type-var]
    limit = int(getattr(params, _LIMIT)) if _LIMIT in known else max_steps
    actions = env.action_space(params)
    if not hasattr(actions, "n"):
        raise InputError(f"{type(env).__name__} has continuous actions; value-based agents need discrete ones.")
    try:
        num_states = getattr(env.observation_space(params), "n", None)
    except (AttributeError, NotImplementedError):
        num_states = None
    dynamics = _dynamics(env, params, done, limit)
    if num_states is not None and not is_index(jax.eval_shape(dynamics.reset, jax.random.key(0), params)[0]):
        num_states = None  # declared spaces are often wrong
    return FunctionEnv.of(dynamics, params, int(actions.n), limit, num_states, mask)


@functools.cache
def _make(name: str, options: tuple[tuple[str, Any], ...]) -> Any:
    """One object for each id and options, so that making it again compiles nothing."""
    import gymnax

    return gymnax.make(name, **dict(options))[0]


def from_id(name: str, max_steps: int | None, **options: Any) -> FunctionEnv:
    """`options` go to the environment's constructor if it takes them, else to its parameters."""
    from gymnax.registration import _registry

    taken = inspect.signature(_registry[name]).parameters
    own = {key: options.pop(key) for key in sorted(options) if key in taken}
    frozen = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in own.items())
    try:
        env = _make(name, frozen)
    except (OSError, TypeError, KeyError, AssertionError) as error:  # MNISTBandit downloads its data
        raise InputError(f"{name} could not be made: {error}") from error
    return from_object(env, max_steps, **options)
