"""Q-learning with one env as a scalar JAX loop. Each seed takes its turn on a core."""

import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.sides.exchange import load_model
from benchmarks.worker import Settings, Trial

CHUNK = 4096  # steps whose random numbers are drawn at once


def table(s: Settings) -> Trial:
    next_state, probability, reward, terminal, start = load_model(s, "start")
    model = jax.device_put((next_state, probability.cumsum(-1)[..., :-1], reward, terminal, start.cumsum()[:-1]))

    @jax.jit
    def train(model: tuple, key: jax.Array, chunks: jax.Array) -> jax.Array:
        next_state, limits, reward, terminal, start_limits = model

        def step(carry: tuple, draws: tuple) -> tuple[tuple, None]:
            (q, state, elapsed, running, returns, episodes), (explore, tie, point, first) = carry, draws
            chances = (q[state] == q[state].max()) | (explore < s.epsilon)
            action = (chances.cumsum() <= tie * chances.sum()).sum()
            cell = state, action, (limits[state, action] <= point).sum()
            target = reward[cell] + s.gamma * ~terminal[cell] * q[next_state[cell]].max()
            moved = q[state, action] + s.learning_rate * (target - q[state, action])
            q = jax.lax.dynamic_update_slice(q, moved[None, None], (state, action))
            done, running = terminal[cell] | (elapsed + 1 >= s.max_steps), running + reward[cell]
            state = jnp.where(done, first, next_state[cell])
            return (q, state, ~done * (elapsed + 1), ~done * running, returns + done * running, episodes + done), None

        def chunk(i: jax.Array, carry: tuple) -> tuple:
            *draws, first = jax.random.uniform(jax.random.fold_in(key, i), (4, CHUNK))
            return jax.lax.scan(step, carry, (*draws, jnp.searchsorted(start_limits, first)))[0]

        first = jnp.zeros(reward.shape[:2]), jnp.int32(start.argmax()), 0, 0.0, 0.0, 0
        *_, returns, episodes = jax.lax.fori_loop(0, chunks, chunk, first)
        return returns / jnp.maximum(episodes, 1)

    def run(chunks: int) -> list[float]:
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            return list(
                pool.map(lambda seed: float(train(model, jax.random.key(seed), np.int32(chunks))), range(s.seeds))
            )

    chunks = -(-s.total_steps // CHUNK)
    return Trial(s.seeds * s.total_steps, lambda: run(chunks), lambda found: {"scores": found}, lambda: run(1))
