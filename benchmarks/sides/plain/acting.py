"""ε-greedy steps in a batch of gymnax environments."""

from typing import Any, NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import optax

from benchmarks.worker import Settings


class Step(NamedTuple):
    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    next_obs: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class Envs:
    def __init__(self, env_id: str, count: int) -> None:
        self.env, self.params = gymnax.make(env_id)
        self.count, self.num_actions = count, self.env.num_actions

    def reset(self, key: jax.Array) -> tuple[jax.Array, Any]:
        return jax.vmap(self.env.reset, (0, None))(jax.random.split(key, self.count), self.params)

    def step(self, key: jax.Array, obs: jax.Array, state: Any, q: jax.Array, epsilon: Any) -> tuple[Any, Any, Step]:
        explore_key, action_key, env_key = jax.random.split(key, 3)
        random_action = jax.random.randint(action_key, (self.count,), 0, self.num_actions)
        action = jnp.where(jax.random.uniform(explore_key, (self.count,)) < epsilon, random_action, q.argmax(-1))
        new_obs, state, reward, terminated, truncated, info = jax.vmap(self.env.step, (0, 0, 0, None))(
            jax.random.split(env_key, self.count), state, action, self.params
        )
        return new_obs, state, Step(obs, action, reward, info["final_observation"], terminated, truncated)


def epsilon_schedule(s: Settings) -> optax.Schedule:
    """ε by the count of environment steps."""
    return optax.linear_schedule(s.epsilon_start, s.epsilon_end, int(s.epsilon_fraction * s.total_steps))


def chosen(q: jax.Array, action: jax.Array) -> jax.Array:
    return jnp.take_along_axis(q, action[:, None], axis=1)[:, 0]
