"""What the other sides that train on gymnax share: timing a training function over seeds, and scoring it."""

import functools
from collections.abc import Callable
from typing import Any

import gymnax
import jax
import jax.numpy as jnp

from benchmarks.worker import Settings, Trial


def training_trial(
    s: Settings,
    env_id: str,
    train: Callable[[jax.Array], tuple[Any, jax.Array]],
    q_values: Callable[..., Any],
    vectorize: bool = True,
    hidden: jax.Array | None = None,
) -> Trial:
    """`train` takes one seed's key to its parameters and update count; `q_values` takes those and a batch.

    With a first `hidden` state, it takes and gives that too.
    """
    keys = jax.random.split(jax.random.PRNGKey(0), s.seeds)
    every_seed = jax.vmap(train) if vectorize and s.seeds > 1 else functools.partial(jax.lax.map, train)
    compiled = functools.cache(lambda: jax.jit(every_seed).lower(keys).compile())

    def inspect(result: tuple[Any, jax.Array]) -> dict[str, Any]:
        params, updates = result
        score = functools.partial(_greedy_return, env_id, s.episodes, q_values, hidden)
        return {"updates": int(updates[0]), "scores": jax.jit(jax.vmap(score))(params, keys).tolist()}

    return Trial(s.seeds * s.total_steps, lambda: jax.block_until_ready(compiled()(keys)), inspect, compiled)


def _greedy_return(
    env_id: str, episodes: int, q_values: Callable, hidden: Any, params: Any, key: jax.Array
) -> jax.Array:
    env, env_params = gymnax.make(env_id)

    def step(carry: tuple) -> tuple:
        alive, total, obs, state, key, hidden = carry
        key, step_key = jax.random.split(key)
        q, hidden = (q_values(params, obs), None) if hidden is None else q_values(params, obs, hidden)
        action = q.argmax(-1)
        obs, state, reward, *endings, _ = jax.vmap(env.step, (0, 0, 0, None))(  # gymnax 0.0.9 has one ending, 1.1 two
            jax.random.split(step_key, episodes), state, action, env_params
        )
        return alive & ~jnp.stack(endings).any(0), total + alive * reward, obs, state, key, hidden

    key, reset_key = jax.random.split(key)
    obs, state = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, episodes), env_params)
    start = jnp.ones(episodes, bool), jnp.zeros(episodes), obs, state, key, hidden
    return jax.lax.while_loop(lambda carry: carry[0].any(), step, start)[1].mean()
