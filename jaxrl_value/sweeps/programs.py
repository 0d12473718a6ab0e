"""Compiling a function of one run for a group of runs: by `vmap`, with the runs sharded over the devices."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl_value.agents.base import Agent
from jaxrl_value.agents.fields import as_traced
from jaxrl_value.envs.base import Env
from jaxrl_value.parts.transition import PyTree, is_key

# These hold for our own programs only. The second keeps the weights from being copied on each update.
_ON_CPU = (("xla_cpu_prefer_vector_width", 512), ("xla_cpu_copy_insertion_use_region_analysis", True))
# Splitting a small loop across cores costs more than it gains, and the other cores have runs of their own.
_ONE_CORE = (("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),)
# A large network spreads over the cores best when XLA leaves only the matrix products to its kernel library.
_ALL_CORES = (("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),)
# Every kernel joins a CUDA graph, in which those that do not depend on each other run side by side.
_ON_GPU = (("xla_gpu_graph_min_graph_size", 1), ("xla_gpu_command_buffer_scheduling_mode", "CONCURRENT"))


def flatten(agent: Agent, env: Env) -> tuple[list[Any], Any]:
    """The numbers of a setting, and its structure without the labels, which must not cause a new compilation."""
    numbers = as_traced(agent.replace(name=""))
    leaves, structure = jax.tree.flatten((numbers, env.replace(origin=None)))
    return [x if isinstance(x, jax.Array) else _narrow(np.asarray(x)) for x in leaves], structure


def _narrow(x: np.ndarray) -> np.ndarray:
    return x.astype(jax.dtypes.canonicalize_dtype(x.dtype))


def signature(agent: Agent, env: Env) -> Any:
    """Settings with equal signatures run the same program."""
    leaves, structure = flatten(agent, env)
    return structure, tuple((x.shape, x.dtype) for x in leaves)


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a group of `size` runs lies on `devices`. Numbers that no run varies are passed once.

    A lone run's arrays have no axis for the runs. To drop it in the program, XLA might copy a whole replay ring.
    """

    structure: Any
    varies: tuple[bool, ...]
    constants: tuple[tuple[str, float], ...]
    size: int
    devices: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(
        cls, settings: Sequence[tuple[Agent, Env]], size: int, devices: Sequence[Any], one_core: bool = True
    ) -> "Layout":
        """A layout that serves any `size` runs of these settings, which share a signature."""
        (first, structure), *rest = (flatten(*setting) for setting in settings)
        devices = tuple(devices[:size])
        size += -size % len(devices)
        varies = tuple(
            size > 1 and any(x is not other[i] and not np.array_equal(x, other[i]) for other, _ in rest)
            for i, x in enumerate(first)
        )
        options = {"cpu": _ON_CPU + (_ONE_CORE if one_core else _ALL_CORES), "gpu": _ON_GPU}
        constants, *others = {agent.constants for agent, _ in settings}
        return cls(
            structure,
            varies,
            () if others else constants,
            size,
            devices,
            options.get(devices[0].platform, ()),
        )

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

    def numbers(self, settings: Sequence[tuple[Agent, Env]]) -> tuple[list[Any], list[Any]]:
        """The shared and the varying numbers of a group, given each run's setting."""
        known: dict[tuple[int, int], list[Any]] = {}
        for agent, env in settings:
            if (id(agent), id(env)) not in known:
                known[id(agent), id(env)] = flatten(agent, env)[0]
        rows = [known[id(agent), id(env)] for agent, env in settings]
        shared = [x for x, varies in zip(rows[0], self.varies, strict=True) if not varies]
        varying = [np.stack([row[i] for row in rows]) for i, varies in enumerate(self.varies) if varies]
        return jax.device_put(shared, self.sharding(False)), self.place(varying)

    def setting(self, shared: list[Any], varying: list[Any]) -> tuple[Agent, Env]:
        sources = iter(shared), iter(varying)
        agent, env = self.structure.unflatten([next(sources[varies]) for varies in self.varies])
        return agent.replace(**dict(self.constants)), env


@functools.lru_cache(maxsize=256)
def grouped(function: Callable[..., Any], layout: Layout, donate: bool = False) -> Any:
    """`function(agent, env, own, *common)` as a jitted function of `(shared, varying, own, *common)`.

    `own` and the results lie as `Layout.place` puts them, and XLA shards the work as they are sharded. (`shard_map`
    would spare the devices from agreeing on each condition, but JAX 0.11.2 crashes compiling it over a DQN's state.)
    A lone run gets a program without `vmap`.
    """

    def whole(shared: list[Any], varying: list[Any], own: PyTree, *common: Any) -> PyTree:
        def one(varying: list[Any], own: PyTree) -> PyTree:
            return function(*layout.setting(shared, varying), own, *common)

        return (jax.vmap(one) if layout.size > 1 else one)(varying, own)

    whole.__name__ = function.__name__.strip("_")
    return jax.jit(
        whole,
        donate_argnums=(2,) if donate else (),
        out_shardings=layout.sharding(True),
        compiler_options=dict(layout.options),
    )
