"""Computing in float64 whatever the caller's settings, and allowing for numbers that come or go in fewer bits."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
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


def roundoff(value: Any) -> float:
    """The relative error of the narrowest float in `value`, if that has fewer bits than float64, and otherwise 0."""
    dtypes = set(_dtypes(value))
    narrow = (dtype for dtype in dtypes if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating))
    return max((float(jnp.finfo(dtype).eps) / 2 for dtype in narrow if dtype.itemsize < 8), default=0.0)


def _dtypes(value: Any) -> Iterator[Any]:
    """The types of the arrays and frames in `value`, through lists, mappings and arrays of objects."""
    value = value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value
    if not isinstance(value, Mapping | list | tuple):
        yield from [value.dtype] if hasattr(value, "dtype") else getattr(value, "dtypes", ())
        return
    for item in value.values() if isinstance(value, Mapping) else value:
        if type(item) not in (float, int, bool):
            yield from _dtypes(item)


class Roundoff(NamedTuple):
    """How far rounding may have moved a model from the one that was written."""

    probability: Any = 0.0  # as a share of each probability
    reward: Any = 0.0  # as a share of each reward
    probability_shift: Any = 0.0  # summed over the outcomes of one action; 1 or more if an outcome is in doubt
    reward_shift: Any = 0.0  # as a share of the largest reward

    def plus(self, other: "Roundoff | None") -> "Roundoff":
        """Both roundings, one after the other."""
        return self if other is None else Roundoff(*map(operator.add, self, other))

    def shift(self, scale: Any, size: Any) -> Any:
        """The most that the shifts move a backup of rewards up to `scale` and values up to `size`."""
        return 2 * self.probability_shift * (scale + size) + self.reward_shift * scale

    def total(self, scale: Any, size: Any) -> Any:
        """The same for the shares and the shifts together."""
        return self.shift(scale, size) + 2 * self.probability * (scale + size) + self.reward * scale
