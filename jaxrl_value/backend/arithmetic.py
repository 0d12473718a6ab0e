"""Arithmetic of the losses, networks and gradients that is slow as it would plainly be written."""

import math

import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import is_plain, tuned_for_cpu, tuned_for_gpu
from jaxrl_value.backend.fusion import VALID, stored
from jaxrl_value.backend.trees import PyTree


def global_norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of all its arrays together. A GPU sums the small ones in one kernel, and not in one each."""
    leaves = jax.tree.leaves(tree)
    if tuned_for_gpu() and len(small := [x.ravel() for x in leaves if x.size <= 2**14]) > 1:
        leaves = [jnp.concatenate(small), *(x for x in leaves if x.size > 2**14)]
    return jnp.sqrt(sum(map(_sum_of_squares, leaves)))


def _sum_of_squares(x: jax.Array) -> jax.Array:
    """XLA's CPU backend stores all the squares before it sums them, so a large array's are added in slices first."""
    if x.size < 2**18 or len(x) % 16 or not tuned_for_cpu():
        return jnp.vdot(x, x)
    return jnp.sum(sum(map(jnp.square, jnp.split(x, 16))))


def cos_pi(turns: jax.Array) -> jax.Array:
    """cos(π · turns). XLA's own cosine would take a tenth of a small IQN update's time."""
    if is_plain():
        return jnp.cos(math.pi * turns)
    x = math.pi * (0.5 - jnp.abs(turns - 2 * jnp.round(turns / 2)))  # in ±π/2, where sin x is the cosine wanted
    series = jnp.zeros((), x.dtype)
    for power in 11, 9, 7, 5, 3, 1:
        series = 1 / math.factorial(power) - x * x * series
    return x * series


def interpolated_histogram(position: jax.Array, mass: jax.Array, count: int) -> jax.Array:
    """[..., count]: each `mass` [..., K] shared between the two whole numbers around its `position`."""
    if is_plain():
        nearness = jnp.maximum(1 - jnp.abs(position[..., None] - jnp.arange(count, dtype=position.dtype)), 0)
        return (mass[..., None] * nearness).sum(-2)
    *batch, points = position.shape
    position, mass = stored((position.reshape(-1), mass.reshape(-1)))
    lower = jnp.minimum(position.astype(jnp.int32), count - 2)
    upper_share = mass * (position - lower)
    cell = lower + jnp.arange(mass.size, dtype=jnp.int32) // points * count
    result = jnp.zeros(mass.size // points * count, upper_share.dtype)
    result = result.at[cell].add(mass - upper_share, **VALID).at[cell + 1].add(upper_share, **VALID)
    return result.reshape((*batch, count))


def tilted_huber(x: jax.Array, samples: jax.Array, tilt: jax.Array, threshold: jax.Array | float) -> jax.Array:
    """For each of `x` [..., K], the mean Huber loss to `samples` [..., M]: times `tilt` above it, 1 − `tilt` below."""
    fixed = x if is_plain() else jax.lax.stop_gradient(x)
    error = samples[..., :, None] - fixed[..., None, :]
    weight, clipped = jnp.where(error < 0, 1 - tilt, tilt), jnp.clip(error, -threshold, threshold)
    loss, slope = stored((weight * clipped * (error - clipped / 2), weight * clipped))
    # The slope is given by hand, since autodiff stores six more arrays of all the pairs.
    return loss.mean(-2) if is_plain() else loss.mean(-2) - slope.mean(-2) * (x - fixed)
