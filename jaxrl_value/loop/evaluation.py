"""Greedy evaluation. Each env plays exactly one episode, so short episodes get no extra weight."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.envs.base import Env, View
from jaxrl_value.envs.host import HostEnv
from jaxrl_value.errors import InputError, check_count
from jaxrl_value.parts.exploration import greedy_action
from jaxrl_value.parts.policies import Policy, TablePolicy
from jaxrl_value.parts.sampling import fold_in, split
from jaxrl_value.parts.transition import Transition

LONGEST = 100_000  # steps, where an environment has no time limit
_HOST_ENVS = 16


def evaluate(policy: Policy, env: Env, key: jax.Array, episodes: int = 32) -> Any:
    """The undiscounted returns of `episodes` greedy episodes. With a JAX environment this works under jit and vmap."""
    if not isinstance(policy, Policy) or not isinstance(env, Env):
        raise InputError("evaluate takes a policy, such as agent.policy(state.agent), and an environment.")
    check_count("episodes", episodes, high=2**24)
    _check_suits(policy, env)
    first, later = split(key)
    if not isinstance(env, HostEnv):
        return _play(policy, env, later, env.reset(first, episodes))
    width, returns = min(episodes, _HOST_ENVS), []
    for seed in np.asarray(jax.random.randint(first, (-(-episodes // width),), 0, 2**30)):
        with env.open(width, int(seed)) as link:
            returns.append(np.asarray(_play(policy, env.replace(origin=None), later, link.view)))
            link.check()
    return np.concatenate(returns)[:episodes]


def _check_suits(policy: Policy, env: Env) -> None:
    own, given = policy.spaces, env.spec.spaces
    if own is None:
        return
    pairs = {"actions": (own.action.n, given.action.n), "bins": (own.bins, given.bins)}
    if isinstance(policy, TablePolicy) or (own.num_states and given.num_states):
        pairs["states"] = own.num_states, given.num_states
    for name, (trained, met) in pairs.items():
        if trained != met and not (name == "bins" and None in (trained, met)):
            raise InputError(f"The policy's {name} are {trained}, and those of {env.name} are {met}.")


@jax.jit
def _play(policy: Policy, env: Env, key: jax.Array, view: View) -> jax.Array:
    def unfinished(carry: Any) -> jax.Array:
        time, _, alive, _ = carry
        return alive.any() & (time < (env.spec.max_steps or LONGEST))

    def step(carry: Any) -> Any:
        time, view, alive, gained = carry
        action = greedy_action(policy.values(view.obs), view.mask)
        after, reward, terminated, truncated, _, following = env.step(fold_in(key, time), view, action)
        reward = env.spec.guard(Transition(view.obs, action, reward, after.obs, terminated, truncated)).reward
        return time + 1, following or after, alive & ~terminated & ~truncated, gained + jnp.where(alive, reward, 0)

    episodes = len(jax.tree.leaves(view.obs)[0])
    start = jnp.int32(0), view, jnp.ones(episodes, bool), jnp.zeros(episodes, jnp.float32)
    return jax.lax.while_loop(unfinished, step, start)[-1]
