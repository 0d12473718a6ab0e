"""A dense layer whose weight gradient is written in the forms that XLA's CPU backend computes fastest."""

import functools
from typing import Any

import flax.linen as nn
import jax

from jaxrl_value.parts.control import stored
from jaxrl_value.parts.devices import on_cpu

_NARROW = 8


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """[batch, inputs] @ [inputs, outputs]"""
    return _for_cpu(x, kernel) if on_cpu() else x @ kernel


@jax.custom_vjp
def _for_cpu(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _gradients(saved: tuple[jax.Array, jax.Array], change: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The quick matrix kernels take no transposed left side, so a side that is narrow is transposed beforehand."""
    x, kernel = saved
    if kernel.shape[1] <= _NARROW:
        for_kernel = stored(stored(change.T) @ x).T
    elif kernel.shape[0] <= _NARROW:
        for_kernel = stored(x.T) @ change
    else:
        for_kernel = (change.T @ x).T
    return change @ kernel.T, for_kernel


_for_cpu.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _gradients)


def _dot_general(x: jax.Array, kernel: jax.Array, *_: Any, **__: Any) -> jax.Array:
    return matmul(x, kernel)


Dense = functools.partial(nn.Dense, dot_general=_dot_general)
