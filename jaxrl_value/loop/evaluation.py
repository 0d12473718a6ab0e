"""Greedy evaluation. Each env plays exactly one episode, so short episodes get no extra weight."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.envs.base import Env
from jaxrl_value.envs.host import Episodes, HostEnv
from jaxrl_value.errors import check_count
from jaxrl_value.parts.policies import Policy

LONGEST = 100_000  # steps, where an environment has no time limit
_HOST_ENVS = 16


def evaluate(policy: Policy, env: Env, key: jax.Array, episodes: int = 32) -> Any:
    """The undiscounted returns of `episodes` greedy episodes. With a JAX environment this works under jit and vmap."""
    check_count("episodes", episodes, high=2**24)
    if isinstance(env, HostEnv):
        return _on_host(policy, env, key, episodes)
    first, later = jax.random.wrap_key_data(jax.random.bits(key, (2, 2), jnp.uint32), impl="philox4x32")

    def unfinished(carry: Any) -> jax.Array:
        time, _, alive, _ = carry
        return alive.any() & (time < (env.spec.max_steps or LONGEST))

    def play(carry: Any) -> Any:
        time, view, alive, gained = carry
        view, reward, terminated, truncated = env.step(
            jax.random.fold_in(later, time), view, policy(view.obs, view.mask)
        )
        return time + 1, view, alive & ~terminated & ~truncated, gained + jnp.where(alive, reward, 0)

    carry = jnp.int32(0), env.reset(first, episodes), jnp.ones(episodes, bool), jnp.zeros(episodes, jnp.float32)
    return jax.lax.while_loop(unfinished, play, carry)[-1]


@jax.jit
def greedy(policy: Policy, obs: Any, mask: jax.Array | None) -> jax.Array:
    return policy(obs, mask)


def _on_host(policy: Policy, env: HostEnv, key: jax.Array, episodes: int) -> np.ndarray:
    policy, width, returns = jax.device_put(policy), min(episodes, _HOST_ENVS), []
    for seed in np.asarray(jax.random.randint(key, (-(-episodes // width),), 0, 2**30)):
        alive, gained = np.ones(width, bool), np.zeros(width, np.float32)
        with contextlib.closing(Episodes(env, width, int(seed))) as running:
            for _ in range(env.spec.max_steps or LONGEST):
                outcome = running.step(np.asarray(greedy(policy, running.view.obs, running.view.mask)))
                gained += np.where(alive, outcome.reward, 0)
                alive &= ~(outcome.terminated | outcome.truncated)
                if not alive.any():
                    break
        returns.append(gained)
    return np.concatenate(returns)[:episodes]
