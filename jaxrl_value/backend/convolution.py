"""A stack of unpadded convolutions, in the form that is fast on each platform, with the same parameters on all.

XLA's own convolution has a very slow gradient inside a CPU loop, and a GPU takes one for each run under `vmap`.
So small images take shifted slices and one matrix product, with the batch as the last axis: the slices and LayerNorm
then both run over long contiguous rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.backend.devices import is_plain, tuned_for_cpu
from jaxrl_value.backend.fusion import stored
from jaxrl_value.errors import InputError

Layer = dict[str, jax.Array]
_LARGE = 36  # pixels


def native(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """XLA's own convolution of [batch, height, width, channels]."""
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def by_slices(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The convolution of [channels, height, width, batch]."""
    if (block := math.gcd(len(kernel), stride)) > 1:  # fold blocks of pixels into the channels: far fewer slices
        height, width, size = x.shape[1] // block, x.shape[2] // block, len(kernel) // block
        x = x[:, : height * block, : width * block].reshape(len(x), height, block, width, block, -1)
        x = stored(x.transpose(2, 4, 0, 1, 3, 5).reshape(-1, height, width, x.shape[-1]))
        kernel = kernel.reshape(size, block, size, block, -1).swapaxes(1, 2).reshape(size, size, len(x), -1)
        stride //= block
    size = len(kernel)
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    shifted = [x[:, i : i + height : stride, j : j + width : stride] for i in range(size) for j in range(size)]
    patches = jnp.concatenate(shifted)
    product = kernel.reshape(len(patches), -1).T @ patches.reshape(len(patches), -1)
    return product.reshape(-1, *patches.shape[1:])


class Convolutions(nn.Module):
    """Images [batch, height, width, channels] to flat features. Each of `layers` is (channels, size, stride)."""

    layers: Sequence[Sequence[int]]
    layer_norm: bool

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weights, side, inputs = [], min(x.shape[1:3]), x.shape[3]
        for i, (channels, size, stride) in enumerate(self.layers):
            if side < size:
                raise InputError(f"The image is too small for convolution {i + 1}, of size {size}: {side} pixels.")
            layer: dict[str, tuple[Any, ...]] = {"bias": (nn.initializers.zeros, (channels,))}
            layer["kernel"] = nn.initializers.lecun_normal(), (size, size, inputs, channels)
            if self.layer_norm:
                layer |= {"scale": (nn.initializers.ones, (channels,)), "shift": layer["bias"]}
            weights.append({name: self.param(f"{name}_{i}", *how, jnp.float32) for name, how in layer.items()})
            side, inputs = (side - size) // stride + 1, channels
        if x.shape[1] < _LARGE and not is_plain():
            return self.sliced(x, weights)
        if not tuned_for_cpu():
            return self.whole(x, weights)
        mixed = jax.custom_jvp(self.whole)  # slices of a large image overflow the cache: take them for the gradient
        mixed.defjvp(lambda primals, tangents: jax.jvp(self.sliced, primals, tangents))
        return mixed(x, weights)

    @nn.nowrap
    def sliced(self, x: jax.Array, weights: list[Layer]) -> jax.Array:
        return self._apply(x.swapaxes(0, 3), weights, by_slices, 0).reshape(-1, len(x)).T

    @nn.nowrap
    def whole(self, x: jax.Array, weights: list[Layer]) -> jax.Array:
        return jnp.moveaxis(self._apply(x, weights, native, 3), 3, 1).reshape(len(x), -1)

    @nn.nowrap
    def _apply(self, x: jax.Array, weights: list[Layer], convolve: Callable[..., jax.Array], axis: int) -> jax.Array:
        """`axis` holds the channels. Products and activations have the dtype of `x`."""
        dtype = x.dtype
        for layer, (channels, _, stride) in zip(weights, self.layers, strict=True):
            along = [channels if i == axis else 1 for i in range(4)]
            x = convolve(x, layer["kernel"].astype(dtype), stride) + layer["bias"].reshape(along)
            if self.layer_norm:
                x = jax.nn.standardize(x, axis, epsilon=1e-6) * layer["scale"].reshape(along)
                x += layer["shift"].reshape(along)
            x = nn.relu(x).astype(dtype)
        return x
