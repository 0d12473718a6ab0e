"""A dense layer in the forms that XLA's CPU backend computes fastest, with the same parameters in all.

Its `axis` is the one that holds the features: 1 for the usual [batch, features], 0 for [features, batch]. With the
batch last, every kernel runs over long rows, however narrow the layers are, but each pass must transpose the weights.
"""

import functools
import operator
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.parts.control import apart
from jaxrl_value.parts.devices import on_cpu

_NARROW = 8


def feature_axis(batch: int, inputs: int, widths: Sequence[int]) -> int:
    """The quicker axis for a stack of layers of these `widths`."""
    widest = max(widths, default=0)
    return 0 if on_cpu() and batch >= max(32, widest) and 2 * inputs <= widest else 1


def turned(x: jax.Array, axis: int) -> jax.Array:
    """From [batch, features] to having the features on `axis`, or back."""
    return x if axis else x.T


def transposed(x: jax.Array) -> jax.Array:
    """`x.T`, moved in memory. XLA would otherwise leave that to the kernel that reads it, which then runs slowly."""
    return apart(lambda: x.T.ravel()).reshape(x.shape[::-1])


def affine(x: jax.Array, kernel: jax.Array, bias: jax.Array, axis: int) -> jax.Array:
    """x · kernel + bias, for a kernel [inputs, outputs]."""
    if not axis:
        return _batch_last(x, kernel) + bias[:, None]
    return (_batch_first(x, kernel) if on_cpu() else x @ kernel) + bias


class Dense(nn.Module):
    width: int
    axis: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[self.axis], self.width), jnp.float32)
        return affine(x, kernel, self.param("bias", nn.initializers.zeros, (self.width,), jnp.float32), self.axis)


@jax.custom_vjp
def _batch_first(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _batch_first_gradients(saved: tuple[jax.Array, jax.Array], change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The quick matrix kernels take no transposed left side, so a side that is narrow is transposed beforehand."""
    x, kernel = saved
    if kernel.shape[1] <= _NARROW:
        for_kernel = transposed(transposed(change) @ x)
    elif kernel.shape[0] <= _NARROW:
        for_kernel = transposed(x) @ change
    else:
        for_kernel = (change.T @ x).T
    return change @ kernel.T, for_kernel


@jax.custom_vjp
def _batch_last(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return _product(kernel.T if len(kernel) <= _NARROW else transposed(kernel), x)


def _batch_last_gradients(saved: tuple[jax.Array, jax.Array], change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A narrow right side is slow if it is transposed, so here too that is done beforehand."""
    x, kernel = saved
    if kernel.shape[1] <= _NARROW:
        for_kernel = x @ transposed(change)
    elif kernel.shape[0] <= _NARROW:
        for_kernel = transposed(change @ transposed(x))
    else:
        for_kernel = x @ change.T
    return _product(kernel, change), for_kernel


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right`. A sum of few terms is written out, so that it fuses with what follows."""
    if len(right) > _NARROW:
        return left @ right
    return functools.reduce(operator.add, (left[:, i, None] * row for i, row in enumerate(right)))


_batch_first.defvjp(lambda x, kernel: (_batch_first(x, kernel), (x, kernel)), _batch_first_gradients)
_batch_last.defvjp(lambda x, kernel: (_batch_last(x, kernel), (x, kernel)), _batch_last_gradients)
