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

from jaxrl_value.backend.devices import tuned_for_cpu
from jaxrl_value.backend.fusion import apart
from jaxrl_value.backend.transposes import Pair, linear

_NARROW = 8


def feature_axis(batch: int, inputs: int, widths: Sequence[int]) -> int:
    """The quicker axis for a stack of layers of these `widths`."""
    widest = max(widths, default=0)
    return 0 if tuned_for_cpu() and batch >= max(32, widest) and 2 * inputs <= widest else 1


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
    return (_batch_first(x, kernel) if tuned_for_cpu() else x @ kernel) + bias


class Dense(nn.Module):
    width: int
    axis: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[self.axis], self.width), jnp.float32)
        return affine(x, kernel, self.param("bias", nn.initializers.zeros, (self.width,), jnp.float32), self.axis)


def _batch_first_for_kernel(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    """The quick matrix kernels take no transposed left side, so a side that is narrow is transposed beforehand."""
    if cotangent.shape[1] <= _NARROW:
        return transposed(transposed(cotangent) @ x)
    return transposed(x) @ cotangent if x.shape[1] <= _NARROW else (cotangent.T @ x).T


def _batch_last_for_kernel(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    """A narrow right side is slow if it is transposed, so here too that is done beforehand."""
    if len(cotangent) <= _NARROW:
        return x @ transposed(cotangent)
    return transposed(cotangent @ transposed(x)) if len(x) <= _NARROW else x @ cotangent.T


def _with_gradients(product: Pair, plain: Pair, for_x: Pair, for_kernel: Pair) -> Pair:
    """`product(x, kernel)`, which equals `plain`, with these transposes."""

    def jvp(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (x, kernel), (of_x, of_kernel) = primals, tangents
        by_x = linear(lambda kernel, x: plain(x, kernel), for_x, kernel, of_x)
        return whole(x, kernel), by_x + linear(plain, for_kernel, x, of_kernel)

    whole = jax.custom_jvp(product)
    whole.defjvp(jvp)
    return whole


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    """`left @ right`. A sum of few terms is written out, so that it fuses with what follows."""
    if len(right) > _NARROW:
        return left @ right
    return functools.reduce(operator.add, (left[:, i, None] * row for i, row in enumerate(right)))


_batch_first = _with_gradients(
    lambda x, kernel: x @ kernel, jnp.matmul, lambda kernel, cotangent: cotangent @ kernel.T, _batch_first_for_kernel
)
_batch_last = _with_gradients(
    lambda x, kernel: _product(kernel.T if len(kernel) <= _NARROW else transposed(kernel), x),
    lambda x, kernel: kernel.T @ x,
    _product,
    _batch_last_for_kernel,
)
