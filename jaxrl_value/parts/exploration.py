"""Policies made from action values. Actions lie on the last axis; a mask is True for the legal ones."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_value.backend.random import uniform
from jaxrl_value.backend.reductions import choose, largest, thresholds, total


def legal(q: jax.Array, mask: jax.Array | None) -> jax.Array:
    """`q`, with −∞ for illegal actions. Where none is legal, as in some final states, all count."""
    if mask is None:
        return q
    return jnp.where(mask | ~largest(mask)[..., None], q, -jnp.inf)


def best_value(q: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """maxₐ q(a) over the legal actions."""
    return largest(legal(q, mask))


def _best(q: jax.Array, mask: jax.Array | None) -> jax.Array:
    """Which legal actions tie for the best. With NaN values all of them do, so a diverged run stays legal."""
    best = ~(q < best_value(q, mask)[..., None])
    return best if mask is None else best & (legal(jnp.zeros_like(q), mask) == 0)


def greedy_action(q: jax.Array, mask: jax.Array | None = None) -> jax.Array:
    """The first of the best legal actions."""
    return -largest(jnp.where(_best(q, mask), -np.arange(q.shape[-1], dtype=np.int32), -q.shape[-1]))


def one_hot(action: jax.Array, num_actions: int) -> jax.Array:
    """The policy that always takes `action`."""
    return (action[..., None] == np.arange(num_actions, dtype=np.int32)).astype(jnp.float32)


def epsilon_greedy(q: jax.Array, epsilon: jax.Array | float, mask: jax.Array | None = None) -> jax.Array:
    """Action probabilities: ε spread over the legal actions, and the rest over those that tie for the best."""
    best = _best(q, mask).astype(jnp.float32)
    allowed = (legal(jnp.zeros_like(q), mask) == 0).astype(jnp.float32)
    return (1 - epsilon) * best / total(best)[..., None] + epsilon * allowed / total(allowed)[..., None]


def sample_action(key: jax.Array, probabilities: jax.Array) -> jax.Array:
    """One action for each row of `probabilities`."""
    return choose(thresholds(probabilities), uniform(key, probabilities.shape[:-1]))
