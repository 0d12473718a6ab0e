"""Finding the few states whose values still move differently from the rest, and a problem of those states alone.

In queues, ages and stocks, news travels between states with nearby numbers. So states are taken in blocks.
"""

import jax
import jax.numpy as jnp

from jaxrl_value.solvers.bellman import Array, Problem, action_values

BLOCK = 128  # states
BLOCKS = 16
FEWEST_STATES = 100_000  # below this, compiling all this would take longer than it saves


def outliers(change: Array) -> tuple[Array, Array]:
    """The blocks in and beside which a sweep's `change` is least usual, and whether all the others are much calmer."""
    rows = jnp.pad(change, (0, -len(change) % BLOCK), constant_values=change[-1]).reshape(-1, BLOCK)
    low, high = rows.min(1), rows.max(1)
    usual = low.mean()
    unrest = jnp.maximum(high - usual, usual - low)
    nearby = jnp.convolve(unrest, 0.5 ** abs(jnp.arange(-4, 5)).astype(unrest.dtype), "same")
    blocks = jax.lax.top_k(nearby.astype(jnp.float32), BLOCKS)[1]
    return blocks, 8 * unrest.at[blocks].set(0).max() < unrest.max()


def isolate(problem: Problem, v: Array, blocks: Array) -> tuple[Array, Problem]:
    """The states of `blocks`, and their problem: a step to any other state ends, and is paid its value in `v`."""
    states = jnp.minimum(blocks[:, None] * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32), len(v) - 1).ravel()
    next_state = problem.next_state[states]
    ends = False if problem.terminal is None else problem.terminal[states]
    places = jnp.full(len(v) // BLOCK + 1, -1, jnp.int32).at[blocks].set(jnp.arange(BLOCKS, dtype=jnp.int32))
    place = places[next_state // BLOCK]
    part = problem._replace(
        next_state=next_state, probability=problem.probability[states], reward=problem.reward[states]
    )
    return states, part._replace(
        next_state=jnp.maximum(place, 0) * BLOCK + next_state % BLOCK,
        terminal=ends | (place < 0),
        reward=action_values(part._replace(terminal=ends | (place >= 0)), v),
        discounts=(jnp.zeros_like(problem.discounts[0]), problem.discounts[1]),
    )
