"""Greedy evaluation. Each env plays exactly one episode, so short episodes get no extra weight."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.random import fold_in, split
from jaxrl_value.envs.base import Env, TimeStep
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.networks.policies import Policy
from jaxrl_value.parts.transition import Transition

LONGEST = 100_000  # steps, where an environment has no time limit
HOST_ENVS = 16  # the most that play at once


class Played(NamedTuple):
    """One episode of each env."""

    returns: jax.Array
    unfinished: jax.Array  # cut off in an environment that has no time limit
    steps: jax.Array  # of the longest


def evaluate(
    policy: Policy, env: Env, key: jax.Array, episodes: int = 32, num_envs: int = HOST_ENVS
) -> jax.Array | np.ndarray:
    """The undiscounted returns of `episodes` greedy episodes. With a JAX environment this works under jit and vmap.

    Args:
        policy: As from `agent.policy(state.agent)` or `runs[0].policy`.
        env: From `make_env`.
        key: A random key.
        episodes: How many.
        num_envs: The most instances of a host environment that are open at once.

    Example:
        >>> agent, env, key = jv.QLearning(), jv.make_env("FrozenLake-v1"), jax.random.key(0)
        >>> jv.evaluate(agent.policy(agent.init(key, env.spec)), env, key, episodes=4).shape
        (4,)
    """
    if not isinstance(policy, Policy) or not isinstance(env, Env):
        raise InputError("evaluate takes a policy, such as agent.policy(state.agent), and an environment.")
    check_count("episodes", episodes, high=2**24)
    check_count("num_envs", num_envs)
    policy.check_suits(env.spec)
    horizon = np.int32(env.spec.max_steps or LONGEST)
    if not isinstance(env, HostEnv):
        first, later = split(key)
        return play(policy, env, later, env.reset(first, episodes), horizon).returns
    width = min(episodes, num_envs)
    with host_rounds(policy, env, key, width, horizon) as rounds:
        return np.concatenate([played.returns for played in itertools.islice(rounds, -(-episodes // width))])[:episodes]


@contextlib.contextmanager
def host_rounds(policy: Policy, env: HostEnv, key: jax.Array, width: int, horizon: Any) -> Iterator[Iterator[Played]]:
    """Rounds without end, each of `width` new episodes."""
    seeds = np.random.default_rng(np.asarray(jax.random.key_data(key)))

    def rounds() -> Iterator[Played]:
        while True:
            played = jax.device_get(play(policy, env.replace(origin=None), key, link.timestep, horizon))
            link.check()
            yield played
            link.episodes.reset(int(seeds.integers(2**30)))

    with env.open(width, int(seeds.integers(2**30))) as link:
        yield rounds()


@jax.jit
def play(policy: Policy, env: Env, key: jax.Array, timestep: TimeStep, horizon: jax.Array) -> Played:
    def unfinished(now: Any) -> jax.Array:
        time, _, _, alive, _ = now
        return alive.any() & (time < horizon)

    def step(now: Any) -> Any:
        time, timestep, carry, alive, episode_return = now
        action, carry = policy.act(carry, timestep.obs, timestep.mask)
        after, reward, terminated, truncated, _, following = env.step(fold_in(key, time), timestep, action)
        reward = env.spec.guard(Transition(timestep.obs, action, reward, after.obs, terminated, truncated)).reward
        carry, episode_return = (
            carry and carry._replace(last_reward=reward),
            episode_return + jnp.where(alive, reward, 0),
        )
        return time + 1, following or after, carry, alive & ~terminated & ~truncated, episode_return

    episodes = len(jax.tree.leaves(timestep.obs)[0])
    carry = policy.initial_carry(episodes)
    start = jnp.int32(0), timestep, carry, jnp.ones(episodes, bool), jnp.zeros(episodes, jnp.float32)
    time, _, _, alive, episode_return = jax.lax.while_loop(unfinished, step, start)
    return Played(episode_return, alive & (env.spec.max_steps is None), time)
