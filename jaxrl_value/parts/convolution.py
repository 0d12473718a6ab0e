"""An unpadded convolution in the form that is fast on each platform, with the same parameters on all."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxrl_value.errors import InputError


def native(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def by_slices(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """Shifted slices and one matrix product. Inside a loop, XLA's own CPU convolution has a very slow gradient."""
    size = len(kernel)
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    shifted = [x[:, i : i + height : stride, j : j + width : stride] for i in range(size) for j in range(size)]
    patches = jnp.concatenate(shifted, -1)
    product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
    return product.reshape(*patches.shape[:3], -1)


class Conv(nn.Module):
    channels: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if min(x.shape[1:3]) < self.size:
            raise InputError(f"A {self.size}×{self.size} kernel does not fit a {x.shape[1]}×{x.shape[2]} image.")
        shape = self.size, self.size, x.shape[-1], self.channels
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.channels,), jnp.float32)
        cpu, other = (functools.partial(form, stride=self.stride) for form in (by_slices, native))
        return jax.lax.platform_dependent(x, kernel, cpu=cpu, default=other) + bias
