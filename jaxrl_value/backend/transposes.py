"""A linear function with a transpose of our choice. Unlike `jax.custom_vjp`, it leaves forward mode working."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Pair = Callable[[jax.Array, jax.Array], jax.Array]

_linear_p = Primitive("linear_with_transpose")


def linear(forward: Pair, transpose: Pair, fixed: jax.Array, x: jax.Array) -> jax.Array:
    """`forward(fixed, x)`, which is linear in `x`. Reverse mode runs `transpose(fixed, cotangent)` for it."""
    return _linear_p.bind(fixed, x, forward=forward, transpose=transpose)


def _forward(fixed: jax.Array, x: jax.Array, *, forward: Pair, transpose: Pair) -> jax.Array:
    return forward(fixed, x)


def _shape(fixed: Any, x: Any, *, forward: Pair, transpose: Pair) -> Any:
    return jax.make_jaxpr(forward)(fixed, x).out_avals[0]


def _jvp(primals: Any, tangents: Any, *, forward: Pair, transpose: Pair) -> Any:
    return jax.jvp(forward, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangent: Any, fixed: jax.Array, x: Any, *, forward: Pair, transpose: Pair) -> Any:
    return None, transpose(fixed, ad.instantiate_zeros(cotangent))


def _batch(arguments: Any, axes: Any, *, forward: Pair, transpose: Pair) -> tuple[jax.Array, int]:
    (fixed, x), (fixed_axis, axis) = arguments, axes
    if axis is None:
        return jax.vmap(forward, (fixed_axis, None))(fixed, x), 0
    pair = jax.vmap(forward, (fixed_axis, axis)), jax.vmap(transpose, (fixed_axis, 0), axis)
    return linear(*pair, fixed, x), 0


_linear_p.def_impl(_forward)
_linear_p.def_abstract_eval(_shape)
mlir.register_lowering(_linear_p, mlir.lower_fun(_forward, multiple_results=False))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
