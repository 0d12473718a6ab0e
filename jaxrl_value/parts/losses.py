"""Losses for one batch of predictions. None passes a gradient to its target."""

import chex
import jax
import jax.numpy as jnp
import optax

from jaxrl_value.parts.control import VALID, stored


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
    position, mass = stored((position.reshape(-1), probabilities.reshape(-1)))
    lower = jnp.minimum(position.astype(jnp.int32), count - 2)
    upper_share = mass * (position - lower)
    cell = lower + jnp.arange(mass.size, dtype=jnp.int32) // points.shape[-1] * count
    result = jnp.zeros(mass.size // points.shape[-1] * count, upper_share.dtype)
    result = result.at[cell].add(mass - upper_share, **VALID).at[cell + 1].add(upper_share, **VALID)
    return result.reshape((*points.shape[:-1], count))


def cross_entropy(logits: jax.Array, target: jax.Array) -> jax.Array:
    """C51's loss over the last axis, finite however far apart the logits are."""
    return optax.softmax_cross_entropy(logits, jax.lax.stop_gradient(target))


def quantile_loss(quantiles: jax.Array, levels: jax.Array, samples: jax.Array, huber: jax.Array | float) -> jax.Array:
    """The quantile Huber loss (Dabney et al. 2018, eq. 10): summed over quantiles, averaged over target samples.

    `quantiles` [..., K] estimate the `levels` [K] of the distribution that `samples` [..., M] come from.
    """
    fixed = jax.lax.stop_gradient(quantiles)
    error = jax.lax.stop_gradient(samples)[..., :, None] - fixed[..., None, :]
    tilt = jnp.where(error < 0, 1 - levels, levels)
    clipped = jnp.clip(error, -huber, huber)
    loss, slope = stored((tilt * clipped * (error - clipped / 2), tilt * clipped))
    # The slope is given by hand, since autodiff stores six more arrays of all the pairs.
    return (loss.mean(-2) - slope.mean(-2) * (quantiles - fixed)).sum(-1)


def mean_preserving_quantile_loss(quantiles: jax.Array, levels: jax.Array, samples: jax.Array) -> jax.Array:
    """The quantile loss for the quantiles' spread around their mean, and the squared error for that mean.

    Under `quantile_loss` alone their mean is not the samples': it misses a tail that is rarer than the outermost level,
    and the Huber threshold shifts it.
    """
    mean = quantiles.mean(-1, keepdims=True)
    spread = quantile_loss(quantiles - mean + jax.lax.stop_gradient(mean), levels, samples, 1.0)
    return spread + quantiles.shape[-1] / 4 * td_loss(mean[..., 0], samples.mean(-1))  # as steep as `spread` near 0
