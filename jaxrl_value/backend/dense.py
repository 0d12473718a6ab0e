"""A dense layer in the forms that suit a CPU and a GPU, with the same parameters in all.

Its `axis` is the one that holds the features: 1 for the usual [batch, features], 0 for [features, batch]. With the
batch last, every kernel runs over long rows, however narrow the layers are, but each pass must transpose the weights.
On a GPU, the sums over the batch then run along rows, and XLA makes one kernel of all that read the same array.
"""

import functools
import operator
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import tuned_for_cpu, tuned_for_gpu
from jaxrl_value.backend.fusion import apart, stacked
from jaxrl_value.backend.transposes import Pair, linear

_NARROW = 8


def feature_axis(batch: int, inputs: int, widths: Sequence[int]) -> int:
    """The quicker axis for a stack of layers of these `widths`."""
    widest = max(widths, default=0)
    if tuned_for_gpu():
        return 0 if batch >= 32 and inputs <= _NARROW < widest else 1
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
        on_gpu = _narrow_batch_last if min(kernel.shape) <= _NARROW else _wide_batch_last
        return (on_gpu if tuned_for_gpu() else _batch_last)(x, kernel) + bias[:, None]
    return (_batch_first(x, kernel) if tuned_for_cpu() else x @ kernel) + bias


class Dense(nn.Module):
    """`dtype` is that of its outputs. Its weights are float32 in any case."""

    width: int
    axis: int = 1
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (x.shape[self.axis], self.width), jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.width,), jnp.float32)
        if self.dtype == "float32":
            return affine(x, kernel, bias, self.axis)
        factors = factor_dtype(len(kernel), self.dtype)
        return affine(x.astype(factors), kernel.astype(factors), bias, self.axis).astype(self.dtype)


def factor_dtype(inputs: int, dtype: str) -> str:
    """What the factors of a `Dense` layer's product are rounded to. Rounding a few inputs would save nothing."""
    return "float32" if inputs <= _NARROW else dtype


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


def _row_sums_for_kernel(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    """A narrow side makes a few sums, which join that of the bias. As a product, they would read the wide side anew."""
    if len(x) <= _NARROW:
        return stacked([(row * cotangent).sum(1) for row in x], 0)
    return stacked([(row * x).sum(1) for row in cotangent], 1)


def _wide_batch_last(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`kernel.T @ x`. Given that transpose, a GPU would copy noisy weights and their optimiser's state."""
    return jax.lax.dot_general(kernel, x, (((0,), (0,)), ((), ())))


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
_narrow_batch_last = _with_gradients(
    lambda x, kernel: _product(kernel.T, x), lambda x, kernel: kernel.T @ x, _product, _row_sums_for_kernel
)
