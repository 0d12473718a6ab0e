"""Losses for one batch of predictions. None passes a gradient to its target.

Example:
    >>> jv.losses.td_loss(jnp.zeros(2), jnp.array([0.5, 3.0]), huber=1.0).tolist()
    [0.125, 2.5]
"""

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl_value.backend.arithmetic import interpolated_histogram, tilted_huber


def td_loss(prediction: jax.Array, target: jax.Array, huber: jax.Array | float | None = None) -> jax.Array:
    """The squared error, or the Huber loss with that threshold, for each element."""
    error = jax.lax.stop_gradient(target) - prediction
    return jnp.square(error) if huber is None else optax.huber_loss(error, delta=huber)


def weighted_mean(loss: jax.Array, weight: jax.Array) -> jax.Array:
    """The batch's loss under importance weights (Schaul et al. 2016)."""
    chex.assert_equal_shape([loss, weight])
    return jnp.mean(weight * loss)


def project(points: jax.Array, probabilities: jax.Array, atoms: jax.Array) -> jax.Array:
    """Share the mass at each point between the two nearest evenly spaced `atoms` (Bellemare et al. 2017, eq. 7).

    `points` and `probabilities` are [..., K]. Mass outside the atoms goes to the outermost one.
    """
    chex.assert_equal_shape([points, probabilities])
    count = len(atoms)
    position = jnp.clip((points - atoms[0]) * ((count - 1) / (atoms[-1] - atoms[0])), 0, count - 1)
    return interpolated_histogram(position, probabilities, count)


def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    """C51's loss over the last axis, finite however far apart the logits are."""
    return optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(target))


def quantile_loss(quantiles: jax.Array, levels: jax.Array, samples: jax.Array, huber: jax.Array | float) -> jax.Array:
    """The quantile Huber loss (Dabney et al. 2018, eq. 10): summed over quantiles, averaged over target samples.

    `quantiles` [..., K] estimate the `levels` [K] of the distribution that `samples` [..., M] come from.
    """
    return tilted_huber(quantiles, jax.lax.stop_gradient(samples), levels, huber).sum(-1)


def mean_preserving_quantile_loss(quantiles: jax.Array, levels: jax.Array, samples: jax.Array) -> jax.Array:
    """The quantile loss for the quantiles' spread around their mean, and the squared error for that mean.

    Under `quantile_loss` alone their mean is not the samples': it misses a tail that is rarer than the outermost level,
    and the Huber threshold shifts it.
    """
    mean = quantiles.mean(-1, keepdims=True)
    spread = quantile_loss(quantiles - mean + jax.lax.stop_gradient(mean), levels, samples, 1.0)
    return spread + quantiles.shape[-1] / 4 * td_loss(mean[..., 0], samples.mean(-1))  # as steep as `spread` near 0
