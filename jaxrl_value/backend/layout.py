"""Compiling a function of one run for a group of runs: by `vmap`, with the runs sharded over the devices."""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl_value.backend.compiler import Options, compile_with, for_one_call, options_for
from jaxrl_value.backend.devices import Mode
from jaxrl_value.backend.trees import PyTree, is_key, shapes

Numbers = tuple[list[Any], list[Any]]  # the leaves of a group's settings: those that it shares, and those that vary
_KEPT = 256
_TRACING = threading.RLock()  # or each thread would trace and compile a program anew
COMPILED: dict[Any, concurrent.futures.Future[jax.stages.Compiled]] = {}  # the last used come last


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a group of `size` runs lies on `devices`. A run's setting is a pytree, whose shared leaves are passed once.

    A lone run's arrays have no axis for the runs. To drop it in the program, XLA might copy a whole replay ring.
    """

    structure: Any
    varies: tuple[bool, ...]
    size: int
    devices: tuple[Any, ...]
    options: Options

    @classmethod
    def of(cls, settings: Sequence[PyTree], size: int, devices: Sequence[Any], one_core: bool = True) -> "Layout":
        """A layout that serves any `size` runs of these settings, which have one structure."""
        first, *rest = map(jax.tree.leaves, {id(setting): setting for setting in settings}.values())
        devices = tuple(devices[:size])
        size += -size % len(devices)
        varies = tuple(
            size > 1 and any(x is not other[i] and not np.array_equal(x, other[i]) for other in rest)
            for i, x in enumerate(first)
        )
        return cls(jax.tree.structure(settings[0]), varies, size, devices, options_for(devices[0].platform, one_core))

    def sharding(self, by_run: bool) -> jax.sharding.Sharding:
        if len(self.devices) == 1:
            return jax.sharding.SingleDeviceSharding(self.devices[0])
        return NamedSharding(self.mesh, P("runs") if by_run else P())

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("runs",), axis_types=(AxisType.Auto,))

    def place(self, rows: PyTree) -> PyTree:
        """Put arrays with a row for each run on the devices. A short group is filled up with its last run."""

        def fill(x: Any) -> Any:
            if self.size == 1:
                return x[0]
            return x if len(x) == self.size else np.asarray(x)[np.minimum(np.arange(self.size), len(x) - 1)]

        return jax.device_put(jax.tree.map(fill, rows), self.sharding(True), may_alias=False)

    def rows(self, placed: PyTree) -> PyTree:
        """The inverse of `place`: arrays on the host, with a row for each run. Keys stay as they are."""
        # After `jax.device_get`, JAX 0.11.2 would copy a state that is donated.
        arrays = jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), placed)
        return arrays if self.size > 1 else jax.tree.map(lambda x: x[None], arrays)

    def placed_like(self, one_run: PyTree) -> PyTree:
        """The shapes that `place` gives for rows like this."""
        runs, sharding = (self.size,) * (self.size > 1), self.sharding(True)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype, sharding=sharding), one_run)

    def numbers(self, settings: Sequence[PyTree]) -> Numbers:
        """Those of a group, given each run's setting."""
        known = {key: jax.tree.leaves(setting) for key, setting in {id(x): x for x in settings}.items()}
        rows = [known[id(setting)] for setting in settings]
        shared = [x for x, varies in zip(rows[0], self.varies, strict=True) if not varies]
        varying = [np.stack([row[i] for row in rows]) for i, varies in enumerate(self.varies) if varies]
        return jax.device_put(shared, self.sharding(False)), self.place(varying)

    def compiled(
        self,
        function: Callable[..., PyTree],
        *arguments: PyTree,
        static: Any = (),
        donate: bool = False,
        in_turn: bool = False,
        brief: bool = False,
    ) -> concurrent.futures.Future[jax.stages.Compiled]:
        """`function(setting, own, *common, *static)` for a whole group, as a function of `(numbers, own, *common)`.

        It is traced now and compiled in the background, once for a process. `own` and the results lie as `place` puts
        them, and XLA shards the work as they are sharded. (`shard_map` would spare the devices from agreeing on each
        condition, but JAX 0.11.2 crashes compiling it over a DQN's state.) A lone run gets a program without `vmap`.
        With `in_turn`, one CPU takes the runs one by one: batched LAPACK calls that run side by side there, as
        those of orthogonal initializers do, can deadlock. A `brief` program is optimized less.
        """

        def whole(numbers: Numbers, own: PyTree, *common: Any) -> PyTree:
            def one(varying: list[Any], own: PyTree) -> PyTree:
                sources = iter(numbers[0]), iter(varying)
                setting = self.structure.unflatten([next(sources[varies]) for varies in self.varies])
                return function(setting, own, *common, *static)

            if in_turn and self.size > 1 and [device.platform for device in self.devices] == ["cpu"]:
                return jax.lax.map(lambda row: one(*row), (numbers[1], own))
            return (jax.vmap(one) if self.size > 1 else one)(numbers[1], own)

        whole.__name__ = function.__name__.strip("_")
        leaves, structure = jax.tree.flatten(shapes(arguments))
        key = self, function, static, in_turn, structure, tuple(leaves), Mode.now()
        with _TRACING:
            if (job := COMPILED.pop(key, None)) is None or (job.done() and job.exception()):
                program = jax.jit(whole, donate_argnums=(1,) * donate, out_shardings=self.sharding(True))
                pool = concurrent.futures.ThreadPoolExecutor(1)
                job = pool.submit(
                    compile_with, program.lower(*arguments), for_one_call(self.options) if brief else self.options
                )
                pool.shutdown(wait=False)
            COMPILED[key] = job
            if len(COMPILED) > _KEPT:
                del COMPILED[next(iter(COMPILED))]
        return job

    def run(self, function: Callable[..., PyTree], *arguments: PyTree, **options: Any) -> PyTree:
        """Call what `compiled` gives."""
        return self.compiled(function, *arguments, **options).result()(*arguments)
