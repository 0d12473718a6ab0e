"""Computing in float64 whatever the caller's settings, and allowing for numbers that come or go in fewer bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

IEEE_PLATFORMS = ("cpu", "gpu", "cuda", "rocm")  # a TPU only imitates float64, and error bounds would not hold there


def has_float64() -> bool:
    """Whether the default device computes in IEEE float64."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return (getattr(chosen, "platform", chosen) or jax.default_backend()) in IEEE_PLATFORMS


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Compute at once, in float64, and on the host if the device cannot. It holds for this thread and block only."""
    device = contextlib.nullcontext() if has_float64() else jax.default_device(jax.local_devices(backend="cpu")[0])
    with jax.enable_x64(True), jax.core.eval_context(), device:
        yield


def is_traced(tree: Any) -> bool:
    """Whether any leaf of `tree` is under jit or vmap."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def call_on_host(function: Callable[[Any], Any], result: Any, argument: Any) -> Any:
    """`function(argument)` from inside jit or vmap. Only the traced leaves travel, so the others keep their digits."""
    leaves, structure = jax.tree.flatten(argument)
    traced = {index: leaf for index, leaf in enumerate(leaves) if is_traced(leaf)}
    fixed = [None if index in traced else leaf for index, leaf in enumerate(leaves)]

    def call(arrived: dict[int, Any]) -> Any:
        whole = [np.asarray(arrived[index]) if index in arrived else leaf for index, leaf in enumerate(fixed)]
        return function(jax.tree.unflatten(structure, whole))

    return jax.pure_callback(call, result, traced, vmap_method="sequential")


def roundoff(array: Any) -> float:
    """The relative error of storing a number in `array`, if that has fewer bits than float64, and otherwise 0."""
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 8
    return float(jnp.finfo(array.dtype).eps) / 2 if narrow else 0.0


class Roundoff(NamedTuple):
    """The relative errors with which a model reached the solver."""

    probability: float
    reward: float
