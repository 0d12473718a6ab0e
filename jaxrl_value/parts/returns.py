"""Return estimators. Time is the first axis. A time limit cuts a return short but still bootstraps.

Example:
    >>> reward, discount, last = jv.returns.n_step(jnp.ones(3), jnp.zeros(3, bool), jnp.arange(3) == 1, gamma=0.5)
    >>> float(reward), float(discount), int(last)
    (1.5, 0.25, 1)
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct


def discount(terminated: jax.Array, gamma: jax.Array | float) -> jax.Array:
    """The weight of the next state's value: γ, or 0 after a termination."""
    return jnp.where(terminated, 0.0, jnp.asarray(gamma, jnp.float32))


def n_step(
    reward: jax.Array, terminated: jax.Array, truncated: jax.Array, gamma: jax.Array | float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Fold a window of n steps into one, stopping at the episode's end (Sutton and Barto 2018, section 7.1).

    Returns the discounted reward, the discount and the index of the last step that counts. The n-step target is
    that reward plus the discount times the value of the last step's successor.
    """
    chex.assert_equal_shape([reward, terminated, truncated])
    n = len(reward)
    k = np.arange(n, dtype=np.int32).reshape((n,) + (1,) * (reward.ndim - 1))
    last = jnp.where(terminated | truncated, k, n - 1).min(0)
    weight = jnp.asarray(gamma, jnp.float32) ** k.astype(np.float32)
    gain = jnp.where(k <= last, weight * reward, 0).sum(0)
    return gain, jnp.where(k == last, weight * discount(terminated, gamma), 0).sum(0), last


def q_lambda(
    reward: jax.Array,
    next_value: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    gamma: jax.Array | float,
    trace_decay: jax.Array | float,
) -> jax.Array:
    """Q(λ) targets Gₜ = rₜ + γ((1 − λ) vₜ₊₁ + λ Gₜ₊₁) (Peng and Williams 1996), with λ = 0 at a time limit.

    `next_value[t]` is the value of step t's true successor.
    """
    chex.assert_equal_shape([reward, next_value, terminated, truncated])

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        r, value, weight, decay = step
        target = (r + weight * ((1 - decay) * value + decay * later)).astype(later.dtype)
        return target, target

    steps = reward, next_value, discount(terminated, gamma), jnp.where(truncated, 0.0, trace_decay)
    return jax.lax.scan(back, jnp.asarray(next_value[-1], jnp.float32), steps, reverse=True)[1]


class ReturnRange(struct.PyTreeNode):
    """Bounds on every discounted return seen so far. Each field's first axis is (gains, losses), both positive.

    A discounted return is at most the best sum of consecutive rewards, and at most the best reward over 1 − γ.
    Sums run on through time limits, as bootstrapped values do.
    """

    reward: jax.Array
    streak: jax.Array
    bound: jax.Array

    @classmethod
    def start(cls, num_envs: int) -> "ReturnRange":
        return cls(jnp.zeros(2, jnp.float32), jnp.zeros((2, num_envs), jnp.float32), jnp.zeros(2, jnp.float32))

    def observe_rewards(self, reward: jax.Array) -> "ReturnRange":
        """Take in only the size of one step's rewards, and leave the bounds on returns as they are."""
        return self.replace(reward=jnp.maximum(self.reward, jnp.abs(reward).max()))

    def observe(self, reward: jax.Array, terminated: jax.Array, gamma: jax.Array | float) -> "ReturnRange":
        peak = jnp.maximum(self.reward, _signed(reward).max(1))
        streak = jnp.clip(self.streak + _signed(reward), 0, (peak * horizon(gamma))[:, None])
        return ReturnRange(peak, jnp.where(terminated, 0, streak), jnp.maximum(self.bound, streak.max(1)))

    def cover(self, reward: jax.Array, discount: jax.Array, gamma: jax.Array | float) -> "ReturnRange":
        """Take in steps whose order is unknown, so that any reward but a final one may repeat for ever."""
        signed = jnp.maximum(_signed(reward), 0)
        bound = (signed * (discount > 0)).max(1) * horizon(gamma) + (signed * (discount == 0)).max(1)
        return self.replace(reward=jnp.maximum(self.reward, signed.max(1)), bound=jnp.maximum(self.bound, bound))

    @property
    def size(self) -> jax.Array:
        """The larger bound, or 1 until some reward is seen."""
        size = jnp.maximum(self.bound[0], self.bound[1])
        return jnp.where(size > 0, size, 1.0)


def _signed(reward: jax.Array) -> jax.Array:
    return reward * np.array([[1], [-1]], np.float32)


def horizon(gamma: jax.Array | float) -> jax.Array:
    """1 / (1 − γ), at most 10,000."""
    return 1 / jnp.maximum(1 - jnp.asarray(gamma, jnp.float32), 1e-4)
