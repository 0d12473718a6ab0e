"""Q-learning on FrozenLake. Updates that land on one cell are averaged."""

import jax
import jax.numpy as jnp

from benchmarks.sides.jitted import training_trial
from benchmarks.sides.plain.acting import Envs
from benchmarks.worker import Settings, Trial

ENV = "FrozenLake-misc"


def tabular(s: Settings) -> Trial:
    envs = Envs(ENV, s.num_envs)
    length = s.total_steps // s.num_envs

    def step(carry: tuple, _: None) -> tuple[tuple, None]:
        q, obs, state, key = carry
        key, step_key = jax.random.split(key)
        obs, state, t = envs.step(step_key, obs, state, q[obs], s.epsilon)
        error = t.reward + s.gamma * ~t.terminated * q[t.next_obs].max(-1) - q[t.obs, t.action]
        if s.num_envs > 1:
            error /= jnp.zeros_like(q).at[t.obs, t.action].add(1)[t.obs, t.action]
        return (q.at[t.obs, t.action].add(s.learning_rate * error), obs, state, key), None

    def train(key: jax.Array) -> tuple[jax.Array, int]:
        key, reset_key = jax.random.split(key)
        q = jnp.zeros((envs.env.n_states, envs.num_actions))
        return jax.lax.scan(step, (q, *envs.reset(reset_key), key), length=length)[0][0], length

    return training_trial(s, ENV, train, lambda q, obs: q[obs])
