"""The loop that times a prioritized replay buffer: fill it once, then sample and reprioritize over and over."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.worker import Settings, Trial


def replay_trial(s: Settings, empty: Any, add: Callable, sample: Callable, reprioritize: Callable) -> Trial:
    """Calls `add(ring, obs, next_obs, action, reward, done)`, `sample(ring, key)`, `reprioritize(ring, batch, e)`."""
    rows = s.capacity // s.num_envs
    obs = jax.random.normal(jax.random.key(0), (rows + 1, s.num_envs, s.obs_size))
    keys = jax.random.split(jax.random.key(1), s.rounds)

    def fill(ring: Any, pair: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        reward = pair[0][:, 0]
        return add(ring, *pair, (reward > 0).astype(jnp.int32), reward, jnp.zeros(s.num_envs, bool)), None

    def one_round(ring: Any, key: jax.Array) -> tuple[Any, None]:
        batch = sample(ring, key)
        used = sum(leaf.reshape(s.batch_size, -1).sum(1) for leaf in jax.tree.leaves(batch))  # so no read is pruned
        return reprioritize(ring, batch, 0.1 + jnp.abs(used) % 1), None

    full = jax.block_until_ready(jax.lax.scan(fill, empty, (obs[:-1], obs[1:]))[0])
    rounds = jax.jit(lambda ring, keys: jax.lax.scan(one_round, ring, keys)[0])
    return Trial(s.rounds, lambda: jax.block_until_ready(rounds(full, keys)), lambda _: {})
