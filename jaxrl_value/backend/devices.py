"""Which form of a program to trace: the CPU's, an accelerator's, or the plain one that both are held against."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

_PLAIN = jax.make_user_context(os.environ.get("JAXRL_VALUE_PLAIN", "").lower() in ("1", "true"))
_ONE_KERNEL = jax.make_user_context(False)


def plain_forms(on: bool = True) -> contextlib.AbstractContextManager[Any]:
    """A context in which the library traces ordinary JAX, with `jax.random` and no compiler options.

    Use it to debug, or to rule out one of our tricks. Runs are slower and draw other random numbers. Setting the
    environment variable JAXRL_VALUE_PLAIN=1 does the same for a whole process.

    Args:
        on: False brings back the tuned forms.

    Example:
        >>> env = jv.make_env("TwoCell")
        >>> with jv.plain_forms():
        ...     runs = jv.train(jv.QLearning(total_steps=1_000), env)
    """
    return _PLAIN(on)


def is_plain() -> bool:
    return bool(_PLAIN.value)


def local_devices() -> list[Any]:
    """This process's devices, or the one that `jax.default_device` has chosen."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def on_cpu() -> bool:
    return local_devices()[0].platform == "cpu"


def tuned_for_cpu() -> bool:
    """Asked while tracing. `lax.platform_dependent` would trace both forms, and lengthen every start."""
    return not is_plain() and on_cpu()


def as_one_kernel() -> contextlib.AbstractContextManager[Any]:
    """A context for tracing what `kernels.in_one_kernel` compiles, in which a scatter is a loop."""
    return _ONE_KERNEL(True)


def is_one_kernel() -> bool:
    return bool(_ONE_KERNEL.value)


def tuned_for_accelerator() -> bool:
    return not is_plain() and not on_cpu()


def tuned_for_gpu() -> bool:
    """For the forms that spare a GPU kernels and trips to its memory, and that a TPU has no need of."""
    return not is_plain() and local_devices()[0].platform == "gpu"


class Mode(NamedTuple):
    """The settings that change a trace. Each may be local to a thread."""

    x64: bool
    plain: bool

    @classmethod
    def now(cls) -> "Mode":
        return cls(jax.config.jax_enable_x64, is_plain())  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), plain_forms(self.plain):
            yield
