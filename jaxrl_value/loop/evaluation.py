"""Greedy evaluation. Each env plays exactly one episode, so short episodes get no extra weight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.envs.base import Env, View
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.policies import Policy
from jaxrl_value.parts.sampling import fold_in, split

LONGEST = 100_000  # steps, where an environment has no time limit
_HOST_ENVS = 16


def evaluate(policy: Policy, env: Env, key: jax.Array, episodes: int = 32) -> Any:
    """The undiscounted returns of `episodes` greedy episodes. With a JAX environment this works under jit and vmap."""
    if not isinstance(policy, Policy) or not isinstance(env, Env):
        raise InputError("evaluate takes a policy, such as agent.policy(state.agent), and an environment.")
    check_count("episodes", episodes, high=2**24)
    first, later = split(key)
    if not isinstance(env, HostEnv):
        return _play(policy, env, later, env.reset(first, episodes))
    width, returns = min(episodes, _HOST_ENVS), []
    for seed in np.asarray(jax.random.randint(first, (-(-episodes // width),), 0, 2**30)):
        with env.open(width, int(seed)) as link:
            returns.append(np.asarray(_play(policy, env.replace(origin=None), later, link.view)))
            link.check()
    return np.concatenate(returns)[:episodes]


@jax.jit
def _play(policy: Policy, env: Env, key: jax.Array, view: View) -> jax.Array:
    def unfinished(carry: Any) -> jax.Array:
        time, _, alive, _ = carry
        return alive.any() & (time < (env.spec.max_steps or LONGEST))

    def step(carry: Any) -> Any:
        time, view, alive, gained = carry
        view, reward, terminated, truncated = env.step(fold_in(key, time), view, policy(view.obs, view.mask))
        view = env.restart(key, view, terminated | truncated) if env.on_host else view
        return time + 1, view, alive & ~terminated & ~truncated, gained + jnp.where(alive, reward, 0)

    episodes = len(jax.tree.leaves(view.obs)[0])
    start = jnp.int32(0), view, jnp.ones(episodes, bool), jnp.zeros(episodes, jnp.float32)
    return jax.lax.while_loop(unfinished, step, start)[-1]
