"""Where a program will run. That decides its form, never its result."""

from typing import Any

import jax


def local_devices() -> list[Any]:
    """This process's devices, or the one that `jax.default_device` has chosen."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    """Whether to trace for a CPU. `lax.platform_dependent` would trace both forms, and lengthen every start."""
    return local_devices()[0].platform == "cpu"
