"""Whether a JAX function's result is computed from one of its arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_value.backend.trees import PyTree


def depends(function: Callable[..., PyTree], varied: PyTree, *others: PyTree) -> bool:
    """Whether `function(varied, *others)` can change with `varied`. Shapes will do as arguments: nothing is run."""
    found: list[bool] = []

    @jax.custom_batching.custom_vmap
    def watch(result: PyTree) -> PyTree:
        return result

    @watch.def_vmap
    def _(size: int, batched: list[Any], result: PyTree) -> tuple[PyTree, Any]:
        found.extend(jax.tree.leaves(batched))
        return result, batched[0]

    def twice(varied: PyTree, others: PyTree) -> PyTree:
        pair = jax.tree.map(lambda x: jnp.stack([x, x]), varied)
        return jax.vmap(lambda x: watch(jax.tree.map(jnp.asarray, function(x, *others))))(pair)

    jax.eval_shape(twice, varied, others)
    return any(found)
