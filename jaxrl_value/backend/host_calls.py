"""Calling Python from compiled code."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_value.backend.devices import tuned_for_cpu


def fill_on_host(fill: Callable[..., None], wanted: Sequence[jax.ShapeDtypeStruct], *arguments: Any) -> list[jax.Array]:
    """Arrays like `wanted`, which `fill(outputs, *arguments)` writes in NumPy."""

    def in_place(context: Any, outputs: list[Any], *given: Any) -> None:
        fill([np.asarray(output) for output in outputs], *map(np.asarray, given))

    def by_copy(*given: Any) -> list[np.ndarray]:
        in_place(None, outputs := [np.empty(x.shape, x.dtype) for x in wanted], *given)
        return outputs

    if tuned_for_cpu():  # the buffers are the host's own, so nothing need be copied
        with contextlib.suppress(ImportError):
            from jax.experimental.buffer_callback import buffer_callback

            return buffer_callback(in_place, wanted, has_side_effect=True)(*arguments)
    from jax.experimental import io_callback

    return io_callback(by_copy, wanted, *arguments)
